"""A notebook's run as one HTML page that needs no network, as JUnit XML and as Markdown."""

import re
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import plotly.io
import plotly.offline
from nbconvert import HTMLExporter

from workbench import __version__
from workbench.model.markup import markdown_table, markdown_text, printable
from workbench.reports.findings import MIME_TYPE, Check, Findings, overall_verdict, template
from workbench.reports.gates.gate import FIGURE_CONFIG, FIGURE_MIME_TYPE
from workbench.reports.notebook import NotebookRun

_WIDGET = "application/vnd.jupyter.widget-view+json"
_DEAD_WIDGET = "<p><em>A widget is left out, as it needs a kernel. Plain plotly figures are shown.</em></p>"
_PROGRESS_BAR = re.compile(r"\d+%\|.*\| \d+/\d+ \[")
"""tqdm's widget, as plain text."""
_PAPERMILLS_OWN = "papermill-error-cell-tag"
_MARKDOWN_ROWS = 20


def page(run: NotebookRun, path: Path, parameters: Mapping[str, str]) -> str:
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
    checks = [check for findings in run.findings for check in findings.checks]
    return template("page.html.j2").render(
        run=run,
        checks=checks,
        verdict=overall_verdict(run.passed, checks),
        name=path.name,
        body=body,
        plotly_js=plotly.offline.get_plotlyjs() if next(numbers) else "",
        parameters=parameters,
        log="".join(log),
        finished=datetime.now(UTC),
        version=__version__,
    )


def _belongs_in_the_body(output: Any, run: NotebookRun) -> bool:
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


def junit(run: NotebookRun, name: str) -> str:
    """A suite for each gate, and a case for each of its checks. An inconclusive check is skipped."""
    checks = [check for findings in run.findings for check in findings.checks]
    root = _element(None, "testsuites", name=name, time=f"{run.elapsed_s:.3f}", **_counts(checks))
    for findings in run.findings:
        suite = _element(root, "testsuite", name=findings.title, **_counts(findings.checks))
        for check in findings.checks:
            case = _element(suite, "testcase", classname=name, name=check.claim)
            if check.mark == "inconclusive":
                _element(case, "skipped", message=f"Inconclusive: {check.detail}")
            elif check.passed:
                _element(case, "system-out").text = printable(check.detail)
            else:
                lines = ["  ".join(row) for row in (check.columns, *check.rows) if row]
                failure = _element(case, "failure", message=check.detail or check.claim)
                failure.text = "\n".join(map(printable, [*lines, *_rest(check, len(check.rows))]))
        _element(suite, "system-out").text = "\n".join(map(printable, findings.notes))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def markdown(run: NotebookRun) -> str:
    return "\n\n".join(block for findings in run.findings for block in _blocks(findings)) + "\n"


def _blocks(findings: Findings) -> Iterator[str]:
    yield f"### {findings.verdict}: {markdown_text(findings.title)}"
    rows = []
    for check in findings.checks:
        mark = "ok" if check.mark == "ok" else f"**{check.mark.upper()}**"
        rows.append((mark, markdown_text(check.claim), markdown_text(check.detail)))
    yield markdown_table(("Result", "Check", "Found"), rows)
    for check in (check for check in findings.checks if check.rows):
        yield f"Against *{markdown_text(check.claim)}*:"
        culprits = (map(markdown_text, row) for row in check.rows[:_MARKDOWN_ROWS])
        yield markdown_table(list(map(markdown_text, check.columns)), culprits)
        yield from _rest(check, _MARKDOWN_ROWS)
    if findings.notes:
        yield "\n".join(f"- {markdown_text(note)}" for note in findings.notes)


def _rest(check: Check, shown: int) -> list[str]:
    unseen = len(check.rows[shown:]) + check.more
    return [f"And {unseen:,} more."] * (unseen > 0)


def _counts(checks: Iterable[Check]) -> dict[str, str]:
    marks = [check.mark for check in checks]
    counts = {"tests": len(marks), "failures": marks.count("failed"), "errors": 0}
    return {name: str(count) for name, count in (counts | {"skipped": marks.count("inconclusive")}).items()}


def _element(parent: ElementTree.Element | None, tag: str, **attributes: str) -> ElementTree.Element:
    element = ElementTree.Element(tag, {key: printable(value) for key, value in attributes.items()})
    if parent is not None:
        parent.append(element)
    return element
