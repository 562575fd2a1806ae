"""Everything about a sweep that can be known, and refused, before anything is compiled."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.engine.jobs import Kernel
from workbench.engine.measure.arena import footprint_bytes
from workbench.engine.pool.slots import DeviceSlot
from workbench.families.base import Family
from workbench.families.spaces import (
    SpaceSource,
    check_knobs,
    default_preset,
    expand,
    load_space,
    preset_path,
    sample_evenly,
    unknown_words,
)
from workbench.formats.problems import ProblemSource, load_problems
from workbench.model.architecture import Architecture
from workbench.model.config import Config, Knob, SearchSpace
from workbench.model.constraints import ShapeConstraint, datatype_violation
from workbench.model.errors import InputError, unknown
from workbench.model.problem import Problem, without_defaults
from workbench.model.reading import BASELINE
from workbench.model.spec import GemmSpec
from workbench.sweeps.hosts import DeviceSet, with_baseline
from workbench.sweeps.target import Target


@dataclass
class Spaces:
    by_family: dict[str, SearchSpace] = field(default_factory=dict)
    """A family that is not here sweeps its knobs' defaults."""
    warnings: list[str] = field(default_factory=list)


def choose_dtype(target: Target, dtype: str | None) -> str:
    first = target.families[0]
    if dtype is None:
        return first.dtypes(target.arch)[0]
    accepted = dict.fromkeys(name for family in target.families for name in family.dtypes(target.arch))
    try:
        if (named := first.dtype_named(dtype)) in accepted:
            return named
    except InputError:
        raise unknown("dtype", dtype, accepted) from None
    raise InputError(
        f"{first.name} has no dtype {dtype!r} on {target.arch.name}; accepted: {', '.join(accepted)}"
    )


def choose_spaces(
    target: Target, source: SpaceSource | None, dtype: str, layout: str, grouped: bool = False
) -> Spaces:
    spaces = Spaces()
    for name in (family.name for family in target.families if family.name != BASELINE):
        default = default_preset(name, dtype, layout, grouped, target.arch)
        preset = default if source is None else preset_path(source, name)
        if preset is not None:
            # A preset's knobs are not checked: it serves several architectures, and this one may lack some.
            spaces.by_family[name] = load_space(preset)
        elif source is not None:
            space = spaces.by_family[name] = load_space(source, name)
            knobs = [knob for family in target.families for knob in _knobs(family, target.arch, dtype)]
            check_knobs(space, knobs)
            spaces.warnings = unknown_words(space, knobs)
    return spaces


def _knobs(family: Family, arch: Architecture, dtype: str) -> Sequence[Knob]:
    return family.knobs(arch, dtype if dtype in family.dtypes(arch) else family.dtypes(arch)[0])


@dataclass
class Expansion:
    """One family's kernels for one spec."""

    legal: dict[Kernel, Sequence[ShapeConstraint]] = field(default_factory=dict)
    rejected: Counter[str] = field(default_factory=Counter)
    """How many combinations each reason accounts for."""


@dataclass(frozen=True)
class Plan:
    """The cells of a sweep: each of its kernels on each of its problems."""

    target: Target
    families: tuple[Family, ...]
    """The target's families, and the baseline unless the sweep only compiles."""
    problems: tuple[Problem, ...]
    expansions: dict[tuple[str, GemmSpec], Expansion]
    warnings: tuple[str, ...] = ()
    others: tuple["Plan", ...] = ()
    """The same sweep for each further architecture among the target's devices."""
    chosen: Mapping[Problem, Sequence[tuple[Kernel, str | None]]] | None = None
    """Each problem's cells, in a plan that lists them itself and does not take them from `expansions`."""
    refine_rounds: int = 0
    """How often the neighbours of each problem's best kernels are tried, after the plan's own cells."""
    fresh_since: int = 0
    """The run with which a stopped `fresh` sweep began. Readings from then on are not taken again."""

    def device_set(self) -> DeviceSet:
        """Its devices, with their compilers' versions. Raises a ToolchainError if a compiler is missing."""
        target = self.target
        return target.device_set or DeviceSet((DeviceSlot.local(target.arch, target.device, self.families),))

    def cells(self, problem: Problem) -> Iterator[tuple[Kernel, str | None]]:
        """Each kernel, with the reason why it is illegal for this problem, or None."""
        if self.chosen is not None:
            yield from self.chosen[problem]
            return
        for family in self.families:
            spec = family.spec(problem)
            if reason := datatype_violation(problem) or family.reject_spec(self.target.arch, spec):
                yield Kernel(family, Config(), spec), reason  # One row stands for the whole family.
                continue
            for kernel, constraints in self.expansions[family.name, spec].legal.items():
                yield kernel, next(filter(None, (rule.violation(problem) for rule in constraints)), None)

    @property
    def kernel_count(self) -> int:
        """How many distinct configs it has, not counting the baseline."""
        kernels = [kernel for expansion in self.expansions.values() for kernel in expansion.legal]
        if self.chosen is not None:
            kernels = [kernel for cells in self.chosen.values() for kernel, illegal in cells if not illegal]
        return len({(each.family.name, each.config) for each in kernels if each.family.name != BASELINE})

    @property
    def rejected(self) -> Counter[str]:
        by_family: dict[str, Counter[str]] = {}
        for (family, _), expansion in self.expansions.items():
            by_family[family] = by_family.get(family, Counter()) | expansion.rejected
        return sum(by_family.values(), Counter())


def plan_sweep(
    problems: ProblemSource,
    space: SpaceSource | None,
    target: Target,
    *,
    dtype: str | None = None,
    layout: str | None = None,
    max_instances: int | None = None,
    seed: int = 0,
) -> Plan:
    chosen_dtype = choose_dtype(target, dtype)
    listed = load_problems(problems, layout=layout)
    if any(p.fast_accumulation and p.dtype is None for p in listed) and chosen_dtype != "fp8":
        raise InputError(f"fast_accumulation is an option of fp8, not of {chosen_dtype}")
    typed = [p if p.dtype and not dtype else p.with_dtype(chosen_dtype) for p in listed]
    replaced = dict.fromkeys(
        f"{new.dtype} has no {old.out_dtype} output, so the problems that name it get {new.out_dtype}."
        for old, new in zip(listed, typed, strict=True)
        if old.out_dtype != new.out_dtype and "out_dtype" in without_defaults(old)
    )
    listed = load_problems(typed)
    first, *others = (_plan(listed, space, each, max_instances, seed) for each in target.by_architecture())
    return replace(first, warnings=(*first.warnings, *replaced), others=tuple(others))


def with_refinement(plan: Plan, rounds: int) -> Plan:
    if rounds and plan.target.device is None:
        raise InputError("refine searches by measured times, and this sweep only compiles or checks")
    return replace(plan, refine_rounds=rounds)


def _plan(
    listed: Sequence[Problem], space: SpaceSource | None, target: Target, max_instances: int | None, seed: int
) -> Plan:
    formats = dict.fromkeys((problem.spec.dtype, problem.layout, problem.spec.grouped) for problem in listed)
    spaces = {each: choose_spaces(target, space, *each) for each in formats}
    families = target.families
    if target.device is None:
        if idle := [family.name for family in families if not family.builds_ahead]:
            raise InputError(f"{idle[0]} is built only as it runs, so it cannot be in a compile-only sweep")
    else:
        families = with_baseline(families)
        check_memory(listed, target)

    expansions = {}
    for family in families:
        specs = dict.fromkeys(family.spec(problem) for problem in listed)
        for spec in (spec for spec in specs if family.reject_spec(target.arch, spec) is None):
            own_space = spaces[spec.dtype, spec.layout, spec.grouped].by_family.get(family.name)
            expansions[family.name, spec] = _expand(family, own_space, target, spec, max_instances, seed)
    plan = Plan(target, families, tuple(listed), expansions, tuple(next(iter(spaces.values())).warnings))
    own = [family for family in families if family.name != BASELINE]
    # A kind of problem that a family lacks is not bad input: it gets a `skipped` row and a baseline time.
    lacking = all(any(family.lacks(problem.spec) for problem in listed) for family in own)
    if plan.kernel_count or lacking:
        return plan
    if rejected := plan.rejected:
        why, count = rejected.most_common(1)[0]
        raise InputError(f"none of the {rejected.total():,} combinations is legal; {count:,} because {why}")
    raise InputError(next(reason for _, reason in plan.cells(listed[0]) if reason))


def _expand(
    family: Family, space: SearchSpace | None, target: Target, spec: GemmSpec, limit: int | None, seed: int
) -> Expansion:
    expansion, legal = Expansion(), []
    for config, reason in expand(family, space, target.arch, spec):
        if reason is None:
            legal.append(config)
        else:
            expansion.rejected[reason] += 1
    for config in sample_evenly(legal, limit, seed):
        expansion.legal[Kernel(family, config, spec)] = family.constraints(config, target.arch, spec)
    return expansion


def check_memory(problems: Sequence[Problem], target: Target) -> None:
    device = min(target.devices, key=lambda device: device.memory_bytes)
    for problem in problems:
        if (needed := footprint_bytes(problem, device)) > device.memory_bytes:
            batch = f", in a batch of {problem.batch:,}," if problem.batch > 1 else ""
            batch += f", with {problem.experts:,} experts," * (problem.experts > 1)
            raise InputError(
                f"problem {problem} in {problem.dtype}{batch} needs {needed / 2**30:,.1f} GiB with its "
                f"reference; accepted: at most the {device.memory_bytes / 2**30:,.1f} GiB of {device.name}"
            )


def list_kernels(
    target: Target,
    spaces: Spaces,
    dtype: str,
    layout: str | None,
    max_instances: int | None,
    seed: int,
    **options: Any,
) -> Iterator[tuple[str, str | None]]:
    """Each combination's name, and why it is illegal or None. An illegal one is named by its knobs."""
    problem = Problem(4096, 4096, 4096, dtype, layout or "rcr", **options)  # These sizes are aligned.
    for family in target.families:
        spec = family.spec(problem)
        if reason := family.reject_spec(target.arch, spec):
            raise InputError(reason)
        legal = []
        for config, reason in expand(family, spaces.by_family.get(family.name), target.arch, spec):
            if reason is None:
                legal.append(config)
            else:
                yield " ".join(f"{knob}={value}" for knob, value in config.items()), reason
        for config in sample_evenly(legal, max_instances, seed):
            yield family.kernel_name(config, spec), None
