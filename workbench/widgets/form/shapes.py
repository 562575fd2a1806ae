"""The shapes to sweep."""

import re
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from workbench.formats.problems import suites
from workbench.model.errors import InputError
from workbench.widgets.parts import Choice, Upload, lines, named, row, shown, watched

_TYPED, _UPLOADED, _GRID = "typed, pasted or a path", "an upload or config.json", "an M x N grid"
_STARTER_SUITES = {"cpu": "small", "gpu": "starter"}
_MOST_IN_A_GRID = 100_000


class ShapesForm(w.VBox):
    def __init__(self, typed: str | None, on_change: Callable[[], None]) -> None:
        self._starts_typed = typed is not None
        self.source = Choice("Shapes", on_change)
        hint = "4096x4096x4096, 16x7168x2048; a pasted table or log; a file's path"
        self.text = watched(w.Textarea(typed or "", placeholder=hint, rows=2), on_change).add_class(
            "gw-typed"
        )
        self.upload, self._uploaded = Upload("Choose a file", on_change).add_class("gw-load-shapes"), w.HTML()
        self.tp = watched(w.BoundedIntText(1, min=1, max=4096, description="TP"), on_change)
        self.tokens = watched(w.Text(description="Tokens", placeholder="a model's M: 1, 16, 256"), on_change)
        self.grid = [
            watched(w.Text(sizes, description=dim), on_change).add_class(f"gw-grid-{dim.lower()}")
            for dim, sizes in (("M", "16, 64, 256, 1024"), ("N", "256, 1024, 4096"), ("K", "1024"))
        ]
        self._boxes = {
            self.text: (_TYPED,),
            row(self.upload, self._uploaded): (_UPLOADED,),
            row(self.tokens, self.tp): (_TYPED, _UPLOADED),
            w.VBox(self.grid): (_GRID,),
        }
        super().__init__([self.source, *self._boxes])

    def adopt(self, kind: str) -> None:
        """For a cpu or a gpu."""
        options = [*((f"suite: {name}", name) for name in suites()), *named([_TYPED, _UPLOADED, _GRID])]
        self.source.offer(options, _TYPED if self._starts_typed else _STARTER_SUITES[kind])
        for box, sources in self._boxes.items():
            shown(box, self.source.value in sources)

    def arguments(self) -> tuple[Any, dict[str, Any]]:
        """For `load_problems`."""
        source = self.source.value
        if source == _GRID:
            ms, ns, ks = (_sizes(box.description, box.value) for box in self.grid)
            if len(ms) * len(ns) * len(ks) > _MOST_IN_A_GRID:
                raise InputError(f"the grid is too large; accepted: at most {_MOST_IN_A_GRID:,} shapes")
            return ",".join(f"{m}x{n}x{k}" for k in ks for n in ns for m in ms), {}
        if source not in (_TYPED, _UPLOADED):
            return source, {}
        model = {"tp": self.tp.value if self.tp.value > 1 else None, "m": self.tokens.value.strip() or None}
        if source == _TYPED:
            if not self.text.value.strip():
                raise InputError("type or paste some shapes")
            return self.text.value, model
        if (path := self.upload.path) is None:
            raise InputError("choose a file: a table of shapes, a log, or a model's config.json")
        self._uploaded.value = lines([path.name])
        return str(path), model


def _sizes(dim: str, text: str) -> list[int]:
    """Such as "1, 8, 64:256:64", where a range has its end in it."""
    sizes: list[int] = []
    for word in re.findall(r"[^\s,;]+", text) or [""]:
        if not re.fullmatch(r"[1-9][0-9]{0,9}((:[1-9][0-9]{0,9}){2})?", word):
            raise InputError(
                f"{dim} cannot be {word!r}; accepted: sizes from 1, and ranges as first:last:step"
            )
        first, *rest = map(int, word.split(":"))
        last, step = rest or (first, 1)
        sizes += range(first, last + 1, step)[: _MOST_IN_A_GRID + 1]
    return sizes
