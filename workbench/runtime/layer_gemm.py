"""The GEMM of one shape of layer: a look-up and a launch, with as little host time as Python allows."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.compiler import is_compiling

from workbench.families.base import Resizer, UnsupportedError
from workbench.model.problem import Problem
from workbench.numerics.arrays import Operands
from workbench.policies.policy import Policy
from workbench.runtime.fallback import in_pytorch
from workbench.runtime.kernels import Built
from workbench.runtime.routes import ALIGNMENT, KEPT_ROUTES, Chooser, Options, run
from workbench.runtime.size_table import SizeTable
from workbench.runtime.stacking import stacked
from workbench.runtime.tensors import CheckedCall
from workbench.toolchains.gpu_driver import enter_context

_Launch = Callable[[Mapping[str, int], int], None]
_Bound = tuple[_Launch | None, tuple[int, ...]]
"""A kernel's launch, unless it has to be bound anew for each call, and the output's shape."""
_by_key: WeakValueDictionary[str, "LayerGemm"] = WeakValueDictionary()
"""An operator takes no objects, so a compiled graph names its GEMM by a key."""
_keys = count()


class _ThreadLaunches(threading.local):
    """A launch's arguments are rewritten for each call, so threads cannot share them."""

    def __init__(self) -> None:
        self.launches: dict[Any, _Bound | None] = {}
        """By the input's shape. None where PyTorch does the product."""
        self.resizers: dict[int, Resizer] = {}
        """By the id of the built kernel, which is never freed."""


class LayerGemm:
    """Layers with the same `problem`, whose number of rows is ignored, share one of these.

    It takes its operands as they are stored, dense, and of its own type and device: the caller sees to that.
    In the layout crr it is a weight gradient, both of whose operands are matrices with a row for each token.
    """

    def __init__(self, problem: Problem, policy: Policy, dtype: Any, device: Any) -> None:
        self.problem, self.dtype, self.device = problem, dtype, device
        self._dim = "K" if problem.layout == "crr" else "M"
        self.device_type, self.has_bias = device.type, bool(problem.d_operands)
        self.output_axis = -2 if problem.layout == "rcr" else -1
        """Which axis of the weight is N."""
        self.columns = problem.tensors()["out"].shape[-1]
        self.table = SizeTable(policy, self._problem_at, self._dim, device)
        self._call, self._index = CheckedCall(problem.spec, dtype, ()), device.index
        self._thread, self.key = _ThreadLaunches(), str(next(_keys))
        _by_key[self.key] = self

    def __call__(
        self, x: Any, weights: Sequence[Any], biases: Sequence[Any] = (), offsets: Any = None
    ) -> Any:
        """The product, by PyTorch if by no kernel. Several weights stand for their rows one after another."""
        if is_compiling():
            return _operator(x, list(weights), list(biases), offsets, self.key, self._out_shape(x))
        if len(weights) == 1:
            weight, bias = weights[0], biases[0] if biases else None
        else:
            weight, bias = _joined(weights), _joined(biases) if biases else None
        if (out := self.launch(x, weight, bias, offsets)) is not None:
            return out
        if self.problem.layout == "rcr" and offsets is None and not self.problem.activation:
            return torch.nn.functional.linear(x, weight, bias)  # It needs none of the views below.
        return in_pytorch(self._tensors(x, weight, bias, offsets), self._call).view(self._out_shape(x))

    def launch(self, x: Any, weight: Any, bias: Any = None, offsets: Any = None) -> Any:
        """The product by a kernel, or None if PyTorch has to do it."""
        try:
            found = self._thread.launches[x.shape]
        except KeyError:
            found = self._bind(x, weight, bias, offsets)
        if found is None:
            return None
        launch, shape = found
        if launch is None:
            return run(self._tensors(x, weight, bias, offsets), _plan, (self.key,)).view(shape)
        out = x.new_empty(shape)
        addresses = {"a": (a := x.data_ptr()), "b": (b := weight.data_ptr()), "out": (c := out.data_ptr())}
        bits = (a or 1) | b | c  # Autograd's lazy zeros have the address 0.
        if bias is not None:
            addresses["bias"] = address = bias.data_ptr()
            bits |= address
        if offsets is not None:
            addresses["offsets"] = offsets.data_ptr()
        if bits % ALIGNMENT or x.is_neg():
            return None
        if self._index == torch._C._cuda_getDevice():
            launch(addresses, torch._C._cuda_getCurrentRawStream(self._index))
        else:
            with torch.cuda.device(self._index):
                launch(addresses, torch._C._cuda_getCurrentRawStream(self._index))
        return out

    def _bind(self, x: Any, weight: Any, bias: Any, offsets: Any) -> _Bound | None:
        launches, shape = self._thread.launches, self._out_shape(x)
        found: _Bound | None = None
        rows = x.numel() // x.shape[-1]
        if rows and (built := self.table.kernel_for(problem := self._problem_at(rows))):
            if built.family.kind != "gpu":
                found = None, shape
            elif (x.data_ptr() | weight.data_ptr()) % ALIGNMENT:
                return None  # The driver would refuse these addresses, and the next ones may be fine.
            elif resized := self._thread.resizers.get(id(built)):
                found = resized(rows, x.data_ptr()).launch, shape
            else:
                with suppress(UnsupportedError), torch.cuda.device(self._index):
                    found = self._planned(built, problem, self._tensors(x, weight, bias, offsets)), shape
        if len(launches) >= KEPT_ROUTES:
            launches.clear()
        launches[x.shape] = found
        return found

    def _planned(self, built: Built, problem: Problem, tensors: dict[str, Any]) -> _Launch | None:
        """A kernel's first launch in this thread, or each launch of a family that cannot resize one."""
        a, b = tensors.pop("a"), tensors.pop("b").mT
        like = Operands(problem, a, b, a.new_empty((problem.M, self.columns)), tensors)
        enter_context()
        if self._dim == "M" and (resized := built.family.resizer(built.artifact, like)):
            self._thread.resizers[id(built)] = resized
            return resized(problem.M, a.data_ptr()).launch
        rebindable = built.family.rebindable(built.artifact, like)
        return rebindable.launch if rebindable else None

    def _problem_at(self, rows: int) -> Problem:
        """Without `Problem`'s checks, which would be a tenth of the time that a new size takes."""
        problem = object.__new__(Problem)
        vars(problem).update(vars(self.problem), **{self._dim: rows})
        return problem

    def _out_shape(self, x: Any) -> tuple[int, ...]:
        return (x.shape[-1], self.columns) if self._dim == "K" else (*x.shape[:-1], self.columns)

    def _tensors(self, x: Any, weight: Any, bias: Any, offsets: Any) -> dict[str, Any]:
        """The operands as `matmul` takes them."""
        layout, a = self.problem.layout, x.view(-1, x.shape[-1])
        tensors = {"a": a.T if layout[0] == "c" else a, "b": weight.mT if layout[1] == "c" else weight}
        return tensors | {name: x for name, x in (("bias", bias), ("offsets", offsets)) if x is not None}


def _plan(key: str) -> tuple[Chooser, Options]:
    gemm = _by_key[key]
    return gemm.table.kernel_for, Options(activation=gemm.problem.activation)


def _joined(parts: Sequence[Any]) -> Any:
    """A compiled graph cannot know that its weights have moved apart, and then pays for a copy."""
    whole = stacked(parts)
    return torch.cat(list(parts)) if whole is None else whole


def _call(x: Any, weights: list[Any], biases: list[Any], offsets: Any, key: str, shape: list[int]) -> Any:
    weights, biases = ([each.contiguous() for each in parts] for parts in (weights, biases))
    with torch.no_grad():
        return _by_key[key](x.contiguous(), weights, biases, offsets).contiguous()


_operator = torch.library.custom_op(
    "gemm_workbench::layer",
    _call,
    mutates_args=(),
    schema="(Tensor x, Tensor[] weights, Tensor[] biases, Tensor? offsets, str key, SymInt[] shape)"
    " -> Tensor",
)
_operator.register_fake(lambda x, weights, biases, offsets, key, shape: x.new_empty(shape))
