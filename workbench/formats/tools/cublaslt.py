"""The trace of cuBLASLt, and that of hipBLASLt, which has the same form. Both are column-major by default."""

import re
from functools import lru_cache

from workbench.formats.kinds import NO_SIZES, blas_kind, left_out, with_row_major_output
from workbench.formats.tables import cells
from workbench.formats.tools.logs import LogFormat, LoggedCall, sizes_in
from workbench.model.errors import InputError, one_line

_MATMUL = re.compile(r"\[Trace\]\[(?:cublasLt\w*Matmul|rocblaslt_matmul)\]")
_DESCRIPTOR = re.compile(r"\b(?:[A-D]d|computeD)esc=\[([^\[\]]*)\]")
_POINTER = re.compile(r"=0[xX]\w+")
_BETA = re.compile(r"\bbeta=(\S+)\s+\w")
_TYPE = re.compile(r"([RC])_(\d+)(BF|F|I|U)(?:_(\w+))?")
_TYPE_PREFIXES = {"BF": "bf", "F": "fp", "I": "int", "U": "uint"}
_SMALL_FLOATS = {"E4M3": "fp8", "E4M3_FNUZ": "fp8", "E2M1": "mxfp4"}
_ORDERS = {"ORDER_COL": "c", "ORDER_ROW": "r"}
_FP8_BLOCKS = ("BLK128x128_32F", "VEC128_32F")
"""The scale modes of their A and B in `fp8_block`. Their A is the weights."""


def _call(line: str) -> LoggedCall | None:
    """Other `[Trace]` lines transform a matrix, and `[Api]` lines repeat a call."""
    if not _MATMUL.match(line):
        return None
    if line.count("[Trace]") > 1:
        raise InputError("two calls run into each other")
    descriptors, beta = _DESCRIPTOR.findall(line), _BETA.search(line)
    if len(descriptors) != 5 or beta is None:
        raise InputError("the line is cut short")
    return _described(*descriptors[:4], _POINTER.sub("=", descriptors[4]), beta[1])


@lru_cache(4096)
def _described(*texts: str) -> LoggedCall:
    a, b, c, d, compute = (
        {cells.column_name(name): value for name, value in re.findall(r"(\w+)=(\S*)", text)}
        for text in texts[:5]
    )
    orders = ""
    for matrix, transpose in ((a, "transa"), (b, "transb"), (d, "")):
        if (order := matrix.get("order", "ORDER_COL")) not in _ORDERS:
            return NO_SIZES, left_out(f"no kernel here takes {one_line(order, 40)}"), 1.0
        transposed = compute.get(transpose, "OP_N") != "OP_N"
        orders += "rc"[(_ORDERS[order] == "c") != transposed]
    k = a.get("cols" if compute.get("transa", "OP_N") == "OP_N" else "rows")
    sizes, layout = with_row_major_output(sizes_in(d.get("rows"), d.get("cols"), k), orders)

    given = {
        f"{name}_type": _type(matrix.get("type", ""))
        for name, matrix in zip("abcd", (a, b, c, d), strict=True)
    }
    given["batch"] = d.get("batch", "1")
    modes = compute.get("ascalemode", "SCALAR_32F"), compute.get("bscalemode", "SCALAR_32F")
    if modes == ("VEC32_UE8M0",) * 2 or modes == _FP8_BLOCKS:
        scaled = "fp8_block" if modes == _FP8_BLOCKS else "mxfp8"
        given |= {name: scaled for name in ("a_type", "b_type") if given[name] == "fp8"}
    elif not set(modes) <= {"SCALAR_32F", "OUTER_VEC_32F"}:
        named = one_line(" and ".join(modes), 80)
        return NO_SIZES, left_out(f"no kernel here has the scale modes {named}"), 1.0
    if re.search("FAST_[TX]F32", compute.get("computetype", "")):
        given["compute_type"] = "xf32"

    parts = set(compute.get("epilogue", "").lower().split("_")) - {"epilogue", "default", "ext", ""}
    extras = sorted(part for part in parts if part == "aux" or part.startswith("bgrad"))
    given["bias_vector"] = str("bias" in parts)
    given["activation_type"] = "_".join(sorted(parts - {"bias", *extras})) or "none"
    known_beta = re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?", texts[5])  # One on the device is shown as a pointer.
    kind = blas_kind(given | {"beta": texts[5] if known_beta else "0"})
    fast = compute.get("fastaccumulationflag") == "1" and given["a_type"] == "fp8"
    kind = kind.having(layout=layout, fast_accumulation=fast)
    if extras:
        kind = kind.noting(f"read without the epilogue's extra output ({', '.join(extras).upper()})")
    return sizes, kind if known_beta else kind.noting("read with beta 0, since the log has no value"), 1.0


def _type(name: str) -> str:
    """Turns a name such as R_16BF or R_8F_E4M3 into the usual one."""
    if (found := _TYPE.fullmatch(name)) is None:
        raise InputError(f"the type {one_line(name, 40)!r} is not known")
    domain, bits, letters, encoding = found.groups()
    real = _SMALL_FLOATS.get(encoding, encoding.lower()) if encoding else _TYPE_PREFIXES[letters] + bits
    return real if domain == "R" else f"complex {real}"


TRACE = LogFormat("a trace of cuBLASLt or hipBLASLt", "[Trace][", re.compile(_MATMUL.pattern.encode()), _call)
