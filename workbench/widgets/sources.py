"""Which results the panel shows, and the label that says where they come from."""

import html
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import ipywidgets as w
import pandas as pd

from workbench.model.reading import BASELINE, Status
from workbench.plots.selection import UNLIKE, groups, with_shapes
from workbench.results.frames import list_runs
from workbench.results.recordings import PREFIX, recording, recordings
from workbench.results.results import Results, store_path
from workbench.results.winners import winners
from workbench.widgets.code import call
from workbench.widgets.parts import Choice, row, shown, slug
from workbench.widgets.tasks import Tasks

_SCOPE = [*UNLIKE, "cu_count", "out_dtype", "fast_accumulation"]
_MOST_RUNS = 50
_BADGES = {"measured": "Measured", "recorded": "Recorded", "imported": "Imported"}


class Source(NamedTuple):
    db: str
    run: int | None = None

    def open(self) -> Results:
        return Results(store_path(self.db), self.run)

    def code(self, name: str) -> str:
        return call(f"{name} = workbench.open_results", self.db, **({"run": self.run} if self.run else {}))


@dataclass(frozen=True, eq=False)
class Shown:
    """The rows of one device and kind of problem."""

    source: Source
    results: Results
    rows: pd.DataFrame
    filters: dict[str, Any] = field(default_factory=dict)
    """What chooses `rows` from `results`."""
    leaders: pd.DataFrame = field(init=False)
    """Each problem's best kernel and its baseline, worked out once since that takes long on many rows."""

    def __post_init__(self) -> None:
        vendor = self.rows[(self.rows["family"] == BASELINE) & (self.rows["status"] == Status.OK)]
        leaders = pd.concat([winners(self.rows, with_baseline=False), vendor], ignore_index=True)
        object.__setattr__(self, "leaders", leaders)


def list_sources(store: Path) -> list[tuple[str, Source]]:
    """The store's runs from the newest, the whole store, and the recordings."""
    sources = []
    if store.exists() and len(runs := list_runs(store)):
        sources += [
            (_run_label(run), Source(str(store), run.Index)) for run in runs[::-1][:_MOST_RUNS].itertuples()
        ]
        sources.append(("All runs: each cell's latest reading", Source(str(store))))
    return sources + _recorded_sources()


def _recorded_sources() -> list[tuple[str, Source]]:
    last = {name: list_runs(recording(name)).iloc[-1] for name in recordings()}
    return [
        (f"Recorded: {name.removeprefix(PREFIX)}, {run['started']:%Y-%m-%d}", Source(name))
        for name, run in last.items()
    ]


class SourcePicker(w.VBox):
    def __init__(self, store: Path, on_show: Callable[[Shown | None], None], tasks: Tasks) -> None:
        self._store, self._on_show, self._tasks = store, on_show, tasks
        self._scopes: dict[str, Shown] = {}
        self._follows = False
        self.source = Choice("Results", self._chosen)
        self.scope = Choice("Part", lambda: tasks.submit("source", self._show))
        self.badge = w.HTML().add_class("gw-badge")
        shown(self.scope, False)
        super().__init__([row(self.source, self.scope), self.badge, tasks.error])
        tasks.submit("source", self._open_first)

    def follow(self) -> None:
        """Shows the next run as it fills, until the user chooses something else."""
        self._follows = True

    def rows_arrived(self, run: int) -> str:
        source = Source(str(self._store), run)
        results = source.open()

        def show() -> None:
            self.source.offer(list_sources(self._store), self.source.value)
            if (self._follows or self.source.value == source) and len(results):
                self._follows = False
                self.source.choose(source)
                self._adopt(source, results)

        self._tasks.submit("source", show)
        return repr(results)

    def _open_first(self) -> None:
        """The last run that has any rows. A store that cannot be read leaves the recordings."""
        sources = _recorded_sources()
        try:
            sources = list_sources(self._store)
        finally:
            self.source.offer(sources)
            opened = ((source, source.open()) for _, source in sources)
            if first := next((pair for pair in opened if len(pair[1])), None):
                self.source.choose(first[0])
                self._adopt(*first)

    def _chosen(self) -> None:
        self._follows, source = False, self.source.value
        self.badge.value = "Loading"
        self._tasks.submit("source", lambda: self._adopt(source, source.open()))

    def _adopt(self, source: Source, results: Results) -> None:
        rows = with_shapes(results.df)
        codes, firsts = groups([rows[name] for name in _SCOPE])
        heads = rows.iloc[firsts][_SCOPE]
        differing = [name for name in _SCOPE if heads[name].nunique() > 1]
        self._scopes = {}
        for code, head in enumerate(heads.to_dict("records")):
            own = rows if len(heads) == 1 else with_shapes(rows[codes == code].drop(columns="shape"))
            self._scopes[_scope_label(head, differing)] = Shown(
                source, results, own, {k: head[k] for k in differing}
            )
        largest = max(self._scopes, key=lambda label: len(self._scopes[label].rows), default=None)
        self.scope.offer([(label, label) for label in self._scopes], largest)
        shown(self.scope, len(self._scopes) > 1)
        self._show()

    def _show(self) -> None:
        current = self._scopes.get(self.scope.value)
        self.badge.value = _badge(current.rows) if current else "This run has no rows."
        self._on_show(current)


def _run_label(run: Any) -> str:
    where = run.device if isinstance(run.device, str) and run.device else f"compile only, {run.arch}"
    notes = [run.origin] * (run.origin != "measured") + [run.outcome] * (run.outcome != "complete")
    return ", ".join([f"Run {run.Index}: {where}", f"{run.started:%Y-%m-%d %H:%M} UTC", *notes])


def _scope_label(head: dict[str, Any], differing: list[str]) -> str:
    words = head | {
        "device": head["device"] or "compile only",
        "cu_count": f"{head['cu_count']} CUs",
        "out_dtype": "" if head["out_dtype"] == head["dtype"] else f"to {head['out_dtype']}",
        "fast_accumulation": "fast accumulation" * head["fast_accumulation"],
    }
    order = [
        "dtype",
        "out_dtype",
        "layout",
        "d_operands",
        "fast_accumulation",
        "device",
        "arch",
        "cu_count",
        "mode",
    ]
    return ", ".join(filter(None, (words[name] for name in order if name in ("dtype", *differing))))


def _badge(rows: pd.DataFrame) -> str:
    first = rows.iloc[0]
    if not first["device"]:
        kinds, text = ["Compiled only"], f"for {first['arch']}. Nothing was run, so there is no speed."
    else:
        kinds = [_BADGES.get(origin, origin) for origin in rows["origin"].unique()]
        when = "" if kinds == ["Imported"] else f", {rows['time'].max():%Y-%m-%d}, {first['mode']} mode"
        elsewhere = ". Not from this machine." * (kinds == ["Recorded"])
        text = f"on {first['device']}{when}{elsewhere}"
    tags = (f'<span class="gw-tag gw-{slug(kind)}">{html.escape(kind)}</span>' for kind in kinds)
    return f"{' '.join(tags)} {html.escape(text)}"
