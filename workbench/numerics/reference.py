"""The right answer, computed in float64 from the very inputs that the kernels get."""

from collections.abc import Iterator
from dataclasses import dataclass

from workbench.numerics.arrays import Arrays
from workbench.numerics.operands import Array, Operands

CHUNK_ELEMENTS = 2**25
"""No temporary is larger, so that a problem that fits the device can also be checked on it."""


@dataclass(frozen=True)
class Reference:
    values: Array
    """[M,N], kept in fp32."""
    row_scale: Array
    col_scale: Array
    """row_scale[i] * col_scale[j] is the typical size of element (i, j)'s partial sums."""
    largest: float


def compute_reference(operands: Operands, arrays: Arrays) -> Reference:
    problem = operands.problem
    values = arrays.empty((problem.M, problem.N), "fp32")
    row_scale, col_scale = arrays.empty((problem.M,), "fp32"), arrays.empty((problem.N,), "fp32")
    largest = 0.0
    for cols in chunks(problem.N, problem.K):
        b = arrays.cast(operands.b[cols], "fp64")
        col_scale[cols] = (b * b).mean(1) ** 0.5
        for rows in chunks(problem.M, max(problem.K, len(b))):
            a = arrays.cast(operands.a[rows], "fp64")
            row_scale[rows] = (a * a).sum(1) ** 0.5
            values[rows, cols] = a @ b.T
            largest = max(largest, float(abs(values[rows, cols]).max()))
    return Reference(values, row_scale, col_scale, largest)


def chunks(lines: int, line_elements: int) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS // line_elements)
    return (slice(first, first + step) for first in range(0, lines, step))
