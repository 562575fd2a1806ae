"""The rows of `data/matrix_instructions.json`. An architecture's file names sets of them, or adds its own."""

import json
import re
from dataclasses import dataclass
from functools import cache

from workbench.model.errors import InputError, unknown
from workbench.model.paths import bundled

KINDS = ("mfma", "wmma", "mma", "wgmma", "tcgen05")

INPUTS = ("fp32", "fp16", "bf16", "fp8", "bf8", "int8", "mxfp8", "mxbf8", "mxfp4")
"""fp8 is E4M3 and bf8 is E5M2. The mx types bring one scale for each 32 elements of K."""

_KEYS = ("kind", "inputs", "shape", "mnemonic")
_SIZE = r"([1-9]\d{0,3})"
_SHAPE = re.compile(rf"{_SIZE}x{_SIZE}(?::{_SIZE}:{_SIZE})?x{_SIZE}")


@dataclass(frozen=True)
class InstructionRow:
    """Instructions that differ only in N and in which of `inputs` A and B are."""

    kind: str
    inputs: tuple[str, ...]
    m: int
    n: range
    k: int
    mnemonic: str
    """With {a}, {b} and {n} where it depends on those."""


@cache
def instruction_sets() -> dict[str, tuple[InstructionRow, ...]]:
    table = json.loads(bundled("data", "matrix_instructions.json").read_bytes())
    return {name: tuple(map(parse_row, rows)) for name, rows in table.items()}


def parse_row(row: object) -> InstructionRow:
    if not isinstance(row, dict) or set(row) != set(_KEYS):
        raise InputError(f"an instruction is a map of {', '.join(_KEYS)}, not {json.dumps(row)}")
    if row["kind"] not in KINDS:
        raise unknown("instruction kind", row["kind"], KINDS)
    inputs = row["inputs"] if isinstance(row["inputs"], list) and row["inputs"] else [row["inputs"]]
    for name in inputs:
        if name not in INPUTS:
            raise unknown("instruction input", name, INPUTS)
    shape = _SHAPE.fullmatch(str(row["shape"]))
    if shape is None or int(shape[3] or shape[2]) < int(shape[2]):
        raise InputError(f"shape cannot be {row['shape']!r}; accepted: MxNxK, where N can be first:last:step")
    if not isinstance(row["mnemonic"], str) or not row["mnemonic"].strip():
        raise InputError(f"mnemonic cannot be {row['mnemonic']!r}; accepted: text")
    m, first, last, step, k = shape.groups()
    n = range(int(first), int(last or first) + 1, int(step or 1))
    return InstructionRow(row["kind"], tuple(inputs), int(m), n, int(k), row["mnemonic"])
