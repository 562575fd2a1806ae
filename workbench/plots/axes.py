"""What a plot's axes and filters can be: a column of the results, or a value that is derived from some."""

import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from workbench.model import columns
from workbench.model.reading import BASELINE
from workbench.results.frames import knob_columns
from workbench.results.grouping import groups
from workbench.results.labels import kind_labels, shape_labels

NO_VALUE = "-"
TITLES = {"shape": "M x N x K", "layer": "N x K", "tile": "tile_m x tile_n", "M_range": "M", "N_range": "N"}
"""The axes whose title is not their name."""


def layer_labels(rows: pd.DataFrame) -> pd.Series:
    """Such as "4096x1024 (batch 2)": all of a problem but its M."""
    kinds = kind_labels(rows)
    return rows["N"].astype(str) + "x" + rows["K"].astype(str) + (" (" + kinds + ")").where(kinds != "", "")


def _tiles(rows: pd.DataFrame) -> pd.Series:
    known = rows[["tile_m", "tile_n"]].dropna().map(lambda size: str(size).removesuffix(".0"))
    return (known["tile_m"].astype(str) + "x" + known["tile_n"].astype(str)).reindex(rows.index)


def _tokens(rows: pd.DataFrame) -> pd.Series:
    return rows["M"] // pd.to_numeric(rows["experts_per_token"]).fillna(1).clip(lower=1).astype(int)


def _range(size: int) -> str:
    """The sizes above one power of two and up to the next, such as "33-64"."""
    top = 1 << (int(size) - 1).bit_length()
    return f"{top // 2 + 1}-{top}" if top > 2 else str(top)


_DERIVED: dict[str, tuple[list[str], Callable[[pd.DataFrame], pd.Series]]] = {
    "shape": (["M", "N", "K", "dtype", *columns.KIND], shape_labels),
    "layer": (["N", "K", "dtype", *columns.KIND], layer_labels),
    "tokens": (["M", "experts_per_token"], _tokens),
    "M_range": (["M"], lambda rows: rows["M"].map(_range)),
    "N_range": (["N"], lambda rows: rows["N"].map(_range)),
    "tile": (["tile_m", "tile_n"], _tiles),
}
"""For each derived axis, the columns that it needs and how it follows from them."""


def column(rows: pd.DataFrame, name: str) -> pd.Series | None:
    """Each row's value on an axis, or None if there is no such axis. A knob wins over a derived name."""
    if name in rows:
        return rows[name]
    if name not in _DERIVED or not set(_DERIVED[name][0]) <= set(rows):
        return None
    needed, derive = _DERIVED[name]
    codes, firsts = groups(rows[each] for each in needed)  # Each distinct value is derived only once.
    places, values = pd.factorize(derive(rows.iloc[firsts][needed].reset_index(drop=True)))
    return pd.Series(pd.Categorical.from_codes(places[codes], values), rows.index)


def values_on(rows: pd.DataFrame, axis: str) -> pd.Series:
    """`column`, for an axis that these rows are known to have."""
    values = column(rows, axis)
    assert values is not None
    return values


def problem_axes(rows: pd.DataFrame) -> list[str]:
    """The axes that tell problems apart. All others tell kernels apart."""
    derived = [name for name in ("layer", "tokens", "M_range", "N_range") if name not in rows]
    usable = [name for name in derived if set(_DERIVED[name][0]) <= set(rows)]
    return ["shape", "M", "N", "K", *usable, "dtype", *columns.KIND]


def kernel_axes(rows: pd.DataFrame) -> list[str]:
    """The knobs that have a value in these rows, `tile` if they have tiles, and `family`."""
    knobs = [knob for knob in knob_columns(rows) if rows[knob].notna().any()]
    return [*knobs, *["tile"] * ({"tile_m", "tile_n"} <= set(knobs) and "tile" not in rows), "family"]


def axis_order(label: Any) -> tuple[int, Any]:
    """Sorts an axis: numbers, then sizes such as "64x128" or "33-64", then words, and last the baseline."""
    if not isinstance(label, str):
        return 0, label
    if re.match(r"\d+([x-]\d+)*( |$)", label):
        return 1, [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", label)]
    return 2 + (label == BASELINE), label
