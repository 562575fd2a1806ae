"""From the driver's console, CSV and exit code to a reading. It is `ok` only if all three say so."""

import csv
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from workbench.families.ck_tile_mx.driver import TOLERANCE, Run
from workbench.model.errors import one_line
from workbench.model.problem import Problem
from workbench.model.reading import Reading, Status
from workbench.toolchains.command import diagnosis, signal_name

_BAD_WORDS = {
    "ZERO": (Status.ZERO, "the output was all zeros"),
    "MISMATCH": (Status.MISMATCH, "the output did not match the driver's reference"),
    "FAILED": (Status.FAILED, "the kernel returned an error"),
    "MISSING": (Status.CRASHED, "the driver's worker died before it reported"),
    "SKIPPED": (Status.SKIPPED, "the kernel does not support this shape"),
    "OK": (Status.FAILED, "the driver did not verify the output"),
}
_WORD = re.compile(rf"\b({'|'.join(_BAD_WORDS)})\b")
_SKIP = "SKIPPED (unsupported problem)"


def read_run(run: Run, kernel: str, problem: Problem) -> Reading:
    if run.exit_code is None:
        return Reading(Status.TIMEOUT, "the driver did not finish in time")
    if run.exit_code < 0:
        return Reading(Status.CRASHED, f"the driver died of {signal_name(-run.exit_code)}")
    row = _row(run.table, kernel, problem)
    error = _number(row.get("max_rel"))
    if verdict := _console_verdict(run.console, kernel) or _row_verdict(row, run):
        return Reading(*verdict, error=error)
    latency_ms = _number(row.get("latency_ms"))
    if latency_ms is None or latency_ms <= 0:
        return Reading(Status.FAILED, f"the driver's latency_ms is {row.get('latency_ms')!r}", error=error)
    if run.exit_code:
        return Reading(Status.FAILED, f"the driver exited with {run.exit_code}: {diagnosis(run.console)}")
    # The driver launches on the same operands again and again, and flushes no cache.
    return Reading(Status.OK, samples_us=(latency_ms * 1000,), error=error, timing="driver", cache="warm")


def combined(runs: Sequence[Reading]) -> Reading:
    """One kernel's runs as one reading. A kernel that went wrong once is not to be trusted."""
    for number, reading in enumerate(runs, 1):
        if reading.status is not Status.OK:
            return reading if number == 1 else replace(reading, reason=f"in run {number}, {reading.reason}")
    samples_us = tuple(sample for reading in runs for sample in reading.samples_us)
    return replace(runs[0], samples_us=samples_us, error=max(reading.error or 0.0 for reading in runs))


def _row(table: str, kernel: str, problem: Problem) -> Mapping[str, str | None]:
    wanted = {"kernel": kernel} | {dim: str(getattr(problem, dim)) for dim in "MNK"}
    try:
        return next((row for row in csv.DictReader(table.splitlines()) if wanted.items() <= row.items()), {})
    except csv.Error:
        return {}


def _console_verdict(console: str, kernel: str) -> tuple[Status, str] | None:
    """A word counts only after the kernel's name, and not in a line on its build: a summary has them all."""
    for line in console.splitlines():
        _, named, rest = line.partition(kernel)
        if _SKIP in line:
            return _BAD_WORDS["SKIPPED"]
        if named and (word := _WORD.search(rest)) and not re.search(r"\bbuil|\bcompil", line, re.IGNORECASE):
            status, reason = _BAD_WORDS[word[1]]
            detail = one_line(rest[word.end() :], 200).strip(" :")
            return status, f"{reason}: {detail}" if detail else reason
    return None


def _row_verdict(row: Mapping[str, str | None], run: Run) -> tuple[Status, str] | None:
    if not row:
        ending = f"exited with {run.exit_code}" if run.exit_code else "ended"
        return Status.FAILED, f"the driver {ending} with no result for this kernel: {diagnosis(run.console)}"
    if _flag(row.get("non_zero")) is False:
        return _BAD_WORDS["ZERO"]
    verified, error = _flag(row.get("verified")), _number(row.get("max_rel"))
    if verified is None or not row.get("max_rel"):
        return _BAD_WORDS["OK"]
    if not verified or error is None or error > TOLERANCE:
        return _BAD_WORDS["MISMATCH"]
    return None


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _flag(text: str | None) -> bool | None:
    """A boolean or a count, as a boolean."""
    number = _number(text)
    return {"true": True, "false": False}.get((text or "").strip().lower()) if number is None else number > 0
