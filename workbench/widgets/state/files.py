"""The files that pass between the browser and the panel: uploads, imports and downloads."""

import os
from pathlib import Path

from workbench.formats.importing import import_results
from workbench.model.errors import InputError, counted
from workbench.results.output import csv_text
from workbench.widgets.state import downloads
from workbench.widgets.state.basics import whole_number
from workbench.widgets.state.form import SWEEP_FILE, UPLOADED
from workbench.widgets.state.jobs import Task
from workbench.widgets.state.panel_state import Notice, PanelState

_IMPORT_OPTIONS = ("device", "arch", "mode", "dtype")


def upload(state: PanelState, purpose: str, name: str, content: bytes) -> None:
    """Takes a file from the browser. `purpose` is shapes, model, sweep, policy or results."""
    if purpose == "policy":
        state.choose(policy=state.policies.add_file(name, content), adding=None)
        return
    path = state.workspace.keep_upload(name, content)
    if purpose in ("shapes", "model"):
        state.edit(shapes=UPLOADED, shapes_file=path)
        state.choose(form=True, tab="model" if state.choices["tab"] == "model" else "plan")
    elif purpose == "sweep":
        state.edit(sweep=SWEEP_FILE, sweep_file=path, limit="")
    else:
        import_file(state, path)


def download(state: PanelState, what: str) -> downloads.File:
    """`what` is sweep, comparison, scores, results:KIND, policy:FORMAT, model:KIND or listing:TITLE.

    It can also be the kind of a task.
    """
    kind, _, form = what.partition(":")
    if isinstance(task := state.workspace.jobs.get(kind), Task):
        return task.file(form)
    part, entry = state.shown(), state.policy() if kind in ("policy", "scores") else None
    if kind == "sweep":
        return "sweep.json", state.preview().sweep_file().encode()
    if kind == "model" and (tuned := state.models.last()):
        return tuned.file(form)
    if kind == "policy" and entry and entry.policy:
        file, warnings = downloads.policy_file(entry.policy, form, part.source.db if part else None)
        state.notice = Notice([f"{file[0]} is written, but", *warnings]) if warnings else None
        return file
    if kind == "scores" and entry and not isinstance(scores := entry.scores(part, state.rival()[1]), str):
        return "scores.md", scores.to_markdown().encode()
    if kind == "results" and part:
        return downloads.results_file(part.results, form)
    if kind == "comparison" and part and (pairing := state.pairing(part)):
        return "comparison.csv", csv_text(pairing.comparison.df).encode()
    if kind == "listing" and state.selection and (job := state.selection.listings) and job.result:
        return f"{Path(form).name.lower()}.txt", job.result[0][form].encode()
    raise InputError(f"there is no {kind} to download")


def import_file(state: PanelState, path: str | os.PathLike[str]) -> None:
    """Adds a file to the store with the Import view's choices, and shows what it held."""
    given = {name: str(state.choices.get(f"import_{name}", "")).strip() or None for name in _IMPORT_OPTIONS}
    cu_count = whole_number("CUs", state.choices.get("import_cu_count", ""))
    before = {source.key for source in state.sources()}
    done = import_results(Path(path).expanduser(), state.workspace.store, cu_count=cu_count, **given)
    state.refresh()
    state.dismiss()
    added = {s.key: len(s.contents.problems) for s in state.sources() if s.contents and s.key not in before}
    if added:
        state.show(max(added, key=lambda key: added[key]))
    known = f" The store had {done.known:,} already." * bool(done.known)
    notes = [note.replace(str(path), Path(path).name) for note in done.notes]
    notes += [f"They are {len(added)} runs in the menu, one for each device."] * (len(added) > 1)
    state.notice = Notice(
        [f"Imported {counted(done.added, 'reading')} from {Path(path).name}.{known}", *notes]
    )
