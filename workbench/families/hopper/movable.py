"""A Hopper launch that takes its operands' addresses on each call."""

import ctypes
from collections.abc import Mapping
from functools import partial

import torch

from workbench.families.base import Artifact, Movable, Preparation
from workbench.families.hopper import conversion, launch
from workbench.families.hopper.driver import TENSOR_MAP_BYTES, Call
from workbench.numerics.operands import Operands
from workbench.toolchains.addresses import Addresses
from workbench.toolchains.triton_driver import load_driver


def movable(artifact: Artifact, like: Operands) -> Movable:
    g, device = launch.geometry_of(artifact.config, artifact.signature), like.out.device
    gemm = launch.load_gemm(artifact, device.index)
    if not g.mx_bits:
        call = launch.gemm_call(gemm, g, like, like.a, like.b)
        return Movable(partial(_launch, call, _in_gemm(call, g.swap, "a", "b")))

    shapes, preshuffled = conversion.buffer_shapes(like.problem, g), g.pipeline == "preshuffle"
    buffers = {name: like.a.new_empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    convert = Call(launch.load_conversion(artifact, device.index), *conversion.plan(like, g, buffers))
    call = launch.gemm_call(gemm, g, like, buffers["a"], buffers.get("b"), like.b if preshuffled else None)
    names = [name for side in shapes for name in (side, f"{side}_scale", f"{side}_bf16", None)]
    in_conversion = _addresses(convert, 0, names)
    in_gemm = _in_gemm(call, g.swap, "a_bf16", "b_bf16")
    allocate = torch.zeros if shapes["a"][1] > like.problem.K else torch.empty  # No pass writes the padding.

    def convert_and_launch(addresses: Mapping[str, int], stream: int) -> None:
        held = {
            f"{name}_bf16": allocate(shape, dtype=torch.bfloat16, device=device)
            for name, shape in shapes.items()
        }
        addresses = {**addresses, **{name: buffer.data_ptr() for name, buffer in held.items()}}
        _launch(convert, in_conversion, addresses, stream)
        _launch(call, in_gemm, addresses, stream)

    form = (g.rows, g.slices * g.slice_k, g.mx_bits)
    preparation = Preparation(form, partial(conversion.preshuffle, g=g)) if preshuffled else None
    return Movable(convert_and_launch, preparation)


def _launch(call: Call, places: Addresses, addresses: Mapping[str, int], stream: int) -> None:
    places.move(addresses)
    call(stream)


def _in_gemm(call: Call, swap: bool, a: str, b: str) -> Addresses:
    """In the order of `Params`."""
    sides = [(a, "a_scale", "row_bias"), (b, "b_scale", "bias")]
    (x, x_scale, x_bias), (y, y_scale, y_bias) = sides[::-1] if swap else sides
    pointers = ["prepared", "out", x_scale, y_scale, x_bias, y_bias, "residual"]
    places = _addresses(call, launch.POINTERS_OFFSET, list(pointers))
    for index, name in enumerate((x, y, "out", "out")):
        offset = launch.MAPS_OFFSET + index * TENSOR_MAP_BYTES
        if any(call.argument[offset : offset + TENSOR_MAP_BYTES]):
            places.tensor_maps.append((name, ctypes.addressof(call.argument) + offset))
    return places


def _addresses(call: Call, offset: int, names: list[str | None]) -> Addresses:
    """Of consecutive pointers. Those that are null stay so."""
    cells = [ctypes.c_uint64.from_buffer(call.argument, offset + 8 * index) for index in range(len(names))]
    pointers = [(name, cell) for name, cell in zip(names, cells, strict=True) if name and cell.value]
    return Addresses(load_driver("nvidia").replace_address, pointers)
