"""The arrays of one launch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench.model.problem import Problem

Array = Any
"""A NumPy array on the CPU, a torch tensor on a GPU."""


@dataclass(frozen=True)
class Operands:
    """out[M,N] = a[M,K] @ b[N,K].T in every layout: the layout shows only in the strides."""

    problem: Problem
    a: Array
    b: Array
    out: Array
    extras: Mapping[str, Array] = field(default_factory=dict)
    """Scales and D operands by name."""
