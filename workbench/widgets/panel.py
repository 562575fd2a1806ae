"""The panel: choose a sweep, run it, watch the heatmap fill, save the winners."""

import html
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import ipywidgets as w

from workbench.engine.cells import Settings
from workbench.model.errors import WorkbenchError
from workbench.results.results import Results, store_path
from workbench.widgets.background import BackgroundSweep
from workbench.widgets.form import SweepForm
from workbench.widgets.view import ResultsView
from workbench.workflows.execution import Execution
from workbench.workflows.progress import Progress
from workbench.workflows.sweep import describe
from workbench.workflows.target import choose_target


class Workbench:
    """The JupyterLab panel. It shows when it is a cell's last expression.

    Args:
        family: The family to start with, or a kernel file. None is the best that runs here.
        arch: The architecture. If no device here has it, Run only compiles.
        problems: What the Shapes box starts with: typed shapes, a suite or a file.
        db: The result store. None is the user's own.
    """

    def __init__(
        self,
        *,
        family: str | os.PathLike[str] | None = None,
        arch: str | None = None,
        problems: str | os.PathLike[str] | None = None,
        db: str | os.PathLike[str] | None = None,
    ) -> None:
        self._store = store_path(db)
        self._sweep: BackgroundSweep | None = None
        target = choose_target(family, arch, compile_only=False)
        self._form = SweepForm(
            target, family, None if problems is None else os.fspath(problems), self._preview
        )
        self._view = ResultsView(self._redraw)
        self._plan_line, self._status, self._error = (
            w.HTML().add_class(f"gw-{name}") for name in ("plan", "status", "error")
        )
        self._run = _button("Run", self._start, button_style="primary", icon="play")
        self._cancel = _button("Cancel", self._stop, disabled=True)
        self._save = _button("Save best", self._save_best, disabled=True)
        self._bar = w.FloatProgress(max=1, layout={"width": "auto", "visibility": "hidden"})
        self._form.family.observe(self._change_family, "value")

        style = files("workbench.widgets").joinpath("panel.css").read_text()
        heading = w.HTML(f"<style>{style}</style>", layout={"display": "none"})
        buttons = w.HBox([self._run, self._cancel, self._save])
        left = w.VBox([heading, self._form, self._plan_line, buttons, self._bar, self._status, self._error])
        self._box = w.HBox([left.add_class("gw-left"), self._view.add_class("gw-right")]).add_class(
            "gw-panel"
        )
        self._preview()

    @property
    def results(self) -> Results | None:
        """What the panel shows: its last run, as far as that has come."""
        return self._view.results

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self._box._repr_mimebundle_(**options) | {
            "text/plain": "The GEMM Workbench panel; run this in JupyterLab"
        }

    def _change_family(self, change: Any) -> None:
        self._run.disabled = True
        with self._errors_shown():
            self._form.reload_family()
            self._preview()

    def _preview(self) -> None:
        self._plan_line.value, self._run.disabled = "", True
        with self._errors_shown():
            self._plan_line.value = html.escape(describe(self._form.plan()))
            self._run.disabled = self._sweep is not None

    def _redraw(self) -> None:
        with self._errors_shown():
            self._view.redraw()

    def _start(self, button: w.Button) -> None:
        if self._sweep is not None:
            return
        with self._errors_shown():
            self._form.reload_family()
            plan = self._form.plan()
            execution = Execution(
                plan, Settings(plan.target.arch, plan.target.device), self._store, fresh=False
            )
            self._sweep = BackgroundSweep(execution, self._show_progress, self._show_rows, self._end)
            self._run.disabled, self._cancel.disabled = True, False
            self._bar.value, self._bar.layout.visibility, self._status.value = 0, "visible", "Starting"
            self._sweep.start()

    def _stop(self, button: w.Button) -> None:
        if self._sweep is not None:
            self._sweep.cancel()

    def _show_progress(self, progress: Progress) -> None:
        self._bar.value = progress.done / max(progress.cells, 1)
        self._status.value = html.escape(
            ", ".join(filter(None, [f"{progress.done:,} of {progress.cells:,} cells", str(progress)]))
        )

    def _show_rows(self, run: int) -> None:
        self._last = Results(self._store, run)
        with self._errors_shown(clear=False):  # A view that cannot be drawn is no reason to stop measuring.
            self._view.show(self._last)

    def _end(self, failure: BaseException | None) -> None:
        self._sweep, self._cancel.disabled = None, True
        self._save.disabled = self.results is None or self.results.best().empty
        self._preview()
        if failure is None:
            self._status.value = "<br>".join(map(html.escape, repr(self._last).splitlines()))
        else:
            self._status.value, self._error.value = "Stopped", _explain(failure)

    def _save_best(self, button: w.Button) -> None:
        with self._errors_shown():
            assert self.results is not None
            names = itertools.chain(
                ["best_kernels.csv"], (f"best_kernels_{i}.csv" for i in itertools.count(2))
            )
            path = next(path for path in map(Path, names) if not path.exists())
            self.results.to_csv(path, best=True)
            self._status.value = html.escape(f"Saved the best kernel for each shape in {path.absolute()}")

    @contextmanager
    def _errors_shown(self, clear: bool = True) -> Iterator[None]:
        """Jupyter shows nothing of an exception in a callback."""
        if clear:
            self._error.value = ""
        try:
            yield
        except Exception as error:
            self._error.value = _explain(error)


def _button(label: str, action: Any, **options: Any) -> w.Button:
    button = w.Button(description=label, layout={"width": "auto", "flex": "1"}, **options)
    button.on_click(action)
    return button.add_class(f"gw-{label.split()[0].lower()}")


def _explain(error: BaseException) -> str:
    return html.escape(
        str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"
    )
