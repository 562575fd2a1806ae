"""The correctness gate: every legal kernel has to give the right answer."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from workbench.comparison.result import under_test
from workbench.families.base import Family
from workbench.families.registry import FAMILY_NAMES, FamilySource, builtin_family, missing_toolchain
from workbench.families.spaces import SpaceSource
from workbench.formats.problems import ProblemSource
from workbench.model import columns
from workbench.model.architecture import CPU
from workbench.model.errors import InputError, ToolchainError, counted
from workbench.model.problem import problem_of
from workbench.model.reading import BASELINE, Status
from workbench.reports.findings import Check, Findings
from workbench.reports.gates.baseline import Baseline, PathSource
from workbench.reports.gates.gate import Gate, check_options, coverage_checks, model_problems, no_failures
from workbench.reports.gates.plots import errors
from workbench.results.labels import shape_labels
from workbench.results.results import Results
from workbench.results.verdicts import CELL, THRESHOLD, compare_cells
from workbench.sweeps.sweep import sweep
from workbench.sweeps.target import choose_target
from workbench.toolchains.devices import architecture_of, survey_gpus

_RECORDED = [*columns.SETTING, *CELL, "kernel", "status", "error"]


def correctness_gate(
    problems: ProblemSource,
    space: SpaceSource | None = None,
    *,
    family: FamilySource | Sequence[FamilySource] | None = None,
    dtype: str | Sequence[str] | None = None,
    baseline: PathSource | None = None,
    accept: bool = False,
    **options: Any,
) -> Gate:
    """Fails unless every legal kernel passes its check, and each family solves every problem.

    Args:
        family: One or several, each swept apart. None is every built-in family that runs here.
        dtype: One or several. None is each family's default.
        baseline: A CSV of the cells that were right. With one, a cell that is no longer tried fails too.
        accept: Record the baseline instead.
        problems, space: As for `sweep`.
        options: `sweep`'s layout, db, max_instances, seed, kernel_timeout_s and progress.
            For a model among the problems, also tp, ep and m.
    """
    problems = model_problems(problems, options)
    check_options(options)
    if baseline is None and accept is not False:
        raise InputError("there is no baseline to accept: name its file with the parameter baseline")
    stored = None if baseline is None else Baseline(baseline, accept, _RECORDED)
    families, notes = _present() if family is None else (_named(family), [])
    runs = [
        sweep(problems, space, family=each, dtype=name, fresh=True, **options)
        for each, name in _sweeps(families, dtype)
    ]
    fresh = pd.concat([run.df for run in runs], ignore_index=True).drop_duplicates([*CELL, *columns.SETTING])
    checks = [check for run in runs for check in _checks(run)]
    if stored and accept:
        own = under_test(fresh)
        checks.append(stored.record(own[own["status"] == Status.OK][_RECORDED], checks))
    elif stored:
        cells = compare_cells(stored.matching(fresh), fresh, THRESHOLD, [*CELL, *columns.SETTING])
        checks += coverage_checks(stored, fresh, cells)
    notes += _untried(families, fresh)
    title = f"Correctness on {' and '.join(fresh['device'].unique())}"
    return Gate(Findings(title, checks, notes), fresh, [errors(fresh)])


def _untried(families: Sequence[Family], rows: pd.DataFrame) -> Iterator[str]:
    """A note for each family that has options, such as `batch`, which none of the problems uses."""
    specs = [problem_of(row).spec for row in rows.drop_duplicates(columns.PROBLEM).to_dict("records")]
    tried = {feature for spec in specs for feature in spec.features}
    for family in families:
        if untried := [feature for feature in family.features if feature not in tried]:
            yield f"Not checked in {family.name}, as no problem here sets it: {', '.join(untried)}"


def _present() -> tuple[list[Family], list[str]]:
    """The built-in families that run here, and why the others do not."""
    survey, families, notes, no_device = survey_gpus(), [], [], []
    here = [*map(architecture_of, survey.devices), CPU]
    for family in (builtin_family(name) for name in FAMILY_NAMES if name != BASELINE):
        arch = next((arch for arch in here if family.dtypes(arch)), None)
        if arch is None:
            no_device.append(family.name)
        elif missing := missing_toolchain(family, arch):
            notes.append(f"Not checked: {family.name}. {missing}")
        else:
            families.append(family)
    if no_device:
        notes.append(f"Not checked, as no device here runs them: {', '.join(no_device)}")
    if not families:
        raise ToolchainError(f"no family runs here. {'. '.join(notes)}")
    return families, notes


def _named(family: FamilySource | Sequence[FamilySource]) -> list[Family]:
    sources: list[Any] = list(family) if isinstance(family, list | tuple) else [family]
    return [choose_target(source, None, compile_only=False).families[0] for source in sources]


def _sweeps(families: Sequence[Family], dtype: str | Sequence[str] | None) -> list[tuple[Family, Any]]:
    """The (family, dtype) pairs to sweep. A dtype that no family has stays in, so that `sweep` reports it."""
    names: list[Any] = list(dtype) if isinstance(dtype, list | tuple) else [dtype]
    if not families or not names:
        raise InputError(f"the list of {'datatypes' if families else 'families'} is empty")
    for name in names:
        check_options({"dtype": name})
    has = {f: f.dtypes(choose_target(f, None, compile_only=False).arch) for f in families}
    pairs = [(f, name) for f in families for name in names if name is None or name in has[f]]
    strays = [(families[0], name) for name in names if name not in {name for _, name in pairs}]
    idle = [(f, None) for f in families if f not in {f for f, _ in (*pairs, *strays)}]
    return [*strays, *pairs, *idle]


def _checks(run: Results) -> list[Check]:
    own = under_test(run.df)
    who = f"{own['family'].iloc[0]} in {', '.join(own['dtype'].unique())}"
    ok = own[own["status"] == Status.OK]
    right = f"{counted(len(ok), 'cell')} of {counted(ok['config'].nunique(), 'kernel')}"
    right += f"; the largest error is {ok['error'].max():.1e}" if ok["error"].count() else ""
    solved = (own["status"] == Status.OK).groupby([own[name] for name in columns.PROBLEM]).transform("any")
    unsolved = own[~solved].drop_duplicates(columns.PROBLEM)
    table = pd.DataFrame({"Shape": shape_labels(unsolved), "First reason": unsolved["reason"]})
    shapes = len(own.drop_duplicates(columns.PROBLEM))
    return [
        no_failures(f"{who}: every kernel passes its check", run.failures, right),
        Check.none_of(f"{who}: every shape has a kernel", table, f"{shapes - len(unsolved)} of {shapes}"),
    ]
