"""Dispatch: each combination of sizes, strides and types is routed once, to a kernel or to PyTorch."""

import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from workbench.families.base import Preparation, RebindableLaunch, UnsupportedError
from workbench.model.errors import InputError
from workbench.model.problem import Problem
from workbench.runtime.fallback import in_pytorch
from workbench.runtime.kernels import Built, describe, warn_once
from workbench.runtime.tensors import (
    FP8,
    ORDINARY,
    CheckedCall,
    Tensors,
    as_operands,
    check_out,
    checked,
    is_cast,
    problem_of,
)
from workbench.runtime.tracing import is_intercepted, untraced
from workbench.toolchains.gpu_driver import enter_context

ALIGNMENT = 16
KEPT_ROUTES = 8192


Chooser = Callable[[Problem, Any], Built | None]
"""Picks the kernel for a problem on a torch device. None leaves the problem to PyTorch."""


class Options(NamedTuple):
    """The arguments of `matmul` that are not tensors."""

    out_dtype: Any = None
    activation: str | None = None
    fast_accumulation: bool = False
    constant_b: bool = False


_Route = Callable[[Tensors, Any], Any]
"""Computes a product from the tensors. Its second argument is the output, or None to allocate one."""


class _ThreadRoutes(threading.local):
    """A launch's arguments are rewritten for each call, so threads cannot share them."""

    def __init__(self) -> None:
        self.routes: dict[tuple[Any, ...], _Route] = {}


_thread = _ThreadRoutes()
_cpu_turn = threading.Lock()
"""CPU kernels keep their packing buffers between calls."""
_prepared: dict[tuple[Any, ...], Any] = {}
_WEIGHTS = ("b", "b_scale", "b_zero", "b_tensor_scale")


def run(
    tensors: Tensors,
    plan: Callable[..., tuple[Chooser, Options]],
    arguments: tuple[Any, ...],
    out: Any = None,
) -> Any:
    """Computes a product by its cached route. `plan(*arguments)` is called only to make a new route."""
    if is_intercepted():
        return _unrouted(tensors, plan(*arguments)[1], out)
    described: list[object] = [arguments]
    for name, tensor in tensors.items():
        if (
            type(tensor) not in ORDINARY
            or (tensor.requires_grad and torch.is_grad_enabled())
            or tensor.layout is not torch.strided
            or tensor.is_neg()
        ):
            return _unrouted(tensors, plan(*arguments)[1], out)
        described += (name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    routes, key = _thread.routes, tuple(described)
    try:
        route = routes.get(key)
    except TypeError as error:
        raise InputError(f"a policy, a family or an option is of the wrong kind: {error}") from None
    if route is None:
        if len(routes) >= KEPT_ROUTES:
            routes.clear()
        route = routes[key] = _route(tensors, *plan(*arguments))
    return route(tensors, out)


def _unrouted(tensors: Tensors, options: Options, out: Any) -> Any:
    """Has PyTorch do one call, and caches no route: the same sizes may suit a kernel on the next call."""
    with untraced() if torch._C._is_tracing() else nullcontext():
        call = checked(tensors, options.out_dtype, options.activation, options.fast_accumulation)
    return _in_pytorch(call, tensors, out)


def _route(tensors: Tensors, choose: Chooser, options: Options) -> _Route:
    call = checked(tensors, options.out_dtype, options.activation, options.fast_accumulation)
    a, fallback, problem = tensors["a"], partial(_in_pytorch, call), problem_of(tensors, call)
    if not problem or not (a.is_cuda or a.is_cpu):
        return fallback
    if call.spec.a.scaling != "mx" and FP8.get(a.dtype) not in (None, describe(a.device)[1].fp8 or "ocp"):
        return fallback
    with torch.cuda.device(a.device) if a.is_cuda else nullcontext():
        built = choose(problem, a.device)
    return _KernelRoute(built, problem, call, options.constant_b) if built else fallback


def _in_pytorch(call: CheckedCall, tensors: Tensors, out: Any) -> Any:
    if out is None:
        return in_pytorch(tensors, call)
    check_out(out, call, a := tensors["a"])
    is_plain = tensors.keys() <= {"a", "b", "bias"} and not (call.spec.features or is_intercepted())
    if not is_plain or a.dim() != 2 or not out.is_contiguous():
        return out.copy_(in_pytorch(tensors, call))
    if "bias" in tensors:
        return torch.addmm(tensors["bias"], a, tensors["b"], out=out)
    return torch.mm(a, tensors["b"], out=out)


class _KernelRoute:
    """Launches one kernel, and falls back to PyTorch for tensors that the kernel cannot take."""

    def __init__(self, built: Built, problem: Problem, call: CheckedCall, constant_b: bool) -> None:
        self._built, self._problem, self._call, self._constant_b = built, problem, call, constant_b
        self._fallback = partial(_in_pytorch, call)
        self._launch: Callable[[Tensors, Any, dict[str, int]], None] | None = self._first_launch

    def __call__(self, tensors: Tensors, out: Any) -> Any:
        given, a = out, tensors["a"]
        if self._launch is None or (torch._C._is_any_autocast_enabled() and is_cast(a, self._call)):
            return self._fallback(tensors, given)
        if out is None:
            out = a.new_empty(self._call.out_shape, dtype=self._call.out_dtype)
        else:
            check_out(out, self._call, a)
            if type(out) not in ORDINARY or out.is_neg() or not out.is_contiguous():
                return self._fallback(tensors, given)
        try:
            addresses = {"out": (bits := out.data_ptr())}
            for name, tensor in tensors.items():
                addresses[name] = address = tensor.data_ptr()
                bits |= address or 1  # Autograd's lazy zeros have the address 0.
        except RuntimeError:  # A tensor that has left vmap or its kin has no memory of its own.
            bits = 1
        if bits % ALIGNMENT:
            return self._fallback(tensors, given)
        try:
            if a.is_cuda and a.get_device() != torch._C._cuda_getDevice():
                with torch.cuda.device(a.device):
                    self._launch(tensors, out, addresses)
            else:
                self._launch(tensors, out, addresses)
        except UnsupportedError:
            self._launch = None
            return self._fallback(tensors, given)
        return out

    def _first_launch(self, tensors: Tensors, out: Any, addresses: dict[str, int]) -> None:
        if out.is_cuda:
            enter_context()
        rebindable = self._built.family.rebindable(
            self._built.artifact, as_operands(self._problem, tensors, out)
        )
        self._launch = partial(self._rebind, rebindable, out.get_device()) if rebindable else self._bind_anew
        self._launch(tensors, out, addresses)

    def _bind_anew(self, tensors: Tensors, out: Any, addresses: dict[str, int]) -> None:
        with _cpu_turn if out.is_cpu else nullcontext():
            self._built.family.bind(self._built.artifact, as_operands(self._problem, tensors, out))()

    def _rebind(
        self, rebindable: RebindableLaunch, device: int, tensors: Tensors, out: Any, addresses: dict[str, int]
    ) -> None:
        if rebindable.preparation:
            weights = self._weights(rebindable.preparation, tensors, out, addresses)
            addresses["prepared"] = weights.data_ptr()
        rebindable.launch(addresses, torch._C._cuda_getCurrentRawStream(device))

    def _weights(
        self, preparation: Preparation, tensors: Tensors, out: Any, addresses: dict[str, int]
    ) -> Any:
        """The repacked `b`. It is kept only on the caller's promise: a write to `.data` leaves no trace."""
        key = (preparation.form, tensors["b"].shape, *map(addresses.get, _WEIGHTS))
        if self._constant_b and (weights := _prepared.get(key)) is not None:
            return weights
        weights = preparation.make(as_operands(self._problem, tensors, out))
        if not self._constant_b:
            warn_once("this kernel reshuffles b on every call, which is slow; constant_b=True does it once")
        elif not torch.cuda.is_current_stream_capturing():  # A capture only records the repacking.
            torch.cuda.current_stream().synchronize()  # The next call may come on another stream.
            _prepared[key] = weights
            for name in tensors.keys() & _WEIGHTS:
                weakref.finalize(tensors[name].untyped_storage(), _prepared.pop, key, None)
        return weights
