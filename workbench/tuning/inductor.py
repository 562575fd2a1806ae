"""Our kernels among Inductor's choices for `torch.mm`, and for `torch.addmm` with a bias."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from workbench.families.base import Family
from workbench.families.registry import FamilySource
from workbench.families.spaces import SpaceSource
from workbench.fitting.fit import fit_policy
from workbench.formats.problems import ProblemSource, TokenCounts, for_model, load_problems
from workbench.model.errors import InputError
from workbench.model.problem import Problem
from workbench.model.spec import Epilogue
from workbench.policies.candidate import Candidate, shape_of
from workbench.policies.kernel_files import is_kernel_file
from workbench.policies.policy import Scope
from workbench.runtime.kernels import Built, build_if_legal, describe
from workbench.runtime.routes import Chooser, Options, run
from workbench.sweeps.sweep import sweep
from workbench.sweeps.target import choose_target
from workbench.toolchains.cache import digest

_choices: dict[str, "_ExternKernel"] = {}


def add_to_inductor(
    family: FamilySource | Sequence[FamilySource] | None = None,
    space: SpaceSource | None = None,
    *,
    problems: ProblemSource | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    max_kernels: int = 8,
    db: str | os.PathLike[str] | None = None,
    progress: bool = True,
    tp: int = 1,
    ep: int | None = None,
    m: TokenCounts | None = None,
) -> list[str]:
    """Makes these families' kernels compete for each linear layer that Inductor compiles from now on.

    That is each `torch.mm`, and each `torch.addmm` with a bias.

    Inductor times its choices and does not check them. So this first sweeps `space` on `problems`, unless
    the store has that already, and adds the few kernels of each family that together do best. Where one of
    them is not legal, as may happen with dynamic sizes, it calls PyTorch.

    Args:
        problems: Shapes like the model's. By default the suite `starter`, or `small` on a CPU. Those
            that are quantised, or have more than a bias, such as an activation or experts, are left out.
        max_kernels: For each family.
        family: This and the others are as for `sweep`. Call again for another `dtype` or `layout`.
        tp, ep, m: For a model among the problems: as for `load_problems`.

    Returns:
        The names by which Inductor's logs show them.
    """
    from torch._inductor import config
    from torch._inductor.kernel.mm import lazy_register_extern_choice
    from torch._inductor.select_algorithm import get_algorithm_selector_cache

    target = choose_target(family, None, compile_only=False)
    problems = for_model(problems, tp, ep, m)
    shapes = problems if problems is not None else "small" if target.arch.kind == "cpu" else "starter"
    listed = load_problems(shapes, dtype=dtype, layout=layout)
    if not (plain := [problem for problem in listed if not _beyond_addmm(problem)]):
        lacking = " and no ".join(_beyond_addmm(listed[0]))
        raise InputError(f"torch.mm has no {lacking}; give plain problems in fp32, fp16 or bf16")
    results = sweep(plain, space, family=target.families, db=db, progress=progress)
    options: dict[str, Any] = {"max_kernels": max_kernels, "vendor": False}
    names = []
    for each, d_operands in product(target.families, dict.fromkeys(p.d_operands for p in plain)):
        policy = fit_policy(results, "table", family=each, d_operands=d_operands, **options)
        for kernel in policy.selector.kernels:
            # A built-in family's kernel serves with a bias and without, so it is added only once.
            scope = policy.scope if is_kernel_file(each.name) else _without_bias(policy.scope)
            unique = digest(each.source_hash, kernel.config.key, str(scope))[:8]
            name = f"{re.sub('[^0-9A-Za-z]+', '_', 'workbench_' + kernel.name)}_{unique}"
            choice = _choices.setdefault(name, _ExternKernel(name, each, kernel, scope))
            lazy_register_extern_choice(choice)  # Now, because code from Inductor's cache is never lowered.
            if choice not in config.external_matmul:
                config.external_matmul = [*config.external_matmul, choice]
            names.append(name)
    if _with_ours not in (selector := get_algorithm_selector_cache()).preprocessing_fns:
        selector.add_preprocessing_fn(_with_ours)
    return list(dict.fromkeys(names))


def _beyond_addmm(problem: Problem) -> list[str]:
    """What the problem needs that `torch.addmm` lacks."""
    spec = (problem if problem.dtype else problem.with_dtype("bf16")).spec
    addends = [name for name in spec.d_operands if name != "bias"]
    return [spec.dtype] * bool(spec.b.scaling) + [*spec.features.values(), *addends]


def _without_bias(scope: Scope) -> Scope:
    return replace(scope, spec=replace(scope.spec, epilogue=Epilogue()))


def _with_ours(choices: list[Any]) -> list[Any]:
    """Adds our kernels to the choices for a layer with a bias. Inductor has a setting only for `torch.mm`."""
    from torch._inductor import config
    from torch._inductor.kernel.mm import lazy_register_extern_choice

    aten = next((choice for choice in choices if choice.name == "addmm"), None)
    if aten is None or any(aten.kwargs.get(factor, 1) != 1 for factor in ("alpha", "beta")):
        return choices
    addend = aten.input_nodes[0]
    if len(addend.get_size()) != 1 and not (len(addend.get_size()) == 2 and addend.get_stride()[0] == 0):
        return choices
    ours = [kernel for kernel in config.external_matmul if isinstance(kernel, _ExternKernel)]
    return [*choices, *(lazy_register_extern_choice(k).bind(aten.input_nodes, aten.layout) for k in ours)]


class _ExternKernel:
    """One kernel as a callable for Inductor, which knows it by its `__name__`."""

    def __init__(self, name: str, family: Family, kernel: Candidate, scope: Scope) -> None:
        self.__name__, self.family, self.kernel, self.scope = name, family, kernel, scope

    def __call__(self, *operands: Any, out: Any) -> None:
        """Takes the operands of `torch.mm` or of `torch.addmm`, whose bias may come repeated for each row."""
        tensors = {"a": operands[-2], "b": operands[-1]}
        if len(operands) == 3:
            rows = operands[0].expand(out.shape)
            tensors["bias"] = rows[0] if len(rows) else out.new_empty(out.shape[1])
        run(tensors, self._plan, (self.__name__,), out)

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor copies and pickles its settings, to key its cache by them."""
        return _named, (self.__name__,)

    def _plan(self, name: str) -> tuple[Chooser, Options]:
        return self._kernel, Options()

    def _kernel(self, problem: Problem, device: Any) -> Built | None:
        arch = describe(device)[1]
        if is_kernel_file(self.kernel.family):  # Its `reject` may allow more than its checks bore out.
            checked = self.scope.covers(problem) and self.kernel.admits(shape_of(problem))
        else:
            checked = self.scope.covers(replace(problem, d_operands=()))
        if not checked or arch.name != self.scope.arch:
            return None
        return build_if_legal(self.family, self.kernel.config, problem, arch)


def _named(name: str) -> _ExternKernel:
    return _choices[name]
