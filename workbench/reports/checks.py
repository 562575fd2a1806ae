"""The checks that several gates make."""

import pandas as pd

from workbench.model.wording import counted
from workbench.reports.baseline import Baseline
from workbench.reports.findings import Check
from workbench.results.digest import shape_labels
from workbench.results.verdicts import Verdict
from workbench.workflows.comparison import in_common, news, subjects


def nothing_lost(baseline: Baseline, fresh: pd.DataFrame, cells: pd.DataFrame) -> list[Check]:
    """What keeps a gate from passing on nothing. `cells` compares the baseline with `fresh`.

    A cell that is now tried and fails is left to `no_failures`.
    """
    own = subjects(cells)
    lost = news(own[own["verdict"] == Verdict.MISSING]).drop(columns="Verdict")
    detail = f"{counted(len(lost), 'cell')} missing" if len(lost) else ""
    return [
        baseline.overlap(fresh, in_common(cells)),
        Check.none_of("Every cell of the baseline is tried", lost.rename(columns={"Change": "Now"}), detail),
    ]


def no_failures(claim: str, failures: pd.DataFrame, otherwise: str = "") -> Check:
    """`failures` are rows of results."""
    table = pd.DataFrame(
        {"Shape": shape_labels(failures)}
        | {name.capitalize(): failures[name] for name in ("kernel", "status", "reason")}
    )
    counts = ", ".join(f"{count:,} {status}" for status, count in failures["status"].value_counts().items())
    return Check.none_of(claim, table, counts or otherwise)


def newcomers(cells: pd.DataFrame) -> list[str]:
    count = int((subjects(cells)["verdict"] == Verdict.NEW).sum())
    return [f"Not in the baseline, so not compared: {counted(count, 'cell')}"] * (count > 0)
