"""A record of calls repeats its lines, and counting them takes a tenth of the time that parsing does."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from workbench.formats.document import Document

_BATCH_LINES = 200_000


def counted(lines: Iterator[str]) -> Iterator[tuple[int, str, int]]:
    """The number of a line, its text, and how often that comes. A text comes again in each batch."""
    last = 0
    while batch := list(islice(lines, _BATCH_LINES)):
        last += len(batch)
        first, counts = dict(zip(reversed(batch), count(last, -1))), Counter(batch)
        yield from zip(map(first.__getitem__, counts), counts, counts.values(), strict=True)


def without_repeats(document: Document) -> tuple[Document, dict[int, int]]:
    """A table whose repeated rows are empty lines, and how many rows each of the first ones stands for."""
    if b'"' in document.data or b"#" in document.data:  # A line may then be part of a row, or none.
        return document, {}
    data, repeats, last = bytearray(), {}, 0
    for number, text, times in counted(document.lines()):
        data += ("\n" * (number - last - 1) + text).encode()
        last = number
        if times > 1:
            repeats[number] = times
    return replace(document, data=bytes(data)), repeats
