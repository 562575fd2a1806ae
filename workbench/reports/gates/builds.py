"""The gate on what the compiler makes of the kernels. It needs no GPU."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import pandas as pd

from workbench.comparison.stored import compare_rows
from workbench.families.registry import FamilySource
from workbench.families.spaces import SpaceSource
from workbench.formats.problems import ProblemSource
from workbench.model import columns
from workbench.model.errors import check_switch, counted
from workbench.model.reading import Status
from workbench.reports.findings import Check, Findings
from workbench.reports.gates.baseline import Baseline, PathSource
from workbench.reports.gates.gate import (
    Gate,
    check_options,
    coverage_checks,
    model_problems,
    new_cell_notes,
    no_failures,
)
from workbench.reports.gates.plots import registers
from workbench.results.verdicts import CELL, THRESHOLD
from workbench.sweeps.sweep import sweep
from workbench.toolchains.machine_code import NO_MATRIX_INSTRUCTION, SPILLS

_NUMBERS = ["registers", "spill_bytes", "occupancy"]
_LISTS = ["instructions", "flags"]
_NEEDED = [*columns.SETTING, *CELL, "kernel", "status", *_NUMBERS, *_LISTS]
_RECORDED = [*_NEEDED, "code_hash", "compile_s", "source_hash", "compiler"]


def compile_gate(
    problems: ProblemSource,
    space: SpaceSource | None = None,
    *,
    baseline: PathSource,
    accept: bool = False,
    family: FamilySource | Sequence[FamilySource] | None = None,
    code: bool = False,
    **options: Any,
) -> Gate:
    """Fails if a kernel spills more, has lost a matrix instruction, has a new flag, or no longer compiles.

    Args:
        baseline: A CSV that `accept` wrote, or a compile-only sweep's store or CSV.
        accept: Record these builds as this architecture's baseline.
        code: Also fail if any kernel's machine code differs from the baseline's. Otherwise a note says so.
        problems, space, family: As for `sweep`.
        options: `sweep`'s arch, dtype, layout, db, max_instances, seed and progress.
            For a model among the problems, also tp, ep and m.
    """
    problems = model_problems(problems, options)
    check_options(options, "arch")
    check_switch("code", code)
    stored = Baseline(baseline, accept, _NEEDED)
    results = sweep(problems, space, family=family, compile_only=True, fresh=True, **options)
    fresh, old = results.df, stored.matching(results.df)
    built, comparison = fresh[fresh["status"] == Status.COMPILED], compare_rows(old, fresh, THRESHOLD)
    before = _build_stats(old[old["status"] == Status.COMPILED])
    both = before.merge(_build_stats(built), on=CELL, suffixes=("_old", ""))
    builds = both.drop_duplicates([name for name in both if name not in columns.PROBLEM])

    notes, checks = list(comparison.notes), [no_failures("Every kernel compiles", results.failures)]
    if accept:
        checks.append(stored.record(built[_RECORDED], checks))
    else:
        checks += [*_machine_code_checks(builds), *coverage_checks(stored, fresh, comparison.df)]
        notes += new_cell_notes(comparison.df)
        same_code = _same_code(builds)
        checks += [same_code] * code
        notes += [f"Machine code: {same_code.detail}"] * (not code and bool(same_code.rows))
    if len(builds):
        notes.append(str(comparison).splitlines()[0])
    if lower := int((builds["occupancy"] < builds["occupancy_old"]).sum()):
        notes.append(f"Occupancy fell for {counted(lower, 'build')}")
    if len(reference := _build_stats(built) if accept else before):
        unchecked = [what for what, known in _known(reference).items() if not known]
        notes += [f"Not checked, as the baseline has no such figures: {', '.join(unchecked)}"] * bool(
            unchecked
        )

    title = f"Builds of {', '.join(fresh['family'].unique())} for {', '.join(fresh['arch'].unique())}"
    shown = builds.dropna(subset=["registers_old", "registers"])
    return Gate(Findings(title, checks, notes), both, [registers(shown)] if len(shown) else [])


def _build_stats(rows: pd.DataFrame) -> pd.DataFrame:
    numbers = {name: rows[name].astype(float) for name in _NUMBERS}
    lists = {name: rows[name].astype(object).fillna("") for name in _LISTS}
    hashes = rows.reindex(columns=["code_hash"])["code_hash"].astype(object).fillna("")
    return rows[[*CELL, "kernel"]].assign(**numbers, **lists, code_hash=hashes)


def _same_code(builds: pd.DataFrame) -> Check:
    claim = "Every kernel's machine code is the baseline's"
    if builds.empty or (builds["code_hash_old"] == "").any():
        return Check(claim, False, "the baseline does not hold it; record a new one with --accept")
    differing = builds.loc[builds["code_hash_old"] != builds["code_hash"], ["kernel"]]
    detail = f"{len(differing):,} of {counted(len(builds), 'build')} differ from the baseline's"
    how = "; `compare --code` shows how" * bool(len(differing))
    return Check.none_of(claim, differing.rename(columns=str.title), detail + how)


def _known(builds: pd.DataFrame, suffix: str = "") -> dict[str, bool]:
    """Which stats these builds have. Inspected machine code has a matrix instruction, or else a flag."""
    instructions, flags = ((builds[name + suffix] != "").any() for name in _LISTS)
    spills = builds[f"spill_bytes{suffix}"].notna().any()
    return {"spills": spills, "matrix instructions": instructions, "flags": instructions or flags}


def _machine_code_checks(builds: pd.DataFrame) -> list[Check]:
    """The checks for which the baseline has the stats. Any other could not fail."""

    def check(claim: str, column: str, worse: Callable[[Any, Any], object]) -> Check:
        rows = [
            (kernel, _shown(old), _shown(new))
            for kernel, old, new in builds[["kernel", f"{column}_old", column]].to_numpy()
            if worse(old, new)
        ]
        detail = (
            f"{len(rows):,} of {counted(len(builds), 'build')} did" if rows else counted(len(builds), "build")
        )
        return Check.none_of(claim, pd.DataFrame(rows, columns=["Kernel", "Baseline", "Now"]), detail)

    checked_apart = {SPILLS, NO_MATRIX_INSTRUCTION}
    checks = [
        check("No kernel spills more", "spill_bytes", lambda old, new: pd.notna(old) and not new <= old),
        check("No kernel loses a matrix instruction", "instructions", lambda old, new: _set(old) - _set(new)),
        check("No kernel gains a flag", "flags", lambda old, new: _set(new) - _set(old) - checked_apart),
    ]
    return list(compress(checks, _known(builds, "_old").values()))


def _set(listed: str) -> set[str]:
    return set(filter(None, listed.split(", ")))


def _shown(stat: str | float) -> str:
    if isinstance(stat, str):
        return stat or "none"
    return "unknown" if pd.isna(stat) else f"{stat:,.0f} bytes"
