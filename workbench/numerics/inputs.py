"""A problem's seeded inputs. They depend on nothing but the problem, so every kernel sees the same ones."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from workbench.model.datatypes import INT4_ZERO, OperandFormat
from workbench.model.problem import Problem, TensorSpec
from workbench.numerics.arrays import Array, Arrays, Operands, chunks
from workbench.numerics.decode import E8M0_BIAS, FP4_MAGNITUDES, LARGEST, pack_nibbles

_SIGMAS = 4
"""An 8-bit row is scaled so that this many standard deviations fill the format's range."""

_MX_EXPONENTS = range(-3, 3)
_MX_SCALE_RMS = math.sqrt(sum(4.0**exponent for exponent in _MX_EXPONENTS) / len(_MX_EXPONENTS))
_MX_SPREAD = 2
"""The standard deviation of MX elements. It is wide enough to use every FP4 code."""
_MX_OUTPUT_SIGMA = 2000
"""Keeps an MX product far from fp16's largest value, however long K is."""
_INT4_RMS = {False: math.sqrt(21.5), True: math.sqrt(42.5)}
"""Of an evenly drawn code less its zero point: without zero points, and with evenly drawn ones."""
_E4M3_CODES = range(48, 72)
"""NVFP4's scales, from 0.5 to 3.75."""
_E4M3_SCALE_RMS = 1.94
_ACTIVATED_SIGMA = 2
"""The size of the product before an activation. Far from zero, gelu and silu would pass for relu."""


def draw_inputs(problem: Problem, arrays: Arrays, fp8: str | None = "ocp", draw: int = 0) -> dict[str, Array]:
    """Every tensor that a kernel reads, in its stored shape. That includes `out`, if the problem accumulates.

    The values are random, because zeros draw less power and run faster. Scales differ from block to block,
    and whatever is added is as large as the product, so a kernel that takes the wrong one cannot pass.
    Each `draw` has other values, but the same `offsets`: those of the problem's routing.
    """
    spec, tensors, source = problem.spec, problem.tensors(fp8), _Draw(arrays, problem.K, draw)
    size, shrink = math.sqrt(problem.K), 1.0
    if problem.activation:
        shrink = _ACTIVATED_SIGMA / (size * source.sigma(spec.a) * source.sigma(spec.b))
        size = _ACTIVATED_SIGMA
    inputs = source.operand("a", spec.a, tensors, shrink) | source.operand("b", spec.b, tensors, 1.0)
    if spec.grouped:
        inputs["offsets"] = offsets_of(problem.group_rows, arrays)
    for name, tensor in tensors.items():
        if name not in inputs and tensor.role != "written":
            inputs[name] = source.normal(tensor, lambda x: x * size)
    return inputs


def offsets_of(group_rows: Iterable[int], arrays: Arrays) -> Array:
    return arrays.constant(list(itertools.accumulate(group_rows)), "int32")


def as_operands(problem: Problem, stored: Mapping[str, Array], out: Array) -> Operands:
    """From inputs in their stored shapes. A transposed one becomes a view with the usual shape."""
    views = {
        name: stored[name].swapaxes(-1, -2) if tensor.transposed else stored[name]
        for name, tensor in problem.tensors().items()
        if name != "out"
    }
    return Operands(problem, views.pop("a"), views.pop("b"), out, views)


class _Draw:
    def __init__(self, arrays: Arrays, k: int, draw: int) -> None:
        self._arrays, self._seeds = arrays, itertools.count(draw << 20)
        self._mx_spread = min(_MX_SPREAD, math.sqrt(_MX_OUTPUT_SIGMA / math.sqrt(k)) / _MX_SCALE_RMS)

    def sigma(self, form: OperandFormat) -> float:
        """The standard deviation of an operand's values, with their scales applied."""
        return self._mx_spread * _MX_SCALE_RMS if form.scaling == "mx" else 1

    def operand(
        self, name: str, form: OperandFormat, tensors: Mapping[str, TensorSpec], factor: float
    ) -> dict[str, Array]:
        """A or B, and its scales. `factor` multiplies the values that they stand for."""
        tensor = tensors[name]
        if form.scaling is None:
            return {name: self.normal(tensor, lambda x: x * factor)}
        uniform = self._arrays.uniform(tensors[f"{name}_scale"].shape, next(self._seeds))
        if form.scaling == "group":
            return self._group_scaled(form, tensors, uniform, factor)
        if form.scaling == "mx":
            spread, least = self._mx_spread, _MX_EXPONENTS.start + round(math.log2(factor))
            scales = self._arrays.cast(uniform * len(_MX_EXPONENTS) // 1 + least + E8M0_BIAS, "uint8")
        else:
            spread = LARGEST[tensor.dtype] / _SIGMAS
            scales = (0.5 + uniform) / spread * factor
        if form.element == "fp4":
            values = self.normal(tensor, lambda x: self._fp4_pairs(x * spread), draws=form.packing)
        else:
            values = self.normal(tensor, lambda x: _saturated(x * spread, tensor.dtype))
        return {name: values, f"{name}_scale": scales}

    def _group_scaled(
        self, form: OperandFormat, tensors: Mapping[str, TensorSpec], uniform: Array, factor: float
    ) -> dict[str, Array]:
        """B as int4 or NVFP4. `uniform` has a number from 0 to 1 for each scale."""
        cast, scale_type = self._arrays.cast, tensors["b_scale"].dtype
        if form.element == "fp4":
            of_tensor = 0.5 + self._arrays.uniform(tensors["b_tensor_scale"].shape, next(self._seeds))
            return {
                "b": self.normal(tensors["b"], lambda x: self._fp4_pairs(x * _MX_SPREAD), draws=2),
                "b_scale": cast(uniform * len(_E4M3_CODES) // 1 + _E4M3_CODES.start, scale_type),
                "b_tensor_scale": of_tensor * (factor / _MX_SPREAD / _E4M3_SCALE_RMS),
            }
        drawn = {"b_scale": cast((0.5 + uniform) * (factor / _INT4_RMS[form.zero_points]), scale_type)}
        for name, codes in (("b", 256), ("b_zero", 2 * INT4_ZERO)):
            if name in tensors:
                drawn[name] = self.normal(tensors[name], partial(_evenly_below, codes))
        return drawn

    def normal(self, tensor: TensorSpec, shaped: Callable[[Array], Array], draws: int = 1) -> Array:
        """`shaped` makes each stored value from `draws` normal ones. Chunks save memory."""
        flat = self._arrays.empty((math.prod(tensor.shape),), tensor.dtype)
        for part in chunks(len(flat), draws):
            normal = self._arrays.normal((len(flat[part]) * draws,), next(self._seeds))
            flat[part] = self._arrays.cast(shaped(normal), tensor.dtype)
        return flat.reshape(tensor.stored_shape)

    def _fp4_pairs(self, x: Array) -> Array:
        codes = self._arrays.cast(x < 0, "uint8") * 8
        for below, above in itertools.pairwise(FP4_MAGNITUDES):
            codes += abs(x) > (below + above) / 2
        return pack_nibbles(codes)


def _evenly_below(limit: int, normal: Array) -> Array:
    """Whole numbers, from the later digits of normal ones."""
    return abs(normal) * (64 * limit) // 1 % limit


def _saturated(x: Array, dtype: str) -> Array:
    x = x.clip(-LARGEST[dtype], LARGEST[dtype])
    return x.round() if dtype == "int8" else x
