"""Fitting a selector to a matrix of readings, and cross-validating the fit on withheld (N, K) groups."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from workbench.fitting.cost_fitting import fit_cost_model
from workbench.fitting.matrix import Losses, Matrix, greedy_order, legality, within_budget
from workbench.fitting.tree_growth import grow_tree
from workbench.model.cancelling import check_cancelled
from workbench.model.problem import MAX_SIZE
from workbench.model.routing import MAX_EXPERTS
from workbench.numerics.arrays import Array
from workbench.policies.candidate import VENDOR, Candidate, Shape, first_legal, reachable
from workbench.policies.fitted import Efficiency, Recipe, Validation
from workbench.policies.selectors import Selector
from workbench.policies.selectors.model import CostModel, ModelSelector
from workbench.policies.selectors.table import TableSelector
from workbench.policies.selectors.tree import TreeSelector

KINDS = ("table", "tree", "model")
FOLDS = 5

Picker = Callable[[Sequence[Shape]], Sequence[Candidate]]
"""Gives a policy's pick for each shape."""

_UNMEASURED_LOSS = 0.03
"""Added to a cell's predicted loss, so that a reading is preferred to a prediction."""
_NEIGHBOURS = 2000
"""How many made-up shapes around the measured ones a tree is also trained on."""
_LEAST_GROUPS = 10
"""With fewer (N, K) groups, the cost model knows too little of other shapes to teach a tree."""
_IMITATION_LEAVES = 256
_THREADS = 3
"""How many folds are fitted at once. More would only wait for Python's interpreter lock."""
_BUDGETS = (1, 2, 4, 8, 16, 32)
_TOP_KS = (1, 2, 4, 8, 16)


@dataclass
class FitProgress:
    steps: int = 0
    """Two for the fit itself and for each fold: the losses, then the selector. 0 until the data is read."""
    done: int = 0


PROGRESS: ContextVar[FitProgress | None] = ContextVar("fit_progress", default=None)
"""Set by the panel, to follow a fit from another thread."""


class Learner:
    """One fit: on all the shapes, or on those that a fold keeps."""

    def __init__(self, matrix: Matrix, recipe: Recipe, baseline: Picker) -> None:
        self._matrix, self._recipe, self._baseline = matrix, recipe, baseline
        self._cu_count = max(1, matrix.scope.cu_count)

    @cached_property
    def costs(self) -> CostModel:
        return fit_cost_model(self._matrix)

    @cached_property
    def losses(self) -> Losses:
        """The losses on the measured shapes. The cost model fills their gaps, which no score ever sees."""
        matrix, recipe = self._matrix, self._recipe
        values, pickable = matrix.loss, self._pickable(matrix.legal)
        gaps = pickable & np.isnan(values)
        if gaps.any() and (recipe.kind != "table" or recipe.max_kernels is not None):
            predicted = self.costs.log_costs(matrix.shapes, matrix.kernels)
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
            augmented = len(set(self._matrix.groups)) >= _LEAST_GROUPS
            examples = losses + self._predicted(losses.kernels) if augmented else losses
            return grow_tree(examples, self._cu_count, recipe.max_leaves)
        rankings = {
            shape: reachable(losses.kernels[j] for j in np.argsort(row, kind="stable") if np.isfinite(row[j]))
            for shape, row in zip(losses.shapes, losses.values, strict=True)
        }
        if recipe.kind == "table":
            return TableSelector(rankings)
        measured = {shape: first_legal(ranking, shape) for shape, ranking in rankings.items()}
        kernels, competes = list(losses.kernels[:-1]), self._matrix.vendor_competes
        return ModelSelector(
            self.costs, kernels, competes, recipe.margin, self._imitation(losses.kernels), measured
        )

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
        """Predicted losses on shapes near the measured ones. They keep a tree from overfitting."""
        shapes, weights = self._neighbours
        pickable = self._pickable(legality(kernels, shapes))
        costs = np.where(pickable, self.costs.log_costs(shapes, kernels), np.inf)
        least = np.where(pickable.any(axis=1), costs.min(axis=1), 0)[:, None]
        return self._favouring_baseline(Losses(shapes, kernels, weights, costs - least))

    def _imitation(self, kernels: tuple[Candidate, ...]) -> TreeSelector:
        """A tree that picks as the baseline does, since a file cannot hold a Python function."""
        shapes = self._matrix.shapes + self._neighbours[0]
        agrees = self._is_baseline(shapes, kernels)
        columns = [j for j, kernel in enumerate(kernels) if kernel != VENDOR and agrees[:, j].any()]
        losses = Losses(shapes, kernels, np.ones(len(shapes)), 1.0 - agrees).among(columns)
        return grow_tree(losses, self._cu_count, _IMITATION_LEAVES)

    @cached_property
    def _neighbours(self) -> tuple[tuple[Shape, ...], Array]:
        """Shapes and weights from recombining and jittering the measured sizes, keeping their alignment."""
        rng, measured = np.random.default_rng(self._recipe.seed), np.array(self._matrix.shapes)
        dims, batched = measured.shape[1], self._matrix.scope.spec.batched
        origins = rng.integers(len(measured), size=_NEIGHBOURS)
        others = np.take_along_axis(measured, rng.integers(len(measured), size=(_NEIGHBOURS, dims)), axis=0)
        sizes = np.where(rng.random(others.shape) < 0.3, others, measured[origins])
        steps = np.gcd(sizes, [64, 128, 128, 1, 1][:dims])
        spread = np.where(rng.random(others.shape) < [0.25, 1, 1, batched, 1][:dims], 0.3, 0)
        moved = np.rint(sizes * np.exp(rng.normal(0, spread)) / steps).astype("int64")
        most = np.array([*[MAX_SIZE] * 4, MAX_EXPERTS][:dims])
        shapes = np.clip(moved, [1, 1, 1, 1 + batched, 2][:dims], most // steps) * steps
        weights = self._matrix.weights[origins] * 3 * len(measured) / _NEIGHBOURS
        return tuple(map(tuple, shapes.tolist())), weights


def folds(matrix: Matrix, seed: int) -> list[Array]:
    """For each fold, which shapes it withholds."""
    count = len(set(matrix.groups))
    fold = np.random.default_rng(seed).permutation(count)[matrix.groups] % FOLDS
    return [fold == number for number in range(min(FOLDS, count))] if count > 1 else []


def _inherit(context: Context) -> None:
    """Gives a pool's thread its caller's context variables, one of which cancels the fit."""
    for variable, value in context.items():
        variable.set(value)


def _always_vendor(shapes: Sequence[Shape]) -> list[Candidate]:
    return [VENDOR] * len(shapes)


def fit_and_validate(
    matrix: Matrix, recipe: Recipe, baseline: Picker = _always_vendor
) -> tuple[Selector, Validation]:
    from threadpoolctl import threadpool_limits

    turn = threading.Lock()

    def in_turn(shapes: Sequence[Shape]) -> Sequence[Candidate]:
        with turn:  # The baseline may be a user's function, which need not be thread-safe.
            return baseline(shapes)

    def fit(part: Matrix) -> tuple[Learner, Selector]:
        learner = Learner(part, recipe, in_turn)
        step(lambda: learner.losses)
        return learner, step(learner.selector)

    def step(work: Callable[[], Any]) -> Any:
        check_cancelled()
        result = work()
        with turn:
            progress.done += 1
        return result

    masks, progress = folds(matrix, recipe.seed), PROGRESS.get() or FitProgress()
    progress.steps = 2 * (1 + len(masks))
    pool = ThreadPoolExecutor(_THREADS, initializer=_inherit, initargs=(copy_context(),))
    try:
        with threadpool_limits(1):  # BLAS threads gain nothing here, and spin where cores are shared.
            (_, selector), *others = pool.map(fit, [matrix, *(matrix.take(~mask) for mask in masks)])
            return selector, _validation(matrix, recipe, zip(masks, others, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def _validation(
    matrix: Matrix, recipe: Recipe, fits: Iterable[tuple[Array, tuple[Learner, Selector]]]
) -> Validation:
    picks: dict[Shape, Candidate] = {}
    table_picks: dict[Shape, Candidate] = {}
    by_budget: dict[int, Array] = defaultdict(lambda: np.full(len(matrix.shapes), np.nan))
    by_top_k: dict[int, Array] = defaultdict(lambda: np.full(len(matrix.shapes), np.nan))
    own = len(matrix.kernels) - 1
    for withheld, (learner, selector) in fits:
        unseen = matrix.take(withheld)
        picks |= {shape: first_legal(selector.rank(shape)[0], shape) for shape in unseen.shapes}
        if recipe.kind != "table":
            table_picks |= _table_picks(selector, learner.losses.shapes, unseen.shapes)
        order = greedy_order(learner.losses, _BUDGETS[-1])
        for budget in dict.fromkeys(min(budget, own) for budget in _BUDGETS):
            by_budget[budget][withheld] = _best_of(unseen, np.isin(range(own), order[:budget]))
        if recipe.kind == "model":
            costs = learner.costs.log_costs(unseen.shapes, unseen.kernels[:-1])
            places = (
                np.where(unseen.legal[:, :-1], costs, np.inf).argsort(axis=1, kind="stable").argsort(axis=1)
            )
            for k in (k for k in _TOP_KS if k < own):
                by_top_k[k][withheld] = _best_of(unseen, places < k)
    if not picks:
        return Validation()

    def score(picked: Mapping[Shape, Candidate]) -> Efficiency:
        return Efficiency.of([matrix.efficiency(s, picked[s]) for s in matrix.shapes], matrix.weights)

    budgets, top_ks = (
        {n: Efficiency.of(v, matrix.weights) for n, v in each.items()} for each in (by_budget, by_top_k)
    )
    as_table = Validation(table_picks, score(table_picks)) if table_picks else None
    return Validation(picks, score(picks), budgets, top_ks, as_table)


def _table_picks(
    selector: Selector, rows: Sequence[Shape], shapes: Sequence[Shape]
) -> dict[Shape, Candidate]:
    """What a table of the selector's picks for `rows` would pick for `shapes`."""
    lookup, rank = TableSelector(dict.fromkeys(rows, ())), cache(selector.rank)
    return {shape: first_legal(rank(lookup.row_for(shape)[0])[0], shape) for shape in shapes}


def _best_of(matrix: Matrix, among: Array) -> Array:
    """The efficiency of the best reading among some kernels and the vendor's library, where it competes."""
    own_us = np.fmin.reduce(np.where(among, matrix.contest_us[:, :-1], np.nan), axis=1)
    fallback_us = matrix.contest_us[:, -1]
    if not matrix.scope.reference_only:
        unserved = ~(among & matrix.legal[:, :-1]).any(axis=1)
        fallback_us = np.where(unserved & np.isnan(fallback_us), matrix.latency_us[:, -1], fallback_us)
    return np.where(matrix.contested, np.minimum(1, matrix.best_us / np.fmin(own_us, fallback_us)), np.nan)
