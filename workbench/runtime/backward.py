"""The backward pass of `matmul`: two more products, each by the policy's kernel for its own layout."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from workbench.runtime.tensors import ORDINARY, PLAIN, CheckedCall, Tensors, is_cast

_Multiply = Callable[[Any, Any, Any], Any]
"""Computes a @ b + bias. The bias may be None."""


def has_own_backward(tensors: Tensors, call: CheckedCall) -> bool:
    """Whether the gradients are plain products in the inputs' type. PyTorch differentiates all else."""
    a, b = tensors["a"], tensors["b"]
    is_plain = a.dtype in PLAIN and a.dtype == b.dtype == call.out_dtype and not call.spec.grouped
    is_ordinary = all([type(x) in ORDINARY and x.layout == torch.strided for x in tensors.values()])  # noqa: C419
    return is_plain and is_ordinary and not is_cast(a, call)


def keep_for_backward(ctx: Any, a: Any, b: Any) -> None:
    needs = ctx.needs_input_grad
    ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None)
    ctx.column_major = [x.mT.is_contiguous() and not x.is_contiguous() for x in (a, b)]


def gradients(ctx: Any, gradient: Any, product: _Multiply) -> Sequence[Any]:
    """The gradients of a, b and the bias. Each is laid out like its tensor, so `.grad` takes no copy."""
    (a, b), needs, gradient = ctx.saved_tensors, ctx.needs_input_grad, gradient.contiguous()

    def laid_out(left: Any, right: Any, column_major: bool) -> Any:
        return product(right.mT, left.mT, None).mT if column_major else product(left, right, None)

    of_a = laid_out(gradient, b.mT, ctx.column_major[0]) if needs[0] else None
    of_b = laid_out(a.mT, gradient, ctx.column_major[1]) if needs[1] else None
    return of_a, of_b, gradient.sum(-2) if needs[2] else None


class DifferentiableProduct(torch.autograd.Function):
    """`product` is called again in the backward pass, and makes that differentiable in turn."""

    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, bias: Any, product: _Multiply) -> Any:
        keep_for_backward(ctx, a, b)
        ctx.product = product
        return product(a, b, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return *gradients(ctx, gradient, ctx.product), None
