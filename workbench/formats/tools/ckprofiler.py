"""What Composable Kernel's ckProfiler prints: a `Perf:` line for each kernel, and then the problem."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from workbench.formats.document import Document, error_at
from workbench.formats.kinds import NO_SIZES, Kind, Sizes, kind_of, left_out, type_name
from workbench.formats.tables import cells
from workbench.formats.tables.timings import Knobs, Measurement, Setting, judged, timed
from workbench.formats.tools.benchmarks import NUMBER, TimedGemm
from workbench.model.datatypes import BITS
from workbench.model.errors import InputError
from workbench.model.reading import Status

SIGN = re.compile(rb"Perf(?: for datatype *=|: *[\d.e+-]+ +ms,[^\n]*TFlops,)")

_FIGURES = re.compile(rf":\s*({NUMBER})\s+ms,\s*{NUMBER}\s+TFlops,\s*({NUMBER})\s+GB/s,?\s*(.*)")
_FIELD = re.compile(r"(datatype|[AB]Layout|KBatch|BatchCount|\b[BMNK])\s*=\s*(RowMajor|ColumnMajor|\w+)")
_SPLIT = re.compile(r",\s*KBatch (\d{1,9})$")
_TILE = re.compile(
    r"BlkTile: (\d{1,9})x(\d{1,9})x(\d{1,9})"
    r"|^DeviceGemm_Xdl_CShuffle<[A-Za-z]+, \d+, (\d{1,9}), (\d{1,9}), (\d{1,9}),"
)
_ORDERS = {"RowMajor": "r", "ColumnMajor": "c"}
_NO_PROBLEM = left_out("no line that starts with 'Best Perf for datatype' follows with the GEMM's sizes")
_NARROW_INPUTS = (
    "read as fp8, because ckProfiler names only the output's type, and its GB/s is that of 8-bit inputs"
)


@dataclass
class _Perf:
    line: int
    time_ms: str
    gbps: str
    name: str
    error_above: bool
    error_below: bool = False

    @property
    def wrong(self) -> bool:
        """`gemm` checks a kernel after its line, and `gemm_universal` before. The others vary."""
        if "Universal" in self.name:
            return self.error_above
        return self.error_below or (self.error_above and bool(_SPLIT.search(self.name)))


def timed_gemms(document: Document) -> Iterator[TimedGemm]:
    waiting: list[_Perf] = []
    after_error = False
    for number, line in enumerate(document.lines(), 1):
        if "Error: Incorrect" in line:
            after_error = True
            if waiting:
                waiting[-1].error_below = True
        if "Perf" not in line:
            continue
        figures, is_best = _FIGURES.search(line), "Best Perf" in line
        perf = figures and _Perf(number, figures[1], figures[2], " ".join(figures[3].split()), after_error)
        if not is_best:
            if perf:
                waiting.append(perf)
                after_error = False
            continue
        fields = dict(_FIELD.findall(re.sub("Major(?=M)", "Major ", line)))  # Some leave out this space.
        if perf and not waiting and perf.name:  # The winner repeats a line above, unless those were cut out.
            split = f", KBatch {fields['KBatch']}" if "KBatch" in fields else ""
            waiting = [replace(perf, name=perf.name + split, error_below=after_error)]
        try:
            sizes, kind = _gemm(fields, perf)
            yield TimedGemm(number, sizes, kind, [_measurement(each, sizes, kind) for each in waiting])
        except ValueError as error:
            raise error_at(document, number, error) from None
        waiting, after_error = [], False
    if waiting:
        lost = [_measurement(each, NO_SIZES, _NO_PROBLEM) for each in waiting]
        yield TimedGemm(waiting[0].line, NO_SIZES, _NO_PROBLEM, lost)


def _gemm(fields: dict[str, str], best: _Perf | None) -> tuple[Sizes, Kind]:
    if not {"datatype", "ALayout", "BLayout", "M", "N", "K"} <= set(fields):
        return NO_SIZES, _NO_PROBLEM
    m, n, k = sizes = cells.sizes(fields["M"], fields["N"], fields["K"])
    batch = cells.size(fields.get("BatchCount") or fields.get("B") or "1", "the batch size")
    if not {fields["ALayout"], fields["BLayout"]} <= set(_ORDERS):
        raise InputError("a layout must be RowMajor or ColumnMajor")
    layout = f"{_ORDERS[fields['ALayout']]}{_ORDERS[fields['BLayout']]}r"
    output = type_name(fields["datatype"])
    # The line's datatype is the output's. The bytes that it counts for GB/s tell the width of the inputs.
    moved = float(best.time_ms) * float(best.gbps) * 1e6 / batch if best else 0
    if output in BITS and 0 < moved < math.inf:
        bits = (8 * moved - BITS[output] * m * n) / ((m + n) * k)
        if BITS[output] > 8 and math.isclose(bits, 8, rel_tol=0.02):
            return sizes, kind_of(["fp8"], output, layout, batch=batch).noting(_NARROW_INPUTS)
        if not math.isclose(bits, BITS[output], rel_tol=0.02):
            return sizes, left_out(f"its GB/s fits neither {output} nor 8-bit inputs, which it does not name")
    return sizes, kind_of([output], output, layout, batch=batch)


def _measurement(perf: _Perf, sizes: Sizes, kind: Kind) -> Measurement:
    reading = timed(perf.time_ms, "the time", 1000, ".")
    if perf.wrong:
        reading = judged(reading, Status.MISMATCH, "ckProfiler printed 'Incorrect results' beside it")
    knobs: Knobs = {"solution": _SPLIT.sub("", perf.name)}
    if split := _SPLIT.search(perf.name):
        knobs["split_k"] = int(split[1])
    if tile := _TILE.search(perf.name):
        knobs |= dict(zip(("tile_m", "tile_n", "tile_k"), map(int, filter(None, tile.groups())), strict=True))
    note = "taken as ok, though ckProfiler does not say whether it verified the output"
    found = Measurement(perf.line, sizes, kind, Setting(), "ckprofiler", perf.name, knobs, reading)
    return replace(found, note=note * (reading.status is Status.OK))
