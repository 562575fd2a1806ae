"""Cells from a file: a result store, or a CSV that the workbench wrote."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from workbench.formats.document import SQLITE
from workbench.formats.text import read_text
from workbench.model.errors import InputError, one_line, unknown
from workbench.model.reading import Status
from workbench.results import columns
from workbench.results.results import open_results
from workbench.results.verdicts import CELL

CELL_COLUMNS = [*CELL, *columns.SETTING, "kernel", "status", "latency_us"]

_WHOLE = ("M", "N", "K", "cu_count")
_NUMBERS = ("latency_us", "noise", "samples", "margin", "compile_s", "registers", "spill_bytes", "occupancy")


def read_cells(source: str | os.PathLike[str], needed: Sequence[str] = CELL_COLUMNS) -> pd.DataFrame:
    path = Path(source).expanduser()
    rows = open_results(path).df if _is_store(path) else _read_csv(path, needed)
    if "margin" not in rows and not {"noise", "samples"} <= set(rows):
        rows["margin"] = float("nan")
    return rows


def _is_store(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(SQLITE)) == SQLITE
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _read_csv(path: Path, needed: Sequence[str]) -> pd.DataFrame:
    text = read_text(path)
    try:
        rows = pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False, index_col=False)
    except ValueError as error:
        raise InputError(f"{path} is neither a result store nor a CSV: {one_line(error, 120)}") from None
    if absent := [name for name in needed if name not in rows]:
        raise InputError(f"{path} is neither a result store nor such a CSV: it has no column {absent[0]}")
    # The apostrophe that keeps a spreadsheet from running text as a formula.
    rows = rows.fillna("").replace(r"^'(?=[-=+@\t\r])", "", regex=True).drop(columns="time", errors="ignore")
    for name in (name for name in (*_WHOLE, *_NUMBERS) if name in rows):
        values = pd.to_numeric(rows[name], errors="coerce").astype(float)
        fine = values.between(0, 2**62) & ((values % 1 == 0) | (name not in _WHOLE))
        if name == "latency_us":
            fine = (fine & (values > 0)) | (rows["status"] != Status.OK) & (rows[name] == "")
        elif name not in _WHOLE:
            fine |= rows[name] == ""
        if not fine.all():
            place = int(fine.argmin())
            raise InputError(f"{path}, line {place + 2}: {name} cannot be {rows[name].iloc[place]!r}")
        rows[name] = values.astype("int64") if name in _WHOLE else values
    if "fast_accumulation" in rows:
        rows["fast_accumulation"] = rows["fast_accumulation"].str.lower().isin(["true", "1"])
    if "status" in rows and (strays := set(rows["status"]) - set(Status)):
        raise InputError(f"{path}: {unknown('status', min(strays), Status)}")
    if (twice := rows.duplicated([name for name in (*CELL, *columns.SETTING) if name in needed])).any():
        raise InputError(f"{path}, line {int(twice.argmax()) + 2}: an earlier line is about the same cell")
    return rows
