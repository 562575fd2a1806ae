"""A call to a worker as bytes, which neither the scheduler nor another release of ours has to understand."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench import __version__
from workbench.model.errors import ToolchainError, WorkbenchError, one_line
from workbench.toolchains.sources import Sources

_PACKAGE = Path(__file__).parents[2]
_MEASURING_CODE = ("engine", "families", "model", "numerics", "toolchains")


def _release() -> str:
    """Kernels travel, but the Python that launches and checks them is the worker's own."""
    files = [path for name in _MEASURING_CODE for path in (_PACKAGE / name).rglob("[!.]*.py")]
    own = [path for path in files if ".ipynb_checkpoints" not in path.parts]
    return f"{__version__} (code {Sources.read(_PACKAGE, own).hash[:8]})"


RELEASE = _release()
"""Read once: a worker that was not restarted after an upgrade still runs the old code."""


class _Envelope:
    def __init__(self, call: bytes) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return answer, (RELEASE, self._call)


def seal(function: Callable[..., Any], *arguments: Any) -> bytes:
    """Unpickling these bytes makes the call, and gives what `unseal` takes."""
    return pickle.dumps(_Envelope(pickle.dumps((function, arguments))))


def answer(release: str, call: bytes) -> bytes | str:
    """Runs on the worker. Every release keeps this name, these arguments, and text as its refusal."""
    if release != RELEASE:
        return RELEASE
    try:
        function, arguments = pickle.loads(call)
        return pickle.dumps(function(*arguments))
    except Exception as error:
        return pickle.dumps(portable(error))


def unseal(reply: bytes | str) -> Any:
    if isinstance(reply, str):
        raise ToolchainError(
            f"it runs gemm-workbench {reply}, and this is {RELEASE}: install the same there, and restart it"
        )
    if isinstance(value := pickle.loads(reply), WorkbenchError):
        raise value
    return value


def portable(error: Exception) -> WorkbenchError:
    """The driver may be unable to import, and so to unpickle, a stranger's exception."""
    if isinstance(error, WorkbenchError):
        return error
    named = type(error) is RuntimeError  # From `call_in_worker`, which has put the name in.
    return WorkbenchError(one_line(error if named else f"{type(error).__name__}: {error}"))
