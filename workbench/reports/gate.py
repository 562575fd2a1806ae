"""What every gate gives."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from workbench.reports.findings import MIME_TYPE, Findings

FIGURE_MIME_TYPE = "application/vnd.plotly.v1+json"
FIGURE_CONFIG = {"responsive": True, "displaylogo": False, "showSendToCloud": False}


class GateFailedError(AssertionError):
    """Its message has the checks."""


class Gate:
    """A gate's verdict. A notebook shows it with its figures, and `report` puts it first on the page.

    Attributes:
        passed: Whether every check holds.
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
