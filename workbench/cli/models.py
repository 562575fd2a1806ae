"""The command on whole models: `tune`."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import workbench
from workbench.cli import options
from workbench.model.errors import InputError, unknown
from workbench.model.problem import Problem


def tune(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A model's config.json or its folder, a trace, or a log.")
    ],
    output: options.PolicyFile,
    tp: options.Tp = 1,
    ep: Annotated[int, Option(min=1, help="The expert-parallel size.")] = 1,
    m: options.Tokens = None,
    backward: options.Backward = False,
    dtype: options.Dtype = None,
    family: options.Families = None,
    space: Annotated[str | None, Option(help="A sweep file or a preset's name, to start from.")] = None,
    max_instances: options.MaxInstances = None,
    top_k: Annotated[int, Option(min=1, help="How many kernels to measure on a shape before refining.")] = 12,
    refine: options.Refine = 2,
    time_budget: options.TimeBudget = None,
    db: options.Db = None,
    mode: options.TimingMode = "burst",
    devices: options.Devices = None,
    scheduler: options.Scheduler = None,
    format: Annotated[str, Option(help="text, markdown, or csv with a row for each layer.")] = "text",
    force: options.Force = False,
) -> None:
    """Tune all of a model's GEMMs, write one policy file, and print the time of a pass before and after."""
    from workbench.fitting.export import format_of
    from workbench.results.output import check_writable
    from workbench.tuning.whole_model.tune import PLAN_CHECK

    if format not in options.REPORT_FORMATS:
        raise unknown("format", format, options.REPORT_FORMATS)
    output = output.expanduser()
    if (named := format_of(output)) not in (None, "json"):
        raise InputError(
            f"tune writes a policy file, which is JSON, and the ending of {output.name} means {named}; "
            "give -o a name that ends in .json, and make other formats of it with export"
        )
    check_writable(output)
    earlier = _tuned_problems(output) if output.is_file() and not force else set()
    context = copy_context()
    context.run(PLAN_CHECK.set, partial(_refuse_to_lose, earlier, output))
    policy = context.run(
        workbench.tune,
        source,
        tp=tp,
        ep=ep,
        m=m,
        backward=backward,
        dtype=dtype,
        family=family or None,
        space=space,
        max_instances=max_instances,
        top_k=top_k,
        refine=refine,
        time_budget_s=time_budget,
        db=db,
        mode=mode,
        devices=devices,
        client=scheduler,
    )
    report = policy.report
    policy.export(output, "json", force=True)
    if format == "csv":
        print(*report.notes, sep="\n", file=sys.stderr)
    options.print_report(report, format)
    print(f"Wrote {output}", file=sys.stderr)
    raise Exit(int(len(policy.failures) > 0))


def _refuse_to_lose(earlier: set[tuple[str, str]], output: Path, problems: Sequence[Problem]) -> None:
    from workbench.policies.candidate import shape_of, shape_text

    if not earlier <= {(str(problem.spec), shape_text(shape_of(problem))) for problem in problems}:
        raise InputError(f"{output} has other problems than these; --force replaces it")


def _tuned_problems(path: Path) -> set[tuple[str, str]]:
    """Each kind and shape in a tuned policy. A run that has them all, as when it resumes, may replace it."""
    from workbench.policies.candidate import shape_text
    from workbench.policies.policy_set import PolicySet

    with suppress(InputError):
        if isinstance(policy := workbench.load_policy(path), PolicySet):
            return {(each.scope.what, shape_text(shape)) for each in policy.policies for shape in each.shapes}
    raise InputError(f"{path} exists, and tune did not write it; --force replaces it")
