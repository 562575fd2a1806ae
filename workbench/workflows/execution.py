"""Running a plan: resume from the store, measure the rest, and store each row as it arrives."""

import platform
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from workbench import __version__
from workbench.engine.cells import Job, Kernel, Outcome, Settings
from workbench.engine.engine import Engine
from workbench.model.errors import StoreError
from workbench.model.problem import Problem
from workbench.model.reading import BASELINE, RETRIED, Reading, Stage, Status
from workbench.results.store import DeviceKey, KernelKey, Row, Store
from workbench.workflows.plan import Plan
from workbench.workflows.progress import Progress

_NO_MODE = "none"
_SKIPS_PER_WRITE = 20_000


@dataclass(frozen=True)
class Controls:
    on_progress: Callable[[Progress], None] = lambda progress: None
    stop_reason: Callable[[], str | None] = lambda: None
    """Asked ten times a second. The first answer that is not None ends the run, and labels it."""


class Execution:
    def __init__(self, plan: Plan, settings: Settings, path: Path, fresh: bool) -> None:
        self._plan, self._settings, self._path, self._fresh = plan, settings, path, fresh
        device = settings.device
        self._device = DeviceKey("", settings.arch.name, 0, "")
        self._mode = _NO_MODE
        if device is not None:
            self._device = DeviceKey(device.name, device.arch, device.cu_count, device.driver)
            self._mode = settings.mode
        self._compilers = {family.name: family.compiler(settings.arch) for family in plan.families}
        self._progress = Progress(run=0, cells=0, resumed=0)
        self._reused: list[int] = []
        self._skipped: list[Outcome] = []

    def run(self, controls: Controls) -> int:
        """Returns the run's number in the store."""
        started = time.monotonic()
        with closing(Store(self._path)) as store:
            jobs = [self._resume(store, problem) for problem in self._plan.problems]
            progress = self._progress
            details = {"device": self._device.device, "arch": self._device.arch, "problems": len(jobs)}
            details |= {"workbench": __version__, "python": platform.python_version()}
            progress.run = store.begin_run(
                self._plan.problems, self._mode, self._settings.seed, progress.cells, self._reused, details
            )
            for first in range(0, len(self._skipped), _SKIPS_PER_WRITE):
                self._store(store, self._skipped[first : first + _SKIPS_PER_WRITE])
            try:
                outcome = self._measure(store, jobs, controls)
            except BaseException:
                with suppress(StoreError):
                    store.end_run(progress.run, "stopped by an error", time.monotonic() - started)
                raise
            store.end_run(progress.run, outcome, time.monotonic() - started)
        return progress.run

    def _resume(self, store: Store, problem: Problem) -> Job:
        earlier = {} if self._fresh else store.earlier(self._device, self._mode, problem)
        job = Job(problem)
        for kernel, illegal in self._plan.cells(problem):
            self._progress.cells += 1
            known = earlier.get(self._key(kernel))
            if known is None or known.status in RETRIED or (illegal and known.status is not Status.SKIPPED):
                if illegal:
                    self._skipped.append(Outcome(problem, kernel, Reading(Status.SKIPPED, illegal), {}))
                else:
                    job.todo.append(kernel)
                continue
            self._reused.append(known.id)
            self._progress.resumed += 1
            self._progress.statuses[known.status] += 1
            if known.status is Status.OK and known.screening_us is not None:
                job.screened_us[kernel] = known.screening_us
                if known.stage is Stage.FINAL:
                    job.final_of[kernel] = known.run
        return job

    def _measure(self, store: Store, jobs: Sequence[Job], controls: Controls) -> str:
        progress = self._progress
        with closing(Engine(jobs, self._settings)) as engine:
            controls.on_progress(progress)
            while not engine.finished:
                # Asked before the step, so that the step still collects what had finished by then.
                stop = controls.stop_reason()
                try:
                    engine.step(wait_s=0 if stop else 0.1)
                finally:
                    self._store(store, engine.take_outcomes())
                progress.built, progress.builds = len(engine.builder.results), engine.builder.requested
                progress.waiting_for_device = engine.waiting_for_device
                controls.on_progress(progress)
                if stop and not engine.finished:
                    return stop
        return "complete"

    def _store(self, store: Store, outcomes: Sequence[Outcome]) -> None:
        rows = [Row(o.problem, self._key(o.kernel), _name(o.kernel), o.figures, o.reading) for o in outcomes]
        store.append(self._progress.run, self._device, rows)
        self._progress.rows_stored += len(rows)
        for outcome in outcomes:
            self._progress.statuses[outcome.reading.status] += 1
            if outcome.reading.stage is Stage.FINAL:  # It was counted as ok when screened.
                self._progress.statuses[Status.OK] -= 1

    def _key(self, kernel: Kernel) -> KernelKey:
        family = kernel.family
        return KernelKey(family.name, kernel.config.key, family.source_hash, self._compilers[family.name])


def _name(kernel: Kernel) -> str:
    named = kernel.config or kernel.family.name == BASELINE
    return kernel.family.kernel_name(kernel.config, kernel.signature) if named else kernel.family.name
