"""The host's side of MX: buffers for mx.cuh's conversion pass, and preshuffle.cuh's weights."""

import struct

import torch

from workbench.families.hopper.geometry import BAND_ROWS, SLAB_K, Geometry
from workbench.model.datatypes import MX_BLOCK
from workbench.numerics.operands import Array, Operands

THREADS = 256

_PARAMS = struct.Struct("<8Q2I")
"""`ConversionParams` in mx.cuh."""
_UNIT_BYTES = 16


def plan_conversion(operands: Operands, g: Geometry) -> tuple[Array, Array, int, bytes]:
    """The bf16 buffers for A and B, then the pass's CTAs and argument. Preshuffled weights need no buffer."""
    k, preshuffled = operands.problem.K, g.pipeline == "preshuffle"
    width = k + -k % SLAB_K if preshuffled else k
    eighths_per_cta = THREADS * (1 if preshuffled else 4)
    buffers, fields, ctas = {}, [], 0
    for name in "a" if preshuffled else "ab":
        packed, scales = getattr(operands, name), operands.extras[f"{name}_scale"]
        buffers[name] = packed.new_zeros((len(packed), width), dtype=torch.bfloat16)
        eighths = len(packed) * k // 8
        fields += [packed.data_ptr(), scales.data_ptr(), buffers[name].data_ptr(), eighths]
        ctas += -(-eighths // eighths_per_cta)
    fields += [0] * (8 - len(fields))
    return buffers["a"], buffers.get("b"), ctas, _PARAMS.pack(*fields, k // 8, width // 2)


def preshuffle(values: Array, scales: Array, g: Geometry) -> Array:
    """B's bytes, only permuted and padded: [tile][slab along K][band][as preshuffle.cuh reads it]."""
    tile_k = g.slices * g.slice_k
    lines, k = len(values), scales.shape[1] * MX_BLOCK
    tiles, slabs = -(-lines // g.rows), -(-k // tile_k) * tile_k // SLAB_K
    bands, units = g.rows // BAND_ROWS, g.mx_bits // 4

    def by_thread(x: Array, *per_block: int) -> Array:
        """[tile, band, warp, half, row of 8, slab, lane of a quad, ...]."""
        x = x.view(torch.uint8)
        padded = x.new_zeros((tiles * g.rows, x.shape[1] * slabs * SLAB_K // k))
        padded[:lines, : x.shape[1]] = x
        return padded.view(tiles, bands, 4, 2, 8, slabs, 4, *per_block)

    parts = [
        by_thread(values, units, _UNIT_BYTES).view(torch.int64).permute(0, 5, 1, 3, 7, 2, 4, 6, 8),
        by_thread(scales).permute(0, 5, 1, 2, 4, 6, 3),
    ]
    return torch.cat([part.reshape(tiles, slabs, bands, -1).view(torch.int64) for part in parts], dim=3).view(
        torch.uint8
    )
