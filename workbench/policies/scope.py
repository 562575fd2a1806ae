"""What one policy covers."""

from dataclasses import dataclass

from workbench.model.datatypes import DATATYPES
from workbench.model.problem import Problem
from workbench.policies.candidate import Shape


@dataclass(frozen=True)
class Scope:
    device: str
    arch: str
    cu_count: int
    mode: str
    dtype: str
    out_dtype: str
    layout: str = "rcr"
    d_operands: tuple[str, ...] = ()
    fast_accumulation: bool = False

    @classmethod
    def of(cls, problem: Problem, device: str, arch: str, cu_count: int, mode: str) -> "Scope":
        kind = problem.signature
        options = (kind.layout, kind.d_operands, kind.fast_accumulation)
        return cls(device, arch, cu_count, mode, kind.dtype, kind.out_dtype, *options)

    def problem(self, shape: Shape, weight: float = 1.0) -> Problem:
        return Problem(
            *(*shape, self.dtype, self.layout),
            out_dtype=self.out_dtype,
            d_operands=self.d_operands,
            fast_accumulation=self.fast_accumulation,
            weight=weight,
        )

    def covers(self, problem: Problem) -> bool:
        """Bare sizes are taken to be of this kind, and a problem with no dtype to have this one."""
        shape = problem.M, problem.N, problem.K
        typed = problem if problem.dtype else problem.with_dtype(self.dtype)
        return typed == self.problem(shape) or problem == Problem(*shape)

    def foreign(self, other: "Scope") -> str | None:
        """A warning, if `other` is on another device."""
        if (self.device, self.arch, self.cu_count) == (other.device, other.arch, other.cu_count):
            return None
        return f"was fitted on {self.where}, not on {other.where}: it may pick badly there"

    @property
    def yardstick(self) -> bool:
        return DATATYPES[self.dtype].yardstick

    @property
    def where(self) -> str:
        name = self.device or "an unnamed device"
        return name if self.arch == "cpu" else f"{name} ({self.arch}, {self.cu_count} CUs)"

    @property
    def what(self) -> str:
        types = self.dtype if self.out_dtype == self.dtype else f"{self.dtype} to {self.out_dtype}"
        fast = ["fast accumulation"] * self.fast_accumulation
        return ", ".join([types, self.layout, *self.d_operands, *fast])

    def __str__(self) -> str:
        return f"{self.what} on {self.where}, {self.mode} mode"
