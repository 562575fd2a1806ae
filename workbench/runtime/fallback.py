"""The same GEMM in PyTorch's own operations, which take any strides, and have gradients."""

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch.nn.functional import pad

from workbench.families.grouped_mm import grouped_epilogue
from workbench.model.datatypes import INT4_ZERO, OperandFormat
from workbench.model.errors import InputError
from workbench.model.spec import GemmSpec
from workbench.numerics.decode import E8M0_BIAS, E8M0_NAN
from workbench.runtime.tensors import ORDINARY, CheckedCall, Tensors
from workbench.runtime.tracing import is_transformed

_SCALED_MM_MULTIPLE = 16
_GROUPED_MM_MULTIPLE = 8


def in_pytorch(tensors: Tensors, call: CheckedCall) -> Any:
    if call.spec.datatype.weight_only:  # Once widened, the weights make a plain GEMM.
        tensors = {**tensors, "b": _widened(tensors, call.spec.b).to(call.out_dtype).mT}
    a, b, bias, spec = tensors["a"], tensors["b"], tensors.get("bias"), call.spec
    if spec.grouped:
        return _grouped(tensors, call)
    converts = spec.a.scaling or call.out_dtype != a.dtype
    if not converts and a.dim() == 2:
        out = torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    elif not converts:
        out = torch.bmm(a, b) if bias is None else torch.baddbmm(bias[:, None], a, b)
    elif _suits_scaled_mm(tensors, call):
        scales = tensors["a_scale"].reshape(-1, 1), tensors["b_scale"].reshape(1, -1)
        fast = spec.fast_accumulation
        out = torch._scaled_mm(a, b, *scales, bias=bias, out_dtype=call.out_dtype, use_fast_accum=fast)
    else:
        out = _product_in_fp32(tensors, call)
        out = out if bias is None else out + bias[..., None, :]
    out = after_the_bias(out, tensors, spec)
    return out.to(call.out_dtype) if converts else out


def after_the_bias(out: Any, tensors: Tensors, spec: GemmSpec) -> Any:
    """The rest of the epilogue: the other D operands, and the activation."""
    if "row_bias" in tensors:
        out = out + tensors["row_bias"][..., None]
    if "residual" in tensors:
        out = out + tensors["residual"]
    if activation := spec.epilogue.definition:
        function = getattr(torch.nn.functional, activation.function)
        half = out.shape[-1] // 2
        out = function(out[..., :half]) * out[..., half:] if activation.gated else function(out)
    return out


def _grouped(tensors: Tensors, call: CheckedCall) -> Any:
    """By `torch._grouped_mm`, which trusts its offsets, has no scales, and needs rows of whole 16 bytes."""
    a, b, spec = tensors["a"], tensors["b"].mT, call.spec
    (m, n), ends = (a.shape[0], b.shape[1]), tensors["offsets"]
    if spec.a.scaling:
        # Only in bf16 is it one kernel, which a graph can capture.
        wide = torch.bfloat16 if a.is_cuda and call.out_dtype == torch.bfloat16 else torch.float32
        scales = _scales_of_b(tensors, spec)
        a = _dequantized(a, tensors["a_scale"], spec.a).to(wide)
        b = torch.stack([_dequantized(*expert, spec.b).to(wide) for expert in zip(b, scales, strict=True)])
    elif call.out_dtype != a.dtype:
        a, b = a.float(), b.float()
    if not a.numel() or not b.numel():
        product = a.new_zeros((m, n))
    else:
        more_n, more_k = (-size % _GROUPED_MM_MULTIPLE for size in b.shape[1:])
        if more_n or more_k:
            a, b = pad(a, (0, more_k)), pad(b, (0, more_k, 0, more_n))
        b = b if b.mT.is_contiguous() else b.contiguous()
        ends = ends.clamp(0, m).cummax(0).values
        product = torch._grouped_mm(a.contiguous(), b.mT, ends)[:, :n]
    return grouped_epilogue(product, {**tensors, "offsets": ends}, spec.epilogue.definition).to(
        call.out_dtype
    )


def _product_in_fp32(tensors: Tensors, call: CheckedCall) -> Any:
    a, b, spec = tensors["a"], tensors["b"], call.spec
    with nullcontext() if a.is_meta else torch.autocast(a.device.type, enabled=False):
        if spec.a.scaling:
            b_scale = _scales_of_b(tensors, spec)
            return _dequantized(a, tensors["a_scale"], spec.a) @ _dequantized(b.mT, b_scale, spec.b).mT
        if a.is_cuda and not _differentiated(tensors):  # Elsewhere PyTorch has no `out_dtype`.
            return (torch.mm if a.dim() == 2 else torch.bmm)(a, b, out_dtype=torch.float32)
        return a.float() @ b.float()


def _scales_of_b(tensors: Tensors, spec: GemmSpec) -> Any:
    """B's scales with K last, as `_dequantized` takes them."""
    return tensors["b_scale"] if spec.b.scaling == "rowwise" else tensors["b_scale"].mT


def _suits_scaled_mm(tensors: Tensors, call: CheckedCall) -> bool:
    a, b = tensors["a"], tensors["b"]
    if call.spec.dtype != "fp8" or a.dim() != 2 or call.out_dtype != torch.bfloat16:
        return False
    if not a.is_cuda or _differentiated(tensors) or _scaled_mm_type(a.device) != a.dtype:
        return False
    laid_out = all((tensor.T if name == "b" else tensor).is_contiguous() for name, tensor in tensors.items())
    real = [] if torch.compiler.is_compiling() else [x for x in tensors.values() if type(x) in ORDINARY]
    numbers = [*b.shape, *[tensor.data_ptr() for tensor in real]]
    return laid_out and a.numel() > 0 and not any(number % _SCALED_MM_MULTIPLE for number in numbers)


def _differentiated(tensors: Tensors) -> bool:
    return is_transformed() or any(tensor.requires_grad for tensor in tensors.values())


@cache
def _scaled_mm_type(device: Any) -> Any:
    """The FP8 type that PyTorch multiplies on this device with rowwise scales, if any."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        types = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}
        return types.get(properties.gcnArchName.partition(":")[0])
    return torch.float8_e4m3fn if (properties.major, properties.minor) >= (8, 9) else None


def _widened(tensors: Tensors, form: OperandFormat) -> Any:
    """4-bit weights as [N, K], in fp32."""
    values, scales = tensors["b"].mT, tensors["b_scale"].mT
    if form.element == "int4":
        zeros = tensors["b_zero"].mT.repeat_interleave(form.block_k, -1) if form.zero_points else INT4_ZERO
        values = _nibbles(values).float() - zeros
    if form.tensor_scale:
        scales = scales.view(torch.float8_e4m3fn).float() * tensors["b_tensor_scale"].reshape(
            *values.shape[:-2], 1, 1
        )
    return _dequantized(values, scales, form)


def _dequantized(values: Any, scales: Any, form: OperandFormat) -> Any:
    """An operand in fp32 with its scales applied. Its rows lie along K."""
    x = _unpacked(_as_bytes(values)) if form.element == "fp4" else values.float()
    if form.block_k is None:
        return x * scales.reshape(*x.shape[:-1], 1)
    if form.scale_type == "e8m0":
        codes = _as_bytes(scales).float()
        scales = torch.where(codes == E8M0_NAN, torch.nan, torch.exp2(codes - E8M0_BIAS))
    spread = scales.repeat_interleave(form.block_k, -1).repeat_interleave(form.block_rows, -2)
    return x * spread[..., : x.shape[-2], : x.shape[-1]]


def _as_bytes(tensor: Any) -> Any:
    if tensor.dtype == torch.uint8:
        return tensor
    if torch.jit.is_tracing():
        raise InputError(f"torch.jit.trace cannot view {tensor.dtype} as bytes; give matmul torch.uint8")
    return tensor.view(torch.uint8)


def _nibbles(pairs: Any) -> Any:
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def _unpacked(pairs: Any) -> Any:
    """E2M1 by arithmetic: a table would have to be copied to the device, which a graph cannot capture."""
    codes = _nibbles(pairs)
    exponent, half = (codes >> 1 & 3).float(), (codes & 1) / 2
    magnitude = torch.where(exponent == 0, half, (1 + half) * torch.exp2(exponent - 1))
    return torch.where(codes < 8, magnitude, -magnitude)
