"""The A/B test: builds two variants of a kernel, and times them in alternation."""

import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.comparison.alternation import ROUNDS, time_in_turn
from workbench.comparison.result import Comparison
from workbench.comparison.stored import differences
from workbench.engine.jobs import Settings
from workbench.families.base import Artifact, DrivenFamily, Family
from workbench.families.registry import FAMILY_NAMES, FamilySource, builtin_family, from_folder, load_family
from workbench.families.spaces import SpaceSource
from workbench.model import columns
from workbench.model.config import Config
from workbench.model.errors import InputError, counted, one_line
from workbench.model.problem import Problem, as_row
from workbench.results.verdicts import compare_cells, pooled, without_drift
from workbench.sweeps.plan import Plan, plan_sweep
from workbench.sweeps.target import Target, choose_target

VariantSource = FamilySource | Mapping[str, Any]

_ACCEPTED = "a kernel file, a family, a folder with a family's sources, or KNOB=VALUE"


@dataclass(frozen=True)
class Variant:
    """The old or the new kernel."""

    family: Family
    knobs: Mapping[str, Any] = field(default_factory=dict)
    """Knobs that are fixed at these values, whatever the search space says."""


@dataclass(frozen=True)
class SweepOptions:
    """The arguments of `sweep` that an A/B test takes too."""

    problems: Sequence[Problem]
    space: SpaceSource | None
    dtype: str | None
    layout: str | None
    max_instances: int | None
    mode: str
    seed: int
    kernel_timeout_s: float


def load_variants(
    old: Any, new: Any, family: FamilySource | None, options: SweepOptions, code_for: str | None = None
) -> tuple[Variant, Variant]:
    """A variant given as knobs or as a folder belongs to `family`.

    Without `family`, it belongs to the other variant's family, or a folder's, or this machine's default.
    `code_for` is an architecture to compile for in place of this machine's, or "" for this machine's own.
    """
    loaded = {name: load_family(name) for name in (old, new) if is_family(name)}
    if family is not None and all(map(is_family, (old, new))):
        raise InputError("both variants name their kernels, so a family cannot be given too")
    if family is None and loaded:
        base = next(iter(loaded.values()))
    elif family is None and (folders := list(filter(None, map(_folder, (old, new))))):
        base = builtin_family(from_folder(folders[0]).name)
    else:
        where = code_for or None, code_for is not None
        base = choose_target(family, *where, problems=options.problems, dtype=options.dtype).families[0]
    first, second = (Variant(loaded[s]) if is_family(s) else _variant_of(base, s) for s in (old, new))
    return first, second


def is_family(source: object) -> bool:
    named = isinstance(source, str | os.PathLike) and os.fspath(source).endswith(".py")
    return named or isinstance(source, Family) or (isinstance(source, str) and source in FAMILY_NAMES)


def _folder(source: object) -> Path | None:
    is_folder = isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source))  # noqa: PTH111, PTH112
    return Path(str(source)).expanduser() if is_folder else None


def _variant_of(family: Family, source: Any) -> Variant:
    if isinstance(source, Mapping):
        return Variant(family, dict(source))
    if folder := _folder(source):
        return Variant(from_folder(folder, family))
    if isinstance(source, str) and all("=" in part for part in source.split(",")):
        pairs = (part.split("=", 1) for part in source.split(","))
        return Variant(family, {knob.strip(): _value(text.strip()) for knob, text in pairs})
    shown = os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__
    raise InputError(f"{one_line(shown, 120)!r} is no variant to time on problems; accepted: {_ACCEPTED}")


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


_PAIR = [*columns.PROBLEM, "pair"]


def ab_test(
    variants: Sequence[Variant], options: SweepOptions, threshold: float, progress: bool
) -> Comparison:
    old, new = variants
    target = choose_target(old.family, None, compile_only=False)
    assert target.device is not None
    variants = [replace(each, family=each.family.for_timing()) for each in variants]
    cells, notes = paired_cells(variants, options, target)
    settings = Settings(target.arch, target.device, options.mode, options.seed, options.kernel_timeout_s)
    rounds = []
    for turn in range(ROUNDS):
        if progress:
            pairs = counted(len(cells) // 2, "pair")
            print(f"Round {turn + 1} of {ROUNDS}: {pairs} on {target.device}", file=sys.stderr)
        rounds.append(_round(cells, variants, replace(settings, seed=options.seed + turn)).assign(round=turn))
    rows = pooled(without_drift(pd.concat(rounds), _PAIR), [*_PAIR, "variant"])
    rows = rows.assign(family=new.family.name, config=rows["pair"])
    before, after = (rows[rows["variant"] == index] for index in (0, 1))
    notes = [f"Timed in alternation on {target.device}, in {options.mode} mode", *notes]
    if old.knobs == new.knobs and old.family.source_hash == new.family.source_hash:
        notes.append("The two variants are identical")
    if neither := int(pd.concat([before, after]).groupby(_PAIR)["latency_us"].count().eq(0).sum()):
        notes.append(f"Neither variant ran on {counted(neither, 'cell')}")
    notes += differences(before, after)
    return Comparison(compare_cells(before, after, threshold, control=False), threshold, notes)


def paired_cells(
    variants: Sequence[Variant], options: SweepOptions, target: Target
) -> tuple[pd.DataFrame, list[str]]:
    """The cells that are legal in both variants, each with its `variant` and its `pair`, and notes."""
    old, new = variants
    if not new.family.dtypes(target.arch):
        where = target.device or target.arch.name
        raise InputError(f"{old.family.name} runs on {where}, and {new.family.name} does not")
    planned = {name: getattr(options, name) for name in ("dtype", "layout", "seed", "max_instances")}
    base = plan_sweep(options.problems, options.space, target, **planned)
    configs = dict.fromkeys(
        kernel.config
        for (name, _), expansion in base.expansions.items()
        if name == old.family.name
        for kernel in expansion.legal
    )
    dtypes = {problem.spec.dtype for problem in base.problems}
    old_knobs, new_knobs = (
        {knob.name for dtype in dtypes for knob in each.family.knobs(target.arch, dtype)} for each in variants
    )
    fixed = (old_knobs & new_knobs) - {*old.knobs, *new.knobs}
    planned_cells = []
    for index, (variant, knobs) in enumerate(zip(variants, (old_knobs, new_knobs), strict=True)):
        space = [{k: v for k, v in config.items() if k in knobs} | dict(variant.knobs) for config in configs]
        plan = plan_sweep(base.problems, space, replace(target, families=(variant.family,)))
        planned_cells.append(_cells(plan, variant.family, fixed).assign(variant=index))
    cells, notes = _legal_pairs(pd.concat(planned_cells, ignore_index=True))
    if lone := sorted((old_knobs ^ new_knobs) - {*old.knobs, *new.knobs}):
        notes.append(f"Knobs that only one variant has take their first legal value: {', '.join(lone)}")
    return cells, notes


def _cells(plan: Plan, family: Family, fixed: set[str]) -> pd.DataFrame:
    """A variant's cells, one for each `pair`: the values of the knobs that the two variants share."""
    rows = [
        as_row(problem)
        | {"family": family.name, "config": kernel.config.key}
        | {"pair": Config({k: v for k, v in kernel.config.items() if k in fixed}).key, "illegal": illegal}
        | {"kernel": "" if illegal else family.kernel_name(kernel.config, kernel.spec)}
        for problem in plan.problems
        for kernel, illegal in plan.cells(problem)
        if kernel.family.name == family.name
    ]
    return pd.DataFrame(sorted(rows, key=lambda row: bool(row["illegal"]))).drop_duplicates(_PAIR)


def _legal_pairs(cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    legal = cells[cells["illegal"].isna()]
    paired = legal.duplicated(_PAIR, keep=False)
    if not paired.any():
        why = "".join(f": {reason}" for reason in cells["illegal"].dropna().head(1))
        raise InputError(f"no kernel is legal on these problems in both variants{why}")
    alone = int((~paired).sum())
    return legal[paired], [f"Left out, as legal in only one variant: {counted(alone, 'cell')}"] * (alone > 0)


def _round(cells: pd.DataFrame, variants: Sequence[Variant], settings: Settings) -> pd.DataFrame:
    """Times every pair once. Each variant compiles into an empty cache, which measures compile time too."""
    with tempfile.TemporaryDirectory(prefix="gemm-workbench-") as scratch:
        families = [caching_in(v.family, Path(scratch, str(i))) for i, v in enumerate(variants)]
        return time_in_turn(cells, lambda cell: families[cell["variant"]], settings, ["pair"])


def caching_in(family: Family, cache: Path) -> Family:
    """A copy of the family that builds into another cache, if the compile pool builds it at all."""
    if not family.builds_ahead or isinstance(family, DrivenFamily):
        return family
    other = copy(family)
    vars(other)["build"] = partial(_build_in, cache, family)
    return other


def _build_in(cache: Path, family: Family, *arguments: Any) -> Artifact:
    """Runs in a compile worker, so setting the variable affects no other process."""
    os.environ["GEMM_WORKBENCH_CACHE"] = str(cache)
    return family.build(*arguments)
