"""Routing a PyTorch model's GEMMs through a policy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from workbench.model.errors import InputError
from workbench.model.problem import Problem
from workbench.model.routing import MAX_EXPERTS
from workbench.policies.loading import BUNDLED, PolicySource, read_unbound
from workbench.policies.policy import Policy, warn
from workbench.runtime import layers, structure
from workbench.runtime.coverage import Acceleration
from workbench.runtime.kernels import policy_on
from workbench.runtime.layer_gemm import LayerGemm
from workbench.runtime.layers import ExpertsRoute, FusedRoute, LinearRoute, Route
from workbench.runtime.size_table import fill
from workbench.runtime.stacking import stack
from workbench.runtime.tensors import ORDINARY, PLAIN

_LOOKUPS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm)
"""Modules whose matrices are in no GEMM."""


def accelerate(model: nn.Module, policy: PolicySource | None = None) -> Acceleration:
    """Routes a model's linear layers, and transformers' experts, through a policy, in place.

    The q, k and v projections become one GEMM, and so do gate, up and SwiGLU, where the module's code shows
    that this is safe. Parameters, `state_dict`, hooks and gradients stay as they were. All kernels are built
    now, in parallel, so that no later call compiles.

    Call it when the model has its final device and type, and before capturing graphs. A model in training
    mode also gets the backward pass's kernels, so call `eval()` first if it is only for inference.

    Args:
        model: Any `torch.nn.Module`. Accelerating it again replaces the earlier policy.
        policy: Anything that `load_policy` takes, such as the result of `tune`. None is the device's
            bundled one.

    Returns:
        An object that prints what is covered and what is not. Its `undo()` restores the model.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"accelerate takes a torch.nn.Module, not a {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("the model has lazy layers, whose sizes are not known yet; run it once first")
    # A file is read now, and not from the cache that `matmul` keeps: it may have been tuned again.
    plan = _Plan(model, BUNDLED if policy is None or policy == BUNDLED else read_unbound(policy))
    fill([gemm.table for gemm in plan.gemms.values() if gemm])
    acceleration = plan.apply()
    if not acceleration.covered:
        reasons = "; ".join(dict.fromkeys(acceleration.not_covered.values())) or "it has no linear layer"
        warn(f"accelerate covered nothing of this {type(model).__name__}: {reasons}")
    return acceleration


class _Plan:
    """What each module is to become. Nothing changes before `apply`, so an error leaves the model alone."""

    def __init__(self, model: nn.Module, policy: Policy | str) -> None:
        self._policy, self._names = policy, {module: name for name, module in model.named_modules()}
        self.gemms: dict[tuple[Problem, Any], LayerGemm | None] = {}
        self._routes: dict[nn.Module, Route] = {}
        self._fused: dict[nn.Module, tuple[nn.Module, ...]] = {}
        """The layers of each fused GEMM, by their parent."""
        self._reasons: dict[nn.Module, str] = {}
        for module in self._names:  # A parent comes before its children.
            self._add(module)

    def _add(self, module: nn.Module) -> None:
        if isinstance(module, nn.MultiheadAttention):
            self._reasons[module.out_proj] = "nn.MultiheadAttention uses its weight without calling it"
        if isinstance(module, nn.TransformerEncoderLayer) and module.self_attn.batch_first:
            reason = "in eval mode, nn.TransformerEncoderLayer's fast path uses its weight without calling it"
            self._reasons |= dict.fromkeys(
                () if module.training else (module.linear1, module.linear2), reason
            )
        if module in self._routes or module in self._reasons:
            return
        matrices = [each for each in module.parameters(recurse=False) if each.dim() > 1]
        if layout := structure.layout_of(module):
            self._add_linear(module, layout)
        elif "forward" not in vars(module) and (experts := structure.experts_of(module)):
            self._add_experts(module, experts)
        elif isinstance(module, nn.Linear):
            self._reasons[module] = f"this {type(module).__name__} has a forward of its own"
        elif matrices and not isinstance(module, _LOOKUPS):
            self._reasons[module] = f"{type(module).__name__} is no linear layer"
        if qkv := structure.qkv_of(module):
            self._add_fused(module, qkv, None)
        elif mlp := structure.gated_mlp_of(module):
            self._add_fused(module, tuple(getattr(module, name) for name in mlp.projections), mlp)

    def _add_linear(self, layer: Any, layout: str, is_fused: bool = False) -> None:
        if reason := _objection(layer, "weight", "bias"):
            self._reasons[layer] = reason
            return
        weight = layer.weight
        route, problem = LinearRoute(tuple(weight.shape)), _problem(weight, layer.bias, layout)
        if layer.training or not is_fused:  # Where a gradient is needed, a fused GEMM's layers run apart.
            route.gemm = self._gemm(problem, weight)
        if route.gemm and layer.training:
            (n, k), dtype = (problem.N, problem.K), problem.dtype
            route.input_gradient = self._gemm(
                Problem(1, k, n, dtype, "rrr" if layout == "rcr" else "rcr"), weight
            )
            if weight.requires_grad:
                rows, columns = weight.shape
                route.weight_gradient = self._gemm(Problem(rows, columns, 1, dtype, "crr"), weight)
        if route.gemm or is_fused:
            self._routes[layer] = route
        else:
            self._reasons[layer] = f"the policy has nothing for {problem.spec}"

    def _add_fused(self, parent: Any, parts: Sequence[Any], mlp: structure.GatedMlp | None) -> None:
        activation = mlp and getattr(parent, mlp.activation)
        if any(x in self._routes or _objection(x, "weight", "bias") for x in parts):
            return
        if any(map(structure.has_hooks, (*parts, activation))):
            return
        weight, n = parts[0].weight, sum(len(part.weight) for part in parts)
        problem = replace(_problem(weight, parts[0].bias, "rcr"), N=n)
        if mlp and n % 2:
            return
        if gemm := self._gemm(replace(problem, activation="swiglu") if mlp else problem, weight):
            self._routes[parent], self._fused[parent] = FusedRoute(gemm, mlp, type(activation)), tuple(parts)
            for part in parts:
                self._add_linear(part, "rcr", is_fused=True)

    def _add_experts(self, module: Any, experts: structure.Experts) -> None:
        names = (experts.up, "down_proj")
        if reason := next(filter(None, (_objection(module, name, f"{name}_bias") for name in names)), ""):
            self._reasons[module] = reason
            return
        up, down = (getattr(module, name) for name in names)
        if not 1 < len(up) <= MAX_EXPERTS:
            self._reasons[module] = f"a grouped GEMM has from 2 to {MAX_EXPERTS} experts"
            return
        first, second = (
            _problem(getattr(module, name), getattr(module, f"{name}_bias", None), experts.layout)
            for name in names
        )
        first = replace(first, activation="swiglu") if experts.swiglu else first
        if (of_up := self._gemm(first, up)) and (of_down := self._gemm(second, down)):
            numbers = torch.arange(len(up), dtype=torch.int32, device=up.device)
            shapes = (tuple(up.shape), tuple(down.shape))
            activation_type = type(getattr(module, "act_fn", None))
            self._routes[module] = ExpertsRoute(experts, (of_up, of_down), shapes, numbers, activation_type)
        else:
            self._reasons[module] = f"the policy has nothing for {(second if of_up else first).spec}"

    def _gemm(self, problem: Problem, weight: Any) -> LayerGemm | None:
        if (key := (problem, weight.device)) not in self.gemms:
            policy = policy_on(self._policy, None, problem.spec, weight.device)
            self.gemms[key] = LayerGemm(problem, policy, weight.dtype, weight.device) if policy else None
        return self.gemms[key]

    def apply(self) -> Acceleration:
        """Changes the modules whose GEMMs have a kernel at some size."""
        covered: dict[nn.Module, tuple[LayerGemm, ...]] = {}
        parts_of = {part: parent for parent, parts in self._fused.items() for part in parts}
        for module, route in self._routes.items():
            if isinstance(route, FusedRoute):
                continue
            fused = self._routes.get(parts_of.get(module))
            own = route.gemms if isinstance(route, ExpertsRoute) else (route.gemm,)
            if isinstance(fused, FusedRoute) and fused.gemm.table.kernels:
                covered[module] = (fused.gemm,)
            elif any(gemm and gemm.table.kernels for gemm in own):
                covered[module] = tuple(filter(None, own))
            else:
                self._reasons[module] = (
                    "the vendor's library is the pick at every size, or no kernel is legal"
                )
        routes = {module: self._routes[module] for module in covered}
        for parent, parts in self._fused.items():
            if isinstance(route := self._routes[parent], FusedRoute) and route.gemm.table.kernels:
                routes[parent] = route
                _stack_parameters(parts)
        for module in self._names:
            if "_route" in vars(module):
                layers.remove(module)
        for module, route in routes.items():
            layers.install(module, route)
        fused_with = {part: self._fused[parent] for part, parent in parts_of.items() if parent in routes}
        return Acceleration(self._names, routes, covered, fused_with, self._reasons)


def _stack_parameters(parts: Sequence[Any]) -> None:
    if len(parts) > 1:
        stack([part.weight for part in parts])
        if parts[0].bias is not None:
            stack([part.bias for part in parts])


def _problem(weight: Any, bias: Any, layout: str) -> Problem:
    """The GEMM of one row with this weight. Experts' weights have an axis in front."""
    *experts, n, k = weight.shape if layout == "rcr" else weight.mT.shape
    d_operands = () if bias is None else ("bias",)
    return Problem(1, n, k, PLAIN[weight.dtype], layout, d_operands=d_operands, experts=(*experts, 1)[0])


def _objection(module: Any, weight_name: str, bias_name: str) -> str:
    """Why no kernel can take this module's parameters, or "" if one can."""
    weight, bias = module._parameters.get(weight_name), module._parameters.get(bias_name)
    if weight is None or (bias is None and getattr(module, bias_name, None) is not None):
        return "its parameters are computed on each call, as under pruning or a parametrization"
    for each in (weight,) if bias is None else (weight, bias):
        if type(each) not in ORDINARY or each.layout != torch.strided or not each.is_contiguous():
            return f"it has a parameter that is no plain, dense tensor ({type(each).__name__})"
        if (each.dtype, each.device) != (weight.dtype, weight.device):
            return "its weight and its bias differ in type or device"
    if not (weight.is_cuda or weight.is_cpu):
        return f"its weight is on the device {weight.device}"
    if weight.dtype not in PLAIN:
        return f"its weight is {weight.dtype}; accepted: {', '.join(PLAIN.values())}"
    return "" if weight.numel() else "its weight is empty"
