"""Choosing the rows that a plot shows. All of it is quick on a million rows."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from workbench.model import columns
from workbench.model.architecture import CPU
from workbench.model.datatypes import DATATYPES
from workbench.model.errors import InputError, unknown
from workbench.model.problem import Problem, as_row
from workbench.model.reading import BASELINE, reference_job
from workbench.plots.axes import column, values_on
from workbench.results.results import Results, open_results

UNLIKE = ("device", "arch", "mode", "dtype", "layout", "d_operands")
"""Rows that differ in these share a plot only if that column is one of its axes."""


def rows_of(data: Any) -> pd.DataFrame:
    """The rows of results, of a store's path, or of a DataFrame, which may have been read back from CSV."""
    if isinstance(data, str | os.PathLike):
        data = open_results(data)
    if isinstance(data, Results):
        return data.df
    if not isinstance(data, pd.DataFrame):
        raise InputError(
            f"a {type(data).__name__} cannot be plotted; accepted: results, a store, a DataFrame"
        )
    if missing := [name for name in (*columns.LEADING, *UNLIKE) if name not in data]:
        raise InputError(
            f"the rows have no column {missing[0]}; import_results makes results of other tables"
        )
    if "time" in data and not pd.api.types.is_datetime64_any_dtype(data["time"]):
        data = data.assign(time=pd.to_datetime(data["time"], format="ISO8601"))
    plain = as_row(Problem(1, 1, 1))  # A CSV of release 0.1 lacks some of the problem's columns.
    if absent := [name for name in columns.PROBLEM if name not in data]:
        data = data.assign(**{name: plain[name] for name in absent})
    if "baseline_job" not in data:  # In release 0.1, the datatype alone decided that.
        jobs = zip(data["dtype"], data["arch"], strict=True)
        data = data.assign(baseline_job=[_released_job(*each) for each in jobs])
    # pandas reads "" back as NaN.
    texts = (*UNLIKE, *columns.KIND, "reason", "baseline_job", "source_hash", "compiler")
    blank = [name for name in texts if name in data and data[name].hasnans]
    return data.assign(**{name: data[name].astype(object).where(data[name].notna(), "") for name in blank})


@cache
def _released_job(dtype: str, arch: str) -> str:
    lacking = dtype in DATATYPES and DATATYPES[dtype].reference_only
    return reference_job(dtype, on_cpu=arch == CPU.name) * lacking


def select_rows(
    data: Any, filters: Mapping[str, Any], axes: Collection[str] = (), wanted: Collection[Any] | None = None
) -> pd.DataFrame:
    """The rows that pass `filters`, with a `shape` column of their problems' labels.

    Rows that the plot's `axes` would wrongly merge are refused. Copying columns is most of a filter's
    time, so a caller can name those that are `wanted`.
    """
    rows = with_shapes(rows_of(data))
    kept = np.ones(len(rows), bool)
    for name, value in filters.items():
        count = {"batched": "batch", "grouped": "experts"}.get(name)
        own = rows[count] > 1 if count and name not in rows else column(rows, name)
        if own is None:
            raise unknown("filter", name, rows.columns)
        values = list(value) if isinstance(value, list | tuple | set | range) else [value]
        matches = own.isin(_labels_meant(rows, values) if name == "shape" else values).to_numpy(bool)
        if kept.any() and not (matches & kept).any():
            raise unknown(name, value, own[kept].dropna().unique()[:20])
        # The baseline has no knobs, and stays for comparison.
        knobless = name in ("family", "kernel") or own.isna()
        kept &= matches | ((rows["family"] == BASELINE) & knobless).to_numpy(bool)
    if wanted is not None:
        rows = rows[[name for name in rows if name in {*wanted, *UNLIKE, "baseline_job"}]]
    rows = rows if kept.all() else rows.take(np.flatnonzero(kept))
    _refuse_mixture(rows, axes)
    return rows


def _labels_meant(rows: pd.DataFrame, shapes: Sequence[Any]) -> list[str]:
    """A whole label means itself. Bare sizes, such as "64x64x64", mean every kind of problem of that size."""
    wanted = set(map(str, shapes))
    return [label for label in rows["shape"].unique() if wanted & {label, str(label).partition(" ")[0]}]


def _refuse_mixture(rows: pd.DataFrame, axes: Collection[str]) -> None:
    kind = () if {"shape", "layer"} & set(axes) else columns.KIND  # Their labels tell the kinds apart.
    for name in (*UNLIKE, *kind):
        if name in axes or rows.empty or (rows[name] == rows[name].iloc[0]).all():
            continue
        # Each datatype has its own usual output type, so only a mixture within one datatype counts.
        if name != "out_dtype" or rows.groupby("dtype")[name].nunique().max() > 1:
            choices = " or ".join(map(repr, rows[name].unique().tolist()))
            raise InputError(f"the rows mix several of {name}; choose with {name}={choices}")


def with_shapes(rows: pd.DataFrame) -> pd.DataFrame:
    """Adds the categorical column `shape`, labelling each problem only once."""
    return rows if "shape" in rows else rows.assign(shape=values_on(rows, "shape"))


def winners_only(rows: pd.DataFrame) -> bool:
    """Whether these rows come from a tool that keeps about one kernel for each shape, as AITER does."""
    imported = len(rows) > 0 and (rows["origin"] == "imported").all()
    return bool(imported and (rows["family"] != BASELINE).sum() < 1.5 * with_shapes(rows)["shape"].nunique())
