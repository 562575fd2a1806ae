"""The look that all plots share."""

import html
import textwrap
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from workbench.model.reading import BASELINE, device_in_words
from workbench.results.caveats import baseline_jobs, earlier_kernels, job_name, was_interpreted
from workbench.results.labels import kind_labels

GREY = "#808080"
"""Readable on a light page and on a dark one."""
BLUE, ORANGE = "#0072B2", "#D55E00"
"""These two can be told apart with every common kind of colour blindness."""
RED = "#D1242F"
"""For failures alone. White text on it is readable."""
GRID = "rgba(128,128,128,0.2)"
AXIS: dict[str, Any] = {"automargin": True, "gridcolor": GRID}
COLOURBAR: dict[str, Any] = {
    "thickness": 10,
    "outlinewidth": 0,
    "xpad": 6,
    "ypad": 0,
    "tickfont": {"size": 11},
}
LEGEND_BELOW = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"}
HEIGHT = 460
"""A figure's height in pixels, unless its rows need more. With a toolbar, it fits a laptop's screen."""
CHARACTER_EM = 0.64
"""About the width of a character, as a share of the font's size."""
TOOLS = {
    "aiter": "AITER",
    "ck": "CK",
    "ckprofiler": "ckProfiler",
    "cutlass": "CUTLASS",
    "inductor": "Inductor",
}
TOOLS |= {"hipblaslt": "hipBLASLt", "rocblas": "rocBLAS", "tunableop": "TunableOp"}
"""The tool that an imported family's rows come from."""

_MOST_LABELS = 60
_TITLE_CHARACTERS, _SUBTITLE_CHARACTERS = 100, 135


def figure(traces: list[Any], title: str, subtitle: str, **layout: Any) -> go.Figure:
    """A figure with no background, so that it suits a light page and a dark one. The titles get escaped."""
    lines = textwrap.wrap(subtitle, _SUBTITLE_CHARACTERS)
    top = 50 + 16 * len(lines) + 20 * bool(layout.get("annotations"))
    return go.Figure(
        traces,
        {
            "template": "none",
            "autotypenumbers": "strict",  # Or "64" lands on a linear axis when a live plot gets new data.
            "title": {
                "text": plain(shortened(title, _TITLE_CHARACTERS)),
                "subtitle": {"text": "<br>".join(map(plain, lines)), "font": {"size": 12}},
                "font": {"size": 15},
                **{"x": 0.01, "xanchor": "left", "y": 1, "yanchor": "top", "pad": {"t": 12}},
            },
            "font": {"color": GREY, "family": "system-ui, sans-serif", "size": 12},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "margin": {"l": 10, "r": 10, "t": top, "b": 10},
            "modebar": {"bgcolor": "rgba(0,0,0,0)", "color": GREY, "remove": ["sendChartToCloud"]},
            **layout,
        },
    )


def empty(title: str, subtitle: str, why: str) -> go.Figure:
    """A figure that says why it has nothing to show, in place of bare axes."""
    hidden = {"visible": False}
    said = note(plain(why), 0.5, 0.5, "center") | {"font": {"size": 14}}
    return figure([], title, subtitle, xaxis=hidden, yaxis=hidden, annotations=[said], height=200)


def note(markup: str, x: float, y: float, align: str = "left") -> dict[str, Any]:
    """Text that stands on a point, given as shares of the plot's width and height."""
    place = {"x": x, "y": y, "xref": "paper", "yref": "paper", "xanchor": align, "yanchor": "bottom"}
    return place | {"text": markup, "align": align, "showarrow": False}


def category_axis(title: str) -> dict[str, Any]:
    # With no standoff, a live plot leaves the title where the last figure's labels had put it.
    return AXIS | {"title": {"text": plain(title), "standoff": 8}, "type": "category", "showgrid": False}


def speedup_bars(
    rows: pd.DataFrame, colours: list[str], details: list[str], order: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A bar for each row's `shape` from 1 to its `speedup`, and the layout. `details` are escaped already."""
    hover = [
        f"{shape}: {speedup:.3f}x<br>{detail}"
        for shape, speedup, detail in zip(rows["shape"], rows["speedup"], details, strict=True)
    ]
    labels, shared = _without_shared_phrases(rows)
    bars = {"type": "bar", "x": labels, "y": (rows["speedup"] - 1).tolist(), "base": 1}
    labelled = len(rows) <= _MOST_LABELS
    return bars | {"marker": {"color": colours}, "hovertext": hover, "hoverinfo": "text"}, {
        "xaxis": category_axis(("M x N x K" if labelled else order) + shared) | {"showticklabels": labelled},
        "yaxis": AXIS | {"ticksuffix": "x"},
        "shapes": [{"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": 1, "y1": 1, "line_color": GREY}],
        "height": HEIGHT,
    }


def _without_shared_phrases(rows: pd.DataFrame) -> tuple[list[str], str]:
    """Shorter labels for the rows' shapes, and what all of them had in brackets, for the axis's title."""

    def bracketed(phrases: list[str]) -> str:
        return f" ({', '.join(phrases)})" if any(phrases) else ""

    kinds = [kind.split(", ") for kind in kind_labels(rows)]
    shared = [phrase for kind in kinds[:1] for phrase in kind if all(phrase in other for other in kinds)]
    labels = [
        str(shape).partition(" (")[0] + bracketed([phrase for phrase in kind if phrase not in shared])
        for shape, kind in zip(rows["shape"], kinds, strict=True)
    ]
    return labels, bracketed(shared)


def number(value: float) -> str:
    """Three significant digits, or a whole number from 100 up."""
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:#.3g}"


def shortened(text: str, most: int) -> str:
    """Cuts the middle out of a long text, since the names of kernels and of files differ at both ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) :]}"


def plain(text: object) -> str:
    """Escapes text for a label, in which plotly would read a subset of HTML."""
    return html.escape(str(text), quote=False)


def provenance(rows: pd.DataFrame) -> str:
    """Where the numbers come from, in a few words."""
    if rows.empty:
        return ""
    first = rows.iloc[0]
    dtypes = ", ".join(rows["dtype"].unique())
    if was_interpreted(rows.head(1)).item():
        return f"{dtypes}, checked in Triton's interpreter"
    if not first["device"]:
        return f"{dtypes}, compiled only for {', '.join(rows['arch'].unique())}"
    origins, devices = " and ".join(rows["origin"].unique()), ", ".join(rows["device"].unique())
    text = f"{dtypes}, {origins} on {devices}"
    if origins == "imported":
        names = TOOLS | {"ck_tile_mx": TOOLS["ck"]}
        tools = {names.get(name, name) for name in set(rows["family"].unique()) - {BASELINE, "imported"}}
        source = f" from {' and '.join(sorted(tools))}" * bool(tools)
        text = f"{dtypes}, imported{source}, timed on {device_in_words(devices)}"
    if origins == "recorded":
        text += f", {rows['time'].max():%Y-%m-%d}" + ", with earlier kernels" * bool(earlier_kernels(rows))
    if jobs := baseline_jobs(rows):
        named = "; ".join(dict.fromkeys(map(job_name, jobs)))
        timed = rows["baseline_job"][rows["speedup"].notna()]
        text += f". {'In part, the' if (timed == '').any() else 'The'} baseline is another job: {named}"
    return text
