"""The commands on sweeps and results: `shapes`, `expand`, `sweep`, `explain`, `import` and `results`."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import workbench
from workbench.cli import options
from workbench.model.errors import InputError, unknown
from workbench.model.problem import as_row

_WINNER_COLUMNS = [*"MNK", "dtype", "kernel", "latency_us", "tflops", "baseline_us", "speedup", "stage"]
_FORMATS = ("csv", "ck", "parquet")


def shapes(
    context: Context,
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...", help="Files, suites, or shapes as MxNxK,MxNxK.")
    ],
    tp: options.Tp = 1,
    ep: options.Ep = None,
    m: options.Tokens = None,
    backward: options.Backward = False,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    add: options.DOperands = None,
    fast_accumulation: options.FastAccumulation = False,
    batch: options.Batch = None,
    experts: options.Experts = None,
    experts_per_token: options.ExpertsPerToken = None,
    routing: options.Routing = None,
    activation: options.Activation = None,
    accumulate: options.Accumulate = False,
    out_dtype: options.OutDtype = None,
) -> None:
    """Print problems as CSV: from tables, logs of AITER, hipBLASLt or TunableOp, a trace, or a model."""
    import pandas as pd

    from workbench.model.columns import ADDED
    from workbench.results.output import csv_text

    kind = options.problem_options(context)
    kind |= {"dtype": dtype, "layout": layout, "out_dtype": out_dtype}
    problems = workbench.load_problems(sources, tp=tp, ep=ep, m=m, backward=backward, **kind)
    table = pd.DataFrame(map(as_row, problems))
    table = table[[*table.columns.drop(ADDED), *ADDED]]  # Release 0.1's columns keep their places.
    table["weight"] = table["weight"].map("{:.15g}".format)  # A call count keeps all its digits.
    print(csv_text(table), end="")


def expand(
    space: options.Space = None,
    family: options.Families = None,
    arch: options.Arch = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    batch: options.Batch = None,
    experts: options.Experts = None,
    activation: options.Activation = None,
    accumulate: options.Accumulate = False,
    out_dtype: options.OutDtype = None,
    rejected: Annotated[bool, Option("--rejected", help="Print the illegal combinations, and why.")] = False,
    max_instances: options.MaxInstances = None,
    seed: options.Seed = 0,
) -> None:
    """Print a sweep's legal kernels, one name a line. Needs no GPU and no compiler."""
    from workbench.sweeps.plan import choose_dtype, choose_spaces, list_kernels
    from workbench.sweeps.target import choose_target

    target = choose_target(family, arch, compile_only=True)
    dtype = choose_dtype(target, dtype)
    spaces = choose_spaces(target, space, dtype, (layout or "rcr").lower(), (experts or 1) > 1)
    for warning in spaces.warnings:
        print(warning, file=sys.stderr)
    kind = {"batch": batch or 1, "activation": activation, "accumulate": accumulate, "out_dtype": out_dtype}
    listing = list_kernels(target, spaces, dtype, layout, max_instances, seed, experts=experts or 1, **kind)
    legal = illegal = 0
    for name, reason in listing:
        legal, illegal = legal + (reason is None), illegal + (reason is not None)
        if (reason is not None) == rejected:
            print(f"{name}\t{reason}" if rejected else name)
    print(f"{legal:,} legal, {illegal:,} rejected on {target.arch.name}", file=sys.stderr)


def sweep(
    context: Context,
    problems: Annotated[list[str], Option(help="A file, a suite, or shapes as MxNxK,MxNxK. Can repeat.")],
    space: options.Space = None,
    family: options.Families = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    add: options.DOperands = None,
    fast_accumulation: options.FastAccumulation = False,
    batch: options.Batch = None,
    experts: options.Experts = None,
    experts_per_token: options.ExpertsPerToken = None,
    routing: options.Routing = None,
    activation: options.Activation = None,
    accumulate: options.Accumulate = False,
    out_dtype: options.OutDtype = None,
    arch: options.Arch = None,
    db: options.Db = None,
    csv: Annotated[Path | None, Option(help="Write a row for each problem and kernel here.")] = None,
    mode: options.TimingMode = "burst",
    seed: options.Seed = 0,
    fresh: Annotated[
        bool, Option("--fresh", help="Measure again what the store holds, and keep both.")
    ] = False,
    compile_only: Annotated[
        bool, Option("--compile-only", help="Build and inspect, but run nothing.")
    ] = False,
    max_instances: options.MaxInstances = None,
    kernel_timeout: options.KernelTimeout = 60,
    time_budget: options.TimeBudget = None,
    top_k: Annotated[
        int | None, Option(min=1, help="Only each shape's k best kernels by prediction.")
    ] = None,
    policy: Annotated[
        str | None, Option(help="The model for --top-k. Default: fit one on the store.")
    ] = None,
    devices: options.Devices = None,
    scheduler: options.Scheduler = None,
    refine: options.Refine = 0,
    tp: options.Tp = 1,
    ep: options.Ep = None,
    m: options.Tokens = None,
    backward: options.Backward = False,
) -> None:
    """Compile, check and time kernels, and print the best for each problem as CSV."""
    from workbench.model.reading import NO_MODE
    from workbench.results.caveats import was_interpreted
    from workbench.results.labels import job_column, kind_columns
    from workbench.results.output import check_writable, csv_text
    from workbench.results.results import builds, store_path
    from workbench.sweeps.plan import choose_dtype
    from workbench.sweeps.target import choose_target

    if csv is not None:
        for other in filter(None, (store_path(db), space, *problems, *(family or ()))):
            if os.path.realpath(csv.expanduser()) == os.path.realpath(os.path.expanduser(other)):  # noqa: PTH111
                raise InputError(f"--csv would overwrite {csv}, which this sweep reads")
        check_writable(csv.expanduser())
    kind = options.problem_options(context)
    listed = list(workbench.load_problems(problems, tp=tp, ep=ep, m=m, backward=backward, **kind))
    if out_dtype is not None:
        # The datatype is settled first, because `sweep` drops an output type that its datatype lacks.
        chosen = choose_dtype(
            choose_target(family, arch, compile_only, client=scheduler, may_interpret=True), dtype
        )
        typed = (each if each.dtype and not dtype else each.with_dtype(chosen) for each in listed)
        listed = [replace(each, out_dtype=out_dtype) for each in typed]
    try:
        results = workbench.sweep(
            listed,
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
            refine=refine,
        )
    except KeyboardInterrupt:
        print("Interrupted. The finished rows are stored, and the same command resumes.", file=sys.stderr)
        raise
    if csv is not None:
        results.to_csv(csv)

    rows, kinds = results.df, kind_columns(results.df)
    if was_interpreted(rows).any():
        table = rows[[*"MNK", "dtype", *kinds, "kernel", "status", "error", "reason"]]
    elif results.runs["mode"].item() == NO_MODE:
        table = builds(rows)
    else:
        where = ["device"] * (rows["device"].nunique() > 1)
        table = results.best(vendor=False)[[*_WINNER_COLUMNS, *where, *kinds, *job_column(rows)]]
    print(csv_text(table), end="")
    print(results, file=sys.stderr)
    print(f"Stored as run {results.run} in {results.path}", file=sys.stderr)
    raise Exit(0 if results.passed else 1)


def explain(
    problems: Annotated[str, Option(help="One shape as MxNxK, or a file with one problem.")],
    db: options.Db = None,
    run: options.Run = None,
    kernel: Annotated[str | None, Option(help="A kernel's name. Default: the fastest.")] = None,
    dtype: Annotated[str | None, Option(help="The problem's datatype, if the store has several.")] = None,
    counters: Annotated[bool, Option("--counters", help="Also launch it under Nsight Compute.")] = False,
) -> None:
    """Say what limits a kernel on a problem, and what to try."""
    found = workbench.open_results(db, run=options.run_named(run))
    print(workbench.explain(found, workbench.load_problems(problems, dtype=dtype), kernel, counters))


def import_files(
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="Results of CK, AITER, TunableOp or hipblaslt-bench, a table of times, or a store.",
        ),
    ],
    db: options.Db = None,
    device: Annotated[str | None, Option(help="A name for the device, in place of the files' own.")] = None,
    arch: Annotated[str | None, Option(help="The architecture, for rows that do not say.")] = None,
    cu_count: Annotated[
        int | None, Option(min=1, help="The number of CUs, for rows that do not say.")
    ] = None,
    mode: Annotated[str | None, Option(help="burst or sustained, for rows that do not say.")] = None,
    dtype: Annotated[str | None, Option(help="The datatype, for rows that do not say.")] = None,
) -> None:
    """Add other tools' results, or another store's, to a store."""
    done = workbench.import_results(
        files, db, device=device, arch=arch, cu_count=cu_count, mode=mode, dtype=dtype
    )
    print(done, file=sys.stderr)


def results(
    db: options.Db = None,
    run: options.Run = None,
    best: Annotated[bool, Option("--best", help="Only each problem's winner.")] = False,
    format: Annotated[
        str | None, Option(help="csv, ck (CSV with CK's columns) or parquet. Default: by the file's ending.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Default: standard output.")] = None,
) -> None:
    """Write out a store's rows, as CSV or Parquet."""
    from workbench.results.caveats import caveats
    from workbench.results.output import ck_table, csv_text

    format = format or ("parquet" if output and output.suffix.lower() in (".parquet", ".pq") else "csv")
    if format not in _FORMATS:
        raise unknown("format", format, _FORMATS)
    if format == "parquet" and output is None:
        raise InputError("Parquet needs a file; give -o FILE")
    found = workbench.open_results(db, run=options.run_named(run))
    for note in caveats(found.df):
        print(note, file=sys.stderr)
    if output is None:
        rows = found.best() if best else found.df
        print(csv_text(ck_table(rows) if format == "ck" else rows), end="")
    elif format == "parquet":
        found.to_parquet(output, best=best)
    else:
        found.to_csv(output, best=best, ck=format == "ck")
