"""Binding a built Hopper kernel to tensors.

An MX problem takes two kernels: mx.cuh's pass converts the inputs to bf16, and the GEMM reads the copies.
With the preshuffle pipeline only A is converted. There, and with 4-bit weights, B is reshuffled once, before
any launch.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from workbench.families.base import Artifact, Launch, Preparation, RebindableLaunch, Resizer
from workbench.families.hopper.params import ConversionParams, GemmParams, MxOperand, Raster, ReshuffleParams
from workbench.families.hopper.rules import WARPGROUP, Geometry
from workbench.families.hopper.tensor_maps import Encoder, tensor_maps
from workbench.model.datatypes import FP8_BLOCK
from workbench.model.problem import Problem, TensorSpec
from workbench.numerics.arrays import Array, Operands
from workbench.toolchains import gpu_driver
from workbench.toolchains.gpu_driver import Addresses, KernelFunction
from workbench.toolchains.triton_compiler import TENSOR_MAP_BYTES

_CONVERT_THREADS = 256
_RESHUFFLE_CTAS_PER_STRIP = 8
_L2_RESIDENT_BYTES = 25 * 2**20
"""The most that can stay in L2, whose two halves each keep their own copy of the data."""
_geometry = lru_cache(maxsize=4096)(Geometry.of)


@dataclass(frozen=True)
class _KernelLaunch:
    """One kernel's launch for one problem, without the tensors' addresses."""

    function: KernelFunction
    ctas: int
    dependent: bool
    params: ctypes.Structure
    pointers: Mapping[int, str]
    """The name of the tensor that each pointer is for, by the pointer's offset in `params`."""
    tensor_maps: Mapping[int, tuple[str, Encoder]]
    """Likewise for each tensor map, with a function that encodes the map for an address."""

    def bind(self, tensors: Mapping[str, Array]) -> Callable[[int], None]:
        """A launcher with parameters of its own, which point at these tensors."""
        return self.function.launcher(self.ctas, [self.filled(tensors)], self.dependent)

    def bind_rebindable(self, tensors: Mapping[str, Array], places: Addresses) -> Callable[[int], None]:
        """Like `bind`, and adds to `places` where the parameters hold addresses."""
        self.locate(block := self.filled(tensors), places)
        return self.function.launcher(self.ctas, [block], self.dependent)

    def locate(self, block: Any, places: Addresses) -> None:
        """Adds to `places` where this copy of the parameters holds addresses."""
        start = ctypes.addressof(block)
        places.pointers += [
            (name, ctypes.c_uint64.from_address(start + at)) for at, name in self.pointers.items()
        ]
        places.tensor_maps += [(name, start + at) for at, (name, _) in self.tensor_maps.items()]

    def filled(self, tensors: Mapping[str, Array]) -> ctypes.Array[ctypes.c_char]:
        data = bytearray(self.params)
        for at, name in self.pointers.items():
            struct.pack_into("Q", data, at, tensors[name].data_ptr())
        for at, (name, encode) in self.tensor_maps.items():
            data[at : at + TENSOR_MAP_BYTES] = encode(tensors[name].data_ptr())
        block = gpu_driver.aligned(ctypes.c_char * len(data))
        block.raw = data
        return block


@dataclass(frozen=True)
class _BoundGemm:
    launchers: list[Callable[[int], None]]
    tensors: Mapping[str, Array]
    device: int
    prepare: Launch | None

    def __call__(self) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self.device)  # `current_stream()` is far slower.
        for launcher in self.launchers:
            launcher(stream)


def bind_each(artifact: Artifact, operand_sets: Sequence[Operands]) -> Iterator[Launch]:
    """Plans the launch once, since one cell of a sweep binds up to 512 copies of its operands."""
    problem, device = operand_sets[0].problem, operand_sets[0].out.device
    g = _geometry(artifact.config, artifact.spec)
    copies, kernels = _bf16_copies(problem, g), _plan(artifact, g, problem, device.index)
    reshuffle = _reshuffler(artifact, g, problem, device.index)
    for operands in operand_sets:
        tensors, prepare = operands.by_name(), None
        if copies:
            tensors |= _allocate(copies, device)
        if reshuffle:
            prepare = partial(reshuffle, operands)
            tensors["prepared"] = prepare()
        yield _BoundGemm([kernel.bind(tensors) for kernel in kernels], tensors, device.index, prepare)


def rebindable(artifact: Artifact, like: Operands) -> RebindableLaunch:
    g, problem, device = _geometry(artifact.config, artifact.spec), like.problem, like.out.device
    copies, places = _bf16_copies(problem, g), Addresses()
    # Any valid address will do for the tensors that do not exist yet: each launch replaces it.
    tensors = like.by_name() | dict.fromkeys([*copies, "prepared"], like.b)
    launchers = [each.bind_rebindable(tensors, places) for each in _plan(artifact, g, problem, device.index)]

    def launch(addresses: Mapping[str, int], stream: int) -> None:
        if copies:
            held = _allocate(copies, device)
            addresses = {**addresses, **{name: copy.data_ptr() for name, copy in held.items()}}
        places.move(addresses)
        for launcher in launchers:
            launcher(stream)

    reshuffle = _reshuffler(artifact, g, problem, device.index)
    return RebindableLaunch(launch, Preparation(g.packed, reshuffle) if reshuffle else None)


def resizer(artifact: Artifact, like: Operands) -> Resizer | None:
    """Plans the launch once. Another M then only changes the grid, and the tensor maps of A and C.

    It is for a model's layer. Weights that are read once, and could not stay in L2, are evicted first, which
    leaves the cache to the activations. A sweep must not do that: its rotating copies of A would stay warm.
    """
    g, problem, device = _geometry(artifact.config, artifact.spec), like.problem, like.out.device.index
    if g.mx_bits or g.packed or problem.batch > 1 or problem.layout[0] == "c":
        return None
    (kernel,), n = _plan(artifact, g, problem, device), like.out.shape[-1]
    _, resident_clusters = _load(artifact.folder, "gemm", g.threads, g.shared_bytes, g.cluster_size, device)
    planned = bytes(kernel.filled(like.by_name()))
    streams_up_to = artifact.config["tile_m"] * (problem.tensors()["b"].nbytes > _L2_RESIDENT_BYTES)
    writers = [
        (at, encode.for_any_rows()) for at, (name, encode) in kernel.tensor_maps.items() if name != "b"
    ]

    def resized(m: int, address: int) -> RebindableLaunch:
        params, places = gpu_driver.aligned(GemmParams), Addresses()
        ctypes.memmove(start := ctypes.addressof(params), planned, len(planned))
        params.rows, params.cols, params.raster, ctas = _grid(g, problem, m, n, resident_clusters)
        params.streams_b = m <= streams_up_to
        for at, write in writers:
            write(start + at, address, m)
        kernel.locate(params, places)
        launcher = kernel.function.launcher(ctas, [params], kernel.dependent)

        def launch(addresses: Mapping[str, int], stream: int) -> None:
            places.move(addresses)
            launcher(stream)

        return RebindableLaunch(launch)

    return resized


def _reshuffler(
    artifact: Artifact, g: Geometry, problem: Problem, device: int
) -> Callable[[Operands], Array] | None:
    """A function that makes the packed copy of some operands' weights, if the kernel reads one."""
    if not (packed := g.packed):
        return None
    assert artifact.folder is not None
    specs, k = problem.tensors(), problem.K
    rows = specs["b"].shape[:-1]
    params = ReshuffleParams(
        n=problem.N,
        k=k,
        slabs_per_strip=packed.slabs_per_strip(k),
        row_factor_bytes=packed.row_factor_bytes(rows),
    )
    names = {"values": "b", "scales": "b_scale", "zeros": "b_zero", "tensor_scale": "b_tensor_scale"}
    pointers = {
        getattr(ReshuffleParams, field).offset: name for field, name in names.items() if name in specs
    }
    pointers[ReshuffleParams.prepared.offset] = "prepared"
    function, _ = _load(artifact.folder, "reshuffle", WARPGROUP, 0, 1, device)
    kernel = _KernelLaunch(
        function, packed.strips(rows) * _RESHUFFLE_CTAS_PER_STRIP, False, params, pointers, {}
    )

    def reshuffle(operands: Operands) -> Array:
        prepared = operands.b.new_empty(packed.nbytes(rows, k), dtype=torch.uint8)
        kernel.bind(operands.by_name() | {"prepared": prepared})(torch._C._cuda_getCurrentRawStream(device))
        return prepared

    return reshuffle


def _bf16_copies(problem: Problem, g: Geometry) -> dict[str, TensorSpec]:
    """What the conversion pass writes."""
    if not g.mx_bits:
        return {}
    inputs, converted = problem.tensors(), "a" if g.packed else "ab"
    return {f"{x}_bf16": TensorSpec((*inputs[x].shape[:-1], problem.K), "bf16") for x in converted}


def _allocate(copies: Mapping[str, TensorSpec], device: Array) -> dict[str, Array]:
    return {
        name: torch.empty(copy.shape, dtype=torch.bfloat16, device=device) for name, copy in copies.items()
    }


def _plan(artifact: Artifact, g: Geometry, problem: Problem, device: int) -> list[_KernelLaunch]:
    assert artifact.folder is not None
    folder, specs = artifact.folder, problem.tensors() | _bf16_copies(problem, g)
    gemm = _gemm(*_load(folder, "gemm", g.threads, g.shared_bytes, g.cluster_size, device), g, problem, specs)
    if not g.mx_bits:
        return [gemm]
    convert, _ = _load(folder, "convert", _CONVERT_THREADS, 0, 1, device)
    return [_conversion(convert, g, problem.K, specs), gemm]


def load(artifact: Artifact, device: int) -> None:
    g = _geometry(artifact.config, artifact.spec)
    _load(artifact.folder, "gemm", g.threads, g.shared_bytes, g.cluster_size, device)


@cache
def _load(
    folder: Path, entry: str, threads: int, shared_bytes: int, cluster_size: int, device: int
) -> tuple[KernelFunction, int]:
    """Gives the kernel, and how many of its clusters the device runs at once."""
    with torch.cuda.device(device):
        function = KernelFunction("nvidia", folder / "kernel.cubin", entry, threads, shared_bytes)
        return function, function.resident_clusters(cluster_size)


def _conversion(
    kernel: KernelFunction, g: Geometry, k: int, specs: Mapping[str, TensorSpec]
) -> _KernelLaunch:
    params = ConversionParams()
    sides, vectors_per_thread = ("a", 1) if g.pipeline == "preshuffle" else ("ab", 4)
    ctas, pointers = 0, {}
    for side in sides:
        getattr(params, side).vectors = vectors = math.prod(specs[side].shape[:-1]) * k // 8
        ctas += -(-vectors // (_CONVERT_THREADS * vectors_per_thread))
        for field, name in (("values", side), ("scales", f"{side}_scale"), ("pairs", f"{side}_bf16")):
            pointers[getattr(ConversionParams, side).offset + getattr(MxOperand, field).offset] = name
    return _KernelLaunch(kernel, ctas, False, params, pointers, {})


def _gemm(
    kernel: KernelFunction,
    resident_clusters: int,
    g: Geometry,
    problem: Problem,
    specs: Mapping[str, TensorSpec],
) -> _KernelLaunch:
    (x, y), preshuffled = ("b", "a") if g.swap else ("a", "b"), g.pipeline == "preshuffle"
    m, n = specs["out"].shape[-2:]
    rows, cols, raster, ctas = _grid(g, problem, m, n, resident_clusters)
    params = GemmParams(rows, cols, -(-problem.K // g.tile_k), raster, problem.experts)
    params.k_blocks = -(-problem.K // FP8_BLOCK)

    bias = {"a": "row_bias", "b": "bias"}
    fields = {"out_elements": "out", "x_bias": bias[x], "y_bias": bias[y]}
    fields |= {"residual": "residual", "offsets": "offsets"}
    if g.mx_bits:  # The conversion pass has applied the scales.
        x, y = f"{x}_bf16", f"{y}_bf16"
    elif not g.packed:
        fields |= {"x_scale": f"{x}_scale", "y_scale": f"{y}_scale"}
    pointers = {getattr(GemmParams, field).offset: name for field, name in fields.items() if name in specs}
    if g.packed:
        pointers |= dict.fromkeys([GemmParams.weights.offset, GemmParams.x_scale.offset], "prepared")
        params.slabs_per_strip = g.packed.slabs_per_strip(problem.K)
        params.row_factor_bytes = g.packed.row_factor_bytes(specs["b"].shape[:-1])
    maps = {getattr(GemmParams, field).offset: each for field, each in tensor_maps(g, x, y, specs).items()}
    return _KernelLaunch(kernel, ctas, g.dependent_launch or preshuffled, params, pointers, maps)


def _grid(
    g: Geometry, problem: Problem, m: int, n: int, resident_clusters: int
) -> tuple[int, int, Raster, int]:
    """For a C of m x n: the kernel's rows and columns, its raster, and the number of CTAs."""
    rows, cols = (n, m) if g.swap else (m, n)
    down, right = -(-rows // (g.out_rows * g.cluster_rows)), -(-cols // (g.out_cols * g.cluster_cols))
    across, along = (right, down) if g.raster_along_rows else (down, right)
    if g.grouped:  # Whatever the routing, each expert that has tokens adds at most one partial tile.
        across += min(problem.experts, m) - 1
    raster = Raster.of(across, along, g.raster_width, problem.batch)
    clusters = min(raster.cluster_tiles, resident_clusters) if g.persistent else raster.cluster_tiles
    return rows, cols, raster, clusters * g.cluster_size
