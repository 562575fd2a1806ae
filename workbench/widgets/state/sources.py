"""The results that the panel can show: a store's runs and the recordings, and the parts of each."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.model import columns
from workbench.model.errors import counted
from workbench.model.problem import problem_of
from workbench.model.reading import BASELINE, NO_MODE, Status, device_in_words, mode_in_words
from workbench.model.spec import GemmSpec
from workbench.plots.selection import with_shapes
from workbench.plots.style import TOOLS
from workbench.results.caveats import caveats, was_interpreted
from workbench.results.contents import RunContents, read_contents
from workbench.results.database import json_field, reading
from workbench.results.frames import read_runs
from workbench.results.grouping import groups
from workbench.results.recordings import PREFIX, menu_labels
from workbench.results.results import Results, store_path
from workbench.results.winners import winners
from workbench.widgets.state.basics import Call, Option, Variable, in_panel_words

ALL_RUNS = "all"
ROW = "_row"
"""The column of `Part.leaders` that has each row's index in the results."""

_MOST_RUNS = 100
_SWITCHES = {"batch": "batched", "experts": "grouped"}
"""The sizes that make another kind of GEMM when they are above 1, and what such a GEMM is called."""
_KIND = [name for name in columns.PROBLEM if name not in (*"MNK", *_SWITCHES, *columns.GROUPING)]


@dataclass(frozen=True)
class Source:
    """A run of the store, the whole store, or a recording."""

    key: int | str
    """The run's number, ALL_RUNS or the recording's name."""
    db: str
    label: str
    device: str = ""
    finished: bool = True
    contents: RunContents | None = None
    """Only a run's are known without opening it."""

    @property
    def option(self) -> Option:
        group = f"On {device_in_words(self.device)}" if self.device else "This store"
        return Option(self.label, self.key, "Recordings" if self.is_recording else group)

    @property
    def is_recording(self) -> bool:
        return self.db == self.key

    @property
    def opening(self) -> Call:
        return Call("open_results", self.db, run=self.key if isinstance(self.key, int) else None)


def recorded_sources() -> list[Source]:
    """They are listed without being unpacked."""
    return [Source(name, name, f"Recorded: {label}") for name, label in menu_labels(PREFIX).items()]


def stored_sources(store: Path, known: Iterable[Source] = ()) -> list[Source]:
    """The store's runs from the newest, then the whole store. Finished `known` runs are not read again."""
    if not (store.exists() and store.stat().st_size):
        return []
    finished = {source.key: source for source in known if source.finished}
    with reading(store) as sql:
        runs = read_runs(sql)[::-1][:_MOST_RUNS].itertuples()
        sources = [finished.get(r.Index) or _run_source(store, r, read_contents(sql, r.Index)) for r in runs]
    whole = Source(ALL_RUNS, str(store), "All runs: each cell's latest reading", finished=False)
    return [*sources, whole] if sources else []


def _run_source(store: Path, run: Any, contents: RunContents) -> Source:
    device = run.device if isinstance(run.device, str) else ""
    sizes = {"x".join(map(str, problem[:3])) for problem in contents.problems}
    shapes = sizes.pop() if len(contents.problems) == 1 else counted(len(contents.problems), "shape")
    specs = [json_field(spec, "problems.spec") for spec in {problem[3] for problem in contents.problems}]
    kinds = [kind for size, kind in _SWITCHES.items() if specs and all(size in spec for spec in specs)]
    words = [tool_names(contents.families) or BASELINE, "/".join(contents.dtypes), *kinds]
    what = f"{' '.join(words)}, {shapes}"
    notes = [] if device else ["not timed" if run.arch == "cpu" else f"compiled for {run.arch}"]
    notes += [run.outcome] * (run.outcome != "complete")
    notes += [run.origin] * (run.origin != "measured")
    label = ", ".join([f"Run {run.Index}: {what}", *notes, f"{run.started:%b %d %H:%M} UTC"])
    return Source(run.Index, str(store), label, device, run.outcome != "unfinished", contents)


def tool_names(families: Iterable[str]) -> str:
    return " + ".join(TOOLS.get(family, family) for family in families if family != BASELINE)


def nearest_comparable(shown: "Part", others: Sequence[Source]) -> Source | None:
    """A run that has cells in common with `shown`: if possible on its device, and the last before it."""
    own = shown.source.contents or _contents_of(shown.source)

    def shares(source: Source) -> bool:
        theirs = source.contents or _contents_of(source)
        return bool(own.problems & theirs.problems and own.kernels & theirs.kernels)

    def distance(source: Source) -> tuple[Any, ...]:
        mine, theirs = shown.source.key, source.key
        if isinstance(mine, int) and isinstance(theirs, int):
            return 0, source.device != shown.source.device, theirs > mine, abs(theirs - mine)
        (card, _, suite), (own_card, _, own_suite) = (str(key).partition("-") for key in (theirs, mine))
        return 1 + source.is_recording, suite != own_suite, card != own_card  # As in recorded:h100-dense.

    usable = (s for s in others if s.key != ALL_RUNS and (shown.setting["arch"] != "cpu" or s.contents))
    return next(filter(shares, sorted(usable, key=distance)), None)


def _contents_of(source: Source) -> RunContents:
    with reading(store_path(source.db)) as sql:
        runs = [read_contents(sql, run) for run in read_runs(sql).index.tolist()]
    problems = frozenset(problem for run in runs for problem in run.problems)
    return RunContents(problems, [], frozenset(kernel for run in runs for kernel in run.kernels))


@dataclass(frozen=True, eq=False)
class Part:
    """What one policy can cover: the rows of one device, timing mode and kind of GEMM, with any sizes."""

    source: Source
    whole: Results
    label: str
    setting: dict[str, Any]
    spec: GemmSpec
    mask: Any
    conditions: list[tuple[str, str, Any]]
    """What picks its rows from the whole: a column, a comparing method of pandas, and a value."""

    @cached_property
    def results(self) -> Results:
        """The results with only this part's rows."""
        narrowed = copy.copy(self.whole)
        narrowed.df = self.whole.df[self.mask] if self.conditions else self.whole.df
        return narrowed

    @cached_property
    def rows(self) -> pd.DataFrame:
        return with_shapes(self.results.df)

    @cached_property
    def leaders(self) -> pd.DataFrame:
        """Each problem's best kernel and its baseline, worked out once since that takes long on many rows."""
        rows = self.rows.reset_index(names=ROW)
        vendor = rows[(rows["family"] == BASELINE) & (rows["status"] == Status.OK)]
        return pd.concat([winners(rows, with_baseline=False), vendor], ignore_index=True)

    @cached_property
    def sizes(self) -> pd.DataFrame:
        return self.results.df[["M", "N", "K"]].drop_duplicates()

    @property
    def timed(self) -> bool:
        return self.setting["mode"] != NO_MODE

    @cached_property
    def has_vendor(self) -> bool:
        return bool(self.rows["speedup"][self.rows["family"] != BASELINE].notna().any())

    @cached_property
    def origins(self) -> list[str]:
        """measured, recorded, imported, compiled, or checked in an interpreter."""
        origins = self.rows["origin"].unique().tolist()
        return origins if self.timed else ["checked" if was_interpreted(self.rows).all() else "compiled"]

    @cached_property
    def provenance(self) -> str:
        """The sentence that follows the tags of `origins`."""
        if self.origins == ["checked"]:
            return "in Triton's interpreter, which tells nothing of speed."
        if not self.timed:
            return f"for {self.setting['arch']}. Nothing was run, so there is no speed."
        where = f"on {device_in_words(self.setting['device'])}"
        if self.origins == ["imported"]:
            return f"from {tool_names(self.rows['family'].unique()) or BASELINE}, {where}. Not timed here."
        when = f"{where}, {self.rows['time'].max():%Y-%m-%d}, {mode_in_words(self.setting['mode'])}."
        return when + " Not from this machine." * (self.origins == ["recorded"])

    @cached_property
    def caveats(self) -> list[str]:
        return list(map(in_panel_words, caveats(self.rows)))

    def variable(self, rows: pd.DataFrame | None = None) -> Variable:
        """`shown`, as the Code tab names it. A plot is given `rows` if these draw the same, only sooner."""
        return Variable("shown", self.results if rows is None else rows)

    def narrowing(self, name: str) -> str:
        """The Python that narrows results of this name to the part."""
        tests = [f"{name}.df[{column!r}].{method}({value!r})" for column, method, value in self.conditions]
        joined = tests[0] if len(tests) == 1 else "\n    " + "\n    & ".join(tests) + "\n"
        return f"{name}.df = {name}.df[{joined}]\n" if tests else ""


def parts_of(source: Source) -> list[Part]:
    """Opens a source, and splits it. A run that has no rows yet has no part."""
    results = source.opening.run()
    keys = results.df[[*columns.SETTING, *_KIND]].assign(**{size: results.df[size] > 1 for size in _SWITCHES})
    if keys.empty:
        return []
    codes, firsts = groups([keys[name] for name in keys])
    heads = keys.iloc[firsts].to_dict("records")
    differing = [name for name in keys if len({head[name] for head in heads}) > 1]
    parts = []
    for code, (head, first) in enumerate(zip(heads, firsts, strict=True)):
        spec = problem_of(results.df.iloc[first]).spec
        conditions = [
            (name, "gt" if head[name] else "eq", 1) if name in _SWITCHES else (name, "eq", head[name])
            for name in differing
        ]
        label = ", ".join([str(spec), *_where(head, heads)])
        setting = {name: head[name] for name in columns.SETTING}
        parts.append(Part(source, results, label, setting, spec, codes == code, conditions))
    return sorted(parts, key=lambda part: -np.count_nonzero(part.mask))


def _where(head: dict[str, Any], heads: list[dict[str, Any]]) -> list[str]:
    """The fewest words that tell a part's device and mode from the other parts'."""
    words = {
        "device": device_in_words(head["device"]) or "compiled only",
        "arch": head["arch"],
        "cu_count": counted(head["cu_count"], "CU") if head["cu_count"] else "CUs unknown",
        "mode": mode_in_words(head["mode"]),
    }
    said = []
    for name in columns.SETTING:
        if any(other[name] != head[name] for other in heads):
            said.append(words[name])
            heads = [other for other in heads if other[name] == head[name]]
    return said
