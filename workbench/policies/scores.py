"""What `score_policies` gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from workbench.model.reading import FAILURES
from workbench.policies import report
from workbench.policies.efficiency import Efficiency, weighted_mean

_RESAMPLES = 2000


@dataclass(frozen=True, repr=False, eq=False)
class Scores:
    """Policies against a baseline.

    Attributes:
        df: A row for each policy, datatype and shape.
        baseline: The baseline's name.
        setting: The device, the versions and the seeds, in words.
        notes: What limits these figures.
    """

    df: pd.DataFrame
    baseline: str
    setting: Mapping[str, str]
    notes: Sequence[str] = ()

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each policy and datatype. Means are geometric and weighted; `efficiency` is held out."""
        groups = self.df.groupby(["policy", "dtype"], sort=False)
        return pd.DataFrame(
            [{"policy": policy, "dtype": dtype} | _summary(rows) for (policy, dtype), rows in groups]
        )

    @property
    def regressions(self) -> pd.DataFrame:
        """The shapes on which a policy is slower than the baseline, by 1% and by more than the noise."""
        return self.df[self.df["regression"]].sort_values("speedup")

    @property
    def failures(self) -> pd.DataFrame:
        """The shapes on which a pick, or the baseline's, was wrong or failed."""
        return self.df[self.df["status"].isin(FAILURES) | self.df["baseline_status"].isin(FAILURES)]

    def to_markdown(self) -> str:
        """Ready to paste into a pull request."""
        return report.markdown(self)

    def __repr__(self) -> str:
        return report.text(self)

    def _repr_html_(self) -> str:
        return report.html_text(self)


def _summary(rows: pd.DataFrame) -> dict[str, Any]:
    held_out, changed = rows[rows["held_out_kernel"].notna()], rows[rows["changed"]]
    efficiency = Efficiency.of(held_out["efficiency"], held_out["weight"])
    figures: dict[str, Any] = {"shapes": len(rows)}
    for name, value in (
        ("efficiency", efficiency.mean),
        ("p10", efficiency.p10),
        ("worst", efficiency.worst),
    ):
        figures[name] = np.nan if value is None else value
    figures |= {"held_out": efficiency.shapes, "held_out_missing": efficiency.missing}
    for name, subset in (("speedup", rows), ("changed_speedup", changed)):
        figures[name] = weighted_mean(subset["speedup"], subset["weight"])
        figures[f"{name}_low"], figures[f"{name}_high"] = _interval(subset.dropna(subset="speedup"))
    figures |= {
        name: weighted_mean(rows[name], rows["weight"]) for name in ("held_out_speedup", "vendor_speedup")
    }
    counts = {"changed": len(changed), "missing": int(rows["speedup"].isna().sum())}
    return (
        figures | counts | {"regressions": int(rows["regression"].sum()), "fitted": int(rows["fitted"].sum())}
    )


def _interval(rows: pd.DataFrame) -> tuple[float, float]:
    """95%, from resampling whole (N, K) groups and each reading's noise."""
    if rows.empty:
        return np.nan, np.nan
    weights = rows["weight"].to_numpy(float) if rows["weight"].any() else np.ones(len(rows))
    parts = {"total": weights * np.log(rows["speedup"]), "variance": (weights * rows["uncertainty"]) ** 2}
    groups = rows.assign(**parts, share=weights)[weights > 0].groupby(["N", "K"])
    total, variance, share = groups[["total", "variance", "share"]].sum().to_numpy().T
    rng = np.random.default_rng(0)
    counts = rng.multinomial(len(total), np.full(len(total), 1 / len(total)), _RESAMPLES)
    means = (counts @ total + rng.normal(size=_RESAMPLES) * np.sqrt(counts @ variance)) / (counts @ share)
    low, high = np.exp(np.quantile(means, [0.025, 0.975]))
    return float(low), float(high)
