"""Compiling kernels in parallel, each in a worker process that may crash or hang."""

import os
import time
from collections import deque
from dataclasses import replace
from multiprocessing.connection import Connection

import psutil

from workbench.engine.jobs import Kernel, Settings
from workbench.families.base import Artifact, UnsupportedError
from workbench.model.architecture import Architecture
from workbench.model.errors import WorkbenchError, one_line
from workbench.model.reading import Reading, Status
from workbench.toolchains.cache import CompilerCrashError, clear_abandoned_builds
from workbench.toolchains.worker import Message, Worker

_COMPILER_BYTES = 2**30
"""About the memory that one build of the heaviest template library takes."""
_MAX_WORKERS = 32


class CompilePool:
    """Builds each kernel once. The result is its artifact, or a reading that says why there is none.

    An interpreted kernel is checked in place of being built, so its result is always a reading.
    """

    def __init__(self, settings: Settings, devices: int) -> None:
        """On GPUs, the pool leaves a core free for the timing worker of each of `devices`."""
        self.results: dict[Kernel, Artifact | Reading] = {}
        self._settings = settings
        self._requested: set[Kernel] = set()
        self._queue: deque[Kernel] = deque()
        self._busy: dict[Worker, tuple[Kernel, float]] = {}
        on_gpus = settings.device is not None and settings.device.kind == "gpu"
        self._size = _pool_size(kept_cores=devices if on_gpus else 0)

    @property
    def progress(self) -> tuple[int, int]:
        """How many builds have finished, and how many were requested."""
        return len(self.results), len(self._requested)

    @property
    def idle(self) -> bool:
        return not self._queue and not self._busy

    @property
    def connections(self) -> list[Connection]:
        return [worker.connection for worker in self._busy]

    def request(self, kernel: Kernel) -> None:
        if kernel not in self._requested:
            self._requested.add(kernel)
            self._queue.append(kernel)
            self._add_workers()

    def advance(self) -> list[Kernel]:
        """Returns the kernels that have finished since the last call, and starts others."""
        finished = []
        for worker, (kernel, deadline) in list(self._busy.items()):
            if (message := next(worker.messages(), None)) is not None:
                self.results[kernel] = _result(message, _tool(kernel))
            elif time.monotonic() > deadline:
                worker.close()
                reason = f"{_tool(kernel)} did not finish in {self._timeout_s(kernel):g} s"
                reason += "; it is slow, so give it small shapes" * kernel.family.interpreted
                self.results[kernel] = Reading(Status.TIMEOUT, reason)
            else:
                continue
            del self._busy[worker]
            if self._queue and not worker.connection.closed:
                self._start(worker)
            else:
                worker.close()
            finished.append(kernel)
        self._add_workers()
        return finished

    def close(self) -> None:
        for worker in self._busy:
            worker.close()
        clear_abandoned_builds()

    def _add_workers(self) -> None:
        while self._queue and len(self._busy) < self._size:
            self._start(Worker())

    def _start(self, worker: Worker) -> None:
        kernel = self._queue.popleft()
        self._busy[worker] = kernel, time.monotonic() + self._timeout_s(kernel)
        if kernel.family.interpreted:
            # Not at the top, where every compile worker would spend a third of its start on it.
            from workbench.engine.interpreted import check_interpreted

            worker.submit(check_interpreted, kernel, self._settings.seed)
        else:
            worker.submit(_build, kernel, self._settings.arch, self._settings.device is None)

    def _timeout_s(self, kernel: Kernel) -> float:
        settings = self._settings
        return settings.kernel_timeout_s if kernel.family.interpreted else settings.compile_timeout_s


def _tool(kernel: Kernel) -> str:
    return "the interpreter" if kernel.family.interpreted else "the compiler"


def _build(kernel: Kernel, arch: Architecture, inspect: bool) -> Artifact:
    artifact = kernel.family.build_ahead(kernel.config, arch, kernel.spec)
    return replace(artifact, stats=kernel.family.inspect(artifact)) if inspect else artifact


def _result(message: Message, tool: str) -> Artifact | Reading:
    if message.kind == "returned":
        return message.value
    if message.kind == "died":
        return Reading(Status.CRASHED, f"{tool} {message.value}")
    if isinstance(message.value, UnsupportedError):
        return Reading(Status.SKIPPED, one_line(message.value))
    if isinstance(message.value, WorkbenchError):  # A full disk or a missing tool: not the kernel's fault.
        raise message.value
    crashed = isinstance(message.value, CompilerCrashError)
    return Reading(Status.CRASHED if crashed else Status.COMPILE_FAILED, one_line(message.value))


def _pool_size(kept_cores: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    room = psutil.virtual_memory().available // _COMPILER_BYTES
    return max(1, min(cores - kept_cores, room, _MAX_WORKERS))
