"""Building two variants of a kernel, and timing them in alternation."""

import os
import sys
import tempfile
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.engine.cells import Settings
from workbench.families.base import Artifact, Family
from workbench.families.driven import DrivenFamily
from workbench.formats.problems import ProblemSource
from workbench.formats.sweep_file import SpaceSource
from workbench.model.config import Config
from workbench.model.errors import InputError
from workbench.model.wording import counted
from workbench.results import columns
from workbench.results.verdicts import compare_cells, pooled, without_drift
from workbench.workflows.alternation import ROUNDS, time_in_turn
from workbench.workflows.comparison import Comparison
from workbench.workflows.plan import Plan, plan_sweep
from workbench.workflows.sides import differences
from workbench.workflows.target import choose_target
from workbench.workflows.variants import Variant

_PAIR = [*columns.PROBLEM, "pair"]


@dataclass(frozen=True)
class Terms:
    """As for a sweep."""

    problems: ProblemSource
    space: SpaceSource | None
    dtype: str | None
    layout: str | None
    max_instances: int | None
    mode: str
    seed: int
    kernel_timeout_s: float


def duel(variants: Sequence[Variant], terms: Terms, threshold: float, progress: bool) -> Comparison:
    old, new = variants
    target = choose_target(old.family, None, compile_only=False)
    assert target.device is not None
    if not new.family.dtypes(target.arch):
        raise InputError(f"{old.family.name} runs on {target.device}, and {new.family.name} does not")
    options: dict[str, Any] = {"dtype": terms.dtype, "layout": terms.layout, "seed": terms.seed}
    base = plan_sweep(terms.problems, terms.space, target, max_instances=terms.max_instances, **options)
    configs = dict.fromkeys(
        k.config for (name, _), e in base.expansions.items() if name == old.family.name for k in e.legal
    )
    dtypes = {problem.signature.dtype for problem in base.problems}
    old_knobs, new_knobs = (
        {knob.name for dtype in dtypes for knob in each.family.knobs(target.arch, dtype)} for each in variants
    )
    fixed = (old_knobs & new_knobs) - {*old.knobs, *new.knobs}
    sides = []
    for side, (variant, knobs) in enumerate(zip(variants, (old_knobs, new_knobs), strict=True)):
        space = [{k: v for k, v in config.items() if k in knobs} | dict(variant.knobs) for config in configs]
        plan = plan_sweep(base.problems, space, replace(target, families=(variant.family,)))
        sides.append(_cells(plan, variant.family, fixed).assign(side=side))
    cells, notes = _legal_pairs(pd.concat(sides, ignore_index=True))
    if lone := sorted((old_knobs ^ new_knobs) - {*old.knobs, *new.knobs}):
        notes.append(f"Knobs that only one variant has take their first legal value: {', '.join(lone)}")

    settings = Settings(target.arch, target.device, terms.mode, terms.seed, terms.kernel_timeout_s)
    rounds = []
    for turn in range(ROUNDS):
        if progress:
            pairs = counted(len(cells) // 2, "pair")
            print(f"Round {turn + 1} of {ROUNDS}: {pairs} on {target.device}", file=sys.stderr)
        rounds.append(_round(cells, variants, replace(settings, seed=terms.seed + turn)).assign(round=turn))
    rows = pooled(without_drift(pd.concat(rounds), _PAIR), [*_PAIR, "side"])
    rows = rows.assign(family=new.family.name, config=rows["pair"])
    before, after = (rows[rows["side"] == side] for side in (0, 1))
    notes = [f"Timed in alternation on {target.device}, in {terms.mode} mode", *notes]
    if old.knobs == new.knobs and old.family.source_hash == new.family.source_hash:
        notes.append("The two variants are identical")
    if neither := int(pd.concat([before, after]).groupby(_PAIR)["latency_us"].count().eq(0).sum()):
        notes.append(f"Neither variant ran on {counted(neither, 'cell')}")
    notes += differences(before, after)
    return Comparison(compare_cells(before, after, threshold, control=False), threshold, notes)


def _cells(plan: Plan, family: Family, fixed: set[str]) -> pd.DataFrame:
    """`pair` holds the knobs that the variants share. Of the kernels that agree in those, one stays."""
    rows = [
        {name: getattr(problem, name) for name in (*columns.PROBLEM, "name", "weight")}
        | {"d_operands": "+".join(problem.d_operands), "family": family.name, "config": kernel.config.key}
        | {"pair": Config({k: v for k, v in kernel.config.items() if k in fixed}).key, "illegal": illegal}
        | {"kernel": "" if illegal else family.kernel_name(kernel.config, kernel.signature)}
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
    """Each variant is compiled anew, in a cache of its own: that measures compile time and its noise."""
    with tempfile.TemporaryDirectory(prefix="gemm-workbench-") as scratch:
        families = [_caching_in(v.family, Path(scratch, str(side))) for side, v in enumerate(variants)]
        return time_in_turn(cells, lambda cell: families[cell["side"]], settings, ["pair"])


def _caching_in(family: Family, cache: Path) -> Family:
    if not family.builds_ahead or isinstance(family, DrivenFamily):
        return family
    other = copy(family)
    vars(other)["build"] = partial(_build_in, cache, family)
    return other


def _build_in(cache: Path, family: Family, *arguments: Any) -> Artifact:
    """Runs in a compile worker, whose environment is its own."""
    os.environ["GEMM_WORKBENCH_CACHE"] = str(cache)
    return family.build(*arguments)
