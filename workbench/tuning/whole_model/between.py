"""A table's rows for the sizes between those that were measured.

A kernel that fills the GPU's last wave at one M takes just as long at a smaller one, until a whole wave
drops out. The vendor's library has many more tiles, and its time falls steadily. So the winner at the next
larger size can lose a quarter to it, or to another kernel of the table.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from workbench.fitting.matrix import Matrix
from workbench.numerics.arrays import Array
from workbench.policies.candidate import VENDOR, Candidate, Ranking, Shape, first_legal
from workbench.policies.selectors.roofline import describe_work, geometry_of
from workbench.policies.selectors.table import TableSelector

_STEP = 8
"""No tile is finer than this."""
_REACH = 2
"""A kernel's time is estimated from sizes up to this many times as large."""
_DOUBT = 1.02
"""The measured winner's row keeps a size, unless something else is estimated to be faster by this factor."""


def rows_between(table: TableSelector, matrix: Matrix) -> dict[Shape, Ranking]:
    """A row wherever the best estimate changes, below each measured shape. A grouped GEMM gets none."""
    if matrix.scope.spec.grouped or not matrix.scope.cu_count or not table.kernels:
        return {}
    layers = defaultdict(list)
    for shape in table.rows:
        layers[shape[1:]].append(shape)
    return {
        shape: ranking
        for shapes in layers.values()
        for lower, upper in pairwise(shapes)
        if lower in matrix.row and upper in matrix.row
        for shape, ranking in _rows(table, matrix, lower, upper, shapes)
    }


def _rows(
    table: TableSelector, matrix: Matrix, lower: Shape, upper: Shape, layer: Sequence[Shape]
) -> Iterator[tuple[Shape, Ranking]]:
    sizes = [(m, *upper[1:]) for m in range((lower[0] // _STEP + 1) * _STEP, upper[0], _STEP)]
    if not sizes:
        return
    known = [s for s in layer if s in matrix.row and upper[0] <= s[0] <= max(upper[0], _REACH * lower[0])]
    rivals = [*(kernel for kernel in table.kernels if kernel != VENDOR), VENDOR]
    ends_us = matrix.contest_us[[matrix.row[lower], matrix.row[upper]]]
    # Fewer waves do not shorten the start, nor the reading of B. The smaller size shows what those take.
    kernels_us = np.maximum(_by_waves_us(matrix, sizes, known, rivals[:-1]), np.nanmin(ends_us[0]))
    vendor_us = np.interp([size[0] for size in sizes], (lower[0], upper[0]), ends_us[:, -1])
    times_us = np.nan_to_num(np.column_stack([kernels_us, vendor_us]), nan=np.inf, posinf=np.inf)

    following = own = table.rows[upper]
    for size, estimates_us in zip(sizes[::-1], times_us[::-1], strict=True):
        legal = {k: us for k, us in zip(rivals, estimates_us, strict=True) if k.admits(size)}
        best, ranking = min(legal, key=legal.__getitem__), own
        if _DOUBT * legal[best] < legal[first_legal(own, size)]:
            ranking = () if best == VENDOR else (best, *(kernel for kernel in own if kernel != best))
        if ranking != following:
            yield size, (following := ranking)


def _by_waves_us(
    matrix: Matrix, sizes: Sequence[Shape], known: Sequence[Shape], kernels: Sequence[Candidate]
) -> Array:
    """Each kernel's time at the nearest of the `known` sizes that has one, scaled by the number of waves."""
    waves = describe_work([*known, *sizes], geometry_of(kernels), matrix.scope.cu_count)["wave"]
    cells = np.ix_([matrix.row[shape] for shape in known], [matrix.column[kernel] for kernel in kernels])
    wave_us = matrix.contest_us[cells] / waves[: len(known)]
    return wave_us[np.isfinite(wave_us).argmax(axis=0), range(len(kernels))] * waves[len(known) :]
