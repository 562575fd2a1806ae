"""Reading logs, in which the lines about GEMMs are mixed with any other output."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from workbench.formats.document import Document, count_lines
from workbench.formats.kinds import COMMENTED, EMPTY, NO_SIZES, Kind, Sizes, left_out
from workbench.formats.tables import cells
from workbench.formats.tally import Tally
from workbench.model.errors import InputError

LoggedCall = tuple[Sizes, Kind, float]
"""A logged GEMM, and how often it was called."""

_REMEMBERED_LINES = 50_000
_CAUSES_SHOWN = 5
_WRAP = re.compile(rb"\\[ \t]*\r?\n")
_BEHIND_HASH = "\0"
"""Marks the part of a line that is commented out. No document holds this character."""
_COMMENTED = left_out(COMMENTED)
_NO_LINE = re.compile("(?!)")


@dataclass(frozen=True)
class LogFormat:
    """How one tool logs its GEMMs.

    Attributes:
        start: The text with which the tool's part of a line begins, after any time or process number.
        sign: A pattern that only this tool's logs contain.
        read: Parses a line from `start` on. It gives None for a line that is about no GEMM.
        usual: What follows `start` when the tool itself writes the line, from `usual_line`.
        needs: Text that each GEMM's line has, for a format whose `start` is too common to go by.
        wraps: Whether its lines are shell commands, which a backslash continues.
    """

    name: str
    start: str
    sign: re.Pattern[bytes]
    read: Callable[[str], LoggedCall | None]
    usual: re.Pattern[str] = _NO_LINE
    needs: str = ""
    wraps: bool = False


def read_log(document: Document, formats: Sequence[LogFormat], tally: Tally) -> bool:
    """Adds the calls in a log, and says whether there was any."""
    found = [form.name for form in formats if _read_lines(document, form, tally)]
    if len(found) > 1:
        tally.notes.say(document.origin, f"it holds {' and '.join(found)}; a call in both counts twice")
    return bool(found)


def _read_lines(document: Document, form: LogFormat, tally: Tally) -> bool:
    """Adds the calls in one format, and says whether there was any.

    Lines that differ only in their sizes are parsed once.
    """
    origin, usual, add = document.origin, form.usual.match, tally.add
    known: dict[tuple[str, str], tuple[Kind, float]] = {}
    causes: dict[str, Kind] = {}
    any_call = False
    whole = _unwrapped(document, form.start) if form.wraps else document
    for number, text, times in count_lines(_parts(whole, form.start)):
        if found := usual(text):
            m, n, k = found.group("M", "N", "K")
            sizes, rest = (int(m), int(n), int(k)), (found["before"], text[found.end() :])
            if seen := known.get(rest):
                add(origin, number, sizes, seen[0], seen[1], times)
                continue
        if not text or form.needs not in text:
            continue
        try:
            call = form.read(form.start + text.removesuffix(_BEHIND_HASH))
        except InputError as error:  # Processes garble each other's lines. The rest of the log still counts.
            cause = str(error) if len(causes) < _CAUSES_SHOWN or str(error) in causes else "unreadable"
            call = NO_SIZES, causes.setdefault(cause, left_out(cause)), 1.0
        if call is None:
            continue
        if text.endswith(_BEHIND_HASH):
            call = call[0], _COMMENTED, 1.0
        if found and call[0] == sizes and len(known) < _REMEMBERED_LINES:
            known[rest] = call[1:]
        add(origin, number, *call, times)
        any_call = any_call or call[1] is not _COMMENTED
    return any_call


def _parts(document: Document, start: str) -> Iterator[str]:
    """What follows `start` in each line, if anything."""
    for line in document.lines():
        part = line.partition(start)[2]
        yield part + _BEHIND_HASH if part and line[0] == "#" else part


def _unwrapped(document: Document, start: str) -> Document:
    """Joins each command that backslashes continue onto its first line, keeping the line numbers."""
    if not _WRAP.search(document.data):
        return document
    command = re.compile(re.escape(start.encode()) + rb"(?:.*" + _WRAP.pattern + rb")+.*")
    joined = command.sub(lambda it: _WRAP.sub(b" ", it[0]) + b"\n" * it[0].count(b"\n"), document.data)
    return replace(document, data=joined)


def usual_line(before: str, sizes: str) -> re.Pattern[str]:
    """A pattern for the tool's own lines. `sizes` matches {M}, {N} and {K}, and all that varies with them."""
    groups = {dim: rf"(?P<{dim}>[1-9][0-9]{{0,8}}+)" for dim in "MNK"}
    return re.compile(rf"(?P<before>{before}){sizes.format(**groups)}(?=[\s,])")


def flags_in(command: str) -> dict[str, str]:
    """The word after each word of a command. After a switch, that is the next flag, or a lone dash."""
    words = (command.replace("=", " ") if "=" in command else command).split()
    return dict(zip(words, [*words[1:], "-"], strict=True))


def mapping_in(line: str) -> dict[str, str]:
    """The word after each word of a one-line YAML mapping. A key keeps its colon, since N is also a value."""
    if line.count("{") > 1:
        raise InputError("two calls run into each other")
    body, closed, _ = line[1:].partition("}")
    if not closed:
        raise InputError("the line is cut short")
    body = body.replace('"', "").replace("'", "").replace(" :", ":")
    return dict(pairwise(body.replace(",", " ").replace(":", ": ").split()))


def call_count(mapping: Mapping[str, str]) -> float:
    calls = cells.whole_number(count, "call_count") if (count := mapping.get("call_count:")) else 1
    if calls < 0:
        raise InputError("call_count is negative")
    return float(calls)


def sizes_in(m: str | None, n: str | None, k: str | None) -> Sizes:
    if m is None or n is None or k is None:
        raise InputError("a size is missing")
    if "0" in (m, n, k):
        raise InputError(EMPTY)
    return cells.sizes(m, n, k)
