"""The panel's state: the form, the running sweep, the results shown, the selection and the policies."""

import os
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from workbench.model.errors import InputError, WorkbenchError, unknown
from workbench.model.reading import BASELINE
from workbench.results.results import store_path
from workbench.sweeps.inspection import listings
from workbench.sweeps.run import Execution
from workbench.toolchains.cache import digest
from workbench.widgets.state import tabs
from workbench.widgets.state.basics import Call, Memo, Menu, menu, stamp
from workbench.widgets.state.comparing import Comparer, Pairing
from workbench.widgets.state.form import Form, first_form
from workbench.widgets.state.heatmap import FILTER, HeatmapView, heatmap_view
from workbench.widgets.state.jobs import BackgroundJob, CancellableJob, FitJob, SweepJob, TuneJob
from workbench.widgets.state.model import TunedModels, tuning_call
from workbench.widgets.state.outlook import Outlook, resuming
from workbench.widgets.state.planner import Planner, Preview
from workbench.widgets.state.policies import Policies, PolicyEntry, rivals
from workbench.widgets.state.selection import Selection, best_of
from workbench.widgets.state.sources import Part, Source, parts_of, recorded_sources, stored_sources
from workbench.widgets.state.tasks import Confirmation, SelfTestRun, VariantComparison
from workbench.widgets.state.workspace import workspace_of

TABS = ("overview", "heatmap", "kernel", "shapes", "policies", "model", "compare", "export", "code")
SIDE_TABS = ("plan", "import", "machine")
"""Views that are opened from the form, the Results menu or the end of the bar, and are not among the tabs."""


class Notice(NamedTuple):
    """What came of the user's last action."""

    lines: list[str]
    is_error: bool = False


class PanelState:
    """The methods that change something return at once. What follows from a change is worked out on demand.

    Attributes:
        form: The sweep's form.
        choices: What the user chose in the views, by name. A choice holds wherever it is on offer.
        visited: The tabs that have been opened.
        fits: By its source, each policy that this panel has fitted, with the results and the call.
        revisions: How often "form", "results", "policies" and "jobs" have changed outside the panel.
    """

    def __init__(
        self,
        *,
        family: str | os.PathLike[str] | None = None,
        arch: str | None = None,
        problems: str | os.PathLike[str] | None = None,
        db: str | os.PathLike[str] | None = None,
        client: object = None,
    ) -> None:
        """The arguments are those of `Workbench`."""
        self.workspace = workspace_of(store_path(db))
        self.policies = Policies(self.workspace)
        self.models = TunedModels(self.workspace, self.policies)
        self.choices: dict[str, Any] = {"tab": "heatmap", "form": True}
        self.selection: Selection | None = None
        self.notice: Notice | None = None
        self.store_error = ""
        self.revisions: Counter[str] = Counter()
        self._planner = Planner(self.workspace.store, None if isinstance(client, str) else client)
        self._comparer, self._lock = Comparer(), threading.RLock()
        self._parts: Memo[list[Part]] = Memo()
        self._outlook: Memo[Outlook] = Memo()
        self._suggested: Memo[Selection] = Memo()
        self._sources: list[Source] = []
        self._versions: dict[str, object] = {}
        self.visited = {"heatmap"}
        self.fits: dict[str, tuple[Part, Call]] = {}
        self._drawn: Part | None = None
        self.dismiss()  # A job that ended before this panel was made is old news.
        self._followed: set[CancellableJob] = set(self._dismissed)
        self._arguments = [
            None if each is None else os.fspath(each)
            for each in (family, arch, problems, client if isinstance(client, str) else None)
        ]
        self.form = self._kept_form() or first_form(self._arguments, client)

    # The form

    def edit(self, **changes: Any) -> None:
        """Sets fields of the form. Ticks and a sweep file are dropped with the family that they were for."""
        form = self.form.edited(**changes)
        if "device" in changes and "family" not in changes and (form.sweep or form.ticks):
            before, after = (self._planner.preview(each).chosen.get("family") for each in (self.form, form))
            form = form if before == after else form.edited(sweep=changes.get("sweep", ""))
        self._set_form(form)

    def tick(self, knob: str, value: str, on: bool) -> None:
        """Ticks or unticks one of a knob's values, which is given as JSON."""
        self._set_form(self.form.ticked(knob, value, on))

    def reset_ticks(self) -> None:
        self._set_form(replace(self.form, ticks=()))

    def preview(self) -> Preview:
        return self._planner.preview(self.form)

    def outlook(self, preview: Preview) -> Outlook:
        """Raises the error that keeps the form from being planned."""

        def look() -> Outlook:
            plan, settings = preview.planned()
            plan = resuming(plan, self._unfinished_since(preview))
            return Outlook.of(plan, settings, self.workspace.store, preview.form.fresh)

        busy = self.workspace.is_running(SweepJob.kind)
        return self._outlook.get((preview, busy or stamp(self.workspace.store)), look)

    def run(self) -> CancellableJob:
        """Starts the form's sweep in the background."""
        workspace, form, record = self.workspace, self.form, dict[str, Any]()

        def prepare() -> Execution:
            preview = self._planner.preview(form, afresh=True)
            plan, settings = preview.planned()
            record.update(code=digest(preview.code), first=self._unfinished_since(preview))
            return Execution(resuming(plan, record["first"]), settings, workspace.store, form.fresh)

        def began(run: int) -> None:
            record.update(run=run, first=record["first"] or run)
            workspace.keep(last_sweep=dict(record))

        self._set_form(form)
        self._start(SweepJob, prepare, began, lambda: workspace.keep(last_sweep=record | {"first": 0}))
        return workspace.jobs[SweepJob.kind]

    def _set_form(self, form: Form) -> None:
        self.form = form
        self.dismiss()
        self.workspace.keep(form=asdict(form), arguments=self._arguments)

    def _kept_form(self) -> Form | None:
        """The last form on this store, unless the panel is now made with other arguments than it was then."""
        kept = self.workspace.kept("form", dict)
        if kept and (not any(self._arguments) or self._arguments == self.workspace.kept("arguments", list)):
            with suppress(TypeError, ValueError):
                return Form.from_json(kept)
        return None

    def _last_sweep_of(self, preview: Preview) -> dict[str, Any]:
        """The record of the last sweep on this store, if it was this very one."""
        last = self.workspace.kept("last_sweep", dict)
        return last if preview.code and last.get("code") == digest(preview.code) else {}

    def is_forms_run(self, part: Part) -> bool:
        """Whether these are the results of the form's sweep, as the form is now."""
        return part.source.key == self._last_sweep_of(self.preview()).get("run")

    def _unfinished_since(self, preview: Preview) -> int:
        """The run with which this sweep began, if it was stopped before its end. Otherwise 0."""
        first = self._last_sweep_of(preview).get("first")
        return first if isinstance(first, int) and self.workspace.store.exists() else 0

    # Jobs

    @property
    def jobs(self) -> list[CancellableJob]:
        """The jobs that are running, or that ended with something to say."""
        return [job for job in self.workspace.jobs.values() if job not in self._dismissed and job.status]

    def cancel(self, kind: str) -> None:
        if job := self.workspace.jobs.get(kind):
            job.cancel()

    def confirm(self) -> None:
        """Starts to check and time the chosen policy's picks on this machine."""
        if (entry := self.policy()) is None:
            raise InputError("there is no policy to confirm")
        self._start(Confirmation, entry, self.rival()[1], self.shown(), self.workspace.store, self.choices)

    def compare_variants(self, code: bool) -> None:
        """Starts to compare the Compare tab's two variants: their machine code, or else their times."""
        self.choose(diff=None)
        self._start(VariantComparison, self._planner.preview(self.form, afresh=True), self.choices, code)

    def self_test(self) -> None:
        self._start(SelfTestRun, self.workspace.folder, self.choices)

    def _start(self, job: type[CancellableJob], *arguments: Any) -> None:
        if (last := self.workspace.jobs.get(job.kind)) and last.running:
            raise InputError(f"{last.doing} has not ended; cancel it, or wait for it")
        self.dismiss()
        self.workspace.jobs = self.workspace.jobs | {job.kind: job(*arguments)}

    def dismiss(self) -> None:
        """Puts away the notice, and the last words of jobs that have ended."""
        self.notice = None
        self._dismissed: set[CancellableJob] = {
            job for job in self.workspace.jobs.values() if not job.running
        }

    def wait(self) -> None:
        """Waits for every job, and takes in what they made."""
        for job in (*self.workspace.jobs.values(), *(self.selection.jobs if self.selection else ())):
            job.wait()
        self.refresh()

    def refresh(self) -> None:
        """Takes in what has changed outside this panel, and counts it in `revisions`."""
        with self._lock:
            jobs, selection = self.workspace.jobs, self.selection
            sweep = jobs.get(SweepJob.kind)
            versions: dict[str, object] = {
                "form": (sweep, sweep and sweep.running, self._planner.is_stale and object()),
                "results": stamp(self.workspace.store),
                "policies": self.policies.stamps(),
                "jobs": (
                    [(job, job.version) for job in jobs.values()],
                    [(job, job.running) for job in (selection.jobs if selection else ())],
                ),
            }
            changed = {name for name, now in versions.items() if now != self._versions.get(name, ())}
            if "results" in changed:
                self._list_sources()
            self._versions = versions
            if isinstance(sweep, SweepJob) and sweep not in self._followed and self._has_rows(sweep):
                self._followed.add(sweep)
                self.show(sweep.run)
                changed.add("results")
            for job in map(jobs.get, (FitJob.kind, TuneJob.kind)):
                if job and job not in self._followed and job.result:
                    self._followed.add(job)
                    self.choose(policy=job.result, adding=None)
                    changed.add("policies")
            self.revisions.update(changed)

    # The results that are shown

    def choose(self, **choices: Any) -> None:
        """Makes choices in the views, such as `tab`, `results`, `part`, `x`, `policy` or `old`."""
        if "tab" in choices:
            if choices["tab"] not in (*TABS, *SIDE_TABS):
                raise unknown("tab", choices["tab"], TABS)
            self.visited.add(choices["tab"])
        if "results" in choices:
            if sweep := self.workspace.jobs.get(SweepJob.kind):
                self._followed.add(sweep)  # Its first rows must not replace the user's choice.
            self.dismiss()
        if choices.keys() & {"results", "part"}:
            self.selection = None
        self.choices = self.choices | choices

    def clear_filters(self) -> None:
        self.choices = {name: value for name, value in self.choices.items() if not name.startswith(FILTER)}

    def sources(self) -> list[Source]:
        if "results" not in self._versions:
            self.refresh()
        return self._sources

    def source(self) -> Source:
        """The chosen source. At first that is the last run with any kernel in it, or else a recording."""
        sources = {source.key: source for source in self.sources()}
        if self.choices.get("results") not in sources:
            usable = (s for s in sources.values() if s.is_recording or (s.contents and s.contents.kernels))
            self.choices["results"] = next(usable).key
        return sources[self.choices["results"]]

    def parts(self) -> list[Part]:
        source = self.source()
        return self._parts.get((source.key, self._version_of(source)), lambda: parts_of(source))

    def shown(self) -> Part | None:
        """The chosen part of the chosen results. None if they have no rows."""
        parts = self.parts()
        return next((p for p in (*(p for p in parts if p.label == self.choices.get("part")), *parts)), None)

    def show(self, key: int | str) -> None:
        """Turns to new results, and folds the form away."""
        tab = "heatmap" if self.choices["tab"] in SIDE_TABS else self.choices["tab"]
        self.selection = None
        self.choices = self.choices | {"results": key, "tab": tab, "form": False}

    def _list_sources(self) -> None:
        try:
            stored, self.store_error = stored_sources(self.workspace.store, self._sources), ""
        except WorkbenchError as error:
            stored, self.store_error = [], str(error)
        self._sources = stored + recorded_sources()

    def _has_rows(self, sweep: SweepJob) -> bool:
        is_listed = any(source.key == sweep.run for source in self._sources)
        return bool(sweep.progress and sweep.progress.done and is_listed)

    def _version_of(self, source: Source) -> object:
        return None if source.finished else self._versions["results"]

    # The views of results

    def heatmap(self, part: Part) -> HeatmapView:
        return heatmap_view(part, self.choices)

    def drawing(self) -> Part | None:
        """As `shown`, and remembers it for `select`. A running sweep can renumber its rows at any time."""
        self._drawn = self.shown()
        return self._drawn

    def select(self, row: int) -> None:
        """Opens the Kernel tab on a row of the results as they were last drawn."""
        if (part := self._drawn or self.shown()) is None or row not in part.rows.index:
            raise InputError(f"the results that are shown have no row {row}")
        self.selection = Selection(part, part.rows.loc[row])
        self.choose(tab="kernel")

    def inspected(self, part: Part) -> Selection:
        """The selection. Until there is one, the best kernel of the heatmap's shape stands in."""
        shape = self.choices.get("shape")
        self.selection = self.selection and self.selection.within(part)
        return self.selection or self._suggested.get((part, shape), lambda: best_of(part, shape))

    def listings(self, selection: Selection) -> BackgroundJob:
        """Reading a kernel's source and machine code may mean compiling it again, so it is a job."""
        self.selection = selection
        if selection.listings is None:
            selection.listings = BackgroundJob(lambda: listings(selection.part.results, selection.cell))
        return selection.listings

    def read_counters(self) -> None:
        """Launches the Kernel tab's kernel under the profiler, which takes some seconds."""
        if (part := self.shown()) is not None:
            self.selection = selection = self.inspected(part)
            selection.counters = BackgroundJob(
                tabs.explanation(selection.part, selection.cell, counters=True).run
            )

    def old_menu(self, part: Part) -> Menu:
        return self._comparer.menu(part, self.sources(), self.choices)

    def pairing(self, part: Part) -> Pairing | None:
        """None if no other results have a cell in common with these, and the user chose none."""
        key = self.old_menu(part).value
        old = next((source for source in self.sources() if source.key == key), None)
        return self._comparer.pairing(part, old, self._version_of(old), self.choices) if old else None

    # Policies

    def policy(self) -> PolicyEntry | None:
        """The chosen policy. Until the user chooses, the newest that suits the results, if any does."""
        entries = self.policies.entries()[::-1]
        if chosen := [entry for entry in entries if entry.source == self.choices.get("policy")]:
            return chosen[0]
        return min(entries, key=lambda entry: bool(entry.mismatch(self.shown())), default=None)

    def policy_menu(self) -> Menu:
        entries, chosen = self.policies.entries()[::-1], self.policy()
        return menu("policy", [(entry.name, entry.source) for entry in entries], chosen and chosen.source)

    def rival(self, choice: str = "rival") -> tuple[Menu, PolicyEntry | str]:
        """The menu of baselines for scores, or with "fit_baseline" for the next fit, and the chosen one."""
        entries = self.policies.entries()
        options = menu(choice, rivals(entries, self.shown()), self.choices.get(choice))
        return options, next((entry for entry in entries if entry.source == options.value), BASELINE)

    def fit(self) -> None:
        """Starts to fit a policy to the results that are shown, and to keep it with the store."""
        if (part := self.shown()) is None or not part.timed:
            raise InputError("a policy is fitted to times, and these results have none")
        call, name = tabs.fitting(part, self.rival("fit_baseline")[1], self.choices)

        def fit_and_keep() -> str:
            source = self.policies.add_fit(call.run(), name)
            self.fits[source] = part, call
            return source

        self._start(FitJob, name, fit_and_keep)

    def open_policy(self, source: str) -> None:
        """Adds a policy by its name or its path, and chooses it."""
        self.choose(policy=self.policies.add_source(source, self.shown()), adding=None)

    # The model

    def tuning_call(self) -> Call:
        return tuning_call(self.preview(), self.choices.get("model_budget", ""))

    def tune(self) -> None:
        """Starts to tune the form's shapes as one model, and to keep the policy with the store."""
        self._start(TuneJob, partial(self.models.tune, self.tuning_call()))
