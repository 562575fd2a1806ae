"""Fitting the cost model: calibrating its roofline, then boosting regression trees on what that leaves."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.fitting.matrix import Matrix
from workbench.model.cancelling import check_cancelled
from workbench.numerics.arrays import Array
from workbench.policies.candidate import Candidate
from workbench.policies.selectors.model import LEAF, CostModel, Forest, ModelFeature
from workbench.policies.selectors.roofline import (
    OVERHANGS,
    OVERLAPPING,
    TERMS,
    describe_work,
    geometry_of,
    roofline_us,
)

_HALF_WEIGHT_LOSS = 0.25
"""A cell that loses this much counts half, because only the order near the top decides a pick."""
_LEAST_WEIGHT = 0.1
"""Even the slowest cells count this much, or the model would never learn that they are slow."""
_MAX_CELLS = 24_000
"""From a larger matrix the trees get a sample, in which the fast cells are likelier."""
_CALIBRATION_CELLS = 3000
_MAX_WORDS = 48
"""How many of the commonest text values of knobs become features."""
_BINS = 63


def fit_cost_model(matrix: Matrix) -> CostModel:
    cu_count, known = max(1, matrix.scope.cu_count), np.isfinite(matrix.loss)
    importance = np.where(known, 1 / (1 + (np.nan_to_num(matrix.loss) / _HALF_WEIGHT_LOSS) ** 2), 0)
    geometry = geometry_of(matrix.kernels[:-1])
    work, own = describe_work(matrix.shapes, geometry, cu_count), known[:, :-1]
    unit_us = {term: float(term not in OVERHANGS) for term in TERMS}
    if own.any():
        cells = {term: work[term][own] for term in TERMS}
        unit_us = _calibrate(cells, matrix.contest_us[:, :-1][own], importance[:, :-1][own])
    features = _features(matrix.kernels, work)
    zero = Forest([{"feature": [LEAF], "number": [0], "low": [0], "high": [0]}])
    roofline = CostModel(cu_count, unit_us, np.unique(geometry, axis=0), features, zero)

    prior, rows = roofline.inputs(matrix.shapes, matrix.kernels)
    residuals = np.where(known, np.log(matrix.contest_us) - prior, 0)
    # What all of a shape's kernels share changes no pick, and would use up most of the trees.
    residuals -= np.average(residuals, axis=1, weights=importance**2 + 1e-30)[:, None]
    by_shape = np.sqrt(matrix.weights / matrix.weights.mean())[:, None]
    weights = np.maximum(importance, _LEAST_WEIGHT) * known * by_shape
    weights[:, -1] *= np.sqrt(known.sum(axis=1))  # The vendor's library has one cell against many.
    chance, sampled = known, known.sum() > _MAX_CELLS
    if sampled:
        chance = np.clip(importance * 2 * _MAX_CELLS / known.sum(), _LEAST_WEIGHT, 1)
    kept = (np.random.default_rng(0).random(known.shape) < chance) & (weights > 0)
    forest = _boost(rows[kept], residuals[kept], weights[kept] / chance[kept], sampled)
    return replace(roofline, forest=forest)


def _features(kernels: Sequence[Candidate], work: Mapping[str, Array]) -> tuple[ModelFeature, ...]:
    settings = Counter(pair for kernel in kernels for pair in kernel.config.items())
    words = [pair for pair, _ in settings.most_common() if isinstance(pair[1], str)][:_MAX_WORDS]
    numeric = sorted({knob for knob, value in settings if not isinstance(value, str)})
    return (
        *(("work", name) for name in work if name not in TERMS or name in ("wave", "step")),
        *(("share", term) for term in TERMS),
        ("behind",),
        *(("family", name) for name in dict.fromkeys(kernel.family for kernel in kernels)),
        *(("knob", name) for name in numeric),
        *(("word", *pair) for pair in words),
    )


def _calibrate(work: Mapping[str, Array], latency_us: Array, weights: Array) -> dict[str, float]:
    """Fits the time of each term's unit to the readings. It needs no data sheet, so it suits any device."""
    from scipy.optimize import least_squares

    kept = np.random.default_rng(0).permutation(len(latency_us))[:_CALIBRATION_CELLS]
    terms, measured_us = {term: work[term][kept] for term in TERMS}, latency_us[kept]
    # No term can take longer than the whole, so the cells that it dominates bound its unit.
    bounds = [np.quantile(measured_us / np.maximum(terms[term], 1), 0.02) for term in TERMS]
    for term in (term for term in OVERHANGS if terms[term].any()):  # Few cells may have one.
        some = terms[term] > 0
        bounds[TERMS.index(term)] = np.quantile(measured_us[some] / terms[term][some], 0.02)
    start = np.log(bounds) + np.log([0.8 if term in OVERLAPPING else 0.2 for term in TERMS])

    def errors(logs: Array) -> Array:
        predicted_us = roofline_us(terms, dict(zip(TERMS, np.exp(logs), strict=True)))
        misfit = np.log(predicted_us / measured_us) * np.sqrt(weights[kept])
        return np.concatenate([misfit, 0.02 * (logs - start)])

    limits = (start - 12, start + 5)
    found = least_squares(errors, start, bounds=limits, loss="soft_l1", f_scale=0.05, max_nfev=60)
    unit_us = {term: float(f"{unit:.6g}") for term, unit in zip(TERMS, np.exp(found.x), strict=True)}
    return unit_us | {term: 0.0 for term in OVERHANGS if not terms[term].any()}


def _boost(rows: Array, targets: Array, weights: Array, sampled: bool) -> Forest:
    """scikit-learn's histogram boosting keeps its trees private, so the plain kind gets binned features.

    A matrix large enough to be `sampled` gets trees of twice the size, which discount outliers. They lose
    a quarter less on withheld shapes, and take twice as long to fit.
    """
    from sklearn.ensemble import GradientBoostingRegressor

    edges, large = [_bin_edges(column) for column in rows.T], len(rows) > 1000
    bins = np.column_stack([np.searchsorted(*pair) for pair in zip(edges, rows.T, strict=True)])
    boosted = GradientBoostingRegressor(
        init="zero",
        loss="huber" if sampled else "squared_error",
        n_estimators=int(np.clip(len(rows) // 10, 40, 150)),
        learning_rate=0.14 if large else 0.2,
        max_depth=None,
        max_leaf_nodes=48 if sampled else 24,
        min_samples_leaf=int(np.clip(len(rows) // 400, 1, 20)),
        max_features=0.2 if large else 0.4,
        subsample=0.8 if sampled else 0.5 if large else 1.0,
        random_state=0,
    ).fit(bins, targets, sample_weight=weights, monitor=lambda *_: check_cancelled())
    return Forest([_tree(each.tree_, edges, boosted.learning_rate) for (each,) in boosted.estimators_])


def _bin_edges(column: Array) -> Array:
    distinct = np.unique(column)
    if len(distinct) <= _BINS:
        return (distinct[:-1] + distinct[1:]) / 2
    return np.unique(np.quantile(column, np.arange(1, _BINS) / _BINS, method="midpoint"))


def _tree(tree: Any, edges: Sequence[Array], learning_rate: float) -> dict[str, list[Any]]:
    """A fitted tree as `Forest` keeps it, with each threshold turned from a bin back into a value."""
    is_leaf = tree.children_left < 0
    numbers = (learning_rate * tree.value.ravel()).round(7)
    for node in np.flatnonzero(~is_leaf):
        numbers[node] = edges[tree.feature[node]][int(tree.threshold[node])]
    return {
        "feature": np.where(is_leaf, LEAF, tree.feature).tolist(),
        "number": numbers.tolist(),
        "low": np.where(is_leaf, 0, tree.children_left).tolist(),
        "high": np.where(is_leaf, 0, tree.children_right).tolist(),
    }
