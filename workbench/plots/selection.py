"""Choosing the rows that a plot shows."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from workbench.model.errors import InputError, unknown
from workbench.model.reading import BASELINE
from workbench.results.digest import shape_labels

_UNLIKE = ("device", "arch", "mode", "dtype", "layout", "d_operands")
"""Rows that differ in these do not belong in one maximum."""


def select_rows(data: Any, filters: Mapping[str, Any], axes: Collection[str] = ()) -> pd.DataFrame:
    """The rows that pass `filters`, with a `shape` column such as 16x7168x2048."""
    rows = data if isinstance(data, pd.DataFrame) else data.df
    rows = rows.assign(shape=shape_labels(rows))
    for column, wanted in filters.items():
        if column not in rows:
            raise unknown("filter", column, rows.columns)
        values = list(wanted) if isinstance(wanted, list | tuple | set | range) else [wanted]
        kept = rows[column].isin([str(value) for value in values] if column == "shape" else values)
        if len(rows) and not kept.any():
            raise unknown(column, wanted, rows[column].dropna().unique()[:20])
        # The baseline has no knobs, and stays for comparison.
        rows = rows[
            kept | ((rows["family"] == BASELINE) & (column in ("family", "kernel") or rows[column].isna()))
        ]
    for column in _UNLIKE:
        if column not in axes and len(choices := rows[column].unique()) > 1:
            raise InputError(
                f"the rows mix several of {column}; choose with {column}={' or '.join(map(repr, choices))}"
            )
    return rows
