"""Shapes in a plain table: CSV, TSV or pasted text, with columns M, N and K in any case and order."""

import csv
import re
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.model.errors import InputError
from workbench.model.problem import Problem

_DELIMITERS = ",\t;| "
_GROUPED = re.compile(r"[1-9]\d{0,2}([, '_\u00a0\u202f]\d{3})+(\.0*)?")
_WHOLE = re.compile(r"[+-]?\d{1,18}(\.0{0,2})?")
_AMBIGUOUS = re.compile(r"\d{1,3}(\.\d{3})+")
_TRUTH = {
    "true": True,
    "yes": True,
    "1": True,
    "1.0": True,
    "false": False,
    "no": False,
    "0": False,
    "0.0": False,
}
_TOTALS = ("total", "totals", "grand total", "subtotal", "sum")
_SPELLINGS = {"outdtype": "out_dtype", "count": "weight", "call_count": "weight", "batch_count": "batch"}


def read_table(text: str, origin: str) -> list[Problem] | None:
    """None if no line is a header with M, N and K."""
    lines = text.split("\n")
    for start, line in enumerate(lines[:100]):
        for delimiter in _DELIMITERS:
            header = [column_name(cell) for cell in _cells(line, delimiter)]
            if {"m", "n", "k"} <= set(header):
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f"{origin}, line {start + 1}: the column {twice[0]!r} is there twice")
                return list(_problems(lines, start, delimiter, header, origin))
    return None


def column_name(text: object) -> str:
    name = str(text).strip().lower().replace(" ", "_")
    return _SPELLINGS.get(name, name)


def problem_from(record: Mapping[str, Any]) -> Problem:
    """From one row, by `column_name`. Blank cells take their defaults."""
    given = {
        name: text for name, value in record.items() if value is not None and (text := str(value).strip())
    }
    if any(text.lower().rstrip(":") in _TOTALS for text in given.values()):
        raise InputError("this looks like a row of totals, not a GEMM; remove it, or give it another name")
    if whole_number(given.get("batch", "1"), "batch") != 1:
        raise InputError(f"batch is {given['batch']}, but only single GEMMs are accepted")
    d_operands = given.get("d_operands", "").split("+") + ["bias"] * _truth(given, "bias")
    m, n, k = (whole_number(given.get(dim.lower(), ""), dim) for dim in "MNK")
    return Problem(
        *(m, n, k),
        dtype=given.get("dtype"),
        layout=given.get("layout", "rcr"),
        out_dtype=given.get("out_dtype"),
        d_operands=tuple(filter(None, d_operands)),
        fast_accumulation=_truth(given, "fast_accumulation"),
        name=given.get("name", ""),
        weight=_weight(given.get("weight", "1")),
    )


def whole_number(text: str, field: str) -> int:
    """Also 4,096 and 4096.0."""
    if _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text.partition(".")[0]))
    if _AMBIGUOUS.fullmatch(text):
        raise InputError(f"{field} is {text!r}, where the point may or may not mark thousands; leave it out")
    if not _WHOLE.fullmatch(text) and not re.fullmatch(r"\d{4,18}\.0+", text):
        raise InputError(f"{field} must be a whole number from 1, not {text!r}")
    return int(text.partition(".")[0])


def _weight(text: str) -> Any:
    return whole_number(text, "weight") if _GROUPED.fullmatch(text) else text


def _truth(given: Mapping[str, str], field: str) -> bool:
    if (text := given.get(field, "false").lower()) not in _TRUTH:
        raise InputError(f"{field} cannot be {given[field]!r}; accepted: true, false")
    return _TRUTH[text]


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _problems(
    lines: list[str], start: int, delimiter: str, header: list[str], origin: str
) -> Iterator[Problem]:
    body = ("" if line.lstrip().startswith("#") else line.strip(" ") + "\n" for line in lines[start + 1 :])
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in rows:
            if not any(cell.strip() for cell in cells) or [column_name(cell) for cell in cells] == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(f"{len(cells)} values under {len(header)} columns")
            yield problem_from(dict(zip(header, cells, strict=False)))
    except (InputError, csv.Error) as error:
        raise InputError(f"{origin}, line {start + 1 + rows.line_num}: {error}") from None
