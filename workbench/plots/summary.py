"""One figure for the first questions about a sweep: how fast, what failed, and which knobs matter."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.model import columns
from workbench.model.errors import counted
from workbench.model.reading import BASELINE, FAILURES, UNTIMED, Status
from workbench.plots.axes import TITLES, values_on
from workbench.plots.cells import FAILED, Metric, best_per_cell
from workbench.plots.grid import CellGrid, labels_of
from workbench.plots.opening import fullness, size_axes
from workbench.plots.selection import select_rows, winners_only
from workbench.plots.style import (
    AXIS,
    BLUE,
    COLOURBAR,
    HEIGHT,
    ORANGE,
    RED,
    empty,
    figure,
    note,
    number,
    plain,
    provenance,
)
from workbench.results.caveats import baseline_name
from workbench.results.frames import knob_columns
from workbench.results.grouping import groups
from workbench.results.winners import geometric_mean, winners

_MAP, _LIST, _GAP = 0.56, 0.42, 0.1
"""Shares of the figure's width: for the map, for a map of one column, and between it and the knobs."""
_MOST_KNOBS, _MOST_CAUSES = 7, 3
_EVEN = "#E8E8E8"
"""The colour of a speedup of 1."""
_WIDTH, _AROUND_MAP, _CHARACTER = 730, 130, 7
"""In pixels: the width that the plots share, the height around them, and the width of a letter."""
_MOST_LISTED = 16


def overview(data: Any, **filters: Any) -> go.Figure:
    """Each shape's best speedup over M and (N, K), with what failed and which knobs matter beside it.

    It takes any results of one device and datatype. Without a baseline the map shows TFLOPS, and for
    kernels that were only compiled, how many compiled. Its `customdata` is as in `small_multiples`.
    """
    rows = select_rows(data, filters, axes=["shape"])
    rows = rows if rows.index.is_unique else rows.reset_index(drop=True)
    own = rows[rows["family"] != BASELINE]
    if own.empty:
        return empty("Overview", provenance(rows), "These results have no kernel but the vendor library's.")
    failures = _what_failed(rows)
    if winners_only(rows) and not rows["status"].isin(FAILURES).any():  # The map can have all the room.
        title, traces, layout = _shape_map(own, alone=True)
        remark = f"{provenance(rows)}. Only each shape's winner is known, and none failed"
        return figure(traces, title, remark, showlegend=False, **layout)
    title, traces, layout = _shape_map(own, alone=False)
    side = layout["xaxis"]["domain"][1] + _GAP
    bottom = 17 * (len(failures) + 0.6) / (layout["height"] - _AROUND_MAP)
    knobs, axes, heading = _knob_bars(own, side, [bottom, 1], layout["height"] - _AROUND_MAP)
    under_knobs = axes["yaxis2"]["domain"][0] if knobs else 1
    layout["annotations"] += [
        note(heading, side, 1),
        note("<br>".join(failures), side, under_knobs) | {"yanchor": "top", "yshift": -42},
    ]
    if not knobs:
        why = (
            "Only each shape's winner is known." if winners_only(rows) else "No knob varies in these results."
        )
        layout["annotations"].append(note(why, side, 1) | {"yanchor": "top", "yshift": -6})
    return figure([*traces, *knobs], title, provenance(rows), showlegend=False, **layout, **axes)


def knob_effects(own: pd.DataFrame) -> pd.DataFrame:
    """The cost of holding a knob at one value while the others are tuned: `knob`, `value`, `cost`, `shapes`.

    For timed kernels the cost is the share of the best speed that is lost, in the geometric mean over the
    shapes on which that value ran. For kernels that were only compiled, it is the median of their registers.
    """
    timed = own["status"] == Status.OK
    rows = own[timed if timed.any() else own["registers"].notna()]
    problem = groups(rows[name] for name in columns.PROBLEM)[0]
    found = []
    for knob in knob_columns(rows):
        if rows[knob].nunique() < 2:
            continue
        table = pd.DataFrame({"problem": problem, "value": rows[knob].array})
        if timed.any():
            fastest = table.assign(us=rows["latency_us"].to_numpy()).groupby(["problem", "value"])["us"].min()
            fastest = fastest[fastest.groupby("problem").transform("size") > 1]
            logs = np.log(fastest.groupby("problem").transform("min") / fastest).groupby("value")
            cost, shapes = 0 - np.expm1(logs.mean()), logs.size()
        else:
            builds = table.assign(registers=rows["registers"].to_numpy(float)).groupby("value")
            cost, shapes = builds["registers"].median(), builds["problem"].nunique()
        found += [(knob, value, cost[value], int(shapes[value])) for value in cost.index.tolist()]
    return pd.DataFrame(found, columns=["knob", "value", "cost", "shapes"], dtype=object).astype(
        {"cost": float}
    )


def _shape_map(own: pd.DataFrame, alone: bool) -> tuple[str, list[Any], dict[str, Any]]:
    """The figure's title, and the traces and the layout of its map. `alone` gives it the whole width."""
    best = own.loc[winners(own.assign(_row=own.index), with_baseline=False)["_row"]]
    shapes, text = counted(own["shape"].nunique(), "shape"), number
    colours: dict[str, Any] = {"colorscale": "Viridis"}
    if best["speedup"].notna().any():
        heading, values, text = "The best kernel's speedup over the vendor", best["speedup"], "{:.2f}".format
        title = f"{geometric_mean(values):.3f}x {baseline_name(best)}, in the geometric mean of "
        title += shapes if values.count() == own["shape"].nunique() else f"{values.count():,} of {shapes}"
        reach = max(1.05, np.maximum(values, 1 / values).quantile(0.85))  # Outliers would wash out the rest.
        scale = [[0, ORANGE], [1 / (1 + reach), _EVEN], [1, BLUE]]
        colours |= {"colorscale": scale, "zmin": 1 / reach, "zmax": reach}
    elif len(best):
        heading, values = "The best kernel's TFLOPS", best["tflops"]
        title = f"Up to {number(values.max())} TFLOPS on {shapes}, with no vendor time to compare"
    else:
        compiled = own[own["status"].isin(UNTIMED)]
        did = "passed" if (compiled["status"] == Status.CHECKED).any() else "compiled"
        best = compiled.drop_duplicates("shape")
        heading = f"Kernels that {did}"
        values = compiled.groupby("shape")["M"].transform("size")[best.index]
        title = f"{compiled['kernel'].nunique():,} of {counted(own['kernel'].nunique(), 'kernel')} {did}"
        title = f"{title}, for {shapes}" if len(best) else f"No kernel was timed, on {shapes}"
        colours |= {
            "zmin": 0,
            "zmax": values.max() if len(best) else 1,
            "colorscale": [[0, _EVEN], [1, BLUE]],
        }

    drawn = pd.concat([best, own[~own["shape"].isin(best["shape"]) | own["status"].isin(FAILURES)]])
    drawn = drawn.assign(_value=values.reindex(drawn.index).astype(float))
    parts = _parts(drawn)
    span = [0, 1 if alone else _LIST if parts[0][1] == "dtype" else _MAP]
    colours["colorbar"] = COLOURBAR | {"x": span[1]}
    heading += ", the best in each range" * (parts[0][1] == "M_range")
    boxes = []
    for part, x, y in parts:
        places = {"_x": values_on(part, x), "_y": values_on(part, y), "_facet": part["M"] * 0}
        boxes.append(best_per_cell(part, part["_value"], Metric(heading, True), places, list(places), False))
    height = max(HEIGHT, _AROUND_MAP + 11 * boxes[0]["_y"].nunique() + 120 * (len(parts) - 1))
    room, colours = height - _AROUND_MAP, {"zmin": values.min(), "zmax": values.max()} | colours
    layout: dict[str, Any] = {
        "annotations": [note(f"<b>{heading}</b>", 0, 1)],
        "shapes": [],
        "height": height,
    }
    domains, traces = [[0.0, 1.0]] if len(parts) == 1 else [[90 / room, 1], [0, 26 / room]], []
    for (_, x, y), cells, (low, high), n in zip(parts, boxes, domains, ("", "3"), strict=False):
        grid = CellGrid(labels_of(cells, "_x"), labels_of(cells, "_y"), _WIDTH * span[1], room * (high - low))
        xaxis, yaxis = grid.axes(*("" if n or axis == "dtype" else TITLES.get(axis, axis) for axis in (x, y)))
        if n:
            xaxis["tickfont"] = {"size": 9}
            yaxis |= {"tickvals": [0], "ticktext": ["Other shapes"]}
        layout[f"xaxis{n}"] = xaxis | {"domain": span, "anchor": f"y{n}"}
        layout[f"yaxis{n}"] = yaxis | {"domain": [low, high], "anchor": f"x{n}"}
        layout["shapes"] += grid.outlines(cells, n)
        pair = grid.traces(cells, text, showscale=len(best) > 0 and not n, **colours)
        traces += [trace | {"xaxis": f"x{n}", "yaxis": f"y{n}"} for trace in pair]
    return title, traces, layout


def _parts(rows: pd.DataFrame) -> list[tuple[pd.DataFrame, str, str]]:
    """The rows, `x` and `y` of the map, and of a strip under it for any shapes that would leave it sparse."""
    x, y = size_axes(rows).values()
    if y != "layer" or fullness(rows, x, y) > 0.5:
        return [(rows, x, y)]
    if rows["shape"].nunique() <= _MOST_LISTED:  # Unrelated shapes read better as a list than as a diagonal.
        return [(rows, "dtype", "shape")]
    alone = rows["M"].groupby(values_on(rows, y), observed=True).transform("nunique") <= 2
    if alone.all() or not 0 < rows["shape"][alone].nunique() <= _MOST_LISTED:
        return [(rows, x, y)]
    return [(rows[~alone], x, y), (rows[alone], "shape", "dtype")]


def _what_failed(rows: pd.DataFrame) -> list[str]:
    """Lines that count the failures by status, each with its first reason."""
    failed, skipped = rows[rows["status"].isin(FAILURES)], int((rows["status"] == Status.SKIPPED).sum())
    rest = [f"{skipped:,} of {len(rows):,} were skipped."] * bool(skipped)
    if failed.empty:
        return ["<b>Nothing failed</b>", *rest]
    lines = [f'<b><span style="color:{RED}">{FAILED}</span> {len(failed):,} of {len(rows):,} failed</b>']
    by_status = sorted(failed.groupby("status"), key=lambda pair: -len(pair[1]))
    for status, own in by_status[:_MOST_CAUSES]:
        kernels, shapes = (counted(own[name].nunique(), name) for name in ("kernel", "shape"))
        lines.append(f"{status}: {kernels} on {shapes}")
        reason = textwrap.wrap(own["reason"].iloc[0], 34, max_lines=1, placeholder=" …")
        lines += [f"\u2003<i>{plain(line)}</i>" for line in reason]
    more = ", ".join(f"{len(own):,} {status}" for status, own in by_status[_MOST_CAUSES:])
    return lines + [f"and {more}"] * bool(more)


def _knob_bars(
    own: pd.DataFrame, side: float, domain: list[float], room: float
) -> tuple[list[Any], dict[str, Any], str]:
    """A line for each knob with a dot for each of its values; the axes of those; and their heading."""
    effects, timed = knob_effects(own), bool((own["status"] == Status.OK).any())
    if effects.empty:
        return [], {}, "<b>Which knobs matter</b>"
    spans = effects.groupby("knob")["cost"].agg(["min", "max"])
    knobs = (spans["max"] - spans["min"]).nlargest(_MOST_KNOBS).index.tolist()
    traces = []
    for knob in knobs:
        dots = effects[effects["knob"] == knob].sort_values("cost", kind="stable")
        said = "loses {:.1%}" if timed else "{:.0f} registers in the median"
        ends = [plain(dots["value"].iloc[0]), *[""] * (len(dots) - 2), plain(dots["value"].iloc[-1])]
        traces.append(
            go.Scatter(
                x=dots["cost"].tolist(),
                y=[plain(knob)] * len(dots),
                mode="lines+markers+text",
                line={"color": "rgba(128,128,128,0.35)", "width": 3},
                marker={"color": BLUE, "size": 7},
                text=ends,
                textposition=["top right"] * (len(dots) - 1) + ["middle right"],
                textfont={"size": 10},
                cliponaxis=False,
                hovertext=[
                    f"{plain(knob)} = {plain(dot.value)}: {said.format(dot.cost)}, "
                    f"on {counted(dot.shapes, 'shape')}"
                    for dot in dots.itertuples()
                ],
                hoverinfo="text",
                xaxis="x2",
                yaxis="y2",
            )
        )
    domain = [max(domain[0], 1 - 44 * len(knobs) / room), 1]
    top = effects["cost"].max() or 0.01
    left = side + min(0.22, _CHARACTER * (1 + max(map(len, knobs))) / _WIDTH)  # After the knobs' names.
    xaxis = AXIS | {"domain": [left, 1], "anchor": "y2", "range": [-0.08 * top, 1.3 * top], "zeroline": False}
    yaxis = {"domain": domain, "anchor": "x2", "type": "category", "range": [len(knobs) - 0.5, -0.8]}
    axes = {
        "xaxis2": xaxis | {"tickformat": "~%" if timed else ",", "tickangle": 0, "nticks": 4},
        "yaxis2": yaxis | {"showgrid": False},
    }
    return traces, axes, "<b>Speed lost by fixing a knob</b>" if timed else "<b>Registers by knob</b>"
