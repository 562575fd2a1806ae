"""What a config asks of a problem's shape, as data that an exporter can write out."""

from dataclasses import dataclass

from workbench.model.problem import MAX_SIZE, Problem
from workbench.model.spec import GemmSpec


@dataclass(frozen=True)
class ShapeConstraint:
    dim: str
    """M, N, K, batch or experts."""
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


_MAX_INT8_K = (2**31 - 1) // 128**2


def layout_violation(spec: GemmSpec) -> str | None:
    if spec.b.block_k and spec.layout != "rcr":
        return f"{spec.dtype} has only the layout rcr, with its scale blocks along K"
    return None


def datatype_violation(problem: Problem) -> str | None:
    """Why no kernel of any family can solve this problem."""
    spec = problem.spec
    if spec.a.element == "int8":
        return ShapeConstraint("K", "the sum could overflow int32", maximum=_MAX_INT8_K).violation(problem)
    whole_blocks = ShapeConstraint("K", f"each scale of {spec.dtype} covers that many", spec.b.k_multiple)
    return layout_violation(spec) or whole_blocks.violation(problem)
