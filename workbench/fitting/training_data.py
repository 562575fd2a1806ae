"""What a store says about one scope: the kernels that can be picked, where each is legal, and their times."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from workbench.families.base import Family, without_versions
from workbench.families.registry import FAMILY_NAMES, builtin_family
from workbench.families.user.family import UserFamily
from workbench.fitting.matrix import Matrix
from workbench.model.architecture import architecture_or_relative
from workbench.model.columns import GROUPING, PROBLEM, SETTING
from workbench.model.config import Config
from workbench.model.errors import InputError, unknown
from workbench.model.problem import DIMS, problem_of
from workbench.model.reading import BASELINE, FAILURES, NO_MODE, Stage, Status
from workbench.policies.candidate import Candidate, Shape, SizeRule, SizeRules, envelope, shape_of
from workbench.policies.fitted import KernelSource
from workbench.policies.kernel_files import aliases_of, cached_family, is_kernel_file, probed_rules
from workbench.policies.policy import Scope
from workbench.policies.rules.catalogue import Catalogue
from workbench.policies.size_rules import declared_rules, kind_rules
from workbench.results import frames
from workbench.results.database import reading
from workbench.results.results import Results, store_path

ResultSource = Results | str | os.PathLike[str] | None
Run = int | Literal["last"] | None
_KnownRules = dict[Candidate, SizeRules | None]
"""Each kernel's size rules: absent if unknown, and None if they cannot express its file's `reject`."""

_SCOPE = [*SETTING, *(name for name in PROBLEM if name not in (*DIMS, *GROUPING)), "batched", "grouped"]
"""The columns that tell one scope from another. `Readings` adds `batched` and `grouped`."""
KERNEL_KEY = ["family", "config"]
"""The columns that tell one kernel from another."""
_WRONG = (Status.MISMATCH, Status.ZERO)


@dataclass(frozen=True, eq=False)
class ScopeRows:
    """A store's rows for one scope."""

    scope: Scope
    cells: pd.DataFrame
    """The latest reading of each cell."""
    history: pd.DataFrame
    """For this architecture and datatype: every run's readings of these problems, and every wrong result."""

    @cached_property
    def superseded(self) -> pd.Series:
        """For each of `cells`, whether it is of a kernel file of which a later version has passed since."""
        cells = self.cells
        earlier = pd.Series(False, cells.index)
        for name in filter(is_kernel_file, cells["family"].unique()):
            own = cells[cells["family"] == name]
            if len(passed := np.flatnonzero(own["status"] == Status.OK)):
                sources = own["source_hash"].iloc[: passed[-1] + 1].map(without_versions)
                earlier[sources.index] = sources != sources.iloc[-1]
        return earlier

    @cached_property
    def barred(self) -> tuple[Candidate, ...]:
        """The kernels never to pick. A wrong result counts even after a right one, as races come and go."""
        wrong = self.history[self.history["status"].isin(_WRONG)]
        present = self.cells[~self.superseded]
        current = set(_kernel_sources(present))
        failed = present[present["status"].isin(FAILURES - {Status.TIMEOUT})]
        rows = pd.concat([wrong.loc[[source in current for source in _kernel_sources(wrong)]], failed])
        return tuple(kernels_in(rows))

    @cached_property
    def swept(self) -> set[tuple[int, ...]]:
        """The shapes whose best kernel was searched for, as opposed to those that were only confirmed."""
        rows = _within(self.history, self.scope)
        timed = rows[rows["status"] == Status.OK]
        searched = timed[(timed["stage"] != Stage.FINAL) | (timed["origin"] != "measured")]
        return set(map(tuple, searched[self.scope.dims].to_numpy().tolist()))


def path_of(source: ResultSource) -> Path:
    return source.path if isinstance(source, Results) else store_path(source)


class Readings:
    """The timings in a store, or in one run of it."""

    def __init__(self, source: ResultSource, run: Run = None) -> None:
        self.path = path_of(source)
        chosen = source if isinstance(source, Results) and run is None else Results(self.path, run)
        with reading(self.path) as sql:
            self._history, self.runs = frames.read_related(sql, chosen.run), frames.read_runs(sql)
        cells = chosen.df
        cells = cells[(cells["status"] != Status.COMPILED) & (cells["mode"] != NO_MODE)]
        self._cells = cells.assign(batched=cells["batch"] > 1, grouped=cells["experts"] > 1)
        self._history["batched"] = self._history["batch"] > 1
        self._history["grouped"] = self._history["experts"] > 1

    @property
    def has_timings(self) -> bool:
        return not self._cells.empty

    def source_hashes(self) -> dict[str, str]:
        """The newest source hash of each family."""
        rows = self._cells.sort_values(["last_run", "time"], kind="stable")
        return dict(zip(rows["family"], rows["source_hash"], strict=True))

    def scopes(self, **filters: Any) -> list[Scope]:
        rows = self._filtered(filters).drop_duplicates(_SCOPE).to_dict("records")
        return [Scope.of(problem_of(row), *(row[name] for name in SETTING)) for row in rows]

    def select(self, scope: Scope, family: str | Sequence[str] | None = None) -> ScopeRows:
        cells = _within(self._filtered({"family": family}), scope)
        cells = cells.sort_values(["last_run", "time"], kind="stable")
        # Only the newest source and compiler count, since older kernels can no longer be built.
        versions = cells[["source_hash", "compiler"]]
        newest = cells.groupby([*DIMS, "family"], sort=False)[list(versions)].transform("last")
        alike = (self._history["arch"] == scope.arch) & (self._history["dtype"] == scope.dtype)
        cells = cells[(versions == newest).all(axis=1)]
        return ScopeRows(scope, _over_routings(cells) if scope.spec.grouped else cells, self._history[alike])

    def _filtered(self, filters: Mapping[str, Any]) -> pd.DataFrame:
        rows = self._cells
        if rows.empty:
            raise InputError(f"{self.path} holds no timings; run a sweep first")
        for column, wanted in filters.items():
            if wanted is None:
                continue
            values = list(wanted) if isinstance(wanted, list | tuple) else [wanted]
            known = rows[column].unique().tolist()
            if column == "device":
                values = [name for value in values for name in _devices(rows, str(value))]
            if stray := [value for value in values if value not in known]:
                raise unknown(column, stray[0], map(repr, known) if "" in known else known)
            rows = rows[rows[column].isin([*values, BASELINE] if column == "family" else values)]
            if column == "family":  # The baseline alone makes no scope.
                rows = rows.merge(rows[rows["family"].isin(values)][_SCOPE].drop_duplicates(), on=_SCOPE)
        return rows


def _over_routings(cells: pd.DataFrame) -> pd.DataFrame:
    """One row for each shape and kernel, with the geometric mean of its times over the measured routings.

    A kernel that is not `ok` on one of the routings keeps that row.
    """
    cell = [cells[name] for name in (*DIMS, *KERNEL_KEY)]
    times = np.exp(np.log(cells[["latency_us", "baseline_us"]]).groupby(cell).transform("mean"))
    final = (cells["stage"] == Stage.FINAL).groupby(cell).transform("any")
    weights = cells["weight"].groupby(cell).transform("sum").groupby(cell[: len(DIMS)]).transform("max")
    merged = cells.assign(**times, stage=cells["stage"].mask(final, str(Stage.FINAL)), weight=weights)
    worst_last = merged.sort_values("status", key=lambda status: status != Status.OK, kind="stable")
    return merged[cells.index.isin(worst_last.drop_duplicates([*DIMS, *KERNEL_KEY], keep="last").index)]


def single(scopes: Sequence[Scope]) -> Scope:
    """The only scope. For a mixture, raises an error that lists the filters that would choose each."""
    if len(scopes) > 1:
        differing = [key for key in _SCOPE if len({scope.filters[key] for scope in scopes}) > 1]
        keys = [k for k in differing if k != "arch" and (k != "cu_count" or "device" not in differing)]
        follows_dtype = len({(s.dtype, s.out_dtype) for s in scopes}) == len({s.dtype for s in scopes})
        keys = [key for key in keys if key != "out_dtype" or not follows_dtype] or differing
        choices = [" ".join(f"{key}={scope.filters[key]!r}" for key in keys) for scope in scopes]
        flags = " and ".join(f"--{key.replace('_', '-')}" for key in keys)
        listed = f"{'; '.join(choices)} ({flags} in a command)"
        raise InputError(f"the results are a mixture, and a policy covers one of: {listed}")
    return scopes[0]


def kernels_in(rows: pd.DataFrame) -> list[Candidate]:
    """The kernels that the rows name, without the vendor's library and with no size rules yet."""
    own = rows[rows["family"] != BASELINE].drop_duplicates(KERNEL_KEY).sort_values(KERNEL_KEY)
    return [Candidate(row.family, Config(json.loads(row.config)), row.kernel) for row in own.itertuples()]


def _devices(rows: pd.DataFrame, wanted: str) -> list[str]:
    """The devices that `wanted` means: a whole name, a part of one, or an architecture."""
    pairs = rows[["device", "arch"]].drop_duplicates().to_numpy().tolist()
    exact = [name for name, _ in pairs if name == wanted]
    similar = [name for name, arch in pairs if wanted.lower() in name.lower() or wanted == arch]
    return exact or similar or [wanted]


def _within(rows: pd.DataFrame, scope: Scope) -> pd.DataFrame:
    return rows[(rows[_SCOPE] == pd.Series(scope.filters)[_SCOPE]).all(axis=1)]


def _kernel_sources(rows: pd.DataFrame) -> list[tuple[str, str]]:
    """Each row's family and the hash of its kernel files, however they were launched and timed."""
    return list(zip(rows["family"], map(without_versions, rows["source_hash"]), strict=True))


@dataclass(frozen=True, eq=False)
class TrainingData:
    selection: ScopeRows
    families: Mapping[str, Family]
    """The families whose code is at hand."""
    sources: tuple[KernelSource, ...]
    matrix: Matrix

    @property
    def catalogue(self) -> Catalogue:
        """The kernels that a rule picks from when it is compared on this data."""
        scope, selection = self.matrix.scope, self.selection
        rows = selection.cells.drop_duplicates(scope.dims).to_dict("records") if scope.spec.grouped else []
        routed = {shape_of(problem): problem for problem in map(problem_of, rows)}
        return Catalogue(scope, self.families, self.matrix.kernels[:-1], selection.barred, routed)


def gather(selection: ScopeRows, given: Sequence[Family], vendor: bool) -> TrainingData:
    cells, scope = selection.cells, selection.scope
    own = cells[(cells["family"] != BASELINE) & (cells["status"] == Status.OK)]
    versions = own[["family", "source_hash", "compiler", "origin"]].drop_duplicates(keep="last")
    newest = dict(zip(versions["family"], versions["source_hash"], strict=True))
    found = {name: _family(name, source_hash, given) for name, source_hash in newest.items()}
    families = {name: family for name, family in found.items() if family is not None}
    sources = tuple(
        KernelSource(**row, aliases=aliases_of(families.get(row["family"])))
        for row in versions.to_dict("records")
    )

    passed: dict[tuple[str, str], set[Shape]] = defaultdict(set)
    refused: dict[tuple[str, str], set[Shape]] = defaultdict(set)
    outcomes = cells[[*KERNEL_KEY, "status", *scope.dims]].to_numpy().tolist()
    for name, config, status, *shape in outcomes:
        (passed if status == Status.OK else refused)[name, config].add(tuple(shape))
    barred = set(selection.barred)
    bare = {k: passed[k.family, k.config.key] for k in kernels_in(own) if k not in barred}
    rules = size_rules(bare, families, scope)
    kernels = [
        _with_rules(k, rules, families.get(k.family), bare[k], refused[k.family, k.config.key]) for k in bare
    ]
    return TrainingData(selection, families, sources, Matrix.of(scope, cells, kernels, vendor))


def _family(name: str, source_hash: str, given: Sequence[Family]) -> Family | None:
    if name in FAMILY_NAMES:
        return builtin_family(name)
    same = (family for family in given if family.name == name and family.has_source(source_hash))
    return next(same, None) or cached_family(name, source_hash)


def size_rules(
    passed: dict[Candidate, set[Shape]], families: Mapping[str, Family], scope: Scope
) -> _KnownRules:
    """What each kernel's family, or its file's `reject`, says of sizes. `passed` are legal shapes."""
    rules: _KnownRules = {}
    for name, family in families.items():
        own = {kernel.config: kernel for kernel in passed if kernel.family == name}
        if isinstance(family, UserFamily):
            probed = probed_rules(family, scope, {config: passed[kernel] for config, kernel in own.items()})
            rules |= {own[config]: sizes for config, sizes in probed.items()}
            continue
        arch = architecture_or_relative(scope.arch)
        if scope.dtype in family.dtypes(arch):
            knobs = {knob.name for knob in family.knobs(arch, scope.dtype)}
            declared = {k: declared_rules(family, c, scope) for c, k in own.items() if knobs <= set(c)}
            rules |= {kernel: sizes for kernel, sizes in declared.items() if sizes}
    return {k: sizes and tuple(map(SizeRule.__and__, sizes, kind_rules(scope))) for k, sizes in rules.items()}


def _with_rules(
    kernel: Candidate, rules: _KnownRules, family: Family | None, passed: set[Shape], refused: set[Shape]
) -> Candidate:
    """A kernel with no known size rules is kept to shapes like those that it passed on."""
    if sizes := rules.get(kernel):
        origin = "reject" if isinstance(family, UserFamily) else "family"
        kernel = replace(kernel, sizes=sizes, rules_from=origin)
        return replace(kernel, never=frozenset(filter(kernel.admits, refused)))
    kernel = replace(kernel, sizes=envelope(passed), rules_from="readings")
    doubtful = kernel in rules or any(map(kernel.admits, refused))
    return replace(kernel, only=frozenset(passed) if doubtful else None)
