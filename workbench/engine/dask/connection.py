"""Calling functions on a cluster's workers. Calls go through Dask's scheduler, so one port is enough."""

import pickle
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from workbench import __version__
from workbench.engine.pool.slots import WorkerLostError
from workbench.model.errors import InputError, ToolchainError, WorkbenchError, one_line
from workbench.toolchains.cache import Sources

_PACKAGE = Path(__file__).parents[2]
_MEASURING_CODE = ("engine", "families", "model", "numerics", "toolchains")


def _release() -> str:
    """The version and a hash of the code that launches, checks and times kernels. A worker runs its own."""
    files = [path for name in _MEASURING_CODE for path in (_PACKAGE / name).rglob("[!.]*.py")]
    own = [path for path in files if ".ipynb_checkpoints" not in path.parts]
    return f"{__version__} (code {Sources.read(_PACKAGE, own).hash[:8]})"


RELEASE = _release()
"""Read once: a worker that was not restarted after an upgrade still runs the old code."""


class _VersionedCall:
    """Unpickling this on a worker calls `answer` there."""

    def __init__(self, call: bytes) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return answer, (RELEASE, self._call)


def answer(release: str, call: bytes) -> bytes | str:
    """Runs on the worker. Returns the pickled result or error, or the worker's release if that differs.

    The call stays pickled until the releases are known to agree. Later releases must keep this interface.
    """
    if release != RELEASE:
        return RELEASE
    try:
        function, arguments = pickle.loads(call)
        return pickle.dumps(function(*arguments))
    except Exception as error:
        return pickle.dumps(portable(error))


def _decode_reply(reply: bytes | str) -> Any:
    if isinstance(reply, str):
        raise _other_release(f"gemm-workbench {reply}")
    if isinstance(value := pickle.loads(reply), WorkbenchError):
        raise value
    return value


def _other_release(theirs: str) -> ToolchainError:
    return ToolchainError(f"it runs {theirs}, and this is {RELEASE}: install the same there, and restart it")


def portable(error: Exception) -> WorkbenchError:
    """The error as one of ours. The driver may be unable to import another library's class to unpickle it."""
    if isinstance(error, WorkbenchError):
        return error
    named = type(error) is RuntimeError  # From `call_in_worker`, which has put the name in.
    return WorkbenchError(one_line(error if named else f"{type(error).__name__}: {error}"))


CONNECT_TIMEOUT_S = 10.0
_CHECK_INTERVAL_S = 1.0
_PRIORITY = 100
"""Our tasks take milliseconds, so they go ahead of a shared cluster's others."""


class Cluster:
    def __init__(self, client: object) -> None:
        """Takes a `distributed.Client`, or a scheduler's address, whose connection ends with this object."""
        if isinstance(client, str):
            client = _connect(client)
            # In a thread, because the collector may run in the client's own.
            closer = threading.Thread(target=_disconnect, args=[client], daemon=True)
            weakref.finalize(self, closer.start).atexit = False
        if not isinstance(client, _distributed().Client):
            raise InputError(
                f"client cannot be {client!r}; accepted: a Dask Client, or a scheduler's address"
            )
        self._client: Any = client
        if self._client.asynchronous or self._client.status != "running":
            raise InputError("the Dask client is closed or asynchronous; accepted: a connected, blocking one")
        self.address: str = self._client.scheduler.address

    @property
    def closed(self) -> bool:
        return self._client.status in ("closing", "closed")

    def workers(self) -> list[str]:
        try:
            return sorted(self._client.nthreads())
        except Exception as error:  # Which error Dask raises depends on how far the client has closed.
            raise WorkerLostError(
                f"the scheduler {self.address} does not answer: {one_line(error)}"
            ) from None

    def call(self, worker: str, function: Callable[..., Any], *arguments: Any) -> "RemoteCall":
        try:
            future = self._client.submit(
                pickle.loads,
                pickle.dumps(_VersionedCall(pickle.dumps((function, arguments)))),
                key=f"gemm-workbench-{uuid.uuid4().hex}",
                workers=[worker],
                priority=_PRIORITY,
            )
        except Exception:
            self.workers()  # Raises if the scheduler is the cause.
            raise
        return RemoteCall(self, worker, future)


class RemoteCall:
    def __init__(self, cluster: Cluster, worker: str, future: Any) -> None:
        self._cluster, self._worker, self._future = cluster, worker, future

    @property
    def done(self) -> bool:
        return self._future.done()

    def result(self, timeout_s: float) -> Any:
        """Raises what the function raised, or a WorkerLostError."""
        try:
            return _decode_reply(self._reply(timeout_s))
        finally:
            self._future.release()

    def _reply(self, timeout_s: float) -> bytes | str:
        deadline, wait_s = time.monotonic() + timeout_s, _CHECK_INTERVAL_S
        while time.monotonic() < deadline:
            try:
                return self._future.result(wait_s)
            except ImportError as error:
                if str(error.name).startswith("workbench."):  # Release 0.1 has `answer` in another module.
                    raise _other_release("another release of gemm-workbench") from None
                raise ToolchainError(f"install gemm-workbench there ({error})") from None
            except (TimeoutError, CancelledError):
                if self._future.cancelled():
                    raise WorkerLostError("the scheduler dropped the call") from None
            except Exception as error:
                raise WorkerLostError(one_line(f"{type(error).__name__}: {error}")) from None
            # Dask keeps a task that is tied to a dead worker waiting for good.
            if self._worker not in self._cluster.workers():
                raise WorkerLostError("it left the cluster")
            wait_s = 2 * wait_s if self.done else _CHECK_INTERVAL_S  # A slow link needs longer to fetch it.
        raise WorkerLostError(f"no answer in {timeout_s:g} s")


@contextmanager
def connected(client: object) -> Iterator[object]:
    """For an address, a client that is closed afterwards. Anything else passes through."""
    if not isinstance(client, str):
        yield client
        return
    own = _connect(client)
    try:
        yield own
    finally:
        _disconnect(own)


def _connect(address: str) -> Any:
    distributed = _distributed()
    try:
        distributed.comm.get_address_host_port(address.strip())
    except (ValueError, TypeError):
        raise InputError(
            f"the scheduler cannot be {address!r}; accepted: an address, as tcp://HOST:8786"
        ) from None
    try:
        return distributed.Client(address.strip(), timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except Exception as error:  # Whatever listens there may answer anything.
        cause = one_line(error.__cause__ or error, 200).rpartition(">: ")[2] or type(error).__name__
        raise InputError(f"no Dask scheduler answers at {address} ({cause})") from None


def _disconnect(client: Any) -> None:
    with suppress(OSError, RuntimeError):
        client.close(timeout=1)


def _distributed() -> Any:
    try:
        import distributed
    except ImportError:
        raise ToolchainError("a cluster needs Dask: pip install distributed") from None
    return distributed
