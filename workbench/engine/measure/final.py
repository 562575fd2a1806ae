"""The final: the best kernels of a problem, timed against each other and checked launch by launch."""

import random
import statistics
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager

from workbench.engine.measure import protocol
from workbench.engine.measure.bench import Bench, TimedKernel
from workbench.engine.measure.timing_worker import (
    KernelEntry,
    Measured,
    Messages,
    TimingRequest,
    Working,
)
from workbench.model.reading import BASELINE, NOISY, Reading, Stage, noise_of

CatchFailure = Callable[[int, Stage, dict[int, Reading]], AbstractContextManager[None]]


class Final:
    """Samples the finalists in shuffled alternation, so that drift favours none, then checks them closely."""

    def __init__(
        self, bench: Bench, method: protocol.TimingProtocol, request: TimingRequest, catch: CatchFailure
    ) -> None:
        self._bench, self._protocol, self._request, self._catch = bench, method, request, catch
        self._rng = random.Random(request.order_seed)
        self._draw = bench.arena.draw
        self._reserves = list(request.reserves)
        self._started: dict[int, tuple[KernelEntry, TimedKernel]] = {}
        self._readings: dict[int, Reading] = {}
        """Until the end, only those of the kernels that have failed."""

    def run(self, entries: Sequence[KernelEntry]) -> Messages:
        entries = [*entries, *(yield from self._rescreen(every=False))]
        yield from self._time(entries)
        for attempt in range(1, protocol.FINAL_ATTEMPTS):
            noises = [noise_of(timed.samples_us) or 0 for _, timed in self._running()]
            if not noises or statistics.median(noises) <= NOISY:
                break
            # The machine is busy, and may have been so when a good kernel was screened.
            yield from self._time((yield from self._rescreen(every=True)) if attempt == 1 else [])

        for entry, timed in self._running():
            yield from self._step(entry, self._check(entry, timed))
        for family in dict.fromkeys(entry.family.name for entry in entries if entry.family.name != BASELINE):
            yield from self._check_winner(family)
        for entry, timed in self._running():
            yield Working((entry.index,))
            with self._catch(entry.index, Stage.FINAL, self._readings):
                self._readings[entry.index] = self._bench.reading(timed, Stage.FINAL)
        yield Measured(self._readings)

    def _running(self) -> list[tuple[KernelEntry, TimedKernel]]:
        return [each for index, each in self._started.items() if index not in self._readings]

    def _step(self, entry: KernelEntry, work: Iterator[None]) -> Messages:
        """Does a kernel's work. Each time that it yields, the kernel gets a new time-out."""
        with self._catch(entry.index, Stage.FINAL, self._readings):
            for _ in work:
                yield Working((entry.index,))

    def _rescreen(self, every: bool) -> Generator[Working | Measured, None, list[KernelEntry]]:
        """Screens the reserves again, and returns those that now belong in the final.

        A device that was still warming up slowed the kernels that were screened first. So a family's
        reserves are taken in that order, until one repeats its time. With `every`, all are taken.
        """
        settled, found = set(), []
        for entry, screened_us in list(self._reserves):
            if (family := entry.family.name) in settled:
                continue
            self._reserves.remove((entry, screened_us))
            yield Working((entry.index,))
            with self._catch(entry.index, Stage.FINAL, self._readings):
                sample_us = self._protocol.screening_sample_us
                timed = self._bench.start(entry.family, entry.artifact, sample_us, self._draw)
                self._bench.sample(timed, protocol.MIN_SAMPLES)
                if min(timed.samples_us) <= protocol.FINALIST_WITHIN * self._request.best_us[family]:
                    found.append((min(timed.samples_us), entry.index, entry))
                if not every and protocol.FINALIST_WITHIN * statistics.median(timed.samples_us) > screened_us:
                    settled.add(family)
        return [entry for *_, entry in sorted(found)[: protocol.FINALISTS]]

    def _time(self, newcomers: Sequence[KernelEntry]) -> Messages:
        """Starts these kernels, and gives all the finalists new samples."""
        for entry in self._rng.sample(list(newcomers), len(newcomers)):
            yield Working((entry.index,))
            with self._catch(entry.index, Stage.FINAL, self._readings):
                sample_us = self._protocol.final_sample_us
                timed = self._bench.start(entry.family, entry.artifact, sample_us, self._draw)
                self._started[entry.index] = entry, timed
        for entry, timed in sorted(self._running(), key=lambda each: each[0].family.name != BASELINE)[:1]:
            yield Working((entry.index,))
            self._bench.heat(timed)
        for _, timed in self._running():
            timed.samples_us.clear()
        for _ in range(self._protocol.final_rounds):
            for entry, timed in self._rng.sample(running := self._running(), len(running)):
                yield Working((entry.index,))
                with self._catch(entry.index, Stage.FINAL, self._readings):
                    self._bench.sample(timed, 1)

    def _check(self, entry: KernelEntry, timed: TimedKernel) -> Iterator[None]:
        yield
        self._bench.verify_again(timed)
        if not hasattr(timed.launches[0], "finish"):  # A baseline that times only part of the job cannot win.
            yield from self._bench.check_each_launch(timed, self._protocol.finalist_launches)
        if entry.family.name != BASELINE:
            yield from self._bench.check_for_memo(timed)

    def _check_winner(self, family: str) -> Messages:
        """Checks more launches of a family's fastest finalist, and of the next one if it fails."""
        own = [each for each in self._running() if each[0].family.name == family]
        for entry, timed in sorted(own, key=lambda each: statistics.median(each[1].samples_us)):
            affordable = int(protocol.WINNER_CHECK_US / statistics.median(timed.samples_us))
            launches = min(self._protocol.winner_launches, affordable)
            yield from self._step(entry, self._bench.check_each_launch(timed, launches))
            if entry.index not in self._readings:
                return
