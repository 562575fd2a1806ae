"""How much device memory measuring a problem takes."""

import math

from workbench.model.device import Device
from workbench.model.problem import Problem

_MAX_SETS = {"gpu": 512, "cpu": 32}
"""Each set costs a bind and a graph node."""
_CHECK_TEMPORARIES_BYTES = 2**31


def operand_sets(problem: Problem, device: Device) -> tuple[int, bool]:
    """How many copies of the operands to rotate through, and whether each then starts out cold.

    Twice the L2 has to pass between two uses of a copy. One copy of three times the L2 evicts itself.
    """
    nbytes = problem.input_bytes + problem.output_bytes
    needed = 1 if nbytes >= 3 * device.l2_bytes else 1 + math.ceil(2 * device.l2_bytes / nbytes)
    limit = _MAX_SETS[device.kind]
    return min(needed, limit), needed <= limit


def footprint_bytes(problem: Problem, device: Device) -> int:
    """The rotating copies, a pristine copy of the inputs, the reference, and the check's temporaries."""
    sets, _ = operand_sets(problem, device)
    kept = (sets + 1) * problem.input_bytes + sets * problem.output_bytes + 4 * problem.M * problem.N
    return kept + min(_CHECK_TEMPORARIES_BYTES, 8 * kept)
