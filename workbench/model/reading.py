"""What became of one kernel on one problem."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from workbench.model.datatypes import WEIGHT_ONLY

MODES = ("burst", "sustained")

NO_MODE = "none"
"""The mode of a sweep that times nothing: it only compiles, or checks in an interpreter."""

UNKNOWN = "unknown"
"""The device, architecture or mode of imported rows that do not say."""

METHOD_VERSION = 2
"""Raise this with any change to `engine/measure/` or `numerics/` that can change a time or a verdict.
Earlier readings then stay in their stores, but a sweep no longer resumes from them."""

NOISY = 0.1
"""A final whose median `noise` is above this was disturbed. On quiet GPUs it is below 0.01 as a rule."""

BASELINE = "vendor"
"""The family that every sweep measures, and that speedups are taken over."""

LIBRARIES = (BASELINE, "cublaslt")
"""The families whose kernels are a vendor's. None is ever the default, and their tiles are not known."""

REFERENCE_KERNEL = f"{BASELINE}_yardstick"
"""The baseline's name in a row where it timed another job than the problem. Such a row never wins.
The job is in the row's `reason`, or if that is empty, it is the datatype's `reference_job`."""


def device_in_words(device: str) -> str:
    return "an unnamed device" if device == UNKNOWN else device


def mode_in_words(mode: str) -> str:
    return "timed by another tool" if mode == UNKNOWN else f"{mode} mode"


def reference_job(dtype: str, grouped: bool = False, on_cpu: bool = False) -> str:
    """What the baseline times in place of a datatype that the vendor's library lacks."""
    if on_cpu:
        return "NumPy in fp32, on converted operands"
    if grouped:
        return "torch._grouped_mm in bf16, on dequantised operands"
    if dtype == "int8":
        return "torch._int_mm alone, with no scales or epilogue"
    if dtype in WEIGHT_ONLY:
        return "torch.mm in 16 bits, on dequantised weights"
    return "torch.mm in bf16, on dequantised operands"


class Status(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    MISMATCH = "mismatch"
    ZERO = "zero"
    COMPILE_FAILED = "compile_failed"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    COMPILED = "compiled"
    CHECKED = "checked"


UNTIMED = (Status.COMPILED, Status.CHECKED)
"""All went well, but there is no time: the kernel was only compiled, or checked in an interpreter."""

FAILURES = frozenset(Status) - {Status.OK, Status.SKIPPED, *UNTIMED}

RETRIED = frozenset({Status.CRASHED, Status.TIMEOUT})
"""These may have been the machine's fault, so a rerun tries them again."""


class Stage(StrEnum):
    SCREENING = "screening"
    FINAL = "final"


_IQR_PER_SIGMA = 1.349


@dataclass(frozen=True)
class Reading:
    status: Status
    reason: str = ""
    stage: Stage = Stage.SCREENING
    samples_us: tuple[float, ...] = ()
    """Time per launch, one value a sample. Only an `ok` reading has any."""
    error: float | None = None
    """The largest |output - reference|, over the largest |reference|."""
    timing: str = ""
    """How it was timed: graph, eager, host, or driver for an outside program's own clock."""
    cache: str = ""
    """cold if the operands rotated out of the last-level cache, warm if not, or unknown as its size is."""
    clock_mhz: int | None = None
    prepare_us: float | None = None
    """One-off work on the weights, such as a preshuffle, which is not in the samples."""
    reference_only: bool = field(default=False, repr=False)
    """For the baseline: whether it timed another job. A store keeps this as the name `REFERENCE_KERNEL`."""

    @property
    def latency_us(self) -> float | None:
        return statistics.median(self.samples_us) if self.samples_us else None

    @property
    def noise(self) -> float | None:
        return noise_of(self.samples_us)


def noise_of(samples_us: Sequence[float]) -> float | None:
    """The samples' relative standard deviation, from their quartiles, which one outlier hardly moves."""
    if len(samples_us) < 2:
        return None
    low, median, high = statistics.quantiles(samples_us, n=4, method="inclusive")
    return (high - low) / _IQR_PER_SIGMA / median
