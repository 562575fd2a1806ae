"""Several fitted policies as one, with a policy for each kind of GEMM."""

import html
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from workbench.model.errors import InputError, counted
from workbench.model.problem import Problem
from workbench.model.spec import GemmSpec
from workbench.policies.borrowing import distance
from workbench.policies.candidate import VENDOR
from workbench.policies.fitted import FittedPolicy, nearest_for
from workbench.policies.policy import Decision, Policy


@dataclass(frozen=True, repr=False, eq=False)
class PolicySet(Policy):
    name: str
    policies: tuple[FittedPolicy, ...]
    """One for each kind of GEMM. Where a problem names no datatype, the earlier ones' come first."""

    def __post_init__(self) -> None:
        if not self.policies:
            raise InputError(f"{self.name} holds no policy")
        kind, count = Counter(policy.scope.spec for policy in self.policies).most_common(1)[0]
        if count > 1:
            raise InputError(f"{self.name} has {count} policies for {kind}; accepted: one for each kind")
        named = (replace(policy, name=f"{self.name} ({policy.scope.what})") for policy in self.policies)
        object.__setattr__(self, "policies", tuple(named))

    def _choose(self, problems: Sequence[Problem]) -> list[Decision]:
        return [self._choice(problem) for problem in problems]

    def _choice(self, problem: Problem) -> Decision:
        def distance_to(policy: FittedPolicy) -> tuple[int, ...]:
            return distance(policy.scope.spec, policy.scope.spec_of(problem))

        covering = [policy for policy in self.policies if policy.scope.covers(problem)]
        kinds = dict.fromkeys(policy.scope.named_kind(problem) for policy in self.policies)
        borrowing = filter(None, (nearest_for(self.policies, kind) for kind in kinds if kind))
        if policy := min(covering, key=distance_to, default=None) or next(borrowing, None):
            return policy._choose([problem])[0]
        asked = f"{problem} in {self.policies[0].scope.spec_of(problem)}"
        return Decision(VENDOR, f"the policy covers only {kinds_text(self)}, not {asked}")

    def provenance(self) -> list[str]:
        """A line for the whole, and one for each kind."""
        return [
            f"Policies for {counted(len(self.policies), 'kind')} of GEMM",
            *(policy.provenance()[0] for policy in self.policies),
        ]

    def __repr__(self) -> str:
        return "\n\n".join([self.provenance()[0], *map(FittedPolicy.__repr__, self.policies)])

    def _repr_html_(self) -> str:
        parts = (
            f"<details><summary>{html.escape(policy.provenance()[0])}</summary>{policy._repr_html_()}</details>"
            for policy in self.policies
        )
        return f"<p>{self.provenance()[0]}</p>{''.join(parts)}"


def fitted_in(policy: Policy) -> tuple[FittedPolicy, ...]:
    """The fitted policies that a policy consists of. A rule has none."""
    if isinstance(policy, PolicySet):
        return policy.policies
    return (policy,) if isinstance(policy, FittedPolicy) else ()


def policy_for_kind(policy: Policy, spec: GemmSpec) -> FittedPolicy | None:
    """A policy's own part for this kind of GEMM, or else one that borrows a ranking. A rule has neither."""
    return nearest_for(fitted_in(policy), spec)


def kinds_text(policy: Policy) -> str:
    return "; ".join(each.scope.what for each in fitted_in(policy))
