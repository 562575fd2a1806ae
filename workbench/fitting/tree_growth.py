"""Growing a decision tree that loses the least time. A classifier would count a 1% miss like a 50% one.

The tree is first grown too large, on a softened loss that also rewards a split for preparing a later one.
Then each split is chosen again for the subtrees below it, and the tree is pruned to the leaf limit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from workbench.fitting.matrix import Losses
from workbench.model.cancelling import check_cancelled
from workbench.numerics.arrays import Array
from workbench.policies.candidate import Candidate, Ranking, reachable
from workbench.policies.selectors.tree import TILE_MEASURES, Feature, Node, Split, TreeSelector, size_measures

_BINS = 64
_PLAINER_BY = 1.02
"""Features are ordered from simple to complex, and a later one has to gain this much more to be chosen."""
_NOTHING = 1e-9
_SOFT_LOSS = 0.1
"""In the softened loss, a kernel that loses much more than this is simply a bad one."""
_SOFT_SHARE = 0.3
_MAX_TILINGS = 16
_MAX_DEPTH = 24
_OVERGROWTH = 2
_REFINEMENTS = 2
_LEAF_PRICE = 5e-5
"""A leaf that lowers the mean loss by less than this is following noise, and is pruned."""


class SplitPlan(NamedTuple):
    gain: float
    feature: int
    threshold: float


class Splitter:
    """Finds the best split of a set of shapes, from histograms of their features."""

    def __init__(self, values: Array, losses: Array, shares: Array, first_is_m: bool) -> None:
        """`values` is features by shapes, and `losses` shapes by kernels."""
        self._first_is_m = first_is_m
        self.values, self.costs = values, losses * shares[:, None]
        merit = np.exp((losses.min(axis=1, keepdims=True) - losses) / _SOFT_LOSS)
        self._sums = np.column_stack([self.costs, merit * shares[:, None], shares])
        self._bins = np.array([np.searchsorted(_edges(column), column) for column in values])

    def for_new_leaves(self, rows: Array) -> SplitPlan:
        """The split that saves most with one kernel a side, plus a bonus for parting unlike shapes."""
        count, costs = self.costs.shape[1], self.costs[rows]
        if len(rows) < 2 or costs.sum(axis=0).min() - costs.min(axis=1).sum() <= _NOTHING:
            return SplitPlan(0, 0, 0)

        def worth(sums: Array) -> Array:
            merits = sums[count:-1]
            alike = np.einsum("k...,k...->...", merits, merits) / np.maximum(sums[-1], _NOTHING)
            return _SOFT_SHARE * _SOFT_LOSS * alike - sums[:count].min(axis=0)

        below, total = self._below(rows, self._sums[rows]), self._sums[rows].sum(axis=0)[:, None, None]
        return self._best(rows, worth(below) + worth(total - below) - worth(total))

    def for_subtrees(
        self, rows: Array, extra: Array, feature: int, threshold: float
    ) -> tuple[int, float] | None:
        """A better feature and threshold, if any. `extra` is each row's loss going low less going high."""
        if len(rows) < 2:
            return None
        now = extra[self.values[feature, rows] <= threshold].sum()
        plan = self._best(rows, now - self._below(rows, extra[:, None])[0])
        return (plan.feature, plan.threshold) if plan.gain > 0 else None

    def _below(self, rows: Array, amounts: Array) -> Array:
        """Columns by features by bins: the sum over the rows in that bin and those before it."""
        from scipy.sparse import csc_array

        check_cancelled()
        features = len(self._bins)
        places = (self._bins[:, rows].T + np.arange(features) * _BINS).ravel()
        starts = np.arange(len(rows) + 1) * features
        member = csc_array((np.ones(len(places)), places, starts), shape=(features * _BINS, len(rows)))
        sums = (member @ amounts).reshape(features, _BINS, -1).cumsum(axis=1)
        return np.ascontiguousarray(np.moveaxis(sums, -1, 0))  # Reducing over a short last axis is slow.

    def _best(self, rows: Array, gains: Array) -> SplitPlan:
        bins, cuts = self._bins[:, rows], np.arange(_BINS)
        parts = (bins.min(axis=1, keepdims=True) <= cuts) & (cuts < bins.max(axis=1, keepdims=True))
        gains = np.where(parts, gains, 0)
        by_feature = gains.max(axis=1)
        if by_feature.max() <= _NOTHING:
            return SplitPlan(0, 0, 0)
        feature = int(np.argmax(by_feature * _PLAINER_BY >= by_feature.max()))
        low, column = bins[feature] <= gains[feature].argmax(), self.values[feature, rows]
        threshold = _between(column[low].max(), column[~low].min(), is_m=self._first_is_m and feature == 0)
        return SplitPlan(float(by_feature[feature]), feature, threshold)


def _edges(column: Array) -> Array:
    """The bins' upper ends. A little is added, so that values that differ only by rounding share a bin."""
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


@dataclass(eq=False)
class _Subtree:
    rows: Array
    depth: int
    feature: int = 0
    threshold: float = 0
    children: tuple["_Subtree", ...] = ()


def grow_tree(losses: Losses, cu_count: int, max_leaves: int) -> TreeSelector:
    shapes = np.array(losses.shapes, float)
    features = _features(losses.kernels, shapes.shape[1])
    values = np.array([feature.values(shapes, cu_count) for feature in features])
    shares = losses.weights / losses.weights.sum()
    splitter = Splitter(values, losses.with_fallback(), shares, first_is_m=features[0].measure == "M")
    root = _grown(splitter, _OVERGROWTH * max_leaves)
    for _ in range(_REFINEMENTS):
        _refine(root, splitter)
    root = min(_prunings(root, splitter, max_leaves).values(), key=lambda pruning: pruning[0])[1]
    _refine(root, splitter)

    def node(branch: _Subtree) -> Node:
        if not branch.children:
            return _ranking(losses, splitter.costs, branch.rows)
        low, high = (node(child) if len(child.rows) else None for child in branch.children)
        if low is None or high is None or low == high:
            return low if low is not None else high or ()
        return Split(features[branch.feature], branch.threshold, low, high)

    return TreeSelector(node(root), cu_count)


def _features(kernels: Sequence[Candidate], dims: int) -> list[Feature]:
    """The features that a split may test, from simple to complex."""
    every = dict.fromkeys((k.count("tile_m"), k.count("tile_n"), k.count("split_k")) for k in kernels)
    tilings = [tiling for tiling in every if tiling != (1, 1, 1)][:_MAX_TILINGS]
    return [
        # Rows an expert come before M, so that a rule also serves another number of experts.
        *map(Feature, sorted(size_measures(dims), key=lambda measure: measure != "M/experts")),
        *(Feature(measure, tiling) for measure in TILE_MEASURES for tiling in tilings),
        *(Feature("fill", first, second) for first, second in combinations(tilings, 2)),
    ]


def _sides(branch: _Subtree, rows: Array, splitter: Splitter) -> tuple[Array, Array]:
    low = splitter.values[branch.feature, rows] <= branch.threshold
    return rows[low], rows[~low]


def _grown(splitter: Splitter, max_leaves: int) -> _Subtree:
    """Best first: each step splits the leaf whose split saves the most."""
    root = _Subtree(np.arange(len(splitter.costs)), 0)
    plans = {root: splitter.for_new_leaves(root.rows)}
    while len(plans) < max_leaves and plans[leaf := max(plans, key=lambda each: plans[each].gain)].gain > 0:
        _, leaf.feature, leaf.threshold = plans.pop(leaf)
        leaf.children = tuple(_Subtree(rows, leaf.depth + 1) for rows in _sides(leaf, leaf.rows, splitter))
        for child in leaf.children:
            plans[child] = splitter.for_new_leaves(child.rows if child.depth < _MAX_DEPTH else child.rows[:0])
    return root


def _refine(branch: _Subtree, splitter: Splitter) -> None:
    """Chooses each split again from the top down, keeping the subtrees below it."""

    def costs(subtree: _Subtree, rows: Array) -> Array:
        """What these rows would lose in it, with the picks that its leaves have now."""
        if not subtree.children:
            return splitter.costs[rows, splitter.costs[subtree.rows].sum(axis=0).argmin()]
        low, found = splitter.values[subtree.feature, rows] <= subtree.threshold, np.empty(len(rows))
        for child, side in zip(subtree.children, (low, ~low), strict=True):
            found[side] = costs(child, rows[side]) if side.any() else 0
        return found

    if branch.children:
        extra = costs(branch.children[0], branch.rows) - costs(branch.children[1], branch.rows)
        if better := splitter.for_subtrees(branch.rows, extra, branch.feature, branch.threshold):
            branch.feature, branch.threshold = better
            _reroute(branch, splitter)
        for child in branch.children:
            _refine(child, splitter)


def _reroute(branch: _Subtree, splitter: Splitter) -> None:
    for child, rows in zip(branch.children, _sides(branch, branch.rows, splitter), strict=False):
        child.rows = rows
        _reroute(child, splitter)


def _prunings(branch: _Subtree, splitter: Splitter, max_leaves: int) -> dict[int, tuple[float, _Subtree]]:
    """For each number of leaves, the subtree that loses the least, and its loss."""
    loss = float(splitter.costs[branch.rows].sum(axis=0).min())
    best = {1: (loss + _LEAF_PRICE, _Subtree(branch.rows, branch.depth))}
    if branch.children:
        lows, highs = (_prunings(child, splitter, max_leaves) for child in branch.children)
        for i, (low_loss, low) in lows.items():
            for j, (high_loss, high) in highs.items():
                if i + j <= max_leaves and low_loss + high_loss < best.get(i + j, best[1])[0]:
                    split = _Subtree(branch.rows, branch.depth, branch.feature, branch.threshold, (low, high))
                    best[i + j] = (low_loss + high_loss, split)
    return best


def _ranking(losses: Losses, costs: Array, rows: Array) -> Ranking:
    """The best kernel, then the best for the shapes that it is illegal on, and so on."""
    order: list[int] = []
    overall, left = costs[rows].sum(axis=0), rows
    usable = [j for j in range(len(losses.kernels)) if np.isfinite(losses.values[:, j]).any()]
    while usable:
        on_left = costs[left].sum(axis=0)
        serving = [j for j in usable if np.isfinite(losses.values[left, j]).any()] or usable
        order.append(min(serving, key=lambda j: (on_left[j], overall[j])))
        usable.remove(order[-1])
        left = left[~np.isfinite(losses.values[left, order[-1]])]
    return reachable(losses.kernels[j] for j in order)
