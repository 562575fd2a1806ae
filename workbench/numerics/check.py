"""The element-wise error check. A norm would hide one wrong tile among thousands of right ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from workbench.model.problem import Problem
from workbench.model.reading import Status
from workbench.numerics.arrays import Array, Arrays, chunks
from workbench.numerics.reference import Reference

_ULP = {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
"""The gap between neighbouring values, relative to the smaller one, at its widest."""
_SMALLEST = {"fp32": 2.0**-126, "fp16": 2.0**-24, "bf16": 2.0**-126}
_KEPT_BOUNDS_BYTES = 2**29
_FP32_ROUNDING = 2.0**-24
_FP8_ROUNDING = 2.0**-14
"""Hopper's FP8 instructions keep about 14 bits of their sum, and lose the rest every 32 elements of K."""
_FP8_PROMOTED_STEPS = 32
"""What is allowed, in those roundings, to a kernel that moves its sums to fp32 every 128 elements."""
_LARGEST_PARTIAL_SUM = 4
"""In units of the typical one."""


@dataclass(frozen=True)
class CheckResult:
    status: Status
    reason: str = ""
    error: float | None = None
    in_output: bool = True
    """False if the fault is a write to other memory."""


def accumulation_allowance(problem: Problem, roundings: int) -> float:
    """The error that summing may leave, relative to the typical size of a partial sum.

    Rounding to nearest wanders as the root of K. Tensor cores truncate, which drifts in proportion to K;
    fp32 gets no allowance for that, or TF32 would pass.
    """
    drift = 0 if problem.dtype == "fp32" else problem.K / 2
    in_fp32 = _FP32_ROUNDING * (24 * math.sqrt(problem.K) + drift)
    if problem.spec.a.element == "fp8":
        unpromoted = problem.fast_accumulation * _LARGEST_PARTIAL_SUM * problem.K / 32
        in_fp32 += _FP8_ROUNDING * (_FP8_PROMOTED_STEPS + unpromoted)
    in_output_type = _ULP[problem.spec.out_dtype] / 2 * _LARGEST_PARTIAL_SUM
    rounds_weights = (
        problem.spec.b.element == "int4"
    )  # Once scaled, each is rounded to A's type, which is C's.
    return in_fp32 + (roundings - 1 + rounds_weights) * in_output_type


def check(
    outputs: Array, problem: Problem, reference: Reference, arrays: Arrays, roundings: int = 1
) -> CheckResult:
    """Holds each of `outputs`, a stack of copies of C, to one ulp plus the accumulation allowance.

    `roundings` is how many times the kernel may round a partial result to the output type.
    """
    outputs = outputs if problem.batch > 1 else outputs[:, None]
    worst = 0.0
    with np.errstate(all="ignore"):
        for gemms, rows in _parts(reference, len(outputs)):
            bound = _bound(problem, reference, gemms, rows, roundings)
            deviation = arrays.distance(outputs[:, gemms, rows], reference.values[gemms, rows])
            within = deviation <= bound  # False for NaN.
            # Both are queued before either is waited for.
            all_within, largest = within.all(), deviation.max()
            if not all_within:
                first_wrong = int(arrays.cast(within, "uint8").argmin())
                copy, gemm, row, col = map(int, np.unravel_index(first_wrong, tuple(within.shape)))
                index = (gemms.start + gemm, rows.start + row, col)
                return _failure(outputs[copy], index, float(bound[gemm, row, col]), reference, arrays)
            worst = max(worst, float(largest))
    return CheckResult(Status.OK, error=worst / reference.largest if reference.largest else worst)


def _parts(reference: Reference, copies: int) -> Iterator[tuple[slice, slice]]:
    """Slices of the batch and of M that together cover C, each small enough to compare at once."""
    batch, m, width = reference.values.shape
    return (
        (gemms, rows) for gemms in chunks(batch, copies * m * width) for rows in chunks(m, copies * width)
    )


def _bound(problem: Problem, reference: Reference, gemms: slice, rows: slice, roundings: int) -> Array:
    key = (gemms.start, gemms.stop, rows.start, rows.stop, roundings)
    if (bound := reference.bounds.get(key)) is None:
        out_dtype, activation = problem.spec.out_dtype, problem.spec.epilogue.definition
        bound = abs(reference.values[gemms, rows])
        bound *= _ULP[out_dtype]
        allowance = accumulation_allowance(problem, roundings)
        bound += reference.row_scale[gemms, rows] * (reference.col_scale_of(gemms, rows) * allowance)
        bound += _SMALLEST[out_dtype] + (
            activation.approximation if activation and out_dtype != "fp32" else 0
        )
        if roundings == 1 and sum(kept.nbytes for kept in reference.bounds.values()) < _KEPT_BOUNDS_BYTES:
            reference.bounds[key] = bound
    return bound


def _failure(
    output: Array, index: tuple[int, int, int], allowed: float, reference: Reference, arrays: Arrays
) -> CheckResult:
    """Says what is wrong with one copy of C, whose first wrong element is at `index`."""
    unwritten = zeros = 0
    worst = 0.0
    for part in _parts(reference, 1):
        values = arrays.cast(output[part], "fp32")
        unwritten += int((values != values).sum())
        zeros += int((values == 0).sum())
        worst = max(worst, float(abs(values - reference.values[part]).max()))

    size = math.prod(output.shape)
    if zeros == size:
        return CheckResult(Status.ZERO, "the output is all zeros", 1.0)
    if unwritten:
        return CheckResult(Status.MISMATCH, f"{unwritten:,} of {size:,} output elements are unwritten or NaN")
    got, expected = float(output[index]), float(reference.values[index])
    where = ",".join(map(str, index if len(output) > 1 else index[1:]))
    reason = f"C[{where}] is {got:.7g}, not {expected:.7g} within {allowed:.2g}"
    return CheckResult(Status.MISMATCH, reason, worst / reference.largest if math.isfinite(worst) else None)
