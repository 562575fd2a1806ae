"""The result of `compare`, and the tables and counts that show it."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from workbench.model.errors import counted, one_line
from workbench.model.reading import BASELINE, UNTIMED, Status
from workbench.results.labels import shape_labels
from workbench.results.verdicts import REGRESSIONS, Verdict
from workbench.results.winners import geometric_mean

_SHOWN_ROWS = 10
_WORKS = (Status.OK, *UNTIMED)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """New times against old ones.

    Attributes:
        df: A row for each cell, regressions first, with `verdict` and `compile_verdict`. `change` is the
            new time over the old, less 1, and `margin` is how much of that can be noise.
        threshold: The least change that counts.
        notes: What else differs between the two, and what limits these verdicts.
    """

    df: pd.DataFrame
    threshold: float
    notes: Sequence[str] = ()

    @property
    def regressions(self) -> pd.DataFrame:
        """The cells that are slower, broken or missing."""
        cells = under_test(self.df)
        return cells[cells["verdict"].isin(REGRESSIONS)]

    @property
    def passed(self) -> bool:
        """There are cells in common, and no regression."""
        return in_common(self.df) > 0 and self.regressions.empty

    def __repr__(self) -> str:
        table = changed_cells(under_test(self.df)).head(_SHOWN_ROWS)
        rows = [table.map(one_line).to_string(index=False)] if len(table) else []
        return "\n".join([*self._summary(), *map(one_line, self.notes), *rows])

    def _repr_html_(self) -> str:
        table = changed_cells(under_test(self.df)).head(_SHOWN_ROWS)
        with pd.option_context("display.max_colwidth", None):
            rows = table.to_html(index=False, border=0) if len(table) else ""
        return f"<p>{'<br>'.join(map(html.escape, [*self._summary(), *self.notes]))}</p>{rows}"

    def _summary(self) -> list[str]:
        cells = under_test(self.df)
        if not in_common(cells):
            return [f"No cells in common: {verdict_counts(cells['verdict'])}"]
        counts = f"{counted(len(cells), 'cell')}: {verdict_counts(cells['verdict'])}"
        warning = "Inconclusive, as most cells are too noisy to judge. "
        lines = [warning * (self.passed and inconclusive(cells)) + counts + _overall(cells["change"])]
        builds = cells.dropna(subset="compile_change").drop_duplicates(
            ["family", "config", "old_compile_s", "new_compile_s"]
        )
        if len(builds):
            verdicts = verdict_counts(builds["compile_verdict"]) + _overall(builds["compile_change"])
            if cached := int(((builds["compile_change"] == 0) & (builds["compile_margin"] == 0)).sum()):
                verdicts += f"; {cached:,} from the build cache, and not timed again"
            lines.append(f"Compile time of {counted(len(builds), 'build')}: {verdicts}")
        return lines if cells["change"].notna().any() else lines[::-1]


def under_test(cells: pd.DataFrame) -> pd.DataFrame:
    """The cells of the kernels under test. The vendor's library is the control, unless it stands alone."""
    own = cells[cells["family"] != BASELINE]
    return own if len(own) else cells


def in_common(cells: pd.DataFrame) -> int:
    """How many cells were timed both before and after, or were only compiled both times."""
    own = under_test(cells)
    return int((own["old_status"].isin(_WORKS) & (own["old_status"] == own["new_status"])).sum())


def inconclusive(cells: pd.DataFrame) -> bool:
    """Whether more than half of the cells that were timed on both sides are too noisy for a verdict."""
    own = under_test(cells)
    return bool(2 * (own["verdict"] == Verdict.AMBIGUOUS).sum() > own["change"].count())


def changed_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """A table of text with the regressions and the faster cells."""
    rows = cells[cells["verdict"].isin([*REGRESSIONS, Verdict.FASTER])]
    return pd.DataFrame(
        {
            "Shape": shape_labels(rows),
            "Kernel": rows["kernel"],
            "Verdict": rows["verdict"],
            "Change": [
                f"{row.change:+.1%} \u00b1 {row.margin:.1%}: {row.old_us:,.2f} to {row.new_us:,.2f} \u00b5s"
                if pd.notna(row.change)
                else ": ".join(filter(None, (row.new_status or "not in the new results", row.reason)))
                for row in rows.itertuples()
            ],
        }
    )


def verdict_counts(verdicts: pd.Series) -> str:
    counts = verdicts.value_counts()
    return ", ".join(f"{counts[name]:,} {name}" for name in map(str, Verdict) if name in counts) or "none"


def _overall(changes: pd.Series) -> str:
    return f"; time {geometric_mean(changes + 1) - 1:+.1%} in the geometric mean" if changes.count() else ""
