"""The heatmap and the table of winners."""

import threading
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import anywidget
import ipywidgets as w
import pandas as pd
import plotly.graph_objects as go

from workbench.model.reading import BASELINE, Stage, Status
from workbench.plots.grid import METRICS, PROBLEM_AXES, axis_choices, default_axes, heatmap
from workbench.plots.style import category_axis, figure
from workbench.results.digest import shape_labels
from workbench.results.results import Results

_COMPACT = {"style": {"description_width": "initial"}, "layout": {"width": "auto"}}
_PLOT_HEIGHT = 400


class _Refit(anywidget.AnyWidget):
    _esm = files("workbench.widgets").joinpath("refit.js").read_text()


class ResultsView(w.VBox):
    """One FigureWidget, updated in place: each new one costs megabytes and seconds."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.results: Results | None = None
        self._lock = threading.RLock()
        self._offering = False
        self.shape, self.value, self.y, self.x = (
            w.Dropdown(description=name, **_COMPACT) for name in ("Shape", "Show", "Rows", "Columns")
        )
        for control in (self.shape, self.value, self.y, self.x):
            control.observe(lambda change: None if self._offering else on_change(), "value")
        hidden = category_axis("") | {"visible": False}
        empty = figure(
            [go.Heatmap(), go.Heatmap()], "Press Run to fill the heatmap", "", xaxis=hidden, yaxis=hidden
        )
        self.plot = go.FigureWidget(empty.update_layout(height=_PLOT_HEIGHT, autosize=True))
        self.plot._config |= {"responsive": True, "displaylogo": False, "showSendToCloud": False}
        self._frame = w.VBox([self.plot, _Refit()], layout={"height": f"{_PLOT_HEIGHT}px"}).add_class(
            "gw-plot"
        )
        self.winners = w.HTML().add_class("gw-winners")
        choices = w.HBox([self.shape, self.value, self.y, self.x]).add_class("gw-row")
        super().__init__([choices, self._frame, self.winners])

    def show(self, results: Results) -> None:
        if results.df.empty:
            return
        with self._lock:
            self.results, rows = results, results.df
            timed = (rows["status"] != Status.COMPILED).all()
            metrics = [
                name
                for name, metric in METRICS.items()
                if rows[name].notna().any() or (metric.timed and timed)
            ]
            axes, defaults = axis_choices(rows), default_axes(rows)
            shapes = shape_labels(rows).unique()
            self._offering = True
            try:
                _offer(self.shape, [(shape, shape) for shape in shapes], _first_tried(rows))
                _offer(self.value, [(METRICS[name].label, name) for name in metrics or METRICS], None)
                _offer(self.y, [(axis, axis) for axis in axes], defaults[0])
                _offer(self.x, [(axis, axis) for axis in axes], defaults[1])
            finally:
                self._offering = False
            self.winners.value = _winners_table(results.best(vendor=False))
            self.redraw()

    def redraw(self) -> None:
        with self._lock:
            if self.results is None:
                return
            x, y = self.x.value, self.y.value
            self.shape.disabled = x in PROBLEM_AXES[:4] or y in PROBLEM_AXES[:4]
            filters = {} if self.shape.disabled else {"shape": self.shape.value}
            drawn = heatmap(self.results, x, y, self.value.value, **filters)
            with self.plot.batch_update():
                for shown, trace in zip(self.plot.data, drawn.data, strict=True):
                    shown.update(trace, overwrite=True)
                self.plot.layout.update(drawn.layout, height=max(_PLOT_HEIGHT, drawn.layout.height))
                self.plot.layout.xaxis.visible = self.plot.layout.yaxis.visible = True
            self._frame.layout.height = f"{max(_PLOT_HEIGHT, drawn.layout.height)}px"
            self.plot._repr_mimebundle_()  # Refreshes the state that a reloaded page starts from.


def _offer(dropdown: w.Dropdown, options: Sequence[tuple[str, Any]], default: Any) -> None:
    """Keeps what the user chose. A default is chosen anew, since better ones appear as rows arrive."""
    values = [value for _, value in options]
    untouched = dropdown.value == getattr(dropdown, "defaulted_to", None)
    wanted = dropdown.value if dropdown.value in values and not untouched else None
    if tuple(options) != dropdown.options:
        dropdown.options = options
    if wanted is None:
        wanted = dropdown.defaulted_to = values[0] if default is None else default
    dropdown.value = wanted


def _first_tried(rows: pd.DataFrame) -> str:
    """The shape that fills first. Skipped rows are stored before any is measured."""
    tried = rows[(rows["status"] != Status.SKIPPED) & (rows["family"] != BASELINE)]
    return shape_labels((tried if len(tried) else rows).nsmallest(1, "time")).item()


def _winners_table(best: pd.DataFrame) -> str:
    if best.empty:
        return ""
    table = pd.DataFrame(
        {
            "Shape": shape_labels(best),
            "TFLOPS": best["tflops"].map("{:.3g}".format),
            "Vendor": (best["tflops"] / best["speedup"]).map("{:.3g}".format, na_action="ignore"),
            "Speedup": best["speedup"].map("{:.3f}x".format, na_action="ignore"),
            "Best kernel": best["kernel"].where(
                best["stage"] == Stage.FINAL, "provisional: " + best["kernel"]
            ),
        }
    )
    with pd.option_context("display.max_colwidth", None):
        return table.to_html(index=False, border=0, na_rep="")
