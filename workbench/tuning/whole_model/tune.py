"""`tune`, and the policy that it returns."""

import math
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.engine.dask.connection import connected
from workbench.engine.jobs import Settings
from workbench.families.registry import FamilySource
from workbench.families.spaces import SpaceSource
from workbench.fitting.public import PublicPolicySet
from workbench.fitting.training_data import Readings
from workbench.formats.document import existing_file
from workbench.formats.models.config import config_in, is_config_object, is_module
from workbench.formats.models.projections import PLAIN_TYPES
from workbench.formats.problems import TokenCounts, load_workload
from workbench.model.columns import PROBLEM
from workbench.model.errors import InputError, WorkbenchError, check_number, counted
from workbench.model.problem import Problem
from workbench.policies.candidate import shape_of, shape_text
from workbench.results.caveats import caveats
from workbench.results.results import Results, complaints, store_path
from workbench.sweeps.hosts import DeviceChoice
from workbench.sweeps.plan import check_memory, choose_dtype, plan_sweep
from workbench.sweeps.run import Controls
from workbench.sweeps.sweep import ProgressBar, check_search_options, stopping_at
from workbench.sweeps.target import Target, choose_target
from workbench.tuning.whole_model.report import NO_KERNEL, NOT_MEASURED, ModelReport
from workbench.tuning.whole_model.search import Search, Stage
from workbench.tuning.whole_model.tables import KindTable, LayerResult

DEFAULT_TOKENS = (1, 8, 16, 32, 48, 64, 96, 128, 192, *range(256, 1025, 128), 1536, 2048, 3072, 4096)
"""The best tile changes with each 128 rows, up to about 1024."""
REFINE_UNTIL_S = 150
"""With no time budget, refinement stops this long after the start."""

WATCHER: ContextVar[Callable[[str], Controls] | None] = ContextVar("tune_watcher", default=None)
"""Set by the panel, to follow and cancel each stage by its name in place of the progress bars."""
PLAN_CHECK: ContextVar[Callable[[Sequence[Problem]], None] | None] = ContextVar("tune_check", default=None)
"""Set by the command, to see the model's problems, and perhaps refuse them, before anything is measured."""

Calls = Sequence[tuple[int | None, Problem]]


@dataclass(frozen=True, repr=False, eq=False)
class TunedPolicy(PublicPolicySet):
    """A table for each kind of GEMM in a model. Printing it shows its report.

    Attributes:
        report: The model's GEMM time in one pass, before and after.
        results: Every reading that it was fitted on.
        failures: The rows of kernels that were wrong or failed. None of those kernels is picked.
        complete: False if the time ran out before every layer was measured.
    """

    report: ModelReport
    results: Results
    failures: pd.DataFrame
    complete: bool

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def tune(
    source: Any,
    *,
    tp: int = 1,
    ep: int | None = None,
    m: TokenCounts | None = None,
    backward: bool = False,
    dtype: str | None = None,
    family: FamilySource | Sequence[FamilySource] | None = None,
    space: SpaceSource | None = None,
    max_instances: int | None = None,
    top_k: int = 12,
    refine: int = 2,
    time_budget_s: float | None = None,
    db: str | os.PathLike[str] | None = None,
    mode: str = "burst",
    devices: DeviceChoice | None = None,
    client: object = None,
    progress: bool = True,
) -> TunedPolicy:
    """Finds the best kernel for each GEMM of a model, and gives one policy for them all.

    It measures the kernels that a cost model ranks first, then their neighbours where most of the time is.
    If no bundled model is for this card, it fits one on a sample first. The same call resumes a stopped one.

    Args:
        source: A model's config.json, a PyTorch model, a profiler's trace, or anything else that
            `load_problems` takes. A model's layers are fused as `accelerate` runs them.
        tp, ep: The tensor- and expert-parallel sizes. Routed experts are always grouped GEMMs.
        m: The token counts. By default 20, from 1 to 4096.
        backward: Also tune the GEMMs of the backward pass.
        dtype, family, space, max_instances, db, mode, devices, client: As for `sweep`.
        top_k: How many kernels to measure on each problem before refining.
        refine: Rounds of trying the neighbours of each best kernel.
        time_budget_s: Stop measuring after this long, and leave what was not measured to the vendor's
            library. With None, every problem is measured, and refinement stops 150 s after the start.
        progress: Show notes and a progress bar for each stage.
    """
    started = time.monotonic()
    check_search_options(mode, refine, max_instances, time_budget_s)
    check_number("top_k", top_k, int, least=1)
    store, refine_until = store_path(db), started + (time_budget_s or REFINE_UNTIL_S)
    calls, notes, unrouted = load_workload(source, tp, 1 if ep is None else ep, m, DEFAULT_TOKENS, backward)

    with connected(client) as connection, stopping_at(started + (time_budget_s or math.inf)) as stop_reason:
        listed = [problem for _, problem in calls]
        target = choose_target(
            family, None, False, devices=devices, client=connection, problems=listed, dtype=dtype
        )
        chosen = choose_dtype(target, dtype)
        calls = [(tokens, p if p.dtype and not dtype else p.with_dtype(chosen)) for tokens, p in calls]
        if check := PLAN_CHECK.get():
            check([problem for _, problem in calls])
        too_large = _too_large(calls, target)
        fitting = [problem for _, problem in calls if problem not in too_large]
        plan = plan_sweep(fitting, space, target, max_instances=max_instances)
        if progress:
            kinds = counted(len({problem.spec for problem in plan.problems}), "kind")
            summary = f"{counted(len(plan.problems), 'problem')} of {kinds} on {plan.device_set()}"
            print(*filter(None, (target.note, *plan.warnings, summary)), sep="\n", file=sys.stderr)
        stage = _watched(progress, stop_reason)
        search = Search(plan, _passes(calls), Settings(target.arch, target.device, mode), store, stage)
        search.guide(int(top_k))
        search.refine(int(refine), lambda: "out of time" if time.monotonic() > refine_until else None)
        run = search.finish()
    found = _SearchResults(search, store, run, target)
    return found.policy(_name_of(source), calls, too_large, notes, unrouted)


def _passes(calls: Calls) -> list[Counter[Problem]]:
    passes: dict[int | None, Any] = defaultdict(Counter)
    for tokens, problem in calls:
        passes[tokens][problem] += problem.weight
    return list(passes.values())


def _too_large(calls: Calls, target: Target) -> dict[Problem, str]:
    """The problems that the device's memory cannot check, each with the reason. Raises if that is all."""
    reasons = {}
    for problem in (problems := dict.fromkeys(problem for _, problem in calls)):
        try:
            check_memory([problem], target)
        except InputError as error:
            reasons[problem] = str(error)
    if len(reasons) == len(problems):
        raise InputError(next(iter(reasons.values())))
    return reasons


def _watched(shown: bool, stop_reason: Callable[[], str | None]) -> Stage:
    @contextmanager
    def stage(name: str) -> Iterator[Controls]:
        if (watcher := WATCHER.get()) is None:
            with closing(ProgressBar(shown, name)) as bar:
                yield Controls(bar, stop_reason)
        else:
            own = watcher(name)
            yield Controls(own.on_progress, lambda: own.stop_reason() or stop_reason())

    return stage


def _name_of(source: Any) -> str:
    if is_module(source):
        return type(source).__name__
    if isinstance(source, str | os.PathLike) and (path := existing_file(source) or config_in(source)):
        return path.name if Path(source).is_file() else Path(source).resolve().name
    fields = source.to_dict() if is_config_object(source) else source
    named = fields.get("model_type") if isinstance(fields, Mapping) else None
    return str(named or "the model")


class _SearchResults:
    """What a search has left in the store."""

    def __init__(self, search: Search, store: Path, run: int | None, target: Target) -> None:
        self._search, self._families = search, target.families
        if run is None and search.stopped:
            raise self._nothing_measured()
        if not search.runs:
            raise WorkbenchError(
                f"no kernel passed on any layer; {store} has the reasons, from an earlier run"
            )
        every = [Results(store, each) for each in search.runs]
        self._results = every[-1]
        failed = pd.concat([results.failures for results in every], ignore_index=True)
        self._failures = failed.drop_duplicates(["kernel", *PROBLEM, "status"])

    def policy(
        self,
        name: str,
        calls: Calls,
        too_large: dict[Problem, str],
        notes: list[str],
        unrouted: Mapping[str, str],
    ) -> TunedPolicy:
        search, readings = self._search, Readings(self._results)
        by_scope = defaultdict(list)
        for _, problem in calls:
            by_scope[search.scope_of(problem)].append(problem)
        tables = {
            scope: KindTable(readings, scope, own, self._families, self._failures)
            for scope, own in by_scope.items()
        }
        if not (policies := tuple(table.policy for table in tables.values() if table.policy)):
            raise self._nothing_measured() if search.stopped else self._nothing_passed()

        def result(problem: Problem) -> LayerResult:
            if problem in too_large:
                return LayerResult(NO_KERNEL, reason=too_large[problem])
            return tables[search.scope_of(problem)].result(problem)

        df = pd.DataFrame(_row(tokens, problem, result(problem)) for tokens, problem in calls)
        df["left_to_pytorch"] = [_why_left(problem, unrouted) if tokens else "" for tokens, problem in calls]
        missing = int((df["status"] == NOT_MEASURED).sum())
        title = f"{name} on {policies[0].scope.where}"
        report = ModelReport(df, title, [*self._notes(df, missing), *notes])
        return TunedPolicy(
            f"the policy for {name}", policies, report, self._results, self._failures, not missing
        )

    def _notes(self, df: pd.DataFrame, missing: int) -> Iterator[str]:
        search = self._search
        if missing:
            yield (
                f"Partial ({search.stopped or 'no final'}): {missing} of {counted(len(df), 'problem')} "
                "were not measured. They are in no sum, and count as not covered by their FLOPs. "
                "The same call resumes."
            )
        elif stopped := search.refinement_stopped:
            yield f"Refinement did not finish ({stopped}). The same call goes on with it."
        if lacking := int((df["before_us"].isna() & df["after_us"].notna()).sum()):
            yield f"The vendor's library has no time on {counted(lacking, 'problem')}, so they are in no sum."
        if df["kind"].str.contains("swiglu").any():
            yield (
                "For SwiGLU, before is one GEMM and then two PyTorch operators on its halves. "
                "A model's own code can be quicker than that, so it may gain less."
            )
        yield from (f"While measuring, {warning}." for warning in search.warnings)
        for caveat in caveats(self._results.df):
            yield caveat.replace("Sweep with --fresh", "Tune into a new store")
        yield from complaints(self._failures, complete=False)

    def _nothing_measured(self) -> WorkbenchError:
        return WorkbenchError(
            f"the search stopped ({self._search.stopped}) before any kernel had been through its final; "
            "what was measured is stored, and the same call resumes"
        )

    def _nothing_passed(self) -> WorkbenchError:
        rows = self._failures if len(self._failures) else self._results.df
        return WorkbenchError("; ".join(["no kernel passed on any layer", *complaints(rows, True)[:1]]))


def _why_left(layer: Problem, unrouted: Mapping[str, str]) -> str:
    """Why `accelerate` does not run this layer of a model, or "" if it does."""
    return unrouted.get(layer.name, "") if layer.dtype in PLAIN_TYPES else "it runs no quantised layer"


def _row(tokens: int | None, problem: Problem, result: LayerResult) -> dict[str, Any]:
    shape = shape_text(shape_of(problem))
    row = {"tokens": tokens or 0, "layer": problem.name or shape, "shape": shape, "kind": str(problem.spec)}
    row |= {"calls": problem.weight, "flops": problem.flops, **result._asdict()}
    totals = {
        f"{when}_ms": problem.weight * getattr(result, f"{when}_us") / 1e3 for when in ("before", "after")
    }
    return row | totals
