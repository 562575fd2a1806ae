"""What the tabs have in common."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as w

from workbench.widgets.parts import lines, shown, slug
from workbench.widgets.sources import Shown
from workbench.widgets.tasks import Tasks


class View(w.VBox):
    """Draws in the background, and only while its tab is open."""

    title: str
    code = ""
    """Python that gives what it last drew, from the results `shown`."""

    def __init__(self, tasks: Tasks, children: Sequence[Any]) -> None:
        self.tasks = tasks
        self.shown: Shown | None = None
        self._open = self._stale = False
        self._body, self._empty = (
            w.VBox(children),
            w.HTML(lines(["Nothing to show yet: press Run."], "gw-note")),
        )
        shown(self._body, False)
        super().__init__([tasks.error, self._empty, self._body])
        self.add_class("gw-view").add_class(f"gw-view-{slug(self.title)}")

    def show(self, current: Shown | None) -> None:
        self.shown, self.code = current, ""
        self.refresh()

    def set_open(self, is_open: bool) -> None:
        self._open = is_open
        if self._stale:
            self.refresh()

    def refresh(self) -> None:
        self._stale = not self._open
        if self._open:
            self.tasks.submit("draw", self._draw)

    def draw(self, current: Shown) -> None:
        raise NotImplementedError

    def _draw(self) -> None:
        current = self.shown
        shown(self._empty, current is None)
        shown(self._body, current is not None)
        if current is not None:
            self.draw(current)
