"""Searching for a tree's splits."""

from typing import NamedTuple

import numpy as np

from workbench.policies.matrix import Array

_BINS = 64
_PLAINER_BY = 1.02
"""Features come from plain to involved, and a later one has to gain this much more."""
_NOTHING = 1e-9
_SOFT_LOSS = 0.1
"""In the softened loss, a kernel that loses much more than this is simply a bad one."""
_SOFT_SHARE = 0.3


class Plan(NamedTuple):
    gain: float
    feature: int
    threshold: float


class Splitter:
    def __init__(self, values: Array, losses: Array, shares: Array) -> None:
        """`values` is features by shapes, and `losses` shapes by kernels."""
        self.values, self.costs = values, losses * shares[:, None]
        merit = np.exp((losses.min(axis=1, keepdims=True) - losses) / _SOFT_LOSS)
        self._sums = np.column_stack([self.costs, merit * shares[:, None], shares])
        self._bins = np.array([np.searchsorted(_edges(column), column) for column in values])

    def for_new_leaves(self, rows: Array) -> Plan:
        """The split that saves most with one kernel a side, plus a bonus for parting unlike shapes."""
        count, costs = self.costs.shape[1], self.costs[rows]
        if len(rows) < 2 or costs.sum(axis=0).min() - costs.min(axis=1).sum() <= _NOTHING:
            return Plan(0, 0, 0)

        def worth(sums: Array) -> Array:
            merits = sums[count:-1]
            alike = np.einsum("k...,k...->...", merits, merits) / np.maximum(sums[-1], _NOTHING)
            return _SOFT_SHARE * _SOFT_LOSS * alike - sums[:count].min(axis=0)

        below, total = self._below(rows, self._sums[rows]), self._sums[rows].sum(axis=0)[:, None, None]
        return self._best(rows, worth(below) + worth(total - below) - worth(total))

    def for_subtrees(
        self, rows: Array, extra: Array, feature: int, threshold: float
    ) -> tuple[int, float] | None:
        """A better split than this one. `extra` is what each row loses more by going low than high."""
        if len(rows) < 2:
            return None
        now = extra[self.values[feature, rows] <= threshold].sum()
        plan = self._best(rows, now - self._below(rows, extra[:, None])[0])
        return (plan.feature, plan.threshold) if plan.gain > 0 else None

    def _below(self, rows: Array, amounts: Array) -> Array:
        """Columns by features by bins: the sum over the rows in that bin and those before it."""
        from scipy.sparse import csc_array

        features = len(self._bins)
        places = (self._bins[:, rows].T + np.arange(features) * _BINS).ravel()
        starts = np.arange(len(rows) + 1) * features
        member = csc_array((np.ones(len(places)), places, starts), shape=(features * _BINS, len(rows)))
        sums = (member @ amounts).reshape(features, _BINS, -1).cumsum(axis=1)
        return np.ascontiguousarray(np.moveaxis(sums, -1, 0))  # Reducing over a short last axis is slow.

    def _best(self, rows: Array, gains: Array) -> Plan:
        bins, cuts = self._bins[:, rows], np.arange(_BINS)
        parts = (bins.min(axis=1, keepdims=True) <= cuts) & (cuts < bins.max(axis=1, keepdims=True))
        gains = np.where(parts, gains, 0)
        by_feature = gains.max(axis=1)
        if by_feature.max() <= _NOTHING:
            return Plan(0, 0, 0)
        feature = int(np.argmax(by_feature * _PLAINER_BY >= by_feature.max()))
        low, column = bins[feature] <= gains[feature].argmax(), self.values[feature, rows]
        threshold = _between(column[low].max(), column[~low].min(), is_m=feature == 0)
        return Plan(float(by_feature[feature]), feature, threshold)


def _edges(column: Array) -> Array:
    """The bins' upper ends. A little is added, lest values that differ only by rounding be parted."""
    distinct = np.unique(column)
    ends = (
        distinct
        if len(distinct) < _BINS
        else np.quantile(column, np.arange(1, _BINS) / _BINS, method="lower")
    )
    return np.unique(ends) * (1 + _NOTHING)


def _between(low: float, high: float, is_m: bool) -> float:
    """A short number near the middle. M is cut at the lower size, since one more row can start a tile."""
    if is_m:
        return float(low)
    middle, slack = (low * high) ** 0.5, (high - low) / 4
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 13))
    return next(
        (value for value in rounded if low <= value < high and abs(value - middle) <= slack), float(low)
    )
