"""Starting timing workers. Importing PyTorch takes seconds, so a spare does it before it is needed."""

import atexit
import os
import sys
import threading
from importlib import import_module
from pathlib import Path

from workbench.engine.worker import Worker

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_PRELOADED = {"gpu": "workbench.engine.gpu_timer", "cpu": "workbench.engine.session"}

_spares: dict[object, Worker] = {}
"""At most one, under what it inherited. It has not touched a device, so it can wait for a later sweep."""
_lock = threading.RLock()


def take_worker(kind: str) -> Worker:
    """One call has been submitted to it already."""
    with _lock:
        spare = _spares.pop(_inheritance(kind), None)
    if spare is not None and spare.alive:
        return spare
    if spare is not None:
        spare.close()
    return _new_worker(kind)


def prepare_spare(kind: str) -> None:
    with _lock:
        if _inheritance(kind) not in _spares:
            drop_spare()
            _spares[_inheritance(kind)] = _new_worker(kind)


@atexit.register
def drop_spare() -> None:
    with _lock:
        while _spares:
            _spares.popitem()[1].close()


def _inheritance(kind: str) -> object:
    return kind, Path().stat().st_ino, tuple(sys.path), frozenset(os.environ.items())


def _new_worker(kind: str) -> Worker:
    worker = Worker(dict.fromkeys(_THREAD_VARIABLES, "1"))
    worker.submit(_preload, kind)
    return worker


def _preload(kind: str) -> None:
    import_module(_PRELOADED[kind])


os.register_at_fork(after_in_child=_spares.clear)
