"""How TMA sees a Hopper kernel's operands. `box_at` in the kernels gives coordinates along these axes."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from workbench.families.hopper.rules import MMA_ROWS, SLICE_BYTES, Geometry
from workbench.model.datatypes import BITS
from workbench.model.problem import TensorSpec
from workbench.toolchains import gpu_driver


class Encoder(NamedTuple):
    """All that a tensor map holds, but for the tensor's address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    settings: tuple[str, tuple[int, ...], int, int]
    """The element's type, the box, the swizzle and the L2 promotion."""

    def __call__(self, address: int) -> bytes:
        return gpu_driver.tensor_map(
            gpu_driver.DeviceTensor(address, self.shape, self.strides), *self.settings
        )

    def for_any_rows(self) -> Callable[[int, int, int], None]:
        """A matrix's encoder as `gpu_driver.matrix_map_writer` gives it."""
        return gpu_driver.matrix_map_writer(
            gpu_driver.DeviceTensor(0, self.shape, self.strides), *self.settings
        )


def tensor_maps(
    g: Geometry, x: str, y: str, specs: Mapping[str, TensorSpec]
) -> dict[str, tuple[str, Encoder]]:
    """For each tensor map in `GemmParams` that the kernel uses: the name of its tensor, and its encoder.

    `x` and `y` name the tensors that give the tile's rows and its columns.
    """

    def of_input(name: str, lines: int, transposed: bool, sharers: int) -> tuple[str, Encoder]:
        """A box is one CTA's share of a slice."""
        box = (g.slice_k // sharers, MMA_ROWS) if transposed else (lines // sharers, g.slice_k)
        is_b = name == (x if g.swap else y)
        # Fetching 256 bytes at a time gives a stage of one slice a head start on the next. Where a stage
        # takes both slices anyway, it slows a stream of weights by 1% to 4%.
        streams = is_b and g.swap and g.slices > 1 and not transposed
        promotion = gpu_driver.L2_PROMOTION_128B if streams else gpu_driver.L2_PROMOTION_256B
        axes = _gate_and_up if g.gated and is_b else _matrices
        return name, axes(specs[name], box, gpu_driver.SWIZZLE_128B, promotion)

    narrows = g.width_step < g.cols
    maps = {"y": of_input(y, g.width_step, g.transposed_y, 1 if narrows else g.cluster_rows)}
    if not g.packed:
        maps["x"] = of_input(x, g.rows, g.transposed_x, g.cluster_cols)
    for field, cols in (("out", 64), ("out_tail", g.out_cols % 64)):
        if g.staged and 0 < cols <= g.out_cols:
            box = (cols, g.mma_rows) if g.swap else (g.mma_rows, cols)
            narrow = gpu_driver.SWIZZLE_64B if g.swap else gpu_driver.SWIZZLE_NONE
            swizzle = gpu_driver.SWIZZLE_128B if 2 * box[1] == SLICE_BYTES else narrow
            maps[field] = ("out", _matrices(specs["out"], box, swizzle, gpu_driver.L2_PROMOTION_256B))
    return maps


def _matrices(spec: TensorSpec, box: tuple[int, int], swizzle: int, promotion: int) -> Encoder:
    """For a dense matrix, or a stack of them. A box lies in one matrix."""
    shape = spec.stored_shape
    strides = (shape[-2] * shape[-1], shape[-1], 1)[-len(shape) :]
    return Encoder(shape, strides, (_element(spec), (1,) * (len(shape) - 2) + box, swizzle, promotion))


def _gate_and_up(spec: TensorSpec, box: tuple[int, int], swizzle: int, promotion: int) -> Encoder:
    """For a gated B, so that one box brings 8 rows of the gate and the same 8 of up in turn."""
    *stack, n, k = spec.shape
    shape, strides = (math.prod(stack), n // 16, 2, 8, k), (n * k, 8 * k, n // 2 * k, k, 1)
    return Encoder(shape, strides, (_element(spec), (1, box[0] // 16, 2, 8, box[1]), swizzle, promotion))


def _element(spec: TensorSpec) -> str:
    return f"u{BITS[spec.dtype]}"
