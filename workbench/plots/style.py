"""The look that all plots share."""

import html
from typing import Any

import pandas as pd
import plotly.graph_objects as go

GREY = "#808080"
"""Readable on a light page and on a dark one."""
BLUE, ORANGE = "#0072B2", "#D55E00"
"""Told apart with every common kind of colour blindness."""


def figure(traces: list[Any], title: str, subtitle: str, **layout: Any) -> go.Figure:
    return go.Figure(
        traces,
        {
            "template": "none",
            "autotypenumbers": "strict",  # Or "64" lands on a linear axis when a live plot gets new data.
            "title": {
                "text": plain(title),
                "subtitle": {"text": plain(subtitle)},
                "font": {"size": 15},
                "x": 0.01,
                "xanchor": "left",
            },
            "font": {"color": GREY, "family": "system-ui, sans-serif", "size": 12},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "margin": {"l": 10, "r": 10, "t": 70, "b": 10},
            "modebar": {"bgcolor": "rgba(0,0,0,0)", "color": GREY, "remove": ["sendChartToCloud"]},
            **layout,
        },
    )


def category_axis(title: str) -> dict[str, Any]:
    return {"title": {"text": plain(title)}, "type": "category", "showgrid": False, "automargin": True}


def plain(text: object) -> str:
    """Plotly reads a subset of HTML in every label."""
    return html.escape(str(text), quote=False)


def provenance(rows: pd.DataFrame) -> str:
    """Where the numbers come from, in a few words."""
    if rows.empty:
        return ""
    first = rows.iloc[0]
    dtypes = ", ".join(rows["dtype"].unique())
    if not first["device"]:
        return f"{dtypes}, compiled only for {', '.join(rows['arch'].unique())}"
    return f"{dtypes}, {' and '.join(rows['origin'].unique())} on {', '.join(rows['device'].unique())}"
