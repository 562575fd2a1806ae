"""Everything about a sweep that can be known, and refused, before anything is compiled."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from workbench.engine.cells import Kernel
from workbench.engine.footprint import footprint_bytes
from workbench.families.base import Family
from workbench.families.expansion import expand, sample_evenly
from workbench.formats.problems import ProblemSource, load_problems
from workbench.formats.sweep_file import SpaceSource
from workbench.model.config import Config
from workbench.model.constraints import ShapeConstraint, datatype_violation
from workbench.model.errors import InputError
from workbench.model.problem import Problem, Signature
from workbench.model.reading import BASELINE
from workbench.model.space import SearchSpace
from workbench.workflows.spaces import choose_dtype, choose_spaces
from workbench.workflows.spread import with_baseline
from workbench.workflows.target import Target


@dataclass
class Expansion:
    """One family's kernels for one signature."""

    legal: dict[Kernel, Sequence[ShapeConstraint]] = field(default_factory=dict)
    rejected: Counter[str] = field(default_factory=Counter)
    """How many combinations each reason accounts for."""


@dataclass(frozen=True)
class Plan:
    target: Target
    families: tuple[Family, ...]
    """The target's, and the baseline if anything is to be run."""
    problems: tuple[Problem, ...]
    expansions: dict[tuple[str, Signature], Expansion]
    warnings: tuple[str, ...] = ()
    others: tuple["Plan", ...] = ()
    """The same sweep for each further architecture among the target's devices."""

    def cells(self, problem: Problem) -> Iterator[tuple[Kernel, str | None]]:
        """Each kernel, with the reason why it is illegal for this problem, or None."""
        for family in self.families:
            signature = family.signature(problem)
            if reason := datatype_violation(problem) or family.reject_signature(self.target.arch, signature):
                yield Kernel(family, Config(), signature), reason  # One row stands for the whole family.
                continue
            for kernel, constraints in self.expansions[family.name, signature].legal.items():
                yield kernel, next(filter(None, (rule.violation(problem) for rule in constraints)), None)

    @property
    def kernel_count(self) -> int:
        """Without the baseline."""
        own = (expansion for (family, _), expansion in self.expansions.items() if family != BASELINE)
        return len({(kernel.family.name, kernel.config) for expansion in own for kernel in expansion.legal})

    @property
    def rejected(self) -> Counter[str]:
        by_family: dict[str, Counter[str]] = {}
        for (family, _), expansion in self.expansions.items():
            by_family[family] = by_family.get(family, Counter()) | expansion.rejected
        return sum(by_family.values(), Counter())


def plan_sweep(
    problems: ProblemSource,
    space: SpaceSource | None,
    target: Target,
    *,
    dtype: str | None = None,
    layout: str | None = None,
    max_instances: int | None = None,
    seed: int = 0,
) -> Plan:
    chosen_dtype = choose_dtype(target, dtype)
    listed = load_problems(problems, layout=layout)
    if any(p.fast_accumulation and p.dtype is None for p in listed) and chosen_dtype != "fp8":
        raise InputError(f"fast_accumulation is an option of fp8, not of {chosen_dtype}")
    listed = load_problems([p if p.dtype and not dtype else p.with_dtype(chosen_dtype) for p in listed])
    first, *others = (_plan(listed, space, each, max_instances, seed) for each in target.by_architecture())
    return replace(first, others=tuple(others))


def _plan(
    listed: Sequence[Problem], space: SpaceSource | None, target: Target, max_instances: int | None, seed: int
) -> Plan:
    kinds = dict.fromkeys((problem.signature.dtype, problem.layout) for problem in listed)
    spaces = {kind: choose_spaces(target, space, *kind) for kind in kinds}
    families = target.families
    if target.device is None:
        if idle := [family.name for family in families if not family.builds_ahead]:
            raise InputError(f"{idle[0]} is built only as it runs, so it cannot be in a compile-only sweep")
    else:
        families = with_baseline(families)
        check_memory(listed, target)

    expansions = {}
    for family in families:
        signatures = dict.fromkeys(family.signature(problem) for problem in listed)
        reasons = {signature: family.reject_signature(target.arch, signature) for signature in signatures}
        for signature in (signature for signature, reason in reasons.items() if reason is None):
            expansions[family.name, signature] = _expand(
                family,
                spaces[signature.dtype, signature.layout].by_family.get(family.name),
                target,
                signature,
                max_instances,
                seed,
            )
    plan = Plan(target, families, tuple(listed), expansions, tuple(next(iter(spaces.values())).warnings))
    if any(family.name != BASELINE for family in families) and not plan.kernel_count:
        raise _nothing_legal(plan)
    return plan


def _expand(
    family: Family,
    space: SearchSpace | None,
    target: Target,
    signature: Signature,
    limit: int | None,
    seed: int,
) -> Expansion:
    expansion, legal = Expansion(), []
    for config, reason in expand(family, space, target.arch, signature):
        if reason is None:
            legal.append(config)
        else:
            expansion.rejected[reason] += 1
    for config in sample_evenly(legal, limit, seed):
        expansion.legal[Kernel(family, config, signature)] = family.constraints(
            config, target.arch, signature
        )
    return expansion


def check_memory(problems: Sequence[Problem], target: Target) -> None:
    device = min(target.devices, key=lambda device: device.memory_bytes)
    for problem in problems:
        if (needed := footprint_bytes(problem, device)) > device.memory_bytes:
            raise InputError(
                f"problem {problem} in {problem.dtype} needs {needed / 2**30:,.1f} GiB with its reference; "
                f"accepted: at most the {device.memory_bytes / 2**30:,.1f} GiB of {device.name}"
            )


def _nothing_legal(plan: Plan) -> InputError:
    if rejected := plan.rejected:
        reason, count = rejected.most_common(1)[0]
        return InputError(
            f"none of the {rejected.total():,} combinations is legal; {count:,} because {reason}"
        )
    return InputError(next(reason for _, reason in plan.cells(plan.problems[0]) if reason))
