"""hipBLASLt's logs, as commands or in YAML, and hipblaslt-bench's times. All are column-major."""

import re
from dataclasses import replace
from functools import lru_cache

from workbench.formats.document import Document, Sheet, split
from workbench.formats.kinds import BLAS_COLUMNS, BLAS_OPTIONS, Kind, blas_kind
from workbench.formats.tables import cells
from workbench.formats.tables.timings import Measurement, Record, judged
from workbench.formats.tally import Notes
from workbench.formats.tools.benchmarks import DEVICE_LINE, as_sheet
from workbench.formats.tools.logs import (
    LogFormat,
    LoggedCall,
    call_count,
    flags_in,
    mapping_in,
    sizes_in,
    usual_line,
)
from workbench.model.errors import InputError
from workbench.model.reading import Status

_SWITCHES = ("bias_vector", "grouped_gemm", "gradient")
_FLAGS = tuple(f"--{option}" for option in BLAS_OPTIONS)
_FIELDS = tuple(f"{option}:" for option in BLAS_OPTIONS)
_SHORT_FLAGS = re.compile(r"(?<=\s)(?:--size([mnk])|-r)(?=[\s=])")

_HEADER = re.compile(r"\[(\d+)\]:?(transA,transB,.*)")
_INDEX = re.compile(r"--Solution index: *(-?\d+)")
_PRINTED = (*BLAS_COLUMNS, *"mnk", "lda", "hipblaslt_gflops", "us", "atol", "solution_index", "gcnarchname")


def _command(line: str) -> LoggedCall | None:
    if "--size" in line or "-r" in line:
        line = _SHORT_FLAGS.sub(lambda flag: f"-{flag[1]}" if flag[1] else "--precision", line)
    after = flags_in(line)
    if not ("-m" in after or "-n" in after or "-k" in after or "--api_method" in after):
        return None  # The line only mentions hipblaslt-bench, as in a path.
    if line.count("hipblaslt-bench ") > 1:
        raise InputError("two calls run into each other")
    # The library writes every option, the types near the end. A person leaves out those with defaults.
    if "--api_method" in after and "--a_type" not in after and "--precision" not in after:
        raise InputError("the line is cut short")
    sizes = sizes_in(after.get("-n"), after.get("-m"), after.get("-k"))
    return sizes, _kind(tuple(map(after.get, _FLAGS))), 1.0


def _profile_entry(line: str) -> LoggedCall | None:
    if "rocblas_function" in line:
        return None
    after = mapping_in(line)
    sizes = sizes_in(after.get("N:"), after.get("M:"), after.get("K:"))
    return sizes, _kind(tuple(map(after.get, _FIELDS))), call_count(after)


@lru_cache(4096)
def _kind(values: tuple[str | None, ...]) -> Kind:
    given = {name: value for name, value in zip(BLAS_COLUMNS, values, strict=True) if value is not None}
    if "precision" not in given:
        given.setdefault("a_type", "f16_r")  # hipblaslt-bench's default.
    # A switch has no value, so the word after it is the next flag.
    return blas_kind(given | {name: "1" for name in _SWITCHES if given.get(name, "").startswith("-")})


COMMANDS = LogFormat(
    "hipblaslt-bench lines",
    "hipblaslt-bench",
    re.compile(rb"hipblaslt-bench\s[\s\\]*+-"),
    _command,
    usual_line(
        r" +(?:--api_method \w+ +)?",
        r"-m {N} +-n {M} +-k {K}(?: +--(?:ld|stride_)[a-e] [0-9]++)*+",
    ),
    wraps=True,
)
PROFILE = LogFormat(
    "hipBLASLt's profile",
    "{",
    re.compile(rb"transA[\"']?[ \t]*:[ \t]*[\"']?[NTC]\b"),
    _profile_entry,
    usual_line(r" ?(?:function: \w+, )?", r"M: {N}, N: {M}, K: {K}(?:, (?:ld|stride_)[a-e]: [0-9]++)*+"),
    needs="transA",
)


def printed_times(document: Document, notes: Notes) -> Sheet | None:
    """What hipblaslt-bench printed as one table whose rows keep their line numbers, if it is in `document`.

    It prints the device, then a header above each row, and perhaps the solution's number below it.
    """
    if b"]:transA,transB," not in document.data and b"]transA,transB," not in document.data:
        return None
    rows: dict[int, dict[str, str]] = {}
    row: dict[str, str] = {}
    arch, header, is_winner = "", None, False
    for number, line in enumerate(document.lines(), 1):
        if header and line.strip():
            names, values = list(map(cells.column_name, split(header[2], ","))), split(line, ",")
            row = dict(zip(names, values, strict=False)) | {"gcnarchname": arch}
            row.setdefault("solution_index", f"candidate_{header[1]}")
            if "a_type" not in row and "d_type" in row:  # Version 0.6 has one type for every matrix.
                row["a_type"] = row["d_type"]
            if len(values) != len(names):
                notes.count(document.origin, number, "left out: it does not fit the header above it")
            elif not is_winner:  # The winner's row repeats one of the candidates.
                rows[number] = row
            header, is_winner = None, False
        if found := _HEADER.search(line):
            header = found
        elif found := DEVICE_LINE.search(line):
            arch = found[1]
        elif found := _INDEX.search(line):
            row["solution_index"] = found[1]
        elif line.startswith("Winner:"):
            is_winner = True
    return as_sheet(document.origin, _PRINTED, rows)


def has_times(columns: list[str]) -> bool:
    return {"hipblaslt_gflops", "us"} <= set(columns)


def measurement(record: Record) -> Measurement:
    reading, solution = record.timed("us", 1), str(record.knob("solution_index")) or "default"
    if record.text("atol").lower() == "failed":
        reading = judged(reading, Status.MISMATCH, "the output did not match hipblaslt-bench's reference")
    found = record.measurement("hipblaslt", f"hipblaslt_{solution}", {"solution": solution}, reading)
    setting = replace(found.setting, arch=record.text("gcnarchname"), cu_count=record.count("cus"))
    return replace(found, setting=setting)
