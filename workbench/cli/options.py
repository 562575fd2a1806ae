"""The arguments that several commands share."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from workbench.model.columns import ADDED
from workbench.model.errors import InputError, one_line
from workbench.model.spec import ACTIVATIONS

Space = Annotated[
    str | None, Argument(metavar="[SWEEP.json]", help="A sweep file or a preset's name.", show_default=False)
]
Families = Annotated[
    list[str] | None,
    Option("--family", help="A family's name, a kernel file, or a folder of sources. Can repeat."),
]
Arch = Annotated[str | None, Option(help="An architecture such as sm_90 or gfx942. Default: this machine's.")]
Dtype = Annotated[str | None, Option(help="A datatype such as bf16. Replaces the problems' own.")]
Layout = Annotated[str | None, Option(help="rcr, rrr, crr or ccr. Replaces the problems' own.")]
DOperands = Annotated[
    list[str] | None, Option("--add", help="A D operand: bias, row_bias or residual. Can repeat.")
]
FastAccumulation = Annotated[
    bool, Option("--fast-accumulation", help="Let fp8 sums stay in the tensor cores.")
]
Batch = Annotated[int | None, Option(min=1, help="How many independent GEMMs of each shape one call does.")]
Experts = Annotated[int | None, Option(min=1, help="Make each GEMM grouped: this many experts share its M.")]
ExpertsPerToken = Annotated[int | None, Option(min=1, help="How many experts a token goes to.")]
Routing = Annotated[str | None, Option(help="skewed, uniform, or each expert's rows, as 3,0,5.")]
Activation = Annotated[str | None, Option(help=f"One of {', '.join(ACTIVATIONS)}, or none.")]
Accumulate = Annotated[bool, Option("--accumulate", help="Add the result to what C holds.")]
OutDtype = Annotated[str | None, Option(help="The type of C, such as fp32. Default: the datatype's own.")]
MaxInstances = Annotated[int | None, Option(min=1, help="Sample at most this many kernels of each family.")]
Tp = Annotated[int, Option(min=1, help="For a model's config.json: the tensor-parallel size.")]
Ep = Annotated[
    int | None,
    Option(min=1, help="For a model's config.json: the expert-parallel size. Gives grouped GEMMs."),
]
Tokens = Annotated[
    str | None, Option(metavar="LIST", help="For a model's config.json: token counts, as 1,16,256.")
]
Backward = Annotated[
    bool, Option("--backward", help="For a model's config.json: add the backward pass's GEMMs.")
]
TimingMode = Annotated[str, Option(help="burst rests between samples; sustained heats the card.")]
Devices = Annotated[
    str | None, Option(metavar="LIST", help="all, or GPUs' numbers such as 0,1. Default: the first GPU.")
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on all the devices of this Dask scheduler's workers.")
]
KernelTimeout = Annotated[float, Option(min=0.001, help="Seconds for one kernel on one problem.")]
TimeBudget = Annotated[float | None, Option(min=0.001, help="Stop measuring after this many seconds.")]
Refine = Annotated[
    int, Option(min=0, metavar="ROUNDS", help="Then try the neighbours of each shape's best kernels.")
]
Seed = Annotated[int, Option(min=0, help="For sampling, the order of measuring, and operands' addresses.")]


POLICY_HELP = (
    "A policy file, a vLLM or AITER config, file.py:function, vendor, bundled, a bundled one by name: "
    "bundled:h200-bf16, or a tile rule: gfx1151."
)

Policy = Annotated[str, Argument(metavar="POLICY", help=POLICY_HELP, show_default=False)]
PolicyFile = Annotated[Path, Option("--output", "-o", help="The policy file to write.", show_default=False)]
Db = Annotated[Path | None, Option(help="The result store. Default: your own; see doctor.")]
Problems = Annotated[list[str] | None, Option(help="Only these shapes, with their weights. Can repeat.")]
Force = Annotated[bool, Option("--force", help="Replace what exists.")]
Device = Annotated[str | None, Option(help="Only this device's rows: part of its name, or its architecture.")]
CuCount = Annotated[int | None, Option(help="Only the rows of a device with this many CUs.")]
LayoutFilter = Annotated[str | None, Option(help="Only this layout's rows.")]
Mode = Annotated[str | None, Option(help="Only this timing mode's rows.")]
OutDtypeFilter = Annotated[str | None, Option(help="Only the rows with this output type.")]
DOperandsFilter = Annotated[
    str | None, Option(help="Only the rows with these, such as bias+residual, or '' for none.")
]
SwitchFilter = Annotated[
    bool | None, Option(help="Only the rows that have this, or only those that do not.", show_default=False)
]
ActivationFilter = Annotated[str | None, Option(help="Only the rows with this activation, or '' for none.")]
Run = Annotated[str | None, Option(help="Only this run's rows: its number, or last.")]

REPORT_FORMATS = ("text", "markdown", "csv")


def problem_options(context: Context) -> dict[str, Any]:
    """The keywords of `load_problems` for those flags of the kind of GEMM that the command was given.

    The datatypes and the layout are not among them, since each command applies those in its own way.
    """
    given = {name: context.params.get(name) for name in ("fast_accumulation", *ADDED)}
    given["d_operands"] = context.params.get("add")
    return {name: value for name, value in given.items() if value or value == ""}


def print_report(report: Any, format: str) -> None:
    """Prints scores, or a model's report, in one of REPORT_FORMATS."""
    from workbench.results.output import csv_text

    if format == "text":
        print(report)
    else:
        print(csv_text(report.df) if format == "csv" else report.to_markdown(), end="")


def run_named(text: str | None) -> Any:
    """The value of `--run` as `open_results` takes it: None, "last" or a number."""
    if text not in (None, "last") and not (text.isascii() and text.isdecimal() and len(text) < 18):
        raise InputError(f"run cannot be {one_line(text, 40)!r}; accepted: a run's number, or last")
    return text if text in (None, "last") else int(text)


def say_which(source: str, loaded: Any) -> None:
    """Says which of the bundled policies the name `bundled` led to, and if any is of earlier kernels."""
    from workbench.policies.fitted import outdated_notes

    which = [f"{loaded.name} covers {loaded.scope}"] if source == "bundled" else []
    for line in (*which, *outdated_notes(loaded)):
        print(line, file=sys.stderr)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Prints each warning as one line, without the source line that raised it."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {one_line(message)}", file=sys.stderr
        )
        yield
