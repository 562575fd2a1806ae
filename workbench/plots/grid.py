"""The heatmap."""

import textwrap
from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from workbench.model.errors import InputError, unknown
from workbench.model.reading import BASELINE, FAILURES, Stage, Status
from workbench.plots.selection import select_rows
from workbench.plots.style import category_axis, figure, plain, provenance
from workbench.results import columns
from workbench.results.frames import knob_columns


@dataclass(frozen=True)
class Metric:
    label: str
    higher_is_better: bool
    timed: bool = True


METRICS = {
    "tflops": Metric("TFLOPS", True),
    "latency_us": Metric("Latency (µs)", False),
    "gbps": Metric("GB/s", True),
    "speedup": Metric("Speedup over the vendor", True),
    "registers": Metric("Registers", False, timed=False),
    "shared_bytes": Metric("Shared memory (bytes)", False, timed=False),
    "spill_bytes": Metric("Spills (bytes)", False, timed=False),
    "occupancy": Metric("Occupancy", True, timed=False),
    "compile_s": Metric("Compile time (s)", False, timed=False),
}
PROBLEM_AXES = ("shape", "M", "N", "K", "dtype")

_BLANKS = [[0, "rgba(128,128,128,0.15)"], [1, "rgba(213,94,0,0.45)"]]
"""Skipped, and failed."""
_NO_VALUE = "-"


def heatmap(
    data: Any, x: str | None = None, y: str | None = None, value: str | None = None, **filters: Any
) -> go.Figure:
    """`value` over two knobs or problem sizes. Each cell shows the best of the rows that fall in it.

    Args:
        data: Results, or a DataFrame of theirs.
        x, y: A knob, "shape", "M", "N", "K", "dtype" or "family". By default the tile sizes.
        value: tflops, latency_us, gbps, speedup, registers, shared_bytes, spill_bytes, occupancy
            or compile_s.
        filters: Column values to keep, as in `shape="4096x4096x4096"` or `pipeline=["pingpong"]`.
    """
    rows = select_rows(data, filters, axes=[axis for axis in (x, y) if axis])
    choices = axis_choices(rows)
    for axis in (x, y):
        if axis is not None and axis not in choices and len(rows):
            raise unknown("axis", axis, choices)
    if x is not None and x == y:
        raise InputError(f"x and y are both {x!r}; choose two different axes")
    y = y or next(axis for axis in default_axes(rows) if axis != x)
    x = x or next(axis for axis in default_axes(rows) if axis != y)
    value = value or ("registers" if (rows["status"] == Status.COMPILED).any() else "tflops")
    if value not in METRICS:
        raise unknown("value", value, METRICS)
    metric = METRICS[value]

    cells = _best_per_cell(rows, x, y, value) if len(rows) else {}
    xs, ys = (sorted({key[i] for key in cells}, key=_order) for i in (0, 1))
    scores = {key: row[value] for key, row in cells.items() if pd.notna(row[value]) and BASELINE not in key}
    # A reading that was re-timed outranks any that was only screened.
    contenders = [key for key in scores if cells[key]["stage"] == Stage.FINAL] or list(scores)
    pick = max if metric.higher_is_better else min
    winner = pick(contenders, key=lambda key: scores[key]) if contenders and metric.timed else None

    def grid(entry: Any) -> list[list[Any]]:
        return [[entry((i, j), cells[i, j]) if (i, j) in cells else None for i in xs] for j in ys]

    def label(key: tuple[Any, Any], row: pd.Series) -> str:
        text = "" if pd.isna(row[value]) else _number(row[value]) + " ★" * (key == winner)
        return f"<b>{text}</b>" if text and metric.timed and row["stage"] == Stage.FINAL else text

    shared = {
        "x": list(map(plain, xs)),
        "y": list(map(plain, ys)),
        "xgap": 2,
        "ygap": 2,
        "texttemplate": "%{text}",
    }
    blanks = go.Heatmap(
        z=grid(lambda _, row: int(row["status"] in FAILURES) if pd.isna(row[value]) else None),
        text=_texts(grid(lambda _, row: _blank_label(row) if pd.isna(row[value]) else "")),
        textfont={"color": "#808080"},
        **{"colorscale": _BLANKS, "zmin": 0, "zmax": 1, "showscale": False, "hoverinfo": "skip"},
        **shared,
    )
    values = go.Heatmap(
        z=grid(lambda _, row: None if pd.isna(row[value]) else float(row[value])),
        text=_texts(grid(label)),
        hovertext=_texts(grid(lambda _, row: _hover(row))),
        **{"hoverinfo": "text", "hoverongaps": True, "colorbar": {"thickness": 12, "outlinewidth": 0}},
        **{"colorscale": "Viridis", "reversescale": not metric.higher_is_better},
        **shared,
    )
    axes: dict[str, Any] = {"xaxis": category_axis(x), "yaxis": category_axis(y)}
    return figure([blanks, values], *_titles(rows, value), height=max(380, 130 + 22 * len(ys)), **axes)


def axis_choices(rows: pd.DataFrame) -> list[str]:
    return [*(knob for knob in knob_columns(rows) if rows[knob].notna().any()), *PROBLEM_AXES, "family"]


def default_axes(rows: pd.DataFrame) -> list[str]:
    """Down, then across, then the rest."""
    return sorted(axis_choices(rows), key=lambda axis: axis not in ("tile_m", "tile_n"))


def _best_per_cell(rows: pd.DataFrame, x: str, y: str, value: str) -> dict[tuple[Any, Any], pd.Series]:
    """For a cell with no value, a failure is shown before a skip."""
    is_baseline = rows["family"] == BASELINE
    on_problems = [axis in PROBLEM_AXES for axis in (x, y)]
    # Against a problem axis the baseline gets a row or a column of its own. Otherwise it is in the subtitle.
    if (sum(on_problems) != 1 or not METRICS[value].timed) and not (all(on_problems) and is_baseline.all()):
        rows = rows[~is_baseline]
    keys = [rows[axis].astype(object).where(rows[axis].notna(), _NO_VALUE) for axis in (x, y)]
    keys = [
        key if own else key.mask(is_baseline, BASELINE) for key, own in zip(keys, on_problems, strict=True)
    ]
    ranked = rows.assign(
        _x=keys[0],
        _y=keys[1],
        _skipped=~rows["status"].isin(FAILURES),
        _screened=rows["stage"] != Stage.FINAL,
    )
    order = {value: not METRICS[value].higher_is_better, "_skipped": True}
    if METRICS[value].timed:  # Within one problem, finals decide.
        leaders = ranked.assign(_blank=ranked[value].isna()).sort_values(
            ["_blank", "_screened", *order], ascending=[True, True, *order.values()]
        )
        ranked = leaders.drop_duplicates(["_x", "_y", *columns.PROBLEM])
    best = ranked.sort_values(list(order), ascending=list(order.values())).drop_duplicates(["_x", "_y"])
    return {(row["_x"], row["_y"]): row for _, row in best.iterrows()}


def _titles(rows: pd.DataFrame, value: str) -> tuple[str, str]:
    shapes = rows["shape"].unique()
    title = f"{METRICS[value].label}, {shapes[0] if len(shapes) == 1 else f'{len(shapes)} shapes'}"
    baseline = rows[rows["family"] == BASELINE][value].dropna()
    beside = f". The vendor library: {_number(baseline.iloc[0])}" if len(shapes) == len(baseline) == 1 else ""
    title += (
        " (bold: re-timed in the final)"
        if METRICS[value].timed and (rows["stage"] == Stage.FINAL).any()
        else ""
    )
    return title if len(rows) else METRICS[value].label, provenance(rows) + beside


def _order(label: Any) -> tuple[int, Any]:
    if isinstance(label, str):
        sizes = label.split("x")
        return (
            (1, list(map(int, sizes))) if all(map(str.isdecimal, sizes)) else (2 + (label == BASELINE), label)
        )
    return 0, label


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:#.3g}"


def _texts(grid: list[list[str | None]]) -> list[list[str]]:
    return [[text or "" for text in line] for line in grid]


def _blank_label(row: pd.Series) -> str:
    return _NO_VALUE if row["status"] == Status.OK else str(row["status"])


def _hover(row: pd.Series) -> str:
    lines = [row["kernel"], row["shape"]]
    if row["status"] == Status.OK:
        lines.append(f"{_number(row['tflops'])} TFLOPS, {_number(row['latency_us'])} µs ({row['stage']})")
        lines += [f"{row['speedup']:.3f}x the vendor library"] if pd.notna(row["speedup"]) else []
        lines += [f"noise {row['noise']:.1%}"] if pd.notna(row["noise"]) else []
    else:
        flags = row["flags"] if isinstance(row["flags"], str) else ""
        lines += textwrap.wrap(": ".join(filter(None, [row["status"], row["reason"] or flags])), 70)
    return "<br>".join(map(plain, lines))
