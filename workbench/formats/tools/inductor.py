"""What PyTorch's Inductor prints under max-autotune: a block for each GEMM, with its fastest kernels."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from workbench.formats.document import Document, error_at
from workbench.formats.kinds import NO_SIZES, Kind, Sizes, addend_name, kind_of, left_out, type_name
from workbench.formats.tables import cells
from workbench.formats.tables.timings import Knobs, Measurement, Setting, timed
from workbench.formats.tally import Notes
from workbench.formats.tools.benchmarks import NUMBER, TimedGemm
from workbench.formats.tools.logs import sizes_in
from workbench.model.columns import RESERVED
from workbench.model.datatypes import FP8_BLOCK
from workbench.model.errors import InputError
from workbench.model.reading import BASELINE

SIGN = re.compile(rb"AUTOTUNE +\w+\(\d")

_START = re.compile(r"AUTOTUNE +(\w+)\((.*)")
_END = re.compile(r"AUTOTUNE +(?:benchmarking +)?takes")
_ABOUT = re.compile(r"\b(strides|dtypes): *(.*)")
_CHOICE = re.compile(rf"(?<!\S)(\S+)\s+({NUMBER})\s+ms\s+(?:{NUMBER}%|<DIVIDED BY ZERO ERROR>)(.*)")
_PROCESS = re.compile(r"pid=\d+|\[(?:rank|default)\d+\]")
"""What vLLM, Ray and torchrun put before each process's lines."""
_KNOB = re.compile(r"(\w+)=('[^']*'|\([^)]*\)|[^,\s]+),?")
_KNOBS = {"block_m": "tile_m", "block_n": "tile_n", "block_k": "tile_k", "k_split": "split_k"}
_KNOBS |= {"num_stages": "stages", "num_warps": "warps"}
_A_AT = {"mm": 0, "bmm": 0, "int_mm": 0, "scaled_mm": 0, "addmm": 1, "baddbmm": 1}
"""The operations that are read, and the place of A among their inputs."""
_VENDOR = re.compile(r"_?(?:mm|bmm|addmm|bias_addmm|baddbmm|int_mm|scaled_mm(?:_v2)?)(?:_dtype)?")
_NO_STRIDES = "read as rcr, and any addend as a bias, since this PyTorch prints no strides"


@dataclass
class _Block:
    line: int
    operation: str
    inputs: str
    about: dict[str, str] = field(default_factory=dict)
    choices: list[tuple[int, str, str, str]] = field(default_factory=list)
    """Each kernel's line, name, time and knobs."""
    ended: bool = False
    mixed: bool = False
    """Whether another process printed a block for another GEMM into it."""


def timed_gemms(document: Document, notes: Notes) -> Iterator[TimedGemm]:
    for block in _blocks(document, notes):
        try:
            sizes, kind = _gemm(block)
        except InputError as error:
            sizes, kind = NO_SIZES, left_out(str(error))
        if block.mixed:
            kind = left_out("the lines of two GEMMs are mixed; give each process a log of its own")
        found: list[Measurement] = []
        for line, name, time_ms, description in block.choices:
            try:
                reading = timed(time_ms, "the time", 1000, ".")
            except InputError as error:
                raise error_at(document, line, error) from None
            family, kernel, knobs = _kernel(name, description)
            if family == BASELINE and any(each.family == BASELINE for each in found):
                family, kernel, knobs = "inductor", name, {"solution": name}  # The slower of two such calls.
            found.append(Measurement(line, sizes, kind, Setting(), family, kernel, knobs, reading))
        yield TimedGemm(block.line, sizes, kind, found)


def _blocks(document: Document, notes: Notes) -> list[_Block]:
    blocks: list[_Block] = []
    latest: dict[str, _Block] = {}
    has_ends = any(map(_END.search, document.lines()))
    for number, line in enumerate(document.lines(), 1):
        process = tag[0] if (tag := _PROCESS.search(line)) else ""
        block = latest.get(process)
        if start := _START.search(line):
            blocks.append(new := _Block(number, start[1], start[2].strip()))
            if block and has_ends and not block.ended and block.inputs != new.inputs:
                block.mixed = new.mixed = True
            latest[process] = new
        elif choice := " ms" in line and _CHOICE.search(line):
            if block and not block.ended:
                block.choices.append((number, choice[1], choice[2], choice[3].strip()))
            else:
                notes.count(document.origin, number, "left out: a time outside any AUTOTUNE block")
        elif block and not block.ended:
            if about := _ABOUT.search(line):
                block.about.setdefault(about[1], about[2].strip())
            block.ended = bool(_END.search(line))
    return blocks


def _gemm(block: _Block) -> tuple[Sizes, Kind]:
    if (at := _A_AT.get(block.operation)) is None:
        raise InputError(f"the operation {block.operation} is no GEMM that can be tuned")
    inputs, closed, _ = block.inputs.partition(")")
    shapes = [text.strip().split("x") for text in inputs.split(",")]
    if not closed or len(shapes) < at + 2:
        raise InputError("the line is cut short")
    a, b = shapes[at : at + 2]
    if not (len(a) == len(b) and len(a) in (2, 3) and a[-1] == b[-2]):
        raise InputError("the shapes of A and B do not fit each other")
    sizes, batch = sizes_in(a[-2], b[-1], a[-1]), cells.size(a[0], "the batch size") if len(a) == 3 else 1

    # A stride may be an expression, such as 64*s0. It only matters which ones are 0 or 1.
    listed = re.split(r"[\])]\s*,\s*[\[(]", block.about.get("strides", "")[1:-1])
    strides = [[text.strip() for text in each.rstrip(",").split(",")] for each in listed]
    has_strides = len(strides) == len(shapes)
    layout, added = "rcr", ["bias"] * at
    if has_strides:
        layout = f"{'r' if strides[at][-1] == '1' else 'c'}{'c' if strides[at + 1][-2:-1] == ['1'] else 'r'}r"
        added = [_addend(shapes[0], strides[0])] * at

    types = [type_name(name) for name in block.about.get("dtypes", "").split(",")]
    implied = {"int_mm": "int8", "scaled_mm": "fp8"}.get(block.operation, "")
    dtypes = types[at : at + 2] if types[0] else [implied]
    knobs = " ".join(f"{name} {description}" for _, name, _, description in block.choices)
    if block.operation == "scaled_mm":
        dtypes, added = [_scaled(name, shapes, types) for name in dtypes], ["bias"] * (len(shapes) > 4)
    if set(dtypes) == {"fp32"} and "ALLOW_TF32=True" in knobs:
        dtypes = ["tf32"]
    fast = set(dtypes) == {"fp8"} and "USE_FAST_ACCUM=True" in knobs
    output = "int32" if block.operation == "int_mm" else "fp32" if "mm_dtype " in knobs else None
    kind = kind_of(dtypes, output, layout, d_operands=added, batch=batch, fast_accumulation=fast)
    return sizes, kind if has_strides else kind.noting(_NO_STRIDES)


def _addend(shape: list[str], strides: list[str]) -> str:
    """What `addmm` adds. Inductor expands a bias to the output's shape, with a stride of 0."""
    steps = zip(shape, strides, strict=False)
    return addend_name(size not in ("", "1") and stride != "0" for size, stride in steps)


def _scaled(dtype: str, shapes: list[list[str]], types: list[str]) -> str:
    """The datatype of `scaled_mm`'s A or B, which the scales' shapes and types settle."""
    if dtype == "mxfp4":
        raise InputError("the sizes of packed 4-bit operands are not read")
    if any("e8m0" in name for name in types[2:4]):
        return "mxfp8" if dtype == "fp8" else dtype
    scales = [
        sorted(int(size) for size in shape if size.isdecimal() and size != "1") for shape in shapes[2:4]
    ]
    if dtype != "fp8" or all(len(shape) < 2 for shape in scales):
        return dtype
    blocks = sorted(count for size in shapes[1] if (count := -(-int(size) // FP8_BLOCK)) > 1)
    if scales[-1] != blocks:
        raise InputError("no kernel here has scales of these shapes")
    return "fp8_block"


def _kernel(name: str, description: str) -> tuple[str, str, Knobs]:
    """A choice's family, name and knobs. The number that ends its name only counts the compiled kernels."""
    if _VENDOR.fullmatch(name):
        return BASELINE, BASELINE, {}
    knobs: Knobs = {}
    for knob, value in _KNOB.findall(description):
        knob = _KNOBS.get(knob.lower(), knob.lower())
        if knob != "even_k":  # It follows from the shape, so it does not make another kernel.
            knobs[f"own_{knob}" if knob in RESERVED else knob] = cells.knob_value(value.strip("'"), ".")
    solution = " ".join([re.sub(r"_\d+$", "", name), *_KNOB.sub("", description).split()])
    shown = [f"{knob}={value}" for knob, value in knobs.items() if type(value) is int and value]
    return "inductor", "_".join([solution, *sorted(shown)]), {**knobs, "solution": solution}
