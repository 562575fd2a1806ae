"""out[M,N] = epilogue(a[M,K] @ b[N,K].T), accumulated in fp32 (int32 for int8) and rounded once.

A build copies this file with other values for the constants below. To swap the operands, the host passes
B as `a` and A as `b`, each with its scales, and sets OUT_TRANSPOSED. K, TILE_K and SCALE_K count stored
elements, so for FP4 they count pairs. With 4-bit WEIGHTS and 16-bit activations they count single elements.

Triton's tensors have power-of-two sizes, so a tile of 192 columns is two pieces, TILE_N = 128 and
REST_N = 64, with an accumulator each. A TMA descriptor has one box size: hence `b_rest` and `out_rest`.

M and N are the sizes of `out`. With a gated activation the weights have twice as many rows: the gate's, then
up's. Each piece takes half its rows from the gate and the matching half from up. So the main loop is that of
a plain GEMM, and the epilogue has both factors of each element of `out` in one accumulator.

In a grouped GEMM, `batch` is the tile's expert. Only the weights have a batch stride, and a tile treats the
end of its expert's rows as the edge of the matrix.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from epilogue import Output, Strided, base_pointer, epilogue, split_columns, tile_pointers
from grouped import find_group, read_groups
from quantized import apply_block_scales, block_scales, converted_dot, step_scales, widen_e4m3, widen_weights

PIPELINE = tl.constexpr("plain")
TILE_M = tl.constexpr(128)
TILE_N = tl.constexpr(128)
REST_N = tl.constexpr(0)
TILE_K = tl.constexpr(64)
GROUP_M = tl.constexpr(8)
SPLIT_K = tl.constexpr(1)
SUBTILES = tl.constexpr(1)
FIX_UP_ELEMENTS = tl.constexpr(4096)
A_K_MAJOR = tl.constexpr(True)
B_K_MAJOR = tl.constexpr(True)
OUT_TRANSPOSED = tl.constexpr(False)
TMA_LOADS = tl.constexpr(False)
TMA_STORES = tl.constexpr(False)
TMA_REDUCES = tl.constexpr(False)
WRAP_ROWS = tl.constexpr(False)
RELEASING_THREADS = tl.constexpr(0)
INTEGER_SUMS = tl.constexpr(False)
DECODE = tl.constexpr(False)
PROMOTE = tl.constexpr(False)
SCALING = tl.constexpr("")
SCALE_K = tl.constexpr(0)
SCALE_ALIGNMENT = tl.constexpr(1)
A_SCALE_ROWS = tl.constexpr(1)
B_SCALE_ROWS = tl.constexpr(1)
MX_FORMAT = tl.constexpr("e4m3")
WEIGHTS = tl.constexpr("")
WEIGHTS_IN_REGISTERS = tl.constexpr(False)
BATCHED = tl.constexpr(False)
MAX_EXPERTS = tl.constexpr(0)
ACTIVATION = tl.constexpr("")
GATED = tl.constexpr(False)

GROUPED = tl.constexpr(MAX_EXPERTS.value > 0)
WEIGHT_ONLY = tl.constexpr(WEIGHTS.value != "")
A_GATED = tl.constexpr(GATED.value and OUT_TRANSPOSED.value)
B_GATED = tl.constexpr(GATED.value and not OUT_TRANSPOSED.value)
# How much of `out` a tile covers, and where in that its second piece starts.
SPAN_M = TILE_M // (1 + A_GATED)
SPAN_N = (TILE_N + REST_N) // (1 + B_GATED)
REST_START = TILE_N // (1 + B_GATED)


class Inputs(NamedTuple):
    """What the main loop reads."""

    a: Strided
    b: Strided
    b_rest: Strided
    a_scale: Strided
    b_scale: Strided
    zeros: Strided
    M: tl.tensor
    N: tl.tensor
    K: tl.tensor


@triton.jit
def gemm(
    a, b, b_rest, out, out_rest, partials, arrivals, M, N, K, a_stride, b_stride, out_stride,
    a_scale=None, b_scale=None, bias=None, row_bias=None, residual=None, residual_stride=None, previous=None,
    batch_size=None, a_batch_stride=None, b_batch_stride=None, out_batch_stride=None,
    a_scale_batch_stride=None, b_scale_batch_stride=None,
    bias_batch_stride=None, row_bias_batch_stride=None, residual_batch_stride=None,
    offsets=None, experts=None,
    b_zero=None, b_zero_batch_stride=None, b_tensor_scale=None, b_tensor_scale_batch_stride=None,
):  # fmt: skip
    tl.assume(K > 0)
    inputs = Inputs(
        a=Strided(a, a_stride, a_batch_stride),
        b=Strided(b, b_stride, b_batch_stride),
        b_rest=Strided(b_rest, b_stride, b_batch_stride),
        a_scale=Strided(a_scale, None, a_scale_batch_stride),
        b_scale=Strided(b_scale, None, b_scale_batch_stride),
        zeros=Strided(b_zero, None, b_zero_batch_stride),
        M=M,
        N=N,
        K=K,
    )
    output = Output(
        rows=N if OUT_TRANSPOSED else M,
        columns=M if OUT_TRANSPOSED else N,
        row_scale=inputs.b_scale if OUT_TRANSPOSED else inputs.a_scale,
        column_scale=inputs.a_scale if OUT_TRANSPOSED else inputs.b_scale,
        tensor_scale=Strided(b_tensor_scale, None, b_tensor_scale_batch_stride),
        bias=Strided(bias, None, bias_batch_stride),
        row_bias=Strided(row_bias, None, row_bias_batch_stride),
        residual=Strided(residual, residual_stride, residual_batch_stride),
        previous=Strided(previous, out_stride, out_batch_stride),
    )
    c, c_rest = Strided(out, out_stride, out_batch_stride), Strided(out_rest, out_stride, out_batch_stride)
    groups, tiles = 0, ceil_div(M, SPAN_M) * ceil_div(N, SPAN_N)
    if BATCHED:
        tiles *= batch_size
    if GROUPED:
        groups = read_groups(offsets, experts, output.rows, SPAN_N if OUT_TRANSPOSED else SPAN_M, MAX_EXPERTS)
        tiles = tl.max(groups.tile_ends, 0) * column_tiles(M, N)
        # The grid is large enough for any routing.
        if tl.program_id(0) // SPLIT_K >= tiles:
            return

    if PIPELINE == "persistent":
        # As one flat loop, the next tile's loads are in flight while this one is stored. With two
        # accumulators in such a loop, ptxas makes each wgmma wait for the one before.
        FLAT: tl.constexpr = TMA_LOADS and REST_N == 0
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FLAT):
            compute_tile(inputs, output, c, c_rest, partials, arrivals, groups, tile)
    else:
        compute_tile(inputs, output, c, c_rest, partials, arrivals, groups, tl.program_id(0) // SPLIT_K)


@triton.jit
def compute_tile(inputs, output, c, c_rest, partials, arrivals, groups, tile):
    """Computes and stores a tile. With split-K, this workgroup sums only its own part of K."""
    if SPLIT_K > 1:
        # Brings the counter into L2 now, so that arriving does not wait for DRAM.
        tl.atomic_max(arrivals + tile, 0, sem="relaxed")
    if GROUPED:
        batch, m, n, end = grouped_tile_origin(tile, groups, inputs.M, inputs.N)
        M, N = (inputs.M, end) if OUT_TRANSPOSED else (end, inputs.N)
        inputs = Inputs(
            inputs.a, inputs.b, inputs.b_rest, inputs.a_scale, inputs.b_scale, inputs.zeros, M, N, inputs.K
        )
        output = Output(
            end, output.columns, output.row_scale, output.column_scale, output.tensor_scale,
            output.bias, output.row_bias, output.residual, output.previous,
        )  # fmt: skip
    else:
        batch, m, n = tile_origin(tile, inputs.M, inputs.N)
    steps = ceil_div(inputs.K, TILE_K)

    if SPLIT_K == 1:
        acc, rest = mainloop(inputs, batch, m, n, 0, steps)
        store_tile(c, c_rest, output, acc, rest, batch, m, n)
    else:
        part = tl.program_id(0) % SPLIT_K
        share, odd = steps // SPLIT_K, steps % SPLIT_K
        first = part * share + tl.minimum(part, odd)
        acc, rest = mainloop(inputs, batch, m, n, first, first + share + (part < odd).to(tl.int32))
        sums = partials + tile.to(tl.int64) * (SPLIT_K * TILE_M * (TILE_N + REST_N))
        rest_sums = sums + SPLIT_K * TILE_M * TILE_N
        store_partial(sums, part, acc)
        if REST_N:
            store_partial(rest_sums, part, rest)
        # One thread arrives for the workgroup: its release has to follow every thread's stores.
        if RELEASING_THREADS:  # CDNA's barrier does not wait for stores, so each wave releases its own.
            tl.atomic_max(arrivals + tile + tl.zeros((RELEASING_THREADS,), tl.int32), 0, sem="release")
        tl.debug_barrier()
        # The last to arrive finishes the tile. No workgroup waits, so none needs another to be resident.
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == SPLIT_K - 1:
            fix_up(c, output, sums, batch, m, n, TILE_N)
            if REST_N:
                fix_up(c, output, rest_sums, batch, m, n + REST_START, REST_N)
            tl.store(arrivals + tile, 0)


@triton.jit
def ceil_div(size, TILE: tl.constexpr):
    """Unlike `tl.cdiv`, it cannot overflow 32 bits."""
    return (size - 1) // TILE + 1


@triton.jit
def tile_origin(tile, M, N):
    """Which GEMM of the batch a tile belongs to, and its first row and column of `out`.

    Tiles go down GROUP_M rows before they go across, so those in flight share their inputs in L2.
    """
    batch, tiles_m, tiles_n = 0, ceil_div(M, SPAN_M), ceil_div(N, SPAN_N)
    if BATCHED:
        batch, tile = tile // (tiles_m * tiles_n), tile % (tiles_m * tiles_n)
    per_group = tl.minimum(tiles_m, GROUP_M) * tiles_n
    top, within = tile // per_group * GROUP_M, tile % per_group
    height = tl.minimum(tiles_m - top, GROUP_M)
    return batch, (top + within % height) * SPAN_M, within // height * SPAN_N


@triton.jit
def column_tiles(M, N):
    """How many tiles lie side by side across C."""
    return ceil_div(M, SPAN_M) if OUT_TRANSPOSED else ceil_div(N, SPAN_N)


@triton.jit
def grouped_tile_origin(tile, groups, M, N):
    """A tile's expert, its first row and column of `out`, and where the expert's rows end.

    An expert's tiles are consecutive, and in the order of a dense GEMM of its rows.
    """
    across = column_tiles(M, N)
    expert, first_tile, start, end = find_group(groups, tile // across, N if OUT_TRANSPOSED else M)
    if OUT_TRANSPOSED:
        _, m, n = tile_origin(tile - first_tile * across, M, end - start)
        n += start
    else:
        _, m, n = tile_origin(tile - first_tile * across, end - start, N)
        m += start
    return expert, m, n, end


@triton.jit
def mainloop(inputs, batch, m, n, first, end):
    """The tile's two accumulators over the K steps from `first` up to `end`."""
    acc = tl.zeros((TILE_M, TILE_N), tl.int32 if INTEGER_SUMS else tl.float32)
    rest = tl.zeros((TILE_M, REST_N if REST_N else 1), acc.dtype)
    if TMA_LOADS:
        # TMA reads zeros beyond K, so a part with no step can take one there. Around a loop that may not
        # run, ptxas makes each wgmma wait for the one before.
        whole = tl.maximum(end, first + 1)
        tl.assume(whole > first)
    else:
        whole = tl.minimum(end, inputs.K // TILE_K)  # The step that needs a mask is kept out of the loop.
    for step in range(first, whole):
        acc, rest = k_step(inputs, acc, rest, batch, m, n, step * TILE_K, False)
    if not TMA_LOADS:  # noqa: SIM102 (one test is made when compiling, the other when running)
        if (first <= whole) & (whole < end):
            acc, rest = k_step(inputs, acc, rest, batch, m, n, whole * TILE_K, True)
    return acc, rest


@triton.jit
def k_step(inputs, acc, rest, batch, m, n, k, TAIL: tl.constexpr):
    if WEIGHT_ONLY:
        acc, rest = widening_step(inputs, acc, rest, batch, m, n, k, TAIL)
    else:
        acc, rest = scaling_step(inputs, acc, rest, batch, m, n, k, TAIL)
    return acc, rest


@triton.jit
def widening_step(inputs, acc, rest, batch, m, n, k, TAIL: tl.constexpr):
    """4-bit weights are scaled and widened to the activations' type, and then multiplied as those are."""
    M, N, K, rest_n = inputs.M, inputs.N, inputs.K, n + REST_START
    if OUT_TRANSPOSED:
        right = load(inputs.b, batch, n, k, N, K, TILE_N, 0, True, False, TAIL)
        left = load_weights(inputs, inputs.a, batch, m, k, TILE_M, right.dtype, TAIL)
        if REST_N:
            right_rest = load(inputs.b_rest, batch, rest_n, k, N, K, REST_N, 0, True, False, TAIL)
    else:
        left = load(inputs.a, batch, m, k, M, K, TILE_M, 1, True, False, TAIL)
        right = load_weights(inputs, inputs.b, batch, n, k, TILE_N, left.dtype, TAIL).T
        if REST_N:
            right_rest = load_weights(inputs, inputs.b_rest, batch, rest_n, k, REST_N, left.dtype, TAIL).T
    acc = awaited(tl.dot(left, right, acc))
    if REST_N:
        rest = awaited(tl.dot(left, right_rest, rest))
    return acc, rest


@triton.jit
def awaited(sums):
    """Reads the sums, so that Triton waits for the wgmmas that take the weights from registers.

    Left running into the next K step, they would find those registers overwritten by its decoding.
    """
    if WEIGHTS_IN_REGISTERS:
        sums = tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, is_pure=True, pack=1)
    return sums


@triton.jit
def load_weights(inputs, weights, batch, row, k, ROWS: tl.constexpr, TYPE: tl.constexpr, TAIL: tl.constexpr):
    """ROWS rows of the 4-bit weights for one K step, as TYPE."""
    size, K = inputs.M if OUT_TRANSPOSED else inputs.N, inputs.K
    pairs = load(weights, batch, row, k, size, K, ROWS, 1, True, GATED, TAIL, PACKING=2)
    scales = inputs.a_scale if OUT_TRANSPOSED else inputs.b_scale
    zeros = tl.full((), 8, tl.uint8)
    if inputs.zeros.data is not None:
        zeros = load_scales(inputs.zeros, batch, row, k, size, K, ROWS, 1, GATED, TAIL)
    return widen_weights(
        pairs, load_scales(scales, batch, row, k, size, K, ROWS, 1, GATED, TAIL), zeros, WEIGHTS, TYPE
    )


@triton.jit
def scaling_step(inputs, acc, rest, batch, m, n, k, TAIL: tl.constexpr):
    """Both operands have the same type, and are multiplied with their scales if they have any."""
    M, N, K, rest_n = inputs.M, inputs.N, inputs.K, n + REST_START
    left = load(inputs.a, batch, m, k, M, K, TILE_M, 1, A_K_MAJOR, A_GATED, TAIL)
    right = load(inputs.b, batch, n, k, N, K, TILE_N, 0, B_K_MAJOR, B_GATED, TAIL)
    if REST_N:
        right_rest = load(inputs.b_rest, batch, rest_n, k, N, K, REST_N, 0, B_K_MAJOR, B_GATED, TAIL)
    left_scales = load_scales(inputs.a_scale, batch, m, k, M, K, TILE_M, A_SCALE_ROWS, A_GATED, TAIL)
    right_scales = load_scales(inputs.b_scale, batch, n, k, N, K, TILE_N, B_SCALE_ROWS, B_GATED, TAIL)
    if REST_N:
        rest_scales = load_scales(inputs.b_scale, batch, rest_n, k, N, K, REST_N, B_SCALE_ROWS, B_GATED, TAIL)
    acc = add_product(acc, left, right, left_scales, right_scales)
    if REST_N:
        rest = add_product(rest, left, right_rest, left_scales, rest_scales)
    return acc, rest


@triton.jit
def add_product(acc, left, right, left_scales, right_scales):
    if SCALING == "mx" and DECODE:
        acc = converted_dot(left, left_scales, right, right_scales, acc, MX_FORMAT == "e2m1")
    elif SCALING == "mx":
        acc = tl.dot_scaled(left, left_scales, MX_FORMAT, right, right_scales, MX_FORMAT, acc)
    elif SCALING == "block":
        acc += apply_block_scales(tl.dot(left, right), left_scales, right_scales)
    elif PROMOTE:
        # The limit keeps Triton from folding this sum back into the instruction.
        acc += tl.dot(left, right, max_num_imprecise_acc=TILE_K)
    else:
        acc = tl.dot(left, right, acc, input_precision="ieee", out_dtype=acc.dtype)
    return acc


@triton.jit
def load_scales(
    scales, batch, row, k, size, K,
    ROWS: tl.constexpr, BLOCK_ROWS: tl.constexpr, GATED: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    """The scales of ROWS rows for one K step. Rowwise scales are left to the epilogue."""
    found = 0
    if SCALE_K:
        pointer = scales.data
        if scales.batch_stride is not None:
            pointer += tl.multiple_of(batch.to(tl.int64) * scales.batch_stride, SCALE_ALIGNMENT)
        # Rows beyond the edge are never stored, so they take the last row's scales.
        rows = in_weights(tl.minimum(tile_rows(row, ROWS, GATED), size - 1), size, GATED)
    if SCALING == "mx" or WEIGHT_ONLY:
        blocks = tl.multiple_of(K // SCALE_K, SCALE_ALIGNMENT)
        BLOCKS: tl.constexpr = (TILE_K + SCALE_K - 1) // SCALE_K
        found = step_scales(
            pointer, rows, k // (BLOCKS * SCALE_K) * BLOCKS, blocks, BLOCKS, TAIL or TMA_LOADS
        )
    elif SCALING == "block":
        blocks = ceil_div(K, SCALE_K)
        block = tl.minimum(k // SCALE_K, blocks - 1)  # With TMA, a step can lie beyond K.
        # One scale for the whole tile saves a multiplication for each sum. But a tile in two pieces, or up's
        # half of a gated one, can start anywhere in a block.
        if BLOCK_ROWS >= ROWS and REST_N == 0 and not GATED:
            found = block_scales(pointer, row, block, blocks, BLOCK_ROWS)[None]
        else:
            found = block_scales(pointer, rows, block, blocks, BLOCK_ROWS)
    return found


@triton.jit
def load(
    operand, batch, row, k, size, K,
    ROWS: tl.constexpr, K_AXIS: tl.constexpr, K_MAJOR: tl.constexpr, GATED: tl.constexpr, TAIL: tl.constexpr,
    PACKING: tl.constexpr = 1,
):  # fmt: skip
    """ROWS of an operand's rows for one K step, with K along K_AXIS. It stores K / PACKING values a row."""
    STEP: tl.constexpr = TILE_K // PACKING
    if PACKING > 1:
        k, K = k // TILE_K * STEP, K // PACKING
    if TMA_LOADS:
        corner = (row, k) if K_MAJOR else (k, row)
        if GATED:  # The descriptor has an axis for gate and up, so one copy fetches both.
            corner = (0,) + corner  # noqa: RUF005 (Triton has no starred items)
        if operand.batch_stride is not None:
            corner = (batch,) + corner  # noqa: RUF005
        tile = operand.data.load(corner)
        if len(corner) > 2:
            tile = tile.reshape(ROWS, STEP) if K_MAJOR else tile.reshape(STEP, ROWS)
        if K_AXIS != (1 if K_MAJOR else 0):  # noqa: SIM300
            tile = tl.trans(tile)
    else:
        rows = tile_rows(row, ROWS, GATED)
        # A masked load is a branch on AMD. Rows beyond the edge are never stored, so any valid row will do.
        if WRAP_ROWS:
            rows = rows % size
        inside = tl.expand_dims(rows, K_AXIS) < size
        rows = tl.expand_dims(in_weights(rows, size, GATED), K_AXIS)
        ks = tl.expand_dims(tl.arange(0, STEP), 1 - K_AXIS)
        base, stride = base_pointer(operand, batch), operand.stride
        if K_MAJOR:
            pointers = base + (rows.to(tl.int64) * stride + ks) + k
        else:
            pointers = base + (ks.to(tl.int64) * stride + rows) + tl.cast(k, tl.int64) * stride
        if TAIL:
            tile = tl.load(pointers, inside & (ks < K - k), other=0.0)
        elif WRAP_ROWS:
            tile = tl.load(pointers)
        else:
            tile = tl.load(pointers, inside, other=0.0)
    if DECODE and SCALING != "mx":
        tile = widen_e4m3(tile)
    return tile


@triton.jit
def tile_rows(first, ROWS: tl.constexpr, GATED: tl.constexpr):
    """ROWS indices from `first` on. A gated tile has half as many twice over: for the gate, then for up."""
    places = tl.arange(0, ROWS)
    return first + (places % (ROWS // 2) if GATED else places)


@triton.jit
def in_weights(rows, size, GATED: tl.constexpr):
    """Moves the second half of a gated tile's rows past the gate's `size` rows, to up's."""
    if GATED:
        rows += tl.arange(0, rows.shape[0]) // (rows.shape[0] // 2) * size
    return rows


@triton.jit
def store_tile(c, c_rest, output, acc, rest, batch, m, n):
    store_subtiles(c, output, acc, batch, m, n, SUBTILES)
    if REST_N:
        store_subtiles(c_rest, output, rest, batch, m, n + REST_START, 1)


@triton.jit
def store_subtiles(c, output, acc, batch, m, n, PARTS: tl.constexpr):
    """A store is staged in shared memory: in parts, it leaves more of that to the loads."""
    if PARTS > 1:
        HALF: tl.constexpr = acc.shape[1] // 2
        if B_GATED:  # Each part needs its own columns of both the gate and up.
            low, high = acc.reshape(TILE_M, 2, 2, HALF // 2).permute(0, 1, 3, 2).split()
            low, high = low.reshape(TILE_M, HALF), high.reshape(TILE_M, HALF)
        else:
            low, high = split_columns(acc)
        store_subtiles(c, output, low, batch, m, n, PARTS // 2)
        store_subtiles(c, output, high, batch, m, n + (HALF // 2 if B_GATED else HALF), PARTS // 2)
    elif OUT_TRANSPOSED:
        store(c, output, tl.trans(acc), batch, n, m)
    else:
        store(c, output, acc, batch, m, n)


@triton.jit
def store(c, output, sums, batch, row, column):
    """Applies the epilogue and writes the result. Rows and columns are those of C, swapped or not."""
    values = epilogue(sums, output, batch, row, column, SCALING == "rowwise", ACTIVATION, GATED)
    if TMA_STORES:
        if PIPELINE == "plain" and c.data.dtype.is_fp32():
            # Given the bare accumulator, Triton allocates the store's buffer before it frees the stages.
            values += 0.0
        values, corner = values.to(c.data.dtype), (row, column)
        if BATCHED:
            values, corner = values.reshape(c.data.block_shape), (batch, row, column)
        if TMA_REDUCES:
            c.data.atomic_add(corner, values)
        else:
            c.data.store(corner, values)
    else:
        pointers, inside = tile_pointers(c, output, batch, row, column, values.shape)
        tl.store(pointers, values.to(c.data.dtype.element_ty), inside)


@triton.jit
def store_partial(sums, part, acc):
    if OUT_TRANSPOSED:
        acc = tl.trans(acc)
    tl.store(sums + part * acc.numel + dense_offsets(acc.shape[0], acc.shape[1]), acc)


@triton.jit
def fix_up(c, output, sums, batch, m, n, WIDTH: tl.constexpr):
    """Adds split-K's parts in a fixed order, so the result does not depend on which arrived last."""
    ROWS: tl.constexpr = WIDTH if OUT_TRANSPOSED else TILE_M
    COLUMNS: tl.constexpr = TILE_M if OUT_TRANSPOSED else WIDTH
    BAND: tl.constexpr = ROWS if ROWS * COLUMNS <= FIX_UP_ELEMENTS else FIX_UP_ELEMENTS // COLUMNS
    row, column = (n, m) if OUT_TRANSPOSED else (m, n)
    for top in tl.range(0, ROWS, BAND, num_stages=1):
        pointers = sums + top * COLUMNS + dense_offsets(BAND, COLUMNS)
        # .cg reads from L2: L1 is not coherent between CUs.
        total = tl.load(pointers, cache_modifier=".cg")
        for part in tl.static_range(1, SPLIT_K):
            total += tl.load(pointers + part * ROWS * COLUMNS, cache_modifier=".cg")
        store(c, output, total, batch, row + top, column)


@triton.jit
def dense_offsets(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
