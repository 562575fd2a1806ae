"""The figures that the benchmark notebooks report, and their record in `vs_vendor.csv`."""

import lzma
import os
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.formats.sweep_file import parse_space
from workbench.model.errors import InputError
from workbench.model.reading import BASELINE, Stage, Status
from workbench.model.space import SearchSpace
from workbench.policies.fitted import FittedPolicy
from workbench.policies.model import Model
from workbench.results import columns
from workbench.results.csv_file import write_csv
from workbench.results.results import Results
from workbench.results.winners import geometric_mean
from workbench.workflows.spaces import choose_dtype, choose_spaces
from workbench.workflows.target import choose_target

_SERIES = ["device", "dtype", "layout", "mode", "pick"]
_COLUMNS = [*_SERIES, "M", "N", "K", "kernel", "latency_us", "baseline", "baseline_us"]


def preset_with(
    knobs: Mapping[str, Any], family: str | None, dtype: str | None, layout: str | None
) -> SearchSpace:
    """The space that a sweep takes by default, with other values for these knobs."""
    target = choose_target(family, None, compile_only=False)
    first, dtype = target.families[0], choose_dtype(target, dtype)
    preset = choose_spaces(target, None, dtype, layout or "rcr").by_family.get(first.name)
    products = (preset or first.space(target.arch, dtype)).products
    return parse_space([{**product, **knobs} for product in products])


def record(results: Results, path: str | os.PathLike[str], pick: str = "best") -> pd.DataFrame:
    """Puts each problem's best kernel in the file, in place of earlier rows for the same series and shape."""
    vendor = results.df[results.df["family"] == BASELINE].set_index(columns.PROBLEM)
    baselines = vendor["kernel"] + " (" + vendor["compiler"] + ")"
    best = results.best(vendor=False).join(baselines.rename("baseline"), on=columns.PROBLEM)
    rows = best.assign(pick=pick)[_COLUMNS]
    path = Path(path)
    kept = pd.concat([pd.read_csv(path), rows]) if path.exists() else rows
    write_csv(kept.drop_duplicates([*_SERIES, "M", "N", "K"], keep="last").sort_values(_COLUMNS[:8]), path)
    return rows


def keep_recording(db: str | os.PathLike[str], path: str | os.PathLike[str]) -> None:
    """Compresses a store, with its runs labelled as recorded, to come with the workbench as NAME.db.xz."""
    with closing(sqlite3.connect(db)) as source, closing(sqlite3.connect(":memory:")) as copy:
        source.backup(copy)
        with copy:
            copy.execute("UPDATE runs SET origin = 'recorded' WHERE origin = 'measured'")
        copy.execute("VACUUM")
        Path(path).write_bytes(lzma.compress(copy.serialize()))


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


def without_vendor(policy: FittedPolicy) -> FittedPolicy:
    """A model that picks the vendor's library only where no kernel is legal, on shapes new to it."""
    if not isinstance(policy.selector, Model):
        raise InputError(f"{policy.name} is no model: fit it again with vendor=False")
    selector = replace(policy.selector, vendor_competes=False, measured={})
    return replace(policy, selector=selector, recipe=replace(policy.recipe, vendor=False))


def throughput(results: Results) -> dict[str, float]:
    """Of a run that resumed nothing: wall clock, with compiling and finals, and without skipped rows."""
    timed = results.df[(results.df["status"] == Status.OK) & (results.df["family"] != BASELINE)]
    seconds = float(results.runs["elapsed_s"].sum())
    kernels = timed["kernel"].nunique()
    return {"kernels": kernels, "cells": len(timed), "seconds": seconds, "cells_per_s": len(timed) / seconds}


def disagreement(first: Results, second: Results) -> pd.Series:
    """For each problem, how far apart the two runs' winning times are, relative to the lower one."""
    pairs = first.best(vendor=False).merge(second.best(vendor=False), on=columns.PROBLEM)
    times = pairs.set_index(["M", "N", "K"])[["latency_us_x", "latency_us_y"]]
    return times.max(axis=1) / times.min(axis=1) - 1
