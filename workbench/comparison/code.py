"""Comparing the machine code of two variants of a kernel. It needs no GPU."""

import difflib
import html
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.comparison.ab_test import SweepOptions, Variant, caching_in, paired_cells
from workbench.comparison.alternation import stored_kernel
from workbench.engine.compile_pool import CompilePool
from workbench.engine.jobs import Kernel, Settings
from workbench.families.base import Artifact, DrivenFamily, Family
from workbench.model.architecture import Architecture
from workbench.model.cancelling import check_cancelled
from workbench.model.errors import InputError, counted, one_line
from workbench.model.problem import problem_of
from workbench.model.reading import Reading
from workbench.sweeps.target import choose_target
from workbench.toolchains.cache import BuildStats
from workbench.toolchains.listing import listing, mnemonics

IDENTICAL, DIFFERS = "identical", "differs"

_STATS = ("registers", "shared_bytes", "spill_bytes", "instruction_count", "compile_s")
_SHOWN_KERNELS, _SHOWN_MNEMONICS, _SHOWN_DIFF_LINES = 12, 6, 60
_POLL_S = 0.1


@dataclass(frozen=True, repr=False, eq=False)
class CodeComparison:
    """Whether two variants compile to the same instructions.

    Attributes:
        df: A row for each kernel, with those that differ first. `code` is identical or differs, and empty if
            neither variant compiles. `changes` names the instructions whose counts moved most.
        diffs: A unified diff of the machine code, by the index in `df` of each kernel that differs.
        notes: What limits the comparison.
    """

    df: pd.DataFrame
    diffs: Mapping[int, str]
    arch: str
    notes: Sequence[str] = ()

    @property
    def passed(self) -> bool:
        """Every kernel compiles, and to identical code."""
        return bool((self.df["code"] == IDENTICAL).all())

    def __repr__(self) -> str:
        counts = self.df["code"].replace("", "compiled in neither variant").value_counts()
        said = ", ".join(
            f"{n:,} {'differ' if code == DIFFERS and n > 1 else code}" for code, n in counts.items()
        )
        lines = [f"{counted(len(self.df), 'kernel')} for {self.arch}: {said}", *self.notes]
        changed = self.df[self.df["code"] != IDENTICAL]
        lines += [_in_words(row) for row in changed.head(_SHOWN_KERNELS).to_dict("records")]
        lines += [f"and {len(changed) - _SHOWN_KERNELS:,} more"] * (len(changed) > _SHOWN_KERNELS)
        diff = min(self.diffs.values(), key=len, default="").splitlines()
        rest = [f"and {len(diff) - _SHOWN_DIFF_LINES:,} more lines"] * (len(diff) > _SHOWN_DIFF_LINES)
        shortest = ["", "The shortest diff:", *diff[:_SHOWN_DIFF_LINES], *rest] * bool(diff)
        return "\n".join([*(one_line(line, 400) for line in lines), *shortest])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def compare_code(
    variants: Sequence[Variant], options: SweepOptions, arch: str | None, progress: bool
) -> CodeComparison:
    if driven := [each.family.name for each in variants if isinstance(each.family, DrivenFamily)]:
        raise InputError(
            f"{driven[0]} is built by its own driver, so its variants cannot be compared as code"
        )
    variants = [replace(each, family=each.family.for_compiling()) for each in variants]
    target = choose_target(variants[0].family, arch, compile_only=True)
    cells, notes = paired_cells(variants, options, target)
    with tempfile.TemporaryDirectory(prefix="gemm-workbench-") as scratch:
        families = [_with_listings(each.family, Path(scratch, str(i))) for i, each in enumerate(variants)]
        pairs: dict[tuple[Any, ...], dict[int, Kernel]] = {}
        for cell in cells.to_dict("records"):
            problem = problem_of(cell)
            key = cell["pair"], *(family.spec(problem) for family in families)
            kernel = stored_kernel(families[cell["variant"]], cell["config"], problem, target.arch)
            pairs.setdefault(key, {})[cell["variant"]] = kernel
        if progress:
            print(f"Building {counted(len(pairs), 'kernel')} twice, for {target.arch.name}", file=sys.stderr)
        built = _built([kernel for pair in pairs.values() for kernel in pair.values()], target.arch)
    rows = [_row(pair[1], built[pair[0]], built[pair[1]]) for pair in pairs.values()]
    rows.sort(key=lambda row: row["code"] == IDENTICAL)
    diffs = {index: diff for index, row in enumerate(rows) if (diff := row.pop("diff"))}
    return CodeComparison(pd.DataFrame(rows), diffs, target.arch.name, notes)


def _with_listings(family: Family, cache: Path) -> Family:
    """A copy that compiles into an empty cache, which times the compiler, and reports its machine code."""
    other = caching_in(family, cache)
    vars(other)["inspect"] = partial(_stats_and_listing, family)
    return other


def _stats_and_listing(family: Family, artifact: Artifact) -> BuildStats:
    lines = listing(family.disassemble(artifact))
    return artifact.stats | {"listing": lines, "instruction_count": mnemonics(lines).total()}


def _built(kernels: Sequence[Kernel], arch: Architecture) -> dict[Kernel, Artifact | Reading]:
    with closing(CompilePool(Settings(arch, None), devices=0)) as pool:
        for kernel in kernels:
            pool.request(kernel)
        while not pool.idle:
            check_cancelled()
            wait(pool.connections, _POLL_S)
            pool.advance()
    return pool.results


def _row(kernel: Kernel, old: Artifact | Reading, new: Artifact | Reading) -> dict[str, Any]:
    name, sides = kernel.family.kernel_name(kernel.config, kernel.spec), {"old": old, "new": new}
    stats = {side: each.stats if isinstance(each, Artifact) else {} for side, each in sides.items()}
    failed = [f"{side}: {each.reason}" for side, each in sides.items() if isinstance(each, Reading)]
    before, after = (each.get("listing", []) for each in stats.values())
    moved = mnemonics(after)
    moved.subtract(mnemonics(before))
    most = sorted((item for item in moved.items() if item[1]), key=lambda item: -abs(item[1]))
    diff = difflib.unified_diff(before, after, f"old/{name}", f"new/{name}", n=2, lineterm="")
    return {
        "kernel": name,
        "kind": str(kernel.spec),
        "code": "" if len(failed) == 2 else DIFFERS if failed or before != after else IDENTICAL,
        **{f"{side}_{stat}": stats[side].get(stat) for stat in _STATS for side in sides},
        "changes": "" if failed else ", ".join(f"{word} {by:+}" for word, by in most[:_SHOWN_MNEMONICS]),
        "reason": "; ".join(failed),
        "config": kernel.config.key,
        "diff": "" if failed else "\n".join(diff),
    }


def _in_words(row: Mapping[Any, Any]) -> str:
    labels = {"registers": "registers", "spill_bytes": "spills", "instruction_count": "instructions"}
    moved = [
        f"{label} {old:,.0f} to {new:,.0f}"
        for name, label in labels.items()
        if pd.notna(old := row[f"old_{name}"]) and pd.notna(new := row[f"new_{name}"]) and old != new
    ]
    said = row["reason"] or "; ".join(filter(None, [*moved, row["changes"]]))
    return f"{row['kernel']}: {said or 'the same instructions, with other operands or in another order'}"
