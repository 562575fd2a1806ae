"""Scoring policies on a store's results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import pandas as pd

from workbench import __version__
from workbench.families.registry import FamilySource
from workbench.fitting.fit import checked_filters, covers, families_named
from workbench.fitting.training_data import Readings, ResultSource, Run, path_of
from workbench.formats.problems import ProblemSource, TokenCounts, for_model
from workbench.model.errors import InputError, check_number
from workbench.model.reading import BASELINE, Status, mode_in_words
from workbench.policies.fitted import FittedPolicy, outdated_notes
from workbench.policies.loading import BUNDLED, PolicySource, bundled_policy, read_unbound
from workbench.policies.policy import Policy
from workbench.policies.policy_set import PolicySet, kinds_text
from workbench.policies.rules.rules import RulePolicy, TileRule
from workbench.policies.rules.tile_rules import feasible_tiles
from workbench.results.caveats import other_jobs
from workbench.tuning.confirm import MAX_POLICIES, confirmed_trials
from workbench.tuning.scores import Scores
from workbench.tuning.trials import MISSING, ScoredPicks, ScoreRequest, stored_trials


def score_policies(
    policies: PolicySource | Sequence[PolicySource],
    results: ResultSource = None,
    *,
    baseline: PolicySource = BASELINE,
    problems: ProblemSource | None = None,
    confirm: bool = False,
    vendor: bool | None = None,
    family: FamilySource | Sequence[FamilySource] | None = None,
    run: Run = None,
    seed: int = 0,
    kernel_timeout_s: float = 60,
    progress: bool = True,
    tp: int = 1,
    ep: int | None = None,
    m: TokenCounts | None = None,
    **filters: Any,
) -> Scores:
    """Each policy's held-out efficiency, and its speedup over a baseline and over the vendor's library.

    A pick that was never measured is counted as missing, unless `confirm` measures it.

    Args:
        policies: Anything that `load_policy` takes, or a list of such.
        results: `Results`, or a store's path. None is the user's own store.
        baseline: Anything that `load_policy` takes.
        problems: Score only these shapes, with their weights. By default all that the store has.
        confirm: Check and time the picks now, with two seeds. It needs no sweep, and adds to the store.
        vendor: Whether the vendor's library counts among the best. By default it does, unless one of the
            policies was fitted without it.
        family: Only these families' kernels: names, or kernel files.
        run: Only this run's readings, with those that it resumed from.
        seed: With `confirm`: the first of the two seeds.
        kernel_timeout_s: With `confirm`: as for `sweep`.
        progress: With `confirm`: say what is being measured.
        filters: As for `fit_policy`. `dtype` may be a list, and each is then scored apart.
        tp, ep, m: For a model among the problems: as for `load_problems`.
    """
    problems = for_model(problems, tp, ep, m)
    sources: list[Any] = list(policies) if isinstance(policies, list | tuple) else [policies]
    filters = checked_filters(filters)
    read = cache(partial(Readings, results, run))
    stored = None if confirm else read
    listed = [
        policy
        for source in sources
        for policy in (_bundled(filters, stored) if source == BUNDLED else [read_unbound(source, **filters)])
    ]
    if not listed:
        raise InputError("there is no policy to score")
    if confirm and len(listed) > MAX_POLICIES:
        raise InputError(
            f"{len(listed)} policies are too many to confirm at once; accepted: at most {MAX_POLICIES}"
        )
    check_number("seed", seed, int, least=0)
    check_number("kernel_timeout_s", kernel_timeout_s, float, least=0.001)
    rival = read_unbound(baseline, **filters)
    each_kind = any(isinstance(policy, PolicySet) for policy in listed)
    listed = [part for policy in listed for part in _parts(policy, filters, stored)]
    if vendor is None:
        vendor = all(policy.recipe.vendor for policy in listed if isinstance(policy, FittedPolicy))
    store, (names, given) = path_of(results), families_named(family)
    request = ScoreRequest(
        _named(listed), rival, store, read, names, given, filters, problems, vendor, each_kind
    )
    seeds = (int(seed), int(seed) + 1)
    if confirm:
        trials = confirmed_trials(request, seeds, kernel_timeout_s, progress)
    else:
        trials = stored_trials(request)
    rows = pd.DataFrame([row for trial in trials for row in trial.rows()])
    notes = [note for policy in request.fitted for note in outdated_notes(policy)]
    notes += _notes(trials, rows, confirm, each_kind)
    return Scores(rows, rival.name, _setting(trials, seeds if confirm else None, request), notes)


def _bundled(filters: Mapping[str, Any], stored: Callable[[], Readings] | None) -> list[Policy]:
    """What "bundled" means: a policy for each named datatype, or else those that cover the results."""
    scopes = stored().scopes(**filters) if stored else []
    devices = {scope.device for scope in scopes}
    wanted = {**filters, "device": devices.pop()} if len(devices) == 1 else filters
    families = list(stored().source_hashes()) if stored else []
    wanted = {**wanted, "families": families}
    usual = [read_unbound(BUNDLED, **{**wanted, "dtype": dtype}) for dtype in filters.get("dtype", [None])]
    if any(covers(policy, scope) for policy in usual for scope in scopes):
        return usual
    fitting = (bundled_policy(scope.spec, scope.arch, scope.device, families) for scope in scopes)
    return list(dict.fromkeys(filter(None, fitting))) or usual


def _parts(
    policy: Policy, filters: Mapping[str, Any], stored: Callable[[], Readings] | None
) -> Sequence[Policy]:
    """A policy for several kinds is scored as those of its parts that the results and the filters leave."""
    if not isinstance(policy, PolicySet):
        return [policy]
    if stored:
        parts = [p for p in policy.policies if any(covers(p, scope) for scope in stored().scopes(**filters))]
    else:
        parts = [p for p in policy.policies if p.scope.kind_matches(filters)]
    if not parts:
        raise InputError(f"{policy.name} covers {kinds_text(policy)}, and none of these is left to score")
    return parts


def _named(policies: Sequence[Policy]) -> dict[str, Policy]:
    """The policies by name, with a number after each name that repeats."""
    names = [policy.name for policy in policies]
    return {
        name if names.count(name) == 1 else f"{name} ({names[: place + 1].count(name)})": policies[place]
        for place, name in enumerate(names)
    }


def _setting(trials: list[ScoredPicks], seeds: Sequence[int] | None, request: ScoreRequest) -> dict[str, str]:
    """The device, versions and seeds in words. `seeds` is None unless the picks were confirmed."""
    cells = pd.concat([trial.readings for trial in trials])
    scope, timed = trials[0].scope, cells[cells["status"] == Status.OK]
    versions = timed[["family", "compiler", "source_hash"]].drop_duplicates().to_numpy().tolist()
    tools = [
        f"{name}: {compiler or 'unknown compiler'}" + f", source {code}" * bool(code and name != BASELINE)
        for name, compiler, code in versions
    ]
    if seeds:
        when = "measured now, each pick checked and then timed in shuffled alternation"
    else:
        runs = request.readings().runs.loc[sorted(timed["run"].unique())]
        seeds = runs["seed"].dropna().astype(int).unique().tolist()
        when = f"{' and '.join(timed['origin'].unique())} earlier, in runs {', '.join(map(str, runs.index))}"
    return {
        "Device": f"{scope.where}, driver {', '.join(filter(None, timed['driver'].unique())) or 'unknown'}",
        "Problems": "; ".join(trial.scope.what for trial in trials),
        "Versions": "; ".join([f"gemm-workbench {__version__}", *tools]),
        "Times": f"{mode_in_words(scope.mode)}, {when}",
        "Seeds": ", ".join(map(str, seeds or ())) or "unknown",
    }


def _notes(trials: Sequence[ScoredPicks], rows: pd.DataFrame, confirmed: bool, each_kind: bool) -> list[str]:
    """What limits the figures."""
    found = [note for trial in trials for note in _trial_notes(trial, each_kind)]
    if rows[["fitted", "baseline_fitted"]].any(axis=None):
        found.append(
            "Held-out picks, of the policy and of the baseline alike, come from fits that did not see the "
            "shape's N and K."
            + " Picks as fitted may rest on the readings that score them."
            * (not confirmed)
        )
    if unscored := int((rows["fitted"] & rows["held_out_kernel"].isna()).sum()):
        found.append(f"No held-out pick is known for {unscored} rows whose (N, K) a fit had seen.")
    rivalled = rows["held_out_kernel"].isna() | rows["held_out_baseline_kernel"].notna()
    if unmatched := int((~rivalled).sum()):
        found.append(
            f"The baseline has no held-out pick for {unmatched} rows, so they have no held-out speedup."
        )
    if (rows[["status", "baseline_status"]] == MISSING).any(axis=None):
        found.append("A missing pick was never measured, and is in no mean. Confirming measures it.")
    return found


def _trial_notes(trial: ScoredPicks, each_kind: bool) -> Iterator[str]:
    matrix, kind = trial.matrix, f"({trial.scope.what})" if each_kind else trial.scope.dtype
    if matrix is None or not matrix.shapes:
        yield f"Efficiency in {kind} is unknown: it needs a sweep, to find each shape's best kernel."
    else:
        measured = int(pd.DataFrame(matrix.latency_us[:, :-1]).count(axis=1).median())
        vendor = " and the vendor's library" * matrix.vendor_competes
        rivals = f"measured kernels (median {measured} a shape){vendor}"
        if matrix.contested.any():
            yield f"Efficiency in {kind} is against the best of the {rivals}."
        if lone := int((~matrix.contested).sum()):
            yield (
                f"{lone} of the {len(matrix.shapes)} shapes in {kind} have no efficiency: only one kernel "
                f"was tried on each, as in a file of winners."
            )
    stranded = sum(not feasible_tiles(shape) for shape in trial.weights)
    for policy in dict.fromkeys([*(each.policy for each in trial.picks.values()), trial.baseline.policy]):
        if stranded and isinstance(policy, RulePolicy) and isinstance(policy.rule, TileRule):
            yield (
                f"No tile of {policy.name} is feasible on {stranded} of the {len(trial.weights)} shapes in "
                f"{kind}. It falls back to its largest tile there."
            )
    if trial.readings is not None:
        yield from other_jobs(trial.readings)
    if trial.barred:
        yield f"Wrong or failing in {kind}, so not counted or picked: {len(trial.barred)} kernels."
