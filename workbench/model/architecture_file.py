"""Reading and checking architecture files and `data/matrix_instructions.json`."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from workbench.model.datatypes import DATATYPES
from workbench.model.errors import InputError, one_line, unknown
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
    sets: dict[str, tuple[InstructionRow, ...]] = {}
    for name, entries in table.items():  # An entry is a row, or the name of an earlier set.
        parts = (sets[entry] if isinstance(entry, str) else [parse_row(entry)] for entry in entries)
        sets[name] = tuple(row for part in parts for row in part)
    return sets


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


FieldCheck = Callable[[str, Any], Any]
"""Takes a field's name and what the file says; gives the value to keep, or raises an InputError."""


def read_fields(data: Any) -> dict[str, Any]:
    """The checked contents of an architecture file."""
    return _checked("the file", data, _FIELDS, "field")


def _checked(name: str, data: Any, checks: Mapping[str, FieldCheck], key_word: str) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise _refusal(name, data, f"a map with keys among {', '.join(checks)}")
    for key in data:
        if key not in checks:
            raise unknown(key_word, key, checks)
    return {key: checks[key](key, value) for key, value in data.items()}


def _refusal(name: str, value: Any, accepted: str) -> InputError:
    return InputError(f"{name} cannot be {one_line(json.dumps(value), 60)}; accepted: {accepted}")


def _where(accepted: str, holds: Callable[[Any], bool]) -> FieldCheck:
    def check(name: str, value: Any) -> Any:
        if not holds(value):
            raise _refusal(name, value, accepted)
        return value

    return check


def _one_of(*choices: object) -> FieldCheck:
    spelled = [json.dumps(choice) for choice in choices]
    return _where(", ".join(spelled), lambda value: json.dumps(value) in spelled)


def _or_unknown(check: FieldCheck) -> FieldCheck:
    return lambda name, value: None if value is None else check(name, value)


_text = _where("text", lambda value: isinstance(value, str))
_count = _where("whole numbers from 1", lambda value: type(value) is int and value >= 1)
_size = _where("whole numbers from 0", lambda value: type(value) is int and value >= 0)
_rate = _where("numbers above 0", lambda value: type(value) in (int, float) and 0 < value < math.inf)


def _peaks(name: str, value: Any) -> dict[str, float]:
    elements = {datatype.a.element: _or_unknown(_rate) for datatype in DATATYPES.values()}
    peaks = _checked(name, value, elements, f"{name} key")
    return {element: peak for element, peak in peaks.items() if peak is not None}


def _other_cards(name: str, value: Any) -> dict[str, float]:
    if not isinstance(value, dict):
        raise _refusal(name, value, "a map of a card's name to its bandwidth in TB/s")
    return {card: _rate(f"{name} {card}", tbs) for card, tbs in value.items()}


def _names(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list) or not value:
        raise _refusal(name, value, "a list of the names that drivers report")
    return tuple(_text(name, each) for each in value)


def read_card(value: Any) -> dict[str, Any]:
    """One entry of `cards`, checked."""
    card = _checked("a card", value, {"names": _names} | CARD_FIELDS, "card field")
    if "names" not in card:
        raise InputError('a card needs "names"')
    return card


def _cards(name: str, value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        raise _refusal(name, value, "a list of cards")
    return list(map(read_card, value))


def _instructions(name: str, value: Any) -> tuple[str | InstructionRow, ...]:
    if not isinstance(value, list):
        raise _refusal(name, value, "a list of instruction sets' names and of instructions")
    for entry in value:
        if isinstance(entry, str) and entry not in instruction_sets():
            raise unknown("instruction set", entry, instruction_sets())
    return tuple(entry if isinstance(entry, str) else parse_row(entry) for entry in value)


_PROCESSOR_FIELDS: dict[str, FieldCheck] = {
    "simds": _count,
    "waves_per_simd": _count,
    "registers_per_lane": _count,
    "register_granule": _count,
    "shared_bytes": _count,
    "shared_granule_bytes": _count,
    "reserved_shared_bytes": _size,
    "workgroups": _count,
}

CARD_FIELDS: dict[str, FieldCheck] = {
    "cu_count": _or_unknown(_count),
    "peak_tflops": _peaks,
    "bandwidth_tbs": _or_unknown(_rate),
    "infinity_cache_bytes": _or_unknown(_size),
}
"""The figures that can differ between the cards of one architecture."""

_FIELDS: dict[str, FieldCheck] = {
    "like": _text,
    "vendor": _one_of("amd", "nvidia"),
    "product": _text,
    **CARD_FIELDS,
    "other_cards": _other_cards,
    "cards": _cards,
    "wave_size": _one_of(32, 64, None),
    "shared_bytes": _or_unknown(_count),
    "max_registers": _or_unknown(_count),
    "fp8": _one_of("ocp", "fnuz", None),
    "tma": _one_of(True, False),
    "cus_per_processor": _count,
    "instructions": _instructions,
    "processor": _or_unknown(lambda name, value: _checked(name, value, _PROCESSOR_FIELDS, "processor field")),
}
