"""PyTorch's TunableOp files, of results or of untuned calls. They are column-major, and have no header."""

import re
from collections.abc import Iterator
from functools import lru_cache

from workbench.formats.document import Source, error_at, without_repeats
from workbench.formats.kinds import EMPTY, NO_SIZES, Kind, Sizes, blas_layout, kind_of, left_out
from workbench.formats.tables import cells
from workbench.formats.tables.timings import Knobs, Measurement, Setting, timed
from workbench.formats.tally import Notes, Tally
from workbench.model.errors import InputError, one_line

_FIRST_ROW = re.compile(r"""[\s,;"]*(?:Validator|\w+TunableOp_[\w:<>]+)"? *([,;\t|])""", re.IGNORECASE)
_PARAMETERS = re.compile(
    r"([ntc]{2})_(\d++)_(\d++)_(\d++)(?:_b_(\d+))?(?:_ld_\d++_\d++_\d++)?((?:_rw|_bias)_\w+)?"
)
_OPERATION = re.compile(r"(gemm|gemmandbias|gemmstridedbatched|scaledgemm)tunableop_(.+)_([ntc]{2})")
_TYPE = re.compile(r"float[48]_e\dm\d[a-z]*(?:_x2)?|[^_]+")
_LIBRARIES = {"pt": "PyTorch", "hipblaslt": "hipBLASLt", "rocblas": "rocBLAS"}

_Entry = tuple[int, Sizes, Kind, list[str]]
"""A line's number, its GEMM, and in a file of results the solution and its time."""


def first_row(source: Source) -> tuple[int, str] | None:
    """How many lines precede the first row, and its delimiter. None if this is not a TunableOp file."""
    for above, line in enumerate(source.head()):
        if found := _FIRST_ROW.match(line):
            return above, found[1]
    return None


def _entries(source: Source, notes: Notes, validators: dict[str, str]) -> Iterator[_Entry]:
    """Each GEMM's row. It updates `validators` as it goes, since several devices' files may be joined."""
    above, delimiter = first_row(source) or (0, ",")
    started = False
    for line, row in source.rows(delimiter, notes, above):
        while not row[0].strip():
            del row[0]
        operation, parameters = row[0].strip().lower(), row[1].strip().lower() if len(row) > 1 else ""
        if operation == "validator":
            validators[parameters] = "".join(row[2:3]).strip()
            continue
        if not (started := started or "tunableop" in operation or bool(_PARAMETERS.match(parameters))):
            continue  # A title.
        try:
            sizes, kind = _gemm(operation, parameters)
        except InputError as error:
            raise error_at(source, line, error) from None
        yield line, sizes, kind, row[2:]


def read_calls(source: Source, tally: Tally) -> None:
    source, repeats = without_repeats(source)
    for line, sizes, kind, _ in _entries(source, tally.notes, {}):
        tally.add(source.origin, line, sizes, kind, 1.0, repeats.get(line, 1))


def measurements(source: Source, notes: Notes) -> Iterator[Measurement]:
    validators: dict[str, str] = {}
    mark = cells.decimal_mark("".join(rest[1:2]) for *_, rest in _entries(source, Notes(), {}))
    for line, sizes, kind, rest in _entries(source, notes, validators):
        solution, time = (cell.strip() for cell in [*rest, "", ""][:2])
        if not solution:
            kind = left_out("not tuned, so without a time")
        try:
            if "".join(rest[2:3]).strip().isdecimal():
                raise InputError(
                    f"the time is split in two, {time} and {rest[2].strip()}; write it with a point"
                )
            reading = timed(time, "the time", 1000, mark)
        except InputError as error:
            raise error_at(source, line, error) from None
        versions = [(name, validators.get(f"{key}_version")) for key, name in _LIBRARIES.items()]
        compiler = ", ".join(f"{name} {version}" for name, version in versions if version)
        setting = Setting(arch=validators.get("gcn_arch_name", ""))
        knobs: Knobs = {"solution": solution}
        yield Measurement(
            line, sizes, kind, setting, "tunableop", solution, knobs, reading, compiler=compiler
        )


def _gemm(operation: str, parameters: str) -> tuple[Sizes, Kind]:
    if "tunableop_" not in operation:
        raise InputError(f"{one_line(operation, 40)!r} is neither a Validator nor a TunableOp")
    if (found := _PARAMETERS.fullmatch(parameters)) is None:
        if _OPERATION.fullmatch(operation):
            raise InputError(f"{one_line(parameters, 60)!r} are not parameters such as tn_4096_64_8192")
        return NO_SIZES, _kind(operation, "", None, None)
    transposes, m, n, k, batch, options = found.groups()
    if "0" in (m, n, k, batch):
        return NO_SIZES, left_out(EMPTY)
    return cells.sizes(n, m, k), _kind(operation, transposes, batch, options)


@lru_cache(4096)
def _kind(operation: str, transposes: str, batch: str | None, options: str | None) -> Kind:
    if (found := _OPERATION.fullmatch(operation)) is None:
        return left_out(f"the operation {one_line(operation.partition('_')[0], 40)} is not known")
    name, types, stated = found.groups()
    if stated != transposes:
        raise InputError(f"the operation is {stated.upper()}, but its parameters are {transposes}")
    if batch is None and name == "gemmstridedbatched":
        return left_out("batched, but without a batch size")
    listed = _TYPE.findall(types) if name == "scaledgemm" else [types]
    bias = name == "gemmandbias" or bool(re.search("_bias_(?!none)", options or ""))
    layout, count = blas_layout(*transposes), cells.size(batch or "1", "the batch size")
    return kind_of(listed[:2], "".join(listed[2:3]), layout, d_operands=["bias"] * bias, batch=count)
