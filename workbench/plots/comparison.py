"""The plot of a comparison."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.model.errors import InputError, unknown
from workbench.model.reading import BASELINE
from workbench.plots.style import AXIS, BLUE, GREY, GRID, HEIGHT, LEGEND_BELOW, ORANGE, empty, figure, plain
from workbench.results.labels import shape_labels
from workbench.results.verdicts import COMPILE_THRESHOLD, Verdict

_MARKERS = {
    Verdict.SAME: {"color": GREY, "symbol": "circle", "size": 6},
    Verdict.AMBIGUOUS: {"color": GREY, "symbol": "circle-open", "size": 7},
    Verdict.FASTER: {"color": BLUE, "symbol": "triangle-down", "size": 10},
    Verdict.SLOWER: {"color": ORANGE, "symbol": "triangle-up", "size": 10},
}
_COLUMNS = {
    "run": {"old_us": "old", "new_us": "new"},
    "compile": {"old_compile_s": "old", "new_compile_s": "new"}
    | {f"compile_{name}": name for name in ("verdict", "change", "margin")},
}
_MOST_MARKS = 3000
"""The most points of one verdict that are drawn. More would slow the browser down."""
_MOST_ERROR_BARS = 100


def changes(data: Any, time: str | None = None) -> go.Figure:
    """Each cell's change of time over its old time, marked by verdict. The band is the threshold.

    Args:
        data: What `compare` gave, or its `df`.
        time: "run" or "compile". By default "run", unless the kernels were only compiled.
    """
    cells = getattr(data, "df", data)
    if not isinstance(cells, pd.DataFrame) or "verdict" not in cells:
        raise InputError("changes() plots what compare() gives, or its df")
    if time is None:
        time = "compile" if cells["compile_change"].count() and not cells["change"].count() else "run"
    if time not in _COLUMNS:
        raise unknown("time", time, _COLUMNS)
    if (cells["family"] != BASELINE).any():
        cells = cells[cells["family"] != BASELINE]
    names, running = _COLUMNS[time], time == "run"
    rows = cells.drop(columns=list(names.values()), errors="ignore").rename(columns=names)
    rows = rows.assign(label=rows["kernel"] + (" on " + shape_labels(rows) if running else ""))
    rows = rows if running else rows.drop_duplicates(["kernel", "old", "new"])
    unit, limit = ("\u00b5s", getattr(data, "threshold", None)) if running else ("s", COMPILE_THRESHOLD)

    counts = rows["verdict"].value_counts()
    undrawn = [
        f"{counts[name]:,} {name}" for name in map(str, Verdict) if name in counts and name not in _MARKERS
    ]
    remarks = [f"The band is the threshold of {limit * 100:g}%"] if limit else []
    remarks += [f"Not drawn: {', '.join(undrawn)}"] if undrawn else []
    band = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "fillcolor": GRID, "line_width": 0}
    if not rows["change"].count():
        why = f"No {'cell' if running else 'build'} was timed in both, so there is no change to draw."
        return empty(f"Change of {time} time", ". ".join(remarks[bool(limit) :]), why)
    bars = bool(rows["change"].count() <= _MOST_ERROR_BARS)
    return figure(
        [_marks(rows[rows["verdict"] == name], name, unit, bars) for name in _MARKERS if name in counts],
        f"Change of {time} time",
        ". ".join(remarks),
        xaxis=AXIS | {"title": {"text": f"Old time ({unit})"}, "type": "log"} | _ticks(rows["old"]),
        yaxis=AXIS | {"tickformat": "+~%", "zerolinecolor": GREY} | _change_axis(rows["change"], limit or 0),
        shapes=[band | {"y0": 1 / (1 + limit) - 1, "y1": limit, "layer": "below"}] if limit else [],
        showlegend=True,
        legend=LEGEND_BELOW | {"traceorder": "reversed"},
        height=HEIGHT,
    )


def _change_axis(change: pd.Series, limit: float) -> dict[str, Any]:
    """The range follows the marks and the band. A wide margin runs off the plot, and does not squash them."""
    low, high = min(change.min(), -limit), max(change.max(), limit)
    room = max(0.15 * (high - low), 0.01)
    return {
        "range": [max(low - room, -1), high + room],
        "title": {"text": "Change of time (lower is faster)"},
    }


def _ticks(times: pd.Series) -> dict[str, Any]:
    """Ticks for a logarithmic axis. On a short one, plotly's own are crowded and sit at two heights."""
    span = times.max() / times.min()
    steps = (1,) if span > 1000 else (1, 2, 5) if span > 8 else ()
    values = [step * 10.0**power for power in range(-3, 10) for step in steps]
    return {"tickformat": ",~g", "tickvals": values or None}


def _marks(every: pd.DataFrame, verdict: Verdict, unit: str, error_bars: bool) -> go.Scatter:
    rows = every.iloc[:: -(-len(every) // _MOST_MARKS)]
    count = f"{len(rows):,} of {len(every):,} drawn" if len(rows) < len(every) else f"{len(every):,}"
    # A margin is a logarithm, so a time's interval never reaches below zero, which is a change of -100%.
    low, high = ((1 + rows["change"]) * np.exp(sign * rows["margin"]) - 1 for sign in (-1, 1))
    spread = {"array": (high - rows["change"]).tolist(), "arrayminus": (rows["change"] - low).tolist()}
    return go.Scatter(
        x=rows["old"].tolist(),
        y=rows["change"].tolist(),
        name=f"{verdict} ({count})",
        mode="markers",
        marker=_MARKERS[verdict],
        error_y=spread | {"color": "rgba(128,128,128,0.5)", "thickness": 1, "width": 0}
        if error_bars
        else None,
        hovertext=[
            f"{plain(row.label)}<br>{row.old:.4g} to {row.new:.4g} {unit}: "
            f"{row.change:+.1%}, within {row.low:+.1%} to {row.high:+.1%}"
            for row in rows.assign(low=low, high=high).itertuples()
        ],
        hoverinfo="text",
    )
