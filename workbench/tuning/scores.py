"""What `score_policies` gives, and its report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from workbench.model.problem import Problem
from workbench.model.reading import FAILURES
from workbench.policies.candidate import shape_of, shape_text
from workbench.policies.fitted import Efficiency, coverage, weighted_mean
from workbench.tuning.blocks import Block, BlockReport, milliseconds

_RESAMPLES = 2000
_SHAPE = "Shape (M x N x K)"


@dataclass(frozen=True, repr=False, eq=False)
class Scores(BlockReport):
    """How policies compare with a baseline.

    `.to_markdown()` gives the report, ready to paste into a pull request.

    Attributes:
        df: A row for each policy, datatype and shape. Its column `kind` is the kind of GEMM, in words.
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
        """A row for each policy and datatype. Means are geometric and weighted.

        `efficiency`, `p10`, `worst` and the `held_out` columns are of held-out picks. The others are of the
        picks as fitted. `held_out` counts the shapes behind the efficiency, and `NAME_shapes` those behind
        a speedup. `total_ms` and `baseline_total_ms` sum time x weight over the shapes behind `speedup`, and
        `total_speedup` is their ratio.
        """
        groups = self.df.groupby(["policy", "dtype"], sort=False)
        return pd.DataFrame(
            [{"policy": policy, "dtype": dtype} | _summary(rows) for (policy, dtype), rows in groups]
        )

    @property
    def regressions(self) -> pd.DataFrame:
        """The shapes on which a policy is slower than the baseline, by 1% and by more than the noise.

        These are the picks as fitted. `df["held_out_regression"]` marks the held-out picks that are slower.
        """
        return self.df[self.df["regression"]].sort_values("speedup")

    @property
    def failures(self) -> pd.DataFrame:
        """The shapes on which a pick, or the baseline's, was wrong or failed."""
        return self.df[self.df["status"].isin(FAILURES) | self.df["baseline_status"].isin(FAILURES)]

    def _blocks(self) -> Iterator[Block]:
        for policy, rows in self.df.groupby("policy", sort=False):
            yield f"{policy} against {self.baseline}"
            summary = self.summary[self.summary["policy"] == policy]
            fitted = bool(rows[["fitted", "baseline_fitted"]].any(axis=None))
            figures = {row.dtype: _figures(row, fitted) for row in summary.itertuples()}
            table = pd.DataFrame(figures).rename_axis("Geometric means").reset_index()
            yield table[(table[list(figures)] != "").any(axis=1)]
            if len(shown := rows[rows["changed"] | (rows["status"] != "ok")]):
                yield _shapes_table(shown, fitted)
            slower = [f"Regressions{' as fitted' * fitted}: {_slower(rows, '')}"]
            yield slower + [f"Regressions of the held-out picks: {_slower(rows, 'held_out_')}"] * fitted
        yield "Setting"
        yield [*(f"{name}: {value}" for name, value in self.setting.items()), *self.notes]


def _summary(rows: pd.DataFrame) -> dict[str, Any]:
    held_out, changed = rows[rows["held_out_kernel"].notna()], rows[rows["changed"]]
    efficiency = Efficiency.of(held_out["efficiency"], held_out["weight"])
    figures: dict[str, Any] = {"shapes": len(rows)}
    for name, value in {
        "efficiency": efficiency.mean,
        "p10": efficiency.p10,
        "worst": efficiency.worst,
    }.items():
        figures[name] = np.nan if value is None else value
    figures |= {"held_out": efficiency.shapes, "held_out_missing": efficiency.missing}
    for name, subset in (("speedup", rows), ("changed_speedup", changed)):
        figures[name] = weighted_mean(subset["speedup"], subset["weight"])
        figures[f"{name}_low"], figures[f"{name}_high"] = _interval(subset.dropna(subset="speedup"))
    figures |= {
        name: weighted_mean(rows[name], rows["weight"]) for name in ("held_out_speedup", "vendor_speedup")
    }
    counts = {"changed": len(changed), "missing": int(rows["speedup"].isna().sum())}
    counts |= {"regressions": int(rows["regression"].sum()), "fitted": int(rows["fitted"].sum())}
    counts |= {
        f"{name}_shapes": rows[name].count() for name in ("speedup", "held_out_speedup", "vendor_speedup")
    }
    counts["changed_speedup_shapes"] = changed["speedup"].count()
    counts["held_out_regressions"] = int(rows["held_out_regression"].sum())
    return figures | counts | _totals(rows.dropna(subset="speedup"))


def _totals(rows: pd.DataFrame) -> dict[str, float]:
    """The summed time. Unlike a geometric mean, it counts a shape by how long it takes."""
    old, new = (
        (rows["weight"] * rows[name]).sum(min_count=1) / 1e3 for name in ("baseline_us", "latency_us")
    )
    return {"total_ms": new, "baseline_total_ms": old, "total_speedup": old / new if new else np.nan}


def _interval(rows: pd.DataFrame) -> tuple[float, float]:
    """The mean speedup's 95% interval, from resampling whole (N, K) groups and each reading's noise."""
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


def _figures(row: Any, fitted: bool) -> dict[str, str]:
    """One column of the report. `fitted` is whether the policy or the baseline saw some of the shapes."""

    def speedup(name: str, shapes: int) -> str:
        mean, low, high = (getattr(row, name + end, None) for end in ("", "_low", "_high"))
        if pd.isna(mean):
            return "unknown"
        interval = "" if low is None else f" ({low:.3f} to {high:.3f})"
        return f"{mean:.3f}x{interval} {coverage(getattr(row, f'{name}_shapes'), shapes)}"

    efficiency = Efficiency(row.efficiency, row.p10, row.worst, row.held_out, row.shapes - row.held_out)
    held_out = speedup("held_out_speedup", row.shapes)
    held_out += f", {row.held_out_regressions} slower" * bool(row.held_out_speedup_shapes)
    changed = speedup("changed_speedup", row.changed) if row.changed else "no pick changed"
    counts = f"{row.changed} changed, {row.regressions} slower, {row.missing} missing"
    which = " as fitted" * fitted
    before, after = milliseconds(row.baseline_total_ms), milliseconds(row.total_ms)
    total = f"{row.total_speedup:.3f}x, from {before} to {after} ms"
    return {
        "Held-out efficiency": str(efficiency) if row.held_out else "unknown",
        "Held-out shapes": f"{row.held_out} scored, {row.held_out_missing} missing",
        "Speedup, held-out picks": held_out * fitted,
        f"Speedup{which}, all shapes (95% interval)": speedup("speedup", row.shapes),
        f"Summed time{which}": "unknown" if pd.isna(row.total_speedup) else total,
        f"Speedup{which}, changed shapes": changed,
        f"Speedup{which} over the vendor": speedup("vendor_speedup", row.shapes),
        f"Shapes{which}": f"{row.shapes}: {counts}",
    }


def _slower(rows: pd.DataFrame, prefix: str) -> str:
    """The regressions, worst first. `prefix` is "held_out_" for those of the held-out picks."""
    slower = rows.assign(ratio=rows[f"{prefix}speedup"])[rows[f"{prefix}regression"]].sort_values("ratio")
    listed = [f"{_shape_label(row)} {row.dtype} {row.ratio:.3f}x" for row in slower.itertuples()]
    return ", ".join(listed) or "none among the measured picks"


def _shapes_table(rows: pd.DataFrame, fitted: bool) -> pd.DataFrame:
    """The old and new tile of each shape, or the kernels' names if their tiles are the same."""
    lines: dict[tuple[Any, ...], dict[str, str]] = {}
    for row in rows.sort_values(["N", "K", "batch", "experts", "M"], kind="stable").itertuples():
        by_name = row.changed and row.tile == row.baseline_tile
        old, new = (row.baseline_kernel, row.kernel) if by_name else (row.baseline_tile, row.tile)
        result = f"{row.speedup:.3f}x" + " (slower)" * row.regression
        if pd.isna(row.speedup):
            result = row.status if row.status != "ok" else f"baseline {row.baseline_status}"
        lines.setdefault((_shape_label(row), old, new), {})[row.dtype] = result
    dtypes = list(rows["dtype"].unique())
    body = [[*key, *(results.get(dtype, "") for dtype in dtypes)] for key, results in lines.items()]
    return pd.DataFrame(body, columns=[_SHAPE, "Baseline tile", "New tile" + ", as fitted" * fitted, *dtypes])


def _shape_label(row: Any) -> str:
    return shape_text(shape_of(Problem(row.M, row.N, row.K, batch=row.batch, experts=row.experts)))
