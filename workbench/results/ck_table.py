"""Results in the columns of Composable Kernel's benchmark drivers."""

import pandas as pd

from workbench.model.reading import Status
from workbench.results import columns

_RAN = (Status.OK, Status.MISMATCH, Status.ZERO)


def ck_table(cells: pd.DataFrame) -> pd.DataFrame:
    """As there, a kernel that gave no output has no row. A wrong one has no time, so that it cannot win."""
    rows = cells[cells["status"].isin(_RAN)]
    ok = rows["status"] == Status.OK
    unchecked = ok & (rows["origin"] == "imported") & rows["error"].isna()
    return pd.DataFrame(
        {
            "kernel": rows["kernel"],
            "problem_idx": rows.groupby(columns.PROBLEM, sort=False).ngroup(),
            **{name: rows[name] for name in ("M", "N", "K", "device")},
            "latency_ms": rows["latency_us"] / 1e3,
            "tflops": rows["tflops"],
            "non_zero": rows["status"] != Status.ZERO,
            "max_rel": rows["error"],
            "verified": ok.astype("boolean").mask(unchecked),
        }
    )
