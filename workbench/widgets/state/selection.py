"""The cell that the Kernel tab shows, and the jobs that were started for it."""

from dataclasses import dataclass, replace

import pandas as pd

from workbench.model import columns
from workbench.model.reading import BASELINE, UNTIMED
from workbench.widgets.state.heatmap import heatmap_view
from workbench.widgets.state.jobs import BackgroundJob
from workbench.widgets.state.sources import ROW, Part


@dataclass(eq=False)
class Selection:
    part: Part
    cell: pd.Series
    listings: BackgroundJob | None = None
    """Its result is the listings by title, and a note. It starts when they are first asked for."""
    counters: BackgroundJob | None = None
    """Its result is the explanation with the profiler's counters. It starts when the user asks for them."""

    @property
    def jobs(self) -> list[BackgroundJob]:
        return [job for job in (self.listings, self.counters) if job]

    def within(self, part: Part) -> "Selection":
        """The same cell among the newer rows of a sweep that has gone on, which may have timed it again."""
        if part is self.part:
            return self
        names = ["kernel", "source_hash", *columns.PROBLEM, *columns.SETTING]
        same = part.rows[(part.rows[names] == self.cell[names]).all(axis=1)]
        return replace(self, part=part, cell=same.iloc[0]) if len(same) else self


def best_of(part: Part, shape: object) -> Selection:
    """The best kernel of the heatmap's shape. The vendor's library comes last."""
    rows, shapes = part.rows, heatmap_view(part, {"shape": shape}).menus.get("shape")
    rows = rows[rows["shape"] == shapes.value] if shapes else rows
    leading = rows.index.isin(part.leaders[ROW]) if part.timed else rows["status"].isin(UNTIMED)
    order = pd.DataFrame({"vendor": rows["family"] == BASELINE, "trailing": ~leading})
    return Selection(part, rows.loc[order.sort_values(list(order), kind="stable").index[0]])
