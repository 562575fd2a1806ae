"""Comparing two runs, two stores, or two variants of a kernel."""

import os
from collections.abc import Sequence
from typing import Any

import pandas as pd

from workbench.comparison.ab_test import SweepOptions, VariantSource, ab_test, load_variants
from workbench.comparison.code import CodeComparison, compare_code
from workbench.comparison.result import Comparison
from workbench.comparison.stored import compare_rows, filtered, read_cells, under_one_name
from workbench.families.registry import FamilySource
from workbench.families.spaces import SpaceSource
from workbench.formats.problems import ProblemSource, TokenCounts, for_model, load_problems
from workbench.model.errors import InputError, check_number, check_share
from workbench.model.reading import MODES
from workbench.results.results import Results, store_path
from workbench.results.verdicts import THRESHOLD
from workbench.sweeps.sweep import check_search_options

_FOR_VARIANTS = "to time variants of a kernel, give --problems (problems=)"


def compare(
    old: Results | VariantSource,
    new: Results | VariantSource,
    *,
    threshold: float = THRESHOLD,
    family: FamilySource | Sequence[FamilySource] | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    mode: str | None = None,
    device: str | None = None,
    problems: ProblemSource | None = None,
    space: SpaceSource | None = None,
    max_instances: int | None = None,
    seed: int = 0,
    kernel_timeout_s: float = 60,
    progress: bool = True,
    code: bool = False,
    arch: str | None = None,
    tp: int = 1,
    ep: int | None = None,
    m: TokenCounts | None = None,
) -> Comparison | CodeComparison:
    """Says of each cell whether it is faster, slower, the same or ambiguous, to run and to compile.

    Without `problems`, it compares readings that exist. With them, it builds two variants of a kernel and
    times them in alternation, which stores nothing. With `code` too, it compares their machine code instead.

    Args:
        old, new: `Results`, or the path of a store, of a sweep's CSV or of a gate's baseline. With
            `problems`, a variant: a kernel file, a family, a folder with a copy of a family's sources, or
            knob values as a map or as "swap_ab=true".
        threshold: The least change of time that counts, as a share.
        family: Only these families' rows. For variants: whose knobs or sources they are.
        dtype, layout, mode: Only such rows. For variants: as for `sweep`.
        device: Only this device's rows: part of its name, or its architecture.
        problems: The shapes to time the variants on.
        space, max_instances, seed, kernel_timeout_s, progress: For variants: as for `sweep`.
        code: Say of each kernel whether its machine code is identical or differs. It needs no GPU.
        arch: With `code`, the architecture to compile for. None is this machine's.
        tp, ep, m: For a model among the problems: as for `load_problems`.
    """
    problems = for_model(problems, tp, ep, m)
    check_share("threshold", threshold)
    families: list[Any] = (
        list(family) if isinstance(family, list | tuple) else [family] * (family is not None)
    )
    if arch is not None and not code:
        raise InputError("arch is for comparing machine code; give --code (code=True) too")
    if code and problems is None:
        raise InputError("comparing machine code needs --problems (problems=), which decide what is built")
    if problems is None:
        if space is not None or max_instances is not None:
            raise InputError("a sweep file and max_instances are for timing variants, which needs problems")
        names = [getattr(each, "name", None) or os.path.basename(each) for each in families]  # noqa: PTH119
        filters = {"device": device, "mode": mode, "dtype": dtype, "layout": layout, "family": names or None}
        before, after = filtered([_rows(old), _rows(new)], filters)
        before, renamed = under_one_name(before, after)
        found = compare_rows(before, after, threshold)
        return Comparison(found.df, threshold, [*renamed, *found.notes])

    if device is not None or len(families) > 1:
        raise InputError("variants are of one family, and run on this machine's device")
    mode = MODES[0] if mode is None else mode
    check_search_options(mode, 0, max_instances, None)
    check_number("seed", seed, int, least=0)
    check_number("kernel_timeout_s", kernel_timeout_s, float, least=0.001)
    listed = list(load_problems(problems, layout=layout))
    options = SweepOptions(listed, space, dtype, layout, max_instances, mode, int(seed), kernel_timeout_s)
    variants = load_variants(old, new, next(iter(families), None), options, (arch or "") if code else None)
    if code:
        return compare_code(variants, options, arch, progress)
    return ab_test(variants, options, threshold, progress)


def _rows(source: object) -> pd.DataFrame:
    if isinstance(source, Results):
        return source.df
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a {type(source).__name__} is no result store; {_FOR_VARIANTS}")
    path = store_path(source)
    if path.suffix in (".db", ".csv") and not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"there is no file {os.fspath(source)}")
    if path.suffix == ".py" or not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{os.fspath(source)} is no result store; {_FOR_VARIANTS}")
    return read_cells(path)
