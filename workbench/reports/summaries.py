"""A run's findings for a CI system: JUnit XML, and Markdown."""

import re
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree

from workbench.reports.findings import Check, Findings, printable
from workbench.reports.running import Run

_MARKDOWN_ROWS = 20
_MEANINGFUL = re.compile(
    r"[\\`*\[\]<>|&~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+]|(?<=^\d)[.)]"
)
"""To GitHub's Markdown, mentions, emoji and bare links included. An underscore inside a word is not."""


def junit(run: Run, name: str) -> str:
    """A suite for each gate, and a case for each of its checks."""
    checks = [check for findings in run.findings for check in findings.checks]
    root = _element(None, "testsuites", name=name, time=f"{run.elapsed_s:.3f}", **_counts(checks))
    for findings in run.findings:
        suite = _element(root, "testsuite", name=findings.title, **_counts(findings.checks))
        for check in findings.checks:
            case = _element(suite, "testcase", classname=name, name=check.claim)
            if check.passed:
                _element(case, "system-out").text = printable(check.detail)
            else:
                lines = ["  ".join(row) for row in (check.columns, *check.rows) if row]
                failure = _element(case, "failure", message=check.detail or check.claim)
                failure.text = "\n".join(map(printable, [*lines, *_rest(check, len(check.rows))]))
        _element(suite, "system-out").text = "\n".join(map(printable, findings.notes))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def markdown(run: Run) -> str:
    return "\n\n".join(block for findings in run.findings for block in _blocks(findings)) + "\n"


def _blocks(findings: Findings) -> Iterator[str]:
    yield f"### {'Passed' if findings.passed else 'Failed'}: {_text(findings.title)}"
    rows = [("ok" if c.passed else "**FAILED**", _text(c.claim), _text(c.detail)) for c in findings.checks]
    yield _table(("Result", "Check", "Found"), rows)
    for check in (check for check in findings.checks if check.rows):
        yield f"Against *{_text(check.claim)}*:"
        yield _table(
            list(map(_text, check.columns)), (map(_text, row) for row in check.rows[:_MARKDOWN_ROWS])
        )
        yield from _rest(check, _MARKDOWN_ROWS)
    if findings.notes:
        yield "\n".join(f"- {_text(note)}" for note in findings.notes)


def _table(head: tuple[str, ...] | list[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _text(value: str) -> str:
    return _MEANINGFUL.sub(r"\\\g<0>", printable(value).strip())


def _rest(check: Check, shown: int) -> list[str]:
    unseen = len(check.rows[shown:]) + check.more
    return [f"And {unseen:,} more."] * (unseen > 0)


def _counts(checks: Iterable[Check]) -> dict[str, str]:
    passed = [check.passed for check in checks]
    return {"tests": str(len(passed)), "failures": str(passed.count(False)), "errors": "0"}


def _element(parent: ElementTree.Element | None, tag: str, **attributes: str) -> ElementTree.Element:
    element = ElementTree.Element(tag, {key: printable(value) for key, value in attributes.items()})
    if parent is not None:
        parent.append(element)
    return element
