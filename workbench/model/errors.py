"""The errors that a user can act on, and the argument checks and phrases that their messages share."""

import errno
from collections.abc import Iterable
from numbers import Real

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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


def check_number(name: str, value: object, kind: type, least: float) -> None:
    usable = hasattr(value, "__index__" if kind is int else "__float__") and not isinstance(value, bool)
    if not usable or not least <= float(value) < 2**63:  # type: ignore[arg-type]
        accepted = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{name} cannot be {value!r}; accepted: {accepted} from {least}")


def check_share(name: str, value: object) -> None:
    """Refuses all but a share between 0 and 1. Taken as one, a percentage would let every result pass."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} cannot be {value!r}; accepted: a share between 0 and 1, as 0.05 is 5%")


def check_switch(name: str, value: object) -> None:
    """Text such as "false", which papermill passes, would count as true."""
    if not isinstance(value, bool):
        raise InputError(f"{name} cannot be {value!r}; accepted: True, False")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
