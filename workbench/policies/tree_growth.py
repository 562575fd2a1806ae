"""Growing a tree that loses the least time. A classifier would count a 1% miss like a 50% one.

It is grown too large on a softened loss, under which a split also earns by setting up a later one. Then each
split is chosen again for the subtrees that it has, and the best subtree within the leaf limit is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from workbench.policies.budget import Losses
from workbench.policies.candidate import Candidate, reachable
from workbench.policies.matrix import Array
from workbench.policies.splits import Splitter
from workbench.policies.table import Ranking
from workbench.policies.tree import SIZE_MEASURES, TILE_MEASURES, Feature, Node, Split, Tree

_MAX_TILINGS = 16
_MAX_DEPTH = 24
_OVERGROWTH = 2
_REFINEMENTS = 2
_LEAF_PRICE = 5e-5
"""Of the mean loss: a leaf that adds less efficiency than this is following noise."""


@dataclass(eq=False)
class _Branch:
    rows: Array
    depth: int
    feature: int = 0
    threshold: float = 0
    children: tuple["_Branch", ...] = ()


def grow_tree(losses: Losses, cu_count: int, max_leaves: int) -> Tree:
    features = _features(losses.kernels)
    m, n, k = np.array(losses.shapes, float).T
    values = np.array([feature.values(m, n, k, cu_count) for feature in features])
    splitter = Splitter(values, losses.with_fallback(), losses.weights / losses.weights.sum())
    root = _grown(splitter, _OVERGROWTH * max_leaves)
    for _ in range(_REFINEMENTS):
        _refine(root, splitter)
    root = min(_prunings(root, splitter, max_leaves).values(), key=lambda pruning: pruning[0])[1]
    _refine(root, splitter)

    def node(branch: _Branch) -> Node:
        if not branch.children:
            return _ranking(losses, splitter.costs, branch.rows)
        low, high = (node(child) if len(child.rows) else None for child in branch.children)
        if low is None or high is None or low == high:
            return low if low is not None else high or ()
        return Split(features[branch.feature], branch.threshold, low, high)

    return Tree(node(root), cu_count)


def _features(kernels: Sequence[Candidate]) -> list[Feature]:
    """From plain to involved."""
    every = dict.fromkeys((k.count("tile_m"), k.count("tile_n"), k.count("split_k")) for k in kernels)
    tilings = [tiling for tiling in every if tiling != (1, 1, 1)][:_MAX_TILINGS]
    return [
        *map(Feature, SIZE_MEASURES),
        *(Feature(measure, tiling) for measure in TILE_MEASURES for tiling in tilings),
        *(Feature("fill", first, second) for first, second in combinations(tilings, 2)),
    ]


def _sides(branch: _Branch, rows: Array, splitter: Splitter) -> tuple[Array, Array]:
    low = splitter.values[branch.feature, rows] <= branch.threshold
    return rows[low], rows[~low]


def _grown(splitter: Splitter, max_leaves: int) -> _Branch:
    """Best first: each step splits the leaf whose split saves the most."""
    root = _Branch(np.arange(len(splitter.costs)), 0)
    plans = {root: splitter.for_new_leaves(root.rows)}
    while len(plans) < max_leaves and plans[leaf := max(plans, key=lambda each: plans[each].gain)].gain > 0:
        _, leaf.feature, leaf.threshold = plans.pop(leaf)
        leaf.children = tuple(_Branch(rows, leaf.depth + 1) for rows in _sides(leaf, leaf.rows, splitter))
        for child in leaf.children:
            plans[child] = splitter.for_new_leaves(child.rows if child.depth < _MAX_DEPTH else child.rows[:0])
    return root


def _refine(branch: _Branch, splitter: Splitter) -> None:
    def costs(subtree: _Branch, rows: Array) -> Array:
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


def _reroute(branch: _Branch, splitter: Splitter) -> None:
    for child, rows in zip(branch.children, _sides(branch, branch.rows, splitter), strict=False):
        child.rows = rows
        _reroute(child, splitter)


def _prunings(branch: _Branch, splitter: Splitter, max_leaves: int) -> dict[int, tuple[float, _Branch]]:
    """For each number of leaves, the subtree that loses the least, and its loss."""
    loss = float(splitter.costs[branch.rows].sum(axis=0).min())
    best = {1: (loss + _LEAF_PRICE, _Branch(branch.rows, branch.depth))}
    if branch.children:
        lows, highs = (_prunings(child, splitter, max_leaves) for child in branch.children)
        for i, (low_loss, low) in lows.items():
            for j, (high_loss, high) in highs.items():
                if i + j <= max_leaves and low_loss + high_loss < best.get(i + j, best[1])[0]:
                    split = _Branch(branch.rows, branch.depth, branch.feature, branch.threshold, (low, high))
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
