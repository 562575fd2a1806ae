"""Checking and timing just some policies' picks on this machine's device, with no sweep."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.engine.jobs import Kernel, Settings
from workbench.engine.measure.protocol import FINALISTS
from workbench.families.base import Family
from workbench.families.registry import FAMILY_NAMES, builtin_family
from workbench.fitting.fit import covers, shape_weights
from workbench.fitting.training_data import Readings, TrainingData, single
from workbench.formats.problems import load_problems
from workbench.model.columns import SETTING
from workbench.model.errors import InputError, ToolchainError, unknown
from workbench.model.problem import Problem
from workbench.model.reading import BASELINE, MODES, Status
from workbench.model.spec import GemmSpec
from workbench.policies.candidate import Candidate, Shape, shape_of
from workbench.policies.kernel_files import swept_family
from workbench.policies.policy import Scope, warn
from workbench.policies.rules.catalogue import Catalogue
from workbench.results.results import Results
from workbench.results.winners import uncertainty
from workbench.sweeps.plan import Plan, check_memory, choose_dtype
from workbench.sweeps.run import Controls, Execution
from workbench.sweeps.target import Target, choose_target
from workbench.tuning.trials import ScoredPicks, ScoreRequest, Timing, swept

MAX_POLICIES = FINALISTS - 1
"""So that their picks, the baseline's included, all fit in one final."""


def confirm(
    cells: Sequence[tuple[Problem, Candidate]],
    catalogue: Catalogue,
    target: Target,
    store: Path,
    seeds: Sequence[int],
    kernel_timeout_s: float,
    progress: bool,
) -> tuple[dict[tuple[Shape, Candidate], Timing], pd.DataFrame]:
    """One run for each seed. Gives each cell's time over them all, and the runs' rows."""
    families = {**catalogue.families, BASELINE: builtin_family(BASELINE)}
    problems = tuple(dict.fromkeys(problem for problem, _ in cells))
    if absent := [kernel for _, kernel in cells if kernel.family not in families]:
        raise InputError(f"cannot run {absent[0].name}: give its family, or its kernel file, with --family")
    check_memory(problems, target)
    shared = cache(lambda name, config, spec: Kernel(families[name], config, spec))
    chosen: dict[Problem, list[tuple[Kernel, str | None]]] = {problem: [] for problem in problems}
    reasons = Catalogue(catalogue.scope, families).rejections(cells)
    for (problem, kernel), reason in zip(cells, reasons, strict=True):
        spec = families[kernel.family].spec(problem)
        chosen[problem].append((shared(kernel.family, kernel.config, spec), reason))
    plan = Plan(target, tuple(families.values()), problems, {}, chosen=chosen)

    runs = []
    for seed in seeds:
        if progress:
            print(f"Confirming {len(cells):,} cells on {target.device}, with seed {seed}", file=sys.stderr)
        settings = Settings(target.arch, target.device, catalogue.scope.mode, seed, kernel_timeout_s)
        execution = Execution(plan, settings, store, fresh=True, screen=False)
        runs.append(Results(store, execution.run(Controls())).df)
    rows = pd.concat(runs, ignore_index=True)
    by_cell = dict(iter(rows.groupby([*catalogue.scope.dims, "family", "config"])))
    timings = {(shape_of(p), k): _timing(by_cell[*shape_of(p), k.family, k.config.key]) for p, k in cells}
    return timings, rows


def _timing(rows: pd.DataFrame) -> Timing:
    """One cell's time over the seeds. Its error is the samples', or the seeds' disagreement if larger."""
    if len(bad := rows[rows["status"] != Status.OK]):
        return Timing(str(bad["status"].iloc[0]))
    logs = np.log(rows["latency_us"].to_numpy())
    error = max(math.hypot(*uncertainty(rows)) / len(rows), logs.std(ddof=1) / math.sqrt(len(rows)))
    return Timing(Status.OK.value, float(np.exp(logs.mean())), float(error))


def confirmed_trials(
    request: ScoreRequest, seeds: Sequence[int], kernel_timeout_s: float, progress: bool
) -> list[ScoredPicks]:
    known = request.store.exists() and request.readings().has_timings
    target = _target(request, known)
    done = []
    for scope in _scopes_here(request, target):
        stored = request.readings().scopes() if known else []
        data = request.training_data(scope) if scope in stored else None
        catalogue = data.catalogue if data else Catalogue(scope)
        families = {family.name: family for family in target.families}
        # What was wrong in an earlier version of a kernel file says nothing of this one.
        sources = [s for s in data.sources if s.family in families] if data else []
        unchanged = {s.family for s in sources if families[s.family].has_source(s.source_hash)}
        barred = [kernel for kernel in catalogue.barred if kernel.family in unchanged]
        measured = [kernel for kernel in catalogue.measured if kernel.family in families]
        # A grouped shape is timed on the user's routing, or else on the store's.
        given = load_problems(request.problems) if scope.spec.grouped and request.problems is not None else []
        routed = {**catalogue.routed, **{shape_of(problem): problem for problem in given}}
        catalogue = Catalogue(scope, families, measured, barred, routed)
        weights = _weights(request, scope, data)
        trial = request.trial(catalogue, weights, None)
        cells = [(catalogue.problem(shape, weights[shape]), kernel) for shape, kernel in trial.cells()]
        timings, rows = confirm(cells, catalogue, target, request.store, seeds, kernel_timeout_s, progress)
        anew = replace(request, readings=partial(Readings, request.store, None))
        after = anew.training_data(scope) if data else None
        done.append(replace(trial, timings=timings, matrix=swept(after) if after else None, readings=rows))
    return done


def _target(request: ScoreRequest, known: bool) -> Target:
    """This machine's device, with the families that were named, or else the policies' or the store's."""
    hashes = {source.family: source.source_hash for policy in request.fitted for source in policy.sources}
    stored = request.readings().source_hashes() if known else {}
    given = {family.name: family for family in request.families}
    families: list[Family] = []
    for name in dict.fromkeys([*(request.family_names or hashes or stored), *hashes]):
        source_hash = hashes.get(name) or stored.get(name, "")
        family = (name not in FAMILY_NAMES and given.get(name)) or swept_family(name, source_hash)
        if family is None:
            raise InputError(f"the code of {name} is not at hand; give its kernel file with --family")
        families += [family] * (name != BASELINE)
    target = choose_target(families, None, compile_only=False)
    if target.device is None:
        raise ToolchainError(f"confirming needs a {target.arch.name} device, and none is here")
    for family in target.families:
        if family.name in hashes and not family.has_source(hashes[family.name]):
            warn(f"{family.name} has changed since the policy was fitted; its present code is timed")
    return target


def _scopes_here(request: ScoreRequest, target: Target) -> list[Scope]:
    """The scopes to confirm on this device, one for each datatype or, if asked, for each kind."""
    device, filters = target.device, request.filters
    assert device is not None
    if filters.get("device", "").lower() not in f"{device.name} {device.arch}".lower():
        raise InputError(f"confirming runs on {device}, which is not {filters['device']!r}")
    if filters.get("cu_count", device.cu_count) != device.cu_count:
        raise InputError(f"confirming runs on {device}, which does not have {filters['cu_count']} CUs")
    if filters.get("mode", MODES[0]) not in MODES:
        raise unknown("mode", filters["mode"], MODES)
    kinds = [(policy.scope.spec, policy.scope.mode) for policy in request.fitted]
    kinds = kinds or [(spec, MODES[0]) for spec in _specs_for_rules(request, target)]
    where = (device.name, device.arch, device.cu_count)
    scopes = list(dict.fromkeys(Scope(*where, filters.get("mode", mode), spec) for spec, mode in kinds))
    if not (scopes := [scope for scope in scopes if scope.kind_matches(filters)]):
        subject = f"{request.fitted[0].name} covers" if request.fitted else "the problems are in"
        asked = ", ".join(f"{name}={value!r}" for name, value in filters.items() if name not in SETTING)
        raise InputError(f"{subject} {kinds[0][0]}, not {asked}")
    if request.each_kind:
        return scopes
    dtypes = dict.fromkeys(scope.dtype for scope in scopes)
    return [single([scope for scope in scopes if scope.dtype == dtype]) for dtype in dtypes]


def _specs_for_rules(request: ScoreRequest, target: Target) -> list[GemmSpec]:
    """A rule is for no kind of GEMM in particular, so the problems and the filters say which."""
    filters: Any = request.filters
    sample = Problem(2, 2, 2, batch=2 if filters.get("batched") else 1)
    sample = Problem(2, 2, 2, experts=2) if filters.get("grouped") else sample
    listed = load_problems(
        sample if request.problems is None else request.problems,
        d_operands=filters["d_operands"].split("+") if filters.get("d_operands") else None,
        **{name: filters.get(name) for name in ("layout", "fast_accumulation", "activation", "accumulate")},
    )
    typed = [p.with_dtype(choose_dtype(target, d)) for p in listed for d in filters.get("dtype", [p.dtype])]
    return [replace(p, out_dtype=out).spec for p in typed for out in filters.get("out_dtype", [p.out_dtype])]


def _weights(request: ScoreRequest, scope: Scope, data: TrainingData | None) -> dict[Shape, float]:
    if request.problems is not None:
        return shape_weights(request.problems, scope)
    if data and data.matrix.shapes:
        return dict(zip(data.matrix.shapes, data.matrix.weights.tolist(), strict=True))
    if not request.fitted:
        raise InputError("confirming needs shapes: give them with --problems (problems=)")
    return {shape: 1.0 for policy in request.fitted if covers(policy, scope) for shape in policy.shapes}
