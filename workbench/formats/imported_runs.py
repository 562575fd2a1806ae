"""From a file's measurements to runs: one for each device and timing mode, with one row for each cell."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from workbench.formats.measurement import Measurement, Setting
from workbench.formats.notes import Notes
from workbench.formats.tally import Sizes
from workbench.model.architecture import canonical_name
from workbench.model.config import Config
from workbench.model.problem import Problem
from workbench.model.reading import FAILURES, NO_MODE, Stage, Status
from workbench.results.imported import ImportedRun
from workbench.results.store import DeviceKey, KernelKey, Row

UNKNOWN = "unknown"

_USUAL_DTYPE = "bf16"
_Cell = tuple[Problem, KernelKey]


@dataclass(frozen=True)
class Given:
    """What the user says of the files. The device's name replaces theirs, and the rest fills their gaps."""

    setting: Setting
    dtype: str | None


def imported_runs(found: Iterable[Measurement], origin: str, given: Given, notes: Notes) -> list[ImportedRun]:
    runs: dict[tuple[DeviceKey, str], dict[_Cell, list[Measurement]]] = defaultdict(lambda: defaultdict(list))

    @cache
    def problem_of(like: Problem, sizes: Sizes, name: str, weight: float) -> Problem:
        typed = like.with_dtype(like.dtype or given.dtype or _USUAL_DTYPE)
        return replace(typed, M=sizes[0], N=sizes[1], K=sizes[2], name=name, weight=weight)

    for each in found:
        if each.kind.note:
            notes.count(origin, each.line, each.kind.note)
        if (like := each.kind.like) is None:
            continue
        if like.dtype is None and given.dtype is None:
            notes.count(
                origin, each.line, f"without a datatype, taken as {_USUAL_DTYPE}; dtype names another"
            )
        device, mode = _setting(each, given.setting)
        if device.device == UNKNOWN:
            notes.count(
                origin, each.line, f"without a device, kept under {UNKNOWN!r}; device or arch names it"
            )
        if each.note:
            notes.count(origin, each.line, each.note)
        if each.reading.status is not Status.OK:
            notes.count(origin, each.line, f"kept as {each.reading.status}, which cannot win")
        problem = problem_of(like, each.sizes, each.name, each.weight)
        config = Config({**each.knobs, **each.kind.differences})
        cell = runs[device, mode][
            problem, KernelKey(each.family, config.key, each.source_hash, each.compiler)
        ]
        if cell:
            notes.count(
                origin, each.line, "repeating a kernel and shape, whose time is the median of its rows"
            )
        cell.append(each)
    return [
        ImportedRun(origin, device, mode, [_row(*cell, repeats) for cell, repeats in cells.items()])
        for (device, mode), cells in runs.items()
    ]


def _setting(each: Measurement, given: Setting) -> tuple[DeviceKey, str]:
    own = each.setting
    arch, cu_count = canonical_name(own.arch or given.arch), own.cu_count or given.cu_count
    if each.reading.status is Status.COMPILED or own.mode == NO_MODE:  # A compile-only sweep has no device.
        return DeviceKey("", arch or UNKNOWN, own.cu_count, own.driver), NO_MODE
    # Cards of one architecture differ in their CUs, and plots tell devices apart by name.
    named = "-".join(filter(None, [arch, f"{cu_count}cu" * bool(cu_count)]))
    device = given.device or own.device or named or UNKNOWN
    return DeviceKey(device, arch or UNKNOWN, cu_count, own.driver), own.mode or given.mode or UNKNOWN


def _row(problem: Problem, kernel: KernelKey, repeats: Sequence[Measurement]) -> Row:
    """A kernel that went wrong once is not to be trusted. Otherwise its rows are its samples."""
    wrong = [each for each in repeats if each.reading.status in FAILURES]
    timed = [each for each in repeats if each.reading.status is Status.OK]
    timed = [each for each in timed if each.reading.stage is Stage.FINAL] or timed
    first = (wrong or timed or repeats)[0]
    if not wrong and len(timed) > 1:
        samples_us = tuple(sorted(sample for each in timed for sample in each.reading.samples_us))
        return Row(
            problem, kernel, first.kernel, first.figures, replace(first.reading, samples_us=samples_us)
        )
    spread = first.noise, first.samples or len(first.reading.samples_us)
    return Row(problem, kernel, first.kernel, first.figures, first.reading, spread)
