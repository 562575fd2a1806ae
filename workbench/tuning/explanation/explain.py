"""`explain`: a few sentences and one picture on what limits a kernel, and what to try."""

import html
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from workbench.formats.problems import ProblemSource, load_problems
from workbench.model import columns
from workbench.model.config import Config
from workbench.model.errors import InputError, ToolchainError, counted, unknown
from workbench.model.grid import Grid
from workbench.model.problem import LABELS, Problem, problem_of, without_defaults
from workbench.model.reading import BASELINE, Status
from workbench.plots.costs import time_by_cause
from workbench.plots.selection import rows_of
from workbench.plots.shapes import roofs
from workbench.plots.style import number
from workbench.results.caveats import job_name
from workbench.results.labels import shape_labels
from workbench.results.winners import winners
from workbench.tuning.explanation import costs
from workbench.tuning.explanation.counters import read_counters
from workbench.tuning.explanation.rivals import against_the_others

_WORTH_NAMING = 0.05
"""A cause that takes a smaller share of the time is only drawn."""
_AT_THE_LIMIT = 0.75
"""From this share of the nominal speed on, tuning has little left to gain."""
_WHERE = {"measured": "on", "recorded": "in a recording from", "imported": "in another tool, on"}
_NO_TILES = "It has no knobs tile_m and tile_n, or its device no known size, so tiles and waves are left out."
_CACHED = "Its operands stayed in the cache, which is faster than the memory that this limit assumes."
_ADVICE = {
    costs.MEMORY: "Only fewer bytes would lower that: a narrower datatype, or fusing it with its neighbours.",
    costs.TENSOR_CORES: "Only a narrower datatype would lower that.",
    costs.ARITHMETIC: "Only a narrower datatype, on the tensor cores, would lower that.",
    costs.EMPTY_AREA: "Try a smaller tile, or one that divides the shape.",
    costs.FEW_WORKGROUPS: "Try smaller tiles, or a split of K.",
    costs.PARTIAL_WAVE: "Try a tile that gives whole waves.",
    costs.LAUNCH: "Only batching or fusing such small GEMMs would lower that.",
    costs.SPILLS: "Try a smaller tile, more warps, or a looser limit on registers.",
    costs.UNEXPLAINED: "It can be stalls, too few stages, L2 traffic or the clock. Counters can tell.",
}


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """What limits one kernel on one problem.

    Attributes:
        measured: Sentences that rest on readings alone.
        estimated: Sentences that rest on a model of the card.
        costs_us: The model's microseconds for each cause. They sum to the measured time.
        counters: Nsight Compute's figures, with a row for each GPU kernel of one launch, if they were read.
        notes: What could not be said, and why.
    """

    kernel: str
    shape: str
    measured: Sequence[str]
    estimated: Sequence[str]
    costs_us: Mapping[str, float]
    figure: go.Figure | None
    counters: pd.DataFrame | None = None
    notes: Sequence[str] = ()

    @property
    def bound(self) -> str | None:
        """The card's limit if that accounts for half of the time, and else the costliest other cause."""
        causes = list(self.costs_us)
        near_limit = causes and 2 * self.costs_us[causes[0]] >= sum(self.costs_us.values())
        return max(causes if near_limit else causes[1:], key=lambda cause: self.costs_us[cause], default=None)

    @property
    def sections(self) -> dict[str, Sequence[str]]:
        """The sentences under their headings."""
        counters = [
            f"{kernel}: "
            + "; ".join(
                f"{name} {value:,.{0 if value >= 100 else 1}f}" for name, value in row.dropna().items()
            )
            for kernel, row in (() if self.counters is None else self.counters.iterrows())
        ]
        parts = {"Measured": self.measured, "Estimated": self.estimated, "Counters, of one launch": counters}
        return {heading: lines for heading, lines in (parts | {"Not known": self.notes}).items() if lines}

    def __repr__(self) -> str:
        parts = ("\n  ".join([heading, *lines]) for heading, lines in self.sections.items())
        return "\n".join([f"{self.kernel} on {self.shape}", *parts])

    def _repr_html_(self) -> str:
        parts = (
            f"<b>{heading}</b><ul>{''.join(f'<li>{html.escape(line)}</li>' for line in lines)}</ul>"
            for heading, lines in self.sections.items()
        )
        return f"<h4>{html.escape(f'{self.kernel} on {self.shape}')}</h4>{''.join(parts)}"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/plain": repr(self), "text/html": self._repr_html_()}, raw=True)
        if self.figure is not None:
            display(self.figure)


def explain(
    results: Any, problem: ProblemSource, kernel: str | None = None, counters: bool = False
) -> Explanation:
    """Says what limits a kernel on a problem, how it differs from the winner, and what to try.

    Args:
        results: Results, a DataFrame of theirs, or a store's path.
        problem: One problem of those results. Its sizes are enough, unless several problems have them.
        kernel: A kernel's name. None is the fastest, the vendor's library aside.
        counters: Also launch the kernel under Nsight Compute. For AMD, this gives the command to run.
    """
    rows = _rows_of_problem(rows_of(results), problem)
    if kernel is None:
        best = winners(rows.reset_index(names="_row"), with_baseline=False)["_row"]
        return explain_cell(rows, rows.loc[best.iloc[0] if len(best) else rows.index[0]], counters)
    if (named := rows[rows["kernel"] == kernel]).empty:
        raise unknown(
            "kernel", kernel, [*get_close_matches(str(kernel), rows["kernel"].unique(), cutoff=0), "..."]
        )
    return explain_cell(rows, named.sort_values("last_run", kind="stable").iloc[-1], counters)


def explain_cell(rows: pd.DataFrame, cell: pd.Series, counters: bool = False) -> Explanation:
    """`explain` for one row of `rows`, which may hold other problems and devices too."""
    for name in (*columns.PROBLEM, *columns.SETTING):
        rows = rows[rows[name] == cell[name]]
    shape = shape_labels(rows).iloc[0]
    if cell["status"] != Status.OK:
        said = ": ".join(
            filter(None, [f"It has no time, since its status is {cell['status']}", cell["reason"]])
        )
        return Explanation(cell["kernel"], shape, [said], [], {}, None)

    timed = rows[rows["status"] == Status.OK]
    measured = [*_speed(cell), *against_the_others(cell, timed)]
    found = Explanation(cell["kernel"], shape, measured, [], {}, None)
    if limits := roofs(rows, cell["dtype"]):
        found = _with_estimates(found, cell, timed, limits.tflops, limits.gbps)
        if limits.measured:
            note = "The card's limits are those that doctor --check measured, which a good kernel can pass."
            found = replace(found, notes=[*found.notes, note])
    else:
        why = f"The peak speed and bandwidth of {cell['device']} in {cell['dtype']} are unknown"
        found = replace(found, notes=[f"{why}, so the time is not divided among its causes."])
    try:
        return replace(found, counters=read_counters(cell)) if counters else found
    except ToolchainError as error:
        return replace(found, notes=[*found.notes, f"There are no counters: {error}."])


def _rows_of_problem(rows: pd.DataFrame, source: ProblemSource) -> pd.DataFrame:
    listed = load_problems(source)
    if len(listed) != 1:
        raise InputError(f"explain takes one problem, not {len(listed)}")
    given = {name: x for name, x in without_defaults(listed[0]).items() if name not in LABELS}
    sized = rows[(rows[["M", "N", "K"]] == [given[dim] for dim in "MNK"]).all(axis=1)]
    groups = [own for _, own in sized.groupby([*columns.PROBLEM, *columns.SETTING], sort=False)]
    fields = [without_defaults(problem_of(own.iloc[0])) for own in groups]
    extra = [set(each) - {*given, *LABELS, "dtype"} for each in fields]
    fitting = [place for place, each in enumerate(fields) if given.items() <= each.items()]
    chosen = [groups[place] for place in fitting if not extra[place]] or [groups[place] for place in fitting]
    if not chosen:
        shapes = list(shape_labels(rows).unique())
        raise unknown("problem", str(listed[0]), shapes if len(shapes) <= 10 else [*shapes[:10], "..."])
    if len(chosen) > 1:
        raise _ambiguous(listed[0], chosen)
    return chosen[0]


def _ambiguous(problem: Problem, choices: Sequence[pd.DataFrame]) -> InputError:
    """Lists the problems that have these sizes, each with all that may tell it from the others."""
    firsts = pd.concat([own.head(1) for own in choices])
    held = (
        f"{label} in {problem_of(row).spec} on {row['device'] or row['arch']} (run {own['last_run'].max()})"
        for label, (_, row), own in zip(shape_labels(firsts), firsts.iterrows(), choices, strict=True)
    )
    differing = [name for name in columns.PROBLEM if firsts[name].nunique() > 1]
    ways = [f"its {' and '.join(differing)} too, in a Problem or a table with one row"] * bool(differing)
    ways += ["one run"] * (len({own["last_run"].max() for own in choices}) > 1 or not ways)
    return InputError(f"{problem} is there several times; give {', or '.join(ways)}: {'; '.join(held)}")


def _speed(cell: pd.Series) -> Iterator[str]:
    rates = f"{number(cell['tflops'])} TFLOPS and {number(cell['gbps'])} GB/s"
    where = f"{_WHERE[cell['origin']]} {cell['device']}"
    yield f"It takes {number(cell['latency_us'])} µs {where}, which is {rates}."
    if pd.notna(cell["speedup"]) and cell["family"] != BASELINE:
        baseline = job_name(cell["baseline_job"])
        yield f"That is {cell['speedup']:.2f}x {baseline}."
    if _spills(cell):
        yield f"It spills {cell['spill_bytes']:,.0f} bytes of registers to memory."


def _spills(cell: pd.Series) -> bool:
    return bool(pd.notna(cell["spill_bytes"]) and cell["spill_bytes"])


def _with_estimates(
    found: Explanation, cell: pd.Series, timed: pd.DataFrame, tflops: float, gbps: float
) -> Explanation:
    problem, latency_us = problem_of(cell), float(cell["latency_us"])
    floors = costs.floors_us(problem, tflops, gbps)
    cus = int(cell["cu_count"])
    grid = Grid.of(problem, Config(json.loads(cell["config"])), cus) if cus else None
    spent = costs.costs_us(latency_us, floors, grid, _spills(cell))
    roof = max(floors, key=lambda cause: floors[cause])
    limit = f"{number(gbps)} GB/s" if roof == costs.MEMORY else f"{number(tflops)} TFLOPS"
    lines = [
        f"The card's limit is its {roof}: at {limit} this would take {number(floors[roof])} µs, "
        f"and the kernel reaches {floors[roof] / latency_us:.0%} of that speed."
    ]
    for cause, cost in sorted(spent.items(), key=lambda pair: -pair[1]):
        if cause == roof and cost >= _AT_THE_LIMIT * latency_us:
            lines[0] += f" {_ADVICE[cause]}"
        elif cause != roof and cost >= _WORTH_NAMING * latency_us:
            share = f"{number(cost)} µs, or {cost / latency_us:.0%}"
            lines.append(f"{cause.capitalize()}: about {share}. {_evidence(cause, grid)}{_ADVICE[cause]}")
    notes = [_NO_TILES] * (grid is None) + [_CACHED] * (cell["cache"] == "warm" and roof == costs.MEMORY)
    marks, best_us = {}, winners(timed, with_baseline=False)["latency_us"].min()
    if best_us < latency_us:
        marks["the winner"] = best_us
    if pd.notna(cell["baseline_us"]) and cell["family"] != BASELINE:
        marks["the vendor"] = cell["baseline_us"]
    figure = time_by_cause(spent, marks, f"Where {number(latency_us)} µs go")
    return replace(found, estimated=lines, costs_us=spent, figure=figure, notes=notes)


def _evidence(cause: str, grid: Grid | None) -> str:
    if grid is None:
        return ""
    return {
        costs.EMPTY_AREA: f"Only {grid.fill:.0%} of the tiles' area lies inside C. ",
        costs.FEW_WORKGROUPS: f"It has {counted(grid.workgroups, 'workgroup')} for {grid.cus} CUs. ",
        costs.PARTIAL_WAVE: f"Its {grid.workgroups:,} tiles are {grid.waves:.2f} waves over {grid.cus} CUs. ",
    }.get(cause, "")
