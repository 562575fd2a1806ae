"""What a reader left out or had to assume. Rows with the same cause make one note."""

import warnings
from collections.abc import Iterable


class FileWarning(UserWarning):
    """Part of a source could not be used, or not just as it was written."""


class Notes:
    def __init__(self) -> None:
        self._found: dict[tuple[str, str], list[int]] = {}

    def say(self, origin: str, text: str) -> None:
        """About a source as a whole."""
        self._found.setdefault((origin, text), [])

    def count(self, origin: str, line: int, text: str, rows: int = 1) -> None:
        """About rows from `line` on. `text` carries on from "3 rows", as in "left out: ..."."""
        self._found.setdefault((origin, text), [line, 0])[1] += rows

    def texts(self) -> list[str]:
        return [_sentence(origin, text, *counted) for (origin, text), counted in self._found.items()]


def _sentence(origin: str, text: str, line: int = 0, rows: int = 0) -> str:
    if rows > 1:
        return f"{origin}, line {line} and later: {rows:,} rows {text}"
    return f"{origin}, line {line}: 1 row {text}" if rows else f"{origin}: {text}"


def warn_of(texts: Iterable[str], stacklevel: int = 3) -> None:
    for text in texts:
        warnings.warn(text, FileWarning, stacklevel=stacklevel)
