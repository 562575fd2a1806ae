from typing import Annotated

from typer import Argument, Exit, Option

import workbench
from workbench.cli import options
from workbench.cli import policy_options as shared
from workbench.model.errors import unknown

_FORMATS = ("text", "markdown", "csv")


def score(
    policies: Annotated[list[str], Argument(metavar="POLICY...", help=shared.POLICY_HELP)],
    db: shared.Db = None,
    baseline: Annotated[
        str | None, Option(help="A policy. Naming one makes a regression exit with 1.")
    ] = None,
    confirm: Annotated[
        bool, Option("--confirm", help="Check and time the picks now. Needs no sweep.")
    ] = False,
    format: Annotated[str, Option(help="text, markdown, or csv with a row for each shape.")] = "text",
    problems: shared.Problems = None,
    vendor: Annotated[
        bool | None,
        Option(help="Count the vendor's library among the best. Default: as fitted.", show_default=False),
    ] = None,
    family: options.Families = None,
    dtype: Annotated[list[str] | None, Option(help="Only this datatype's rows. Can repeat.")] = None,
    device: shared.Device = None,
    cu_count: shared.CuCount = None,
    layout: shared.Layout = None,
    mode: shared.Mode = None,
    out_dtype: shared.OutDtype = None,
    d_operands: shared.DOperands = None,
    fast_accumulation: shared.FastAccumulation = None,
    run: shared.Run = None,
    seed: Annotated[int, Option(min=0, help="With --confirm: the first of the two seeds.")] = 0,
    kernel_timeout: Annotated[float, Option(min=0.001, help="With --confirm: seconds for one kernel.")] = 60,
) -> None:
    """Print policies' held-out efficiency, and their speedups over a baseline and the vendor's library."""
    from workbench.results.csv_file import csv_text

    if format not in _FORMATS:
        raise unknown("format", format, _FORMATS)
    scores = workbench.score_policies(
        policies,
        db,
        baseline="vendor" if baseline is None else baseline,
        problems=problems or None,
        confirm=confirm,
        vendor=vendor,
        family=family or None,
        run=shared.run_named(run),
        seed=seed,
        kernel_timeout_s=kernel_timeout,
        dtype=dtype or None,
        device=device,
        cu_count=cu_count,
        layout=layout,
        mode=mode,
        out_dtype=out_dtype,
        d_operands=d_operands,
        fast_accumulation=fast_accumulation,
    )
    if format == "text":
        print(scores)
    else:
        print(csv_text(scores.df) if format == "csv" else scores.to_markdown(), end="")
    raise Exit(int(len(scores.failures) > 0 or (baseline is not None and len(scores.regressions) > 0)))
