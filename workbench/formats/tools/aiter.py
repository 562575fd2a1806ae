"""AITER's logs and tuned CSVs. Its untuned CSVs are plain tables."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from workbench.formats.kinds import Kind, Sizes, kind_of
from workbench.formats.tables import cells
from workbench.formats.tables.table import InputTable
from workbench.formats.tables.timings import Knobs, Measurement, Record, judged
from workbench.formats.tally import Notes
from workbench.formats.tools.logs import LogFormat, LoggedCall, sizes_in, usual_line
from workbench.model.errors import InputError
from workbench.model.reading import Status

ERROR_LIMIT = 0.05
"""AITER's own limit on the share of an output's elements that may be wrong."""

_SHAPE = re.compile(r"shape is (?:B: *(\d+), *)?M: *(\d+), *N: *(\d+), *K: *(\d+)(?!\d|\.\d)")
_OPTION = re.compile(r"\b(q_dtype_w|dtype|otype|bias)[:=] *'?([\w.]+)")
_NAMED_TYPES = {"a4w4": "mxfp4", "f4gemm": "mxfp4", "blockscale": "fp8_block"}
_OTHER_KERNELS = re.compile(r"a8w8_(?:rowwise|bpreshuffle)|pertoken|bf16gemm", re.IGNORECASE)
"""Kernels that are for none of those datatypes."""
_KNOBS = {"splitk": "aiter_split_k", "libtype": "library", "bpreshuffle": "preshuffle", "scaleab": "scaled"}
"""AITER's splitK is a count for some kernels and an exponent for others, so it is not our split_k."""
_TILES = [
    re.compile(pattern)
    for pattern in (
        r"^(?:a8w8|a4w4|opus)_(?!.*cktile)[a-z_]*(?:1x128x128_)?\d+x(\d+)x(\d+)x(\d+)_",  # After the threads.
        r"cktile_(?:(?:\d+x){3,}\d+_)?(\d+)x(\d+)x(\d+)_",
        r"^flydsl_(?:\w*?_)??t?(\d+)x(\d+)x(\d+)_",
        r"^_ZN5aiter\w*?_(\d+)x(\d+)",
    )
]


class TunedTable(InputTable):
    """A table of tuned kernels. No column has a block-scaled or 4-bit datatype, but kernels' names do."""

    def gemms(self, notes: Notes) -> Iterator[tuple[int, list[str], Sizes, Kind]]:
        at = next((i for i, name in enumerate(self.columns) if name.replace("_", "") == "kernelname"), None)
        if at is None:
            yield from super().gemms(notes)
            return
        # AITER keeps a table for each datatype, so a kernel whose name says nothing has that of the others.
        names = {row[at] for _, row in self.rows(Notes())}
        named = {_type_in(name) for name in names if _type_in(name) or _OTHER_KERNELS.search(name)}
        shared = named.pop() if len(named) == 1 else None
        for line, row, sizes, kind in super().gemms(notes):
            yield line, row, sizes, _with_type(kind, _type_in(row[at]) or shared)


@lru_cache(4096)
def _with_type(kind: Kind, dtype: str | None) -> Kind:
    if dtype and kind.template and kind.template.dtype in (None, "fp8"):
        return replace(kind, template=kind.template.with_dtype(dtype))
    return kind


def tuned_table(table: InputTable) -> TunedTable | None:
    """`table` with AITER's rules for reading it, if it is one of AITER's tuned tables."""
    names = {name.replace("_", "") for name in table.columns}
    is_tuned = "us" in names and {"cunum", "errratio", "solidx", "kernelid"} & names
    return TunedTable(**vars(table)) if is_tuned else None


def measurement(record: Record) -> Measurement:
    joined = {name.replace("_", ""): text for name, text in record.texts.items()}  # errRatio, or err_ratio.
    record = replace(record, texts={**joined, **record.texts})
    name = record.text("kernelname")
    knobs: Knobs = {knob: record.knob(column) for column, knob in _KNOBS.items() if record.text(column)}
    for tile in filter(None, (pattern.search(name) for pattern in _TILES)):
        knobs |= dict(zip(("tile_m", "tile_n", "tile_k"), map(int, tile.groups()), strict=False))
    # AITER renumbers its kernels between releases, so a number is used only where the name is missing.
    index = record.knob("kernelid") if record.text("kernelid") else record.knob("solidx")
    name = name or "_".join(str(part) for part in (knobs.get("library", "kernel"), index) if part != "")
    knobs["solution"] = name
    name += f"_splitk{split}" if (split := knobs.get("aiter_split_k")) else ""

    reading = record.timed("us", 1)
    ratio = record.number("errratio")
    if ratio is not None and not ratio <= ERROR_LIMIT:
        reading = judged(reading, Status.MISMATCH, f"its error ratio is {ratio:g}, above {ERROR_LIMIT}")
    return record.measurement("aiter", name, knobs, reading)


def _type_in(name: str) -> str | None:
    """The datatype that a kernel's or a table's name gives away."""
    return next((dtype for word, dtype in _NAMED_TYPES.items() if word in name.lower()), None)


def _lookup(line: str) -> LoggedCall:
    if (found := _SHAPE.match(line)) is None:
        raise InputError("the line is cut short, or its sizes are not whole numbers")
    if "shape is " in (rest := line[found.end() :]):
        raise InputError("two calls run into each other")
    options = rest.partition("padded_M")[0]  # Where a tuned kernel was found, the sizes come again, padded.
    return sizes_in(found[2], found[3], found[4]), _kind(found[1] or "1", options, _type_in(rest)), 1.0


@lru_cache(4096)
def _kind(batch: str, options: str, named: str | None) -> Kind:
    given = dict(_OPTION.findall(options))
    dtype = named or given.get("q_dtype_w") or given.get("dtype")
    added = ["bias"] * (given.get("bias") == "True")
    return kind_of([dtype], given.get("otype"), "rcr", d_operands=added, batch=cells.size(batch, "B"))


LOG = LogFormat(
    "AITER's lookups",
    "shape is ",
    re.compile(rb"shape is (?:B: *\d+, *)?M:"),
    _lookup,
    usual_line("", r"M:{M}, N:{N}, K:{K}(?:, found padded_M: \d+, N:\d+, K:\d++)?"),
    needs="M:",
)
