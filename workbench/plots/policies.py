"""Plots of policies and their scores."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from workbench.model.errors import InputError, unknown
from workbench.plots.regions import regions
from workbench.plots.style import (
    AXIS,
    BLUE,
    COLOURBAR,
    GREY,
    HEIGHT,
    LEGEND_BELOW,
    ORANGE,
    figure,
    note,
    plain,
    speedup_bars,
)
from workbench.results.caveats import ANOTHER_JOB
from workbench.results.labels import shape_labels


def policy_speedups(scores: Any, policy: str | None = None, dtype: str | None = None) -> go.Figure:
    """A policy's speedup over the baseline on each shape, from the worst to the best.

    The bars are of the picks as fitted. If the policy or the baseline was fitted on these shapes, a marker
    shows the speedup of the held-out pick too.

    Args:
        scores: What `score_policies` gave.
        policy, dtype: Choose where the scores have several.
    """
    every = _rows(scores, policy, dtype)
    rows = every.dropna(subset="speedup").sort_values("speedup", kind="stable")
    bars, layout = speedup_bars(
        rows,
        [ORANGE if row.regression else BLUE if row.speedup >= 1 else GREY for row in rows.itertuples()],
        [f"{plain(row.kernel)}<br>was {plain(row.baseline_kernel)}" for row in rows.itertuples()],
        "Shapes, by speedup",
    )
    counts = (
        f"{len(every)} shapes: {every['fitted'].sum()} in fitted (N, K), {len(every) - len(rows)} missing"
    )
    traces = [bars]
    if every[["fitted", "baseline_fitted"]].any(axis=None):
        timed = rows["held_out_speedup"].notna()
        traces = [bars | {"name": _legend("As fitted", rows["speedup"], rows["regression"], len(every))}]
        traces += [_held_out_markers(rows.assign(x=bars["x"])[timed], len(every))] if timed.any() else []
        layout |= {"showlegend": True, "legend": LEGEND_BELOW}
    return figure(
        traces,
        f"Speedup of {every['policy'].iloc[0]} over {scores.baseline}",
        f"{_where(scores, every)}. {counts}",
        **layout,
    )


def _held_out_markers(rows: pd.DataFrame, shapes: int) -> go.Scatter:
    slower = rows["held_out_regression"]
    return go.Scatter(
        x=rows["x"].tolist(),
        y=rows["held_out_speedup"].tolist(),
        name=_legend("Held out", rows["held_out_speedup"], slower, shapes),
        mode="markers",
        marker={  # The outline shows it on the page, and the filling on a bar.
            "symbol": "diamond",
            "color": [ORANGE if each else "white" for each in slower],
            "line": {"color": "#333333", "width": 1},
            "size": 9 if len(rows) <= 60 else 6,
        },
        hoverinfo="text",
        hovertext=[
            f"{row.shape}, held out: {row.held_out_speedup:.3f}x<br>{plain(row.held_out_kernel)}"
            f"<br>was {plain(row.held_out_baseline_kernel)}"
            for row in rows.itertuples()
        ],
    )


def _legend(picks: str, speedups: pd.Series, slower: pd.Series, shapes: int) -> str:
    lowest = f", lowest {speedups.min():.2f}x" * bool(len(speedups))
    return f"{picks}: {slower.sum()} slower{lowest}, {len(speedups)} of {shapes} shapes"


def pick_map(scores: Any, policy: str | None = None, dtype: str | None = None) -> go.Figure:
    """The held-out picks' tiles as regions over M and the layers, and beside them the speed that they lose.

    Args:
        scores: What `score_policies` gave.
        policy, dtype: Choose where the scores have several.
    """
    every = _rows(scores, policy, dtype)
    rows = every[every["held_out_kernel"].notna()]
    if rows.empty:
        raise InputError(
            "these scores have no held-out picks: that takes a sweep of two or more (N, K) groups"
        )
    lost = 100 * (1 - rows["efficiency"].astype(float))
    said = lost.map(lambda share: "no efficiency is known" if pd.isna(share) else f"loses {share:.1f}%")
    hover = rows["shape"] + ": " + said + "<br>" + rows["held_out_kernel"].map(plain)
    tiles, layout, rows = regions(rows.assign(tile=rows["held_out_tile"], hover=hover), width=520)
    losses = go.Heatmap(
        x=rows["column"].tolist(),
        y=rows["line"].tolist(),
        z=lost.tolist(),
        hovertext=hover.tolist(),
        hoverinfo="text",
        hoverongaps=False,
        xaxis="x2",
        xgap=1,
        ygap=1,
        zmin=0,
        zmax=max(5.0, lost.fillna(0).max()),
        colorscale=[[0, "rgba(128,128,128,0.2)"], [1, ORANGE]],
        colorbar=COLOURBAR | {"ticksuffix": "%"},
    )
    layout["xaxis2"] = layout["xaxis"] | {"domain": [0.7, 1], "anchor": "y", "tickangle": -90}
    layout["xaxis"] |= {"domain": [0, 0.68]}
    layout["annotations"] += [note("tile_m x tile_n", 0, 1), note("Speed lost to the best kernel", 0.7, 1)]
    return figure(
        [*tiles, losses],
        f"Held-out picks of {rows['policy'].iloc[0]}, and the speed that they lose",
        f"{_where(scores, rows)}. Efficiency is known for {lost.count()} of {len(every)} shapes",
        **layout,
    )


def kernel_budget(policy: Any) -> go.Figure:
    """How much efficiency a number of kernels allows on held-out shapes, and what a fitted policy reaches."""
    rows = getattr(policy, "budgets", None)
    if rows is None:
        raise InputError("efficiency by budget needs a fitted policy, from fit_policy or load_policy")
    if rows.empty or policy.held_out is None:
        raise InputError("efficiency by budget needs a policy that was fitted on two or more (N, K) groups")
    if rows["mean"].isna().all():
        raise InputError("efficiency by budget needs a sweep: no shape has times for a pick and for a rival")
    kernels, used = rows["kernels"].tolist(), max(1, len(policy.selector.kernels))
    curves = [
        go.Scatter(
            x=kernels,
            y=rows[column].tolist(),
            name=f"Best of the budget, {name}",
            mode="lines+markers",
            line={"color": BLUE, "dash": dash},
            hovertext=[f"{row.shapes} of {row.shapes + row.missing} shapes" for row in rows.itertuples()],
        )
        for column, name, dash in (("mean", "mean", "solid"), ("p10", "P10", "dot"))
    ]
    star = {"color": ORANGE, "size": 13, "symbol": "star"}
    name = f"This {policy.recipe.kind}, mean {policy.held_out.coverage}"
    own = {"x": [used], "y": [policy.held_out.mean], "name": name}
    scored = f"each budget on {rows['shapes'].min()} or more of " * bool(rows["missing"].any())
    return figure(
        [*curves, go.Scatter(own, mode="markers", marker=star)],
        "Held-out efficiency against the kernel budget",
        f"{policy.scope}, {scored}{len(policy.shapes)} shapes",
        xaxis=AXIS | {"title": {"text": "Kernels"}, "type": "log", "tickvals": sorted({*kernels, used})},
        yaxis=AXIS | {"tickformat": ".1%"},
        height=HEIGHT,
    )


def _rows(scores: Any, policy: str | None, dtype: str | None) -> pd.DataFrame:
    if not hasattr(scores, "baseline"):
        raise InputError(f"this plot takes what score_policies gives, not a {type(scores).__name__}")
    rows = scores.df
    for column, wanted in (("policy", policy), ("dtype", dtype)):
        known = rows[column].unique().tolist()
        if wanted is None and len(known) > 1:
            raise InputError(f"the scores have several; choose with {column}={' or '.join(map(repr, known))}")
        if wanted is not None and wanted not in known:
            raise unknown(column, wanted, known)
        rows = rows[rows[column] == (wanted or known[0])]
    return rows.assign(shape=shape_labels(rows))


def _where(scores: Any, rows: pd.DataFrame) -> str:
    """The kind of GEMM that these rows are of, and the device."""
    where = f"{rows['kind'].iloc[0]} on {scores.setting['Device'].partition(' (')[0]}"
    about = f"({rows['dtype'].iloc[0]}) {ANOTHER_JOB}"
    return ". ".join([where, *(note.removesuffix(".") for note in scores.notes if about in note)])
