"""Sweep, check and time GEMM kernels.

Each name is imported on first use, so `import workbench` loads no torch, Triton, plotly or widgets.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench import plots
    from workbench.comparison.compare import compare
    from workbench.fitting.fit import fit_policy
    from workbench.fitting.public import load_policy
    from workbench.formats.importing import import_results
    from workbench.formats.models.recording import record_gemms
    from workbench.formats.problems import load_problems
    from workbench.model.errors import InputError, WorkbenchError
    from workbench.model.problem import Problem
    from workbench.numerics.quantize import Quantized, quantize, reference
    from workbench.results.results import Results, open_results
    from workbench.runtime.accelerate import accelerate
    from workbench.runtime.matmul import grouped_matmul, matmul
    from workbench.sweeps.inspection import inspect_kernel
    from workbench.sweeps.sweep import sweep
    from workbench.tuning.explanation.explain import explain
    from workbench.tuning.inductor import add_to_inductor
    from workbench.tuning.score import score_policies
    from workbench.tuning.whole_model.tune import tune
    from workbench.widgets.panel import Workbench

__version__ = "0.2.0"

__all__ = [
    "InputError",
    "Problem",
    "Quantized",
    "Results",
    "Workbench",
    "WorkbenchError",
    "accelerate",
    "add_to_inductor",
    "compare",
    "explain",
    "fit_policy",
    "grouped_matmul",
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
    "tune",
]

_HOMES = {
    "InputError": "model.errors",
    "Problem": "model.problem",
    "Quantized": "numerics.quantize",
    "Results": "results.results",
    "Workbench": "widgets.panel",
    "WorkbenchError": "model.errors",
    "accelerate": "runtime.accelerate",
    "add_to_inductor": "tuning.inductor",
    "compare": "comparison.compare",
    "explain": "tuning.explanation.explain",
    "fit_policy": "fitting.fit",
    "grouped_matmul": "runtime.matmul",
    "import_results": "formats.importing",
    "inspect_kernel": "sweeps.inspection",
    "load_policy": "fitting.public",
    "load_problems": "formats.problems",
    "matmul": "runtime.matmul",
    "open_results": "results.results",
    "quantize": "numerics.quantize",
    "record_gemms": "formats.models.recording",
    "reference": "numerics.quantize",
    "score_policies": "tuning.score",
    "sweep": "sweeps.sweep",
    "tune": "tuning.whole_model.tune",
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
