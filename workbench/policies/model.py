"""The `model` selector: the kernel with the least predicted cost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.policies import fields
from workbench.policies.candidate import VENDOR, Candidate, Shape, first_legal, reachable
from workbench.policies.cost_model import CostModel
from workbench.policies.table import Ranking
from workbench.policies.tree import Tree


@dataclass(frozen=True, eq=False)
class Model:
    costs: CostModel
    kernels: list[Candidate]
    vendor_competes: bool
    margin: float
    baseline: Tree
    """The baseline's picks, as data. One stays unless another is predicted to be faster by the margin."""
    measured: Mapping[Shape, Candidate]
    """A reading beats a prediction, so the fitted shapes keep their winners."""
    kind = "model"

    def rank(self, shape: Shape) -> tuple[Ranking, str]:
        rivals = [*self.kernels, *[VENDOR] * self.vendor_competes]
        if not rivals:
            return (), "no kernel was worth keeping"
        costs = self.costs.log_costs([shape], rivals)[0]
        kept = first_legal(self.baseline.rank(shape)[0], shape)
        favoured = costs - math.log1p(self.margin) * np.array([kernel == kept for kernel in rivals])
        order = np.argsort(favoured, kind="stable").tolist()
        if shape in self.measured:
            return reachable([self.measured[shape], *(rivals[j] for j in order)]), "this shape was measured"
        legal = [j for j in order if rivals[j].admits(shape)]
        why = "predicted fastest"
        if len(legal) > 1 and (lead := math.expm1(costs[legal[1]] - costs[legal[0]])) >= 0:
            why += f", {lead:.1%} ahead of {rivals[legal[1]].name}"
        elif len(legal) > 1:
            why = f"the baseline's pick, which no kernel is predicted to beat by {self.margin:.1%}"
        first = [rivals[j] for j in legal[:1]]
        return reachable([*first, *(rivals[j] for j in order)]), why if legal else "no kernel is legal"

    def to_data(self, index: Mapping[Candidate, int]) -> dict[str, Any]:
        measured = [{"shape": shape, "kernel": index.get(kernel)} for shape, kernel in self.measured.items()]
        options = {"vendor_competes": self.vendor_competes, "margin": self.margin}
        return (
            options | {"baseline": self.baseline.to_data(index), "measured": measured} | self.costs.to_data()
        )

    @classmethod
    def from_data(cls, data: Any, kernels: Sequence[Candidate]) -> "Model":
        measured = {
            fields.shape(r["shape"]): fields.kernel_at(r["kernel"], kernels) for r in data["measured"]
        }
        vendor, margin = fields.typed(data["vendor_competes"], bool), fields.number(data["margin"])
        if margin < 0:
            raise ValueError("the margin is negative")
        baseline = Tree.from_data(data["baseline"], kernels)
        return cls(CostModel.from_data(data), list(kernels), vendor, margin, baseline, measured)

    def __str__(self) -> str:
        return (
            f"The measured winner on {len(self.measured)} shapes. Elsewhere the least predicted cost, "
            f"from a roofline with wave quantisation and a learned correction."
        )
