"""What a gate or a notebook found, as plain data that can cross from a notebook's kernel to its report."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2

from workbench.model.errors import one_line
from workbench.model.markup import printable
from workbench.model.paths import bundled

if TYPE_CHECKING:
    import pandas as pd

MIME_TYPE = "application/vnd.gemm-workbench.findings+json"

_KEPT_ROWS = 50
_PRINTED_ROWS = 5


@dataclass(frozen=True)
class Check:
    claim: str
    """What has to hold."""
    passed: bool
    detail: str = ""
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    """The first few cells or builds that failed it, as text under `columns`."""
    more: int = 0
    """How many more failed it."""
    inconclusive: bool = False
    """Nothing failed it, but too little could be judged to say that it holds."""

    @classmethod
    def none_of(cls, claim: str, culprits: "pd.DataFrame", detail: str) -> "Check":
        """Passes if there are no culprits."""
        rows = [[one_line(value) for value in row] for row in culprits.head(_KEPT_ROWS).to_numpy(object)]
        return cls(claim, culprits.empty, detail, list(culprits.columns), rows, len(culprits) - len(rows))

    @property
    def mark(self) -> str:
        return "failed" if not self.passed else "inconclusive" if self.inconclusive else "ok"

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.claim, self.detail)))


@dataclass(frozen=True)
class Findings:
    title: str
    checks: Sequence[Check]
    notes: Sequence[str] = ()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Findings":
        return cls(data["title"], [Check(**check) for check in data["checks"]], data["notes"])

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)

    @property
    def verdict(self) -> str:
        return overall_verdict(self.passed, self.checks)

    def html(self) -> str:
        return template("findings.html.j2").render(findings=self)

    def __str__(self) -> str:
        lines = [f"{self.verdict.upper()}: {self.title}"]
        for check in self.checks:
            lines.append(f"  {'ok    ' if check.mark == 'ok' else check.mark.upper()} {check}")
            lines += [f"           {'  '.join(row)}" for row in check.rows[:_PRINTED_ROWS]]
            if unseen := len(check.rows[_PRINTED_ROWS:]) + check.more:
                lines.append(f"           and {unseen:,} more")
        return "\n".join(map(printable, [*lines, *(f"  note   {note}" for note in self.notes)]))


def overall_verdict(passed: bool, checks: Iterable[Check]) -> str:
    """The word that a report starts with."""
    if not passed:
        return "Failed"
    return "Inconclusive" if any(check.inconclusive for check in checks) else "Passed"


@cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(bundled("data", "report_templates"))
    options: dict[str, Any] = {
        "trim_blocks": True,
        "lstrip_blocks": True,
        "undefined": jinja2.StrictUndefined,
    }
    return jinja2.Environment(loader=loader, autoescape=True, **options).get_template(name)
