"""Binding a built Hopper kernel to tensors."""

import ctypes
import struct
from functools import cache, lru_cache
from pathlib import Path

import torch

from workbench.families.base import Artifact
from workbench.families.hopper.driver import TENSOR_MAP_BYTES, Function, load_function, tensor_map
from workbench.families.hopper.geometry import BAND_ROWS, Geometry
from workbench.numerics.operands import Array, Operands

_PARAMS = struct.Struct(f"<{4 * TENSOR_MAP_BYTES}sQ3i44x")
"""`Params` in kernel.cuh, padded to its 64-byte alignment."""

_geometry_of = lru_cache(maxsize=4096)(Geometry.of)


class HopperLaunch:
    def __init__(self, artifact: Artifact, operands: Operands) -> None:
        assert artifact.folder is not None
        g = _geometry_of(artifact.config, artifact.signature)
        x, y = (operands.b, operands.a) if g.swap else (operands.a, operands.b)
        (rows, k), cols = x.shape, y.shape[0]
        maps = [
            _describe(x, (g.rows // g.cluster_cols, g.slice_k)),
            _describe(y, (g.cols // g.cluster_rows, g.slice_k)),
            *(_describe_output(operands.out, g, width) for width in (64, g.cols % 64)),
        ]
        k_steps = -(-k // (g.slices * g.slice_k))
        params = _PARAMS.pack(b"".join(maps), operands.out.data_ptr(), rows, cols, k_steps)

        self._operands = operands
        self._device = x.device.index
        self._function = _loaded(artifact.folder, g, self._device)
        self._params = ctypes.create_string_buffer(params)
        self._arguments = ctypes.c_void_p(ctypes.addressof(self._params))
        patches = -(-rows // (g.rows * g.cluster_rows)) * -(-cols // (g.cols * g.cluster_cols))
        clusters = patches if g.pipeline == "splitk" else min(patches, self._function.resident_clusters)
        self._ctas = clusters * g.cluster_size

    def __call__(self) -> None:
        stream = torch.cuda.current_stream(self._device).cuda_stream
        self._function.launch(self._ctas, stream, ctypes.addressof(self._arguments))


@cache
def _loaded(folder: Path, g: Geometry, device: int) -> Function:
    with torch.cuda.device(device):
        return load_function(folder / "kernel.cubin", g.threads, g.shared_bytes, g.cluster_size)


def _describe(matrix: Array, box: tuple[int, int]) -> bytes:
    return tensor_map(matrix.data_ptr(), matrix.element_size(), tuple(matrix.shape), box)


def _describe_output(out: Array, g: Geometry, cols: int) -> bytes:
    """For the epilogue's chunks of this many columns. Blank where the kernel stores none."""
    if not g.staging_buffers or not 0 < cols <= g.cols:
        return bytes(TENSOR_MAP_BYTES)
    return _describe(out, (cols, BAND_ROWS) if g.swap else (BAND_ROWS, cols))
