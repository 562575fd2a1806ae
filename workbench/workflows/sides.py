"""The two sides of a comparison of stored readings: choosing their rows, and saying how they differ."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.model.errors import InputError, unknown
from workbench.model.reading import BASELINE, Status
from workbench.model.wording import counted
from workbench.results import columns
from workbench.results.verdicts import CELL, compare_cells
from workbench.workflows.comparison import Comparison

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


def compare_rows(old: pd.DataFrame, new: pd.DataFrame, threshold: float, doubt: float = 0) -> Comparison:
    settings = [set(rows[columns.SETTING].drop_duplicates().itertuples(index=False)) for rows in (old, new)]
    mixed = max(map(len, settings)) > 1
    if mixed and all(settings) and not settings[0] & settings[1]:
        held = sorted({f"{s.device or s.arch} in mode {s.mode}" for each in settings for s in each})
        raise InputError(f"the results are a mixture; choose a device, a mode or a run: {'; '.join(held)}")
    alike = mixed or settings[0] == settings[1]
    key = [*CELL, *columns.SETTING] if mixed else CELL
    cells = compare_cells(old, new, threshold, key, control=alike, doubt=doubt)
    notes = [*differences(old, new), *_repeats(old, new, key), *(_drift(cells, threshold) if alike else [])]
    return Comparison(cells, threshold, notes)


def chosen(sides: Sequence[pd.DataFrame], filters: Mapping[str, Any]) -> list[pd.DataFrame]:
    """Each side's rows that pass. A value has to be on one side at least."""
    for column, wanted in filters.items():
        if wanted is not None:
            values = list(map(str, wanted if isinstance(wanted, list | tuple) else [wanted]))
            for value in values:
                if not any(_matches(rows, column, [value]).any() for rows in sides):
                    raise unknown(column, value, dict.fromkeys(v for rows in sides for v in rows[column]))
            kept = [*values, BASELINE] if column == "family" else values
            sides = [rows[_matches(rows, column, kept)] for rows in sides]
    return list(sides)


def under_one_name(old: pd.DataFrame, new: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The old rows and a note. Two kernel files with the same configs are taken for one, renamed."""
    before, after = (rows[rows["family"] != BASELINE] for rows in (old, new))
    names = [*before["family"].unique(), *after["family"].unique()]
    if len(set(names)) != 2 or len(names) != 2 or not before["config"].isin(after["config"]).any():
        return old, []
    renamed = old.assign(family=old["family"].replace(*names))
    return renamed, [f"The kernels of {names[1]} are compared with those of {names[0]}"]


def differences(old: pd.DataFrame, new: pd.DataFrame) -> Iterator[str]:
    yield from _unlike(old, new, _DIFFERENCES, "")
    for family in sorted(set(old["family"]) & set(new["family"])):
        sides = [rows[(rows["family"] == family) & (rows["status"] != Status.SKIPPED)] for rows in (old, new)]
        yield from _unlike(sides[0], sides[1], _FAMILY_DIFFERENCES, f" of {family}")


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
