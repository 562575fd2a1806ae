"""The GEMM that a call of one of PyTorch's operators runs, whether it was seen live or in a trace."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from workbench.formats.kinds import EMPTY, NO_SIZES, Kind, Sizes, addend_name, kind_of, left_out, type_name
from workbench.model.routing import group_slices

PRODUCTS = {
    **dict.fromkeys(["mm", "bmm", "mv", "_int_mm", "_scaled_mm", "_scaled_mm_v2"], 0),
    **dict.fromkeys(["_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"], 0),
    **dict.fromkeys(["addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"], 1),
}
"""The position of A among each operator's arguments. B follows A, and an addend may precede it."""
HIDING = re.compile(r"attention|transformer|convolution|rnn|lstm|gru|linear|gemm|matmul|_mm|moe")
"""Operators that may multiply matrices inside, where the dispatcher does not see it."""


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class OperatorCall:
    name: str
    """A key of `PRODUCTS`."""
    operands: Sequence[Operand]
    """The addend if the operator has one, then A and B."""
    given: Mapping[str, Any]
    """Further arguments by name. Tensors are `Operand`s, but `offs` is a list if its values are known."""
    out_dtype: str
    in_place: bool = False
    """Whether the result overwrites the addend."""


def gemm_of(call: OperatorCall) -> tuple[Sizes, Kind]:
    name, given = call.name, call.given
    a, b = call.operands[PRODUCTS[name] :]
    if 0 in (*a.shape, *b.shape):
        return NO_SIZES, left_out(EMPTY)
    batch = a.shape[0] if len(a.shape) == 3 else 1
    if name == "addbmm" and batch > 1:
        return NO_SIZES, left_out("aten.addbmm sums over its batch")
    if given.get("offs") is not None and (len(a.shape), len(b.shape)) != (2, 3):
        return NO_SIZES, left_out("no kernel here groups a GEMM along K or N, as a weight gradient does")
    (m, k), n = a.shape[-2:], b.shape[-1] if len(b.shape) > 1 else 1
    # A single row or column lies both ways at once, and then counts as a linear layer's.
    a_order = "c" if min(m, k) > 1 and _is_column_major(a) else "r"
    b_order = "c" if min(n, k) == 1 or _is_column_major(b) else "r"
    columns = n * math.prod(b.shape[:-2])
    inputs = tuple(_input_type(operand, given.get("scale_b"), columns) for operand in (a, b))
    options: dict[str, Any] = {"batch": batch, "d_operands": ("bias",) * (given.get("bias") is not None)}
    if PRODUCTS[name] and (beta := given.get("beta", 1)) != 0:
        if name != "_addmm_activation" and call.in_place and beta == 1:
            options["accumulate"] = True
        else:
            options["d_operands"] = ("row_bias",) if len(b.shape) == 1 else (_addend(call.operands[0]),)
    if name == "_addmm_activation":
        options["activation"] = "gelu" if given.get("use_gelu") else "relu"
    options["fast_accumulation"] = bool(given.get("use_fast_accum")) and inputs[0] == "fp8"
    shared = batch > 1 and 0 in (a.strides[0], b.strides[0])
    sizes = m, n, k * (2 if inputs[0] == "mxfp4" else 1)  # Two elements to a byte.
    kind = _kind(inputs, call.out_dtype, f"{a_order}{b_order}r", shared, **options)
    return (sizes, kind) if given.get("offs") is None else _grouped(sizes, kind, b.shape[0], given["offs"])


def _grouped(sizes: Sizes, kind: Kind, experts: int, offsets: Any) -> tuple[Sizes, Kind]:
    if not isinstance(offsets, list):
        note = "read with a skewed routing, since each expert's rows are not known"
        return sizes, kind.having(M=sizes[0], experts=experts).noting(note)
    rows = [each.stop - each.start for each in group_slices(offsets, sizes[0])]
    if not (m := sum(rows)):  # Rows past the last offset belong to no expert.
        return NO_SIZES, left_out(EMPTY)
    return (m, *sizes[1:]), kind.having(M=m, experts=experts, routing=rows)


@cache
def _kind(inputs: tuple[str, ...], output: str, layout: str, shared: bool, **options: Any) -> Kind:
    note = "read with an A and a B for each GEMM of the batch, though one of them is shared"
    return kind_of(inputs, output, layout, **options).noting(note * shared)


def _is_column_major(operand: Operand) -> bool:
    return operand.strides[-2] == 1 and operand.strides[-1] != 1


def _input_type(operand: Operand, scales: Operand | None, columns: int) -> str:
    """An operand's datatype. B's scales tell apart the datatypes that share an element type."""
    name = type_name(operand.dtype)
    if scales is None:
        return name
    if "e8m0" in scales.dtype:
        return "mxfp8" if name == "fp8" else name
    if name == "mxfp4":
        return "nvfp4"
    return "fp8_block" if name == "fp8" and math.prod(scales.shape) not in (1, columns) else name


def _addend(tensor: Operand) -> str:
    steps = zip(tensor.shape, tensor.strides, strict=True)
    return addend_name(size > 1 and stride != 0 for size, stride in steps)
