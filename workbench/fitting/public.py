"""The policies that `load_policy` and `fit_policy` return.

They add the methods that need pandas, the readers or the exporters, which `policies` may not import.
Those are imported on first use, so that loading a policy for `matmul` stays light.
"""

import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.families.registry import FamilySource, load_family
from workbench.model.architecture import canonical_name
from workbench.model.datatypes import datatype
from workbench.model.errors import InputError
from workbench.model.problem import DIMS, Problem
from workbench.policies.fitted import FittedPolicy
from workbench.policies.loading import BUNDLED, PolicySource, read_unbound
from workbench.policies.policy import Policy, warn
from workbench.policies.policy_set import PolicySet, fitted_in
from workbench.policies.rules.rules import RulePolicy, bind

if TYPE_CHECKING:
    import pandas as pd

    from workbench.formats.problems import ProblemSource, TokenCounts


class PublicPolicy(Policy):
    """Maps a shape to a legal kernel or to the vendor's library. `print(policy)` shows how."""

    def picks(
        self, problems: "ProblemSource", *, tp: int = 1, ep: int | None = None, m: "TokenCounts | None" = None
    ) -> "pd.DataFrame":
        """M, N, K, family, kernel, tile and why, for anything that `load_problems` takes.

        If any of the problems is batched, `batch` follows K, and so does `experts` if any is grouped.
        """
        import pandas as pd

        from workbench.formats.problems import load_problems

        listed = load_problems(problems, tp=tp, ep=ep, m=m)
        dims = [*DIMS[:3], *(dim for dim in DIMS[3:] if any(getattr(each, dim) > 1 for each in listed))]
        rows = [
            {dim: getattr(problem, dim) for dim in dims}
            | {"family": kernel.family, "kernel": kernel.name, "tile": kernel.tile, "why": why}
            for problem, (kernel, why) in zip(listed, self._choose(listed), strict=True)
        ]
        return pd.DataFrame(rows)

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        *,
        problems: "ProblemSource | None" = None,
        db: str | os.PathLike[str] | None = None,
        force: bool = False,
        tp: int = 1,
        ep: int | None = None,
        m: "TokenCounts | None" = None,
    ) -> list[Path]:
        """Writes a fitted policy or a tile rule, and gives the files' paths.

        Args:
            path: A file, or a folder for the configs of vLLM, SGLang and AITER.
            format: json, csv, python, cpp, vllm, sglang, vllm-moe, sglang-moe or aiter-triton. None goes by
                the path's ending.
            problems: Write a table of the picks for these shapes. A `model` needs them for csv, python
                and cpp, and a tile rule for csv. The table states its own score, not the policy's.
                Of a policy for several kinds of GEMM, they also choose the kind to write.
            db: For those configs: a result store on which to score their lookup rule. vllm-moe and
                sglang-moe need it, since they choose each config by the summed time of two GEMMs.
            force: Replace files that exist.
            tp, ep, m: For a model among the problems: as for `load_problems`.
        """
        from workbench.fitting.export import export
        from workbench.formats.problems import for_model

        return export(self, Path(path).expanduser(), format, for_model(problems, tp, ep, m), db, force)


class PublicRule(RulePolicy, PublicPolicy):
    """A tile rule, a vLLM config or a Python function, as `load_policy` returns it."""


class PublicFittedPolicy(FittedPolicy, PublicPolicy):
    """A table, a tree or a model, as `fit_policy` and `load_policy` return it."""

    @property
    def budgets(self) -> "pd.DataFrame":
        """The held-out efficiency of a perfect choice among 1, 2, 4 and more kernels."""
        import pandas as pd

        rows = [{"kernels": count} | vars(figures) for count, figures in self.validation.by_budget.items()]
        return pd.DataFrame(rows, columns=["kernels", "mean", "p10", "worst", "shapes", "missing"])


class PublicPolicySet(PolicySet, PublicPolicy):
    """A policy for each of several kinds of GEMM, in `policies`. `tune` and `load_policy` return it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "policies", tuple(map(_public, self.policies)))
        super().__post_init__()


def load_policy(
    source: PolicySource | Sequence[PolicySource],
    *,
    family: FamilySource | None = None,
    arch: str | None = None,
    dtype: str | None = None,
) -> PublicPolicy:
    """A policy from a file, a function or a name.

    Args:
        source: A policy file; a config of vLLM or of AITER's Triton kernels, or a folder of them;
            a function, or "file.py:function"; "vendor"; "bundled", for the one that comes with the
            workbench, or one of those by name, as "bundled:h100-fp8"; or a tile rule: "gfx1100", "gfx1151",
            "gfx1100@132" for another CU count, or "rdna3" for the rule of `arch`. A list of fitted policies
            for different kinds of GEMM gives one policy for them all.
        family: Whose kernels a rule picks: a family's name or a kernel file. A tile rule picks `triton`'s by
            default. With none, a function's or a vLLM config's knobs come back unchecked.
        arch: The architecture that a rule picks for. A fitted policy warns if it is not its own.
        dtype: The datatype that a rule picks for, where a problem names none.
    """
    policy = read_unbound(source, arch=arch, dtype=dtype, families=[family])
    if parts := fitted_in(policy):
        if arch is not None and canonical_name(arch) != (scope := parts[0].scope).arch:
            warn(f"{policy.name} was fitted on {scope.where}, not on {arch}: it may pick badly there")
        dtypes = list(dict.fromkeys(part.scope.dtype for part in parts))
        if dtype is not None and (asked := datatype(dtype).name) not in dtypes:
            raise InputError(f"{policy.name} covers {', '.join(dtypes)}, not {asked}")
        if dtype is not None and len(dtypes) > 1:
            policy = PolicySet(policy.name, tuple(part for part in parts if part.scope.dtype == asked))
        own = list(dict.fromkeys(each.family for part in parts for each in part.sources))
        if family is not None and (asked := load_family(family).name) not in own:
            raise InputError(f"{policy.name} picks among the kernels of {', '.join(own)}, not of {asked}")
    if isinstance(policy, RulePolicy) and (policy is not source or family or arch or dtype):
        policy = bind(policy, family, arch, dtype)
    return _public(policy)


def _public(policy: Any) -> Any:
    if isinstance(policy, PublicPolicy):
        return policy
    publics: dict[type, Any] = {FittedPolicy: PublicFittedPolicy, PolicySet: PublicPolicySet}
    public = publics.get(type(policy), PublicRule)
    return public(*(getattr(policy, field.name) for field in fields(policy)))


def policy_for(source: PolicySource, problems: Sequence[Problem], **options: Any) -> PublicPolicy:
    """As `load_policy`, but "bundled" follows the first problem's datatype, layout and grouping."""
    if source == BUNDLED and problems:
        first, family = problems[0], options.get("family")
        kind = {"dtype": options.get("dtype") or first.dtype, "layout": first.layout}
        source = read_unbound(
            BUNDLED, arch=options.get("arch"), grouped=first.experts > 1, families=[family], **kind
        )
    return load_policy(source, **options)
