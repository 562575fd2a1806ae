"""For users' own NumPy code: quantising by the OCP FP8 and MX specifications, and the float64 product."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from workbench.model.datatypes import DATATYPES, INT4_ZERO, MX_BLOCK, OperandFormat, datatype, with_output
from workbench.model.errors import InputError, one_line, unknown
from workbench.model.problem import checked_activation
from workbench.model.spec import D_OPERANDS, Epilogue
from workbench.numerics.arrays import NumpyArrays
from workbench.numerics.checkpoints import read_layer
from workbench.numerics.decode import E8M0_BIAS, E8M0_NAN, LARGEST, decode, pack_nibbles
from workbench.numerics.reference import activate

_ARRAYS = NumpyArrays()
_INT4_LARGEST = 15


@dataclass(frozen=True)
class Quantized:
    """A quantised matrix whose rows run along K: A as [M,K], or B as [N,K]."""

    dtype: str
    values: Any
    """int8 or FP8 elements. With 4 bits, bytes of two elements each, the even one in the low nibble."""
    scales: Any
    """float32, one for each row or each block; for MX, one E8M0 byte for each 32 elements.
    int4 has a 16-bit scale for each group, and NVFP4 an E4M3 byte."""
    block_lines: int = 1
    """The rows that share a scale: 128 for fp8_block's B."""
    zeros: Any = None
    """For int4 with zero points: a byte for each scale, with the code that stands for 0."""
    tensor_scale: Any = None
    """For NVFP4: one float32, in an array, that multiplies the whole matrix."""

    @classmethod
    def from_checkpoint(cls, tensors: Mapping[str, Any], config: Mapping[str, Any]) -> "Quantized":
        """One layer's 4-bit weights from GPTQ, AWQ, compressed-tensors, ModelOpt or gpt-oss, as B [N,K].

        A layout that cannot be converted, such as activation order, raises an InputError that names it.
        int4's scales keep their type, bf16 or fp16, which the GEMM's activations must then have too.

        Args:
            tensors: The layer's arrays or tensors by the last part of their names, such as `qweight`.
            config: The model's `config.json` as a dict, or its `quantization_config`.
        """
        return cls(**read_layer(tensors, config))

    def dequantize(self) -> Any:
        """The values that it stands for, exactly, in float64."""
        form = replace(DATATYPES[self.dtype].b, block_rows=self.block_lines)
        given = {"values": self.values, "scale": self.scales}
        given |= {"zero": self.zeros, "tensor_scale": self.tensor_scale}
        parts = {part: x[None] for part, x in given.items() if x is not None}
        return decode(form, parts, slice(None), _ARRAYS)[0]


def quantize(x: Any, dtype: str, *, operand: str = "a", fp8: str = "ocp") -> Quantized:
    """Rounds a matrix to the nearest values of a quantised type, with ties to even.

    Args:
        x: A as [M,K], or B as [N,K]: an array or a tensor. int4 gets fp16 scales if `x` is fp16, else bf16.
        dtype: fp8, int8, fp8_block, mxfp8, mxfp4, or a type with 4-bit weights, such as w4a16_int4.
        operand: "a" or "b". fp8_block's B has blocks of 128 x 128, and the w4a16 types quantise only B.
        fp8: "ocp", or "fnuz" for gfx942. MX is always OCP.
    """
    inputs = datatype(dtype)
    if inputs.b.scaling is None:
        raise unknown(
            "quantised dtype", dtype, [name for name, other in DATATYPES.items() if other.b.scaling]
        )
    for field, value, accepted in (("operand", operand, ("a", "b")), ("fp8", fp8, ("ocp", "fnuz"))):
        if value not in accepted:
            raise unknown(field, value, accepted)
    if inputs.weight_only and operand == "a":
        raise InputError(f'{inputs.name} leaves A in 16 bits; to quantise the weights, give operand="b"')
    matrix = as_float64(x, "x")
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"x must be a matrix with at least one element, not of shape {matrix.shape}")
    is_fp16 = str(getattr(x, "dtype", "")).removeprefix("torch.") == "float16"
    form: OperandFormat = getattr(with_output(inputs.name, "fp16" if is_fp16 else "bf16"), operand)
    if matrix.shape[1] % form.k_multiple:
        raise InputError(
            f"K={matrix.shape[1]} is not a multiple of {form.block_k}, which {inputs.name} needs"
        )
    if form.scaling == "mx":
        return Quantized(inputs.name, *_quantize_mx(matrix, form.element))
    if not (np.abs(matrix) <= np.finfo(np.float32).max).all():
        raise InputError(f"x holds NaN, infinity or a value beyond float32, which {inputs.name} cannot scale")
    if form.scaling == "group":
        groups = matrix.reshape(len(matrix), -1, form.block_k)
        fields = _quantize_int4(groups, form) if form.element == "int4" else _quantize_nvfp4(groups)
        return Quantized(inputs.name, **fields)
    values, scales = _quantize_scaled(matrix, form, form.stored_type(fp8))
    return Quantized(inputs.name, values, scales, form.block_rows)


def as_float64(x: Any, name: str) -> Any:
    """Also from a torch tensor of any type, on any device."""
    try:
        return np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is no array of numbers: {one_line(error, 120)}") from None


def _quantize_scaled(x: Any, form: OperandFormat, element: str) -> tuple[Any, Any]:
    """Each block's largest magnitude becomes the format's largest. An all-zero block gets the scale 1."""
    width = form.block_k or x.shape[1]
    largest = np.abs(x)
    for axis, step in enumerate((form.block_rows, width)):
        largest = np.maximum.reduceat(largest, np.arange(0, x.shape[axis], step), axis=axis)
    scales = np.where(largest > 0, np.maximum(largest / LARGEST[element], np.finfo(np.float32).tiny), 1)
    scales = scales.astype(np.float32)
    spread = scales.repeat(form.block_rows, axis=0).repeat(width, axis=1)[: x.shape[0], : x.shape[1]]
    values = _round(x / spread, element)
    return values, scales if form.block_k else scales[:, 0]


def _quantize_mx(x: Any, element: str) -> tuple[Any, Any]:
    """The scale is the block's largest power of two over the format's. A NaN or an infinity makes it NaN."""
    blocks = x.reshape(len(x), -1, MX_BLOCK)
    finite = np.isfinite(blocks).all(axis=2)
    blocks = np.where(finite[..., None], blocks, 0)
    largest = np.abs(blocks).max(axis=2)
    exponents = np.frexp(largest)[1] - np.frexp(LARGEST[element])[1]
    exponents = np.where(largest > 0, exponents, -E8M0_BIAS).clip(-E8M0_BIAS, E8M0_BIAS)
    values = _round(np.ldexp(blocks, -exponents[..., None]).reshape(x.shape), element)
    if element == "fp4":
        values = pack_nibbles(values.view(np.uint8))
    return values, np.where(finite, exponents + E8M0_BIAS, E8M0_NAN).astype(np.uint8)


def _quantize_int4(groups: Any, form: OperandFormat) -> dict[str, Any]:
    """A group's largest magnitude becomes 7 steps. With zero points its range, widened to 0, becomes 15.

    The scale is rounded up to its type, so that no element is clipped. An all-zero group gets the scale 1.
    """
    low, high = groups.min(axis=2).clip(None, 0), groups.max(axis=2).clip(0, None)
    steps = (high - low) / _INT4_LARGEST if form.zero_points else np.maximum(high, -low) / (INT4_ZERO - 1)
    info = ml_dtypes.finfo(_ARRAYS.type(str(form.scale_type)))
    scales = np.where(steps > 0, np.ceil(steps / _spacing(steps, info)) * _spacing(steps, info), 1)
    zeros = np.rint(-low / scales) if form.zero_points else np.full_like(scales, INT4_ZERO)
    codes = (np.rint(groups / scales[..., None]) + zeros[..., None]).clip(0, _INT4_LARGEST)
    return {
        "values": pack_nibbles(codes.astype(np.uint8).reshape(len(groups), -1)),
        "scales": scales.astype(info.dtype),
        "zeros": zeros.astype(np.uint8) if form.zero_points else None,
    }


def _quantize_nvfp4(groups: Any) -> dict[str, Any]:
    """The matrix's largest magnitude becomes 6 x 448, and each group's as near 6 as an E4M3 scale allows."""
    largest = np.abs(groups).max(axis=2)
    of_tensor = np.float32(max(largest.max() / (LARGEST["fp4"] * LARGEST["fp8"]), np.finfo(np.float32).tiny))
    scales = _round(largest / LARGEST["fp4"] / of_tensor, "fp8")
    both = scales.astype(np.float64)[..., None] * of_tensor
    codes = _round(np.divide(groups, both, out=np.zeros_like(groups), where=both > 0), "fp4")
    return {
        "values": pack_nibbles(codes.view(np.uint8).reshape(len(groups), -1)),
        "scales": scales.view(np.uint8),
        "tensor_scale": np.array([of_tensor]),
    }


def _spacing(x: Any, info: Any) -> Any:
    """The gap between the values of a float type around `x`."""
    return np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant)


def _round(x: Any, element: str) -> Any:
    """Saturating, and in one step: ml_dtypes would round a float64 to float32 first, and overflow to NaN."""
    x = x.clip(-LARGEST[element], LARGEST[element])
    if element == "int8":
        return np.rint(x).astype(np.int8)
    info = ml_dtypes.finfo(_ARRAYS.type(element))
    spacing = _spacing(x, info)
    return (np.rint(x / spacing) * spacing).astype(info.dtype)


def reference(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    row_bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
) -> Any:
    """activation(a[M,K] @ b[N,K].T + bias[N] + row_bias[M] + residual[M,N]), in float64.

    `a` and `b` are arrays, or what `quantize` gives. For a batch, every array has a leading axis.
    """
    a, b = (
        x.dequantize() if isinstance(x, Quantized) else as_float64(x, name)
        for name, x in (("a", a), ("b", b))
    )
    if (
        a.ndim not in (2, 3)
        or b.ndim != a.ndim
        or (*a.shape[:-2], a.shape[-1]) != (*b.shape[:-2], b.shape[-1])
    ):
        raise InputError(f"a must be [M,K] and b [N,K], not {list(a.shape)} and {list(b.shape)}")
    out = a @ b.swapaxes(-1, -2)
    lead, sizes = out.shape[:-2], dict(zip("MN", out.shape[-2:], strict=True))
    for (name, axes), term in zip(D_OPERANDS.items(), (bias, row_bias, residual), strict=True):
        if term is not None:
            if np.shape(term) != (shape := (*lead, *map(sizes.get, axes))):
                raise InputError(f"{name} must have the shape {list(shape)}, not {list(np.shape(term))}")
            out += as_float64(term, name).reshape(*lead, *(sizes[dim] if dim in axes else 1 for dim in "MN"))
    checked = checked_activation(activation, sizes["N"])
    return activate(out, Epilogue(activation=checked).definition, _ARRAYS)
