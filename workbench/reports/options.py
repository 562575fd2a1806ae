"""The options that a gate passes on to its sweep."""

import os
from collections.abc import Mapping
from typing import Any

from workbench.model.errors import InputError, unknown

_TEXTS = ("dtype", "layout", "db", "mode", "arch")
_COMMON = ("dtype", "layout", "db", "max_instances", "seed", "kernel_timeout_s", "progress")


def check_options(options: Mapping[str, Any], *also: str) -> None:
    """A sweep's other options would leave cells out, or use devices that a gate cannot follow."""
    for name, value in options.items():
        if name not in (*_COMMON, *also):
            raise unknown("option", name, (*_COMMON, *also))
        if name in _TEXTS and not isinstance(value, str | os.PathLike | None):  # As after `-p arch 90`.
            raise InputError(f"{name} cannot be {value!r}; accepted: text")
