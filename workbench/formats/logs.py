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
    usual: re.Pattern[str]
    """A line as the tool itself writes it, from `usual_line`."""
    needs: str = ""
    """What each of its lines holds, where `start` is too common to go by."""


def read_log(document: Document, formats: Sequence[LogFormat], tally: Tally) -> None:
    found = [form.name for form in formats if _read_lines(document, form, tally)]
    if len(found) > 1:
        tally.notes.say(document.origin, f"it holds {' and '.join(found)}; a call in both counts twice")


def _read_lines(document: Document, form: LogFormat, tally: Tally) -> bool:
    """Whether there was any. Lines that differ only in their sizes are parsed once."""
    origin, start, needs, usual = document.origin, form.start, form.needs, form.usual.match
    known: dict[tuple[str, str], tuple[Kind, float]] = {}
    causes: dict[str, Kind] = {}
    any_call = False
    for number, line in enumerate(document.lines(), 1):
        if (at := line.find(start)) < 0 or needs not in line or line[0] == "#":
            continue
        if found := usual(line, at):
            before, m, n, k, after = found.group("before", "M", "N", "K", "after")
            if seen := known.get((before, after)):
                tally.add(origin, number, (int(m), int(n), int(k)), *seen)
                continue
        try:
            call = form.read(line[at:])
        except InputError as error:  # Processes garble lines between them, which must not cost the whole log.
            cause = str(error) if len(causes) < _CAUSES_SHOWN or str(error) in causes else "unreadable"
            call = _NOTHING, causes.setdefault(cause, unusable(cause)), 1.0
        if call is not None:
            if found and call[0] == (int(m), int(n), int(k)) and len(known) < _REMEMBERED_LINES:
                known[before, after] = call[1:]
            tally.add(origin, number, *call)
            any_call = True
    return any_call


def usual_line(before: str, sizes: str) -> re.Pattern[str]:
    """`sizes` has {M}, {N} and {K} in it, and takes in whatever else varies with them."""
    groups = {dim: rf"(?P<{dim}>[1-9][0-9]{{0,8}}+)" for dim in "MNK"}
    return re.compile(rf"(?P<before>{before}){sizes.format(**groups)}(?P<after>[\s,].*)", re.DOTALL)


def sizes_in(m: str | None, n: str | None, k: str | None) -> Sizes:
    if m is None or n is None or k is None:
        raise InputError("a size is missing")
    if "0" in (m, n, k):
        raise InputError(EMPTY)
    return cells.size(m, "M"), cells.size(n, "N"), cells.size(k, "K")
