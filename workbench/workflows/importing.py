"""Bringing other tools' results, and other stores, into a store."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.formats import cells
from workbench.formats.document import SQLITE, Document, existing_file, is_frame, open_documents
from workbench.formats.imported_runs import Given, imported_runs
from workbench.formats.measurement import Setting
from workbench.formats.notes import Notes, warn_of
from workbench.formats.timings import read_measurements
from workbench.model.datatypes import datatype
from workbench.model.errors import InputError, one_line, unknown
from workbench.model.reading import MODES
from workbench.model.wording import counted
from workbench.results import recordings
from workbench.results.database import Database
from workbench.results.imported import ImportedRun, add_run
from workbench.results.merge import merge, snapshot
from workbench.results.results import store_path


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
    """Adds results to a store: all of them, or on an error none. Importing the same again adds nothing.

    Args:
        sources: Another store; results of CK, AITER, TunableOp or hipblaslt-bench; a table of M, N, K and
            `latency_us` or `latency_ms`, as a file, its text or a DataFrame; or a list of these.
        db: The store, which is made if need be. None is the user's own.
        device: A name for the device, in place of the files' own.
        arch, cu_count, mode, dtype: For rows that do not say. Another store's rows are never changed.
    """
    if mode is not None and mode not in MODES:
        raise unknown("mode", mode, MODES)
    cus = 0 if cu_count is None else cells.size(str(cu_count), "cu_count")
    setting = Setting(_printable(device), _printable(arch), cus, mode=mode or "")
    given = Given(setting, None if dtype is None else datatype(dtype).name)
    listed = list(sources) if isinstance(sources, list | tuple | Iterator) else [sources]
    if not listed:
        raise InputError("there is nothing to import")

    path, notes, added, known = store_path(db), Notes(), 0, 0
    with ExitStack() as stack:
        parts: list[ImportedRun | sqlite3.Connection] = []
        for source in listed:
            if (other := _store_at(source)) is None:
                parts += _runs_in(source, given, notes)
                continue
            parts.append(stack.enter_context(snapshot(other)))
            if given != Given(Setting(), None):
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


def _runs_in(source: Any, given: Given, notes: Notes) -> list[ImportedRun]:
    before = len(notes.texts())
    if is_frame(source):
        name, documents = "the DataFrame", [Document.of_frame(source)]
    elif path := _file(source):
        name, documents = str(path), open_documents(path, notes)
    elif isinstance(source, str) and "\n" in source.strip():
        name, documents = "the text", [Document.of_text(source, "the text")]
    else:
        raise InputError(f"there is no file {one_line(source, 200)!r}")
    runs = [
        run
        for document in documents
        for run in imported_runs(read_measurements(document, notes), document.origin, given, notes)
    ]
    if not runs:
        raise InputError("; ".join([f"no results in {name}", *notes.texts()[before:][:3]]))
    return runs


def _file(source: Any) -> Path | None:
    return existing_file(os.fspath(source)) if isinstance(source, str | os.PathLike) else None


def _store_at(source: Any) -> Path | None:
    if isinstance(source, str | os.PathLike) and os.fspath(source).startswith(recordings.PREFIX):
        return store_path(source)
    if (path := _file(source)) is None or not path.is_file():  # A pipe can be read only once.
        return None
    try:
        with path.open("rb") as file:
            return path if file.read(len(SQLITE)) == SQLITE else None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _printable(name: str | None) -> str:
    return one_line(name or "").encode(errors="replace").decode()
