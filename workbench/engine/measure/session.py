"""The timing worker's side of a request: it screens kernels or holds a final, and survives their faults."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from workbench.engine.measure import protocol
from workbench.engine.measure.arena import Arena
from workbench.engine.measure.bench import Bench, CheckFailedError
from workbench.engine.measure.final import Final
from workbench.engine.measure.timer import HostTimer, Timer
from workbench.engine.measure.timing_worker import (
    BrokenWorkerError,
    KernelEntry,
    Measured,
    Messages,
    TimingRequest,
    Working,
)
from workbench.families.base import Batch, DrivenFamily, UnsupportedError
from workbench.model.architecture import Device
from workbench.model.errors import one_line
from workbench.model.reading import Reading, Stage, Status
from workbench.toolchains.cache import is_machine_fault


class Session:
    """Answers the driver's requests. It keeps the last problem's operands on the device between them."""

    def __init__(self, device: Device, method: protocol.TimingProtocol) -> None:
        self._device, self._protocol = device, method
        self._timer = timer_for(device)
        self._bench: Bench | None = None

    def measure(self, request: TimingRequest) -> Messages:
        driven = [entry for entry in request.entries if isinstance(entry.family, DrivenFamily)]
        bound = [entry for entry in request.entries if not isinstance(entry.family, DrivenFamily)]
        yield from self._run_own_drivers(request, driven)
        if not bound:
            return
        yield Working(())
        if self._bench is None or self._bench.arena.problem != request.problem:
            self._bench, fp8 = None, bound[0].artifact.arch.fp8  # Frees the last problem's memory first.
            arena = Arena(request.problem, self._device, self._timer.arrays, fp8, request.address_seed)
            self._bench = Bench(arena, self._timer, self._protocol)
        if request.stage is Stage.FINAL:
            yield from Final(self._bench, self._protocol, request, self._catch_failure).run(bound)
        else:
            yield from self._screen(self._bench, request, bound)

    def _screen(self, bench: Bench, request: TimingRequest, entries: Sequence[KernelEntry]) -> Messages:
        best_us = dict(request.best_us)
        for position, entry in enumerate(entries):
            yield Working((entry.index,))
            readings: dict[int, Reading] = {}
            family_best_us = best_us.get(entry.family.name, math.inf)
            with self._catch_failure(entry.index, Stage.SCREENING, readings):
                # Kernels take turns with the two draws, so that each needs only one change of the inputs.
                sample_us, draw = self._protocol.screening_sample_us, 1 - bench.arena.draw
                timed = bench.start(entry.family, entry.artifact, sample_us, draw)
                if position == 0:
                    bench.heat(timed)
                fastest_us = min(best_us.values(), default=math.inf)
                if timed.estimate_us * timed.replay.launches >= self._protocol.long_replay_us:
                    timed.samples_us.append(timed.estimate_us)
                bench.sample(timed, protocol.MIN_SAMPLES - len(timed.samples_us), fastest_us)
                if min(timed.samples_us) < protocol.HOPEFUL_WITHIN * family_best_us:
                    bench.sample(timed, protocol.EXTRA_SAMPLES, fastest_us)
                bench.verify(timed)
                readings[entry.index] = bench.reading(timed, Stage.SCREENING)
                best_us[entry.family.name] = min(family_best_us, statistics.median(timed.samples_us))
            yield Measured(readings)

    def _run_own_drivers(self, request: TimingRequest, entries: Sequence[KernelEntry]) -> Messages:
        """For families whose kernels are checked and timed by a program of their own."""
        for family in {entry.family.name: entry.family for entry in entries}.values():
            assert isinstance(family, DrivenFamily)
            own = {entry.index: entry.artifact for entry in entries if entry.family is family}
            yield Working(tuple(own), timeouts=10 * len(own))
            batch = Batch(request.problem, tuple(own.values()), self._device, request.kernel_timeout_s)
            readings = (replace(reading, stage=request.stage) for reading in family.measure(batch))
            yield Measured(dict(zip(own, readings, strict=True)))

    @contextmanager
    def _catch_failure(self, index: int, stage: Stage, readings: dict[int, Reading]) -> Iterator[None]:
        """Turns a kernel's failure into its reading."""
        try:
            yield
        except UnsupportedError as error:
            readings[index] = Reading(Status.SKIPPED, one_line(error), stage)
        except CheckFailedError as failure:
            readings[index] = Reading(failure.status, failure.reason, stage, error=failure.error)
        except (Exception, SystemExit) as error:
            reason = one_line(f"{type(error).__name__}: {error}")
            if not self._recovers_from(error):
                raise BrokenWorkerError(reason) from None
            readings[index] = Reading(Status.FAILED, reason, stage)

    def _recovers_from(self, error: BaseException) -> bool:
        """Whether this process can go on. A GPU fault outlasts the kernel that caused it.

        The machine's faults, such as a lack of memory or disk, end the worker too: a crash is tried again.
        """
        if is_machine_fault(error) or type(error).__name__ == "OutOfMemoryError":
            return False
        with suppress(RuntimeError):
            self._timer.synchronize()
            assert self._bench is not None
            self._bench.arena.repair()
            return True
        return False


def timer_for(device: Device) -> Timer:
    if device.kind == "cpu":
        return HostTimer()
    from workbench.engine.measure.gpu_timer import GpuTimer

    return GpuTimer(device)
