"""The controls that choose a sweep. They come from the family's own knobs."""

import html
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from workbench.families.registry import families_for
from workbench.formats.sweep_file import presets
from workbench.model.architecture import CPU
from workbench.model.config import Knob
from workbench.model.errors import InputError
from workbench.workflows.plan import Plan, plan_sweep
from workbench.workflows.target import Target, choose_target

_MAIN_KNOBS = ("pipeline", "tile_m", "tile_n", "tile_k")
_CHOSEN_BELOW = "the values below"
_STARTER_SUITES = {"cpu": "small", "gpu": "starter"}
_LABELLED = {"style": {"description_width": "84px"}, "layout": {"width": "auto"}}


class KnobRow(w.HBox):
    def __init__(self, knob: Knob, on_change: Callable[[Any], None]) -> None:
        self.chips = [
            (value, w.ToggleButton(value in knob.default, description=str(value))) for value in knob.offered
        ]
        for _, chip in self.chips:
            chip.add_class("gw-chip").observe(on_change, "value")
        name = w.HTML(f'<span title="{html.escape(knob.help)}">{html.escape(knob.name)}</span>')
        chips = w.HBox([chip for _, chip in self.chips])
        super().__init__([name.add_class("gw-knob-name"), chips.add_class("gw-chips")])
        self.add_class(f"gw-knob-{knob.name}" if knob.name in _MAIN_KNOBS else "gw-knob")

    @property
    def chosen(self) -> list[Any]:
        return [value for value, chip in self.chips if chip.value]


class SweepForm(w.VBox):
    def __init__(
        self, target: Target, first: Any, problems: str | None, on_change: Callable[[], None]
    ) -> None:
        self._on_change = on_change
        self._building = False
        self._knobs: dict[str, KnobRow] = {}
        # Each entry is what choose_target takes. Asking again for every run picks up edits to a kernel file.
        choices = {
            f"{target.families[0].name} on {target.arch.name}": (
                first or target.families[0].name,
                target.arch,
            )
        }
        for arch in dict.fromkeys([target.arch, CPU]):
            for family in families_for(arch):
                choices.setdefault(f"{family.name} on {arch.name}", (family.name, arch))
        self.target = target
        self.note = w.HTML(html.escape(target.note)).add_class("gw-note")
        self.family = w.Dropdown(options=list(choices.items()), description="Family", **_LABELLED)
        self.dtype = w.Dropdown(description="Datatype", **_LABELLED)
        self.preset = w.Dropdown(description="Sweep", **_LABELLED)
        self.shapes = w.Textarea(
            _STARTER_SUITES[target.arch.kind],
            description="Shapes",
            placeholder="MxNxK, MxNxK; or a suite, a file, a pasted table",
            rows=2,
            **_LABELLED,
        ).add_class("gw-shapes")
        self._knob_box = w.VBox()
        super().__init__([self.note, self.family, self.dtype, self.shapes, self.preset, self._knob_box])
        self._show_family()
        self.shapes.value = problems or self.shapes.value
        for control in (self.dtype, self.preset, self.shapes):
            control.observe(self._changed, "value")

    def reload_family(self) -> None:
        """Reads the chosen family afresh. The chosen values stay unless its knobs have changed."""
        source, arch = self.family.value
        before = self._describe()
        self.target = choose_target(source, arch.name, compile_only=False)
        self.note.value = html.escape(self.target.note)
        if self._describe() != before:
            self._show_family()

    def plan(self) -> Plan:
        space: Any = self.preset.value
        if space == _CHOSEN_BELOW:
            space = {name: row.chosen for name, row in self._knobs.items()}
            if empty := [name for name, values in space.items() if not values]:
                raise InputError(f"choose at least one value of {empty[0]}")
            family = self.target.families[0]
            defaults = {
                knob.name: set(knob.default) for knob in family.knobs(self.target.arch, self.dtype.value)
            }
            space = {name: values for name, values in space.items() if set(values) != defaults[name]}
        return plan_sweep(self.shapes.value, space, self.target, dtype=self.dtype.value)

    def _describe(self) -> object:
        family, arch = self.target.families[0], self.target.arch
        return family.name, arch.name, [(dtype, family.knobs(arch, dtype)) for dtype in family.dtypes(arch)]

    def _show_family(self) -> None:
        family = self.target.families[0]
        self._building = True
        if self.shapes.value in _STARTER_SUITES.values():
            self.shapes.value = _STARTER_SUITES[self.target.arch.kind]
        self.dtype.options = family.dtypes(self.target.arch)
        self.dtype.value = self.dtype.options[0]
        self.preset.options = [
            (_CHOSEN_BELOW, _CHOSEN_BELOW),
            *((f"preset: {p}", p) for p in presets(family.name)),
        ]
        self.preset.value = _CHOSEN_BELOW
        self._building = False
        self._show_knobs()

    def _show_knobs(self) -> None:
        self._shown = self.target.families[0].knobs(self.target.arch, self.dtype.value)
        self._knobs = {knob.name: KnobRow(knob, self._changed) for knob in self._shown}
        main = [row for name, row in self._knobs.items() if name in _MAIN_KNOBS] or list(
            self._knobs.values()
        )[:4]
        rest = [row for row in self._knobs.values() if row not in main]
        self._knob_box.children = [
            *main,
            *([w.Accordion([w.VBox(rest)], titles=["More knobs"])] if rest else []),
        ]
        self._knob_box.layout.display = None if self.preset.value == _CHOSEN_BELOW else "none"

    def _changed(self, change: Any) -> None:
        if self._building:
            return
        if self.target.families[0].knobs(self.target.arch, self.dtype.value) != self._shown:
            self._show_knobs()
        self._knob_box.layout.display = None if self.preset.value == _CHOSEN_BELOW else "none"
        self._on_change()
