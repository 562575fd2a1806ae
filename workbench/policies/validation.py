"""Held-out picks: what the same fit picks for a shape when its whole (N, K) group is withheld."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from workbench.policies.budget import greedy_order
from workbench.policies.candidate import Candidate, Shape, first_legal
from workbench.policies.efficiency import Efficiency
from workbench.policies.learner import Baseline, Learner, Recipe, Selector
from workbench.policies.matrix import Array, Matrix

FOLDS = 5

_THREADS = 3
"""More would only wait for the interpreter."""
_BUDGETS = (1, 2, 4, 8, 16, 32)
_TOP_KS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Validation:
    """Empty where there was only one group, and so nothing to hold out."""

    picks: dict[Shape, Candidate] = field(default_factory=dict)
    efficiency: Efficiency | None = None
    by_budget: dict[int, Efficiency] = field(default_factory=dict)
    """Of the best among that many kernels, chosen without the shape's group: a ceiling for any selector."""
    by_top_k: dict[int, Efficiency] = field(default_factory=dict)
    """For a model: of the best among its first k, which a guided sweep would find."""


def folds(matrix: Matrix, seed: int) -> list[Array]:
    """For each fold, which shapes it withholds."""
    count = len(set(matrix.groups))
    fold = np.random.default_rng(seed).permutation(count)[matrix.groups] % FOLDS
    return [fold == number for number in range(min(FOLDS, count))] if count > 1 else []


def fit_and_validate(matrix: Matrix, recipe: Recipe, baseline: Baseline) -> tuple[Selector, Validation]:
    from threadpoolctl import threadpool_limits

    if recipe.kind != "table":
        import sklearn.ensemble  # noqa: F401  # The limit reaches only the libraries that are loaded.
    turn = threading.Lock()

    def in_turn(shapes: Sequence[Shape]) -> Sequence[Candidate]:
        with turn:  # The baseline may be a user's function.
            return baseline(shapes)

    def fit(part: Matrix) -> tuple[Learner, Selector]:
        # One fit is too small to gain from OpenMP's threads, which spin and stall where cores are shared.
        with threadpool_limits(1, "openmp"):
            learner = Learner(part, recipe, in_turn)
            return learner, learner.selector()

    masks, pool = folds(matrix, recipe.seed), ThreadPoolExecutor(_THREADS)
    try:
        with threadpool_limits(1):
            (_, selector), *others = pool.map(fit, [matrix, *(matrix.take(~mask) for mask in masks)])
            return selector, _validation(matrix, recipe, zip(masks, others, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def _validation(
    matrix: Matrix, recipe: Recipe, fits: Iterable[tuple[Array, tuple[Learner, Selector]]]
) -> Validation:
    picks: dict[Shape, Candidate] = {}
    by_budget: dict[int, Array] = defaultdict(lambda: np.full(len(matrix.shapes), np.nan))
    by_top_k: dict[int, Array] = defaultdict(lambda: np.full(len(matrix.shapes), np.nan))
    own = len(matrix.kernels) - 1
    for withheld, (learner, selector) in fits:
        unseen = matrix.take(withheld)
        picks |= {shape: first_legal(selector.rank(shape)[0], shape) for shape in unseen.shapes}
        order = greedy_order(learner.losses, _BUDGETS[-1])
        for budget in dict.fromkeys(min(budget, own) for budget in _BUDGETS):
            by_budget[budget][withheld] = _best_of(unseen, np.isin(range(own), order[:budget]))
        if recipe.kind == "model":
            costs = learner.costs.log_costs(unseen.shapes, unseen.kernels[:-1], fast=True)
            places = (
                np.where(unseen.legal[:, :-1], costs, np.inf).argsort(axis=1, kind="stable").argsort(axis=1)
            )
            for k in (k for k in _TOP_KS if k < own):
                by_top_k[k][withheld] = _best_of(unseen, places < k)
    if not picks:
        return Validation()
    overall = Efficiency.of(
        [matrix.efficiency(shape, picks[shape]) for shape in matrix.shapes], matrix.weights
    )
    curves = (
        {n: Efficiency.of(v, matrix.weights) for n, v in each.items()} for each in (by_budget, by_top_k)
    )
    return Validation(picks, overall, *curves)


def _best_of(matrix: Matrix, among: Array) -> Array:
    """The efficiency of the best reading among some kernels and the vendor's library, where it competes."""
    own_us = np.fmin.reduce(np.where(among, matrix.contest_us[:, :-1], np.nan), axis=1)
    fallback_us = matrix.contest_us[:, -1]
    if not matrix.scope.yardstick:
        unserved = ~(among & matrix.legal[:, :-1]).any(axis=1)
        fallback_us = np.where(unserved & np.isnan(fallback_us), matrix.latency_us[:, -1], fallback_us)
    return np.minimum(1, matrix.best_us / np.fmin(own_us, fallback_us))
