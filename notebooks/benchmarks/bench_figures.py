"""The figures that the benchmark notebooks report, and the rows and recordings that they keep in `data/`."""

import json
import lzma
import os
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from workbench import compare
from workbench.comparison.result import under_test
from workbench.model import columns
from workbench.model.reading import BASELINE, Stage, Status
from workbench.policies.fitted import FittedPolicy
from workbench.results.output import write_csv
from workbench.results.results import Results
from workbench.results.verdicts import CELL, Verdict
from workbench.results.winners import geometric_mean
from workbench.toolchains.devices import cpu_device

_TIMES = ["latency_us_x", "latency_us_y"]

_SERIES = ["device", "dtype", "layout", "mode", "pick"]
_COLUMNS = [*_SERIES, "M", "N", "K", "kernel", "latency_us", "baseline", "baseline_us"]

_BY_RUN = ("readings", "labels", "reused")
_LISTED = "(SELECT value FROM json_each(?))"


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
    """A policy's efficiency on held-out shapes, and that of the best of its top 4 and top 8 picks."""
    assert policy.held_out is not None
    top = {f"top_{k}": each.mean for k, each in policy.validation.by_top_k.items() if k in (4, 8)}
    return {name: getattr(policy.held_out, name) for name in ("mean", "p10", "worst", "shapes")} | top


def throughput(results: Results) -> dict[str, float]:
    """The timed cells a second of a run that resumed nothing. The time includes compiling and finals."""
    timed = results.df[(results.df["status"] == Status.OK) & (results.df["family"] != BASELINE)]
    seconds = float(results.runs["elapsed_s"].sum())
    kernels = timed["kernel"].nunique()
    return {"kernels": kernels, "cells": len(timed), "seconds": seconds, "cells_per_s": len(timed) / seconds}


def sweep_figures(results: Results) -> dict[str, float]:
    """Its rate, its speedup, and how many of its rows have each of the two good statuses."""
    statuses = {str(each): int((results.df["status"] == each).sum()) for each in (Status.OK, Status.SKIPPED)}
    return throughput(results) | statuses | {"speedup": results.speedup}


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


def false_verdicts(first: Results, second: Results) -> dict[str, int]:
    """How many timed cells `compare` calls slower or faster between two sweeps of the same code."""
    cells = under_test(compare(first, second).df).dropna(subset="change")
    return {"false": int(cells["verdict"].isin([Verdict.SLOWER, Verdict.FASTER]).sum()), "cells": len(cells)}


def repeatability_figures(first: Results, second: Results) -> dict[str, Mapping[str, float]]:
    """`repeatability` as fractions, and `false_verdicts`."""
    apart = repeatability(first, second)[["95%", "99%", "max"]] / 100
    return apart.to_dict("index") | {"compare": false_verdicts(first, second)}


def record_measurements(
    path: str | os.PathLike[str], benchmark: str, cases: Mapping[str, Mapping[str, Any]], machine: str = ""
) -> None:
    """Puts each case's quantities in a file like `measurements.csv`, in place of their earlier values.

    The machine is this one's processor, unless it is named.
    """
    machine, key = machine or cpu_device().name, ["benchmark", "case", "quantity"]
    rows = pd.DataFrame(
        [(benchmark, case, *each, machine) for case, values in cases.items() for each in values.items()],
        columns=[*key, "value", "machine"],
    )
    rows = rows.astype({"value": float}).dropna()
    kept = pd.concat([pd.read_csv(path), rows]) if Path(path).exists() else rows
    write_csv(kept.drop_duplicates(key, keep="last").sort_values(key[:2], kind="stable"), Path(path))


def measurements_beside(path: str | os.PathLike[str]) -> Path:
    """Where a notebook that records a row for each shape in `path` records its other figures."""
    return Path(path).with_name("measurements.csv")


def device_of(results: Results) -> str:
    return str(results.runs["device"].iloc[0])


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


def keep_recording(results: Results, path: str | os.PathLike[str], families: Sequence[str] = ()) -> None:
    """Compresses the results' runs, labelled as recorded, to come with the workbench as NAME.db.xz.

    With `families`, any other family's readings are left out. The runs must have resumed from no others.
    """
    runs = json.dumps(results.runs.index.tolist())
    others = json.dumps(sorted({*results.df["family"]} - {*families}) if families else [])
    with closing(sqlite3.connect(results.path)) as source, closing(sqlite3.connect(":memory:")) as copy:
        source.backup(copy)
        triggers = copy.execute("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'").fetchall()
        with copy:
            for name, _ in triggers:  # They keep the readings append-only.
                copy.execute(f"DROP TRIGGER {name}")
            for table, column in (*((table, "run_id") for table in _BY_RUN), ("runs", "id")):
                copy.execute(f"DELETE FROM {table} WHERE {column} NOT IN {_LISTED}", [runs])
            left_out = f"FROM kernels WHERE family IN {_LISTED}"
            copy.execute(f"DELETE FROM readings WHERE kernel_id IN (SELECT id {left_out})", [others])
            copy.execute(f"DELETE {left_out}", [others])
            for _, sql in triggers:
                copy.execute(sql)
            copy.execute("UPDATE runs SET origin = 'recorded' WHERE origin = 'measured'")
        copy.execute("VACUUM")
        Path(path).write_bytes(lzma.compress(copy.serialize()))
