"""Running a plan: resume from the store, measure the rest, and store each row as it arrives."""

import os
import platform
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

from workbench import __version__
from workbench.engine.jobs import Job, Kernel, Outcome, Settings
from workbench.engine.pool.contention import SweepLock
from workbench.engine.pool.scheduler import Scheduler
from workbench.engine.pool.slots import Setup
from workbench.model.architecture import Architecture
from workbench.model.cancelling import Cancelled, check_cancelled
from workbench.model.errors import StoreError
from workbench.model.problem import Problem
from workbench.model.reading import (
    BASELINE,
    FAILURES,
    NO_MODE,
    REFERENCE_KERNEL,
    RETRIED,
    Reading,
    Stage,
    Status,
)
from workbench.results.store import DeviceKey, Earlier, KernelKey, Row, Store, StoreReader
from workbench.sweeps.plan import Plan
from workbench.sweeps.refine import Neighbourhood
from workbench.toolchains.cache import digest

_SKIPS_PER_WRITE = 20_000
_LOCK_POLL_S = 0.1


@dataclass
class Progress:
    """How far a sweep has come. A cell is one kernel on one problem."""

    run: int = 0
    """Its number in the store. 0 while it waits for an earlier sweep, before its cells are counted."""
    cells: int = 0
    resumed: int = 0
    """How many cells an earlier run had finished."""
    statuses: Counter[Status] = field(default_factory=Counter)
    """Of all finished cells, resumed ones too."""
    built: int = 0
    builds: int = 0
    refine_round: int = 0
    """0 until the plan's own cells are done. Each round adds to `cells`."""
    waiting_for_device: bool = False
    waiting_for_worker: bool = False
    warnings: list[str] = field(default_factory=list)
    """About other processes on a GPU, and workers that were lost or left out. The list only grows."""

    @property
    def done(self) -> int:
        return self.statuses.total()

    @property
    def failed(self) -> int:
        return sum(self.statuses[status] for status in FAILURES)

    @property
    def state(self) -> str:
        parts = [f"refining, round {self.refine_round}"] if self.refine_round else []
        parts += [f"compiled {self.built}/{self.builds}"] if self.built < self.builds else []
        parts += ["waiting for another sweep on this device"] if self.waiting_for_device else []
        parts += ["waiting for a worker to join the cluster"] if self.waiting_for_worker else []
        parts += [f"{self.resumed:,} from earlier runs"] if self.resumed else []
        parts += [f"{self.failed:,} failed"] if self.failed else []
        return ", ".join(parts)

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.state, *(f"warning: {text}" for text in self.warnings[-1:])]))


class ResumeIndex:
    """Matches a plan's cells with a store's readings, for one device model, driver and set of compilers."""

    def __init__(self, plan: Plan, setup: Setup, mode: str, fresh: bool, progress: Progress) -> None:
        self.reused: list[int] = []
        """The ids of the readings that `resume` has taken over."""
        self._plan, self._mode, self._fresh, self._progress = plan, mode, fresh, progress
        self._device = DeviceKey(setup.device, setup.arch, setup.cu_count, setup.driver)
        self._compilers = dict(setup.compilers)
        self._skipped: list[tuple[Problem, Kernel, str]] = []
        self._keys: dict[tuple[Kernel, bool], KernelKey] = {}
        self._tried: dict[Problem, list[Kernel]] = defaultdict(list)
        self._neighbourhood = Neighbourhood(plan.target.arch, setup.cu_count)

    def key(self, kernel: Kernel, legal: bool = True) -> KernelKey:
        """The kernel's identity in the store.

        Nothing is built for an illegal cell, so it has no build hash. Its `skipped` row therefore does not
        hold the kernel back once a change to the family's rules makes the cell legal.
        """
        if (kernel, legal) not in self._keys:
            family, compiler = kernel.family, self._compilers[kernel.family.name]
            build_hash = _build_hash(kernel, self._plan.target.arch) if legal else ""
            key = KernelKey(family.name, kernel.config.key, family.source_hash, compiler, build_hash)
            self._keys[kernel, legal] = key
        return self._keys[kernel, legal]

    def known_cells(self, store: Store, problem: Problem) -> int:
        earlier = self._earlier(store, problem)
        return sum(self.key(kernel, not illegal) in earlier for kernel, illegal in self._plan.cells(problem))

    def resume(self, store: Store | StoreReader, problem: Problem) -> Job:
        """What is left to do for the problem."""
        earlier, job = self._earlier(store, problem), Job(problem)
        for kernel, illegal in self._plan.cells(problem):
            self._progress.cells += 1
            known = earlier.get(self.key(kernel, not illegal))
            if illegal and (known is None or known.status is not Status.SKIPPED):
                self._skipped.append((problem, kernel, illegal))
            else:
                self._take(job, kernel, known)
                self._tried[problem] += [] if illegal else [kernel]
        return job

    def refine(self, store: Store, problem: Problem) -> Job:
        """The next round of refinement for a problem, from the times that the store has by now."""
        earlier, job = self._earlier(store, problem), Job(problem)
        for kernel in self._tried[problem]:
            _note_times(job, kernel, earlier.get(self.key(kernel)))
        for kernel in self._neighbourhood.untried(problem, job.screened_us, self._tried[problem]):
            self._progress.cells += 1
            self._take(job, kernel, earlier.get(self.key(kernel)))
            self._tried[problem].append(kernel)
        return job

    def _take(self, job: Job, kernel: Kernel, known: Earlier | None) -> None:
        """Adds a cell to the job: as one to measure, or with the reading that the store has."""
        if known is None or known.status in RETRIED:
            job.todo.append(kernel)
        else:
            self.reused.append(known.id)
            self._progress.resumed += 1
            self._progress.statuses[known.status] += 1
            _note_times(job, kernel, known)

    def store_skipped(self, store: Store) -> None:
        """Stores a row for each illegal cell that `resume` has met."""
        for first in range(0, len(self._skipped), _SKIPS_PER_WRITE):
            cells = self._skipped[first : first + _SKIPS_PER_WRITE]
            outcomes = (Outcome(p, kernel, Reading(Status.SKIPPED, why), {}) for p, kernel, why in cells)
            self.store(store, outcomes, legal=False)

    def store(self, store: Store, outcomes: Iterable[Outcome], legal: bool = True) -> None:
        rows = [
            Row(o.problem, self.key(o.kernel, legal), _name(o.kernel, o.reading), o.stats, o.reading)
            for o in outcomes
        ]
        store.append(self._progress.run, self._device, rows)
        for row in rows:
            self._progress.statuses[row.reading.status] += 1
            if row.reading.stage is Stage.FINAL:  # It was counted as ok when screened.
                self._progress.statuses[Status.OK] -= 1

    def _earlier(self, store: Store | StoreReader, problem: Problem) -> dict[KernelKey, Earlier]:
        since = self._plan.fresh_since or self._progress.run
        if self._fresh and not since:
            return {}
        known = store.earlier(self._device, self._mode, problem)
        return {key: each for key, each in known.items() if each.run >= since} if self._fresh else known


def _note_times(job: Job, kernel: Kernel, known: Earlier | None) -> None:
    if known is not None and known.status is Status.OK and known.screening_us is not None:
        job.screened_us[kernel] = known.screening_us
        if known.stage is Stage.FINAL:
            job.final_of[kernel] = known.run


def _build_hash(kernel: Kernel, arch: Architecture) -> str:
    """Empty if the family generates no source, or fails to. In that case the build's row gives the reason."""
    with suppress(Exception):
        if inputs := kernel.family.build_inputs(kernel.config, arch, kernel.spec):
            return digest(*inputs)
    return ""


def _name(kernel: Kernel, reading: Reading) -> str:
    if kernel.family.name == BASELINE and reading.reference_only:
        return REFERENCE_KERNEL
    return kernel.family.kernel_name(kernel.config, kernel.spec) if kernel.config else kernel.family.name


@dataclass(frozen=True)
class Controls:
    on_progress: Callable[[Progress], None] = lambda progress: None
    stop_reason: Callable[[], str | None] = lambda: None
    """Asked ten times a second. The first answer that is not None ends the run, and labels it."""


class Execution:
    """One run of a plan, into the store at `path`.

    With `fresh`, no earlier reading is reused. Without `screen`, the kernels go straight to the final.
    """

    def __init__(self, plan: Plan, settings: Settings, path: Path, fresh: bool, screen: bool = True) -> None:
        self._plan, self._settings, self._path, self._screen = plan, settings, path, screen
        self._mode = NO_MODE if settings.device is None else settings.mode
        self._progress, self._devices = Progress(), plan.device_set()
        others = {other.target.arch.name: other for other in plan.others}
        self._indexes = {
            setup: ResumeIndex(others.get(setup.arch, plan), setup, self._mode, fresh, self._progress)
            for setup in (slot.setup for slot in self._devices.slots)
        }

    def run(self, controls: Controls) -> int:
        """Returns the run's number in the store."""
        started, progress = time.monotonic(), self._progress
        with closing(Store(self._path)) as store, closing(SweepLock(self._lock_name())) as lock:
            stopped = self._wait_for(lock, controls)
            jobs: dict[Setup, list[Job]] = {setup: [] for setup in self._indexes}
            for setup, problem in self._divide(store):
                job = self._indexes[setup].resume(store, problem)
                jobs[setup].append(job if self._screen else Job.final_only(problem, job.todo))
            self._begin(store, jobs)
            try:
                controls.on_progress(progress)
                outcome = stopped or self._measure(store, jobs, controls)
                while outcome == "complete" and progress.refine_round < self._plan.refine_rounds:
                    progress.refine_round += 1
                    outcome = self._measure(store, self._refine(store, jobs), controls)
            except BaseException as error:
                outcome = "cancelled" if isinstance(error, Cancelled) else "stopped by an error"
                with suppress(StoreError):
                    store.end_run(progress.run, outcome, time.monotonic() - started)
                raise
            store.end_run(progress.run, outcome, time.monotonic() - started)
        return progress.run

    def _lock_name(self) -> str:
        """Shared by sweeps that can resume from one another. On these devices they take turns anyway."""
        devices = sorted((slot.device_id, slot.arch.name) for slot in self._devices.slots)
        families = sorted(family.name for family in self._plan.families)
        return repr((os.path.realpath(self._path), devices, self._mode, families))

    def _wait_for(self, lock: SweepLock, controls: Controls) -> str | None:
        """Lets an earlier sweep finish before the store is read. Returns the reason to stop, if one comes."""
        stopped = None
        while not lock.try_acquire() and not (stopped := controls.stop_reason()):
            check_cancelled()
            self._progress.waiting_for_device = True
            controls.on_progress(self._progress)
            time.sleep(_LOCK_POLL_S)
        self._progress.waiting_for_device = False
        return stopped

    def _divide(self, store: Store) -> Iterator[tuple[Setup, Problem]]:
        """Every model of device gets all the problems.

        Where one model's devices differ in driver or compilers, a problem goes to the setup that has begun
        it. New problems go to each slot's setup in turn.
        """
        for model in dict.fromkeys(setup.model for setup in self._indexes):
            setups = [slot.setup for slot in self._devices.slots if slot.setup.model == model]
            rivals, turns = dict.fromkeys(setups) if len(set(setups)) > 1 else {}, cycle(setups)
            for problem in self._plan.problems:
                known = {setup: self._indexes[setup].known_cells(store, problem) for setup in rivals}
                yield max(known, key=known.__getitem__) if any(known.values()) else next(turns), problem

    def _begin(self, store: Store, jobs: Mapping[Setup, Sequence[Job]]) -> None:
        details = {
            "device": " + ".join(dict.fromkeys(setup.device for setup in jobs)),
            "arch": " + ".join(dict.fromkeys(setup.arch for setup in jobs)),
            "problems": sum(map(len, jobs.values())),
            "workbench": __version__,
            "python": platform.python_version(),
        }
        reused = [reading for index in self._indexes.values() for reading in index.reused]
        self._progress.run = store.begin_run(
            self._plan.problems, self._mode, self._settings.seed, self._progress.cells, reused, details
        )
        for index in self._indexes.values():
            index.store_skipped(store)

    def _refine(self, store: Store, first: Mapping[Setup, Sequence[Job]]) -> dict[Setup, list[Job]]:
        """The jobs of the next round of refinement. Each problem stays with the setup that began it."""
        jobs, reused = {}, []
        for setup, index in self._indexes.items():
            before = len(index.reused)
            jobs[setup] = [index.refine(store, job.problem) for job in first[setup]]
            reused += index.reused[before:]
        store.extend_run(self._progress.run, self._progress.cells, reused)
        return jobs

    def _measure(self, store: Store, jobs: Mapping[Setup, Sequence[Job]], controls: Controls) -> str:
        progress, warn = self._progress, self._progress.warnings.append
        if progress.refine_round < self._plan.refine_rounds:  # The last round holds any final that is due.
            jobs = {setup: [job for job in own if job.todo] for setup, own in jobs.items()}

        def on_step(outcomes: Mapping[Setup, list[Outcome]]) -> None:
            for setup, own in outcomes.items():
                self._indexes[setup].store(store, own)
            progress.built, progress.builds = scheduler.builds
            progress.waiting_for_device = scheduler.waiting_for_device
            progress.waiting_for_worker = scheduler.waiting_for_worker
            controls.on_progress(progress)

        scheduler = Scheduler(jobs, self._devices.slots, self._devices.open_pool(self._settings, warn), warn)
        return scheduler.run(on_step, controls.stop_reason)
