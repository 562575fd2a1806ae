"""One scope's readings as a matrix of shapes by kernels, and the choice of kernels within a budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from workbench.model.problem import DIMS
from workbench.model.reading import BASELINE, Stage, Status
from workbench.numerics.arrays import Array
from workbench.policies.candidate import VENDOR, Candidate, Shape
from workbench.policies.policy import Scope
from workbench.results.winners import uncertainty

_SCREENING_SLACK = 1.04
"""Another run's screening reading that beats the final's winner by less than this is put down to noise."""
_JUST_BEHIND = 1.001
_UNSERVED = 0.5
"""What a shape with no legal kernel loses, beyond what its slowest kernel would."""
_SWAP_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Matrix:
    scope: Scope
    shapes: tuple[Shape, ...]
    kernels: tuple[Candidate, ...]
    """The vendor's library is the last."""
    weights: Array
    latency_us: Array
    """NaN where there is no `ok` reading."""
    uncertainty: Array
    final: Array
    legal: Array
    vendor_competes: bool
    contested: Array
    """For each shape, whether two or more kernels were tried. A lone kernel would always score 100%."""

    @classmethod
    def of(cls, scope: Scope, cells: pd.DataFrame, kernels: Sequence[Candidate], vendor: bool) -> "Matrix":
        """`cells` has a row for each shape and kernel. Only `kernels` and the vendor's library are taken."""
        everyone = (*kernels, VENDOR)
        column = {(kernel.family, kernel.config.key): j for j, kernel in enumerate(everyone)}
        ok = cells[cells["status"] == Status.OK]
        columns = np.array([column.get(key, -1) for key in zip(ok["family"], ok["config"], strict=True)], int)
        ok, columns = ok[columns >= 0], columns[columns >= 0]
        sizes, rows = np.unique(ok[scope.dims].to_numpy("int64"), axis=0, return_inverse=True)
        shapes = tuple(map(tuple, sizes.tolist()))

        def spread(values: pd.Series, blank: float | bool) -> Array:
            table = np.full((len(shapes), len(everyone)), blank)
            table[rows.ravel(), columns] = values.to_numpy(table.dtype)
            return table

        weights = np.ones(len(shapes))
        weights[rows.ravel()] = ok["weight"].to_numpy(float)
        latency_us = spread(_behind_their_finals(ok), np.nan)
        # Each time is scaled by the vendor's in its run, or a busy machine would look like a slow kernel.
        drift = latency_us[:, -1:] / spread(ok["baseline_us"], np.nan)
        latency_us *= np.where(np.isfinite(drift), drift, 1)
        competes = vendor and not scope.reference_only and bool(np.isfinite(latency_us[:, -1]).any())
        measured = (latency_us, spread(uncertainty(ok), 0.0), spread(ok["stage"] == Stage.FINAL, False))
        tried = cells[(cells["family"] != BASELINE) | competes].value_counts(scope.dims).to_dict()
        contested = np.array([tried.get(shape, 0) > 1 for shape in shapes], bool)
        legal = legality(everyone, shapes)
        return cls(scope, shapes, everyone, weights, *measured, legal, competes, contested)

    def take(self, rows: Array) -> "Matrix":
        """Only the shapes at which `rows` is true."""
        arrays = ("weights", "latency_us", "uncertainty", "final", "legal", "contested")
        shapes = tuple(shape for shape, kept in zip(self.shapes, rows, strict=True) if kept)
        return replace(self, shapes=shapes, **{name: getattr(self, name)[rows] for name in arrays})

    @cached_property
    def row(self) -> dict[Shape, int]:
        return {shape: i for i, shape in enumerate(self.shapes)}

    @cached_property
    def column(self) -> dict[Candidate, int]:
        return {kernel: j for j, kernel in enumerate(self.kernels)}

    @cached_property
    def groups(self) -> Array:
        """A number for each shape's (N, K)."""
        return np.unique([shape[1:3] for shape in self.shapes], axis=0, return_inverse=True)[1].ravel()

    @cached_property
    def contest_us(self) -> Array:
        """The latencies to rank by. A screening time just ahead of the final's winner is put behind it."""
        times = self.latency_us.copy()
        if not self.vendor_competes:
            times[:, -1] = np.nan
        winner_us = np.fmin.reduce(np.where(self.final, times, np.nan), axis=1, keepdims=True)
        lucky = ~self.final & (times <= winner_us) & (times * _SCREENING_SLACK > winner_us)
        return np.where(lucky, winner_us * _JUST_BEHIND, times)

    @cached_property
    def best_us(self) -> Array:
        return np.fmin.reduce(self.contest_us, axis=1)

    @cached_property
    def loss(self) -> Array:
        """The logarithm of each cell's time over its shape's best. NaN where it is not known."""
        return np.log(self.contest_us / self.best_us[:, None])

    def efficiency(self, shape: Shape, kernel: Candidate) -> float:
        """The best time over this kernel's. NaN if it has no time or no rival, or is a reference only."""
        if (
            shape not in self.row
            or not self.contested[self.row[shape]]
            or kernel not in self.column
            or (kernel == VENDOR and self.scope.reference_only)
        ):
            return np.nan
        i, j = self.row[shape], self.column[kernel]
        picked_us = self.latency_us[i, j] if kernel == VENDOR else self.contest_us[i, j]
        return float(np.minimum(1, self.best_us[i] / picked_us))


def _behind_their_finals(ok: pd.DataFrame) -> pd.Series:
    """A kernel that missed its run's final lost to the finalists, even if the machine then slowed."""
    final = ok["stage"] == Stage.FINAL
    contests = [ok[name] for name in (*DIMS, "family", "run")]
    winner_us = ok["latency_us"].where(final).groupby(contests).transform("min")
    return ok["latency_us"].where(final, np.fmax(ok["latency_us"], winner_us * _JUST_BEHIND))


def legality(kernels: Sequence[Candidate], shapes: Sequence[Shape]) -> Array:
    admits = [[kernel.admits(shape) for kernel in kernels] for shape in shapes]
    return np.array(admits, bool).reshape(len(shapes), len(kernels))


@dataclass(frozen=True, eq=False)
class Losses:
    shapes: tuple[Shape, ...]
    kernels: tuple[Candidate, ...]
    """The vendor's library is the last."""
    weights: Array
    values: Array
    """The logarithm of the time over the best. Infinite where the kernel cannot be picked."""

    def among(self, columns: Sequence[int]) -> "Losses":
        """These kernels, and the vendor's library."""
        kept = [*columns, len(self.kernels) - 1]
        return replace(self, kernels=tuple(self.kernels[j] for j in kept), values=self.values[:, kept])

    def __add__(self, other: "Losses") -> "Losses":
        weights = np.concatenate([self.weights, other.weights])
        return Losses(
            self.shapes + other.shapes, self.kernels, weights, np.vstack([self.values, other.values])
        )

    def with_fallback(self) -> Array:
        """`values`, with the shape's median loss where a kernel is illegal, since another then takes over."""
        known = np.ma.masked_invalid(self.values)
        typical = np.ma.median(known, axis=1).filled(0)[:, None] + 0.01
        values = np.where(np.isfinite(self.values), self.values, typical)
        values[:, ~np.isfinite(self.values).any(axis=0)] = values.max() + _UNSERVED
        return values


def greedy_order(losses: Losses, limit: int) -> list[int]:
    """Kernels' columns, each saving the most on top of those before it and the vendor's library."""
    costs, chosen = _costs(losses), list[int]()
    least = costs[:, -1]
    while len(chosen) < min(limit, len(losses.kernels) - 1):
        totals = np.minimum(costs[:, :-1], least[:, None]).sum(axis=0)
        if totals.min() >= least.sum() - 1e-12:
            break
        chosen.append(int(totals.argmin()))
        least = np.minimum(least, costs[:, chosen[-1]])
    return chosen


def within_budget(losses: Losses, max_kernels: int | None) -> list[int]:
    """The columns of the best few kernels: a greedy choice, then swaps, as early picks get redundant."""
    if max_kernels is None or max_kernels >= len(losses.kernels) - 1:
        return list(range(len(losses.kernels) - 1))
    costs, chosen = _costs(losses), greedy_order(losses, max_kernels)
    for _ in range(_SWAP_ROUNDS):
        for place in range(len(chosen)):
            others = costs[:, [*chosen[:place], *chosen[place + 1 :], -1]].min(axis=1, keepdims=True)
            totals = np.minimum(costs[:, :-1], others).sum(axis=0)
            if totals.min() < totals[chosen[place]] - 1e-12:
                chosen[place] = int(totals.argmin())
    return chosen


def _costs(losses: Losses) -> Array:
    unserved = np.ma.masked_invalid(losses.values).max(axis=1).filled(0)[:, None] + _UNSERVED
    return np.where(np.isfinite(losses.values), losses.values, unserved) * losses.weights[:, None]
