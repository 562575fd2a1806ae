"""This machine's device slots. Each times the kernels that are built, while the rest still compile."""

import random
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait

from workbench.engine.compile_pool import CompilePool
from workbench.engine.jobs import Job, Kernel, Outcome, Settings
from workbench.engine.measure.timing_worker import KernelEntry, TimingRequest, TimingWorker, drop_warm_worker
from workbench.engine.pool.contention import ContentionWatch, DeviceLock
from workbench.engine.pool.slots import DeviceSlot, RunJob, SlotCommand, SlotUpdate
from workbench.families.base import Artifact, DrivenFamily
from workbench.model.errors import WorkbenchError
from workbench.model.reading import BASELINE, Reading, Stage, Status


class LocalPool:
    """A queue for each device, and a compile pool for each architecture."""

    def __init__(self, slots: Sequence[DeviceSlot], settings: Settings) -> None:
        self._queues: dict[str, DeviceQueue] = {}
        self._compilers: dict[str, CompilePool] = {}
        with ExitStack() as resources:
            for slot in slots:
                own, arch = replace(settings, arch=slot.arch, device=slot.device), slot.arch.name
                if arch not in self._compilers:
                    self._compilers[arch] = resources.enter_context(closing(CompilePool(own, len(slots))))
                queue = DeviceQueue(slot, own, self._compilers[arch])
                self._queues[slot.device_id] = resources.enter_context(closing(queue))
            self._resources = resources.pop_all()

    def exchange(self, commands: Sequence[SlotCommand], wait_s: float) -> list[SlotUpdate]:
        for command in commands:
            if (queue := self._queues.get(command.slot.device_id)) is None:
                continue
            if isinstance(command, RunJob):
                queue.add(command.number, command.job)
            else:
                self._remove(command.slot)
        pipes = [pipe for compiler in self._compilers.values() for pipe in compiler.connections]
        pipes += [pipe for queue in self._queues.values() for pipe in queue.worker_connections]
        wait(pipes, 0 if commands else wait_s)
        for arch in self._compilers:
            self._advance(arch)
        updates = self._take_updates()
        for update in updates:
            if update.failure:
                self._remove(update.slot)
        return updates

    def close(self) -> list[SlotUpdate]:
        self._resources.close()
        return self._take_updates()

    def _advance(self, arch: str) -> None:
        queues = self._queues_of(arch)
        try:
            built = self._compilers[arch].advance()
        except WorkbenchError as error:
            for queue in queues:
                queue.update.failure = error
        else:
            for queue in queues:
                queue.advance(built)

    def _take_updates(self) -> list[SlotUpdate]:
        return [update for queue in self._queues.values() if (update := queue.take_update())]

    def _queues_of(self, arch: str) -> list["DeviceQueue"]:
        return [queue for queue in self._queues.values() if queue.slot.arch.name == arch]

    def _remove(self, slot: DeviceSlot) -> None:
        self._queues.pop(slot.device_id).close()
        if not self._queues_of(slot.arch.name):
            self._compilers.pop(slot.arch.name).close()


@dataclass(eq=False)
class _JobState:
    number: int
    job: Job
    unbuilt: set[Kernel] = field(default_factory=set)
    ready: list[Kernel] = field(default_factory=list)
    """Built, and still to be screened."""
    scheduled: bool = False


@dataclass(eq=False)
class _InFlight:
    """The request that the timing worker is busy with."""

    state: _JobState
    stage: Stage
    unanswered: dict[int, Kernel]


class DeviceQueue:
    """One device's jobs, on their way through the compile pool, screening and the final."""

    def __init__(self, slot: DeviceSlot, settings: Settings, compiler: CompilePool) -> None:
        self.slot, self._settings, self._compiler = slot, settings, compiler
        self.update = SlotUpdate(slot)
        """Collects what happens until the next `take_update`."""
        self._last_update: SlotUpdate | None = None
        self._rng = random.Random(settings.seed)
        self._watch = ContentionWatch(slot.device)
        self._resources = ExitStack()
        self._worker: TimingWorker | None = None
        if slot.device is not None:
            self._lock = self._resources.enter_context(closing(DeviceLock(slot.device)))
            worker = TimingWorker(slot.device, settings.mode, settings.retiming)
            self._worker = self._resources.enter_context(closing(worker))
        self._jobs_left = 0
        self._in_flight: _InFlight | None = None
        self._schedule: deque[_JobState] = deque()
        self._waiting_on: dict[Kernel, list[_JobState]] = defaultdict(list)

    @property
    def worker_connections(self) -> list[Connection]:
        """Pipes to the timing worker. The compile pool's are not included."""
        return self._worker.connections if self._worker else []

    def add(self, number: int, job: Job) -> None:
        self._jobs_left += 1
        state = _JobState(number, job)
        self._await_builds(state, self._in_random_order(job.todo))
        if not job.todo:
            self._enqueue(state)

    def advance(self, built: Iterable[Kernel]) -> None:
        """Takes the builds and the readings that have arrived, and keeps the timing worker busy."""
        # The scheduler picks among idle slots by whether they could lock their device.
        if self._worker is not None and not self._jobs_left:
            self._try_lock()
        if not self.update.waiting_for_device:
            self.update.warnings += self._watch.warnings()
        try:
            for kernel in built:
                for state in self._waiting_on.pop(kernel, ()):
                    self._on_built(state, kernel)
            self._collect()
            self._dispatch()
        except WorkbenchError as error:
            self.update.failure = error

    def take_update(self) -> SlotUpdate | None:
        """None if nothing has changed since the last one."""
        update, before = self.update, self._last_update
        update.builds = self._compiler.progress
        self.update = SlotUpdate(self.slot, update.waiting_for_device)
        self._last_update = SlotUpdate(self.slot, update.waiting_for_device, update.builds)
        return None if update == before else update

    def close(self) -> None:
        """A sweep that is cut short leaves no process behind. A finished one leaves the warm worker."""
        self._resources.close()
        if self._jobs_left:
            drop_warm_worker()

    def _await_builds(self, state: _JobState, kernels: Sequence[Kernel]) -> None:
        for kernel in kernels:
            state.unbuilt.add(kernel)
            if kernel in self._compiler.results:
                self._on_built(state, kernel)
            else:
                self._waiting_on[kernel].append(state)
                self._compiler.request(kernel)

    def _on_built(self, state: _JobState, kernel: Kernel) -> None:
        state.unbuilt.remove(kernel)
        result = self._compiler.results[kernel]
        if isinstance(result, Reading):
            self._record(state, kernel, result)
        elif self._worker is None:
            self._record(state, kernel, Reading(Status.COMPILED))
        elif kernel not in state.job.screened_us:
            state.ready.append(kernel)
        self._enqueue(state)

    def _enqueue(self, state: _JobState) -> None:
        if not state.scheduled:
            state.scheduled = True
            self._schedule.append(state)

    def _dispatch(self) -> None:
        while self._schedule and self._in_flight is None:
            state = self._schedule[0]
            stage = Stage.SCREENING if state.ready else Stage.FINAL
            kernels = state.ready or ([] if state.unbuilt else state.job.finalists())
            # A finalist from an earlier sweep has not been fetched from the build cache yet.
            if missing := [kernel for kernel in kernels if kernel not in self._compiler.results]:
                self._await_builds(state, missing)
            elif kernels:
                if self._can_time():
                    self._submit(state, stage, kernels)
                return
            elif not state.unbuilt:
                self._jobs_left -= 1
                self.update.finished_jobs.append(state.number)
            self._schedule.popleft().scheduled = False

    def _can_time(self) -> bool:
        assert self._worker is not None
        self._worker.start()
        # Compilers would disturb a CPU's timings, though not a GPU's.
        disturbed = self._worker.device.kind == "cpu" and not self._compiler.idle
        return self._worker.ready and not disturbed and self._try_lock()

    def _try_lock(self) -> bool:
        self.update.waiting_for_device = not self._lock.try_acquire()
        return not self.update.waiting_for_device

    def _submit(self, state: _JobState, stage: Stage, kernels: list[Kernel]) -> None:
        assert self._worker is not None
        job, built = state.job, self._compiler.results
        missed = job.reserves(kernels) if stage is Stage.FINAL else []
        missed = [each for each in missed if each in built and not isinstance(each.family, DrivenFamily)]
        ordered, entries = dict(enumerate([*self._in_random_order(kernels), *missed])), []
        for index, kernel in ordered.items():
            artifact = built[kernel]
            assert isinstance(artifact, Artifact)
            entries.append(KernelEntry(index, kernel.family, artifact))
        reserves = tuple(zip(entries[len(kernels) :], map(job.screened_us.__getitem__, missed), strict=True))
        seeds, timeout_s = (self._rng.getrandbits(32), self._settings.seed), self._settings.kernel_timeout_s
        entered = tuple(entries[: len(kernels)])
        self._worker.submit(
            TimingRequest(job.problem, stage, entered, job.best_us(), *seeds, timeout_s, reserves)
        )
        self._in_flight, state.ready = _InFlight(state, stage, ordered), []

    def _collect(self) -> None:
        if self._worker is None:
            return
        flight = self._in_flight
        for index, reading in self._worker.advance():
            assert flight is not None
            self._record(flight.state, flight.unanswered.pop(index), reading, final=flight)
        if flight is not None and not self._worker.busy:
            self._in_flight = None
            if flight.stage is Stage.SCREENING:  # Kernels that a crash left untried go back in the queue.
                flight.state.ready += flight.unanswered.values()
            # While builds still arrive the problems take turns, which keeps the device busy.
            if flight.state.unbuilt:
                self._schedule.rotate(-1)

    def _record(self, state: _JobState, kernel: Kernel, reading: Reading, final: object = None) -> None:
        state.job.record(kernel, reading, final)
        built = self._compiler.results[kernel]
        stats = built.stats if isinstance(built, Artifact) else {}
        self.update.outcomes.append((state.number, Outcome(state.job.problem, kernel, reading, stats)))

    def _in_random_order(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """Shuffles the kernels, but puts the baseline first: the others are shown against it on arrival."""
        shuffled = self._rng.sample(list(kernels), len(kernels))
        return sorted(shuffled, key=lambda kernel: kernel.family.name != BASELINE)
