"""Work that runs in a thread of its own, so that other cells and the Cancel button still answer."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from workbench.fitting.learner import PROGRESS, FitProgress
from workbench.model.cancelling import Cancelled, cancelled_when
from workbench.model.errors import WorkbenchError, counted
from workbench.model.reading import FAILURES
from workbench.policies.policy import collecting_warnings
from workbench.sweeps.forecast import duration
from workbench.sweeps.run import Controls, Execution, Progress
from workbench.tuning.whole_model.tune import WATCHER
from workbench.widgets.state.basics import message

_CELLS_BEFORE_GUESSING = 5


class BackgroundJob:
    """Starts `work` at once. Jupyter shows nothing of an exception in a thread, so it is kept in `error`."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.result: Any = None
        self.error = ""
        self.started = time.monotonic()
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def wait(self) -> None:
        self._thread.join()

    def _run(self, work: Callable[[], Any]) -> None:
        try:
            self.result = work()
        except Exception as error:
            self.error = message(error)


class CancellableJob(BackgroundJob, ABC):
    """A job that has a line in the panel's bar, with a Cancel button."""

    kind: str
    """A workspace has one job of each kind at a time."""

    def __init__(self, doing: str, work: Callable[[], Any]) -> None:
        """`doing` starts a sentence, as "Testing this machine" does."""
        self.doing, self.cancelled, self.warnings = doing, False, list[str]()
        super().__init__(work)

    def cancel(self) -> None:
        self.cancelled = True

    @property
    @abstractmethod
    def status(self) -> str:
        """Its line in the bar. It has none if this is empty."""

    @property
    def share(self) -> float | None:
        """How much of it is done, if that is known."""
        return None

    @property
    def needs_attention(self) -> bool:
        """Whether its last line is shown as a warning."""
        return True

    @property
    def version(self) -> object:
        """A value that changes whenever a view has something new to show of it."""
        return self.running

    def _must_stop(self) -> bool:
        # The main thread ends when the kernel shuts down, and the workers must not outlive it.
        return self.cancelled or not threading.main_thread().is_alive()


class SweepJob(CancellableJob):
    """A sweep. `on_run` gets its number once the store has it, and `on_complete` ends a whole one."""

    kind = "sweep"

    def __init__(
        self, prepare: Callable[[], Execution], on_run: Callable[[int], None], on_complete: Callable[[], None]
    ) -> None:
        self.progress: Progress | None = None
        self.run = 0
        """Its number in the store, once it has one."""
        self._stopped = False
        self._first_cell: tuple[float, int] | None = None

        def note(progress: Progress) -> None:
            self.progress, self.warnings = progress, list(progress.warnings)
            if progress.run and not self.run:
                self.run = progress.run
                on_run(self.run)

        def work() -> None:
            prepare().run(Controls(note, self._stop_reason))
            if not self._stopped:
                on_complete()

        super().__init__("The sweep on this store", work)

    @property
    def stopped(self) -> bool:
        """Whether it ended before its last cell."""
        return self._stopped or bool(self.error)

    @property
    def needs_attention(self) -> bool:
        return self.stopped or bool(self.warnings or (self.progress and self.progress.failed))

    @property
    def share(self) -> float | None:
        return self.progress.done / max(self.progress.cells, 1) if self.progress and self.run else None

    @property
    def status(self) -> str:
        if (progress := self.progress) is None or not self.run:
            waiting = f": {progress.state}" if progress and progress.state else ""
            return f"Starting the sweep{waiting}" if self.running else "The sweep did not start"
        cells = f"{progress.done:,} of {counted(progress.cells, 'cell')}"
        if self.running:
            doing = "Cancelling" if self.cancelled else f"Run {progress.run}"
            return f"{doing}: " + ", ".join(filter(None, [cells, self._time_left(progress), progress.state]))
        if self.stopped:
            return f"Run {progress.run} {'stopped' if self.error else 'was cancelled'} after {cells}"
        counts = sorted(progress.statuses.items(), key=lambda pair: (pair[0] in FAILURES, -pair[1]))
        return f"Run {progress.run} is done: " + ", ".join(f"{n:,} {status}" for status, n in counts if n)

    def _time_left(self, progress: Progress) -> str:
        """An estimate from the rate since the first new cell, which leaves out starting the workers."""
        now, done = time.monotonic(), progress.done
        if self._first_cell is None or done == self._first_cell[1]:
            self._first_cell = now, done
        since, before = self._first_cell
        if done - before < _CELLS_BEFORE_GUESSING or done == progress.cells:
            return ""
        return f"about {duration((progress.cells - done) * (now - since) / (done - before))} left"

    def _stop_reason(self) -> str | None:
        self._stopped = self._must_stop()
        return "cancelled" if self._stopped else None


class TuneJob(CancellableJob):
    """The tuning of a model. Its `result` is what `tune` returns. A cancelled one keeps what it measured."""

    kind = "tune"

    def __init__(self, tune: Callable[[], Any]) -> None:
        self.stage, self.progress = "Reading the model", Progress()

        def work() -> Any:
            WATCHER.set(self._follow)
            try:
                with collecting_warnings(self.warnings):
                    return tune()
            except WorkbenchError:
                if self.cancelled:  # Cancel came before there was anything to show.
                    return None
                raise

        super().__init__("Tuning a model", work)

    @property
    def needs_attention(self) -> bool:
        return self.cancelled or bool(self.warnings or self.progress.failed)

    @property
    def share(self) -> float | None:
        return self.progress.done / self.progress.cells if self.progress.cells else None

    @property
    def status(self) -> str:
        progress, elapsed = self.progress, duration(time.monotonic() - self.started)
        if not self.running:
            return f"Tuning {'was cancelled' if self.cancelled else 'failed' if self.error else 'has ended'}"
        cells = f"{progress.done:,} of {counted(progress.cells, 'cell')}" * bool(progress.cells)
        doing = "Cancelling" if self.cancelled else self.stage
        return f"{doing}: " + ", ".join(filter(None, [cells, progress.state, f"{elapsed} so far"]))

    def _follow(self, stage: str) -> Controls:
        def note(progress: Progress) -> None:
            self.stage, self.progress = stage, progress
            self.warnings += [text for text in progress.warnings if text not in self.warnings]

        return Controls(note, lambda: "cancelled" if self._must_stop() else None)


class Task(CancellableJob):
    """Any other long call. Cancel interrupts it, and its `result` is then None."""

    def __init__(self, doing: str, call: Callable[[], Any]) -> None:
        def work() -> Any:
            with suppress(Cancelled), cancelled_when(self._must_stop), collecting_warnings(self.warnings):
                return call()
            return None

        super().__init__(doing, work)

    @property
    def status(self) -> str:
        if self.running:
            parts = [
                "cancelling" if self.cancelled else self._step,
                f"{time.monotonic() - self.started:.0f} s",
            ]
            return f"{self.doing}: {', '.join(filter(None, parts))}"
        if self.result is not None:
            return f"{self.doing} is done, but" * bool(self.warnings)
        return f"{self.doing} {'failed' if self.error else 'was cancelled'}"

    def file(self, what: str) -> tuple[str, bytes]:
        """The name and the content of a download."""
        raise NotImplementedError

    @property
    def _step(self) -> str:
        return ""


class FitJob(Task):
    kind = "fit"

    def __init__(self, name: str, fit: Callable[[], Any]) -> None:
        self.progress = FitProgress()

        def work() -> Any:
            PROGRESS.set(self.progress)
            return fit()

        super().__init__(f"Fitting {name}", work)

    @property
    def share(self) -> float | None:
        return self.progress.done / self.progress.steps if self.progress.steps else None

    @property
    def _step(self) -> str:
        done, steps = self.progress.done, self.progress.steps
        return f"step {min(done + 1, steps)} of {steps}" if steps else "reading the results"
