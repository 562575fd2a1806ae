"""A gate's verdict, and the checks that several gates share."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from workbench.comparison.result import changed_cells, in_common, under_test
from workbench.formats.problems import for_model
from workbench.model.errors import InputError, counted, unknown
from workbench.reports.findings import MIME_TYPE, Check, Findings
from workbench.reports.gates.baseline import Baseline
from workbench.results.labels import shape_labels
from workbench.results.verdicts import Verdict

FIGURE_MIME_TYPE = "application/vnd.plotly.v1+json"
FIGURE_CONFIG = {"responsive": True, "displaylogo": False, "showSendToCloud": False}


class GateFailedError(AssertionError):
    """Raised by `Gate.require`. Its message lists the checks."""


class Gate:
    """A gate's verdict. A notebook shows it with its figures, and `report` puts it first on the page.

    Attributes:
        passed: Whether no check failed. A gate that says it is inconclusive has passed.
        df: The evidence, with a row for each cell or shape.
    """

    def __init__(self, findings: Findings, df: pd.DataFrame, figures: Sequence[Any] = ()) -> None:
        self.passed, self.df = findings.passed, df
        self._findings, self._figures = findings, figures

    def require(self) -> None:
        """Raises an AssertionError unless the gate passed, which makes papermill fail."""
        if not self.passed:
            raise GateFailedError(self)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return str(self._findings)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        found = self._findings
        display({MIME_TYPE: asdict(found), "text/html": found.html(), "text/plain": str(found)}, raw=True)
        for figure in self._figures:
            # Not display(figure), which spends seconds on importing nbformat.
            display({FIGURE_MIME_TYPE: json.loads(figure.to_json()) | {"config": FIGURE_CONFIG}}, raw=True)


_TEXTS = ("dtype", "layout", "db", "mode", "arch")
_COMMON = ("dtype", "layout", "db", "max_instances", "seed", "kernel_timeout_s", "progress")


def model_problems(problems: Any, options: dict[str, Any]) -> Any:
    """Takes `tp`, `ep` and `m` out of a gate's options, and applies them to its problems."""
    return for_model(problems, options.pop("tp", 1), options.pop("ep", None), options.pop("m", None))


def check_options(options: Mapping[str, Any], *also: str) -> None:
    """Refuses those of `sweep`'s options that would leave cells out, or spread them over devices."""
    for name, value in options.items():
        if name not in (*_COMMON, *also):
            raise unknown("option", name, (*_COMMON, *also))
        if name in _TEXTS and not isinstance(value, str | os.PathLike | None):  # As after `-p arch 90`.
            raise InputError(f"{name} cannot be {value!r}; accepted: text")


def coverage_checks(baseline: Baseline, fresh: pd.DataFrame, cells: pd.DataFrame) -> list[Check]:
    """Checks that this run tried the baseline's cells, so that a gate cannot pass by measuring nothing.

    `cells` compares the baseline with `fresh`. A cell that was tried and failed is left to `no_failures`.
    """
    own = under_test(cells)
    lost = changed_cells(own[own["verdict"] == Verdict.MISSING]).drop(columns="Verdict")
    detail = f"{counted(len(lost), 'cell')} missing" if len(lost) else ""
    return [
        baseline.overlap(fresh, in_common(cells)),
        Check.none_of("Every cell of the baseline is tried", lost.rename(columns={"Change": "Now"}), detail),
    ]


def no_failures(claim: str, failures: pd.DataFrame, otherwise: str = "") -> Check:
    """A check that passes if `failures`, a part of `Results.df`, is empty."""
    table = pd.DataFrame(
        {"Shape": shape_labels(failures)}
        | {name.capitalize(): failures[name] for name in ("kernel", "status", "reason")}
    )
    counts = ", ".join(f"{count:,} {status}" for status, count in failures["status"].value_counts().items())
    return Check.none_of(claim, table, counts or otherwise)


def new_cell_notes(cells: pd.DataFrame) -> list[str]:
    count = int((under_test(cells)["verdict"] == Verdict.NEW).sum())
    return [f"Not in the baseline, so not compared: {counted(count, 'cell')}"] * (count > 0)
