"""Heatmaps of results, alone or as small multiples."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.model import columns
from workbench.model.errors import InputError, counted, unknown
from workbench.model.reading import BASELINE, FAILURES, Stage
from workbench.plots.axes import TITLES, kernel_axes, problem_axes, values_on
from workbench.plots.cells import FAILED, SHOWN, TIE, WINNER, Metric, best_per_cell
from workbench.plots.grid import CellGrid, labels_of
from workbench.plots.opening import default_value, view_of
from workbench.plots.selection import rows_of, select_rows, winners_only
from workbench.plots.shapes import roofs
from workbench.plots.style import COLOURBAR, HEIGHT, empty, figure, note, number, plain, provenance
from workbench.results.grouping import groups
from workbench.results.labels import kind_labels

METRICS = {
    "tflops": Metric("TFLOPS", True),
    "latency_us": Metric("Latency (µs)", False),
    "gbps": Metric("GB/s", True),
    "speedup": Metric("Speedup over the vendor", True),
    "roofline": Metric("Share of the nominal roofline (%)", True),
    "registers": Metric("Registers", False, timed=False),
    "shared_bytes": Metric("Shared memory (bytes)", False, timed=False),
    "spill_bytes": Metric("Spills (bytes)", False, timed=False),
    "occupancy": Metric("Occupancy", True, timed=False),
    "compile_s": Metric("Compile time (s)", False, timed=False),
    "error": Metric("Error, over the largest value", False, timed=False),
}
MOST_FACETS = 24

_MOST_SHAPES_SIDE_BY_SIDE = 6
_GRID_WIDTH = 740
"""The pixels that the cells can count on, in a figure that is about 900 wide."""
_AROUND_GRID, _BETWEEN_FACETS = 140, 36
"""The pixels of a figure's height that its titles and its axis take, and those above each row of facets."""
_READ = [*SHOWN, *columns.PROBLEM, "family", "samples", "gbps", "cu_count", "source_hash", "time"]
"""All the columns that a heatmap reads beside its axes and its value."""


def heatmap(
    data: Any, x: str | None = None, y: str | None = None, value: str | None = None, **filters: Any
) -> go.Figure:
    """`value` over two knobs or problem sizes. Each cell shows the best of the rows that fall in it.

    A cell in which any kernel failed is marked in red, and its hover text gives the reason. If both axes
    are knobs, each of up to six shapes gets its own heatmap of times, on one colour scale.

    Args:
        data: Results, a DataFrame of theirs, or a store's path.
        x, y: A knob, "tile", "family", "shape", "layer" (N x K), "M", "N", "K", "M_range", "N_range",
            "dtype", "batch", "activation", "accumulate", "out_dtype", or for grouped GEMMs "tokens",
            "routing" or "experts". By default the tile sizes. For results with no tiles, with many shapes
            or with only each shape's winner, the default is a view that is as full as they allow.
        value: tflops, latency_us, gbps, speedup, roofline, registers, shared_bytes, spill_bytes, occupancy,
            compile_s or error.
        filters: Values to keep, of a column or an axis, as in `shape="4096x4096x4096"` or
            `pipeline=["pingpong"]`. Problems of different kinds never share a cell: filter them, or make
            "shape", "layer" or their column an axis.
    """
    return small_multiples(data, None, x, y, value, **filters)


def small_multiples(
    data: Any,
    by: str | None,
    /,
    x: str | None = None,
    y: str | None = None,
    value: str | None = None,
    **filters: Any,
) -> go.Figure:
    """A `heatmap` for each value of the axis `by`, such as "pipeline" or "shape", on one colour scale.

    `by` can have up to `MOST_FACETS` values, and None gives what `heatmap` gives. In every trace that has
    `customdata`, `customdata[row][column]` is the index label of that cell's row in the data, for clicks.
    """
    every = rows_of(data)
    given = [axis for axis in (x, y, by) if axis is not None]
    if len(set(given)) < len(given):
        twice = "x and y" if x == y and x else "two axes"
        raise InputError(f"{twice} are both {max(given, key=given.count)!r}; choose two different axes")
    named = x and y and value and all(axis in every or axis in problem_axes(every) for axis in given)
    # The default view keeps shapes apart, and a shape's label has its experts and its routing.
    rows = select_rows(every, filters, given or columns.GROUPING, {*_READ, *given, value} if named else None)
    rows = rows if rows.index.is_unique else rows.reset_index(drop=True)
    if value is not None and value not in METRICS:
        raise unknown("value", value, METRICS)
    if rows.empty:
        return empty(METRICS[value or "tflops"].label, "", "There are no results to show.")
    choices = default_axes(rows)
    for axis in given:
        if axis not in choices:
            raise unknown("axis", axis, default_axes(every))

    if not given and _needs_other_axes(rows, choices):
        view = view_of(rows)
        x, y, usual = view.pop("x"), view.pop("y"), view.pop("value")
        value, filters, rows = value or usual, filters | view, select_rows(rows, view, [x, y])
    y = y or next(axis for axis in choices if axis not in (x, by))
    x = x or next(axis for axis in choices if axis not in (y, by))
    value = value or default_value(rows)
    if value == "roofline" and not any(roofs(rows, each) for each in rows["dtype"].unique()):
        raise InputError(f"the peak speed and bandwidth of {rows['device'].iloc[0] or 'it'} are not known")
    merges_shapes = METRICS[value].timed and not {x, y} & set(problem_axes(rows))
    if by is None and merges_shapes and 1 < rows["shape"].nunique() <= _MOST_SHAPES_SIDE_BY_SIDE:
        by = "shape"
    return _draw(rows, x, y, by, value, filters)


def default_axes(rows: pd.DataFrame) -> list[str]:
    """Every axis that these rows allow, with the tile sizes first."""
    *knobs, family = kernel_axes(rows)
    return sorted([*knobs, *problem_axes(rows), family], key=lambda axis: axis not in ("tile_m", "tile_n"))


def metrics_of(rows: pd.DataFrame) -> list[str]:
    """The keys of `METRICS` for which these rows, all of one device, have a value."""
    return [name for name in METRICS if _values_of(rows, name).notna().any()]


def _needs_other_axes(rows: pd.DataFrame, choices: list[str]) -> bool:
    """Whether a heatmap of the tile sizes would say little about these rows."""
    many_shapes = rows["shape"].nunique() > _MOST_SHAPES_SIDE_BY_SIDE and rows["tflops"].notna().any()
    return many_shapes or winners_only(rows) or not {"tile_m", "tile_n"} & set(choices)


def _draw(
    rows: pd.DataFrame, x: str, y: str, by: str | None, value: str, filters: Mapping[str, Any]
) -> go.Figure:
    metric, axes = METRICS[value], {"_x": x, "_y": y, "_facet": by}
    places = {name: values_on(rows, axis) if axis else rows["M"] * 0 for name, axis in axes.items()}
    of_problems = [name for name, axis in axes.items() if axis in problem_axes(rows)]
    sizes = len({"_x", "_y"} & set(of_problems))
    # Against a problem axis the baseline gets a row or a column of its own. Otherwise it is in a title.
    beside = sizes == 1 and metric.timed and value != "speedup" and (by is None or "_facet" in of_problems)
    alone = bool((rows["family"] == BASELINE).all())
    cells = best_per_cell(rows, _values_of(rows, value), metric, places, of_problems, beside or alone)
    facets = labels_of(cells, "_facet") if by else [None]
    if len(facets) > MOST_FACETS:
        raise InputError(f"{by} has {len(facets):,} values, and at most {MOST_FACETS} fit; filter them")

    xs, ys = labels_of(cells, "_x"), labels_of(cells, "_y")
    down = math.ceil(len(facets) / (4 if len(xs) <= 5 else 3 if len(xs) <= 12 or len(facets) == 3 else 2))
    across, between = math.ceil(len(facets) / down), _BETWEEN_FACETS * bool(by)
    height = max(HEIGHT, _AROUND_GRID + down * (between + 12 * len(ys)))
    room = height - _AROUND_GRID
    grid = CellGrid(xs, ys, _GRID_WIDTH / across - 12 * bool(by), room / down - between)

    known = cells["_value"].dropna()
    colours = {"colorscale": "Viridis", "reversescale": not metric.higher_is_better, "colorbar": COLOURBAR}
    colours |= {"zmin": known.min(), "zmax": known.max()} if known.nunique() > 1 else {}
    text = "{:.2f}".format if value == "speedup" else number
    bold = metric.timed and bool((cells["origin"] != "imported").all())
    contests = [str(axes[name]) for name in of_problems]
    traces: list[Any] = []
    layout: dict[str, Any] = {"shapes": [], "annotations": [note(_key(cells, bold, contests), 1, 1, "right")]}
    for place, facet in enumerate(facets):
        line, column = divmod(place, across)
        own, n = cells[cells["_facet"] == facet] if by else cells, str(place + 1) * bool(place)
        scale = colours | {"showscale": place == 0 and len(known) > 0}
        traces += [t | {"xaxis": f"x{n}", "yaxis": f"y{n}"} for t in grid.traces(own, text, bold, **scale)]
        layout["shapes"] += grid.outlines(own, n)
        lowest, first = place + across >= len(facets), column == 0
        xaxis, yaxis = grid.axes(TITLES.get(x, x) * lowest, TITLES.get(y, y) * first)
        left, top = column / across, 1 - line / down - between / room
        wide, high = [left, left + 1 / across - 0.015 * bool(by)], [max(0, 1 - (line + 1) / down), top]
        layout[f"xaxis{n}"] = xaxis | {"domain": wide, "anchor": f"y{n}", "showticklabels": lowest}
        layout[f"yaxis{n}"] = yaxis | {"domain": high, "anchor": f"x{n}", "showticklabels": first}
        if by:
            vendor = _vendor_value(rows[rows["shape"] == facet], value) if by == "shape" else ""
            name = f"{facet}" if isinstance(facet, str) else f"{by} {facet}"
            title = f"<b>{plain(name)}</b>" + f"  vendor {vendor}" * bool(vendor)
            layout["annotations"].append(note(title, left, top))
    shown = {name: kept for name, kept in filters.items() if name in ("layer", *kernel_axes(rows))}
    apart = len(groups(places[name] for name in of_problems)[1]) if of_problems else 1
    merged = metric.timed and rows["shape"].nunique() > apart
    return figure(traces, *_titles(rows, value, shown, merged), height=height, **layout)


def _key(cells: pd.DataFrame, bold: bool, contests: list[str]) -> str:
    """Explains those marks that the cells have. Each value of the axes `contests` has its own winner."""
    each = f" for its {' and '.join(contests)}" * bool(contests)
    # On a noisy machine, a kernel that missed the final can show a better number than the winner does.
    final = cells["stage"] == Stage.FINAL
    decides = ", which picks the winner" * bool(((cells["_mark"] == WINNER) & ~final).any())
    entries = {
        f"{WINNER} best{each}": (cells["_mark"] == WINNER).any(),
        f"{TIE} within its noise": (cells["_mark"] == TIE).any(),
        f"<b>bold</b>: re-timed in the final{decides}": bold and final.any(),
        f"{FAILED} a kernel failed: hover for the reason": cells["_failures"].map(bool).any(),
    }
    return "\u2003".join(entry for entry, applies in entries.items() if applies)


def _titles(rows: pd.DataFrame, value: str, filters: Mapping[str, Any], merged: bool) -> tuple[str, str]:
    """The title and the subtitle. `merged` says that some cell holds several shapes."""
    shapes, title, remarks = rows["shape"].unique(), METRICS[value].label, [provenance(rows)]
    title += " of each shape's winner" * winners_only(rows)
    if len(shapes) == 1:
        title += f", {shapes[0]}"
        remarks += [f"The vendor library: {vendor}"] if (vendor := _vendor_value(rows, value)) else []
    else:
        kinds = set(kind_labels(rows.iloc[groups([rows["shape"]])[1]]))
        title += f", {len(shapes):,} shapes"
        title += f" ({kinds.pop()})" if len(kinds) == 1 and any(kinds) and "layer" not in filters else ""
        remarks += ["A cell shows the best of its shapes"] * merged
    title += "".join(f", {TITLES.get(name, name)} = {kept}" for name, kept in filters.items())
    failed = rows["family"][rows["status"].isin(FAILURES)] == BASELINE
    remarks += [counted(int((~failed).sum()), "failure")] * (not failed.all())
    remarks += [f"The vendor library failed on {counted(int(failed.sum()), 'shape')}"] * bool(failed.any())
    return title, ". ".join(remarks)


def _vendor_value(rows: pd.DataFrame, value: str) -> str:
    """The baseline's value on the one shape of these rows, or "" if it has none worth giving."""
    found = _values_of(rows[rows["family"] == BASELINE], value).dropna()
    return number(found.iloc[0]) if len(found) == 1 and value != "speedup" else ""


def _values_of(rows: pd.DataFrame, metric: str) -> pd.Series:
    """Each row's value of `metric`, as a float. The rows must be of one device."""
    if metric != "roofline":
        return rows[metric].astype(float)
    shares = pd.Series(np.nan, rows.index)
    for dtype in rows["dtype"].unique():
        if found := roofs(rows, dtype):
            share = np.maximum(rows["tflops"] / found.tflops, rows["gbps"] / found.gbps)
            shares = shares.mask(rows["dtype"] == dtype, 100 * share)
    return shares
