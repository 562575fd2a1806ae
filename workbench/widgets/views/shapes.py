"""The Shapes tab: each shape's winner."""

import ipywidgets as w

from workbench import plots
from workbench.model.reading import BASELINE, Stage
from workbench.widgets.browser import Plot
from workbench.widgets.code import Name, call
from workbench.widgets.parts import Choice, formatted, lines, row, table
from workbench.widgets.sources import Shown
from workbench.widgets.tasks import Tasks
from workbench.widgets.views.view import View

_PLOT_HEIGHT = 310


class ShapesView(View):
    title = "Shapes"

    def __init__(self) -> None:
        self.kind = Choice(
            "Plot", self.refresh, [("Speedup over the vendor", "speedups"), ("Roofline", "roofline")]
        )
        self.plot, self.winners = Plot(), w.HTML().add_class("gw-winners")
        super().__init__(Tasks(), [row(self.kind), self.plot, self.winners])

    def draw(self, current: Shown) -> None:
        best = current.leaders[current.leaders["family"] != BASELINE]
        self.code = call(f"workbench.plots.{self.kind.value}", Name("shown"), **current.filters)
        self.plot.show(getattr(plots, self.kind.value)(current.leaders) if len(best) else None, _PLOT_HEIGHT)
        screened = (best["stage"] != Stage.FINAL) & (best["origin"] != "imported")
        self.winners.value = table(
            {
                "Shape": best["shape"].tolist(),
                "µs": formatted(best["latency_us"], "{:,.2f}"),
                "TFLOPS": formatted(best["tflops"], "{:.3g}"),
                "Vendor's µs": formatted(best["baseline_us"], "{:,.2f}"),
                "Speedup": formatted(best["speedup"], "{:.3f}x"),
                "Best kernel": best["kernel"].mask(screened, "provisional: " + best["kernel"]).tolist(),
            }
        ) or lines(["No kernel was timed here, so there is no winner."], "gw-note")
