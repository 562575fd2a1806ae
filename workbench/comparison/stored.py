"""Compares stored readings: loads them from a store or a CSV, and notes what else differs between them."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.comparison.result import Comparison
from workbench.model import columns
from workbench.model.errors import InputError, counted, one_line, unknown
from workbench.model.problem import DIMS, Problem, as_row
from workbench.model.reading import BASELINE, Status
from workbench.model.text import read_text
from workbench.results.database import is_database
from workbench.results.results import open_results
from workbench.results.verdicts import CELL, compare_cells

CELL_COLUMNS = [*CELL, *columns.SETTING, "kernel", "status", "latency_us"]

_WHOLE = (*DIMS, "experts_per_token", "cu_count")
_NUMBERS = ("latency_us", "noise", "samples", "margin", "compile_s", "registers", "spill_bytes", "occupancy")


def read_cells(source: str | os.PathLike[str], needed: Sequence[str] = CELL_COLUMNS) -> pd.DataFrame:
    path = Path(source).expanduser()
    rows = open_results(path).df if is_database(path) else _read_csv(path, needed)
    if "margin" not in rows and not {"noise", "samples"} <= set(rows):
        rows["margin"] = float("nan")
    return rows


def _read_csv(path: Path, needed: Sequence[str]) -> pd.DataFrame:
    text = read_text(path)
    try:
        rows = pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False, index_col=False)
    except ValueError as error:
        raise InputError(f"{path} is neither a result store nor a CSV: {one_line(error, 120)}") from None
    plain = as_row(Problem(1, 1, 1))
    later = [name for name in columns.ADDED if name not in columns.added_among(list(rows))]
    rows = rows.rename(columns={name: columns.knob_column(name) for name in later})
    rows = rows.assign(**{name: str(plain[name]) for name in later})
    if absent := [name for name in needed if name not in rows]:
        raise InputError(f"{path} is neither a result store nor such a CSV: it has no column {absent[0]}")
    # Drops the apostrophe that keeps a spreadsheet from running text as a formula.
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
    for name in (name for name in rows if isinstance(plain.get(name), bool)):
        rows[name] = rows[name].str.lower().isin(["true", "1"])
    if "status" in rows and (strays := set(rows["status"]) - set(Status)):
        raise InputError(f"{path}: {unknown('status', min(strays), Status)}")
    if (twice := rows.duplicated([name for name in (*CELL, *columns.SETTING) if name in needed])).any():
        raise InputError(f"{path}, line {int(twice.argmax()) + 2}: an earlier line is about the same cell")
    return rows


_DIFFERENCES = {
    "device": "devices",
    "arch": "architectures",
    "cu_count": "CU counts",
    "mode": "timing modes",
    "driver": "drivers",
    "dtype": "datatypes",
    "layout": "layouts",
    "family": "families",
}
_FAMILY_DIFFERENCES = {"source_hash": "sources", "compiler": "compilers", "timing": "ways of timing"}


def compare_rows(old: pd.DataFrame, new: pd.DataFrame, threshold: float, retimed: bool = False) -> Comparison:
    settings = [set(rows[columns.SETTING].drop_duplicates().itertuples(index=False)) for rows in (old, new)]
    mixed = max(map(len, settings)) > 1
    if mixed and all(settings) and not settings[0] & settings[1]:
        held = sorted({f"{s.device or s.arch} in mode {s.mode}" for each in settings for s in each})
        raise InputError(f"the results are a mixture; choose a device, a mode or a run: {'; '.join(held)}")
    alike = mixed or settings[0] == settings[1]
    key = [*CELL, *columns.SETTING] if mixed else CELL
    cells = compare_cells(old, new, threshold, key, control=alike, retimed=retimed)
    notes = [*differences(old, new), *_repeats(old, new, key), *(_drift(cells, threshold) if alike else [])]
    return Comparison(cells, threshold, notes)


def filtered(tables: Sequence[pd.DataFrame], filters: Mapping[str, Any]) -> list[pd.DataFrame]:
    """Each table's rows that match `filters`. A value that neither table has is refused."""
    for column, wanted in filters.items():
        if wanted is not None:
            values = list(map(str, wanted if isinstance(wanted, list | tuple) else [wanted]))
            for value in values:
                if not any(_matches(rows, column, [value]).any() for rows in tables):
                    raise unknown(column, value, dict.fromkeys(v for rows in tables for v in rows[column]))
            kept = [*values, BASELINE] if column == "family" else values
            tables = [rows[_matches(rows, column, kept)] for rows in tables]
    return list(tables)


def under_one_name(old: pd.DataFrame, new: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Gives the old rows the new family's name, and a note, if a kernel file was only renamed."""
    before, after = (rows[rows["family"] != BASELINE] for rows in (old, new))
    names = [*before["family"].unique(), *after["family"].unique()]
    if len(set(names)) != 2 or len(names) != 2 or not before["config"].isin(after["config"]).any():
        return old, []
    renamed = old.assign(family=old["family"].replace(*names))
    return renamed, [f"The kernels of {names[1]} are compared with those of {names[0]}"]


def differences(old: pd.DataFrame, new: pd.DataFrame) -> Iterator[str]:
    """Notes on whatever else could explain a change in time: devices, drivers, compilers and so on."""
    yield from _unlike(old, new, _DIFFERENCES, "")
    for family in sorted(set(old["family"]) & set(new["family"])):
        tables = [
            rows[(rows["family"] == family) & (rows["status"] != Status.SKIPPED)] for rows in (old, new)
        ]
        yield from _unlike(tables[0], tables[1], _FAMILY_DIFFERENCES, f" of {family}")


def _unlike(old: pd.DataFrame, new: pd.DataFrame, names: Mapping[str, str], whose: str) -> Iterator[str]:
    for column in (name for name in names if name in old and name in new):
        before, after = (sorted(set(map(str, rows[column].unique())) - {""}) for rows in (old, new))
        if before and after and before != after:
            yield f"The {names[column]}{whose} differ: {', '.join(before)} before, {', '.join(after)} now"


def _matches(rows: pd.DataFrame, column: str, values: Sequence[str]) -> pd.Series:
    if column != "device":
        return rows[column].isin(values)
    names = [name for name in rows["device"].unique() if any(v.lower() in name.lower() for v in values)]
    return rows["device"].isin(names) | rows["arch"].isin(values)


def _repeats(old: pd.DataFrame, new: pd.DataFrame, key: Sequence[str]) -> Iterator[str]:
    if "time" in old and "time" in new:
        before, after = (
            rows[rows["status"] == Status.OK][[*key, "time", "latency_us"]] for rows in (old, new)
        )
        if count := len(before.merge(after)):
            yield (
                f"Both sides hold the very same reading for {counted(count, 'cell')}, as when a sweep "
                "resumes: --fresh measures again"
            )


def _drift(cells: pd.DataFrame, threshold: float) -> Iterator[str]:
    moved = cells["change"][cells["family"] == BASELINE].dropna()
    if len(moved) and len(moved) < len(cells) and (typical := np.median(moved.abs())) > threshold / 2:
        yield f"The vendor's library itself moved by {typical:.1%} on a typical problem"
