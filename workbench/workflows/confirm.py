"""Checking and timing just some policies' picks, with no sweep."""

import math
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.engine.cells import Job, Kernel, Settings
from workbench.engine.protocol import FINALISTS
from workbench.families.registry import builtin_family
from workbench.model.errors import InputError
from workbench.model.problem import Problem
from workbench.model.reading import BASELINE, Status
from workbench.policies.candidate import Candidate, Shape
from workbench.policies.scoring import Timing
from workbench.results.results import Results
from workbench.results.store import Store
from workbench.results.winners import uncertainty
from workbench.workflows.catalogue import Catalogue
from workbench.workflows.execution import Controls, Execution
from workbench.workflows.narrowing import NarrowedPlan
from workbench.workflows.plan import check_memory
from workbench.workflows.target import Target

MAX_POLICIES = FINALISTS - 1
"""With the baseline, all their picks meet in one final."""


class _Confirmation(Execution):
    def _resume(self, store: Store, problem: Problem) -> Job:
        """All go straight to the final, as if they had tied: it checks them, and times them in turn."""
        job = super()._resume(store, problem)
        return Job(problem, screened_us=dict.fromkeys(job.todo, 1.0))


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
    shared = cache(lambda name, config, signature: Kernel(families[name], config, signature))
    chosen: dict[Problem, list[tuple[Kernel, str | None]]] = {problem: [] for problem in problems}
    for (problem, kernel), reason in zip(
        cells, Catalogue(catalogue.scope, families).objections(cells), strict=True
    ):
        chosen[problem].append(
            (shared(kernel.family, kernel.config, families[kernel.family].signature(problem)), reason)
        )
    plan = NarrowedPlan(target, tuple(families.values()), problems, {}, chosen=chosen)

    runs = []
    for seed in seeds:
        if progress:
            print(f"Confirming {len(cells):,} cells on {target.device}, with seed {seed}", file=sys.stderr)
        settings = Settings(target.arch, target.device, catalogue.scope.mode, seed, kernel_timeout_s)
        runs.append(Results(store, _Confirmation(plan, settings, store, fresh=True).run(Controls())).df)
    rows = pd.concat(runs, ignore_index=True)
    by_cell = dict(iter(rows.groupby(["M", "N", "K", "family", "config"])))
    timings = {
        ((p.M, p.N, p.K), k): _timing(by_cell[p.M, p.N, p.K, k.family, k.config.key]) for p, k in cells
    }
    return timings, rows


def _timing(rows: pd.DataFrame) -> Timing:
    """Its error is that of the samples, or the seeds' disagreement if that is more."""
    if len(bad := rows[rows["status"] != Status.OK]):
        return Timing(str(bad["status"].iloc[0]))
    logs = np.log(rows["latency_us"].to_numpy())
    error = max(math.hypot(*uncertainty(rows)) / len(rows), logs.std(ddof=1) / math.sqrt(len(rows)))
    return Timing(Status.OK.value, float(np.exp(logs.mean())), float(error))
