"""Bringing other tools' results, and other stores, into a store."""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from workbench.formats import document
from workbench.formats.document import Document, Sheet, Source, error_at, existing_file
from workbench.formats.kinds import Kind, Sizes
from workbench.formats.tables import cells, timings
from workbench.formats.tables.table import find_table
from workbench.formats.tables.timings import Measurement, Setting, read_records
from workbench.formats.tally import Notes, warn_of
from workbench.formats.tools import aiter, ck, hipblaslt, recognition, tunableop
from workbench.model.architecture import canonical_name
from workbench.model.config import Config
from workbench.model.datatypes import datatype
from workbench.model.errors import InputError, counted, one_line, unknown
from workbench.model.problem import Problem
from workbench.model.reading import FAILURES, MODES, NO_MODE, UNKNOWN, Stage, Status
from workbench.results import recordings
from workbench.results.database import Database, is_database
from workbench.results.imported_runs import ImportedRun, add_run
from workbench.results.merge import merge, snapshot
from workbench.results.results import store_path
from workbench.results.store import DeviceKey, KernelKey, Row

_USUAL_DTYPE = "bf16"
_Repeats = dict[tuple[Problem, KernelKey], list[Measurement]]
_NO_DTYPE = f"without a datatype, taken as {_USUAL_DTYPE}; dtype names another"
_NO_DEVICE = f"without a device, kept under {UNKNOWN!r}; device or arch names it"
_ACCEPTED = (
    "accepted: a result store, results of CK, ckProfiler, AITER, TunableOp, hipblaslt-bench, rocblas-bench, "
    "the CUTLASS profiler or Inductor, or a table of M, N, K and latency_us"
)


@dataclass(frozen=True)
class Imported:
    """What an import did. `open_results(imported.path)` has the rows.

    Attributes:
        path: The store.
        added: How many readings were new to it.
        known: How many it had already.
        notes: A sentence for each thing in the sources that was left out, or not taken as written.
    """

    path: Path
    added: int
    known: int
    notes: list[str]

    def __repr__(self) -> str:
        known = f"; it had {self.known:,} already" * bool(self.known)
        return f"Added {counted(self.added, 'reading')} to {self.path}{known}"


def import_results(
    sources: Any,
    db: str | os.PathLike[str] | None = None,
    *,
    device: str | None = None,
    arch: str | None = None,
    cu_count: int | None = None,
    mode: str | None = None,
    dtype: str | None = None,
) -> Imported:
    """Adds results to a store: all of them, or on an error none. Rows that it holds already are not added.

    Args:
        sources: Another store; results of CK, ckProfiler, AITER, TunableOp, hipblaslt-bench, rocblas-bench,
            the CUTLASS profiler or Inductor; a table of M, N, K and `latency_us` or `latency_ms`, as a file,
            its text or a DataFrame; or a list of these.
        db: The store, which is made if need be. None is the user's own.
        device: A name for the device, in place of the files' own.
        arch, cu_count, mode, dtype: For rows that do not say. Another store's rows are never changed.
    """
    if mode is not None and mode not in MODES:
        raise unknown("mode", mode, MODES)
    cus = 0 if cu_count is None else cells.size(str(cu_count), "cu_count")
    given = Setting(_printable(device), _printable(arch), cus, mode=mode or "")
    dtype = None if dtype is None else datatype(dtype).name
    listed = list(sources) if isinstance(sources, list | tuple | Iterator) else [sources]
    if not listed:
        raise InputError("there is nothing to import")

    path, notes, added, known = store_path(db), Notes(), 0, 0
    with ExitStack() as stack:
        parts: list[ImportedRun | sqlite3.Connection] = []
        for source in listed:
            if (other := _store_at(source)) is None:
                parts += _runs_in(source, given, dtype, notes)
                continue
            parts.append(stack.enter_context(snapshot(other)))
            if dtype or given != Setting():
                notes.say(str(other), "a store's rows keep their own device, mode and datatype")
        with closing(Database(path, create=True)) as database, database.transaction(write=True) as sql:
            for part in parts:
                if isinstance(part, ImportedRun):
                    new = add_run(sql, part)
                    old = len(part.rows) - new
                else:
                    new, old = merge(sql, part)
                added, known = added + new, known + old
    warn_of(texts := notes.texts())
    return Imported(path, added, known, texts)


def _store_at(source: Any) -> Path | None:
    """The path of the store that `source` names, or None if it names none."""
    if isinstance(source, str | os.PathLike) and os.fspath(source).startswith(recordings.PREFIX):
        return store_path(source)
    if (path := existing_file(source)) is None or not path.is_file():  # A pipe can be read only once.
        return None
    return path if is_database(path) else None


def _printable(name: str | None) -> str:
    return one_line(name or "").encode(errors="replace").decode()


def _runs_in(source: Any, given: Setting, dtype: str | None, notes: Notes) -> list[ImportedRun]:
    before = len(notes.texts())
    opened: list[Source]
    if document.is_frame(source):
        name, opened = "the DataFrame", [Sheet.of_frame(source)]
    elif path := existing_file(source):
        name, opened = str(path), document.open_file(path, notes)
    elif isinstance(source, str) and "\n" in source.strip():
        name, opened = "the text", [Document.of_text(source, "the text")]
    else:
        raise InputError(f"there is no file {one_line(source, 200)!r}")
    if runs := [run for each in opened for run in _runs_of(each, given, dtype, notes)]:
        return runs
    raise InputError("; ".join([f"no results in {name}", *notes.texts()[before:][:3]]))


def _measurements(source: Source, notes: Notes) -> Iterator[Measurement]:
    """The rows of a source, from the reader of its format."""
    if tunableop.first_row(source):
        return tunableop.measurements(source, notes)
    if isinstance(source, Document):
        source = hipblaslt.printed_times(source, notes) or source
    is_json = isinstance(source, Document) and source.is_json()
    table = None if is_json else find_table(source)
    if (gemms := recognition.timed_gemms(source, table, notes)) is not None:
        return (each for gemm in gemms for each in gemm.measurements)
    if table and (column := next((name for name in timings.UNITS_US if name in table.columns), None)):
        if hipblaslt.has_times(table.columns):
            return read_records(table, "us", hipblaslt.measurement, notes)
        if tuned := aiter.tuned_table(table):
            return read_records(tuned, "us", aiter.measurement, notes)
        if ck.is_ck(table.columns):
            return read_records(table, "latency_ms", ck.measurement, notes)
        return read_records(table, column, partial(timings.measurement, column=column), notes)
    if isinstance(source, Sheet) and source.in_workbook:
        notes.say(source.origin, "left out: no table of M, N, K and latency_us or latency_ms was found")
        return iter(())
    if isinstance(source, Document) and not (table and table.has_rows):
        recognition.refuse_calls(source)
    recognition.refuse_by_name(source, table)
    if table:
        cause = "no column holds a time with its unit; accepted: latency_us, latency_ms"
        raise error_at(source, table.header_line, cause)
    raise InputError(f"{source.origin} {'is JSON' if is_json else 'holds no results'}; {_ACCEPTED}")


def _runs_of(source: Source, given: Setting, dtype: str | None, notes: Notes) -> Iterator[ImportedRun]:
    """A run for each device and mode. `given` and `dtype` are the user's, for rows that do not say."""

    @cache
    def problem_with(template: Problem, sizes: Sizes, name: str, weight: float) -> Problem:
        typed = template.with_dtype(template.dtype or dtype or _USUAL_DTYPE)
        return replace(typed, M=sizes[0], N=sizes[1], K=sizes[2], name=name, weight=weight)

    runs: dict[tuple[DeviceKey, str], _Repeats] = defaultdict(dict)
    for each in _measurements(source, notes):
        remarks = [each.kind.note]
        if template := each.kind.template:
            device, mode = _setting(each, given)
            problem = problem_with(template, each.sizes, each.name, each.weight)
            repeats = runs[device, mode].setdefault((problem, _kernel_key(each)), [])
            repeats.append(each)
            remarks += [
                _NO_DTYPE * (not template.dtype and not dtype),
                _NO_DEVICE * (device.device == UNKNOWN),
                each.note,
                f"kept as {each.reading.status}, which cannot win" * (each.reading.status is not Status.OK),
                "repeating a kernel and shape, whose time is the median of its rows" * (len(repeats) > 1),
            ]
        for remark in filter(None, remarks):
            notes.count(source.origin, each.line, remark)
    for setting, found in runs.items():
        rows = [_row(*key, repeats) for key, repeats in found.items()]
        yield ImportedRun(source.origin, *setting, rows, list(map(_released_row, rows, found.values())))


def _kernel_key(each: Measurement) -> KernelKey:
    config = Config({**each.knobs, **each.kind.differences})
    return KernelKey(each.family, config.key, each.source_hash, each.compiler)


def _released_row(row: Row, repeats: Sequence[Measurement]) -> Row | None:
    """The row as release 0.1 imported it. None if that is no different, or for a batch, which it left out."""
    if row.problem.batch > 1:
        return None
    problem, first = _as_released(row.problem, repeats[0])
    kernel = _kernel_key(first)
    released = replace(row, problem=problem, kernel=kernel)
    return None if (problem, kernel) == (row.problem, row.kernel) else released


def _as_released(problem: Problem, each: Measurement) -> tuple[Problem, Measurement]:
    """A row as release 0.1 read it, with knobs for its activation, its accumulation and an opt-in output."""
    differences = each.kind.released_differences
    added = [name for name in problem.d_operands if name != "residual" or "adds" not in differences]
    output = None if "out_dtype" in problem.spec.features else problem.out_dtype
    plain = replace(problem, activation=None, accumulate=False, out_dtype=output, d_operands=tuple(added))
    kernel, knobs = each.released_kernel or (each.kernel, each.knobs)
    return plain, replace(each, kind=Kind(plain, "", differences), kernel=kernel, knobs=knobs)


def _setting(each: Measurement, given: Setting) -> tuple[DeviceKey, str]:
    """A row's device and mode. The device's name in `given` replaces the row's, and the rest fills gaps."""
    own = each.setting
    arch, cu_count = canonical_name(own.arch or given.arch), own.cu_count or given.cu_count
    if each.reading.status is Status.COMPILED or own.mode == NO_MODE:  # A compile-only sweep has no device.
        return DeviceKey("", arch or UNKNOWN, own.cu_count, own.driver), NO_MODE
    # Cards of one architecture differ in their CUs, and plots tell devices apart by name.
    named = "-".join(filter(None, [arch, f"{cu_count}cu" * bool(cu_count)]))
    device = given.device or own.device or named or UNKNOWN
    return DeviceKey(device, arch or UNKNOWN, cu_count, own.driver), own.mode or given.mode or UNKNOWN


def _row(problem: Problem, kernel: KernelKey, repeats: Sequence[Measurement]) -> Row:
    """One row for a kernel's repeats, which become its samples. If any of them went wrong, it is wrong."""
    wrong = [each for each in repeats if each.reading.status in FAILURES]
    timed = [each for each in repeats if each.reading.status is Status.OK]
    timed = [each for each in timed if each.reading.stage is Stage.FINAL] or timed
    first = (wrong or timed or repeats)[0]
    if not wrong and len(timed) > 1:
        samples_us = tuple(sorted(sample for each in timed for sample in each.reading.samples_us))
        return Row(problem, kernel, first.kernel, first.stats, replace(first.reading, samples_us=samples_us))
    spread = first.noise, first.samples or len(first.reading.samples_us)
    return Row(problem, kernel, first.kernel, first.stats, first.reading, spread)
