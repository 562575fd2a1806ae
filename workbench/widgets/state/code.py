"""The Code tab: Python that runs the form's sweep, and gives what the tabs that were opened show."""

from collections.abc import Callable
from contextlib import suppress

from workbench.model.errors import InputError, WorkbenchError
from workbench.widgets.state import tabs
from workbench.widgets.state.basics import Call
from workbench.widgets.state.panel_state import PanelState
from workbench.widgets.state.policies import PolicyEntry
from workbench.widgets.state.sources import Part
from workbench.widgets.state.tasks import Confirmation, VariantComparison

_IMPORTS = "from IPython.display import display\n\nimport workbench\n"
_APART = "# The form's sweep. Nothing above needs it: leave it out to draw without measuring.\n"


def code_of(state: PanelState) -> str:
    preview = state.preview()
    sweep = preview.code or f"# The form has no sweep yet: {' '.join(preview.error.split())}\n"
    blocks, last = [_IMPORTS], sweep
    if (part := state.shown()) is not None:
        if state.is_forms_run(part):
            blocks, last = [_IMPORTS, sweep, "shown = results\n" + part.narrowing("shown")], ""
        else:  # The plots must not wait for a sweep that they do not show, and that may take hours.
            blocks.append(part.source.opening.code("shown") + part.narrowing("shown"))
            last = _APART * bool(preview.code) + sweep
        writers: dict[str, Callable[[], str]] = {
            "overview": lambda: tabs.overview(part).code(),
            "heatmap": lambda: state.heatmap(part).call.code(),
            "kernel": lambda: _kernel_code(state, part),
            "shapes": lambda: (
                call.code()
                if (call := tabs.shapes_plot(part, state.choices)[1])
                else "display(shown.best())\n"
            ),
            "policies": lambda: _policy_code(state, part),
            "compare": lambda: _compare_code(state, part),
        }
        for tab in (tab for tab in writers if tab in state.visited):
            with suppress(WorkbenchError):  # The tab shows the error, and has nothing to reproduce.
                blocks.append(writers[tab]())
    if "model" in state.visited and (tuned := state.models.last()):
        blocks.append(f"{tuned.code}display(tuned, tuned.report.figure)\n")
    return "\n".join(filter(None, [*blocks, last]))


def _kernel_code(state: PanelState, part: Part) -> str:
    if state.choices.get("kernel_view") != "explain":
        return ""
    selection = state.inspected(part)
    return tabs.explanation(selection.part, selection.cell, counters=bool(selection.counters)).code()


def _compare_code(state: PanelState, part: Part) -> str:
    if state.choices.get("compare_what") == "variants":
        task = state.workspace.jobs.get(VariantComparison.kind)
        return task.code if isinstance(task, VariantComparison) else ""
    return pairing.code if (pairing := state.pairing(part)) else ""


def _policy_code(state: PanelState, part: Part) -> str:
    def making(entry: PolicyEntry, name: str) -> str:
        fitted_on, call = state.fits.get(entry.source, (None, None))
        return (call if call and fitted_on is part else Call("load_policy", entry.source)).code(name)

    if (entry := state.policy()) is None or entry.error:
        return ""
    code, rival = making(entry, "policy"), state.rival()[1]
    view = tabs.policy_views(entry, part, state.choices).value
    task = state.workspace.jobs.get(Confirmation.kind)
    if view == "confirm" and isinstance(task, Confirmation) and task.entry.source == entry.source:
        return code + ("" if isinstance(task.rival, str) else making(task.rival, "rival")) + task.call.code()
    if not isinstance(entry.scores(part, rival), str):
        code += "" if isinstance(rival, str) else making(rival, "rival")
        code += entry.scoring(part, rival).code("scores") + "display(scores)\n" * (view == "scores")
    with suppress(InputError):
        code += tabs.policy_plot(entry, part, view, rival).code() if view in tabs.POLICY_PLOTS else ""
    return code + "display(policy)\n" * (view == "rules")
