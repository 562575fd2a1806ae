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
    from workbench.runtime.inductor import add_to_inductor
    from workbench.runtime.matmul import matmul
    from workbench.runtime.recording import record_gemms
    from workbench.widgets.panel import Workbench
    from workbench.workflows.compare import compare
    from workbench.workflows.fit import fit_policy
    from workbench.workflows.importing import import_results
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
    "add_to_inductor",
    "compare",
    "fit_policy",
    "import_results",
    "inspect_kernel",
    "load_policy",
    "load_problems",
    "matmul",
    "open_results",
    "plots",
    "quantize",
    "record_gemms",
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
    "add_to_inductor": "runtime.inductor",
    "compare": "workflows.compare",
    "fit_policy": "workflows.fit",
    "import_results": "workflows.importing",
    "inspect_kernel": "workflows.inspection",
    "load_policy": "workflows.policy_loading",
    "load_problems": "formats.problems",
    "matmul": "runtime.matmul",
    "open_results": "results.results",
    "quantize": "numerics.quantize",
    "record_gemms": "runtime.recording",
    "reference": "numerics.product",
    "score_policies": "workflows.score",
    "sweep": "workflows.sweep",
}


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("workbench.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(f"workbench.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return list(__all__)
