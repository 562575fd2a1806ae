"""A policy's kernel in place of `torch.mm` or `torch._grouped_mm`."""

import os
from functools import partial
from typing import Any

import torch
from torch.compiler import is_compiling

from workbench.families.registry import FamilySource
from workbench.model.errors import InputError
from workbench.model.handles import FoundById, with_id
from workbench.model.spec import D_OPERANDS
from workbench.policies.loading import PolicySource
from workbench.runtime.backward import DifferentiableProduct, gradients, has_own_backward, keep_for_backward
from workbench.runtime.fallback import after_the_bias, in_pytorch
from workbench.runtime.kernels import picked_kernel
from workbench.runtime.leading_axes import folded
from workbench.runtime.routes import Chooser, Options, run
from workbench.runtime.tensors import ORDINARY, Tensors, check_out, checked, is_cast
from workbench.runtime.tracing import is_exporting, is_intercepted, is_transformed, needs_gradient

_EXTRAS = ("a_scale", "b_scale", "b_zero", "b_tensor_scale", *D_OPERANDS, "offsets")
_compiled_with: list[tuple[Any, Any]] = []
"""The (policy, family) pairs of compiled graphs. An operator takes no objects, so it gets an index here."""


def matmul(
    a: Any,
    b: Any,
    *,
    policy: PolicySource | None = None,
    family: FamilySource | None = None,
    a_scale: Any = None,
    b_scale: Any = None,
    b_zero: Any = None,
    b_tensor_scale: Any = None,
    bias: Any = None,
    row_bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
    out_dtype: Any = None,
    fast_accumulation: bool = False,
    constant_b: bool = False,
    out: Any = None,
) -> Any:
    """a[M, K] @ b[K, N] by the kernel that `policy` picks, on the tensors' device and current stream.

    As in `torch.matmul`, `a` may have leading axes. If `b` has some too, they are broadcast as a batch.
    For a linear layer, pass `weight.T`. The backward pass asks the same policy for its two products.

    PyTorch does it instead where the vendor's library won or no kernel is legal, under a tracer, a transform
    or a dispatch mode, and for tensors that are not dense or not aligned to 16 bytes.

    Args:
        policy: Anything that `load_policy` takes. A file is read once. None is the device's bundled one.
        family: The family whose kernels a rule picks. For a fitted policy, give your kernel file here if the
            build cache no longer has it.
        a_scale: The scales of a quantised `a`. Their type and shape tell the quantised types apart.
        b_scale: The scales of `b`. Like `b` they have K first: pass `weight_scale.T`. With a 16-bit `a`
            and a `b` of bytes [K/2, N], the weights have 4 bits, and their scales tell which format.
        b_zero: The zero points of int4 weights: uint8, from 0 to 15, in the shape of `b_scale`.
        b_tensor_scale: The one float32 that multiplies all of NVFP4 weights.
        bias: [N]. Like `row_bias` [M] and `residual` [M, N], it has the output's type.
        activation: gelu, silu, relu or swiglu, applied last. With swiglu the output has N/2 columns.
        out_dtype: bf16 or fp16 for the quantised types. fp16 and bf16 inputs can also give fp32.
        fast_accumulation: Lets `fp8` sums stay in the tensor cores' narrower accumulators.
        constant_b: Promises that `b` and its scales never change, so that a reshuffled copy can be kept.
        out: Where to write the result, with its shape and type. It is not resized, and takes no gradient.
    """
    tensors = {"a": a, "b": b}
    unscaled = a_scale is None and b_scale is None and b_zero is None and b_tensor_scale is None
    if not (unscaled and bias is None and row_bias is None and residual is None):
        extras = (a_scale, b_scale, b_zero, b_tensor_scale, bias, row_bias, residual, None)
        given = zip(_EXTRAS, extras, strict=True)
        tensors |= {name: tensor for name, tensor in given if tensor is not None}
    arguments = (policy, family, out_dtype, activation, fast_accumulation, constant_b)
    if out is not None and not isinstance(out, torch.Tensor):
        raise InputError(f"out must be a torch tensor, not {type(out).__name__}")
    if getattr(a, "ndim", 2) == getattr(b, "ndim", 2) == 2 or (flat := folded(tensors)) is None:
        return _product(tensors, arguments) if out is None else _product_into(out, tensors, arguments)
    if out is None:
        return flat.unfolded(_product(flat.tensors, arguments))
    if (
        tuple(out.shape[:-1] if flat.has_columns else out.shape) != flat.leading
        or out.dim() < flat.has_columns
    ):
        axes = ", ".join([*map(str, flat.leading), *["N"] * flat.has_columns])
        raise InputError(f"out must be [{axes}], not {list(out.shape)}")
    dense, columns = out.contiguous(), out.shape[-1] if flat.has_columns else 1
    _product_into(dense.view(*flat.tensors["a"].shape[:-1], columns), flat.tensors, arguments)
    return out if out.is_contiguous() else out.copy_(dense)


def _product(tensors: Tensors, arguments: tuple[Any, ...]) -> Any:
    """Of matrices, or of one batch of them. `arguments` are the policy, the family and the `Options`."""
    if is_compiling():
        return _in_graph(tensors, arguments[0], arguments[1], Options(*arguments[2:]))
    if torch.is_grad_enabled() and needs_gradient(tensors.values()) and not is_intercepted():
        call = checked(tensors, *arguments[2:5])
        if has_own_backward(tensors, call):
            product = partial(_plain_product, *arguments[:2])
            out = DifferentiableProduct.apply(tensors["a"], tensors["b"], tensors.get("bias"), product)
            return after_the_bias(out, tensors, call.spec)  # An activation's gradient needs its input.
    return run(tensors, _plan, arguments)


def _plain_product(policy: Any, family: Any, a: Any, b: Any, bias: Any) -> Any:
    return matmul(a, b, bias=bias, policy=policy, family=family)


def _product_into(out: Any, tensors: Tensors, arguments: tuple[Any, ...]) -> Any:
    if torch.is_grad_enabled() and (out.requires_grad or needs_gradient(tensors.values())):
        raise InputError("out= takes no gradient, and one of the tensors needs one; use torch.no_grad()")
    if is_compiling() or is_intercepted() or any(_may_overlap(out, x) for x in tensors.values()):
        result = _product(tensors, arguments)
        check_out(out, checked(tensors, *arguments[2:5]), result)
        return out.copy_(result)
    run(tensors, _plan, arguments, out)
    torch.autograd.graph.increment_version(out)  # So that autograd notices if it has kept the old values.
    return out


def _may_overlap(out: Any, tensor: Any) -> bool:
    """A kernel may read its inputs after it has stored a part of `out`. Only dense tensors reach one."""
    if type(out) not in ORDINARY or type(tensor) not in ORDINARY or tensor.layout != torch.strided:
        return True
    is_dense = tensor.is_contiguous() or (tensor.dim() > 1 and tensor.mT.is_contiguous())
    return not is_dense or -tensor.nbytes < tensor.data_ptr() - out.data_ptr() < out.nbytes


def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
    *,
    offs: Any = None,
    policy: PolicySource | None = None,
    family: FamilySource | None = None,
    a_scale: Any = None,
    b_scale: Any = None,
    b_zero: Any = None,
    b_tensor_scale: Any = None,
    row_bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
    fast_accumulation: bool = False,
    constant_b: bool = False,
) -> Any:
    """Each expert's rows of a[M, K] @ its own b[experts, K, N], by the kernel that `policy` picks.

    Kernels read `offsets` on the device, so one captured graph serves any routing. PyTorch does the work
    wherever it would for `matmul`, and where a gradient is needed.
    For weights that are stored as [experts, N, K], pass `weight.mT`.

    Args:
        offsets: int32 [experts]: where each expert's rows end. An end that falls, or exceeds M, is clamped.
            The output's rows past the last end hold anything.
        offs: The name of `offsets` in `torch._grouped_mm`.
        bias: [experts, N], in the output's type.
        a_scale, b_scale, b_zero, b_tensor_scale: As for `matmul`. Those of `b` have the experts in front.
        policy, family, row_bias, residual, activation, out_dtype: As for `matmul`.
        fast_accumulation, constant_b: Likewise.
    """
    if (offsets is None) == (offs is None):
        raise InputError("give offsets once, under that name or as offs. For groups of one size, use matmul")
    ends = offs if offsets is None else offsets
    extras = (a_scale, b_scale, b_zero, b_tensor_scale, bias, row_bias, residual, ends)
    tensors = {"a": a, "b": b} | {name: x for name, x in zip(_EXTRAS, extras, strict=True) if x is not None}
    if not is_compiling():
        return run(tensors, _plan, (policy, family, out_dtype, activation, fast_accumulation, constant_b))
    return _in_graph(tensors, policy, family, Options(out_dtype, activation, fast_accumulation, constant_b))


def _in_graph(tensors: Tensors, policy: Any, family: Any, options: Options) -> Any:
    """What `torch.compile` traces: one operator, which picks its kernel at run time."""
    a, b = tensors["a"], tensors["b"]
    out_dtype, activation, fast_accumulation, constant_b = options
    call = checked(tensors, out_dtype, activation, fast_accumulation)
    needs_grad = torch.is_grad_enabled() and needs_gradient(tensors.values())
    # An exported program outlives this process, and with it the operator's index of policies.
    if is_cast(a, call) or is_transformed() or is_exporting():
        return in_pytorch(tensors, call)
    if needs_grad and not has_own_backward(tensors, call):
        return in_pytorch(tensors, call)
    index = _index(*_as_constants(policy), *_as_constants(family))
    if needs_grad:
        return after_the_bias(_differentiable_operator(a, b, tensors.get("bias"), index), tensors, call.spec)
    extras, activation = [tensors.get(name) for name in _EXTRAS], call.spec.epilogue.activation
    return _operator(
        a, b, extras, call.out_shape, index, call.out_dtype, activation, fast_accumulation, constant_b
    )


def _plan(policy: Any, family: Any, *options: Any) -> tuple[Chooser, Options]:
    return partial(picked_kernel, policy, family), Options(*options)


def _as_constants(source: Any) -> tuple[Any, int | None]:
    """A policy or a family as values that `torch.compile` takes for constants, and its id if it has a use.

    PyTorch 2.11 takes text and functions, but no other object, so ours are found again by their id.
    Asking for an id also makes the graph recompile for another object.
    """
    if isinstance(source, os.PathLike):
        return os.fspath(source), None
    if isinstance(source, str | partial | None):
        return source, None
    return None if isinstance(source, FoundById) else source, id(source)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _index(policy: Any, policy_id: int | None, family: Any, family_id: int | None) -> int:
    sources = (with_id(policy_id, policy), with_id(family_id, family))
    if sources not in _compiled_with:
        _compiled_with.append(sources)
    return _compiled_with.index(sources)


def _call(a: Any, b: Any, extras: list[Any], out_shape: list[int], index: int, *options: Any) -> Any:
    given = {name: tensor for name, tensor in zip(_EXTRAS, extras, strict=True) if tensor is not None}
    with torch.no_grad():
        return run({"a": a, "b": b} | given, _plan, (*_compiled_with[index], *options)).contiguous()


_operator = torch.library.custom_op(
    "gemm_workbench::matmul",
    _call,
    mutates_args=(),
    schema="(Tensor a, Tensor b, Tensor?[] extras, SymInt[] out_shape, int index, ScalarType out_dtype,"
    " str? activation, bool fast_accumulation, bool constant_b) -> Tensor",
)
_operator.register_fake(lambda a, b, extras, shape, index, dtype, *_: a.new_empty(shape, dtype=dtype))


def _call_plain(a: Any, b: Any, bias: Any, index: int) -> Any:
    with torch.no_grad():
        return _plain_product(*_compiled_with[index], a, b, bias).contiguous()


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    keep_for_backward(ctx, *inputs[:2])
    ctx.index = inputs[3]


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    return *gradients(ctx, gradient, lambda *xs: _differentiable_operator(*xs, ctx.index)), None


_differentiable_operator = torch.library.custom_op(
    "gemm_workbench::differentiable_matmul",
    _call_plain,
    mutates_args=(),
    schema="(Tensor a, Tensor b, Tensor? bias, int index) -> Tensor",
)
_differentiable_operator.register_fake(lambda a, b, *_: a.new_empty((*a.shape[:-1], b.shape[-1])))
_differentiable_operator.register_autograd(_backward, setup_context=_keep)
