"""The long calls that the panel makes beside sweeps and fits, and what each is given."""

from pathlib import Path
from typing import Any

from workbench.comparison.ab_test import is_family
from workbench.comparison.code import CodeComparison
from workbench.model.columns import GROUPING, SETTING
from workbench.model.errors import InputError, counted
from workbench.policies.policy import Scope
from workbench.policies.policy_set import fitted_in
from workbench.results.output import csv_text
from workbench.sweeps.selftest.run import self_test
from workbench.sweeps.selftest.steps import Step
from workbench.toolchains.devices import cpu_device, survey_gpus
from workbench.widgets.state.basics import Call, Choices, Menu, Variable, menu, percentage
from workbench.widgets.state.downloads import File
from workbench.widgets.state.form import typed_shapes
from workbench.widgets.state.jobs import Task
from workbench.widgets.state.planner import Preview
from workbench.widgets.state.policies import PolicyEntry
from workbench.widgets.state.sources import Part


class Confirmation(Task):
    """Checks and times a policy's picks on this machine, into the panel's store. Its result is `Scores`."""

    kind = "confirm"

    def __init__(
        self, entry: PolicyEntry, rival: PolicyEntry | str, part: Part | None, store: Path, choices: Choices
    ) -> None:
        if entry.policy is None:
            raise InputError(entry.error)
        self.entry, self.rival, typed = entry, rival, str(choices.get("confirm_shapes", ""))
        options: dict[str, Any] = {"problems": typed_shapes(typed) if typed.strip() else None}
        if part and self.takes_shapes_of(entry, part):
            options |= _kind_of(part)
            options["problems"] = options["problems"] or _shapes_of(part)
        elif not (options["problems"] or fitted_in(entry.policy)):
            raise InputError(f"{entry.name} has no shapes of its own, so type some to confirm it on")
        baseline = rival if isinstance(rival, str) else Variable("rival", rival.policy)
        policy = Variable("policy", entry.policy)
        self.call = Call(
            "score_policies", policy, str(store), baseline=baseline, confirm=True, progress=False, **options
        )
        super().__init__(f"Confirming the picks of {entry.name}", self.call.run)

    @staticmethod
    def takes_shapes_of(entry: PolicyEntry, part: Part | None) -> bool:
        """Whether the results that are shown give the shapes, where the user types none."""
        return part is not None and not entry.mismatch(part)

    def file(self, what: str) -> File:
        return "confirmed.md", self.result.to_markdown().encode()


def _shapes_of(part: Part) -> list[dict[str, Any]]:
    """A part's shapes as `load_problems` takes them, with their routings and their weights."""
    rows, dims = part.results.df, Scope(**part.setting, spec=part.spec).dims
    others = GROUPING[1:] * part.spec.grouped + ["weight"] * bool(rows["weight"].ne(1).any())
    return rows.drop_duplicates(dims, keep="last")[dims + others].to_dict("records")


def _kind_of(part: Part) -> dict[str, Any]:
    """The filters that name a part's kind of GEMM. Its device is left out, as the picks run on this one."""
    filters = Scope(**part.setting, spec=part.spec).filters
    return {name: value for name, value in filters.items() if value and name not in SETTING}


class VariantComparison(Task):
    """Compares two variants on the form's shapes and kernels, by their machine code or by their times."""

    kind = "variants"

    def __init__(self, preview: Preview, choices: Choices, code: bool) -> None:
        plan, sweep = preview.planned()[0], preview.sweep
        assert sweep is not None
        family = sweep.options["family"]
        old, new = (str(choices.get(f"variant_{side}", "")).strip() for side in ("old", "new"))
        if not (old or new):
            raise InputError("give at least one variant: a kernel file, a folder of sources or KNOB=VALUE")
        if not code and (plan.target.device is None or "client" in sweep.options):
            raise InputError("variants are timed on this machine's device, and the form names another")
        self.variants = old or family, new or family
        named = [each for each in self.variants if is_family(each)]
        is_forms = len(named) < 2 or family in named
        options = {name: sweep.options.get(name) for name in ("dtype", "max_instances")}
        options |= {"space": next(iter(sweep.arguments[1:]), None) if is_forms else None}
        if code:
            options |= {"code": True, "arch": plan.target.arch.name}
        else:
            threshold = percentage("Threshold", choices.get("threshold", ""))
            options |= {"mode": sweep.options.get("mode"), "threshold": threshold}
        self.call = Call(
            "compare",
            *self.variants,
            family=None if named else family,
            problems=Variable("problems", list(plan.problems)),
            progress=False,
            **options,
        )
        self.code = preview.reading + self.call.code()
        self.is_code = code
        doing = "Compiling" if code else "Timing"
        super().__init__(f"{doing} two variants on {counted(len(plan.problems), 'shape')}", self.call.run)

    @property
    def plot(self) -> Call:
        return Call("plots.changes", Variable("comparison", self.result))

    def file(self, what: str) -> File:
        if what == "diff" and isinstance(self.result, CodeComparison):
            return "variants.diff", "".join(f"{text}\n" for text in self.result.diffs.values()).encode()
        return "variants.csv", csv_text(self.result.df).encode()


class SelfTestRun(Task):
    """`doctor --check`. Its report is rewritten at each step, so it is there after a hang or a Cancel."""

    kind = "self_test"

    def __init__(self, folder: Path, choices: Choices) -> None:
        self.report, self.steps = folder / "gemm-workbench-check.txt", list[Step]()
        arch = self.devices(choices).value
        super().__init__("Testing this machine", lambda: self_test(arch, self.report, self.steps.append))

    @staticmethod
    def devices(choices: Choices) -> Menu:
        """A device of each architecture. The first is not named, so that a broken GPU fails the test."""
        devices = {device.arch: device.name for device in (*survey_gpus().devices, cpu_device())}
        options = [(name, arch if place else None) for place, (arch, name) in enumerate(devices.items())]
        return menu("test_arch", options, choices.get("test_arch"))

    @property
    def version(self) -> object:
        return self.running, len(self.steps)

    def file(self, what: str) -> File:
        return self.report.name, self.report.read_bytes()
