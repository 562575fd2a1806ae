"""Comparing policies' picks with a baseline's, shape by shape, on the times in a store."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.families.base import Family
from workbench.fitting.fit import covers, narrowed, picks_from
from workbench.fitting.matrix import Matrix
from workbench.fitting.training_data import Readings, TrainingData, gather, single
from workbench.formats.problems import ProblemSource
from workbench.model.errors import InputError
from workbench.model.problem import DIMS
from workbench.model.reading import Status
from workbench.model.spec import GemmSpec
from workbench.policies.candidate import VENDOR, Candidate, Shape, named_sizes
from workbench.policies.fitted import FittedPolicy, own_validation
from workbench.policies.policy import Policy, Scope, warn
from workbench.policies.policy_set import policy_for_kind
from workbench.policies.rules.catalogue import Catalogue

MISSING = "missing"
REFERENCE_ONLY = "yardstick"
"""The status of a pick that falls back to a reference-only baseline."""
LEAST_REGRESSION = 0.01
"""A slowdown is a regression if it exceeds both this share and twice its standard error."""


@dataclass(frozen=True)
class Timing:
    status: str
    latency_us: float = math.nan
    uncertainty: float = math.nan


class PolicyPicks(NamedTuple):
    policy: Policy
    kernels: Sequence[Candidate]
    """Its pick for each shape."""


class _ShapePicks(NamedTuple):
    """One policy's picks for one shape."""

    kernel: Candidate
    fitted: bool
    """Whether the policy's fit saw this N and K."""
    held_out: Candidate | None
    """The pick of a fit that did not see them. None if no such fit was asked about this shape."""


def _compared(before: Timing, after: Timing, changed: bool) -> tuple[float, float, bool]:
    """The speedup, its relative standard error, and whether it is a regression."""
    speedup = before.latency_us / after.latency_us
    error = math.hypot(before.uncertainty, after.uncertainty) * changed
    return speedup, error, speedup < 1 - max(LEAST_REGRESSION, 2 * error)


@dataclass(frozen=True)
class ScoredPicks:
    """The picks of some policies on one scope's shapes, and what is known of their times."""

    scope: Scope
    weights: Mapping[Shape, float]
    baseline: PolicyPicks
    picks: Mapping[str, PolicyPicks]
    """By the name that each policy has in the scores."""
    matrix: Matrix | None
    """The readings of the shapes that were swept, whose best kernel is therefore known."""
    timings: Mapping[tuple[Shape, Candidate], Timing] = field(default_factory=dict)
    barred: Sequence[Candidate] = ()
    readings: pd.DataFrame | None = None
    """The rows that the times came from."""

    def cells(self) -> Iterator[tuple[Shape, Candidate]]:
        """The shapes and kernels that need a time."""
        picked = (each.kernels for each in (self.baseline, *self.picks.values()))
        for shape, *kernels in zip(self.weights, *picked, strict=True):
            yield from ((shape, kernel) for kernel in dict.fromkeys([*kernels, VENDOR]))

    def stored(self) -> dict[tuple[Shape, Candidate], Timing]:
        return {cell: self._read(*cell) for cell in self.cells()}

    def rows(self) -> Iterator[dict[str, Any]]:
        """Picks as fitted are compared with each other, and so are the held-out picks of both policies."""
        rivals = self._with_held_out(*self.baseline)
        for name, picks in self.picks.items():
            for shape, old, new in zip(self.weights, rivals, self._with_held_out(*picks), strict=True):
                row = {"policy": name, "dtype": self.scope.dtype, **dict(zip("MNK", shape, strict=False))}
                row |= {"weight": self.weights[shape], **self._against(shape, old.kernel, new.kernel)}
                row |= {"fitted": new.fitted, **self._held_out(shape, old.held_out, new.held_out)}
                counts = {dim: named_sizes(shape)[dim] for dim in DIMS[3:]}
                yield row | {"baseline_fitted": old.fitted, **counts, "kind": self.scope.what}

    def _with_held_out(self, policy: Policy, kernels: Sequence[Candidate]) -> list[_ShapePicks]:
        seen = {shape[1:3] for shape in policy.shapes} if isinstance(policy, FittedPolicy) else set()
        withheld = own_validation(policy).picks if isinstance(policy, FittedPolicy) else {}
        return [
            _ShapePicks(kernel, True, withheld.get(shape))
            if shape[1:3] in seen
            else _ShapePicks(kernel, False, kernel)
            for shape, kernel in zip(self.weights, kernels, strict=True)
        ]

    def _against(self, shape: Shape, old: Candidate, new: Candidate) -> dict[str, Any]:
        before, after = self.timings[shape, old], self._as_pick(new, self.timings[shape, new])
        vendor_us = self.timings[shape, VENDOR].latency_us
        speedup, error, regression = _compared(before, after, old != new)
        return {
            "kernel": new.name,
            "tile": new.tile,
            "status": after.status,
            "latency_us": after.latency_us,
            "baseline_kernel": old.name,
            "baseline_tile": old.tile,
            "baseline_status": before.status,
            "baseline_us": before.latency_us,
            "changed": old != new,
            "speedup": speedup,
            "uncertainty": error,
            "regression": regression,
            "vendor_us": vendor_us,
            "vendor_speedup": vendor_us / after.latency_us,
        }

    def _held_out(self, shape: Shape, old: Candidate | None, new: Candidate | None) -> dict[str, Any]:
        """The held-out columns. Blank if a fit saw this N and K only in other shapes, or with no sweep."""
        matrix, efficiency = self.matrix, np.nan
        if new is None or matrix is None or shape not in matrix.row:
            old = new = None
        else:
            efficiency = matrix.efficiency(shape, new)
        before = self._read(shape, old) if old else Timing(MISSING)
        after = self._as_pick(new, self._read(shape, new)) if new else Timing(MISSING)
        speedup, _, regression = _compared(before, after, old != new)
        return {
            "held_out_kernel": new and new.name,
            "held_out_tile": new and new.tile,
            "efficiency": efficiency,
            "held_out_speedup": speedup,
            "held_out_baseline_kernel": old and old.name,
            "held_out_regression": regression,
        }

    def _as_pick(self, kernel: Candidate, timing: Timing) -> Timing:
        """A reference-only baseline does only part of the job, so picking it earns a policy no time."""
        return Timing(REFERENCE_ONLY) if kernel == VENDOR and self.scope.reference_only else timing

    def _read(self, shape: Shape, kernel: Candidate) -> Timing:
        matrix = self.matrix
        if kernel in self.barred:
            return Timing(Status.FAILED.value)
        if matrix is None or shape not in matrix.row or kernel not in matrix.column:
            return Timing(MISSING)
        at = matrix.row[shape], matrix.column[kernel]
        if np.isnan(matrix.latency_us[at]):
            return Timing(MISSING)
        return Timing(Status.OK.value, float(matrix.latency_us[at]), float(matrix.uncertainty[at]))


@dataclass(frozen=True)
class ScoreRequest:
    """The checked arguments of `score_policies`."""

    policies: Mapping[str, Policy]
    baseline: Policy
    store: Path
    readings: Callable[[], Readings]
    """Reads the store on first use, because confirming also works where there is no store yet."""
    family_names: list[str] | None
    families: list[Family]
    filters: Mapping[str, Any]
    problems: ProblemSource | None
    vendor: bool
    each_kind: bool = False
    """Whether every kind of GEMM is scored apart, as the parts of a policy for several kinds are."""

    @property
    def fitted(self) -> list[FittedPolicy]:
        return [each for each in (*self.policies.values(), self.baseline) if isinstance(each, FittedPolicy)]

    def training_data(self, scope: Scope) -> TrainingData:
        return gather(self.readings().select(scope, self.family_names), self.families, self.vendor)

    def trial(self, catalogue: Catalogue, weights: dict[Shape, float], matrix: Matrix | None) -> ScoredPicks:
        scope = catalogue.scope

        def picks(policy: Policy) -> PolicyPicks:
            if isinstance(policy, FittedPolicy) and (foreign := policy.scope.foreign(scope)):
                warn(f"{policy.name} {foreign}")
            return PolicyPicks(policy, picks_from(catalogue, policy, list(weights)))

        if not covers(self.baseline, scope):
            raise InputError(f"the baseline {self.baseline.name} does not cover {scope.what}")
        picked = {name: picks(each) for name, each in self.policies.items() if covers(each, scope)}
        baseline = picks(policy_for_kind(self.baseline, scope.spec) or self.baseline)
        return ScoredPicks(scope, weights, baseline, picked, matrix, barred=catalogue.barred)


def stored_trials(request: ScoreRequest) -> list[ScoredPicks]:
    scopes = request.readings().scopes(family=request.family_names, **request.filters)
    for policy in request.fitted:
        if not any(covers(policy, scope) for scope in scopes):
            held = "; ".join(dict.fromkeys(scope.what for scope in scopes))
            raise InputError(f"{policy.name} covers {policy.scope.what}, and the results hold only: {held}")
    if request.fitted:  # Of a mixture, take the policies' kinds, and their own device if it is there.
        covered = [scope for scope in scopes if any(covers(policy, scope) for policy in request.fitted)]
        scopes = [scope for scope in covered if any(p.scope == scope for p in request.fitted)] or covered
        if others := sorted({s.where for s in covered} - {s.where for s in scopes}):
            warn(f"not scored, as no policy here was fitted on it: {', '.join(others)}; --device chooses it")
    if left := [name for name in request.filters.get("dtype", ()) if all(s.dtype != name for s in scopes)]:
        warn(f"not scored, as no fitted policy here covers its results: {', '.join(left)}")
    if request.each_kind:
        single(list(dict.fromkeys(replace(s, spec=scopes[0].spec) for s in scopes)))
    elif request.fitted or "dtype" in request.filters:  # Each datatype is then scored apart.
        single(list(dict.fromkeys(replace(s, spec=_without_types(s.spec)) for s in scopes)))
    else:
        single(scopes)
    done = []
    for each in scopes:
        alike = [each] if request.each_kind else [scope for scope in scopes if scope.dtype == each.dtype]
        data = request.training_data(single(alike))
        matrix = narrowed(data.matrix, request.problems)
        if not matrix.shapes:
            raise InputError(f"there is nothing to score on: no kernel passed for {matrix.scope}")
        weights = dict(zip(matrix.shapes, matrix.weights.tolist(), strict=True))
        trial = request.trial(data.catalogue, weights, matrix)
        done.append(replace(trial, matrix=swept(data), timings=trial.stored(), readings=data.selection.cells))
    return done


def _without_types(spec: GemmSpec) -> GemmSpec:
    """What must agree between the datatypes of one report. Quantised types often differ in a bias."""
    return replace(spec, dtype="", out_dtype="", epilogue=replace(spec.epilogue, d_operands=()))


def swept(data: TrainingData) -> Matrix:
    """The matrix without the shapes that were only confirmed."""
    matrix = data.matrix
    return matrix.take(np.array([shape in data.selection.swept for shape in matrix.shapes], bool))
