"""The baseline of a grouped GEMM: `torch._grouped_mm` on a GPU, and a dense GEMM for each expert on a CPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from workbench.families.base import Launch
from workbench.model.spec import Activation
from workbench.numerics.arrays import Array, Operands, TorchArrays
from workbench.numerics.decode import decoded_as, parts_of


class EachExpert:
    """Launches a dense GEMM for each expert that has rows. It binds them once for each routing."""

    def __init__(self, operands: Operands, bind_dense: Callable[[Operands], Launch]) -> None:
        self._operands, self._bind_dense = operands, bind_dense
        self._bound: dict[bytes, list[Launch]] = {}
        self._launches()

    def __call__(self) -> None:
        for launch in self._launches():
            launch()

    def finish(self) -> None:
        for launch in self._launches():
            getattr(launch, "finish", lambda: None)()

    def _launches(self) -> list[Launch]:
        if (routing := self._operands.extras["offsets"].tobytes()) not in self._bound:
            self._bound[routing] = [self._bind_dense(dense) for _, dense in self._operands.each_group()]
        return self._bound[routing]


@dataclass(frozen=True)
class _Returning:
    """Times a call that returns a new tensor, as `torch._grouped_mm` does. A copy into C would be unfair.

    Each captured graph has a result of its own, so `finish` makes the same call again to fill C, untimed.
    """

    timed: Callable[[], Array]
    store: Callable[[Array], object]

    def __call__(self) -> None:
        self.timed()

    def finish(self) -> None:
        self.store(self.timed())


def bind_grouped_mm(operands: Operands, refusable: Callable[[Launch], Launch]) -> Launch:
    """`torch._grouped_mm`, then one PyTorch operator for each step of the epilogue.

    Quantised operands are decoded to bf16 beforehand, and only their product is timed: it is a reference.
    """
    import torch

    spec, tensors, out = operands.problem.spec, operands.by_name(), operands.out
    a, b, wider = operands.a, operands.b, {}
    if spec.reference_only:
        arrays = TorchArrays(str(out.device))
        a = decoded_as("bf16", spec.a, parts_of(tensors, "a", None), arrays)[0]
        b = decoded_as("bf16", spec.b, parts_of(tensors, "b", slice(None)), arrays)
    elif spec.out_dtype != spec.dtype:
        wider = {"out_dtype": out.dtype}
    product = refusable(partial(torch._grouped_mm, a, b.mT, tensors["offsets"], **wider))
    epilogue = partial(grouped_epilogue, tensors=tensors, activation=spec.epilogue.definition)
    store = out.add_ if spec.epilogue.accumulate else out.copy_
    if spec.reference_only:
        return _Returning(product, lambda x: store(epilogue(x)))
    if spec.epilogue.accumulate:
        return lambda: store(epilogue(product()))
    return _Returning(lambda: epilogue(product()), store)


def grouped_epilogue(product: Array, tensors: Mapping[str, Array], activation: Activation | None) -> Array:
    """Adds the D operands among `tensors` to a grouped product, and applies the activation."""
    import torch

    if "bias" in tensors:
        product = product + tensors["bias"][expert_of_each_row(tensors["offsets"], len(product))]
    if "row_bias" in tensors:
        product = product + tensors["row_bias"][:, None]
    if "residual" in tensors:
        product = product + tensors["residual"]
    if activation is None:
        return product
    function = getattr(torch.nn.functional, activation.function)
    if not activation.gated:
        return function(product)
    gate, up = product.chunk(2, dim=-1)
    return function(gate) * up


def expert_of_each_row(ends: Array, m: int) -> Array:
    """Found on the device, from ends that never fall. Rows past the last end get the last expert."""
    import torch

    rows = torch.arange(m, device=ends.device, dtype=ends.dtype)
    return torch.searchsorted(ends[:-1], rows, right=True)
