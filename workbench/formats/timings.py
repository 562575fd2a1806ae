"""Results from other tools. A file's format is told by its content."""

from collections.abc import Callable, Iterator
from functools import partial

from workbench.formats import aiter, ck, hipblaslt_bench, timing_table, tunableop
from workbench.formats.document import Document
from workbench.formats.measurement import Measurement, Record
from workbench.formats.notes import Notes
from workbench.formats.shape_table import shaped_rows, table_mark
from workbench.formats.table import Table, find_table
from workbench.model.errors import InputError

_ACCEPTED = (
    "accepted: a result store, results of CK, AITER, TunableOp or hipblaslt-bench, "
    "or a table of M, N, K and latency_us"
)


def read_measurements(document: Document, notes: Notes) -> Iterator[Measurement]:
    if tunableop.first_row(document):
        return tunableop.measurements(document, notes)
    if document.is_json():
        vllm = b'"BLOCK_SIZE_M"' in document.data
        raise InputError(
            f"{document.origin} is a vLLM config, which has no times; give it as a policy instead"
            if vllm
            else f"{document.origin} is JSON; {_ACCEPTED}"
        )
    table = find_table(hipblaslt_bench.as_table(document, notes))
    column = timing_table.time_column(table.columns) if table else None
    if table and column:
        if hipblaslt_bench.has_times(table.columns):
            return _rows(table, "us", hipblaslt_bench.measurement, notes)
        if aiter.is_tuned(table.columns):
            return _rows(table, "us", aiter.measurement, notes)
        if ck.is_ck(table.columns):
            return _rows(table, "latency_ms", ck.measurement, notes)
        return _rows(table, column, partial(timing_table.measurement, column=column), notes)
    if document.is_sheet:
        notes.say(document.origin, "left out: no table of M, N, K and latency_us or latency_ms was found")
        return iter(())
    if table:
        raise document.error(
            table.line, "no column holds a time with its unit; accepted: latency_us, latency_ms"
        )
    raise InputError(f"{document.origin} holds no results; {_ACCEPTED}")


def _rows(
    table: Table, column: str, read: Callable[[Record], Measurement], notes: Notes
) -> Iterator[Measurement]:
    mark = table_mark(table, column)
    for line, row, sizes, kind in shaped_rows(table, notes):
        try:
            yield read(Record(line, sizes, kind, dict(zip(table.columns, row, strict=True)), mark))
        except InputError as error:
            raise table.document.error(line, error) from None
