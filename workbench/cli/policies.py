"""The commands on policies: `fit`, `score`, `pick` and `export`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

import workbench
from workbench.cli import options
from workbench.model.errors import InputError, unknown


def fit(
    context: Context,
    output: options.PolicyFile,
    db: options.Db = None,
    kind: Annotated[str, Option(help="table, tree or model.")] = "tree",
    max_kernels: Annotated[int | None, Option(min=1, help="Default: 16 for a tree, else any number.")] = None,
    max_leaves: Annotated[int, Option(min=1, help="For a tree.")] = 64,
    problems: options.Problems = None,
    baseline: Annotated[str, Option(help="The policy whose picks stay unless they are beaten.")] = "vendor",
    margin: Annotated[float, Option(min=0, help="By how much: 0.01 is 1%.")] = 0.01,
    vendor: Annotated[bool, Option(help="Let the vendor's library compete, or be only the fallback.")] = True,
    family: options.Families = None,
    dtype: Annotated[str | None, Option(help="Only this datatype's rows.")] = None,
    device: options.Device = None,
    cu_count: options.CuCount = None,
    layout: options.LayoutFilter = None,
    mode: options.Mode = None,
    out_dtype: options.OutDtypeFilter = None,
    d_operands: options.DOperandsFilter = None,
    fast_accumulation: options.SwitchFilter = None,
    activation: options.ActivationFilter = None,
    accumulate: options.SwitchFilter = None,
    batched: options.SwitchFilter = None,
    grouped: options.SwitchFilter = None,
    run: options.Run = None,
    seed: Annotated[int, Option(min=0, help="For the folds.")] = 0,
    force: options.Force = False,
    tp: options.Tp = 1,
    ep: options.Ep = None,
    m: options.Tokens = None,
) -> None:
    """Fit a policy to a store's results, and print its held-out scores and a tree's rules."""
    from workbench.results.output import check_target

    check_target(output.expanduser(), force)
    policy = workbench.fit_policy(
        db,
        kind,
        max_kernels=max_kernels,
        max_leaves=max_leaves,
        problems=problems or None,
        tp=tp,
        ep=ep,
        m=m,
        baseline=baseline,
        margin=margin,
        vendor=vendor,
        family=family or None,
        run=options.run_named(run),
        seed=seed,
        **_filters(context),
    )
    policy.export(output, "json", force=force)
    print(policy if kind == "tree" else "\n".join(policy.summary()))
    print(f"Wrote {output}", file=sys.stderr)


def score(
    context: Context,
    policies: Annotated[list[str], Argument(metavar="POLICY...", help=options.POLICY_HELP)],
    db: options.Db = None,
    baseline: Annotated[
        str | None, Option(help="A policy. Naming one makes a regression exit with 1.")
    ] = None,
    confirm: Annotated[
        bool, Option("--confirm", help="Check and time the picks now. Needs no sweep.")
    ] = False,
    format: Annotated[str, Option(help="text, markdown, or csv with a row for each shape.")] = "text",
    problems: options.Problems = None,
    vendor: Annotated[
        bool | None,
        Option(help="Count the vendor's library among the best. Default: as fitted.", show_default=False),
    ] = None,
    family: options.Families = None,
    dtype: Annotated[list[str] | None, Option(help="Only this datatype's rows. Can repeat.")] = None,
    device: options.Device = None,
    cu_count: options.CuCount = None,
    layout: options.LayoutFilter = None,
    mode: options.Mode = None,
    out_dtype: options.OutDtypeFilter = None,
    d_operands: options.DOperandsFilter = None,
    fast_accumulation: options.SwitchFilter = None,
    activation: options.ActivationFilter = None,
    accumulate: options.SwitchFilter = None,
    batched: options.SwitchFilter = None,
    grouped: options.SwitchFilter = None,
    run: options.Run = None,
    seed: Annotated[int, Option(min=0, help="With --confirm: the first of the two seeds.")] = 0,
    kernel_timeout: Annotated[float, Option(min=0.001, help="With --confirm: seconds for one kernel.")] = 60,
    tp: options.Tp = 1,
    ep: options.Ep = None,
    m: options.Tokens = None,
) -> None:
    """Print policies' held-out efficiency, and their speedups over a baseline and the vendor's library."""
    if format not in options.REPORT_FORMATS:
        raise unknown("format", format, options.REPORT_FORMATS)
    scores = workbench.score_policies(
        policies,
        db,
        baseline="vendor" if baseline is None else baseline,
        problems=problems or None,
        tp=tp,
        ep=ep,
        m=m,
        confirm=confirm,
        vendor=vendor,
        family=family or None,
        run=options.run_named(run),
        seed=seed,
        kernel_timeout_s=kernel_timeout,
        **_filters(context),
    )
    options.print_report(scores, format)
    raise Exit(int(len(scores.failures) > 0 or (baseline is not None and len(scores.regressions) > 0)))


def _filters(context: Context) -> dict[str, Any]:
    """The command's flags that choose among a store's rows, as `fit_policy` takes them."""
    from workbench.fitting.fit import FILTERS

    return {name: context.params[name] for name in FILTERS if context.params.get(name) not in (None, (), [])}


def pick(
    context: Context,
    policy: options.Policy,
    sizes: Annotated[
        list[str] | None, Argument(metavar="[M N K]", help="Or MxNxK.", show_default=False)
    ] = None,
    problems: Annotated[
        list[str] | None, Option(help="Print a CSV of picks for these instead. Can repeat.")
    ] = None,
    family: Annotated[str | None, Option(help="Whose kernels a rule picks: a name or a kernel file.")] = None,
    arch: Annotated[str | None, Option(help="The architecture to pick for.")] = None,
    dtype: Annotated[str | None, Option(help="The datatype to pick for.")] = None,
    batch: options.Batch = None,
    experts: options.Experts = None,
    activation: options.Activation = None,
    accumulate: options.Accumulate = False,
    out_dtype: options.OutDtype = None,
    tp: options.Tp = 1,
    ep: options.Ep = None,
    m: options.Tokens = None,
) -> None:
    """Print the kernel that a policy picks, and on standard error why."""
    from workbench.fitting.public import policy_for
    from workbench.formats.tables.cells import sizes as checked_sizes
    from workbench.results.output import csv_text

    words = [word for text in sizes or () for word in text.lower().split("x")]
    if len(words) != (0 if problems else 3):
        raise InputError("give a shape as M N K, or else --problems; a batch size goes in --batch")
    source, kind = problems or workbench.Problem(*checked_sizes(*words)), options.problem_options(context)
    listed = workbench.load_problems(source, out_dtype=out_dtype, tp=tp, ep=ep, m=m, **kind)
    loaded = policy_for(policy, listed, family=family, arch=arch, dtype=dtype)
    options.say_which(policy, loaded)
    if problems:
        print(csv_text(loaded.picks(listed)), end="")
        return
    picked = loaded.pick(listed[0])
    print(picked.kernel)
    print(picked.why, file=sys.stderr)


def export(
    policy: options.Policy,
    output: Annotated[
        Path, Option("--output", "-o", help="A file; for other tools' configs a folder.", show_default=False)
    ],
    format: Annotated[
        str | None,
        Option(
            help="json, csv, python, cpp, vllm, sglang, vllm-moe, sglang-moe or aiter-triton. "
            "Default: by the file's ending."
        ),
    ] = None,
    problems: Annotated[list[str] | None, Option(help="Write a table over these shapes. Can repeat.")] = None,
    db: Annotated[Path | None, Option(help="For other tools' configs: the store with their times.")] = None,
    batch: options.Batch = None,
    experts: options.Experts = None,
    family: Annotated[str | None, Option(help="Whose kernels a tile rule picks.")] = None,
    arch: Annotated[str | None, Option(help="The architecture that a tile rule picks for.")] = None,
    dtype: Annotated[str | None, Option(help="The datatype to pick for.")] = None,
    force: options.Force = False,
    tp: options.Tp = 1,
    ep: options.Ep = None,
    m: options.Tokens = None,
) -> None:
    """Write a fitted policy or a tile rule in a form that needs no package, and print the files' paths."""
    from workbench.fitting.public import policy_for
    from workbench.formats.problems import for_model

    source = for_model(problems or None, tp, ep, m)
    listed = workbench.load_problems(source, batch=batch, experts=experts) if source else None
    loaded = policy_for(policy, listed or (), family=family, arch=arch, dtype=dtype)
    paths = loaded.export(output, format, problems=listed, db=db, force=force)
    options.say_which(policy, loaded)
    print(*paths, sep="\n")
