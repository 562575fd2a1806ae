"""Sweep, check and time GEMM kernels.

Each name is imported on first use, so `import workbench` loads no torch, Triton, plotly or widgets.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench import plots
    from workbench.formats.problems import load_problems
    from workbench.model.errors import InputError, WorkbenchError
    from workbench.model.problem import Problem
    from workbench.numerics.product import reference
    from workbench.numerics.quantize import Quantized, quantize
    from workbench.results.results import Results, open_results
    from workbench.widgets.panel import Workbench
    from workbench.workflows.compare import compare
    from workbench.workflows.fit import fit_policy
    from workbench.workflows.inspection import inspect_kernel
    from workbench.workflows.policy_loading import load_policy
    from workbench.workflows.score import score_policies
    from workbench.workflows.sweep import sweep

__version__ = "0.1.0"

__all__ = [
    "InputError",
    "Problem",
    "Quantized",
    "Results",
    "Workbench",
    "WorkbenchError",
    "compare",
    "fit_policy",
    "inspect_kernel",
    "load_policy",
    "load_problems",
    "open_results",
    "plots",
    "quantize",
    "reference",
    "score_policies",
    "sweep",
]

_HOMES = {
    "InputError": "model.errors",
    "Problem": "model.problem",
    "Quantized": "numerics.quantize",
    "Results": "results.results",
    "Workbench": "widgets.panel",
    "WorkbenchError": "model.errors",
    "compare": "workflows.compare",
    "fit_policy": "workflows.fit",
    "inspect_kernel": "workflows.inspection",
    "load_policy": "workflows.policy_loading",
    "load_problems": "formats.problems",
    "open_results": "results.results",
    "quantize": "numerics.quantize",
    "reference": "numerics.product",
    "score_policies": "workflows.score",
    "sweep": "workflows.sweep",
}


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("workbench.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f"workbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
