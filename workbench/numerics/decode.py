"""The values that quantised elements and their scales stand for."""

import math
from collections.abc import Mapping

from workbench.model.datatypes import INT4_ZERO, OperandFormat
from workbench.numerics.arrays import Array, Arrays, Operands, chunks

E8M0_BIAS = 127
E8M0_NAN = 255
E4M3_NAN = 127

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""E2M1 by code. Bit 3 is the sign."""

LARGEST = {"int8": 127, "fp8": 448, "fp8_fnuz": 240, "fp4": 6}

_FP4 = (*FP4_MAGNITUDES, *(-magnitude for magnitude in FP4_MAGNITUDES))
_E8M0 = [math.nan if code == E8M0_NAN else 2.0 ** (code - E8M0_BIAS) for code in range(256)]
_E4M3_MAGNITUDES = [
    math.nan if code == E4M3_NAN else math.ldexp(code % 8 + 8 * (code >= 8), max(code // 8, 1) - 10)
    for code in range(128)
]
_PAIRS: dict[str, list[tuple[float, float]]] = {
    "fp4": [(low, high) for high in _FP4 for low in _FP4],
    "int4": [(low, high) for high in range(16) for low in range(16)],
}
SCALE_BYTES = {"e8m0": _E8M0, "e4m3": [*_E4M3_MAGNITUDES, *(-magnitude for magnitude in _E4M3_MAGNITUDES)]}
"""The value of each code of the scales that are kept as bytes."""


def pack_nibbles(codes: Array) -> Array:
    """Two codes of 4 bits to a byte, along the last axis. The even one goes in the low nibble."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode_rows(operands: Operands, name: str, gemms: slice, rows: slice, arrays: Arrays) -> Array:
    """[gemms, rows, K] of operand `a` or `b`, in float64 with its scales applied."""
    form = getattr(operands.problem.spec, name)
    return decode(form, parts_of(operands.with_batch_axis(), name, gemms), rows, arrays)


def parts_of(tensors: Mapping[str, Array], name: str, matrices: slice | None) -> dict[str, Array]:
    """What `decode` takes: the tensors of operand `a` or `b`, each indexed by `matrices`."""
    names = {"values": name} | {part: f"{name}_{part}" for part in ("scale", "zero", "tensor_scale")}
    return {part: tensors[own][matrices] for part, own in names.items() if tensors.get(own) is not None}


def decode(form: OperandFormat, parts: Mapping[str, Array], rows: slice, arrays: Arrays) -> Array:
    """Some rows of a stack of matrices. `parts` has their `values`, and their `form.scale_tensors`."""
    start, stop, _ = rows.indices(parts["values"].shape[1])
    values = parts["values"][:, rows]
    if form.element in _PAIRS:
        pairs = arrays.constant(_PAIRS[form.element], "fp64")
        x = pairs[arrays.cast(values, "int32")].reshape(*values.shape[:2], -1)
    else:
        x = arrays.cast(values, "fp64")
    if form.scale_type is None:
        return x
    blocks = arrays.arange(0, x.shape[2]) // form.block_k if form.block_k else None
    scales = parts["scale"][:, arrays.arange(start, stop) // form.block_rows]
    if form.scale_type in SCALE_BYTES:
        scales = arrays.constant(SCALE_BYTES[form.scale_type], "fp64")[arrays.cast(scales, "int32")]
    scales = arrays.cast(scales, "fp64")
    if form.tensor_scale:
        scales = scales * parts["tensor_scale"][..., None]
    if form.element == "int4":
        x -= parts["zero"][:, rows][..., blocks] if form.zero_points else INT4_ZERO
    return x * scales[..., blocks]


def decoded_as(type_name: str, form: OperandFormat, parts: Mapping[str, Array], arrays: Arrays) -> Array:
    """All that `decode` gives for a stack of matrices, in a narrower type. It works in chunks."""
    count, rows, stored = parts["values"].shape
    k = stored * form.packing
    decoded = arrays.empty((count, rows, k), type_name)
    for matrices in chunks(count, rows * k):
        some = {name: x[matrices] for name, x in parts.items()}
        for lines in chunks(rows, k):
            decoded[matrices, lines] = decode(form, some, lines, arrays)
    return decoded
