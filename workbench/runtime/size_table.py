"""A policy's kernels for one layer at every number of rows, chosen and built before the first call."""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import reduce
from itertools import groupby
from typing import Any, NamedTuple

from workbench.families.base import Family, UnsupportedError
from workbench.families.user.family import UserFamily
from workbench.model.architecture import Architecture
from workbench.model.config import Config
from workbench.model.errors import WorkbenchError
from workbench.model.problem import Problem
from workbench.model.spec import GemmSpec
from workbench.policies.candidate import VENDOR, Candidate, SizeRule, shape_of
from workbench.policies.fitted import FittedPolicy, estimated_rows
from workbench.policies.policy import Policy, picked_kernels
from workbench.runtime.kernels import (
    Built,
    build_if_legal,
    describe,
    family_of,
    is_built,
    legal_config,
    picked_kernel,
    warn_once,
)
from workbench.toolchains.cache import CompileError
from workbench.toolchains.worker import call_in_worker

_GRID = (
    *(1, 2, 4, 8, 12, *range(16, 64, 8), *range(64, 256, 16), *range(256, 1024, 64)),
    *(*range(1024, 4096, 128), *range(4096, 8192, 512), 8192, 12288, 16384, 32768, 65536),
)
"""The sizes at which a policy is asked. The steps follow the tiles that win at each size."""
_FEW_BUILDS = 4
"""Up to this many kernels are built in this process, which is quicker than starting workers."""
_MAX_WORKERS = 32
_BUILD_TIMEOUT_S = 3600


class _RowPick(NamedTuple):
    family: Family
    kernel: Candidate
    problem: Problem


class _LoadedKernel(NamedTuple):
    built: Built
    kernel: Candidate
    sizes: SizeRule
    """What the kernel's family asks of the size that varies."""


class SizeTable:
    """Each row serves the sizes above the previous row's, up to its own. The last serves all larger ones.

    `problem_at` gives the layer's GEMM for a number of tokens, which is its `dim`: M, or K in a weight
    gradient. The table is empty until `fill` has built its kernels.
    """

    def __init__(self, policy: Policy, problem_at: Callable[[int], Problem], dim: str, device: Any) -> None:
        self._policy, self._dim, self.device = policy, dim, device
        self._arch = describe(device)[1]
        axis, own = "MNK".index(dim), shape_of(problem_at(1))
        fitted = (*policy.shapes, *estimated_rows(policy)) if isinstance(policy, FittedPolicy) else ()
        measured = {s[axis] for s in fitted if (*s[:axis], 1, *s[axis + 1 :]) == own}
        self.is_guessed = isinstance(policy, FittedPolicy) and bool(policy.borrowed_from or not measured)
        """Whether the policy was fitted without this layer's GEMM, at any size."""
        self._ends = sorted({*_GRID, *measured})
        self._starts = [1, *(end + 1 for end in self._ends[:-1])]
        largest = list(map(problem_at, self._ends))
        self._picks = [
            self._picks_of_row(kernel, problem, problem_at(start))
            for kernel, problem, start in zip(
                picked_kernels(policy, largest), largest, self._starts, strict=True
            )
        ]
        self._rows: list[tuple[_LoadedKernel, ...] | None] = []
        """None stands for a kernel file's kernel, which has to be checked on each new shape."""

    def kernel_for(self, problem: Problem, device: Any = None) -> Built | None:
        """The kernel for this layer's GEMM at some size, as a `Chooser`. None leaves it to PyTorch."""
        size = getattr(problem, self._dim)
        if (row := self._row_for(size)) is None:
            return picked_kernel(self._policy, None, problem, self.device)
        for built, kernel, sizes in row:
            is_legal = sizes.admits(size) and shape_of(problem) not in kernel.never
            if is_legal and built.family.spec(problem) == built.artifact.spec:
                return built
        return None

    def may_have_kernel(self, size: int) -> bool:
        return size > 0 and self._row_for(size) != ()

    def _row_for(self, size: int) -> tuple[_LoadedKernel, ...] | None:
        return self._rows[min(bisect_left(self._ends, size), len(self._ends) - 1)]

    @property
    def kernels(self) -> set[tuple[Candidate, GemmSpec]]:
        """Each kernel that some row runs, with the kind of GEMM that it was built for."""
        return {
            (pick.kernel, pick.problem.spec)
            for picks, row in zip(self._picks, self._rows, strict=True)
            for pick in picks
            if row is None or any(entry.kernel == pick.kernel for entry in row)
        }

    @property
    def gaps(self) -> list[tuple[int, int | None]]:
        """The first and last size of each range that is left to PyTorch. An open range ends in None."""
        ends: list[int | None] = [*self._ends[:-1], None]
        found = []
        for is_empty, rows in groupby(range(len(ends)), lambda at: self._rows[at] == ()):
            places = list(rows)
            found += [(self._starts[places[0]], ends[places[-1]])] * is_empty
        return found

    def _picks_of_row(self, kernel: Candidate, largest: Problem, smallest: Problem) -> list[_RowPick]:
        """The pick for a row's largest size, and the one for its smallest if that has to differ."""
        if not (picks := self._pick(kernel, largest)):
            return []
        if legal_config(picks[0].family, kernel.config, smallest, self._arch) is None:
            kernel = picked_kernels(self._policy, [smallest])[0]
        return picks + self._pick(kernel, smallest)

    def _pick(self, kernel: Candidate, problem: Problem) -> list[_RowPick]:
        family = None if kernel == VENDOR else family_of(self._policy, kernel.family, None)
        return [_RowPick(family, kernel, problem)] if family else []

    def _builds(self) -> Iterable[tuple[Family, Config, Architecture, GemmSpec]]:
        for family, kernel, problem in (pick for picks in self._picks for pick in picks):
            if (config := legal_config(family, kernel.config, problem, self._arch)) is not None:
                yield family, config, self._arch, family.spec(problem)

    def _load(self) -> None:
        self._rows = [
            None
            if any(isinstance(pick.family, UserFamily) for pick in picks)
            else tuple(filter(None, map(self._entry, picks)))
            for picks in self._picks
        ]

    def _entry(self, pick: _RowPick) -> _LoadedKernel | None:
        family, kernel, problem = pick
        if (built := build_if_legal(family, kernel.config, problem, self._arch)) is None:
            return None
        try:
            family.load(built.artifact, self.device)
        except UnsupportedError as error:
            warn_once(f"{kernel.name} cannot run here, so PyTorch does its part: {error}")
            return None
        limits = family.constraints(built.artifact.config, self._arch, built.artifact.spec)
        rules = (SizeRule(x.multiple_of, x.minimum, x.maximum) for x in limits if x.dim == self._dim)
        return _LoadedKernel(built, kernel, reduce(SizeRule.__and__, rules, SizeRule()))


def fill(tables: Sequence[SizeTable]) -> None:
    """Builds all the tables' kernels in parallel, and loads them on their devices."""
    wanted = {(f, c, arch.name, s): (f, c, arch, s) for table in tables for f, c, arch, s in table._builds()}
    builds = [build for build in wanted.values() if build[0].builds_ahead and not is_built(*build)]
    if len(builds) > _FEW_BUILDS:
        # Processes, since Triton's compiler reads global settings. They leave the kernels in the build cache.
        count = min(len(builds), len(os.sched_getaffinity(0)), _MAX_WORKERS)
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(_build_in_worker, (builds[first::count] for first in range(count))))
    for table in tables:
        table._load()


def _build_in_worker(builds: Sequence[tuple[Family, Config, Architecture, GemmSpec]]) -> None:
    """What a worker leaves unbuilt is tried again in this process, which then says why it fails."""
    with suppress(WorkbenchError):
        call_in_worker("the compiler", _BUILD_TIMEOUT_S, _build_each, builds)


def _build_each(builds: Sequence[tuple[Family, Config, Architecture, GemmSpec]]) -> None:
    for family, *arguments in builds:
        with suppress(CompileError):
            family.build(*arguments)  # type: ignore[arg-type]
