"""Opening what a user gives: text as a `Document`, and a DataFrame or a spreadsheet as a `Sheet`."""

import csv
import gzip
import io
import os
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from workbench.formats.kinds import COMMENTED
from workbench.formats.tally import Notes
from workbench.model.errors import InputError, one_line
from workbench.model.text import MAX_FILE_BYTES, as_utf8, check_size, read_bytes
from workbench.results.database import SQLITE_HEADER

Rows = Iterator[tuple[int, list[str]]]
"""The line number and the cells of each row."""

TRACE_SIGN = b'"traceEvents"'
"""What every trace of PyTorch's profiler has near its start."""
COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A)")
"""The start of a comment line. A spreadsheet's error, such as #REF!, is not a comment."""

_HEAD_LINES = 100
_HEAD_BYTES = 2**20
_BATCH_LINES = 200_000
_NUMERIC = re.compile(r"\s*\d[\d.,]*\s*")
_BREAKS = re.compile("[\r\n\0\u00a0]+")
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_COLOURS = re.compile(rb"\x1b\[[\d;]*m")
_FENCE = re.compile(rb"```\w*(?=[ \t]*(?:[\r\n]|\Z))")
_JSON = re.compile(
    rb"""(?: \s++ | //.*+ | /\*(?s:.*?)\*/ )*+
    (?: \{\s*+ (?: ["'}/] | \w+\s*: | \Z ) | \[\s*+ (?: [{\[\]/"] | [\d\s,]*+\]\s*+\Z ) )""",
    re.VERBOSE,
)
_REFUSED = {
    SQLITE_HEADER: "is a database, not a list of shapes; `gemm-workbench results` writes its rows as CSV",
    b"\xd0\xcf\x11\xe0": "is an old or encrypted Excel file; save it as .xlsx or CSV",
    **dict.fromkeys([b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"], "is compressed; unpack it first"),
}


@dataclass(frozen=True, eq=False)
class Document:
    """Text, in UTF-8. Messages call it by its `origin`."""

    origin: str
    data: bytes

    @classmethod
    def of_text(cls, text: str, origin: str) -> "Document":
        check_size(len(text), origin)
        if "\0" in text:
            raise InputError(f"{origin} is not a text file")
        return cls(origin, _without_markup(text.replace("\ufeff", "").encode(errors="replace")))

    def lines(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self.data), encoding="utf-8")

    def head(self) -> list[str]:
        """The first lines, in which a header is looked for."""
        start = io.TextIOWrapper(io.BytesIO(self.data[:_HEAD_BYTES]), encoding="utf-8", errors="replace")
        return list(islice(start, _HEAD_LINES))

    def is_json(self) -> bool:
        """Whether it starts as JSON does. A log's `[INFO]` and a title in braces do not."""
        return bool(_JSON.match(self.data))

    def rows(self, delimiter: str, notes: Notes, skip: int) -> Rows:
        """The CSV rows after the first `skip` lines, without comments and empty rows."""
        starts_row = True

        def uncommented() -> Iterator[str]:
            nonlocal starts_row
            for number, line in enumerate(islice(self.lines(), skip, None), skip + 1):
                if starts_row and "#" in line and COMMENT.match(line):
                    if has_sizes(split(line.lstrip("# \t"), delimiter)):
                        notes.count(self.origin, number, f"left out: {COMMENTED}")
                    line = "\n"
                starts_row = False
                yield line.strip() + "\n" if delimiter == " " else line

        lines = uncommented() if delimiter == " " or b"#" in self.data else islice(self.lines(), skip, None)
        reader, last = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), skip
        try:
            for cells in reader:
                first, last, starts_row = last + 1, skip + reader.line_num, True
                if last > first and any(
                    has_sizes(split(text, delimiter)) for cell in cells for text in cell.split("\n")[1:]
                ):
                    raise error_at(self, first, "a quote that is not closed takes in the rows after it")
                if cells and (cells[0].strip() or "".join(cells).strip()):
                    yield first, cells
        except csv.Error as error:
            raise error_at(self, last + 1, error) from None


@dataclass(frozen=True, eq=False)
class Sheet:
    """Rows that are already split into cells. Messages count the first row as line 1."""

    origin: str
    values: Callable[[], Iterable[Iterable[Any]]]
    in_workbook: bool = False
    """A workbook's sheet may hold something else, such as remarks, and is then left out with a note."""

    @classmethod
    def of_frame(cls, frame: Any, origin: str = "the DataFrame") -> "Sheet":
        if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
            frame = frame.reset_index(named)
        frame = frame.astype(object).where(frame.notna(), None)
        return cls(origin, lambda: chain([frame.columns], frame.itertuples(index=False, name=None)))

    def cells(self) -> Iterator[list[str]]:
        for row in self.values():
            texts = ("" if value is None else _BREAKS.sub(" ", str(value)) for value in row)
            yield [text.encode(errors="replace").decode() for text in texts]

    def head(self) -> list[str]:
        return ["\t".join(cells) for cells in islice(self.cells(), _HEAD_LINES)]

    def rows(self, delimiter: str, notes: Notes, skip: int) -> Rows:
        """As `Document.rows`, though a sheet has neither a delimiter nor comments."""
        return (row for row in islice(enumerate(self.cells(), 1), skip, None) if "".join(row[1]).strip())


Source = Document | Sheet


def as_text(source: Source) -> Document:
    """A sheet as lines of text, since its cells may hold what a tool printed."""
    if isinstance(source, Document):
        return source
    return Document.of_text("\n".join(map("\t".join, source.cells())), source.origin)


def opening(document: Document) -> str:
    """The start of a document, which is enough to tell its format."""
    return document.data[:_HEAD_BYTES].decode(errors="replace").replace("\r", "\n")


def error_at(source: Source, line: int, cause: object) -> InputError:
    return InputError(f"{source.origin}, line {line}: {cause}")


def split(line: str, delimiter: str) -> list[str]:
    """The cells of one line of CSV, or none if it is not CSV."""
    try:
        return next(csv.reader([line.strip(" \n")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def has_sizes(cells: Iterable[str]) -> bool:
    """Whether a row has three numbers, as a GEMM's row does."""
    return sum(bool(_NUMERIC.fullmatch(cell)) for cell in cells) >= 3


def count_lines(lines: Iterator[str]) -> Iterator[tuple[int, str, int]]:
    """Each distinct line's first number, text and count. To bound the memory, it counts in batches."""
    last = 0
    while batch := list(islice(lines, _BATCH_LINES)):
        last += len(batch)
        first, counts = dict(zip(reversed(batch), count(last, -1))), Counter(batch)
        yield from zip(map(first.__getitem__, counts), counts, counts.values(), strict=True)


def without_repeats(source: Source) -> tuple[Source, dict[int, int]]:
    """Blanks the lines that repeat an earlier one, and gives each repeated line's count by its number."""
    if isinstance(source, Sheet) or b'"' in source.data or b"#" in source.data:  # A line may then be no row.
        return source, {}
    data, repeats, last = bytearray(), {}, 0
    for number, text, times in count_lines(source.lines()):
        data += ("\n" * (number - last - 1) + text).encode()
        last = number
        if times > 1:
            repeats[number] = times
    return replace(source, data=bytes(data)), repeats


def existing_file(name: object) -> Path | None:
    """The file that `name` names, if any. `Path.exists` would raise for pasted text that is too long."""
    text = os.fspath(name).strip() if isinstance(name, str | os.PathLike) else ""
    path = os.path.expanduser(text) if "\0" not in text else ""  # noqa: PTH111
    return Path(path) if os.path.exists(path) and not os.path.isdir(path) else None  # noqa: PTH110, PTH112


def is_frame(source: Any) -> bool:
    return hasattr(source, "to_csv") and hasattr(source, "columns")


def open_file(path: Path, notes: Notes) -> list[Source]:
    """One source for a file, or one for each sheet of a workbook."""
    data, origin = read_bytes(path), str(path)
    if _is_packed_trace(data):
        with _unpacking(origin, "a gzipped trace"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
        check_size(len(data), f"{origin}, once unpacked,")
    for mark, why in _REFUSED.items():
        if data.startswith(mark):
            raise InputError(f"{origin} {why}")
    if data.startswith(b"PK\3\4"):
        with _unpacking(origin, "an xlsx workbook"):
            return list(_workbook_sheets(data, origin, notes))
    if data.startswith(b"PAR1") and b"\0" in data:
        with _unpacking(origin, "a Parquet file"):
            return [Sheet.of_frame(_parquet_frame(data, origin), origin)]
    return [Document(origin, _without_markup(as_utf8(data, origin)))]


def _is_packed_trace(data: bytes) -> bool:
    """The profiler gzips its traces itself, so they are the one kind of file that is unpacked."""
    try:
        return TRACE_SIGN in zlib.decompressobj(wbits=31).decompress(data[:_HEAD_BYTES], _HEAD_BYTES)
    except zlib.error:
        return False


def _without_markup(data: bytes) -> bytes:
    """Removes the colours, fences and no-break spaces that copying from a terminal or a web page adds."""
    if b"\x1b" in data:
        data = _COLOURS.sub(b"", data)
    if b"`" in data:
        data = _FENCE.sub(b"", data)
    return data if data.isascii() else data.replace("\u00a0".encode(), b" ")


@contextmanager
def _unpacking(origin: str, what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which hold no values.
            yield
    except InputError:
        raise
    except Exception as error:  # A damaged file raises nearly anything, from zip, XML and Thrift alike.
        raise InputError(f"{origin} cannot be read as {what}: {one_line(error, 120)}") from None


def _parquet_frame(data: bytes, origin: str) -> Any:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    cells = file.metadata.num_rows * file.metadata.num_columns
    check_size(max(cells, sum(group.total_byte_size for group in groups)), f"{origin}, unpacked,")
    return file.read().to_pandas()


def _workbook_sheets(data: bytes, origin: str, notes: Notes) -> Iterator[Sheet]:
    """Each visible sheet that is not empty. Formulas give their last saved values."""
    import openpyxl

    archive = zipfile.ZipFile(io.BytesIO(data))
    check_size(sum(member.file_size for member in archive.infolist()), f"{origin}, unpacked,")
    with closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as book:
        for sheet in book.worksheets:
            name = f"{origin}, sheet {sheet.title!r}" if len(book.worksheets) > 1 else origin
            if sheet.sheet_state != "visible":
                notes.say(name, "left out, since it is hidden")
                continue
            rows = list(_sheet_rows(sheet, archive.read(sheet._worksheet_path), name))
            if any(value not in (None, "") for row in rows for value in row):
                yield Sheet(name, rows.copy, in_workbook=True)


def _sheet_rows(sheet: Any, xml: bytes, origin: str) -> Iterator[list[Any]]:
    """A sheet's rows, in which a cell that is merged downwards gives its value to each row that it spans."""
    from openpyxl.utils.cell import range_boundaries

    spans: dict[int, list[tuple[int, int]]] = {}
    for merged in _MERGED.findall(xml):
        left, top, _, bottom = range_boundaries(merged.decode())
        spans.setdefault(top, []).append((left - 1, bottom))
    carried: dict[int, tuple[int, Any]] = {}
    cells = 0
    sheet.reset_dimensions()  # Some writers state them wrongly, which would cut rows off.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        row = dict(enumerate(values))
        carried |= {column: (bottom, row.get(column)) for column, bottom in spans.get(number, ())}
        if any(value is not None for value in values):
            row |= {column: value for column, (bottom, value) in carried.items() if number <= bottom}
        width = max(row, default=-1) + 1
        check_size(8 * (cells := cells + width), f"{origin}, unpacked,")  # Empty cells take memory too.
        yield [row.get(column) for column in range(width)]
