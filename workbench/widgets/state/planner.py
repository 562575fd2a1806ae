"""From the form to a planned sweep: what each menu offers, which kernels and shapes result, and why not."""

import json
import threading
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from workbench.engine.jobs import Settings
from workbench.families.base import Family
from workbench.families.registry import builtin_family, families_for
from workbench.families.spaces import presets
from workbench.families.user.family import UserFamily
from workbench.formats.document import existing_file
from workbench.formats.problems import suites
from workbench.formats.tally import FileWarning, Problems
from workbench.model.architecture import CPU, Architecture, architectures
from workbench.model.config import SearchSpace
from workbench.model.datatypes import DATATYPES
from workbench.model.errors import InputError, WorkbenchError, counted
from workbench.model.paths import default_store
from workbench.model.reading import BASELINE, LIBRARIES, MODES
from workbench.model.spec import ACTIVATIONS, D_OPERANDS
from workbench.sweeps.hosts import AvailableDevice, list_devices
from workbench.sweeps.plan import Plan, choose_spaces, plan_sweep, with_refinement
from workbench.sweeps.target import Target, choose_target
from workbench.toolchains.devices import architecture_of
from workbench.toolchains.single_kernel import VENDORS
from workbench.widgets.state.basics import (
    Call,
    Memo,
    Menu,
    Option,
    Stamp,
    Variable,
    in_panel_words,
    menu,
    stamp,
    whole_number,
)
from workbench.widgets.state.form import CUSTOM, GRID, KERNEL_FILE, NONE, SWEEP_FILE, TYPED, UPLOADED, Form
from workbench.widgets.state.ticks import TickedSpace, distinct, ticked_space

_STARTER_SUITES = {"cpu": "small", "gpu": "starter"}
_AS_GIVEN = Option("as given", "")
"""The entry of a menu that keeps each problem's own value."""

# The panel shows a file's notes itself. `catch_warnings` would not be safe in its threads.
warnings.filterwarnings("ignore", category=FileWarning, module=r"workbench\.widgets\.")


class Place(NamedTuple):
    """An entry of the Device menu. An architecture that is not `present` can only be compiled for."""

    label: str
    arch: Architecture
    devices: str | None = None
    present: bool = True

    @property
    def key(self) -> str:
        return self.arch.name + f":{self.devices}" * bool(self.devices)


@dataclass(eq=False)
class Preview:
    """What a form comes to. If planning stops at an `error`, what was worked out before it is still here."""

    form: Form
    menus: dict[str, Menu] = field(default_factory=dict)
    space: TickedSpace | None = None
    plan: Plan | None = None
    error: str = ""
    notes: list[str] = field(default_factory=list)
    reading: str = ""
    """Python that reads the same shapes, into the variable `problems`."""
    sweep: Call | None = None
    """The call of `sweep`, to write and to take arguments from. Run executes `plan` instead."""
    tuning: Call | None = None
    """The call of `tune` for the same shapes and kernels, if they can be timed here."""
    files: dict[Path, Stamp] = field(default_factory=dict)
    """The files that it was made from, as they were then."""

    @property
    def is_stale(self) -> bool:
        return any(stamp(path) != then for path, then in self.files.items())

    @property
    def code(self) -> str:
        """Python that runs the same sweep."""
        return self.reading + self.sweep.code("results") if self.sweep else ""

    @property
    def chosen(self) -> dict[str, Any]:
        """Each menu's value."""
        return {name: each.value for name, each in self.menus.items()}

    def planned(self) -> tuple[Plan, Settings]:
        if self.plan is None:
            raise InputError(self.error)
        return self.plan, Settings(self.plan.target.arch, self.plan.target.device, self.menus["mode"].value)

    def offer(self, name: str, options: Any, *defaults: Any) -> Any:
        """Adds the menu for one of the form's fields, and returns its value."""
        self.menus[name] = menu(name, options, getattr(self.form, name), *defaults)
        return self.menus[name].value

    def sweep_file(self) -> str:
        """A sweep file of the kernels that Run would sweep. With a limit, it lists the sampled ones."""
        if self.space is None:
            raise InputError(self.error)
        self.space.check()
        products: list[Any] = self.space.products
        if self.form.limit.strip():
            kernels = [k for each in self.planned()[0].expansions.values() for k in each.legal]
            products = [
                dict(c) for c in dict.fromkeys(k.config for k in kernels if k.family.name != BASELINE)
            ]
        return "[\n  " + ",\n  ".join(map(json.dumps, products)) + "\n]\n"


class Planner:
    """Plans forms, and remembers what is slow to find: the devices, a kernel file's knobs and the shapes."""

    def __init__(self, store: Path, client: object) -> None:
        """`client` is a Dask client, which the form's scheduler replaces if it names one."""
        self._store, self._client, self._lock = store, client, threading.Lock()
        self._last: Preview | None = None
        self._devices: Memo[list[AvailableDevice]] = Memo()
        self._target: Memo[Target] = Memo()
        self._problems: Memo[Problems] = Memo()
        self._kernel_files: dict[Path, Stamp] = {}
        self._readings = 0
        """Raised to have the target read again."""

    @property
    def is_stale(self) -> bool:
        return self._last is not None and self._last.is_stale

    def preview(self, form: Form, afresh: bool = False) -> Preview:
        """It can take seconds. `afresh` also looks again for devices and for changes to built-in kernels."""
        with self._lock:
            if afresh or self._last is None or self._last.form != form or self._last.is_stale:
                if afresh or any(stamp(path) != then for path, then in self._kernel_files.items()):
                    self._readings += 1
                preview = Preview(form)
                try:
                    self._fill(preview)
                except WorkbenchError as error:
                    preview.error = str(error)
                self._last = preview
            return self._last

    def _fill(self, preview: Preview) -> None:
        form, client = preview.form, preview.form.scheduler.strip() or self._client
        mode = preview.offer("mode", MODES)
        preview.offer("activation", [_AS_GIVEN, NONE, *ACTIVATIONS])
        preview.offer("d_operands", [_AS_GIVEN, *D_OPERANDS])
        target, place = self._choose_target(preview, client)
        _offer_types(preview, target)
        try:
            preview.reading, problems = self._read_problems(preview)
            if preview.menus["family"].value != form.family and any(_has_options(p) for p in problems):
                target = self._family_for(preview, place, client, problems)
        except WorkbenchError:
            _choose_space(preview, target, Problems())  # The knobs stay in view while the shapes are mended.
            raise
        preview.notes = list(filter(None, [target.note * place.present, *problems.notes, *preview.notes]))
        space, limit = _choose_space(preview, target, problems), whole_number("At most", form.limit)
        assert preview.space is not None
        preview.space.check()
        dtype = preview.menus["dtype"].value or None
        rounds = None if form.refine.strip() == "0" else whole_number("Refine", form.refine)
        plan = plan_sweep(list(problems), space, target, dtype=dtype, max_instances=limit)
        preview.plan = with_refinement(plan, rounds or 0)
        preview.notes += preview.plan.warnings

        family = preview.menus["family"].value
        preview.sweep = sweep = Call(
            "sweep",
            *([Variable("problems")] if space is None else [Variable("problems"), space]),
            family=form.kernel_file.strip() if family == KERNEL_FILE else family,
            arch=place.arch.name,
            dtype=dtype,
            devices=place.devices,
            client=client if client is None or isinstance(client, str) else client.scheduler.address,  # type: ignore[attr-defined]
            max_instances=limit,
            refine=rounds,
            mode=None if mode == MODES[0] else mode,
            fresh=form.fresh or None,
            db=None if self._store == default_store() else str(self._store),
        )
        if place.present:
            source, model = form.problem_source(preview.menus["shapes"].value)
            shared = {name: x for name, x in sweep.options.items() if name not in ("arch", "fresh", "refine")}
            refine = 0 if form.refine.strip() == "0" else rounds
            preview.tuning = Call("tune", source, **model, **shared, space=space, refine=refine)

    def _choose_target(self, preview: Preview, client: object) -> tuple[Target, Place]:
        form, file = preview.form, preview.form.kernel_file.strip()
        places = _places(self._devices.get((client, self._readings), lambda: list_devices(client)))
        chosen = [p for p in places if p.key == form.device] or [
            p for p in places if p.arch.name == form.device
        ]
        place = chosen[0] if chosen else None
        family: str | None = form.family or None
        if is_file := family == KERNEL_FILE:
            family = file
        elif place and family not in _family_names(place):
            family = None

        def choose() -> Target:
            self._kernel_files = {}
            if is_file and not file:
                raise InputError("give the path of your kernel file, and press Enter")
            if is_file:
                self._watch_kernel_file(Path(file).expanduser(), None)
            name, devices = (place.arch.name, place.devices) if place else (None, None)
            found = choose_target(
                family,
                name,
                bool(place and not place.present),
                devices=devices,
                client=client,
                may_interpret=True,
            )
            if is_file:
                self._watch_kernel_file(Path(file).expanduser(), found.families[0])
            return found

        target = None
        try:
            target = self._target.get((family, place, client, self._readings), choose)
            place = place or next(p for p in places if p.arch.name == target.arch.name)
            return target, place
        finally:  # The menus must be there to mend an error with.
            preview.files |= self._kernel_files
            place = place or places[0]
            groups = {True: "Run on", False: "Compile only, for"}
            devices = [Option(each.label, each.key, groups[each.present]) for each in places]
            preview.menus["device"] = menu("device", devices, place.key)
            used = KERNEL_FILE if is_file else target.families[0].name if target else family
            families = [*_family_names(place), Option("your kernel file", KERNEL_FILE)]
            preview.menus["family"] = menu("family", families, used)
            sources = [Option("Typed, pasted or a path", TYPED), Option("A file or config.json", UPLOADED)]
            sources += [Option("A grid of M, N and K", GRID), *(Option(n, n, "Suites") for n in suites())]
            preview.offer("shapes", sources, _STARTER_SUITES[place.arch.kind])

    def _watch_kernel_file(self, path: Path, family: Family | None) -> None:
        """Notes the files that a kernel needs. Until it imports, any code beside it may be at fault."""
        before, files = self._kernel_files, [path, *(path.glob("*") if path.is_dir() else _code_beside(path))]
        if isinstance(family, UserFamily):
            top = path.resolve().parents[len(Path(family.description.main).parts) - 1]
            files = [path, *(top / name for name in family.sources.files)]
        self._kernel_files = {file: before.get(file) or stamp(file) for file in files}

    def _family_for(self, preview: Preview, place: Place, client: object, problems: Problems) -> Target:
        """The user has named no family, so this takes one that has the problems' options, as `sweep` does."""
        dtype, absent = preview.menus["dtype"].value or None, not place.present
        target = choose_target(
            None,
            place.arch.name,
            absent,
            devices=place.devices,
            client=client,
            problems=problems,
            dtype=dtype,
        )
        preview.menus["family"] = preview.menus["family"]._replace(value=target.families[0].name)
        _offer_types(preview, target)
        return target

    def _read_problems(self, preview: Preview) -> tuple[str, Problems]:
        form, chosen = preview.form, {name: value or None for name, value in preview.chosen.items()}
        source, model = form.problem_source(preview.menus["shapes"].value)
        path = existing_file(source)
        preview.files |= {path: stamp(path)} if path else {}
        as_given = Call("load_problems", source, **model)
        given = self._problems.get((as_given.code(), path and preview.files[path]), as_given.run)

        dtype = chosen["dtype"]
        options = form.problem_options() | {name: chosen[name] for name in ("dtype", "layout", "out_dtype")}
        options["activation"] = "" if chosen["activation"] == NONE else chosen["activation"]
        options["d_operands"] = chosen["d_operands"] and [chosen["d_operands"]]
        options["fast_accumulation"] = (form.fast_accumulation and dtype == "fp8") or None
        if replaced := Counter(p.dtype for p in given if dtype and p.dtype not in (None, dtype)):
            own = " and ".join(f"{name} of {counted(count, 'shape')}" for name, count in replaced.items())
            preview.notes.append(f"The datatype {dtype} replaces the {own}.")
        problems = Call("load_problems", given, **options).run()
        code = Call("load_problems", source, **model, **options).code("problems")
        notes = [note.replace(source, Path(source).name) if path else note for note in given.notes]
        return code, Problems(problems, list(map(in_panel_words, notes)))


def _code_beside(path: Path) -> list[Path]:
    return [file for file in path.parent.glob("*") if file.suffix in (".py", *VENDORS)]


def _family_names(place: Place) -> list[str]:
    """A library's kernels cannot be compiled, so it is offered only where they can run."""
    libraries = [name for name in LIBRARIES if name != BASELINE and builtin_family(name).dtypes(place.arch)]
    return [family.name for family in families_for(place.arch)] + libraries * place.present


def _has_options(problem: Any) -> bool:
    return bool(problem.with_dtype(problem.dtype or "bf16").spec.features)


def _offer_types(preview: Preview, target: Target) -> None:
    family = target.families[0]
    dtypes = family.dtypes(target.arch)
    dtype = preview.offer("dtype", [Option(f"as given, or {dtypes[0]}", ""), *dtypes])
    preview.offer("layout", [_AS_GIVEN, *family.layouts])
    # Only a datatype that is chosen here has known output types.
    preview.offer("out_dtype", [_AS_GIVEN, *(DATATYPES[dtype].all_outputs if dtype else ())])


def _choose_space(preview: Preview, target: Target, problems: Problems) -> Any:
    """Offers the presets and the ticks, and returns the space as `sweep` takes it."""
    form, family, arch = preview.form, target.families[0], target.arch
    dtypes = family.dtypes(arch)
    usual = preview.menus["dtype"].value or dtypes[0]
    formats = [(p.dtype or usual, p.layout, p.experts > 1) for p in problems if (p.dtype or usual) in dtypes]
    formats = list(dict.fromkeys(formats)) or [(usual, preview.menus["layout"].value or "rcr", False)]

    def full(source: str | None) -> SearchSpace:
        """The union, over the problems' datatypes and layouts, of what a sweep of `source` would take."""
        products: list[Any] = []
        for dtype, layout, grouped in formats:
            own = family.space(arch, dtype)
            given = choose_spaces(target, source, dtype, layout, grouped).by_family
            products += (own.overridden_by(given[family.name]) if given else own).products
        return SearchSpace(tuple(distinct(products)))

    options = [Option("default", "")]
    if not isinstance(family, UserFamily) and len(full(None).products) > 1:
        options.append(Option("custom grid", CUSTOM))
    options += [
        Option(name, name, "Presets")
        for name in presets(family.name)
        if not name.startswith(("default", "grouped"))
    ]
    options += [Option(Path(form.sweep_file).name, SWEEP_FILE, "File")] * bool(form.sweep_file)
    chosen, knobs = preview.offer("sweep", options), family.knobs(arch, formats[0][0])
    if chosen == CUSTOM:
        preview.space = replace(ticked_space(SearchSpace.of_defaults(knobs), knobs, form.ticks), changed=True)
        return preview.space.products
    source = form.sweep_file if chosen == SWEEP_FILE else chosen or None
    if chosen == SWEEP_FILE:
        preview.files[Path(form.sweep_file)] = stamp(Path(form.sweep_file))
    preview.space = ticked_space(full(source), knobs, form.ticks)
    return preview.space.products if preview.space.changed else source


def _places(offers: list[AvailableDevice]) -> list[Place]:
    places = []
    for name in dict.fromkeys(offer.device.arch for offer in offers):
        alike = [offer.device for offer in offers if offer.device.arch == name]
        arch = architectures().get(name) or architecture_of(alike[0])
        models = " + ".join(dict.fromkeys(device.name for device in alike))
        if offers[0].worker:
            places.append(Place(f"Cluster: {len(alike)} x {models}", arch))
        elif len(alike) == 1:
            places.append(Place(models, arch))
        else:
            places += [Place(f"GPU {each.index}: {each.name}", arch, str(each.index)) for each in alike]
            places.append(Place(f"All {len(alike)}: {models}", arch, "all"))
    present = {CPU.name, *(place.arch.name for place in places)}
    absent = (arch for arch in architectures().values() if arch.name not in present)
    return places + [Place(f"{arch.name} ({arch.product})", arch, present=False) for arch in absent]
