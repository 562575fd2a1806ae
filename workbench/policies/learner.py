"""From a matrix of readings to a selector."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from workbench.model.problem import MAX_SIZE
from workbench.policies.budget import Losses, within_budget
from workbench.policies.candidate import VENDOR, Candidate, Shape, first_legal, reachable
from workbench.policies.cost_model import CostModel
from workbench.policies.matrix import Array, Matrix, legality
from workbench.policies.model import Model
from workbench.policies.table import Table
from workbench.policies.tree import Tree
from workbench.policies.tree_growth import grow_tree

KINDS = ("table", "tree", "model")

Selector = Table | Tree | Model
Baseline = Callable[[Sequence[Shape]], Sequence[Candidate]]

_UNMEASURED_LOSS = 0.03
"""Added to a cell's predicted loss, so that a reading is preferred to a prediction."""
_NEIGHBOURS = 2000
_LEAST_GROUPS = 10
"""With fewer (N, K) groups, the cost model knows too little of other shapes to teach a tree."""
_IMITATION_LEAVES = 256


@dataclass(frozen=True)
class Recipe:
    kind: str
    max_kernels: int | None
    max_leaves: int
    margin: float
    baseline: str
    vendor: bool
    seed: int


class Learner:
    def __init__(self, matrix: Matrix, recipe: Recipe, baseline: Baseline) -> None:
        self._matrix, self._recipe, self._baseline = matrix, recipe, baseline
        self._cu_count = max(1, matrix.scope.cu_count)

    @cached_property
    def costs(self) -> CostModel:
        return CostModel.fit(self._matrix)

    @cached_property
    def losses(self) -> Losses:
        """On the measured shapes. Gaps in the results are predicted: for fitting, never for a score."""
        matrix, recipe = self._matrix, self._recipe
        values, pickable = matrix.loss, self._pickable(matrix.legal)
        gaps = pickable & np.isnan(values)
        if gaps.any() and (recipe.kind != "table" or recipe.max_kernels is not None):
            predicted = self.costs.log_costs(matrix.shapes, matrix.kernels, fast=True)
            predicted -= np.take_along_axis(predicted, np.nanargmin(values, axis=1)[:, None], axis=1)
            values = np.where(gaps, np.maximum(predicted, 0) + _UNMEASURED_LOSS, values)
        values = np.where(pickable & np.isfinite(values), values, np.inf)
        winners = np.take_along_axis(matrix.uncertainty, values.argmin(axis=1)[:, None], axis=1)
        noise = 2 * np.hypot(matrix.uncertainty, winners)
        return self._favouring_baseline(Losses(matrix.shapes, matrix.kernels, matrix.weights, values), noise)

    def selector(self) -> Selector:
        recipe = self._recipe
        losses = self.losses.among(within_budget(self.losses, recipe.max_kernels))
        if recipe.kind == "tree":
            taught = len(set(self._matrix.groups)) >= _LEAST_GROUPS
            lessons = losses + self._predicted(losses.kernels) if taught else losses
            return grow_tree(lessons, self._cu_count, recipe.max_leaves)
        rankings = {
            shape: reachable(losses.kernels[j] for j in np.argsort(row, kind="stable") if np.isfinite(row[j]))
            for shape, row in zip(losses.shapes, losses.values, strict=True)
        }
        if recipe.kind == "table":
            return Table(rankings)
        measured = {shape: first_legal(ranking, shape) for shape, ranking in rankings.items()}
        kernels, competes = list(losses.kernels[:-1]), self._matrix.vendor_competes
        return Model(self.costs, kernels, competes, recipe.margin, self._imitation(losses.kernels), measured)

    def _pickable(self, legal: Array) -> Array:
        return np.column_stack([legal[:, :-1], np.full(len(legal), self._matrix.vendor_competes)])

    def _is_baseline(self, shapes: Sequence[Shape], kernels: Sequence[Candidate]) -> Array:
        column = {kernel: j for j, kernel in enumerate(kernels)}
        return np.array([column.get(pick, -1) for pick in self._baseline(shapes)])[:, None] == range(
            len(kernels)
        )

    def _favouring_baseline(self, losses: Losses, noise: Array | float = 0) -> Losses:
        head_start = np.maximum(math.log1p(self._recipe.margin), noise) + 1e-9
        return replace(
            losses, values=losses.values - head_start * self._is_baseline(losses.shapes, losses.kernels)
        )

    def _predicted(self, kernels: tuple[Candidate, ...]) -> Losses:
        """The cost model's view of shapes around the measured ones, lest a tree learn those by rote."""
        shapes, weights = self._neighbours
        pickable = self._pickable(legality(kernels, shapes))
        costs = np.where(pickable, self.costs.log_costs(shapes, kernels, fast=True), np.inf)
        least = np.where(pickable.any(axis=1), costs.min(axis=1), 0)[:, None]
        return self._favouring_baseline(Losses(shapes, kernels, weights, costs - least))

    def _imitation(self, kernels: tuple[Candidate, ...]) -> Tree:
        """A tree that picks as the baseline does, since a file cannot hold a Python function."""
        shapes = self._matrix.shapes + self._neighbours[0]
        agrees = self._is_baseline(shapes, kernels)
        columns = [j for j, kernel in enumerate(kernels) if kernel != VENDOR and agrees[:, j].any()]
        losses = Losses(shapes, kernels, np.ones(len(shapes)), 1.0 - agrees).among(columns)
        return grow_tree(losses, self._cu_count, _IMITATION_LEAVES)

    @cached_property
    def _neighbours(self) -> tuple[tuple[Shape, ...], Array]:
        """Measured sizes, recombined and moved a little, with their alignment kept."""
        rng, measured = np.random.default_rng(self._recipe.seed), np.array(self._matrix.shapes)
        origins = rng.integers(len(measured), size=_NEIGHBOURS)
        others = np.take_along_axis(measured, rng.integers(len(measured), size=(_NEIGHBOURS, 3)), axis=0)
        sizes = np.where(rng.random(others.shape) < 0.3, others, measured[origins])
        steps = np.gcd(sizes, [64, 128, 128])
        spread = np.where(rng.random(others.shape) < [0.25, 1, 1], 0.3, 0)
        moved = np.rint(sizes * np.exp(rng.normal(0, spread)) / steps).astype("int64")
        shapes = np.clip(moved, 1, MAX_SIZE // steps) * steps
        weights = self._matrix.weights[origins] * 3 * len(measured) / _NEIGHBOURS
        return tuple((m, n, k) for m, n, k in shapes.tolist()), weights
