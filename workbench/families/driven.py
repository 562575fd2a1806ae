"""Families whose kernels are checked and timed by an outside program."""

from abc import abstractmethod
from dataclasses import dataclass

from workbench.families.base import Artifact, Family, Launch, UnsupportedError
from workbench.model.device import Device
from workbench.model.problem import Problem
from workbench.model.reading import Reading
from workbench.numerics.operands import Operands


@dataclass(frozen=True)
class Batch:
    problem: Problem
    artifacts: tuple[Artifact, ...]
    device: Device
    kernel_timeout_s: float
    """The engine gives the whole batch ten times this for each kernel."""


class DrivenFamily(Family):
    @abstractmethod
    def measure(self, batch: Batch) -> list[Reading]:
        """One reading for each artifact, in order. Runs in a worker, under the device's lock."""

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        raise UnsupportedError(f"{self.name} kernels run only through their own driver")
