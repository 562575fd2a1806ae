"""The few rows of a result that a summary shows."""

import pandas as pd

from workbench.model.reading import BASELINE, FAILURES, Status
from workbench.results import columns

_COMPLAINTS_SHOWN = 5


def shape_labels(rows: pd.DataFrame) -> pd.Series:
    return rows["M"].astype(str) + "x" + rows["N"].astype(str) + "x" + rows["K"].astype(str)


def builds(cells: pd.DataFrame) -> pd.DataFrame:
    """Each build that was only compiled, with its shapes: a kernel may differ by their alignment."""
    compiled = cells[cells["status"] == Status.COMPILED]
    grouped = compiled.assign(shapes=shape_labels(compiled)).groupby(
        ["kernel", "arch", *columns.FIGURES], sort=False, dropna=False
    )
    return grouped["shapes"].agg(" ".join).reset_index()


def complaints(cells: pd.DataFrame, complete: bool) -> list[str]:
    """The first reasons for failures, and in a complete run for problems that every kernel skipped."""
    own = cells[cells["family"] != BASELINE]
    hopeless = (
        (own["status"] == Status.SKIPPED).groupby([own[name] for name in columns.PROBLEM]).transform("all")
    )
    failed = cells[cells["status"].isin(FAILURES)].drop_duplicates("kernel")
    rows = pd.concat([failed, own[hopeless & complete].drop_duplicates(columns.PROBLEM)]).head(
        _COMPLAINTS_SHOWN
    )
    return [
        f"{row.status}: {row.kernel} on {row.M}x{row.N}x{row.K}: {row.reason}" for row in rows.itertuples()
    ]
