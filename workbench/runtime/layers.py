"""The `forward` that each kind of module has once `accelerate` has routed it.

A module becomes an instance of a subclass of its own class, so its parameters, names and hooks stay as they
are. Every call checks that the tensors are still what the kernels were built for. If they are not, the
module's own `forward` runs.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from workbench.runtime.layer_gemm import LayerGemm
from workbench.runtime.stacking import stacked
from workbench.runtime.structure import QKV, Experts, GatedMlp, has_hooks
from workbench.runtime.tensors import ORDINARY
from workbench.runtime.tracing import is_exporting, is_intercepted, is_transformed, needs_gradient

Forward = Callable[..., Any]


class _Uncopied:
    def __deepcopy__(self, memo: object) -> None:
        """A parametrized module copies its attributes itself. With no route, the copy runs its own code."""


@dataclass(eq=False)
class LinearRoute(_Uncopied):
    shape: tuple[int, ...]
    """The weight's."""
    gemm: LayerGemm | None = None
    """None for a part of a fused GEMM, unless it is trained."""
    input_gradient: LayerGemm | None = None
    weight_gradient: LayerGemm | None = None
    ready: tuple[Any, Any] | None = None
    """While its attention module runs: the input, and this layer's columns of the fused product."""


@dataclass(eq=False)
class FusedRoute(_Uncopied):
    gemm: LayerGemm
    mlp: GatedMlp | None = None
    activation_type: type | None = None


@dataclass(eq=False)
class ExpertsRoute(_Uncopied):
    experts: Experts
    gemms: tuple[LayerGemm, LayerGemm]
    shapes: tuple[tuple[int, ...], ...]
    numbers: Any
    """The experts' numbers, from 0, on the device."""
    activation_type: type | None = None


Route = LinearRoute | FusedRoute | ExpertsRoute


def install(module: Any, route: Route) -> None:
    kind = {LinearRoute: _linear, ExpertsRoute: _experts}.get(type(route))
    kind = kind or (_gated_mlp if getattr(route, "mlp", None) else _attention)
    module.__class__ = _routed_class(module.__class__, kind)
    vars(module)["_route"] = route


def remove(module: nn.Module) -> None:
    """If something has subclassed the module since, its class stays, and passes every call on."""
    vars(module).pop("_route", None)
    module.__class__ = vars(type(module)).get("_unrouted_class", type(module))


@cache
def _routed_class(base: type[nn.Module], make_forward: Callable[[Forward], Forward]) -> type:
    def unrouted_copy(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """A copy or a pickle is an ordinary module, which loads without the workbench."""
        state = {name: value for name, value in self.__getstate__().items() if name != "_route"}
        return object.__new__, (base,), state

    forward = wraps(base.forward, assigned=("__doc__",))(make_forward(base.forward))
    members = {"forward": forward, "_route": None, "_unrouted_class": base, "__reduce_ex__": unrouted_copy}
    return type(base.__name__, (base,), members)


def _takes(gemm: LayerGemm, x: Any) -> bool:
    """Whether a kernel may be given this input now. PyTorch deals with any other, and with its errors."""
    if (is_transformed() or is_exporting()) if is_compiling() else is_intercepted():
        return False
    if type(x) not in ORDINARY or x.dtype != gemm.dtype or x.device != gemm.device:
        return False
    if torch.is_autocast_enabled(gemm.device_type) and torch.get_autocast_dtype(gemm.device_type) != x.dtype:
        return False
    return x.layout == torch.strided and not x.is_nested and x.dim() > 0 and x.shape[-1] == gemm.problem.K


def _is_as_built(gemm: LayerGemm, parameter: Any, shape: tuple[int, ...]) -> bool:
    return bool(
        type(parameter) in ORDINARY
        and parameter.shape == shape
        and parameter.dtype == gemm.dtype
        and parameter.device == gemm.device
        and parameter.is_contiguous()
    )


def _are_as_built(gemm: LayerGemm, weight: Any, bias: Any, shape: tuple[int, ...]) -> bool:
    if bias is None:
        return not gemm.has_bias and _is_as_built(gemm, weight, shape)
    of_bias = (*shape[:-2], shape[gemm.output_axis])
    return gemm.has_bias and _is_as_built(gemm, weight, shape) and _is_as_built(gemm, bias, of_bias)


def _is_still_silu(activation: Any, found_type: type | None) -> bool:
    """Whether a kernel may still apply SiLU in its place. All functions have one type."""
    if isinstance(activation, nn.Module):
        return type(activation) is found_type and not has_hooks(activation)
    return activation is nn.functional.silu


def _linear(unrouted: Forward) -> Forward:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        route = self._route
        if route is None or len(args) != 1 or kwargs:
            return unrouted(self, *args, **kwargs)
        x, gemm, ready = args[0], route.gemm, route.ready
        if ready is not None and ready[0] is x:
            return ready[1]
        if gemm is None or not _takes(gemm, x) or ("bias" not in self._parameters and self.bias is not None):
            return unrouted(self, x)
        weight, bias = self._parameters.get("weight"), self._parameters.get("bias")
        if not _are_as_built(gemm, weight, bias, route.shape):
            return unrouted(self, x)
        if torch.is_grad_enabled() and needs_gradient((x, weight, bias)):
            return _LinearFunction.apply(x.contiguous(), weight, bias, route)
        if is_compiling():
            return gemm(x, [weight], [] if bias is None else [bias])
        out = gemm.launch(x.contiguous(), weight, bias)
        return unrouted(self, x) if out is None else out

    return forward


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, route: Any) -> Any:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None)
        ctx.route = route
        out = route.gemm(x, [weight], [] if bias is None else [bias])
        return out if is_compiling() else out.detach()  # A view that a Function returns could not be changed.

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        (x, weight), route, needs = ctx.saved_tensors, ctx.route, ctx.needs_input_grad
        gradient, is_transposed = gradient.contiguous(), route.gemm.problem.layout == "rrr"
        rows = gradient.reshape(-1, gradient.shape[-1])
        by_kernel = _is_final(gradient)
        of_x = of_weight = None
        if needs[0] and by_kernel and route.input_gradient is not None:
            of_x = route.input_gradient(gradient, [weight.contiguous()])
        elif needs[0]:
            of_x = gradient @ (weight.T if is_transposed else weight)
        if needs[1]:
            inputs = x.reshape(-1, x.shape[-1]).contiguous()
            left, right = (inputs, rows) if is_transposed else (rows, inputs)
            by_kernel = by_kernel and route.weight_gradient is not None
            of_weight = route.weight_gradient(left, [right]) if by_kernel else left.T @ right
        return of_x, of_weight, rows.sum(0) if needs[2] else None, None


def _is_final(gradient: Any) -> bool:
    """Whether nothing will differentiate, batch or trace the products of this gradient."""
    if is_compiling():
        return True
    has_memory = type(gradient) in ORDINARY and torch._C._has_storage(gradient)
    return has_memory and not torch.is_grad_enabled() and not is_intercepted()


def _fusable(module: Any, names: Sequence[str], gemm: LayerGemm, x: Any) -> tuple[Any, ...] | None:
    """These children, their weights and their biases, if one GEMM can stand for calling each on `x` now."""
    if _global_forward_hooks or _global_forward_pre_hooks or not _takes(gemm, x):
        return None
    layers, weights, biases = [], [], []
    for name in names:
        layer = module._modules.get(name)
        route = getattr(layer, "_route", None) if "_unrouted_class" in type(layer).__dict__ else None
        if route is None or layer._forward_hooks or layer._forward_pre_hooks or "forward" in layer.__dict__:
            return None
        weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
        if "bias" not in layer._parameters or not _are_as_built(gemm, weight, bias, route.shape):
            return None
        layers.append(layer)
        weights.append(weight)
        biases += [] if bias is None else [bias]
    if torch.is_grad_enabled() and needs_gradient([x, *weights, *biases]):
        return None
    if is_compiling() or len(names) == 1:
        return layers, weights, biases
    weight, bias = stacked(weights), stacked(biases) if biases else None
    if weight is None or (biases and bias is None):
        return None
    return layers, [weight], [bias] if biases else []


def _attention(unrouted: Forward) -> Forward:
    """Computes q, k and v ahead. The module then calls its projections as ever, and they return those."""
    argument = list(inspect.signature(unrouted).parameters)[1]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        route = self._route
        x: Any = args[0] if args else kwargs.get(argument)
        if route is None or (found := _fusable(self, QKV, route.gemm, x)) is None:
            return unrouted(self, *args, **kwargs)
        layers, weights, biases = found
        routes = [layer._route for layer in layers]
        parts = route.gemm(x.contiguous(), weights, biases).split_with_sizes([r.shape[0] for r in routes], -1)
        for each, part in zip(routes, parts, strict=True):
            each.ready = (x, part)
        try:
            return unrouted(self, *args, **kwargs)
        finally:
            for each in routes:
                each.ready = None

    return forward


def _gated_mlp(unrouted: Forward) -> Forward:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        route = self._route
        if route is None or len(args) != 1 or kwargs:
            return unrouted(self, *args, **kwargs)
        x, activation = args[0], getattr(self, route.mlp.activation)
        as_found = _is_still_silu(activation, route.activation_type)
        if not as_found or (found := _fusable(self, route.mlp.projections, route.gemm, x)) is None:
            return unrouted(self, x)
        _, weights, biases = found
        if is_compiling():
            return self.down_proj(route.gemm(x, weights, biases))
        hidden = route.gemm.launch(x.contiguous(), *weights, *biases)
        return unrouted(self, x) if hidden is None else self.down_proj(hidden)

    return forward


def _experts(unrouted: Forward) -> Forward:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        named = [kwargs.get(name) for name in ("hidden_states", "top_k_index", "top_k_weights")[len(args) :]]
        inputs = [*args, *named]
        if self._route is None or len(args) + len(kwargs) != 3 or any([x is None for x in inputs]):  # noqa: C419
            return unrouted(self, *args, **kwargs)
        out = _through_experts(self, self._route, *inputs)
        return unrouted(self, *args, **kwargs) if out is None else out

    return forward


def _through_experts(module: Any, route: ExpertsRoute, x: Any, chosen: Any, shares: Any) -> Any:
    """Sorts the tokens' rows by expert, runs both grouped GEMMs, and sums each token's rows by their shares.

    Nothing waits for the device, so a graph can capture it. None leaves the call to the module.
    """
    (first, second), experts = route.gemms, route.experts
    if not _takes(first, x) or x.dim() != 2 or chosen.dim() != 2:
        return None
    weights = [module._parameters.get(name) for name in (experts.up, "down_proj")]
    biases = [module._parameters.get(f"{name}_bias") for name in (experts.up, "down_proj")]
    for each in zip(route.gemms, weights, biases, route.shapes, strict=True):
        if not _are_as_built(*each):
            return None
    if torch.is_grad_enabled() and needs_gradient([x, shares, *weights, *biases]):
        return None
    tokens, per_token = chosen.shape
    if experts.swiglu and (
        "_apply_gate" in module.__dict__ or not _is_still_silu(module.act_fn, route.activation_type)
    ):
        return None
    if not (is_compiling() or any(gemm.table.may_have_kernel(tokens * per_token) for gemm in route.gemms)):
        return None

    in_order, order = chosen.flatten().int().sort()  # Narrower keys take fewer passes of a radix sort.
    offsets = torch.searchsorted(in_order, route.numbers, right=True, out_int32=True)
    rows = x.index_select(0, order // per_token)
    rows = first(rows, weights[:1], biases[:1] if experts.has_bias else [], offsets)
    if not experts.swiglu:
        rows = (module._apply_gate(rows) if module.has_gate else module.act_fn(rows)).contiguous()
    rows = second(rows, weights[1:], biases[1:] if experts.has_bias else [], offsets)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, per_token, second.columns)
    # Under expert parallelism, a number past the last expert is another device's. Its row was never written.
    rows.masked_fill_((chosen >= first.problem.experts).unsqueeze(-1), 0)
    return (rows * shares.unsqueeze(-1)).sum(1).to(x.dtype)
