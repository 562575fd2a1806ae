"""One policy against a baseline and the vendor's library, shape by shape."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.model.reading import Status
from workbench.policies.candidate import VENDOR, Candidate, Shape
from workbench.policies.fitted import FittedPolicy
from workbench.policies.matrix import Matrix
from workbench.policies.policy import Policy
from workbench.policies.scope import Scope

MISSING = "missing"
YARDSTICK = "yardstick"
LEAST_REGRESSION = 0.01
"""A slowdown counts from here, and from twice its standard error."""


@dataclass(frozen=True)
class Timing:
    status: str
    latency_us: float = math.nan
    uncertainty: float = math.nan


@dataclass(frozen=True)
class Trial:
    """The picks of some policies on one scope's shapes, and what is known of their times."""

    scope: Scope
    weights: Mapping[Shape, float]
    baseline: Sequence[Candidate]
    picks: Sequence[tuple[str, Policy, Sequence[Candidate]]]
    matrix: Matrix | None
    """Of the shapes that were swept, whose best kernel is therefore known."""
    timings: Mapping[tuple[Shape, Candidate], Timing] = field(default_factory=dict)
    barred: Sequence[Candidate] = ()

    def cells(self) -> Iterator[tuple[Shape, Candidate]]:
        """Those that need a time."""
        for shape, *kernels in zip(self.weights, self.baseline, *(p[2] for p in self.picks), strict=True):
            yield from ((shape, kernel) for kernel in dict.fromkeys([*kernels, VENDOR]))

    def stored(self) -> dict[tuple[Shape, Candidate], Timing]:
        return {cell: self._read(*cell) for cell in self.cells()}

    def rows(self) -> Iterator[dict[str, Any]]:
        for name, policy, kernels in self.picks:
            seen = {shape[1:] for shape in policy.shapes} if isinstance(policy, FittedPolicy) else set()
            withheld = policy.validation.picks if isinstance(policy, FittedPolicy) else {}
            for shape, old, new in zip(self.weights, self.baseline, kernels, strict=True):
                fitted = shape[1:] in seen
                row = {"policy": name, "dtype": self.scope.dtype, **dict(zip("MNK", shape, strict=True))}
                row |= {"weight": self.weights[shape], **self._against(shape, old, new), "fitted": fitted}
                yield row | self._held_out(shape, old, withheld.get(shape) if fitted else new)

    def _against(self, shape: Shape, old: Candidate, new: Candidate) -> dict[str, Any]:
        before, after = self.timings[shape, old], self._as_pick(new, self.timings[shape, new])
        vendor_us = self.timings[shape, VENDOR].latency_us
        speedup = before.latency_us / after.latency_us
        error = math.hypot(before.uncertainty, after.uncertainty) * (old != new)
        return {
            **{"kernel": new.name, "tile": new.tile, "status": after.status, "latency_us": after.latency_us},
            **{"baseline_kernel": old.name, "baseline_tile": old.tile, "baseline_status": before.status},
            **{
                "baseline_us": before.latency_us,
                "changed": old != new,
                "speedup": speedup,
                "uncertainty": error,
            },
            "regression": speedup < 1 - max(LEAST_REGRESSION, 2 * error),
            **{"vendor_us": vendor_us, "vendor_speedup": vendor_us / after.latency_us},
        }

    def _held_out(self, shape: Shape, old: Candidate, kernel: Candidate | None) -> dict[str, Any]:
        """Blank where the fit saw this N and K at other Ms only, or where the shape was never swept."""
        matrix = self.matrix
        if kernel is None or matrix is None or shape not in matrix.row:
            return {
                "held_out_kernel": None,
                "held_out_tile": None,
                "efficiency": np.nan,
                "held_out_speedup": np.nan,
            }
        speedup = (
            self._read(shape, old).latency_us / self._as_pick(kernel, self._read(shape, kernel)).latency_us
        )
        names = {"held_out_kernel": kernel.name, "held_out_tile": kernel.tile}
        return names | {"efficiency": matrix.efficiency(shape, kernel), "held_out_speedup": speedup}

    def _as_pick(self, kernel: Candidate, timing: Timing) -> Timing:
        """A yardstick's time is one to be measured against, and earns a policy nothing."""
        return Timing(YARDSTICK) if kernel == VENDOR and self.scope.yardstick else timing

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
