"""What tuning did to a model: its GEMM time in one pass, before and after."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.model.errors import counted
from workbench.tuning.blocks import Block, BlockReport, milliseconds

if TYPE_CHECKING:
    import plotly.graph_objects as go

TUNED, NO_KERNEL, NOT_MEASURED = "tuned", "no kernel", "not measured"
"""The statuses of a layer, beside `vendor` where the vendor's library was not beaten."""
_LAYER_COLUMNS = 5
"""The text shows each layer at so many of the token counts."""


@dataclass(frozen=True, repr=False, eq=False)
class ModelReport(BlockReport):
    """A model's GEMM time with the vendor's library (before) and with the policy (after).

    Attributes:
        df: A row for each token count and layer: its shape, `calls` in one pass, `status`, `kernel`, and the
            time of one call and of all. `tokens` is 0 for a source that is no model, such as a trace.
            `left_to_pytorch` says why `accelerate` does not run a layer, and is empty for the others.
        title: The model and the device.
        notes: What limits these figures.
    """

    df: pd.DataFrame
    title: str
    notes: Sequence[str] = ()

    @cached_property
    def passes(self) -> pd.DataFrame:
        """A row for each token count: `before_ms`, `after_ms`, `speedup` and the share that is `uncovered`.

        That share of the time before is in layers that have no kernel, or were not measured. The time of the
        latter is in neither sum, and is estimated for the share from their FLOPs.
        """
        rows = [{"tokens": tokens} | _pass(own) for tokens, own in self.df.groupby("tokens")]
        return pd.DataFrame(rows)

    @cached_property
    def layers(self) -> pd.DataFrame:
        """`before_ms`, `after_ms` and `speedup` for each token count and name of a layer."""
        timed = self.df.dropna(subset=["before_ms", "after_ms"])
        sums = timed.groupby(["tokens", "layer"], sort=False)[["before_ms", "after_ms"]].sum().reset_index()
        return sums.assign(speedup=sums["before_ms"] / sums["after_ms"])

    @property
    def remarks(self) -> list[str]:
        """Which layers have no kernel, and which `accelerate` does not run, and then the `notes`."""
        refused = self.df[self.df["status"] == NO_KERNEL].drop_duplicates("layer").itertuples()
        lacking = (f"No kernel for {row.layer} ({row.kind}): {row.reason}" for row in refused)
        return [*lacking, *self._left_to_pytorch(), *self.notes]

    def _left_to_pytorch(self) -> Iterator[str]:
        """The tuned layers whose gain `accelerate` cannot deliver, and the speedup that remains."""
        df = self.df
        left = (df["left_to_pytorch"] != "") & (df["status"] == TUNED)
        for reason, layers in df[left].groupby("left_to_pytorch", sort=False)["layer"]:
            yield f"accelerate leaves {', '.join(layers.unique())} to PyTorch, since {reason}."
        delivered = replace(self, df=df.assign(after_ms=df["after_ms"].mask(left, df["before_ms"])))
        if left.any() and len(speedups := delivered.passes["speedup"].dropna()):
            span = " to ".join(dict.fromkeys(f"{each:.3f}x" for each in (speedups.min(), speedups.max())))
            yield f"Without those layers' gain, the speedup is {span}."

    @property
    def figure(self) -> "go.Figure":
        """Each pass before and after, by layer."""
        from workbench.plots.passes import pass_times

        return pass_times(self.layers, self.passes, self.title)

    def _blocks(self) -> Iterator[Block]:
        yield f"GEMM time in one pass of {self.title}"
        yield pd.DataFrame(
            {
                "Tokens": row.tokens or "as given",
                "Before, ms": milliseconds(row.before_ms),
                "After, ms": milliseconds(row.after_ms),
                "Speedup": "" if pd.isna(row.speedup) else f"{row.speedup:.3f}x",
                "Not covered": f"{row.uncovered:.1%}",
            }
            for row in self.passes.itertuples()
        )
        if len(self.layers):
            yield "Milliseconds by layer, from before to after"
            yield self._layer_table()
        yield [
            *self.remarks,
            "Before is the vendor's library on the same problems. Each GEMM was timed alone.",
        ]

    def _layer_table(self) -> pd.DataFrame:
        counts = np.unique(self.layers["tokens"])
        shown = counts[np.linspace(0, len(counts) - 1, _LAYER_COLUMNS).round().astype(int)]
        table: dict[str, dict[str, str]] = {}
        for row in (
            self.layers[self.layers["tokens"].isin(shown)].sort_values("tokens", kind="stable").itertuples()
        ):
            heading = counted(row.tokens, "token") if row.tokens else "as given"
            table.setdefault(heading, {})[row.layer] = " to ".join(
                map(milliseconds, (row.before_ms, row.after_ms))
            )
        return pd.DataFrame(table).fillna("").rename_axis("Layer").reset_index()


def _pass(rows: pd.DataFrame) -> dict[str, Any]:
    timed = rows.dropna(subset=["before_ms", "after_ms"])
    before, after = (timed[name].sum(min_count=1) for name in ("before_ms", "after_ms"))
    flops = rows["calls"] * rows["flops"].astype(float)
    known = flops[timed.index].sum()
    spent = rows["before_ms"].fillna(flops * (before / known if known else 1))
    uncovered = spent[rows["status"].isin([NO_KERNEL, NOT_MEASURED])].sum() / (spent.sum() or 1)
    speedup = before / after if after else np.nan
    return {"before_ms": before, "after_ms": after, "speedup": speedup, "uncovered": uncovered}
