"""Recording the GEMMs that PyTorch runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from workbench.formats.kinds import NO_SIZES, Kind, Sizes, left_out
from workbench.formats.models.operators import HIDING, PRODUCTS, Operand, OperatorCall, gemm_of
from workbench.formats.tally import Notes, Problems, Tally, warn_of
from workbench.model.errors import ToolchainError


@contextmanager
def record_gemms() -> Iterator[Problems]:
    """Records the GEMMs that PyTorch runs in the block, backward passes included, without changing them.

        with workbench.record_gemms() as problems:
            model(tokens)

    When the block ends, the list holds each problem once, with its number of calls as its weight. A grouped
    GEMM keeps the rows of each expert as its `routing`. The list's `notes` count what was left out, such as
    fused attention.
    """
    if find_spec("torch") is None:
        raise ToolchainError("record_gemms needs PyTorch: pip install torch")
    from workbench.formats.models.dispatch_mode import Watcher

    problems, tally = Problems(), Tally(Notes("call"))

    def count(*seen: Any) -> None:
        if call := _call(*seen):
            tally.add("record_gemms", 0, *call, 1.0)

    try:
        with Watcher(count):
            yield problems
    finally:
        found = tally.problems()
        problems[:], problems.notes = found, found.notes
    warn_of(problems.notes, stacklevel=4)


def _call(operator: Any, args: Any, kwargs: Any, result: Any) -> tuple[Sizes, Kind] | None:
    """The GEMM that an operator ran, or None if it ran none."""
    name = operator.__name__.partition(".")[0].removesuffix("_")
    if (operator.namespace, name) == ("transformers", "grouped_mm_fallback"):
        name = "_grouped_mm"  # It has the same arguments, for devices that lack PyTorch's.
    elif operator.namespace != "aten" or name not in PRODUCTS:
        hidden = HIDING.search(name) and "upsample" not in name
        return (NO_SIZES, left_out(f"{operator.namespace}.{name} is not a plain GEMM")) if hidden else None
    given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    tensors = args[: PRODUCTS[name] + 2]
    if any(str(tensor.layout) != "torch.strided" or tensor.is_nested for tensor in tensors):
        return NO_SIZES, left_out("sparse or nested")
    if (scales := given.get("scale_b")) is not None:
        given["scale_b"] = _operand(scales[0] if isinstance(scales, list | tuple) else scales)
    if (offsets := given.get("offs")) is not None and _can_be_read(offsets):
        given["offs"] = offsets.tolist()
    return gemm_of(
        OperatorCall(name, list(map(_operand, tensors)), given, str(result.dtype), result is args[0])
    )


def _operand(tensor: Any) -> Operand:
    return Operand(tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride())), str(tensor.dtype))


def _can_be_read(tensor: Any) -> bool:
    """A meta or fake tensor has no values, and a copy to the host would break the capture of a graph."""
    import torch

    if tensor.is_meta or type(tensor) is not torch.Tensor:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
