"""What a heatmap can show."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from workbench.model.architecture import architectures
from workbench.model.datatypes import DATATYPES


@dataclass(frozen=True)
class Metric:
    label: str
    higher_is_better: bool
    timed: bool = True


METRICS = {
    "tflops": Metric("TFLOPS", True),
    "latency_us": Metric("Latency (µs)", False),
    "gbps": Metric("GB/s", True),
    "speedup": Metric("Speedup over the vendor", True),
    "roofline": Metric("Share of the nominal roofline (%)", True),
    "registers": Metric("Registers", False, timed=False),
    "shared_bytes": Metric("Shared memory (bytes)", False, timed=False),
    "spill_bytes": Metric("Spills (bytes)", False, timed=False),
    "occupancy": Metric("Occupancy", True, timed=False),
    "compile_s": Metric("Compile time (s)", False, timed=False),
}


def values_of(rows: pd.DataFrame, metric: str) -> pd.Series:
    """As floats. The rows are of one device."""
    if metric != "roofline":
        return rows[metric].astype(float)
    shares = pd.Series(np.nan, rows.index)
    for dtype in rows["dtype"].unique():
        if found := roofs(rows, dtype):
            share = np.maximum(rows["tflops"] / found[0], rows["gbps"] / found[1])
            shares = shares.mask(rows["dtype"] == dtype, 100 * share)
    return shares


def roofs(rows: pd.DataFrame, dtype: str) -> tuple[float, float] | None:
    """The nominal TFLOPS and GB/s of these rows' card, if both are known."""
    if rows.empty or (arch := architectures().get(rows["arch"].iloc[0])) is None:
        return None
    kind = DATATYPES[dtype]
    converted = kind.scaling == "mx" and "fp4" not in arch.peak_tflops
    peak = arch.peak_tflops.get("bf16" if converted else kind.element)
    bandwidth_tbs = arch.bandwidth_of(rows["device"].iloc[0], rows["cu_count"].iloc[0])
    return (peak, 1e3 * bandwidth_tbs) if peak and bandwidth_tbs else None


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:#.3g}"
