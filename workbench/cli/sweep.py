import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import workbench
from workbench.cli import options
from workbench.model.errors import InputError

_WINNER_COLUMNS = [
    "M",
    "N",
    "K",
    "dtype",
    "kernel",
    "latency_us",
    "tflops",
    "baseline_us",
    "speedup",
    "stage",
]


def sweep(
    problems: Annotated[list[str], Option(help="A file, a suite, or shapes as MxNxK,MxNxK. Can repeat.")],
    space: options.Space = None,
    family: options.Families = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    add: options.DOperands = None,
    fast_accumulation: options.FastAccumulation = False,
    arch: options.Arch = None,
    db: Annotated[Path | None, Option(help="The result store. Default: your own; see doctor.")] = None,
    csv: Annotated[Path | None, Option(help="Write a row for each problem and kernel here.")] = None,
    mode: Annotated[str, Option(help="burst rests between samples; sustained heats the card.")] = "burst",
    seed: options.Seed = 0,
    fresh: Annotated[
        bool, Option("--fresh", help="Measure again what the store holds, and keep both.")
    ] = False,
    compile_only: Annotated[
        bool, Option("--compile-only", help="Build and inspect, but run nothing.")
    ] = False,
    max_instances: options.MaxInstances = None,
    kernel_timeout: Annotated[float, Option(min=0.001, help="Seconds for one kernel on one problem.")] = 60,
    time_budget: Annotated[float | None, Option(min=0.001, help="Stop after this many seconds.")] = None,
    top_k: Annotated[
        int | None, Option(min=1, help="Only each shape's k best kernels by prediction.")
    ] = None,
    policy: Annotated[
        str | None, Option(help="The model for --top-k. Default: fit one on the store.")
    ] = None,
    devices: Annotated[
        str | None, Option(metavar="LIST", help="all, or GPUs' numbers such as 0,1. Default: the first GPU.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on all the devices of this Dask scheduler's workers.")
    ] = None,
) -> None:
    """Compile, check and time kernels, and print the best for each problem as CSV."""
    from workbench.results.csv_file import check_writable, csv_text
    from workbench.results.digest import builds
    from workbench.results.results import store_path

    if csv is not None:
        for other in filter(None, (store_path(db), space, *problems, *(family or ()))):
            if os.path.realpath(csv.expanduser()) == os.path.realpath(os.path.expanduser(other)):  # noqa: PTH111
                raise InputError(f"--csv would overwrite {csv}, which this sweep reads")
        check_writable(csv.expanduser())
    try:
        results = workbench.sweep(
            workbench.load_problems(
                problems, d_operands=add or None, fast_accumulation=fast_accumulation or None
            ),
            space,
            family=family,
            dtype=dtype,
            layout=layout,
            arch=arch,
            db=db,
            mode=mode,
            seed=seed,
            fresh=fresh,
            compile_only=compile_only,
            max_instances=max_instances,
            kernel_timeout_s=kernel_timeout,
            time_budget_s=time_budget,
            top_k=top_k,
            policy=policy,
            devices=devices,
            client=scheduler,
        )
    except KeyboardInterrupt:
        print("Interrupted. The finished rows are stored, and the same command resumes.", file=sys.stderr)
        raise
    if csv is not None:
        results.to_csv(csv)

    compiled = builds(results.df)
    shown = _WINNER_COLUMNS + (["device"] if results.df["device"].nunique() > 1 else [])
    print(csv_text(compiled if len(compiled) else results.best(vendor=False)[shown]), end="")
    print(results, file=sys.stderr)
    print(f"Stored as run {results.run} in {results.path}", file=sys.stderr)
    raise Exit(0 if results.passed else 1)
