"""Draws cells as a grid of coloured, labelled boxes. The heatmaps and the overview share it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench.model.reading import FAILURES, Stage, Status
from workbench.plots.axes import NO_VALUE, axis_order
from workbench.plots.cells import FAILED, SHOWN, hover_text
from workbench.plots.style import CHARACTER_EM, RED, category_axis, plain, shortened

_BLANKS = [[0, "rgba(128,128,128,0.12)"], [1, RED]]
"""The colours of a skipped cell and of a failed one."""
_SMALLEST_FONT, _LARGEST_FONT = 8, 14
_LONGEST_TICK = 44

_Cell = dict[Any, Any]


@dataclass(frozen=True)
class CellGrid:
    """The columns and rows of a grid, and the room in pixels that it can count on."""

    xs: Sequence[Any]
    ys: Sequence[Any]
    width: float
    height: float

    def traces(
        self, cells: pd.DataFrame, text: Callable[[float], str], bold_finals: bool = False, **colours: Any
    ) -> list[dict[str, Any]]:
        """Two heatmaps: the cells with no value, then all cells. `customdata` is each one's index label.

        `cells` is as `best_per_cell` gives it. `text` formats a value, and `colours` go to the second trace.
        """
        fields = ["_x", "_y", "_value", "_mark", "_failures", *SHOWN]
        found = {(c["_x"], c["_y"]): c for c in cells[fields].assign(_row=cells.index).to_dict("records")}
        valued = {place: cell for place, cell in found.items() if pd.notna(cell["_value"])}
        blank = {place: cell for place, cell in found.items() if place not in valued}

        def each(among: dict[Any, _Cell], entry: Callable[[_Cell], Any], missing: Any = None) -> list[Any]:
            return [[entry(among[x, y]) if (x, y) in among else missing for x in self.xs] for y in self.ys]

        def marks(cell: _Cell) -> str:
            return str(cell["_mark"]) + FAILED * bool(cell["_failures"])

        # Numbers that would run together are left to the hover text. The marks always show.
        size = self._font_size(len(text(c["_value"])) + 1.4 * len(marks(c)) for c in valued.values())

        def label(cell: _Cell) -> str:
            shown = text(cell["_value"]) * bool(size) + marks(cell)
            return f"<b>{shown}</b>" if size and bold_finals and cell["stage"] == Stage.FINAL else shown

        small = min(11, self._font_size([len(Status.SKIPPED)]))

        def blank_label(cell: _Cell) -> str:
            status = NO_VALUE if cell["status"] == Status.OK else str(cell["status"])
            fits = small and self._font_size([len(status)]) >= small
            if status in FAILURES:
                return f'<span style="color:white">{status if fits else FAILED}</span>'
            return status if fits else NO_VALUE

        shared = {"type": "heatmap", "x": list(map(plain, self.xs)), "y": list(map(plain, self.ys))}
        gap = 2 if min(self.width / max(1, len(self.xs)), self.height / max(1, len(self.ys))) > 16 else 1
        shared |= {"xgap": gap, "ygap": gap, "texttemplate": "%{text}"}  # type: ignore[dict-item]
        blanks = {
            "z": each(blank, lambda cell: int(cell["status"] in FAILURES)),
            "text": each(blank, blank_label, ""),
            "textfont": {"color": "#808080", "size": small or 9},
            **{"colorscale": _BLANKS, "zmin": 0, "zmax": 1, "showscale": False, "hoverinfo": "skip"},
        }
        values = {
            "z": each(valued, lambda cell: cell["_value"]),
            "text": each(valued, label, ""),
            "textfont": {"size": size or 9},
            "hovertext": each(found, hover_text, ""),
            "customdata": each(found, lambda cell: cell["_row"]),
            **{"hoverinfo": "text", "hoverongaps": True, "hoverlabel": {"align": "left"}},
        }
        return [shared | blanks, shared | values | colours]

    def outlines(self, cells: pd.DataFrame, suffix: str = "") -> list[dict[str, Any]]:
        """A red frame for each cell that has a value and a failure. `suffix` is the number of the axes."""
        mixed = cells[cells["_value"].notna() & cells["_failures"].map(bool).astype(bool)]
        corners = zip(map(self.xs.index, mixed["_x"]), map(self.ys.index, mixed["_y"]), strict=True)
        path = "".join(f"M{x - 0.48},{y - 0.46}H{x + 0.48}V{y + 0.46}H{x - 0.48}Z" for x, y in corners)
        frame = {"type": "path", "path": path, "line": {"color": RED, "width": 2.5}}
        return [frame | {"xref": f"x{suffix}", "yref": f"y{suffix}"}] if path else []

    def axes(self, x_title: str, y_title: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Labels shrink before plotly slants them, and every row keeps its own."""
        longest = max((len(str(x)) for x in self.xs), default=1)
        across = self.width / max(1, len(self.xs)) // (CHARACTER_EM * max(1, longest))
        down = 0.8 * self.height // max(1, len(self.ys)) - 2
        return (
            _axis(x_title, self.xs, min(12, max(10, across))),
            _axis(y_title, self.ys, min(12, max(8, down))) | {"dtick": 1},
        )

    def _font_size(self, lengths: Iterable[float]) -> int:
        """A size at which texts of these lengths fit a cell, or 0 if that would be too small to read.

        Plotly's automatic size counts the markup as text.
        """
        wide = (self.width / max(1, len(self.xs)) - 2) / (CHARACTER_EM * max(lengths, default=1))
        size = int(min(_LARGEST_FONT, wide, self.height / max(1, len(self.ys)) - 3))
        return size if size >= _SMALLEST_FONT else 0


def labels_of(cells: pd.DataFrame, axis: str) -> list[Any]:
    """The values that these cells have in `_x`, `_y` or `_facet`, in the order of an axis."""
    return sorted(set(cells[axis]), key=axis_order)


def _axis(title: str, labels: Sequence[Any], size: float) -> dict[str, Any]:
    axis = category_axis(title) | {"tickfont": {"size": size}, "zeroline": False}
    names = list(map(str, labels))
    if any(len(name) > _LONGEST_TICK for name in names):
        short = [shortened(name, _LONGEST_TICK) for name in names]
        axis |= {"tickvals": list(map(plain, names)), "ticktext": list(map(plain, short))}
    return axis
