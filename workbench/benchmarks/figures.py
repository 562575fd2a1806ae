"""The figures that the benchmark notebooks report."""

import pandas as pd

from workbench.model.reading import BASELINE, Stage, Status
from workbench.policies.fitted import FittedPolicy
from workbench.results import columns
from workbench.results.results import Results
from workbench.results.verdicts import CELL
from workbench.results.winners import geometric_mean

_TIMES = ["latency_us_x", "latency_us_y"]


def quantised_speedups(results: Results) -> pd.DataFrame:
    """The best kernels' speedups over the baseline, for each datatype and range of M."""
    best = results.best(vendor=False).dropna(subset="speedup")
    ranges = {"all": best, "M <= 16": best[best["M"] <= 16], "M >= 1024": best[best["M"] >= 1024]}
    speedups = pd.concat(ranges, names=["range"]).groupby(["dtype", "range"])["speedup"]
    return speedups.agg(mean=geometric_mean, lowest="min", shapes="count")


def roofline_shares(results: Results) -> pd.DataFrame:
    """Each best kernel's share of a roofline through the highest TFLOPS and GB/s that any final reached."""
    finals, best = results.df[results.df["stage"] == Stage.FINAL], results.best(vendor=False)
    roofs = {f"peak_{name}": finals[name].max() for name in ("tflops", "gbps")}
    shares = best[["tflops", "gbps"]] / list(roofs.values())
    return best[["M", "N", "K", "latency_us"]].assign(share=shares.max(axis=1), **roofs)


def policy_figures(policy: FittedPolicy) -> dict[str, float | None]:
    """Held out. A guided sweep also measures the vendor's library, where that competes."""
    assert policy.held_out is not None
    top = {f"top_{k}": each.mean for k, each in policy.validation.by_top_k.items() if k in (4, 8)}
    return {name: getattr(policy.held_out, name) for name in ("mean", "p10", "worst", "shapes")} | top


def throughput(results: Results) -> dict[str, float]:
    """Of a run that resumed nothing: wall clock, with compiling and finals, and without skipped rows."""
    timed = results.df[(results.df["status"] == Status.OK) & (results.df["family"] != BASELINE)]
    seconds = float(results.runs["elapsed_s"].sum())
    kernels = timed["kernel"].nunique()
    return {"kernels": kernels, "cells": len(timed), "seconds": seconds, "cells_per_s": len(timed) / seconds}


def repeatability(first: Results, second: Results) -> pd.DataFrame:
    """How far apart two runs' times are, in percent of the lower one: of the winners, and by stage."""
    cells = first.df.merge(second.df, on=CELL).dropna(subset=_TIMES)
    pairs = {"winners": first.best(vendor=False).merge(second.best(vendor=False), on=columns.PROBLEM)}
    pairs |= {str(stage): cells[(cells[["stage_x", "stage_y"]] == stage).all(axis=1)] for stage in Stage}
    apart = pd.concat(
        {name: rows[_TIMES].max(axis=1) / rows[_TIMES].min(axis=1) - 1 for name, rows in pairs.items()}
    )
    return (
        (100 * apart)
        .groupby(level=0, sort=False)
        .describe(percentiles=[0.5, 0.95, 0.99])[["count", "50%", "95%", "99%", "max"]]
    )
