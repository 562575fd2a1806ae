"""When PyTorch has to see a product as its own operators. A kernel that is given addresses hides it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Whether forward-mode AD, or a transform of `torch.func`, is active. `torch.compile` can trace this."""
    return bool(forward_ad._current_level >= 0 or _are_functorch_transforms_active())


def is_intercepted() -> bool:
    """Whether a transform, a tracer or a dispatch mode is active. Every call of `matmul` pays for this."""
    return bool(
        is_transformed()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or (_is_torch_function_mode_enabled() and _len_torch_dispatch_stack_pre_dispatch())
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Called, not traced: when PyTorch 2.11 traces this question for `torch.compile`, it answers yes."""
    return bool(torch.compiler.is_exporting())


@contextmanager
def untraced() -> Iterator[None]:
    """Pauses `torch.jit.trace`, under which sizes are tensors, and comparing them gives a warning."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


def needs_gradient(tensors: Iterable[Any]) -> bool:
    """None stands for an absent tensor."""
    for tensor in tensors:  # noqa: SIM110 (a loop is quicker, and PyTorch 2.11 traces it)
        if getattr(tensor, "requires_grad", False):
            return True
    return False
