"""Checking a kernel file's kernel before `matmul` first runs it on a shape, where no fit has done so."""

import threading
from functools import cache

from workbench.families.user.family import UserFamily
from workbench.model.architecture import Architecture, Device
from workbench.model.config import Config
from workbench.model.problem import Problem
from workbench.policies.kernel_checks import CannotCheckError, Checker

_IDLE_S = 20
"""A model's shapes arrive together, and share a worker. After this long it ends, and frees its GPU memory."""


class _SharedChecker:
    """One worker for all threads."""

    def __init__(self, family: UserFamily, device: Device, arch: Architecture) -> None:
        self._checker, self._turn = Checker(family, device, arch), threading.Lock()
        self._idle: threading.Timer | None = None

    def failure(self, config: Config, problem: Problem) -> str:
        with self._turn:
            if self._idle is not None:
                self._idle.cancel()
            try:
                return self._checker.failure(config, problem)
            finally:
                self._idle = threading.Timer(_IDLE_S, self._close)
                self._idle.daemon = True
                self._idle.start()

    def _close(self) -> None:
        with self._turn:
            self._checker.close()


_shared = cache(_SharedChecker)


def first_use_failure(
    family: UserFamily, config: Config, problem: Problem, device: Device, arch: Architecture
) -> str:
    """Why the kernel must not run on this problem, to follow its name. It is "" if the kernel passed."""
    try:
        reason = _shared(family, device, arch).failure(config, problem)
    except CannotCheckError as error:
        return f"could not be checked ({error})"
    return reason and f"failed its check on {problem} ({reason})"
