"""rocBLAS's logs, as commands or in YAML, and rocblas-bench's times. All are column-major."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from workbench.formats.document import Document, Source, as_text, has_sizes, split
from workbench.formats.kinds import BLAS_COLUMNS, Kind, blas_kind
from workbench.formats.tables import cells
from workbench.formats.tables.table import DELIMITERS, find_table
from workbench.formats.tables.timings import Measurement, Record, read_records
from workbench.formats.tally import Notes
from workbench.formats.tools.benchmarks import DEVICE_LINE, TimedGemm, as_sheet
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

_GEMM = re.compile(r"(?:rocblas_)?([hsdcz]?)gemm((?:_strided)?_batched)?(_ex3?)?(?:_64)?")
_LETTERS = {"h": "f16_r", "s": "f32_r", "d": "f64_r", "c": "f32_c", "z": "f64_c"}
_TYPES = ("precision", "a_type", "b_type", "c_type", "d_type")
_OPTIONS = (*_TYPES, "transa", "transb", "batch", "beta", "math_mode")
_FLAGS = {"-f": "function", "-r": "precision", "--transposeA": "transa", "--transposeB": "transb"}
_FLAGS |= {flag: dim for dim in "mnk" for flag in (f"-{dim}", f"--size{dim}")}
_FLAGS |= {f"--{name}": name for name in (*_OPTIONS, "function", "solution_index")}
_FLAGS |= {"--batch_count": "batch"}
_XF32_MATH_MODE = "1"
_GFLOPS = re.compile(r"rocblas[-_ ]gflops", re.IGNORECASE)
_PRINTED = (*BLAS_COLUMNS, "m", "n", "k", "lda", "us", "solution_index", "arch")


def _options(line: str) -> dict[str, str]:
    """The options of a rocblas-bench command, under the names that a table's columns have."""
    if line.count("rocblas-bench ") > 1:
        raise InputError("two calls run into each other")
    return {_FLAGS[flag]: value for flag, value in flags_in(line).items() if flag in _FLAGS}


def _command(line: str) -> LoggedCall | None:
    return _call(_options(line), 1.0)


def _profile_entry(line: str) -> LoggedCall | None:
    fields = mapping_in(line)
    given = {_column_name(key): value for key, value in fields.items() if key.endswith(":")}
    return _call(given | {"function": given.get("rocblas_function", "")}, call_count(fields))


_column_name = lru_cache(4096)(cells.column_name)


def _call(given: Mapping[str, str], calls: float) -> LoggedCall | None:
    if not _GEMM.fullmatch(function := given.get("function", "")):
        return None  # Another routine, such as gemv.
    sizes = sizes_in(given.get("n"), given.get("m"), given.get("k"))
    return sizes, _kind(function, tuple(map(given.get, _OPTIONS))), calls


@lru_cache(4096)
def _kind(function: str, values: tuple[str | None, ...]) -> Kind:
    return blas_kind(_typed(function, {n: v for n, v in zip(_OPTIONS, values, strict=True) if v is not None}))


def _typed(function: str, given: Mapping[str, str]) -> dict[str, str]:
    """A call's options with their types spelled out. Only the _ex functions name one for each matrix."""
    found = _GEMM.fullmatch(function)
    assert found
    letter, batched, extended = found.groups()
    if extended and "precision" not in given and not {"a_type", "b_type"} <= set(given):
        raise InputError("the line is cut short")
    typed = {name: value for name, value in given.items() if extended or name not in _TYPES[1:]}
    # rocblas-bench's default is fp32, and so is that of a matrix whose type an _ex command leaves out.
    typed["precision"] = letter or given.get("precision") or ("s" if extended else given.get("a_type", "s"))
    typed |= {name: _LETTERS.get(typed[name], typed[name]) for name in _TYPES if name in typed}
    if given.get("math_mode") == _XF32_MATH_MODE:
        typed["compute_type"] = "xf32"
    return typed if batched else typed | {"batch": "1"}


COMMANDS = LogFormat(
    "rocblas-bench lines",
    "rocblas-bench",
    re.compile(rb"rocblas-bench\s[\s\\]*+-"),
    _command,
    usual_line(r" -f \w+ (?:-r \w+ )?--transposeA \w --transposeB \w ", r"-m {N} -n {M} -k {K}"),
    wraps=True,
)
PROFILE = LogFormat(
    "rocBLAS's profile",
    "{",
    re.compile(rb"rocblas_function[\"']?[ \t]*:"),
    _profile_entry,
    needs="rocblas_function",
)


def has_times(source: Source) -> bool:
    in_head = any(map(_GFLOPS.search, source.head()))
    return in_head or (isinstance(source, Document) and b"rocblas-Gflops" in source.data)


def timed_gemms(source: Source, notes: Notes) -> Iterator[TimedGemm]:
    """rocblas-bench prints a header above each row. The row has no type, so a command above it gives that."""
    rows: dict[int, dict[str, str]] = {}
    names: list[str] = []
    arch, delimiter, command = "", ",", dict[str, str]()
    for number, line in enumerate(as_text(source).lines(), 1):
        if _GFLOPS.search(line) and not line.lstrip().startswith("#"):
            delimiter = max(DELIMITERS[:-1], key=line.count) if re.search(r"[,\t;|]", line) else " "
            names = [cells.column_name(cell) for cell in split(line, delimiter)]
        elif "rocblas-bench" in line:
            command = _command_above(line)
        elif found := DEVICE_LINE.search(line):
            arch = found[1]
        elif names and has_sizes(values := split(line, delimiter)):
            # The row is read backwards, so that of two columns `us` the first wins, which is the GPU's.
            row = dict(zip(names[::-1], values[len(names) - 1 :: -1], strict=False))
            function = row.get("function") or command.get("function") or "gemm"
            misfits = len(values) < len(names) or "".join(values[len(names) :]).strip()
            has_columns = {"transa", "transb", "m", "n", "k"} <= set(names)
            if misfits or line.lstrip().startswith("#"):
                notes.count(source.origin, number, "left out: it does not fit the header above it")
            elif not (has_columns and _GEMM.fullmatch(function.strip())):
                notes.count(source.origin, number, "left out: it is of another routine than GEMM")
            else:
                same = all(row[dim].strip() == command.get(dim) for dim in "mnk")
                rows[number] = {"arch": arch, **(command if same else {}), **row}
    if table := find_table(as_sheet(source.origin, _PRINTED, rows)):
        for found_row in read_records(table, "us", _measurement, notes):
            yield TimedGemm(found_row.line, found_row.sizes, found_row.kind, [found_row])


def _command_above(line: str) -> dict[str, str]:
    try:
        given = _options(line)
        return _typed(given["function"], given) if _GEMM.fullmatch(given.get("function", "")) else given
    except InputError:
        return {}


def _measurement(record: Record) -> Measurement:
    solution = str(record.knob("solution_index") or "default")
    return record.measurement("rocblas", f"rocblas_{solution}", {"solution": solution}, record.timed("us", 1))
