"""The driver's handle on the timing worker: watches it, blames the right kernel, and replaces it."""

import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from workbench.engine.messages import Measured, Request, Working
from workbench.engine.spare import prepare_spare, take_worker
from workbench.engine.worker import Message, Worker
from workbench.model.device import Device
from workbench.model.errors import ToolchainError, WorkbenchError, one_line
from workbench.model.reading import Reading, Status

_SET_UP_TIMEOUT_S = 900
"""For what is no kernel's doing: imports from a slow disk, or a large reference on one core."""

_session: Any = None
"""In the worker, its Session."""


class Runner:
    def __init__(self, device: Device, mode: str) -> None:
        self._device = device
        self._mode = mode
        self._worker: Worker | None = None
        self._starting_calls = 0
        self._request: Request | None = None
        self._answered: set[int] = set()
        self._suspects: tuple[int, ...] = ()
        self._allowed_s = 0.0
        self._heard_at = 0.0

    @property
    def busy(self) -> bool:
        """With a request. When that ends, the entries that got no reading can be submitted again."""
        return self._request is not None

    @property
    def ready(self) -> bool:
        return self._worker is not None and not self._starting_calls and not self.busy

    @property
    def connections(self) -> list[Connection]:
        return [self._worker.connection] if self._worker else []

    def start(self) -> None:
        if self._worker is None:
            self._worker = take_worker(self._device.kind)
            self._worker.submit(_open, self._device, self._mode)
            self._starting_calls = 2
            self._allow(_SET_UP_TIMEOUT_S)

    def submit(self, request: Request) -> None:
        assert self._worker is not None
        self._request, self._answered, self._suspects = request, set(), ()
        self._allow(_SET_UP_TIMEOUT_S)
        self._worker.submit(_measure, request)

    def advance(self) -> Iterator[tuple[int, Reading]]:
        """The readings that have arrived, by entry."""
        if self._worker is None:
            return
        for message in self._worker.messages():
            yield from self._handle(message)
        if (self.busy or self._starting_calls) and time.monotonic() > self._heard_at + self._allowed_s:
            yield from self._give_up(Status.TIMEOUT, f"no answer in {self._allowed_s:g} s")

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def _handle(self, message: Message) -> Iterator[tuple[int, Reading]]:
        if isinstance(message.value, Working):
            assert self._request is not None
            self._suspects = message.value.indices
            patience_s = message.value.patience * self._request.kernel_timeout_s
            self._allow(patience_s if self._suspects else _SET_UP_TIMEOUT_S)
        elif isinstance(message.value, Measured):
            self._answered.update(message.value.readings)
            yield from message.value.readings.items()
        elif message.kind == "returned" and self._starting_calls:
            self._starting_calls -= 1
            if not self._starting_calls and self._device.kind == "gpu":
                prepare_spare(self._device.kind)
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
            raise ToolchainError(f"cannot start a worker on {self._device}: {reason}")
        request, self._request = self._request, None
        if request is not None:
            blamed = self._suspects or [entry.index for entry in request.entries]
            reason = reason if self._suspects else f"while setting the problem up: {reason}"
            yield from (
                (i, Reading(status, reason, request.stage)) for i in blamed if i not in self._answered
            )

    def _allow(self, seconds: float) -> None:
        self._heard_at, self._allowed_s = time.monotonic(), seconds


def _open(device: Device, mode: str) -> None:
    from workbench.engine.session import Session

    global _session
    _session = Session(device, mode)


def _measure(request: Request) -> Iterator[Working | Measured]:
    yield from _session.measure(request)
