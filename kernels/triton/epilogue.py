"""What happens to a tile's sums before they are rounded. A build puts this file in place of its import."""

import triton
import triton.language as tl


@triton.jit
def scale_lines(sums, row_scale, column_scale, row, column, M, N):
    by_row = vector(row_scale, row, M, sums.shape[0])
    return sums.to(tl.float32) * by_row[:, None] * vector(column_scale, column, N, sums.shape[1])[None, :]


@triton.jit
def add_d_operands(sums, bias, row_bias, residual, residual_stride, row, column, M, N):
    """An operand that the problem lacks is None, and costs nothing."""
    if bias is not None:
        sums += vector(bias, column, N, sums.shape[1])[None, :]
    if row_bias is not None:
        sums += vector(row_bias, row, M, sums.shape[0])[:, None]
    if residual is not None:
        rows = row + tl.arange(0, sums.shape[0])[:, None]
        columns = column + tl.arange(0, sums.shape[1])[None, :]
        pointers = residual + (rows.to(tl.int64) * residual_stride + columns)
        sums += tl.load(pointers, (rows < M) & (columns < N)).to(tl.float32)
    return sums


@triton.jit
def vector(values, first, size, LENGTH: tl.constexpr):
    places = first + tl.arange(0, LENGTH)
    return tl.load(values + places, places < size).to(tl.float32)
