"""The errors that a user can act on. The fronts show these as one line, with no traceback."""

from collections.abc import Iterable


class WorkbenchError(Exception):
    """Something outside the workbench stopped it; the message says what."""


class InputError(WorkbenchError, ValueError):
    """An argument or a file is wrong; the message names the field and what it accepts."""


class ToolchainError(WorkbenchError):
    """A compiler, library or device is missing; the message says how to get it."""


class StoreError(WorkbenchError):
    """The result store or the build cache cannot be read or written."""


def unknown(field: str, value: object, accepted: Iterable[object]) -> InputError:
    return InputError(f"unknown {field} {value!r}; accepted: {', '.join(map(str, accepted)) or 'none'}")


def one_line(text: object, limit: int = 500) -> str:
    flat = " ".join(str(text).split())
    return flat if len(flat) <= limit else flat[: limit - 3] + "..."
