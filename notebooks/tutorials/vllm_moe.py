"""A kernel file for the installed vLLM's fused mixture-of-experts kernel. It is written for vLLM 0.36.

Sweep it on a model's grouped GEMMs, and export the results as `vllm-moe`. To search more, add to SPACE.

vLLM's kernel does not read `offsets`. It takes a list of row numbers in which each expert's rows are padded
to whole tiles, and the expert of each tile. So every launch first runs a small kernel of ours that makes
those lists on the device. Its time is in every config's time.
"""

from importlib.util import find_spec

import triton
import triton.language as tl

from workbench.families.base import UnsupportedError

# Importing vLLM takes many seconds, so it waits for `prepare`. Most workers only read SPACE or ask `reject`.
if find_spec("vllm") is None:
    raise ImportError("vLLM is not installed, and this kernel file runs vLLM's own kernel")

DEVICE = "gpu"
DTYPES = ["bf16", "fp16", "fp8", "fp8_block"]
ALIASES = {
    "tile_m": "BLOCK_SIZE_M",
    "tile_n": "BLOCK_SIZE_N",
    "tile_k": "BLOCK_SIZE_K",
    "group_m": "GROUP_SIZE_M",
    "warps": "num_warps",
    "stages": "num_stages",
}

# vLLM's own tuner tries 1,920 configs. These are the few that are near the tiles that win most often in its
# files for Hopper. The columns are in the order of ALIASES.
SPACE = [
    dict(zip(ALIASES.values(), values, strict=True))
    for values in [
        # With a few rows for each expert, the kernel only streams weights, and no two tiles share any.
        (16, [32, 64, 128], [64, 128], 1, 4, [2, 3, 4, 5]),
        (16, [32, 64], 256, 1, 4, [3, 4]),
        (16, 128, [64, 128], 1, 8, [2, 3]),
        (32, [64, 128], [64, 128], 1, 4, [2, 3, 4]),
        (64, 64, [64, 128], 1, 4, 3),
        (64, 128, [64, 128], 1, 8, [3, 4]),
        # With many rows, a group of tiles along M can share an expert's weights in the L2.
        (64, 128, [64, 128], [1, 16], 4, [3, 4]),
        (64, 256, [64, 128], 1, 8, 4),
        (128, 128, [64, 128], [1, 16], 8, 3),
        (128, 256, [64, 128], [1, 16], 8, 4),
    ]
]

SCALE_BLOCK = 128


def reject(problem, *, BLOCK_SIZE_K, **config):
    if problem.experts == 1:
        return "vLLM's MoE kernel is for grouped GEMMs"
    if set(problem.d_operands) - {"bias"}:
        return "vLLM's MoE kernel adds no D operand but a bias"
    if problem.dtype == "fp8" and not problem.fast_accumulation:
        return "vLLM's MoE kernel never promotes fp8 sums to fp32; give the problems fast_accumulation"
    if problem.dtype == "fp8_block" and BLOCK_SIZE_K != SCALE_BLOCK:
        return f"only a BLOCK_SIZE_K of {SCALE_BLOCK} is tried, which is one block of scales"
    return None


@triton.jit(do_not_specialize=["m", "experts", "rows_per_tile", "tiles"])
def assign_tiles(
    offsets,
    row_ids,
    expert_ids,
    padded_rows,
    m,
    experts,
    rows_per_tile,
    tiles,
    TILE_M: tl.constexpr,
    EXPERTS: tl.constexpr,
):
    """One program for each tile finds the tile's expert and rows. The row number `m` marks padding."""
    tile, expert = tl.program_id(0), tl.arange(0, EXPERTS)
    exists = expert < experts
    starts = tl.maximum(tl.load(offsets + expert - 1, exists & (expert > 0), 0), 0)
    ends = tl.minimum(tl.load(offsets + expert, exists, 0), m)
    counts = tl.cdiv(tl.maximum(ends - starts, 0), rows_per_tile)
    first_tiles = tl.cumsum(counts, 0) - counts
    owns = (first_tiles <= tile) & (tile < first_tiles + counts)

    rows = tl.sum(tl.where(owns, starts + (tile - first_tiles) * rows_per_tile, 0)) + tl.arange(0, TILE_M)
    end = tl.sum(tl.where(owns, ends, 0))
    tl.store(row_ids + tile * TILE_M + tl.arange(0, TILE_M), tl.where(rows < end, rows, m))
    tl.store(expert_ids + tile, tl.sum(tl.where(owns, expert, 0)))
    if tile == 0:
        tl.store(padded_rows, tl.minimum(tl.sum(counts), tiles) * TILE_M)


def prepare(problem, operands, *, offsets=None, **config):
    from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel

    m, experts, tile_m = problem.M, problem.experts, config["BLOCK_SIZE_M"]
    # With at most a quarter as many rows as experts, vLLM gives each row a tile, and passes no row numbers.
    tile_per_row = 4 * m <= experts
    rows_per_tile = 1 if tile_per_row else tile_m
    # Like vLLM, launch as many tiles as the worst routing needs. The surplus ones return at once.
    tiles = min(m, triton.cdiv(m + experts * (rows_per_tile - 1), rows_per_tile))
    row_ids, expert_ids, padded_rows = (offsets.new_empty(size) for size in (tiles * tile_m, tiles, 1))
    assignment = (offsets, row_ids, expert_ids, padded_rows, m, experts, rows_per_tile, tiles)

    extras, rowwise = operands.extras, problem.dtype == "fp8"
    arguments = {
        "A": operands.a,
        "B": operands.b,
        "C": operands.out[None],
        "A_scale": extras["a_scale"][:, None] if rowwise else extras.get("a_scale"),
        "B_scale": extras.get("b_scale"),
        "B_bias": extras.get("bias"),
        "sorted_token_ids": None if tile_per_row else row_ids,
        "expert_ids": expert_ids,
        "num_tokens_post_padded": padded_rows,
        "top_k": 1,  # A has a row for each pair of a token and an expert already.
        "topk_weights": None,
        "mul_routed_weight": False,
        "config": config,
        "compute_type": tl.bfloat16 if problem.out_dtype == "bf16" else tl.float16,
        "use_fp8_w8a8": "b_scale" in extras,
        "use_int8_w8a8": False,
        "use_int8_w8a16": False,
        "use_int4_w4a16": False,
        "per_channel_quant": rowwise,
        "block_shape": [SCALE_BLOCK, SCALE_BLOCK] if problem.dtype == "fp8_block" else None,
    }

    def launch():
        assign_tiles[(tiles,)](*assignment, tile_m, triton.next_power_of_2(experts), num_warps=1)
        try:
            invoke_fused_moe_triton_kernel(**arguments)
        except triton.OutOfResources as error:
            raise UnsupportedError(str(error)) from None

    return launch
