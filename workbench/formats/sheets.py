"""Workbooks, Parquet files and DataFrames as tab-separated text, a row to a line."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from workbench.formats.notes import Notes
from workbench.formats.text import check_size
from workbench.model.errors import InputError, one_line

_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_BREAKS = re.compile("[\r\n\0\u00a0]+")


def workbook(data: bytes, origin: str, notes: Notes) -> list[tuple[str, bytes]]:
    """Each visible sheet that is not empty, and what to call it. Formulas give their last saved values."""
    import openpyxl

    found = []
    with _unpacking(origin, "an xlsx workbook"), zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_size(sum(member.file_size for member in archive.infolist()), f"{origin}, unpacked,")
        with closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as book:
            for sheet in book.worksheets:
                name = f"{origin}, sheet {sheet.title!r}" if len(book.worksheets) > 1 else origin
                if sheet.sheet_state != "visible":
                    notes.say(name, "left out, since it is hidden")
                elif (text := _text(_rows(sheet, archive.read(sheet._worksheet_path)), name)).strip(b'"\t\n'):
                    found.append((name, text))
    return found


def parquet_text(data: bytes, origin: str) -> bytes:
    import pyarrow.parquet

    with _unpacking(origin, "a Parquet file"):
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        cells = file.metadata.num_rows * file.metadata.num_columns
        check_size(max(cells, sum(group.total_byte_size for group in groups)), f"{origin}, unpacked,")
        return frame_text(file.read().to_pandas(), origin)


def frame_text(frame: Any, origin: str = "the DataFrame") -> bytes:
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    values = frame.astype(object).where(frame.notna(), None)
    return _text([list(frame.columns), *values.to_numpy().tolist()], origin)


def _rows(sheet: Any, xml: bytes) -> Iterator[list[Any]]:
    """A cell that is merged downwards gives its value to each of its rows."""
    from openpyxl.utils.cell import range_boundaries

    spans: dict[int, list[tuple[int, int]]] = {}
    for merged in _MERGED.findall(xml):
        left, top, _, bottom = range_boundaries(merged.decode())
        spans.setdefault(top, []).append((left - 1, bottom))
    carried: dict[int, tuple[int, Any]] = {}
    sheet.reset_dimensions()  # Some writers state them wrongly, which would cut rows off.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        row = dict(enumerate(values))
        carried |= {column: (bottom, row.get(column)) for column, bottom in spans.get(number, ())}
        if any(value is not None for value in values):
            row |= {column: value for column, (bottom, value) in carried.items() if number <= bottom}
        yield [row.get(column) for column in range(max(row, default=-1) + 1)]


def _text(rows: Iterable[Iterable[Any]], origin: str) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in rows:
        writer.writerow("" if value is None else _BREAKS.sub(" ", str(value)) for value in row)
        check_size(text.tell(), f"{origin}, as text,")
    return text.getvalue().encode(errors="replace")


@contextmanager
def _unpacking(origin: str, what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which hold no values.
            yield
    except InputError:
        raise
    except Exception as error:  # A damaged file raises nearly anything, from zip, XML and Thrift alike.
        raise InputError(f"{origin} cannot be read as {what}: {one_line(error, 120)}") from None
