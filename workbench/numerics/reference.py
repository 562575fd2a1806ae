"""The right answer, computed in float64 from the very inputs that the kernels get."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from workbench.numerics.arrays import Arrays
from workbench.numerics.decode import decode_lines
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
    bounds: dict[object, Array] = field(default_factory=dict)
    """The check keeps its bounds here, since they are the same for every kernel."""


def compute_reference(operands: Operands, arrays: Arrays) -> Reference:
    problem = operands.problem
    values = arrays.empty((problem.M, problem.N), "fp32")
    row_scale, col_scale = arrays.empty((problem.M,), "fp32"), arrays.empty((problem.N,), "fp32")
    largest = 0.0
    for cols in chunks(problem.N, problem.K):
        b = decode_lines(operands, "b", cols, arrays)
        col_scale[cols] = (b * b).mean(1) ** 0.5
        for rows in chunks(problem.M, max(problem.K, len(b))):
            a = decode_lines(operands, "a", rows, arrays)
            row_scale[rows] = (a * a).sum(1) ** 0.5
            values[rows, cols] = add_d_operands(a @ b.T, operands.extras, rows, cols, arrays)
            largest = max(largest, float(abs(values[rows, cols]).max()))
    return Reference(values, row_scale, col_scale, largest)


def add_d_operands(
    values: Array, extras: Mapping[str, Array], rows: slice, cols: slice, arrays: Arrays
) -> Array:
    """`values`, which are these rows and columns of the product, plus whichever D operands there are."""
    for name, part in (("bias", cols), ("row_bias", (rows, None)), ("residual", (rows, cols))):
        if name in extras:
            values = values + arrays.cast(extras[name][part], "fp32")
    return values


def chunks(lines: int, line_elements: int) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS // line_elements)
    return (slice(first, first + step) for first in range(0, lines, step))
