"""Fitting a policy to a store's results."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench.families.base import Family
from workbench.families.registry import FamilySource, load_family
from workbench.fitting.learner import KINDS, fit_and_validate
from workbench.fitting.matrix import Matrix
from workbench.fitting.public import PublicFittedPolicy
from workbench.fitting.ragged import fit_checked
from workbench.fitting.training_data import Readings, ResultSource, Run, TrainingData, gather, single
from workbench.formats.problems import ProblemSource, TokenCounts, for_model, load_problems
from workbench.model.datatypes import datatype
from workbench.model.errors import InputError, check_number, unknown
from workbench.model.problem import Problem
from workbench.model.reading import BASELINE
from workbench.model.spec import GemmSpec
from workbench.policies.candidate import Candidate, Shape, first_legal, shape_of
from workbench.policies.fitted import FittedPolicy, Recipe
from workbench.policies.loading import PolicySource, read_unbound
from workbench.policies.policy import Policy, Scope, picked_kernels, warn
from workbench.policies.policy_set import fitted_in
from workbench.policies.rules.catalogue import Catalogue
from workbench.policies.rules.rules import RulePolicy
from workbench.policies.selectors import Selector

TREE_KERNELS = 16
FILTERS = ("device", "cu_count", "mode", *GemmSpec("", "").options, "batched", "grouped")


def fit_policy(
    results: ResultSource = None,
    kind: str = "tree",
    *,
    max_kernels: int | None = None,
    max_leaves: int = Recipe.max_leaves,
    problems: ProblemSource | None = None,
    baseline: PolicySource = BASELINE,
    margin: float = Recipe.margin,
    vendor: bool = True,
    family: FamilySource | Sequence[FamilySource] | None = None,
    run: Run = None,
    seed: int = 0,
    tp: int = 1,
    ep: int | None = None,
    m: TokenCounts | None = None,
    **filters: Any,
) -> PublicFittedPolicy:
    """Fits a policy, and scores the same fit on (N, K) groups that were withheld from it.

    The kernels that it picks from a kernel file are first run and checked on ragged shapes, on this machine.

    Args:
        results: `Results`, or a store's path. None is the user's own store.
        kind: "table", "tree" or "model".
        max_kernels: The most kernels that it may pick, beside the vendor's library. By default 16 for a
            tree, and any number otherwise.
        max_leaves: For a tree.
        problems: Fit only these shapes, with their weights. By default all, with the sweep's weights.
        baseline: Anything that `load_policy` takes.
        margin: The baseline's pick stays unless it is beaten by this share, and by the noise.
        vendor: False makes the vendor's library only the fallback, where no kernel is legal.
        family: Fit only these families' kernels: names, or kernel files.
        run: Fit only this run's readings, with those that it resumed from.
        seed: For the folds.
        filters: To choose from a mixture: `device`, `cu_count`, `mode`, `dtype`, `out_dtype`, `layout`,
            `d_operands`, `fast_accumulation`, `activation`, `accumulate`, `batched` or `grouped`. For no
            D operands or no activation, give "".
        tp, ep, m: For a model among the problems: as for `load_problems`.
    """
    if kind not in KINDS:
        raise unknown("kind", kind, KINDS)
    if max_kernels is None and kind == "tree":
        max_kernels = TREE_KERNELS
    if max_kernels is not None:
        check_number("max_kernels", max_kernels, int, least=1)
    check_number("max_leaves", max_leaves, int, least=1)
    check_number("margin", margin, float, least=0)
    check_number("seed", seed, int, least=0)

    problems = for_model(problems, tp, ep, m)
    readings, (names, given) = Readings(results, run), families_named(family)
    scope = single(readings.scopes(family=names, **checked_filters(filters)))
    rival = read_unbound(baseline, **scope.filters)
    if not covers(rival, scope):
        warn(f"the baseline {rival.name} does not cover {scope.what}, so the vendor's library replaces it")
        rival = read_unbound(BASELINE)
    budget = None if max_kernels is None else int(max_kernels)
    recipe = Recipe(kind, budget, int(max_leaves), float(margin), rival.name, bool(vendor), int(seed))
    data = gather(readings.select(scope, names), given, vendor)
    matrix = _worth_fitting(data, problems)
    fit = partial(fit_and_validate, recipe=recipe, baseline=partial(picks_from, data.catalogue, rival))
    selector, validation = fit_checked(data, matrix, fit)
    _warn_of_dropped_winners(matrix, selector)
    sources, barred = data.sources, data.selection.barred
    return PublicFittedPolicy(kind, scope, selector, sources, recipe, matrix.shapes, validation, barred)


def fit_guide(store: Path, scope: Scope, families: Sequence[Family]) -> FittedPolicy:
    """A model that only ranks kernels for a guided sweep. That sweep checks them, so this fit runs none."""
    data = gather(Readings(store).select(scope, [family.name for family in families]), families, vendor=True)
    matrix, recipe = _worth_fitting(data, None), Recipe("model")
    selector, validation = fit_and_validate(matrix, recipe)
    sources, barred = data.sources, data.selection.barred
    return FittedPolicy(recipe.kind, scope, selector, sources, recipe, matrix.shapes, validation, barred)


def _worth_fitting(data: TrainingData, problems: ProblemSource | None) -> Matrix:
    """The matrix of the shapes that have a time and a weight."""
    scope, matrix = data.matrix.scope, narrowed(data.matrix, problems)
    if len(matrix.kernels) == 1 or not np.isfinite(matrix.loss[:, :-1]).any():
        raise InputError(f"there is nothing to fit for {scope}: no kernel but the vendor's passed everywhere")
    matrix = matrix.take(np.isfinite(matrix.best_us) & (matrix.weights > 0))
    if not matrix.shapes:
        raise InputError("there is nothing to fit: every shape has the weight 0")
    return matrix


def _warn_of_dropped_winners(matrix: Matrix, selector: Selector) -> None:
    """Where only the winner was recorded, nothing says how much slower another pick is."""
    lone = matrix.take(~matrix.contested & np.isfinite(matrix.loss[:, :-1]).any(axis=1))
    picks = [lone.column[first_legal(selector.rank(shape)[0], shape)] for shape in lone.shapes]
    if dropped := int(np.isnan(lone.loss[range(len(picks)), picks]).sum()):
        warn(
            f"on {dropped} of the {len(matrix.shapes)} shapes, this {selector.kind} replaces the only kernel "
            f"that was timed there; a table with no kernel budget keeps every one"
        )


def families_named(
    source: FamilySource | Sequence[FamilySource] | None,
) -> tuple[list[str] | None, list[Family]]:
    """The names that these families have in a store, and those among them that were given as code."""
    if source is None:
        return None, []
    listed: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    loaded = [load_family(each) if _is_code(each) else Path(str(each)).name for each in listed]
    names = [each if isinstance(each, str) else each.name for each in loaded]
    return names or None, [each for each in loaded if isinstance(each, Family)]


def checked_filters(filters: dict[str, Any]) -> dict[str, Any]:
    """The filters that were given, spelt as the store's columns are."""
    checked = {name: value for name, value in filters.items() if value is not None}
    for name, value in checked.items():
        if name not in FILTERS:
            raise unknown("option", name, FILTERS)
        if name.endswith("dtype"):
            listed = [value] if isinstance(value, str) else value
            checked[name] = [datatype(each, name).name for each in listed]
        if name == "activation":
            checked[name] = Problem(2, 2, 2, activation=value).activation or ""
        if name == "d_operands" and not isinstance(value, str):
            checked[name] = "+".join(value)
    return checked


def covers(policy: Policy, scope: Scope) -> bool:
    """Whether a policy is for the scope's kind of GEMM. A rule is for every kind."""
    return not (parts := fitted_in(policy)) or any(part.scope.spec == scope.spec for part in parts)


def shape_weights(problems: ProblemSource, scope: Scope) -> dict[Shape, float]:
    """The shapes that a user named. Problems of another kind are left out, with a warning."""
    listed = load_problems(problems, dtype=scope.dtype)
    # A list can hold a shape in several kinds. The scope's own comes last, so that its weight counts.
    taken = sorted(filter(scope.takes_sizes_of, listed), key=scope.covers)
    if not taken:
        raise InputError(f"none of these problems is of the kind {scope.what}: the first is {listed[0].spec}")
    if others := len(listed) - len(taken):
        warn(f"{others} of the {len(listed)} problems are not of the kind {scope.what}, and are left out")
    return {shape_of(problem): problem.weight for problem in taken}


def narrowed(matrix: Matrix, problems: ProblemSource | None) -> Matrix:
    """The matrix for just these problems' shapes, with their weights."""
    if problems is None:
        return matrix
    weights = shape_weights(problems, matrix.scope)
    matrix = matrix.take(np.array([shape in weights for shape in matrix.shapes], bool))
    if not matrix.shapes:
        raise InputError(f"none of these {len(weights)} shapes was measured for {matrix.scope}")
    if absent := len(weights) - len(matrix.shapes):
        warn(f"{absent} of the {len(weights)} shapes were never measured, and are left out")
    return replace(matrix, weights=np.array([weights[shape] for shape in matrix.shapes]))


def picks_from(catalogue: Catalogue, policy: Policy, shapes: Sequence[Shape]) -> list[Candidate]:
    """A policy's picks in the catalogue's scope. A rule picks among the catalogue's kernels."""
    bound = policy.over(catalogue) if isinstance(policy, RulePolicy) else policy
    return picked_kernels(bound, list(map(catalogue.problem, shapes)))


def _is_code(source: Any) -> bool:
    return isinstance(source, Family) or (str(source).endswith(".py") and Path(source).expanduser().is_file())
