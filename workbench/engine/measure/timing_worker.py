"""Starting a timing worker, sending it requests, blaming the right kernel when it dies, and replacing it."""

import atexit
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from workbench.engine.measure import protocol
from workbench.families.base import Artifact, Family
from workbench.model.architecture import Device
from workbench.model.errors import ToolchainError, WorkbenchError, one_line
from workbench.model.problem import Problem
from workbench.model.reading import Reading, Stage, Status
from workbench.toolchains.worker import Message, Worker

_SET_UP_TIMEOUT_S = 900
"""The limit for work that is not a kernel's: imports from a slow disk, or a large reference on one core."""
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_PRELOADED = {"gpu": "workbench.engine.measure.gpu_timer", "cpu": "workbench.engine.measure.session"}

_session: Any = None
"""In the worker, its Session."""


@dataclass(frozen=True)
class KernelEntry:
    """A built kernel in a request. Readings come back under its `index`."""

    index: int
    family: Family
    artifact: Artifact


@dataclass(frozen=True)
class TimingRequest:
    """Kernels to screen on one problem, or to time in one final."""

    problem: Problem
    stage: Stage
    entries: tuple[KernelEntry, ...]
    best_us: Mapping[str, float]
    """Each family's best latency on this problem so far."""
    order_seed: int
    address_seed: int
    """The same for all of a run's requests, so that a problem's kernels meet the same conditions."""
    kernel_timeout_s: float
    reserves: tuple[tuple[KernelEntry, float], ...] = ()
    """For a final: kernels that missed it, with their latencies, in the order in which they were screened.
    Only those that join it after all, or fail, get a reading."""


@dataclass(frozen=True)
class Working:
    """The entries to blame if the worker now dies or falls silent. Empty while it sets a problem up."""

    indices: tuple[int, ...]
    timeouts: int = 1
    """How long this step may take, as a multiple of the time-out for one kernel."""


@dataclass(frozen=True)
class Measured:
    readings: Mapping[int, Reading]


Messages = Iterator[Working | Measured]


class BrokenWorkerError(Exception):
    """The worker is alive but cannot measure any more, as after a GPU fault."""


_warm_workers: dict[object, Worker] = {}
"""At most one process that has done its imports, to replace a crashed worker or to start the next sweep.
It has not touched a device. Its key is the state that it inherited, which a sweep may have changed since."""
_lock = threading.RLock()
os.register_at_fork(after_in_child=_warm_workers.clear)


def take_worker(kind: str) -> Worker:
    """The warm worker, or else a new one. Its first message will be the result of `_preload`."""
    with _lock:
        warm = _warm_workers.pop(_inherited_state(kind), None)
    if warm is not None and warm.alive:
        return warm
    if warm is not None:
        warm.close()
    return _new_worker(kind)


def start_warm_worker(kind: str) -> None:
    with _lock:
        if _inherited_state(kind) not in _warm_workers:
            drop_warm_worker()
            _warm_workers[_inherited_state(kind)] = _new_worker(kind)


@atexit.register
def drop_warm_worker() -> None:
    with _lock:
        while _warm_workers:
            _warm_workers.popitem()[1].close()


def _inherited_state(kind: str) -> object:
    return kind, Path().stat().st_ino, tuple(sys.path), frozenset(os.environ.items())


def _new_worker(kind: str) -> Worker:
    worker = Worker(dict.fromkeys(_THREAD_VARIABLES, "1"))
    worker.submit(_preload, kind)
    return worker


def _preload(kind: str) -> None:
    import_module(_PRELOADED[kind])
    gc.freeze()  # Otherwise each full collection would walk through all of PyTorch's objects.


class TimingWorker:
    """The driver's handle on the process that checks and times kernels on one device."""

    def __init__(self, device: Device, mode: str, retiming: bool = False) -> None:
        self.device = device
        self._protocol = protocol.protocol_for(mode, device.kind, retiming)
        self._worker: Worker | None = None
        self._starting_calls = 0
        self._request: TimingRequest | None = None
        self._answered: set[int] = set()
        self._suspects: tuple[int, ...] = ()
        self._allowed_s = 0.0
        self._last_message_at = 0.0

    @property
    def busy(self) -> bool:
        """Whether a request is running. Afterwards, entries that got no reading can be submitted again."""
        return self._request is not None

    @property
    def ready(self) -> bool:
        return self._worker is not None and not self._starting_calls and not self.busy

    @property
    def connections(self) -> list[Connection]:
        return [self._worker.connection] if self._worker else []

    def start(self) -> None:
        if self._worker is None:
            self._worker = take_worker(self.device.kind)
            self._worker.submit(_open, self.device, self._protocol)
            self._starting_calls = 2
            self._allow(_SET_UP_TIMEOUT_S)

    def submit(self, request: TimingRequest) -> None:
        assert self._worker is not None
        self._request, self._answered, self._suspects = request, set(), ()
        self._allow(_SET_UP_TIMEOUT_S)
        self._worker.submit(_measure, request)

    def advance(self) -> Iterator[tuple[int, Reading]]:
        """The readings that have arrived, each with its entry's index."""
        if self._worker is None:
            return
        for message in self._worker.messages():
            yield from self._handle(message)
        if (self.busy or self._starting_calls) and time.monotonic() > self._last_message_at + self._allowed_s:
            yield from self._give_up(Status.TIMEOUT, f"no answer in {self._allowed_s:g} s")

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def _handle(self, message: Message) -> Iterator[tuple[int, Reading]]:
        if isinstance(message.value, Working):
            assert self._request is not None
            self._suspects = message.value.indices
            allowed_s = message.value.timeouts * self._request.kernel_timeout_s
            self._allow(allowed_s if self._suspects else _SET_UP_TIMEOUT_S)
        elif isinstance(message.value, Measured):
            self._answered.update(message.value.readings)
            yield from message.value.readings.items()
        elif message.kind == "returned" and self._starting_calls:
            self._starting_calls -= 1
            if not self._starting_calls and self.device.kind == "gpu":
                start_warm_worker(self.device.kind)
        elif message.kind == "returned":
            self._request = None
        elif isinstance(message.value, WorkbenchError):
            raise message.value
        else:
            reason = f"the worker {message.value}" if message.kind == "died" else one_line(message.value)
            yield from self._give_up(Status.CRASHED, reason)

    def _give_up(self, status: Status, reason: str) -> Iterator[tuple[int, Reading]]:
        assert self._worker is not None
        self._worker.close()
        self._worker = None
        if self._starting_calls:
            raise ToolchainError(f"cannot start a worker on {self.device}: {reason}")
        request, self._request = self._request, None
        if request is not None:
            blamed = self._suspects or [entry.index for entry in request.entries]
            reason = reason if self._suspects else f"while setting the problem up: {reason}"
            reading = Reading(status, reason, request.stage)
            yield from ((index, reading) for index in blamed if index not in self._answered)

    def _allow(self, seconds: float) -> None:
        self._last_message_at, self._allowed_s = time.monotonic(), seconds


def _open(device: Device, method: protocol.TimingProtocol) -> None:
    from workbench.engine.measure.session import Session

    global _session
    _session = Session(device, method)


def _measure(request: TimingRequest) -> Messages:
    yield from _session.measure(request)
