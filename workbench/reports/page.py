"""A notebook's run as one HTML page that needs no network."""

import re
from collections.abc import Mapping
from copy import deepcopy
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import plotly.io
import plotly.offline
from nbconvert import HTMLExporter

from workbench import __version__
from workbench.reports.findings import MIME_TYPE, template
from workbench.reports.gate import FIGURE_CONFIG, FIGURE_MIME_TYPE
from workbench.reports.running import Run

_WIDGET = "application/vnd.jupyter.widget-view+json"
_DEAD_WIDGET = "<p><em>A widget is left out, as it needs a kernel. Plain plotly figures are shown.</em></p>"
_PROGRESS_BAR = re.compile(r"\d+%\|.*\| \d+/\d+ \[")
"""tqdm's widget, as plain text."""
_PAPERMILLS_OWN = "papermill-error-cell-tag"


def page(run: Run, path: Path, parameters: Mapping[str, str]) -> str:
    """The verdict, then the notebook without its code, then its parameters and what it logged."""
    notebook, numbers, log = deepcopy(run.notebook), count(), []
    notebook.metadata.pop("widgets", None)
    notebook.cells = [cell for cell in notebook.cells if _PAPERMILLS_OWN not in cell.metadata.get("tags", ())]
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        log += [output.text for output in cell.outputs if output.get("name") == "stderr"]
        cell.outputs = [output for output in cell.outputs if _belongs_in_the_body(output, run)]
        for output in cell.outputs:
            if FIGURE_MIME_TYPE in output.get("data", {}):
                output.data = {"text/html": _figure(output.data[FIGURE_MIME_TYPE], next(numbers))}
            elif _WIDGET in output.get("data", {}):
                output.data = {"text/html": _DEAD_WIDGET}
    exporter = HTMLExporter(
        template_name="basic",
        exclude_input=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
        embed_images=True,
    )
    body, _ = exporter.from_notebook_node(notebook, {"metadata": {"path": str(path.parent)}})
    return template("page.html.j2").render(
        run=run,
        name=path.name,
        body=body,
        plotly_js=plotly.offline.get_plotlyjs() if next(numbers) else "",
        parameters=parameters,
        log="".join(log),
        finished=datetime.now(UTC),
        version=__version__,
    )


def _belongs_in_the_body(output: Any, run: Run) -> bool:
    """The verdict is shown above it, and the log below. A progress bar has nothing left to show."""
    data = output.get("data", {})
    if output.output_type == "error":
        return output.ename != "GateFailedError" and output.evalue != run.refusal
    if _WIDGET in data:
        return not _PROGRESS_BAR.search(data.get("text/plain", ""))
    return output.get("name") != "stderr" and MIME_TYPE not in data


def _figure(figure: Mapping[str, Any], number: int) -> str:
    """nbconvert has no renderer for plotly's own format, and would drop it."""
    return plotly.io.to_html(
        {key: figure[key] for key in ("data", "layout", "frames") if key in figure},
        config=FIGURE_CONFIG,
        include_plotlyjs=False,
        full_html=False,
        default_height="450px",
        validate=False,
        div_id=f"figure-{number}",
    )
