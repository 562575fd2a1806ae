"""Logs, in which the lines about GEMMs stand among any others."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench.formats import cells
from workbench.formats.document import Document
from workbench.formats.kinds import EMPTY, Kind, unusable
from workbench.formats.tally import Sizes, Tally
from workbench.model.errors import InputError

Call = tuple[Sizes, Kind, float]
"""The last is how often it was made."""

_REMEMBERED_LINES = 50_000
_CAUSES_SHOWN = 5
_NOTHING: Sizes = (0, 0, 0)


@dataclass(frozen=True)
class LogFormat:
    name: str
    start: str
    """Where its part of a line begins, after any time or process number."""
    sign: re.Pattern[bytes]
    """What only such a log holds."""
    read: Callable[[str], Call | None]
    """Takes a line from `start` on, and gives None if that is about no GEMM."""
    needs: str = ""
    """What each of its lines holds, where `start` is too common to go by."""


def read_log(document: Document, formats: Sequence[LogFormat], tally: Tally) -> None:
    """A line that processes garbled between them is reported, and does not cost the rest of the log."""
    origin, add, found = document.origin, tally.add, []
    causes: dict[str, Kind] = {}
    for form in formats:
        start, needs, calls = form.start, form.needs or form.start, 0
        known: dict[str, Call | None] = {}
        for number, line in enumerate(document.lines(), 1):
            if needs not in line or (at := line.find(start)) < 0 or line.startswith("#"):
                continue
            part = line[at:]
            if (call := known.get(part)) is None:
                try:
                    call = form.read(part)
                except InputError as error:
                    cause = (
                        str(error) if len(causes) < _CAUSES_SHOWN or str(error) in causes else "unreadable"
                    )
                    call = _NOTHING, causes.setdefault(cause, unusable(cause)), 1.0
                if call is None:
                    continue
                if len(known) < _REMEMBERED_LINES:
                    known[part] = call
            add(origin, number, *call)
            calls += 1
        found += [form.name] * bool(calls)
    if len(found) > 1:
        tally.notes.say(origin, f"it holds {' and '.join(found)}; a call that is in both counts twice")


def sizes_in(m: str | None, n: str | None, k: str | None) -> Sizes:
    if m is None or n is None or k is None:
        raise InputError("a size is missing")
    if "0" in (m, n, k):
        raise InputError(EMPTY)
    return cells.size(m, "M"), cells.size(n, "N"), cells.size(k, "K")
