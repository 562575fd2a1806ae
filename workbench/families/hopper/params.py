"""The kernels' parameter blocks, as the host fills them in.

Each class has the name and the fields of a struct in kernel.cuh, mx.cuh or reshuffle.cuh. Every instance's
source asserts the offset and size of each field, so a kernel whose struct differs does not compile.
"""

from collections.abc import Iterator
from ctypes import Structure, c_int32, c_ubyte, c_uint32, c_uint64, sizeof
from typing import Any

_TensorMap = c_ubyte * 128


def _fields(ctype: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, ctype) for name in names]


class FastDivisor(Structure):
    _fields_ = _fields(c_uint32, "value", "multiplier", "shift")

    @classmethod
    def of(cls, value: int) -> "FastDivisor":
        """The multiplier is rounded up by too little to change the quotient of a number below 2^31."""
        shift = 31 + (value - 1).bit_length()
        return cls(value, -(-(1 << shift) // value), shift)


class Raster(Structure):
    _fields_ = (
        *_fields(c_uint32, "cluster_tiles", "along", "whole_strips"),
        *_fields(FastDivisor, "per_strip", "last_width", "per_matrix"),
    )

    @classmethod
    def of(cls, across: int, along: int, width: int, batch: int) -> "Raster":
        """For `batch` grids of cluster tiles, each cut into strips that are `width` across."""
        whole_strips, last_width = divmod(across, width)
        divisors = (min(width, across) * along, last_width or 1, across * along)
        return cls(batch * across * along, along, whole_strips, *map(FastDivisor.of, divisors))


class GemmParams(Structure):
    _fields_ = (
        *_fields(c_int32, "rows", "cols", "k_steps"),
        ("raster", Raster),
        *_fields(c_int32, "experts", "streams_b"),
        ("offsets", c_uint64),
        ("k_blocks", c_int32),
        ("weights", c_uint64),
        *_fields(c_uint32, "slabs_per_strip", "row_factor_bytes"),
        *_fields(c_uint64, "out_elements", "x_scale", "y_scale", "x_bias", "y_bias", "residual"),
        ("_padding", c_ubyte * 40),  # A tensor map is aligned to 64 bytes.
        *_fields(_TensorMap, "x", "y", "out", "out_tail"),
    )


class MxOperand(Structure):
    _fields_ = _fields(c_uint64, "values", "scales", "pairs", "vectors")


class ConversionParams(Structure):
    _fields_ = _fields(MxOperand, "a", "b")


class ReshuffleParams(Structure):
    _fields_ = (
        *_fields(c_uint64, "values", "scales", "zeros", "tensor_scale", "prepared"),
        *_fields(c_uint32, "n", "k", "slabs_per_strip", "row_factor_bytes"),
    )


def host_layout(mx: bool, packed: bool) -> Iterator[tuple[str, int, list[tuple[str, int, int]]]]:
    """Each struct that an instance uses: its name, its size, and each field's name, offset and size."""
    for struct in (
        FastDivisor,
        Raster,
        GemmParams,
        *[MxOperand, ConversionParams] * mx,
        *[ReshuffleParams] * packed,
    ):
        fields = [(name, getattr(struct, name)) for name, *_ in struct._fields_ if name != "_padding"]
        yield struct.__name__, sizeof(struct), [(name, field.offset, field.size) for name, field in fields]
