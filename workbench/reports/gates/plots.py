"""The plots that only gates show."""

from itertools import cycle

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.model.reading import BASELINE, FAILURES
from workbench.plots.style import AXIS, BLUE, GREY, ORANGE, category_axis, figure, plain
from workbench.results.labels import shape_labels

_AXIS = AXIS | {"zeroline": False}
_MARKERS = ((BLUE, "circle"), ("#009E73", "square"), ("#CC79A7", "diamond"), ("#E69F00", "triangle-up"))


def errors(cells: pd.DataFrame) -> go.Figure:
    """Each kernel's error on each shape. A logarithmic axis has no place for an exact answer."""
    rows = cells[cells["error"].between(0, float("inf"), inclusive="neither")]
    rows = rows.assign(shape=shape_labels(rows))
    failed, vendor = rows["status"].isin(FAILURES), rows["family"] == BASELINE
    series = [
        (f"{family} {dtype}", group, {"color": colour, "symbol": symbol, "size": 8, "opacity": 0.7})
        for ((family, dtype), group), (colour, symbol) in zip(
            rows[~failed & ~vendor].groupby(["family", "dtype"]), cycle(_MARKERS)
        )
    ]
    series.append((BASELINE, rows[~failed & vendor], {"color": GREY, "symbol": "circle-open", "size": 13}))
    series.append(("failed", rows[failed], {"color": ORANGE, "symbol": "x", "size": 11}))
    powers = np.log10(rows["error"].astype(float))
    decades = [np.floor(powers.min()) - 0.1, np.ceil(powers.max()) + 0.1] if len(rows) else None
    return figure(
        [
            _marks(name, group["shape"], group["error"], group, marker)
            for name, group, marker in series
            if len(group)
        ],
        "Error of each kernel",
        "The largest deviation over the largest reference value. Exact answers and NaNs are not drawn",
        xaxis=category_axis("M x N x K") | {"categoryarray": rows["shape"].unique().tolist()},
        yaxis=_AXIS | {"type": "log", "tickformat": ".0e", "dtick": 1, "range": decades},
        showlegend=True,
        height=380,
    )


def registers(builds: pd.DataFrame) -> go.Figure:
    """Each build's registers against the baseline's."""
    worse = builds["spill_bytes"] > builds["spill_bytes_old"]
    series = [
        ("no new spills", builds[~worse], {"color": BLUE, "size": 8, "opacity": 0.7}),
        ("new spills", builds[worse], {"color": ORANGE, "symbol": "x", "size": 11}),
    ]
    top = 1.05 * builds[["registers_old", "registers"]].max(axis=None)
    return figure(
        [
            _marks(name, rows["registers_old"], rows["registers"], rows, mark)
            for name, rows, mark in series
            if len(rows)
        ],
        "Registers of each build",
        "Those on the line have as many as before",
        xaxis=_AXIS | {"title": {"text": "Baseline"}},
        yaxis=_AXIS | {"title": {"text": "Now"}},
        shapes=[
            {"type": "line", "x0": 0, "y0": 0, "x1": top, "y1": top, "line": {"color": GREY, "width": 1}}
        ],
        showlegend=True,
        height=420,
    )


def _marks(name: str, x: pd.Series, y: pd.Series, rows: pd.DataFrame, marker: object) -> go.Scatter:
    return go.Scatter(
        x=x.tolist(),
        y=y.tolist(),
        name=plain(name),
        mode="markers",
        marker=marker,
        hovertext=list(map(plain, rows["kernel"])),
        hoverinfo="x+y+text",
    )
