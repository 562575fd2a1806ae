"""Rows of measured times: what every results reader gives, and the reader of plain tables such as our CSV."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.families.registry import FAMILY_NAMES
from workbench.formats.document import error_at
from workbench.formats.kinds import TABLE_COLUMNS, Kind, Sizes
from workbench.formats.tables import cells
from workbench.formats.tables.table import InputTable, weight_of
from workbench.formats.tally import Notes
from workbench.model import columns
from workbench.model.config import KnobValue
from workbench.model.errors import InputError, one_line, unknown
from workbench.model.problem import MAX_SIZE
from workbench.model.reading import BASELINE, Reading, Stage, Status
from workbench.model.text import parse_json

Knobs = dict[str, KnobValue]

UNITS_US = {
    f"{word}{unit}": factor
    for word in ("latency_", "time_", "")
    for unit, factor in (("us", 1.0), ("ms", 1e3), ("ns", 1e-3), ("s", 1e6))
    if word or unit in ("us", "ms")
}
"""The columns that can hold the time. The first that a table has is taken."""

_NOT_KNOBS = {
    *map(cells.column_name, columns.RESERVED),
    *TABLE_COLUMNS,
    *UNITS_US,
    *("", "unnamed_0", "gfx", "cu_num", "kernel_name", "gflops", "tflop_s", "gb_s", "bw"),
    *("lda", "ldb", "ldc", "ldd", "verified"),
    *("comment", "comments", "note", "notes", "remark", "remarks", "date", "timestamp"),
}
_UNNAMED = "imported"
_MAYBE_KNOBS = ("config", "threads", "occupancy", "flags", "cache")
"""Our results use these names, but in another table they may be all that tells two kernels apart."""
_STATUSES = {status.value: status for status in Status}
_STATUSES |= dict.fromkeys(["pass", "passed", "success", "verify", "verified"], Status.OK)
_STATUSES |= dict.fromkeys(["fail", "error"], Status.FAILED)


@dataclass(frozen=True)
class Setting:
    """Where and how a row was timed. Each field is empty, or 0, where the file does not say."""

    device: str = ""
    arch: str = ""
    cu_count: int = 0
    driver: str = ""
    mode: str = ""


@dataclass(frozen=True)
class Measurement:
    """One row of results, as its reader found it."""

    line: int
    sizes: Sizes
    kind: Kind
    setting: Setting
    family: str
    kernel: str
    knobs: Knobs
    """What tells a family's kernels apart. A kernel that has only a name has it as the knob `solution`."""
    reading: Reading
    source_hash: str = ""
    compiler: str = ""
    name: str = ""
    weight: float = 1.0
    noise: float | None = None
    samples: int = 0
    """How many samples the time and the noise are of, if the file says."""
    stats: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""
    released_kernel: tuple[str, Knobs] | None = None
    """The kernel's name and knobs as release 0.1 read them, if that may differ."""


@dataclass(frozen=True)
class Record:
    """A table's row by column name, with the GEMM in it and the table's decimal mark."""

    line: int
    sizes: Sizes
    kind: Kind
    texts: Mapping[str, str]
    mark: str | None

    def text(self, column: str) -> str:
        return cells.unguarded(text.strip()) if (text := self.texts.get(column)) else ""

    def number(self, column: str) -> float | None:
        text = self.text(column)
        blank = cells.is_blank(text) and text.lower() != "nan"
        return None if blank else cells.number(text, column, self.mark)

    def count(self, column: str) -> int:
        text = self.text(column)
        value = 0 if cells.is_blank(text) else cells.whole_number(text, column)
        if not 0 <= value <= MAX_SIZE:
            raise InputError(f"{column} must be a whole number from 0 to {MAX_SIZE}, not {value}")
        return value

    def knob(self, column: str) -> KnobValue:
        return cells.knob_value(self.text(column), self.mark)

    def timed(self, column: str, unit_us: float) -> Reading:
        return timed(self.text(column), column, unit_us, self.mark)

    def measurement(self, family: str, kernel: str, knobs: Knobs, reading: Reading) -> Measurement:
        """The row as a measurement, with its device and labels from the columns that any format may have."""
        if (device := self.text("device")).removesuffix(".0").isdecimal():
            device = ""  # A GPU's number names nothing.
        arch, cu_count = self.text("arch") or self.text("gfx"), self.count("cu_count") or self.count("cu_num")
        setting = Setting(device, arch, cu_count, self.text("driver"), self.text("mode").lower())
        return Measurement(
            *(self.line, self.sizes, self.kind, setting, family, kernel, knobs, reading),
            name=self.text("name"),
            weight=weight_of(self.text("weight"), self.mark),
        )


def read_records(
    table: InputTable, time_column: str, read: Callable[[Record], Measurement], notes: Notes
) -> Iterator[Measurement]:
    """Each row of a table, as `read` makes it."""
    mark = table.decimal_mark(time_column)
    for line, row, sizes, kind in table.gemms(notes):
        try:
            yield read(Record(line, sizes, kind, dict(zip(table.columns, row, strict=True)), mark))
        except InputError as error:
            raise error_at(table.source, line, error) from None


def timed(text: str, column: str, unit_us: float, mark: str | None) -> Reading:
    """Only a real time is `ok`. Tools write 0 for a placeholder, -1 for unsupported and inf for a fault."""
    if cells.is_blank(text):
        return Reading(Status.SKIPPED, "the source has no time for it", Stage.FINAL)
    latency_us = cells.number(text, column, mark) * unit_us
    if not math.isfinite(latency_us):
        return Reading(Status.FAILED, f"its time is {latency_us}: it faulted", Stage.FINAL)
    if latency_us <= 0:
        meaning = "it does not support this shape" if latency_us else "a placeholder"
        return Reading(Status.SKIPPED, f"its time is {latency_us / unit_us:g}: {meaning}", Stage.FINAL)
    return Reading(Status.OK, "", Stage.FINAL, (float(f"{latency_us:.12g}"),), timing="driver")


def judged(reading: Reading, status: Status, why: str) -> Reading:
    """Marks a reading as wrong. Its time moves into the reason, so that it cannot win."""
    took = f"; it took {reading.latency_us:g} us" if reading.samples_us else ""
    return replace(reading, status=status, reason=why + took, samples_us=())


def measurement(record: Record, column: str) -> Measurement:
    """A row of a plain table, with its time in `column`. A column that means nothing else is a knob."""
    kernel = record.text("kernel") or record.text("kernel_name")
    family = record.text("family") or (BASELINE if kernel.lower() == BASELINE else _UNNAMED)
    if family.lower() in (*FAMILY_NAMES, BASELINE, _UNNAMED):  # A user's file keeps its own letter case.
        family = family.lower()
    released, note = None, ""
    if (knobs := _config(record)) is None:
        released = _kernel(record, family, kernel, ("activation", "accumulate"))
        kernel, knobs = _kernel(record, family, kernel, record.kind.differences)
        if fractions := [name for name, value in knobs.items() if isinstance(value, float)]:
            note = f"with a fraction in {fractions[0]}, taken as a knob; remove that column if it is a result"
    noise = _finite(record, "noise")
    stats = {name: record.knob(name) for name in columns.BUILD_STATS if record.text(name)}
    return replace(
        record.measurement(family, kernel or family, knobs, _reading(record, column)),
        source_hash=record.text("source_hash"),
        compiler=record.text("compiler"),
        noise=None if noise is None else abs(noise),
        samples=record.count("samples"),
        stats=stats,
        note=note,
        released_kernel=released,
    )


def _kernel(record: Record, family: str, name: str, also_knobs: Collection[str]) -> tuple[str, Knobs]:
    """A row's kernel name and knobs. Columns in `also_knobs` are knobs even if they have a meaning."""
    if family == BASELINE:
        return name or family, {}
    given = [column for column in record.texts if column not in _NOT_KNOBS or column in also_knobs]
    knobs = {column: record.knob(column) for column in given if record.text(column)}
    knobs |= {f"own_{column}": record.knob(column) for column in _MAYBE_KNOBS if record.text(column)}
    if name:
        return name, {"solution": name, **knobs}
    return "_".join(f"{knob}={knobs[knob]}" for knob in sorted(knobs)) or family, knobs


def _reading(record: Record, column: str) -> Reading:
    word = cells.column_name(record.text("status")) or "ok"
    if word not in _STATUSES:
        raise unknown("status", one_line(record.text("status"), 40), Status)
    if (status := _STATUSES[word]) is Status.OK:
        reading = record.timed(column, UNITS_US[column])
        if not cells.is_blank(text := record.text("verified")) and not cells.truth(text, "verified"):
            reading = judged(reading, Status.MISMATCH, "the source could not verify it")
    else:
        reading = Reading(status, record.text("reason"))
    return replace(
        reading,
        stage=Stage.SCREENING if record.text("stage").lower() == Stage.SCREENING else Stage.FINAL,
        error=_finite(record, "error"),
        timing=record.text("timing") or reading.timing,
        cache=record.text("cache"),
        clock_mhz=record.count("clock_mhz") or None,
        prepare_us=_finite(record, "prepare_us"),
    )


def _finite(record: Record, column: str) -> float | None:
    value = record.number(column)
    return value if value is not None and math.isfinite(value) else None


def _config(record: Record) -> Knobs | None:
    """The knobs of a row of our own CSV, whose `config` column has their exact names and types."""
    if not (text := record.text("config")).startswith("{") or "source_hash" not in record.texts:
        return None
    config: dict[str, Any] = parse_json(text, "config")
    for knob, value in config.items():
        if columns.knob_column(knob) in columns.RESERVED or isinstance(value, dict | list):
            raise InputError(
                f"config cannot have {knob!r} as a knob, with {one_line(value, 40)} as its value"
            )
    return config
