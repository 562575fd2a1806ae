"""Efficiency: the best measured time over the picked time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Efficiency:
    """The figures are None where no pick was measured."""

    mean: float | None
    """Geometric, and weighted by the shapes' weights."""
    p10: float | None
    worst: float | None
    shapes: int
    """Those that the figures cover."""
    missing: int
    """Those left out because the pick was never measured on them."""

    @classmethod
    def of(cls, values: ArrayLike, weights: ArrayLike) -> "Efficiency":
        every = np.asarray(values, float)
        known = every[np.isfinite(every)]
        if not len(known):
            return cls(None, None, None, 0, len(every))
        figures = (weighted_mean(every, weights), float(np.quantile(known, 0.1)), float(known.min()))
        return cls(*figures, len(known), len(every) - len(known))

    def __str__(self) -> str:
        missing = f"; {self.missing} more had a pick that was never measured" if self.missing else ""
        if self.mean is None:
            return f"unknown: none of the {self.missing} picks was measured"
        return (
            f"{self.mean:.1%} (P10 {self.p10:.1%}, worst {self.worst:.1%}) on {self.shapes} shapes{missing}"
        )


def weighted_mean(ratios: ArrayLike, weights: ArrayLike) -> float:
    """The geometric mean of those that are known. Where all their weights are 0, they count alike."""
    logs, shares = np.log(np.asarray(ratios, float)), np.asarray(weights, float)
    logs, shares = logs[np.isfinite(logs)], shares[np.isfinite(logs)]
    if not len(logs):
        return np.nan
    return float(np.exp(np.average(logs, weights=shares if shares.any() else None)))
