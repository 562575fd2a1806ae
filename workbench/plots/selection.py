"""Choosing the rows that a plot shows. All of it is quick on a million rows."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.model.errors import InputError, unknown
from workbench.model.reading import BASELINE
from workbench.results.digest import shape_labels

UNLIKE = ("device", "arch", "mode", "dtype", "layout", "d_operands")
"""Rows that differ in these do not belong in one maximum."""


def select_rows(
    data: Any, filters: Mapping[str, Any], axes: Collection[str] = (), unused: Collection[str] = ()
) -> pd.DataFrame:
    """The rows that pass `filters`, with a `shape` column such as 16x7168x2048, and without `unused`."""
    rows = with_shapes(data if isinstance(data, pd.DataFrame) else data.df)
    kept = np.ones(len(rows), bool)
    for column, wanted in filters.items():
        if column not in rows:
            raise unknown("filter", column, rows.columns)
        values = list(wanted) if isinstance(wanted, list | tuple | set | range) else [wanted]
        matches = rows[column].isin(list(map(str, values)) if column == "shape" else values).to_numpy(bool)
        if kept.any() and not (matches & kept).any():
            raise unknown(column, wanted, rows[column][kept].dropna().unique()[:20])
        # The baseline has no knobs, and stays for comparison.
        knobless = column in ("family", "kernel") or rows[column].isna()
        kept &= matches | ((rows["family"] == BASELINE) & knobless).to_numpy(bool)
    rows = rows.drop(columns=list(unused), errors="ignore")
    rows = rows if kept.all() else rows.take(np.flatnonzero(kept))
    for column in UNLIKE:
        if column not in axes and len(rows) and (rows[column] != rows[column].iloc[0]).any():
            choices = " or ".join(map(repr, rows[column].unique()))
            raise InputError(f"the rows mix several of {column}; choose with {column}={choices}")
    return rows


def with_shapes(rows: pd.DataFrame) -> pd.DataFrame:
    if "shape" in rows:
        return rows
    codes, firsts = groups([rows[dim] for dim in "MNK"])
    return rows.assign(shape=pd.Categorical.from_codes(codes, shape_labels(rows.iloc[firsts])))


def groups(keys: Sequence[Any]) -> tuple[Any, Any]:
    """A number for each row that stands for its values of `keys`, and each number's first row."""
    codes = np.zeros(len(keys[0]), "int64")
    for key in keys:
        own, values = pd.factorize(key, use_na_sentinel=False)
        if len(values) > 1:
            codes = pd.factorize(codes * len(values) + own)[0]
    return codes, first_of_each(codes, np.arange(len(codes)))


def first_of_each(codes: Any, positions: Any) -> Any:
    firsts = np.zeros(codes.max(initial=-1) + 1, "int64")
    firsts[codes[::-1]] = positions[::-1]
    return firsts
