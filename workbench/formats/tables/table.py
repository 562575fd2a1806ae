"""Finding a table with columns M, N and K, and reading the GEMM in each of its rows."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from operator import itemgetter
from typing import Any

from workbench.formats import document, kinds
from workbench.formats.document import Rows, Sheet, Source, error_at, split
from workbench.formats.kinds import Kind, Sizes
from workbench.formats.tables import cells
from workbench.formats.tally import Notes, Tally
from workbench.model.columns import ADDED, PROBLEM, added_among
from workbench.model.errors import InputError, one_line

DELIMITERS = ",\t;| "
_TOTALS = frozenset(
    spelled + colon
    for word in ("total", "totals", "grand total", "subtotal", "sum")
    for spelled in (word, word.upper(), word.title(), word.capitalize())
    for colon in ("", ":")
)
_MARKDOWN_RULE = re.compile(r"[\s|:+=]*+---[-\s|:+=]*+|\s*+===[\s=]*+")
_BLAS_NAMES = {"dtype": "a_type", "out_dtype": "d_type", "bias": "bias_vector"}
_BLAS_NAMES |= {"input_type": "a_type", "output_type": "d_type"}
"""Our column names and rocblas-gemm-tune's, which a column-major table may have in place of hipBLASLt's."""
_ROW_MAJOR = (
    "M, N and K are taken as named, and the transposes as those of row-major matrices; if the table is "
    "column-major, as BLAS is, exchange the headings of M and N, and of the two transposes"
)


@dataclass(frozen=True)
class InputTable:
    source: Source
    header_line: int
    delimiter: str
    columns: list[str]
    has_rows: bool = True
    """Whether numbers follow the header. If not, it may be a sentence that names M, N and K."""

    def rows(self, notes: Notes) -> Rows:
        """The rows below the header, each padded to its width."""
        if twice := [name for name, count in Counter(self.columns).items() if name and count > 1]:
            raise error_at(self.source, self.header_line, f"the column {twice[0]!r} is there twice")
        width, m_at = len(self.columns), self.columns.index("m")
        labels = 1 + max(m_at, self.columns.index("name") if "name" in self.columns else 0)
        for line, row in self.source.rows(self.delimiter, notes, self.header_line):
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise error_at(self.source, line, f"{len(row)} values under {width} columns")
                row = (row + [""] * width)[:width]
            if not row[m_at].isdecimal() and self._is_header(line, row):
                continue
            if not _TOTALS.isdisjoint(row[:labels]):
                advice = "remove it, or give it another name"
                raise error_at(self.source, line, f"this looks like a row of totals, not a GEMM; {advice}")
            yield line, row

    def _is_header(self, line: int, row: list[str]) -> bool:
        """Whether a row repeats the header, as where files were joined, or is a Markdown table's rule."""
        names = list(map(cells.column_name, row))
        if names != self.columns and _names_sizes(names):
            raise error_at(self.source, line, "a second table starts here; give each its own file")
        return names == self.columns or bool(_MARKDOWN_RULE.fullmatch("".join(row)))

    def gemms(self, notes: Notes) -> Iterator[tuple[int, list[str], Sizes, Kind]]:
        """Each row's line number and cells, and the GEMM in it."""
        dims, meant, read = _convention(self.columns, self.source.origin, notes)
        m, n, k = map(self.columns.index, dims)
        names = [name for name in self.columns if name in meant]
        options = itemgetter(*map(self.columns.index, names)) if names else lambda _: ()

        @cache
        def kind_for(texts: Any) -> Kind:
            return read(_not_blank(dict(zip(names, [texts] if len(names) == 1 else texts, strict=True))))

        for line, row in self.rows(notes):
            try:
                sizes = cells.sizes(row[m], row[n], row[k])
                kind = kind_for(options(row)).checked(sizes)
            except InputError as error:
                raise error_at(self.source, line, error) from None
            yield line, row, sizes, kind

    def decimal_mark(self, column: str) -> str | None:
        """The decimal mark that `column` shows. Failing that, a point in a CSV, else any other column's."""
        at = self.columns.index(column)
        return (
            cells.decimal_mark(row[at] for _, row in self.rows(Notes()))
            or ("." if self.delimiter == "," else None)
            or cells.decimal_mark(cell for _, row in self.rows(Notes()) for cell in row)
        )


def find_table(source: Source) -> InputTable | None:
    """The table under the likeliest header, since a title or a comment may name M, N and K too."""
    head, found = source.head(), []
    if isinstance(source, Sheet):
        headers = (list(map(cells.column_name, row)) for _, row in zip(head, source.cells(), strict=False))
        tables = (InputTable(source, line, "", names) for line, names in enumerate(headers, 1))
        return next((table for table in tables if _names_sizes(table.columns)), None)
    for number, line in enumerate(head, 1):
        commented = line.lstrip().startswith("#")
        for delimiter in DELIMITERS:
            names = [cells.column_name(cell) for cell in split(line, delimiter)]
            if commented and delimiter == " " and names[:1] == [""]:
                names = names[1:]
            if not _names_sizes(names) or _gives_sizes(names):
                continue
            below = (
                text
                for text in head[number:]
                if any(map(str.isalnum, text)) and not document.COMMENT.match(text)
            )
            fits = document.has_sizes(first_row := split(next(below, ""), delimiter))
            if fits or not (commented or (delimiter == " " and len(first_row) not in (0, len(names)))):
                doubts = (not fits and delimiter == " ", commented and not fits, commented and names[0] != "")
                found.append((doubts, InputTable(source, number, delimiter, names, fits)))
            break
    return min(found, key=itemgetter(0))[1] if found else None


def _names_sizes(names: Collection[str]) -> bool:
    return {"m", "n", "k"} <= set(names)


def _gives_sizes(names: list[str]) -> bool:
    """Whether numbers follow M and N, as in `-m 64 -n 32` or `M = 64 N = 32`. Such a line is no header."""
    after = dict(pairwise(filter(None, names)))
    return after.get("m", "").isdecimal() and after.get("n", "").isdecimal()


def read_table(table: InputTable, tally: Tally) -> None:
    """Adds the problem in each row."""
    origin = table.source.origin
    weight_at, name_at = (table.columns.index(c) if c in table.columns else None for c in ("weight", "name"))
    counts_calls = "weight" not in table.source.head()[table.header_line - 1].lower()
    mark = cache(lambda: table.decimal_mark("weight"))  # It takes a pass, and plain counts do not need it.
    source, repeats = document.without_repeats(table.source)
    for line, row, sizes, kind in replace(table, source=source).gemms(tally.notes):
        text, times = "1" if weight_at is None else row[weight_at], repeats.get(line, 1)
        if text.isdecimal() and len(text) < 19:
            weight = float(text)
        else:
            if cells.is_blank(text):
                tally.notes.count(origin, line, "without a count, given the weight 1", times)
            decimal_mark = mark()
            try:
                weight = weight_of(text, decimal_mark, counts_calls)
            except InputError as error:
                raise error_at(source, line, error) from None
        name = "" if name_at is None else cells.unguarded(row[name_at].strip())
        tally.add(origin, line, sizes, kind, weight, times, name)


def add_record(record: Mapping[Any, Any], origin: str, tally: Tally) -> None:
    """Adds the problem in a dict, whose keys are a table's columns."""
    texts = {cells.column_name(key): "" if value is None else str(value) for key, value in record.items()}
    if len(texts) < len(record):
        raise InputError("a field is there twice, in different spellings")
    if isinstance(listed := record.get("d_operands"), list | tuple):
        texts["d_operands"] = "+".join(map(str, listed))
    dims, meant, read = _convention(texts, origin, tally.notes)
    m, n, k = cells.sizes(*(texts.get(dim, "") for dim in dims))
    kind = read(_not_blank({name: text for name, text in texts.items() if name in meant})).checked((m, n, k))
    if kind.note:
        tally.notes.say(origin, f"{m}x{n}x{k} {kind.note}")
    weight, name = weight_of(texts.get("weight", ""), "."), texts.get("name", "").strip()
    tally.add(origin, 0, (m, n, k), Kind(kind.template), weight, name=name)


def _convention(
    columns: Collection[str], origin: str, notes: Notes
) -> tuple[str, Collection[str], Callable[[Mapping[str, str]], Kind]]:
    """How to read a table: which columns are M, N and K, which others describe the GEMM, and their reader."""
    names = set(columns)
    if {"transa", "transb"} <= names and {"lda", "a_type"} & names:
        notes.say(origin, "read as column-major, as BLAS is: its m is N here, and its n is M")
        return "nmk", (*kinds.BLAS_COLUMNS, *_BLAS_NAMES, *ADDED, *kinds.MOE_COLUMNS), _blas_row_kind
    if {"transa", "transb"} & names and "layout" not in names:
        notes.say(origin, _ROW_MAJOR)
    if {"config", "source_hash"} <= names:  # Our own results, whose knobs may have any other name.
        return "mnk", set(PROBLEM) - set(ADDED) | set(added_among(names)), kinds.table_kind
    return "mnk", (*kinds.TABLE_COLUMNS, *kinds.MOE_COLUMNS, "precision"), kinds.table_kind


def _blas_row_kind(given: Mapping[str, str]) -> Kind:
    renamed = {theirs: given[ours] for ours, theirs in _BLAS_NAMES.items() if ours in given}
    return kinds.with_grouping(kinds.with_epilogue(kinds.blas_kind({**renamed, **given}), given), given)


def _not_blank(texts: Mapping[str, str]) -> dict[str, str]:
    return {name: text.strip() for name, text in texts.items() if not cells.is_blank(text)}


def weight_of(text: str, mark: str | None, counts_calls: bool = False) -> float:
    """A row's weight. In a column that counts calls, 1,200 is thousands unless a comma marks decimals."""
    if cells.is_blank(text):
        return 1.0
    if counts_calls and mark is None and cells.AMBIGUOUS.fullmatch(text.strip()):
        return cells.whole_number(text.strip(), "count")
    if not 0 <= (weight := cells.number(text, "weight", mark)) < math.inf:
        raise InputError(f"weight must be a number of 0 or more, not {one_line(text, 40)!r}")
    return weight
