"""Setting policies up to be scored: on which scopes and shapes, and with which times."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.families.base import Family
from workbench.formats.problems import ProblemSource
from workbench.model.errors import InputError
from workbench.policies.candidate import Candidate, Shape
from workbench.policies.fitted import FittedPolicy
from workbench.policies.matrix import Matrix
from workbench.policies.policy import Policy, choices
from workbench.policies.rules import RulePolicy
from workbench.policies.scope import Scope
from workbench.policies.scoring import Trial
from workbench.policies.selection import Readings, ResultSource, single
from workbench.results.results import Results, store_path
from workbench.workflows.catalogue import Catalogue
from workbench.workflows.evidence import Evidence, gather
from workbench.workflows.fit import narrowed
from workbench.workflows.notes import warn

Done = list[tuple[Trial, pd.DataFrame]]
"""Each trial, with the rows that its times came from."""


@dataclass(frozen=True)
class Request:
    policies: Mapping[str, Policy]
    baseline: Policy
    results: ResultSource
    read: Callable[[], Readings]
    """Reads the results once, and only if asked: there may be none yet to confirm against."""
    family_names: list[str] | None
    families: list[Family]
    filters: Mapping[str, Any]
    problems: ProblemSource | None
    vendor: bool

    @property
    def readings(self) -> Readings:
        return self.read()

    @property
    def store(self) -> Path:
        return self.results.path if isinstance(self.results, Results) else store_path(self.results)

    @property
    def fitted(self) -> list[FittedPolicy]:
        return [
            policy for policy in (*self.policies.values(), self.baseline) if isinstance(policy, FittedPolicy)
        ]

    def evidence(self, scope: Scope) -> Evidence:
        return gather(self.readings.select(scope, self.family_names), self.families, self.vendor)

    def trial(self, catalogue: Catalogue, weights: Mapping[Shape, float], matrix: Matrix | None) -> Trial:
        scope = catalogue.scope
        problems = [scope.problem(shape) for shape in weights]

        def picks(policy: Policy) -> list[Candidate]:
            if isinstance(policy, FittedPolicy) and (foreign := policy.scope.foreign(scope)):
                warn(f"{policy.name} {foreign}")
            bound = policy.over(catalogue) if isinstance(policy, RulePolicy) else policy
            return [choice.kernel for choice in choices(bound, problems)]

        if not covers(self.baseline, scope):
            raise InputError(f"the baseline {self.baseline.name} does not cover {scope.what}")
        picked = [
            (name, policy, picks(policy)) for name, policy in self.policies.items() if covers(policy, scope)
        ]
        return Trial(scope, weights, picks(self.baseline), picked, matrix, barred=catalogue.barred)


def stored_trials(request: Request) -> Done:
    scopes = request.readings.scopes(family=request.family_names, **request.filters)
    for policy in request.fitted:
        if not any(covers(policy, scope) for scope in scopes):
            held = "; ".join(dict.fromkeys(scope.what for scope in scopes))
            raise InputError(f"{policy.name} covers {policy.scope.what}, and the results hold only: {held}")
    if request.fitted:  # A fitted policy chooses from a mixture: its own device if that is there.
        covered = [scope for scope in scopes if any(covers(policy, scope) for policy in request.fitted)]
        scopes = [scope for scope in covered if any(p.scope == scope for p in request.fitted)] or covered
        if others := sorted({s.where for s in covered} - {s.where for s in scopes}):
            warn(f"not scored, as no policy here was fitted on it: {', '.join(others)}; --device chooses it")
    if left := [name for name in request.filters.get("dtype", ()) if all(s.dtype != name for s in scopes)]:
        warn(f"not scored, as no fitted policy here covers its results: {', '.join(left)}")
    apart = bool(request.fitted) or "dtype" in request.filters
    single(
        list(dict.fromkeys(replace(s, dtype="", out_dtype="", d_operands=()) if apart else s for s in scopes))
    )
    done = []
    for dtype in dict.fromkeys(scope.dtype for scope in scopes):
        evidence = request.evidence(single([scope for scope in scopes if scope.dtype == dtype]))
        matrix = narrowed(evidence.matrix, request.problems)
        if not matrix.shapes:
            raise InputError(f"there is nothing to score on: no kernel passed for {matrix.scope}")
        weights = dict(zip(matrix.shapes, matrix.weights.tolist(), strict=True))
        trial = request.trial(Catalogue.of(evidence), weights, matrix)
        done.append(
            (replace(trial, matrix=swept(evidence), timings=trial.stored()), evidence.selection.cells)
        )
    return done


def covers(policy: Policy, scope: Scope) -> bool:
    return not isinstance(policy, FittedPolicy) or policy.scope.covers(scope.problem((1, 1, 1)))


def swept(evidence: Evidence) -> Matrix:
    matrix = evidence.matrix
    return matrix.take(np.array([shape in evidence.selection.swept for shape in matrix.shapes], bool))
