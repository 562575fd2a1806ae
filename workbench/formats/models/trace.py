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
from workbench.model.errors import InputError, counted, one_line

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
_OURS = {
    "kernel": re.compile(r"gemm$|(?:void )?instance::gemm\("),
    "cpu_op": re.compile(r"gemm_workbench::"),
    "python_function": re.compile(r".*workbench/runtime/layer_gemm\.py.*: launch$"),
}
"""For each category of event, the names that show a call of one of the workbench's kernels."""
_GRAPH_LAUNCH = re.compile(r"(?:cuda|cu|hip)GraphLaunch")
_UNACCELERATED = "profile the model before accelerate, or use record_gemms, which sees through it"
_OPERATORS = ("cpu_op", "Operator")
"""The category of an operator's event, today and in older versions of PyTorch."""
_SCALAR_TYPES = {"5": "fp16", "6": "fp32", "15": "bf16"}
_C_TYPES = {"signed char": "int8", "unsigned char": "uint8"}


def is_trace(document: Document) -> bool:
    return document.is_json() and TRACE_SIGN in document.data


def read_trace(document: Document, tally: Tally) -> None:
    origin = document.origin
    tally.notes.units[origin] = "call"
    try:
        every = json.loads(document.data, strict=False)["traceEvents"]
        events = list(_outermost(every))
        products = [event for event in events if _name(event) in _ARGUMENTS]
        if products and not any("Input Dims" in event.get("args", ()) for event in products):
            raise InputError(f"{origin} is a trace with no shapes; profile with record_shapes=True")
        for event in events:
            sizes, kind = NO_SIZES, left_out(f"{event['name']} is not a plain GEMM")
            if _name(event) in _ARGUMENTS:
                sizes, kind = _gemm(event)
            tally.add(origin, 0, sizes, kind, 1.0)
        hidden = list(_signs_of_hidden_gemms(every, events, len(products)))
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = one_line(f"{type(error).__name__}: {error}", 120)
        raise InputError(f"{origin} is a damaged or unfinished profiler trace ({cause})") from None
    if not products and not hidden:
        had_operators = any(event.get("cat") in _OPERATORS for event in every)
        hidden = [
            "it has no matrix product of PyTorch's; "
            + (
                f"if it is of an accelerated model, {_UNACCELERATED}"
                if had_operators
                else "profile the CPU's activity too"
            )
        ]
    for note in hidden:
        tally.notes.say(origin, note)


def _signs_of_hidden_gemms(every: list[Any], read: list[Any], products: int) -> Iterator[str]:
    """Notes on GEMMs that ran as no operator of PyTorch's, so that the trace does not have their shapes."""
    names = {(event.get("cat"), str(event.get("name"))) for event in every}
    attentions = sum(
        "scaled_dot_product" in event["name"] and "backward" not in event["name"] for event in read
    )
    if any(category in _OURS and _OURS[category].match(name) for category, name in names):
        yield f"the GEMMs that the workbench's kernels ran in it are left out; {_UNACCELERATED}"
    elif products < 2 * attentions:  # An attention layer has a projection before it, and one after.
        yield (
            f"it has {counted(attentions, 'call')} of attention and only "
            f"{counted(products, 'matrix product')}, so GEMMs may be missing; "
            f"if it is of an accelerated model, {_UNACCELERATED}"
        )
    if any(_GRAPH_LAUNCH.match(name) for _, name in names):
        yield "the GEMMs in the graphs that it replays are left out; profile the model without graphs"


def _name(event: Mapping[str, Any]) -> str:
    return event["name"].removeprefix("aten::").removesuffix("_")


def _outermost(events: list[Any]) -> Iterator[Mapping[str, Any]]:
    """The products that no other product called. On a CPU, one bmm may run an addmm for each matrix."""
    operators = (event for event in events if event.get("cat") in _OPERATORS)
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
