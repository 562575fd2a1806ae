"""The CSV of the CUTLASS profiler. Each row is one kernel on one problem."""

import re
from collections.abc import Iterator
from dataclasses import replace

from workbench.formats.document import Document, Source, error_at
from workbench.formats.kinds import NO_SIZES, Kind, Sizes, blas_kind, left_out, with_row_major_output
from workbench.formats.tables import cells, timings
from workbench.formats.tables.table import InputTable, find_table
from workbench.formats.tables.timings import Knobs, Measurement, Record, judged
from workbench.formats.tally import Notes
from workbench.formats.tools.benchmarks import TimedGemm
from workbench.model.errors import InputError, one_line, unknown
from workbench.model.reading import BASELINE, Status

_PRINTED_CSV = b"CSV Results:"
_TYPES = {"fe4m3": "fp8", "fe5m2": "e5m2", "s8": "int8", "s32": "int32", "u8": "uint8", "s4": "int4"}
_ORDERS = {"row": "r", "t": "r", "column": "c", "col": "c", "n": "c"}
_DISPOSITIONS = {
    "passed": Status.OK,
    "not_verified": Status.OK,
    "not_run": Status.OK,  # It is the verification that did not run.
    "not_supported": Status.OK,  # No verifier takes this kernel. One that cannot run has no time.
    "invalid_problem": Status.SKIPPED,
    "incorrect": Status.MISMATCH,
    "failed": Status.FAILED,
}
_KNOBS = {"split_k_slices": "split_k", **{f"cta_{dim}": f"tile_{dim}" for dim in "mnk"}}
_KNOBS |= {f"{part}_{dim}": f"{part}_{dim}" for part in ("cluster", "warps") for dim in "mnk"}
_KNOBS |= {name: name for name in ("stages", "split_k_mode", "raster_order", "swizzle_size")}
_LAUNCH_DEFAULTS = {"split_k": 1, "split_k_mode": "serial", "raster_order": "heuristic", "swizzle_size": 1}
"""These are chosen at the launch, so the operation's name does not have them."""
_M_OR_N = re.compile(r"(?<=_)[mn]$")


def table_in(source: Source, found: InputTable | None) -> InputTable | None:
    """The profiler's table, if `source` has one. `found` is the table at its start."""
    if isinstance(source, Document) and (start := source.data.find(_PRINTED_CSV)) > 0:
        # On the terminal, the table follows a long report on each kernel.
        above = sum(1 for _ in replace(source, data=source.data[: start + 1]).lines()) - 1
        found = find_table(replace(source, data=source.data[start:]))
        found = found and replace(found, source=source, header_line=above + found.header_line)
    columns = set(found.columns if found else ())
    return found if len(columns & {"operation", "operationkind", "disposition"}) > 1 else None


def timed_gemms(table: InputTable, notes: Notes) -> Iterator[TimedGemm]:
    if missing := sorted({"operation", "disposition"} - set(table.columns)):
        cause = f"this table of the CUTLASS profiler lacks the column {missing[0].title()}"
        raise error_at(table.source, table.header_line, cause)
    units_us = {"runtime": 1000.0, "runtime_ms": 1000.0, **timings.UNITS_US}
    column = next((name for name in units_us if name in table.columns), "runtime")
    mark = table.decimal_mark(column) if column in table.columns else None
    for line, row in table.rows(notes):
        record = Record(line, NO_SIZES, Kind(None), dict(zip(table.columns, row, strict=True)), mark)
        try:
            sizes, kind, exchanged = _gemm(record)
            found = _measurement(replace(record, sizes=sizes, kind=kind), column, units_us[column], exchanged)
        except InputError as error:
            raise error_at(table.source, line, error) from None
        yield TimedGemm(line, sizes, kind, [found])


def _gemm(record: Record) -> tuple[Sizes, Kind, bool]:
    """A row's GEMM, and whether its m and n were exchanged to make the output row-major."""
    operation = record.text("operationkind") or record.text("operation_kind") or "gemm"
    variant = record.text("gemm_kind").lower() or "gemm"
    if operation.lower() != "gemm" or variant not in ("gemm", "universal"):
        named = variant if operation.lower() == "gemm" else operation
        return NO_SIZES, left_out(f"CUTLASS's {one_line(named, 40)} is no plain GEMM"), False
    output = "d" if record.text("d") else "c"  # CUTLASS 2 has no column D.
    operands = [record.text(name).lower().partition(":") for name in ("a", "b", output)]
    if not all(order for *_, order in operands):
        raise InputError("the columns A, B, and C or D must each have a type and an order, such as f16:row")
    if odd := [order for *_, order in operands if order.strip() not in _ORDERS]:
        return NO_SIZES, left_out(f"no kernel here takes the order {one_line(odd[0], 40)}"), False
    orders = "".join(_ORDERS[order.strip()] for *_, order in operands)
    a, b, d = (_type(name) for name, *_ in operands)
    if a == b == "f32" and record.text("op_class").lower() == "tensorop":
        a = b = "tf32"
    given = {"a_type": a, "b_type": b, "c_type": _type(record.text("c").partition(":")[0]) or d, "d_type": d}
    given |= {"batch": record.text("batch") or "1", "beta": str(record.number("beta") or 0)}
    sizes, layout = with_row_major_output(cells.sizes(*map(record.text, "mnk")), orders)
    fast = a == b == "fp8" and "fastaccum" in record.text("operation").lower()
    return sizes, blas_kind(given).having(layout=layout, fast_accumulation=fast), orders[2] == "c"


def _type(name: str) -> str:
    return _TYPES.get(name := name.strip().lower(), name)


def _measurement(record: Record, column: str, unit_us: float, exchanged: bool) -> Measurement:
    """`Status` says success even for a wrong result. It is `Disposition` that has the verdict."""
    if (verdict := cells.column_name(record.text("disposition"))) not in _DISPOSITIONS:
        raise unknown("Disposition", one_line(record.text("disposition"), 40), _DISPOSITIONS)
    reading, status = record.timed(column, unit_us), cells.column_name(record.text("status"))
    if _DISPOSITIONS[verdict] is not Status.OK:
        reading = judged(reading, _DISPOSITIONS[verdict], f"the CUTLASS profiler's disposition is {verdict}")
    elif status not in ("", "success") and reading.status is Status.OK:
        reading = judged(reading, Status.FAILED, f"its status is {one_line(record.text('status'), 80)}")

    def oriented(word: str) -> str:
        return _M_OR_N.sub(lambda dim: "n" if dim[0] == "m" else "m", word) if exchanged else word

    knobs: Knobs = {oriented(knob): record.knob(name) for name, knob in _KNOBS.items() if record.text(name)}
    knobs |= {knob: oriented(value.lower()) for knob, value in knobs.items() if isinstance(value, str)}
    launch = [
        f"{knob}={knobs[knob]}" for knob, usual in _LAUNCH_DEFAULTS.items() if knobs.get(knob, usual) != usual
    ]
    name = record.text("operation")
    found = record.measurement("cutlass", "_".join([name, *launch]), {"solution": name, **knobs}, reading)
    if record.text("provider").lower() == "cublas":
        found = replace(found, family=BASELINE, kernel=BASELINE, knobs={})
    unverified = reading.status is Status.OK and verdict != "passed"
    return replace(found, note="taken as ok, though the profiler did not verify the output" * unverified)
