"""Plots with one mark for each problem."""

from typing import Any

import plotly.graph_objects as go

from workbench.plots.selection import select_rows
from workbench.plots.style import BLUE, GREY, ORANGE, category_axis, figure, plain, provenance
from workbench.results.winners import geometric_mean, winners


def speedups(data: Any, **filters: Any) -> go.Figure:
    """Each problem's best kernel against the vendor's library, as bars that start at 1."""
    rows = select_rows(data, filters)
    best = winners(rows, with_baseline=False).dropna(subset="speedup")
    bars = go.Bar(
        x=best["shape"].tolist(),
        y=(best["speedup"] - 1).tolist(),
        base=1,
        marker_color=[BLUE if speedup >= 1 else ORANGE for speedup in best["speedup"]],
        hovertext=[f"{row.shape}: {row.speedup:.3f}x<br>{plain(row.kernel)}" for row in best.itertuples()],
        hoverinfo="text",
    )
    mean = f": geometric mean {geometric_mean(best['speedup']):.3f}x" if len(best) else ""
    return figure(
        [bars],
        f"Speedup over the vendor library{mean}",
        provenance(rows),
        xaxis=category_axis("M x N x K"),
        yaxis={"ticksuffix": "x", "automargin": True, "gridcolor": "rgba(128,128,128,0.2)"},
        shapes=[{"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": 1, "y1": 1, "line_color": GREY}],
        height=420,
    )
