"""The terms in which a comment in the manual names a figure's data. See `figures.py`."""

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import pandas as pd

import workbench
from workbench.model.paths import bundled
from workbench.results.results import Results
from workbench.results.winners import geometric_mean

sys.path.append(str(bundled("notebooks", "benchmarks")))
import bench_figures

setting = object()
"""Stands for a number that was chosen and not measured, such as a threshold."""


@dataclass(frozen=True)
class Speedups:
    """Some cases, each of which is a row with a `speedup`."""

    rows: pd.DataFrame

    def __post_init__(self) -> None:
        if self.rows.empty:
            raise LookupError("the data has no such row")

    def where(self, condition: str) -> "Speedups":
        """The cases that meet a pandas query, such as "M <= 16"."""
        return Speedups(self.rows.query(condition))

    @property
    def by_layer(self) -> "Speedups":
        """A case for each M of a race, with the summed times of its GEMMs."""
        sums = self.rows.groupby("M")[["peer_us", "latency_us"]].sum()
        return Speedups(sums.assign(speedup=sums["peer_us"] / sums["latency_us"]))

    @property
    def each(self) -> list[float]:
        return self.rows["speedup"].tolist()

    @property
    def cases(self) -> int:
        return len(self.rows)

    @property
    def mean(self) -> float:
        return geometric_mean(self.rows["speedup"])

    @property
    def lowest(self) -> float:
        return min(self.each)

    @property
    def extremes(self) -> tuple[float, float]:
        return self.lowest, max(self.each)

    @property
    def headline(self) -> tuple[float, float]:
        return self.mean, self.lowest

    @property
    def summary(self) -> tuple[int, float, float]:
        return self.cases, self.mean, self.lowest

    @property
    def by_m(self) -> list[float]:
        """The means up to 128 rows, up to 1792, and beyond."""
        return [self.where(rows).mean for rows in ("M <= 128", "128 < M <= 1792", "M > 1792")]

    @property
    def dense_row(self) -> list[float]:
        return [self.mean, *self.by_m, self.lowest]

    @property
    def quantised_row(self) -> list[float]:
        """The means of all, of M up to 16 if there is any, and of M from 1024; then the lowest."""
        ranges = ["M <= 16"] * bool(self.rows["M"].min() <= 16) + ["M >= 1024"]
        return [self.mean, *(self.where(rows).mean for rows in ranges), self.lowest]

    @property
    def weight_only_row(self) -> list[float]:
        ranges = ("M <= 16", "M == 64", "M == 256", "M == 4096")
        return [*(self.where(rows).mean for rows in ranges), self.lowest]


def peers(suite: str, dtype: str, peer: str, activation: str = "", card: str = "H200") -> Speedups:
    """A race in `vs_peers.csv`."""
    return _race("vs_peers", "peer_us", card, suite=suite, dtype=dtype, peer=peer, activation=activation)


def vendor(card: str, pick: str = "best", mode: str = "burst") -> Speedups:
    """A series of `vs_vendor.csv` in bf16 and `rcr`, for those that have no recording."""
    return _race("vs_vendor", "baseline_us", card, dtype="bf16", layout="rcr", pick=pick, mode=mode)


def models(model: str, timing: str, card: str = "H200") -> Speedups:
    """A model's rows of `models.csv`, in the order of their `tokens`."""
    return _race("models", "torch_us", card, model=model, timing=timing)


@cache
def recorded(name: str, dtype: str | None = None) -> Speedups:
    """A recording's best kernels against its baseline."""
    best = _recording(name).best(vendor=False).dropna(subset="speedup")
    return Speedups(best[best["dtype"] == dtype] if dtype else best)


def measured(benchmark: str, case: str, quantities: str) -> Any:
    """The value of each of these space-separated quantities in `measurements.csv`: a number, or a list."""
    values = _table("measurements").set_index(["benchmark", "case", "quantity"])["value"]
    found = [values[benchmark, case, quantity] for quantity in quantities.split()]
    return found if len(found) > 1 else found[0]


def policy(name: str, quantities: str = "shapes mean p10 worst") -> list[float | None]:
    """A bundled policy's stored validation."""
    figures = bench_figures.policy_figures(workbench.load_policy(f"bundled:{name}"))
    return [figures[quantity] for quantity in quantities.split()]


def roofline(name: str) -> list[float]:
    """A recording's highest TFLOPS and GB/s, and the median and the first quartile of the shapes' shares."""
    shares = bench_figures.roofline_shares(_recording(name))
    return [*shares[["peak_tflops", "peak_gbps"]].iloc[0], *shares["share"].quantile([0.5, 0.25])]


def prepare_us(name: str, dtype: str) -> list[float]:
    """The shortest and the longest one-off preparation of the weights among a recording's winners."""
    return recorded(name, dtype).rows["prepare_us"].agg(["min", "max"]).tolist()


def apart(readings: str, quantiles: str) -> list[float]:
    """How far apart the times of `h100-dense` and `h100-repeat` are."""
    return [_two_hosts()[readings][quantile] for quantile in quantiles.split()]


def false_verdicts() -> list[float]:
    """How many cells `compare` calls slower or faster between those two, and how many it compared."""
    return list(_two_hosts()["compare"].values())


def scaling(case: str) -> Any:
    """A sweep of `driver_scaling.ipynb`: its cells, and each cost followed by its growth over the base."""
    ends = [""] if case.endswith("base") else ["", "_growth"]
    costs = [cost + end for cost in ("wall_s", "cpu_s", "peak_mib", "added_mib") for end in ends]
    return measured("driver_scaling", case, " ".join(["cells", *costs]))


def reading(log: str) -> list[Any]:
    """A format in `reading_logs.ipynb`: with few different shapes, and with no shape twice."""
    few = measured("reading_logs", f"{log} 20000", "file_mb cpu_s peak_mb")
    return [few, measured("reading_logs", f"{log} 1000000", "cpu_s peak_mb")]


def kernels(name: str) -> int:
    """How many kernels a recording timed."""
    return int(bench_figures.throughput(_recording(name))["kernels"])


def suite(name: str) -> int:
    """The number of a bundled suite's shapes."""
    return len(workbench.load_problems(name))


@cache
def _two_hosts() -> dict[str, Any]:
    return bench_figures.repeatability_figures(_recording("h100-dense"), _recording("h100-repeat"))


@cache
def _recording(name: str) -> Results:
    return workbench.open_results(f"recorded:{name}")


@cache
def _table(name: str) -> pd.DataFrame:
    path = bundled("data", "benchmarks", f"{name}.csv")
    return pd.read_csv(path, dtype={"activation": str}).fillna({"activation": ""})


def _race(table: str, theirs: str, card: str, **wanted: str) -> Speedups:
    rows = _table(table)
    rows = rows[rows["device"].str.contains(card) & (rows[list(wanted)] == pd.Series(wanted)).all(axis=1)]
    return Speedups(rows.assign(speedup=rows[theirs] / rows["latency_us"]).dropna(subset="speedup"))
