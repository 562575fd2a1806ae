"""The samples behind one cell's times."""

import pandas as pd
import plotly.graph_objects as go

from workbench.model.reading import Stage
from workbench.plots.style import BLUE, GREY, GRID, category_axis, figure


def samples(readings: pd.DataFrame) -> go.Figure:
    """Each reading's samples, and their median. `readings` has `run`, `stage` and `samples_us`."""
    traces = [
        {
            "type": "box",
            "y": reading.samples_us,
            "name": f"run {reading.run}<br>{reading.stage}",
            **{
                "boxpoints": "all",
                "pointpos": 0,
                "jitter": 0.6,
                "fillcolor": "rgba(0,0,0,0)",
                "hoverinfo": "y",
            },
            "marker": {"color": BLUE if reading.stage == Stage.FINAL else GREY, "size": 6},
            "line": {"width": 1},
        }
        for reading in readings.itertuples()
    ]
    latency = {"title": {"text": "µs for a launch"}, "automargin": True, "gridcolor": GRID}
    return figure(
        traces, "Timing samples", "", xaxis=category_axis(""), yaxis=latency, showlegend=False, height=300
    )
