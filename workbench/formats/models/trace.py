"""The GEMMs in a trace of PyTorch's profiler, as `export_chrome_trace` writes it."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.formats.document import TRACE_SIGN, Document
from workbench.formats.kinds import NO_SIZES, Kind, Sizes, left_out
from workbench.formats.models.operators import PRODUCTS, Operand, OperatorCall, gemm_of
from workbench.formats.tally import Tally
from workbench.model.errors import InputError, one_line

_SCALED = ("scale_a", "scale_b")
_ARGUMENTS = {
    "_scaled_mm": (*_SCALED, "bias", "scale_result", "out_dtype", "use_fast_accum"),
    "_grouped_mm": ("offs", "bias", "out_dtype"),
    "_scaled_grouped_mm": (*_SCALED, "offs", "bias", "scale_result", "out_dtype", "use_fast_accum"),
    "_addmm_activation": ("beta", "alpha", "use_gelu"),
    **dict.fromkeys(["addmm", "baddbmm", "addbmm", "addmv"], ("beta", "alpha")),
    **dict.fromkeys(["mm", "bmm", "mv", "_int_mm"], ()),
}
"""The names of the arguments after B, which a trace gives only by position."""
_OPAQUE = re.compile(
    r"aten::_scaled_dot_product_(?!attention_math)|aten::convolution|_mm_v2$|_weight_int\dpack_mm"
)
"""Operators that multiply matrices in a way that a trace does not describe."""
_SCALAR_TYPES = {"5": "fp16", "6": "fp32", "15": "bf16"}
_C_TYPES = {"signed char": "int8", "unsigned char": "uint8"}


def is_trace(document: Document) -> bool:
    return document.is_json() and TRACE_SIGN in document.data


def read_trace(document: Document, tally: Tally) -> None:
    origin = document.origin
    tally.notes.units[origin] = "call"
    try:
        events = list(_outermost(json.loads(document.data, strict=False)["traceEvents"]))
        products = [event for event in events if _name(event) in _ARGUMENTS]
        if products and not any("Input Dims" in event.get("args", ()) for event in products):
            raise InputError(f"{origin} is a trace with no shapes; profile with record_shapes=True")
        for event in events:
            sizes, kind = NO_SIZES, left_out(f"{event['name']} is not a plain GEMM")
            if _name(event) in _ARGUMENTS:
                sizes, kind = _gemm(event)
            tally.add(origin, 0, sizes, kind, 1.0)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = one_line(f"{type(error).__name__}: {error}", 120)
        raise InputError(f"{origin} is a damaged or unfinished profiler trace ({cause})") from None
    if not products:
        tally.notes.say(origin, "it has no matrix product of PyTorch's; profile the CPU's activity too")


def _name(event: Mapping[str, Any]) -> str:
    return event["name"].removeprefix("aten::").removesuffix("_")


def _outermost(events: list[Any]) -> Iterator[Mapping[str, Any]]:
    """The products that no other product called. On a CPU, one bmm may run an addmm for each matrix."""
    operators = (event for event in events if event.get("cat") in ("cpu_op", "Operator"))
    wanted = [event for event in operators if _name(event) in _ARGUMENTS or _OPAQUE.search(event["name"])]
    busy_until: dict[tuple[Any, Any], float] = {}
    for event in sorted(wanted, key=lambda each: (each.get("ts", 0), -each.get("dur", 0))):
        thread, start = (event.get("pid"), event.get("tid")), event.get("ts", 0)
        if start >= busy_until.get(thread, -math.inf):
            busy_until[thread] = start + event.get("dur", 0)
            yield event


def _gemm(event: Mapping[str, Any]) -> tuple[Sizes, Kind]:
    name, args = _name(event), event.get("args", {})
    if not (dims := args.get("Input Dims")):
        return NO_SIZES, left_out("the trace has no shapes for it")
    count, types = PRODUCTS[name] + 2, args["Input type"]
    strides = args.get("Input Strides") or _as_in_a_linear_layer(dims, count - 1)
    written = args.get("Concrete Inputs") or [""] * len(dims)
    values = list(map(_argument, dims, strides, types, written))
    if not all(isinstance(each, Operand) for each in values[:count]):
        return NO_SIZES, left_out("the trace has no shapes for it")
    rest, names = values[count:], _ARGUMENTS[name]
    # The overloads that take out_dtype have it right after B.
    if sum(not isinstance(each, Operand) for each in rest) > len(names):
        names = ("out_dtype", *names)
    given = {key: value for key, value in zip(names, rest, strict=False) if value is not None}
    given |= {"beta": float(given.get("beta", 1))}
    given |= {key: given.get(key) == "True" for key in ("use_gelu", "use_fast_accum")}
    output = "int32" if name == "_int_mm" else "bf16" if "scaled_grouped" in name else values[count - 1].dtype
    output = _SCALAR_TYPES.get(given.get("out_dtype", ""), output)
    sizes, kind = gemm_of(OperatorCall(name, values[:count], given, output, event["name"].endswith("_")))
    if "Input Strides" not in args:
        kind = kind.noting("read in the layout rcr, since the trace has no strides")
    return sizes, kind


def _argument(dims: Any, strides: Any, c_type: str, written: str) -> Any:
    """A tensor as an `Operand`, a scalar as its text, and None for an argument that was not given."""
    if c_type in ("", "Scalar", "ScalarList"):
        return written or None
    dtype = _C_TYPES.get(c_type, c_type.removeprefix("c10::").lower())
    return Operand(tuple(map(int, dims)), tuple(map(int, strides)), dtype)


def _as_in_a_linear_layer(dims: list[Any], b_position: int) -> list[list[int]]:
    """Strides for a trace that has none: B is column-major, and all else row-major."""
    strides = [[math.prod(shape[axis + 1 :]) for axis in range(len(shape))] for shape in dims]
    if len(dims[b_position]) > 1:
        strides[b_position][-2:] = [1, dims[b_position][-2]]
    return strides
