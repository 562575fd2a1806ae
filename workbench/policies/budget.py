"""What each kernel loses on each shape, and the few kernels that together lose the least."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench.policies.candidate import Candidate, Shape
from workbench.policies.matrix import Array

_UNSERVED = 0.5
"""What a shape with no legal kernel loses, beyond what its slowest kernel would."""
_SWAP_ROUNDS = 3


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
        weights, values = (
            np.concatenate([self.weights, other.weights]),
            np.vstack([self.values, other.values]),
        )
        return Losses(self.shapes + other.shapes, self.kernels, weights, values)

    def with_fallback(self) -> Array:
        """Where a kernel is illegal a later choice takes over, taken to lose what a typical one does."""
        known = np.ma.masked_invalid(self.values)
        typical = np.ma.median(known, axis=1).filled(0)[:, None] + 0.01
        values = np.where(np.isfinite(self.values), self.values, typical)
        values[:, ~np.isfinite(self.values).any(axis=0)] = values.max() + _UNSERVED
        return values


def greedy_order(losses: Losses, limit: int) -> list[int]:
    """Columns, each the one that saves most beside those before it. The vendor's library is free."""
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
    """The greedy choice, improved by swaps: its first all-rounders are often outdone by later specialists."""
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
