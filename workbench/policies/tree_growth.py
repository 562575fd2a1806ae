"""Growing a tree that loses the least time. A classifier would count a 1% miss like a 50% one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from workbench.policies.budget import Losses
from workbench.policies.candidate import Candidate, reachable
from workbench.policies.matrix import Array
from workbench.policies.table import Ranking
from workbench.policies.tree import SIZE_MEASURES, TILE_MEASURES, Feature, Node, Split, Tree

_MAX_TILINGS = 16
_MAX_DEPTH = 24
_LEAST_GAIN = 1e-4
"""Of the mean loss: a split that adds less than 0.01% of efficiency is following noise."""
_PLAINER_BY = 1.02
"""Features come from plain to involved, and a later one has to gain this much more."""


@dataclass(eq=False)
class _Branch:
    rows: Array
    depth: int
    gain: float = 0
    feature: int = 0
    threshold: float = 0
    children: tuple["_Branch", "_Branch"] | None = None


def grow_tree(losses: Losses, cu_count: int, max_leaves: int) -> Tree:
    """Best first: each step splits the leaf whose split saves the most."""
    features = _features(losses.kernels)
    m, n, k = np.array(losses.shapes, float).T
    values = np.array([feature.values(m, n, k, cu_count) for feature in features])
    costs = losses.with_fallback() * (losses.weights / losses.weights.sum())[:, None]
    root = _planned(np.arange(len(costs)), 0, values, costs)
    leaves = [root]
    while len(leaves) < max_leaves and (leaf := max(leaves, key=lambda each: each.gain)).gain > _LEAST_GAIN:
        low = values[leaf.feature, leaf.rows] <= leaf.threshold
        first, second = (_planned(leaf.rows[side], leaf.depth + 1, values, costs) for side in (low, ~low))
        leaf.children = (first, second)
        leaves.remove(leaf)
        leaves += leaf.children

    def node(branch: _Branch) -> Node:
        if branch.children is None:
            return _ranking(losses, costs, branch.rows)
        low, high = map(node, branch.children)
        return low if low == high else Split(features[branch.feature], branch.threshold, low, high)

    return Tree(node(root), cu_count)


def _features(kernels: Sequence[Candidate]) -> list[Feature]:
    every = dict.fromkeys((k.count("tile_m"), k.count("tile_n"), k.count("split_k")) for k in kernels)
    tilings = [tiling for tiling in every if tiling != (1, 1, 1)][:_MAX_TILINGS]
    return [
        *map(Feature, SIZE_MEASURES),
        *(Feature(measure, tiling) for measure in TILE_MEASURES for tiling in tilings),
        *(Feature("fill", first, second) for first, second in combinations(tilings, 2)),
    ]


def _planned(rows: Array, depth: int, values: Array, costs: Array) -> _Branch:
    """A leaf, with its best split."""
    branch, own = _Branch(rows, depth), np.ascontiguousarray(costs[rows].T)
    totals = own.sum(axis=1, keepdims=True)
    if depth == _MAX_DEPTH or totals.min() - own.min(axis=0).sum() <= _LEAST_GAIN:
        return branch
    for feature, column in enumerate(values[:, rows]):
        order = np.argsort(column, kind="stable")
        ordered = column[order]
        cuts = np.flatnonzero(ordered[1:] > ordered[:-1] * (1 + 1e-9))
        if not len(cuts):
            continue
        below = own.take(order, axis=1).cumsum(axis=1).take(cuts, axis=1)
        gains = totals.min() - below.min(axis=0) - (totals - below).min(axis=0)
        if gains.max() > branch.gain * _PLAINER_BY:
            cut = cuts[gains.argmax()]
            branch.gain, branch.feature = float(gains.max()), feature
            branch.threshold = _between(ordered[cut], ordered[cut + 1], is_m=feature == 0)
    return branch


def _between(low: float, high: float, is_m: bool) -> float:
    """A short number near the middle. M is cut at the lower size, since one more row can start a tile."""
    if is_m:
        return float(low)
    middle, slack = (low * high) ** 0.5, (high - low) / 4
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 13))
    return next(
        (value for value in rounded if low <= value < high and abs(value - middle) <= slack), float(low)
    )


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
