"""Fills the templates from the state. Jinja escapes every value, so users' text stays text."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jinja2
import pandas as pd
from markupsafe import Markup

from workbench.comparison.result import in_common, under_test
from workbench.fitting.fit import TREE_KERNELS
from workbench.model.errors import counted
from workbench.model.problem import LABELS, Problem, as_row, without_defaults
from workbench.model.reading import BASELINE, Stage, Status
from workbench.plots.shapes import samples
from workbench.plots.style import number
from workbench.policies.fitted import Recipe
from workbench.results.labels import shape_labels
from workbench.results.verdicts import THRESHOLD, Verdict
from workbench.sweeps.cell_details import command_for, describe_cell, readings_of
from workbench.sweeps.doctor import diagnose
from workbench.tuning.blocks import milliseconds
from workbench.tuning.explanation.explain import Explanation
from workbench.tuning.whole_model.report import TUNED, ModelReport
from workbench.widgets import highlighting
from workbench.widgets.state import downloads, form, tabs, tasks
from workbench.widgets.state.basics import Call, Variable, menu, message
from workbench.widgets.state.code import code_of
from workbench.widgets.state.panel_state import TABS, PanelState
from workbench.widgets.state.policies import PolicyEntry, built_in_policies
from workbench.widgets.state.selection import Selection
from workbench.widgets.state.sources import ROW

REGIONS = ("bar", "form", "view")

_MOST_ROWS = 300
_MOST_CHIPS = 20
"""A knob with more values shows only the ticked ones, until it is unfolded."""
_MAIN_KNOBS = ("pipeline", "tile_m", "tile_n", "tile_k")


class Attempt(NamedTuple):
    value: Any
    error: str


def attempt(function: Callable[..., Any], *arguments: Any) -> Attempt:
    """Lets a template show an error in its place, beside the controls that can mend it."""
    try:
        return Attempt(function(*arguments), "")
    except Exception as error:
        return Attempt(None, message(error))


def _formatted(value: Any, form: str) -> str:
    return "" if pd.isna(value) else form.format(value)


def _sentence(text: str) -> str:
    """Starts a message with a capital, unless it starts with a name such as my_kernel.py or tile_m."""
    return text[0].upper() + text[1:] if text.partition(" ")[0].isalpha() else text


def _problem_rows(problems: list[Problem]) -> tuple[list[str], list[dict[str, Any]]]:
    """The columns in which some problem is not the default, and the first problems' rows."""
    used = {name for problem in problems for name in without_defaults(problem)} | {"layout"}
    rows = [as_row(problem) for problem in problems[:_MOST_ROWS]]
    names = [name for name in rows[0] if name in used and name not in LABELS]
    return ["name"] * ("name" in used) + names + ["weight"] * ("weight" in used), rows


def _compared_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """The cells that changed. The missing ones come last, since another suite's would hide the rest."""
    own = under_test(cells)
    own = own[own["verdict"].isin([Verdict.SLOWER, Verdict.BROKEN, Verdict.FASTER, Verdict.MISSING])]
    own = own.iloc[(own["verdict"] == Verdict.MISSING).argsort(kind="stable")]
    return own.assign(shape=shape_labels(own))


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("workbench.widgets"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "json": json.dumps,
    "counted": counted,
    "formatted": _formatted,
    "number": lambda value: "" if pd.isna(value) else number(value),
    "records": lambda rows: rows.head(_MOST_ROWS).to_dict("records"),
    "highlighted": lru_cache(maxsize=2)(highlighting.highlighted),
    "as_html": lambda policy: Markup(policy._repr_html_()),  # It escapes its own text.
    "mismatch": PolicyEntry.mismatch,
    "sentence": _sentence,
    "milliseconds": milliseconds,
}
_ENVIRONMENT.globals |= {
    **{"BASELINE": BASELINE, "TABS": TABS, "ROW": ROW, "MOST_ROWS": _MOST_ROWS, "MAIN_KNOBS": _MAIN_KNOBS},
    **{"Stage": Stage, "Status": Status, "FORM": form, "downloads": downloads, "highlighting": highlighting},
    **{
        each.__name__.lstrip("_"): each for each in (attempt, menu, _problem_rows, _compared_cells, in_common)
    },
    **{each.__name__: each for each in (built_in_policies, code_of, command_for, describe_cell)},
    **{"tasks": tasks, "diagnose": diagnose},
    **{"tabs": tabs, "THRESHOLD": THRESHOLD, "TREE_KERNELS": TREE_KERNELS, "MOST_CHIPS": _MOST_CHIPS},
    **{"TUNED": TUNED, "Recipe": Recipe},
}


class Renderer:
    def __init__(self, state: PanelState) -> None:
        self._state = state
        self._last_plot: tuple[str, list[Any], str] = ("", [], "")

    def render(self, region: str) -> dict[str, str]:
        """The region's `html`, and as JSON the `figure` that belongs in its element of the class gw-plot."""
        state, drawn = self._state, {"figure": ""}

        def draw(call: Call) -> None:
            drawn["figure"] = self._figure(call)

        def draw_samples(selection: Selection) -> None:
            drawn["figure"] = samples(readings_of(selection.part.results, selection.cell)).to_json()

        def draw_report(report: ModelReport) -> None:
            drawn["figure"] = report.figure.to_json()

        def explain(selection: Selection) -> Explanation:
            profiled = selection.counters and selection.counters.result
            found: Explanation = profiled or tabs.explanation(selection.part, selection.cell).run()
            drawn["figure"] = found.figure.to_json() if found.figure is not None else ""
            return found

        values = {"state": state, "choices": state.choices}
        values |= {"draw": draw, "draw_samples": draw_samples, "draw_report": draw_report, "explain": explain}
        html = attempt(lambda: _ENVIRONMENT.get_template(f"{region}.html").render(values))
        return drawn | {
            "html": html.value or _ENVIRONMENT.get_template("fault.html").render(error=html.error)
        }

    def _figure(self, call: Call) -> str:
        """The last figure is kept, since most changes to a view leave its plot as it was."""
        code, inputs = call.code(), [each.value for each in call.arguments if isinstance(each, Variable)]
        if code != self._last_plot[0] or list(map(id, inputs)) != list(map(id, self._last_plot[1])):
            self._last_plot = code, inputs, call.run().to_json()
        return self._last_plot[2]
