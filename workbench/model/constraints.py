"""What a config asks of a problem's shape, as data that an exporter can write out."""

from dataclasses import dataclass

from workbench.model.problem import MAX_SIZE, Problem


@dataclass(frozen=True)
class ShapeConstraint:
    dim: str
    """M, N or K."""
    why: str
    multiple_of: int = 1
    minimum: int = 1
    maximum: int = MAX_SIZE

    def violation(self, problem: Problem) -> str | None:
        size = getattr(problem, self.dim)
        if size % self.multiple_of:
            return f"{self.dim}={size} is not a multiple of {self.multiple_of}: {self.why}"
        if size < self.minimum:
            return f"{self.dim}={size} is below {self.minimum}: {self.why}"
        if size > self.maximum:
            return f"{self.dim}={size} is above {self.maximum}: {self.why}"
        return None
