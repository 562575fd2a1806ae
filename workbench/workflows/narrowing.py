"""A plan in which each problem has kernels of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from workbench.engine.cells import Kernel
from workbench.model.problem import Problem
from workbench.model.reading import BASELINE
from workbench.workflows.plan import Plan

Cells = Mapping[Problem, Sequence[tuple[Kernel, str | None]]]


@dataclass(frozen=True)
class NarrowedPlan(Plan):
    chosen: Cells = field(default_factory=dict)

    def cells(self, problem: Problem) -> Iterator[tuple[Kernel, str | None]]:
        return iter(self.chosen[problem])

    @property
    def kernel_count(self) -> int:
        kernels = (kernel for cells in self.chosen.values() for kernel, illegal in cells if not illegal)
        return len(
            {(kernel.family.name, kernel.config) for kernel in kernels if kernel.family.name != BASELINE}
        )
