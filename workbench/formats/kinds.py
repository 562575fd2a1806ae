"""Translating other tools' words for a GEMM's types, layout, batch and epilogue into a `Kind`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.formats.tables import cells
from workbench.model.columns import GROUPING, PROBLEM
from workbench.model.datatypes import DATATYPES, datatype
from workbench.model.errors import InputError, one_line, unknown
from workbench.model.problem import Problem
from workbench.model.spec import ACTIVATIONS

Sizes = tuple[int, int, int]
NO_SIZES: Sizes = (0, 0, 0)
"""The sizes of a row that is left out."""

GROUPED = "a grouped GEMM needs M to count all its rows, and a column named experts"
EMPTY = "empty, with a size of 0"
COMMENTED = "commented out with #"

_BATCH_COLUMNS = ("b", "batch_size", "batches", "num_batches")
_GROUP_COLUMNS = ("groups", "num_groups", "group_count")
"""Columns that may count the GEMMs of one call, as B does in AITER's tables, or may mean something else."""
TABLE_COLUMNS = (*PROBLEM[3:], "q_dtype_w", "transa", "transb", "bias", *_BATCH_COLUMNS, *_GROUP_COLUMNS)
"""What `table_kind` reads, besides `precision`."""
_EXPERT_COLUMNS = ("num_experts", "num_local_experts", "n_routed_experts", "n_experts")
_TOP_K_COLUMNS = ("top_k", "topk", "num_experts_per_tok", "num_experts_per_token")
MOE_COLUMNS = (*_EXPERT_COLUMNS, *_TOP_K_COLUMNS)
"""Other tools' names for `experts` and `experts_per_token`. In a table of times they also stay knobs."""
BLAS_OPTIONS = (
    *("transA", "transB", "batch_count", "a_type", "b_type", "c_type", "d_type", "precision"),
    *("compute_type", "scaleA", "beta", "activation_type", "bias_vector", "grouped_gemm", "gradient"),
)
BLAS_COLUMNS = tuple(map(cells.column_name, BLAS_OPTIONS))
"""What `blas_kind` reads: hipBLASLt's options, as column names."""

_MX_SCALE_MODE = "3"
_TYPE_SPELLINGS = {
    **dict.fromkeys(["f8", "f8_fnuz", "e4m3", "fp8_e4m3", "float8_e4m3"], "fp8"),
    **dict.fromkeys(["fp4", "f4", "fp4x2", "float4_e2m1fn_x2"], "mxfp4"),
    **dict.fromkeys(["f64", "float64", "double"], "fp64"),
    **dict.fromkeys(["i32", "int"], "int32"),
    "i8": "int8",
    "xf32": "tf32",
}
_ACTIVATION_SPELLINGS = {
    **dict.fromkeys(["none", "identity", "linear", "no", "false"], ""),
    **dict.fromkeys(["gelu_tanh", "gelu_new", "gelu_pytorch_tanh"], "gelu"),
    "swish": "silu",
}
_OTHER_TYPES = re.compile(r"fp64|u?int\d+|.*complex.*|.*e5m2.*|bf[68](_fnuz)?|(mx)?fp?6|nvfp4|b?f\d+_c")
_OTHER_ACTIVATIONS = re.compile(r".*(elu|glu|silu|swish|mish|tanh|sigmoid|softmax|softplus|clamp).*")
"""Real types and activations that no kernel here has. In a table, any other unknown word is a mistake."""


@dataclass(frozen=True, eq=False)
class Kind:
    """All of a GEMM but its M, N and K. A log has many shapes, and few kinds.

    Attributes:
        template: A problem of this kind with placeholder sizes, or None if its rows are left out. A grouped
            one has its real M, which its routing depends on.
        note: Why they are left out, or how they differ from the source's. It continues "3 rows".
        differences: What the source has and the template cannot express, as knobs for a result to keep.
        released_differences: The same as release 0.1 had them, which identify the runs that it imported.
        grouping: `Problem`'s options for a grouped GEMM, which `checked` applies once it knows M.
    """

    template: Problem | None
    note: str = ""
    differences: Mapping[str, str] = field(default_factory=dict)
    released_differences: Mapping[str, str] = field(default_factory=dict)
    grouping: Mapping[str, Any] = field(default_factory=dict)

    def having(self, **options: Any) -> "Kind":
        """This kind with some of `Problem`'s options replaced."""
        return replace(self, template=self.template and replace(self.template, **options))

    def noting(self, note: str, **differences: str) -> "Kind":
        if self.template is None:
            return self
        note = ", and ".join(filter(None, [self.note, note]))
        return replace(self, note=note, differences={**self.differences, **differences})

    def checked(self, sizes: Sizes) -> "Kind":
        """This kind, unless it refuses the sizes: swiglu refuses an odd N, and a routing another M."""
        if sizes[1] % 2 and self.template and self.template.activation:
            replace(self.template, N=sizes[1])
        return self.having(M=sizes[0], **self.grouping) if self.grouping else self

    def with_activation(self, word: str) -> "Kind":
        if (name := _activation_name(word)) in ("", *ACTIVATIONS):
            return self.having(activation=name)
        return self.noting(f"read without the activation {one_line(word, 40)}", activation=word)


def left_out(why: str) -> Kind:
    return Kind(None, f"left out: {why}")


def type_name(text: str) -> str:
    """Our name for a type if we have the type, else its usual name."""
    name = text.strip().lower().removeprefix("torch.").removesuffix("_r")
    name = _TYPE_SPELLINGS.get(name, name)
    try:
        return datatype(name).name
    except InputError:
        return name


def _is_type(text: str) -> bool:
    return (name := type_name(text)) in (*DATATYPES, "tf32") or bool(_OTHER_TYPES.fullmatch(name))


def _activation_name(word: str) -> str:
    return _ACTIVATION_SPELLINGS.get(word.lower(), word.lower())


def kind_of(inputs: Iterable[str | None], output: str | None, layout: str, **options: Any) -> Kind:
    """The kind with these types of A and B, and of C, in any tool's spelling. `options` are `Problem`'s."""
    names = list(dict.fromkeys(type_name(name) for name in inputs if name))
    if len(names) > 1:
        return left_out(f"no kernel here multiplies {names[0]} by {names[1]}")
    dtype = "fp32" if names == ["tf32"] else names[0] if names else None
    if dtype is not None and dtype not in DATATYPES:
        return left_out(f"no kernel here takes {dtype}")
    kind = Kind(Problem(2, 2, 2, dtype, layout, **options))
    if names == ["tf32"]:
        kind = kind.noting("read as fp32, since no kernel here computes in tf32", math="tf32")
    written = type_name(output) if output else None
    if written in (None, *(DATATYPES[dtype].all_outputs if dtype else DATATYPES)):
        kind = kind.having(out_dtype=written)
    else:
        instead = DATATYPES[dtype].outputs[0] if dtype else "the default"
        note = f"read with {instead} output, since no {dtype or 'such'} kernel here writes {written}"
        kind = kind.noting(note, writes=str(written))
    opted = {"writes": written} if dtype and written and written in DATATYPES[dtype].opt_in_outputs else {}
    return replace(kind, released_differences={**kind.differences, **opted})


def table_kind(given: Mapping[str, str]) -> Kind:
    """The kind of a table's row, from those of its TABLE_COLUMNS that are not blank."""
    texts = {name: given.get(name, "") for name in (*_GROUP_COLUMNS, *_BATCH_COLUMNS)}
    counts = {name: cells.whole_number(x, name) for name, x in texts.items() if re.fullmatch(r"[\d.,]+", x)}
    batch, note = cells.size(given.get("batch", str(max([1, *counts.values()]))), "batch"), ""
    for name in (name for name, count in counts.items() if count > 1):
        advice = f"If the column {name!r} means something else, rename it"
        if name in _GROUP_COLUMNS or counts[name] != batch:
            return left_out(f"{GROUPED if name in _GROUP_COLUMNS else 'it has two batch sizes'}. {advice}")
        note = f"read as batched. {advice}"
    return with_grouping(with_epilogue(_typed_kind(given).having(batch=batch).noting(note), given), given)


def with_grouping(kind: Kind, given: Mapping[str, str]) -> Kind:
    """Applies a row's `experts`, `experts_per_token` and `routing`. No experts, or one, is a dense GEMM.

    Only a column named `experts` makes a GEMM grouped. Release 0.1 read tables with MOE_COLUMNS as dense,
    and their M often counts tokens.
    """
    above_one = [name for name in MOE_COLUMNS if _is_above_one(given.get(name, ""))]
    counts = {name: cells.whole_number(given.get(name, "1"), name) for name in GROUPING[:2]}
    if counts["experts"] not in (0, 1):
        top_k = next((name for name in above_one if name in _TOP_K_COLUMNS), None)
        if top_k and "experts_per_token" not in given:
            counts["experts_per_token"] = cells.whole_number(given[top_k], top_k)
            kind = kind.noting(f"read with {top_k!r} as experts_per_token, and M as tokens x {top_k}")
        return replace(kind, grouping=counts | {"routing": given.get("routing")})
    if above_one and "experts" not in given:
        return kind.noting(
            f"read as dense, without {' and '.join(map(repr, above_one))}. For grouped GEMMs, give columns "
            "named experts and experts_per_token, and M as tokens x experts_per_token"
        )
    routed = counts["experts_per_token"] > 1 or "routing" in given
    return kind.noting("read as dense, with no number above 1 under 'experts'") if routed else kind


def _is_above_one(text: str) -> bool:
    return bool(re.fullmatch(r"\d{1,9}(\.0*)?", text)) and float(text) > 1


def with_epilogue(kind: Kind, given: Mapping[str, str]) -> Kind:
    """Applies a row's `accumulate` and `activation`. In some tables, columns of these names hold a type."""
    if _is_type(accumulate := given.get("accumulate", "false")):
        kind = kind.noting("with a type under 'accumulate', read as not accumulating", accumulate=accumulate)
    elif cells.truth(accumulate, "accumulate"):
        kind = kind.having(accumulate=True)
    name = _activation_name(word := given.get("activation", ""))
    if not (name in ("", *ACTIVATIONS) or _OTHER_ACTIVATIONS.fullmatch(name) or _is_type(name)):
        raise unknown("activation", one_line(word, 40), ACTIVATIONS)
    return kind.with_activation(word) if name else kind


def _typed_kind(given: Mapping[str, str]) -> Kind:
    """A row's types, layout and D operands. People type these, so a word that names no type is an error."""
    layout = "rcr"
    if "transa" in given or "transb" in given:
        layout = "".join("rc"[cells.truth(given.get(name, "n"), name)] for name in ("transa", "transb")) + "r"
    bias, fast = (cells.truth(given.get(name, "false"), name) for name in ("bias", "fast_accumulation"))
    added = [name.strip().lower() for name in given.get("d_operands", "").split("+") if name.strip()]
    quantized, precision = given.get("q_dtype_w"), given.get("precision", "")
    dtype = quantized or given.get("dtype") or (precision if _is_type(precision) else None)
    output = given.get("out_dtype", given.get("dtype") if quantized else None)  # As in AITER's tables.
    for column, name in (("dtype", dtype), ("out_dtype", output)):
        if name and not _is_type(name):
            raise unknown(column, type_name(name), DATATYPES)
    layout = given.get("layout", layout)
    kind = kind_of([dtype], output, layout, d_operands=added + ["bias"] * bias, fast_accumulation=fast)
    if precision and not dtype:  # Such as Triton's "ieee".
        return kind.noting("with a precision that names no datatype, left unset")
    return kind


def blas_kind(given: Mapping[str, str]) -> Kind:
    """The kind of a BLAS call, D = activation(A x B + beta * C + bias), from its BLAS_COLUMNS."""
    grouped, bias, gradient = (
        cells.truth(given.get(name, "0"), name) for name in ("grouped_gemm", "bias_vector", "gradient")
    )
    if grouped:
        return left_out(GROUPED)
    default = given.get("precision") or given.get("a_type") or ""
    inputs = [type_name(given.get(name, default)) for name in ("b_type", "a_type")]
    if (scales := given.get("scalea", "0")) == _MX_SCALE_MODE:
        inputs = ["mxfp8" if name == "fp8" else name for name in inputs]
    elif scales.isdecimal() and scales not in ("0", "1", "2"):
        return left_out(f"no kernel here has hipBLASLt's scale mode {scales}")
    if "xf32" in given.get("compute_type", "") and inputs == ["fp32"] * 2:
        inputs = ["tf32"]
    output = given.get("d_type") or given.get("c_type") or given.get("precision")
    layout = blas_layout(given.get("transa", "N"), given.get("transb", "N"))
    batch, added = cells.size(given.get("batch", "1"), "batch_count"), ["bias"] * bias
    kind = kind_of(inputs, output, layout, d_operands=added, batch=batch)

    released = dict(kind.released_differences)
    if (activation := given.get("activation_type", "none").lower()) != "none":
        released["activation"] = activation
        kind = kind.with_activation(f"gradient of {activation}" if gradient else activation)
    if beta := cells.number(given.get("beta", "0"), "beta", "."):
        released["adds"] = "beta times C"
        if beta != 1 or given.get("c_type", output) != output:
            kind = kind.noting("read without beta times C", adds="beta times C")
        elif activation == "none":
            kind = kind.having(accumulate=True)
        else:  # BLAS adds C before the activation, as we add a residual. We would accumulate after it.
            kind = kind.having(d_operands=[*added, "residual"])
    return replace(kind, released_differences=released)


def with_row_major_output(sizes: Sizes, orders: str) -> tuple[Sizes, str]:
    """The sizes and the layout of a GEMM whose A, B and C have these `orders`, each r or c.

    A column-major C is the row-major transpose, which is B transposed times A transposed.
    """
    if orders[2] == "r":
        return sizes, orders
    other = {"r": "c", "c": "r"}
    return (sizes[1], sizes[0], sizes[2]), f"{other[orders[1]]}{other[orders[0]]}r"


def blas_layout(trans_a: str, trans_b: str) -> str:
    """BLAS is column-major, so it computes our C transposed: its A is our B, and its m our N."""
    letters = {"n": "r", "t": "c", "c": "c"}
    for flag in (trans_a, trans_b):
        if flag.lower() not in letters:
            raise InputError(f"a transpose cannot be {flag!r}; accepted: N, T")
    return f"{letters[trans_b.lower()]}{letters[trans_a.lower()]}r"


def addend_name(varies: Iterable[bool]) -> str:
    """Which D operand `addmm`'s addend is, from whether it varies along each of its axes."""
    along_m, along_n = [False, False, *varies][-2:]
    return "bias" if not along_m else "residual" if along_n else "row_bias"
