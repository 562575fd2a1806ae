"""The commands for CI: `compare` and `report`."""

import os
import sys
from collections import deque
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option
from typer.core import TyperCommand

import workbench
from workbench.cli import options
from workbench.model.errors import InputError

_OLD_HELP = (
    "A store, a sweep's CSV, a gate's baseline, or a run in --db: its number, or last. With --problems, a "
    "variant: a kernel file, a folder with a family's sources, or KNOB=VALUE."
)


def compare(
    context: Context,
    old: Annotated[str, Argument(metavar="OLD", help=_OLD_HELP, show_default=False)],
    new: Annotated[str, Argument(metavar="NEW", help="The same kinds of thing as OLD.", show_default=False)],
    space: options.Space = None,
    db: options.Db = None,
    old_run: Annotated[str | None, Option(help="Only this run of the store OLD.")] = None,
    new_run: Annotated[str | None, Option(help="Only this run of the store NEW.")] = None,
    threshold: Annotated[float, Option(help="The least change that counts: 0.03 is 3%.")] = 0.03,
    family: options.Families = None,
    dtype: Annotated[str | None, Option(help="Only this datatype.")] = None,
    layout: Annotated[str | None, Option(help="Only this layout.")] = None,
    mode: Annotated[str | None, Option(help="Only this timing mode.")] = None,
    device: options.Device = None,
    problems: Annotated[
        list[str] | None, Option(help="Time two variants in alternation on these shapes. Can repeat.")
    ] = None,
    batch: options.Batch = None,
    experts: options.Experts = None,
    experts_per_token: options.ExpertsPerToken = None,
    routing: options.Routing = None,
    activation: options.Activation = None,
    accumulate: options.Accumulate = False,
    out_dtype: options.OutDtype = None,
    max_instances: options.MaxInstances = None,
    seed: options.Seed = 0,
    kernel_timeout: options.KernelTimeout = 60,
    code: Annotated[
        bool, Option("--code", help="Compare two variants' machine code, and run nothing.")
    ] = False,
    arch: Annotated[
        str | None, Option(help="With --code, the architecture. Default: this machine's.")
    ] = None,
    diff: Annotated[Path | None, Option(help="With --code, write every kernel's diff to this file.")] = None,
    tp: options.Tp = 1,
    ep: options.Ep = None,
    m: options.Tokens = None,
) -> None:
    """Print as CSV whether each kernel is faster, slower, the same or ambiguous on each shape."""
    from workbench.formats.problems import for_model
    from workbench.results.output import check_writable, csv_text, write_files

    if diff is not None and not code:
        raise InputError("--diff holds the differences of machine code, so it needs --code")
    if diff is not None:
        check_writable(diff := diff.expanduser())
    if problems and (db or old_run or new_run):
        raise InputError("--problems times two variants now, so it takes no --db, --old-run or --new-run")
    kind = options.problem_options(context)
    kind |= {} if out_dtype is None else {"out_dtype": out_dtype}
    if kind and not problems:
        raise InputError(f"--{next(iter(kind)).replace('_', '-')} can only apply to --problems")
    problems = for_model(problems or None, tp, ep, m)
    inputs = [old, new] if problems or code else [_stored(old, old_run, db), _stored(new, new_run, db)]
    if db and not any(map(_is_run, (old, new))):
        raise InputError("--db holds the runs that OLD and NEW name by number or as last, and neither does")
    # An output type can only be checked against its datatype.
    listed = (
        workbench.load_problems(problems, dtype=dtype if out_dtype else None, **kind) if problems else None
    )
    comparison = workbench.compare(
        *inputs,
        threshold=threshold,
        family=family or None,
        dtype=dtype,
        layout=layout,
        mode=mode,
        device=device,
        problems=listed,
        space=space,
        max_instances=max_instances,
        seed=seed,
        kernel_timeout_s=kernel_timeout,
        code=code,
        arch=arch,
    )
    if diff is not None:
        write_files({diff: "".join(f"{text}\n" for text in getattr(comparison, "diffs", {}).values())}, True)
    print(csv_text(comparison.df), end="")
    print(comparison, file=sys.stderr)
    raise Exit(0 if comparison.passed else 1)


def _stored(name: str, run: str | None, db: Path | None) -> Any:
    """The run that OLD or NEW names, opened; or the name itself if it is a file to be read whole."""
    if run is not None:
        return workbench.open_results(name, run=options.run_named(run))
    if _is_run(name) and (db or not os.path.isfile(name)):  # noqa: PTH113
        return workbench.open_results(db, run=options.run_named(name))
    return name


def _is_run(name: str) -> bool:
    return name == "last" or name.isdecimal()


class ReportCommand(TyperCommand):
    """Typer has no option that repeats and takes two values, so `-p NAME VALUE` becomes `-p NAME=VALUE`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {name for parameter in self.params for name in parameter.opts if name.startswith("-")}
        words, joined = deque(args), []
        while words:
            if (word := words.popleft()) in ("-p", "--parameter") and words:
                word = f"--parameter={(name := words.popleft())}"
                if "=" not in name and words and words[0] not in flags:
                    word += f"={words.popleft()}"
            joined.append(word)
        return super().parse_args(ctx, joined)


def report(
    notebook: Annotated[
        str,
        Argument(
            metavar="NOTEBOOK",
            help="A file, or one of the gates: correctness, performance, policy, compile.",
            show_default=False,
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="REPORT.html", help="The page to write.")],
    parameters: Annotated[
        list[str] | None,
        Option(
            "--parameter",
            "-p",
            metavar="NAME VALUE",
            help="Sets one of the notebook's parameters. Lists and maps are YAML. Can repeat.",
        ),
    ] = None,
    accept: Annotated[bool, Option("--accept", help="Record this run as the gate's new baseline.")] = False,
    junit: Annotated[Path | None, Option(help="Also write the checks here, as JUnit XML.")] = None,
    markdown: Annotated[Path | None, Option(help="Also write a summary here, as Markdown.")] = None,
) -> None:
    """Run a notebook, and write one page that opens offline, with the verdict first and no code."""
    from workbench.reports.report import write_report

    pairs = [("accept", "true")] * accept
    for name, equals, value in (text.partition("=") for text in parameters or ()):
        if not equals:
            raise InputError(f"the parameter {name!r} has no value; accepted: -p NAME VALUE")
        pairs.append((name, value))
    run = write_report(
        notebook, pairs, output.expanduser(), junit and junit.expanduser(), markdown and markdown.expanduser()
    )
    if run.refusal is not None:
        raise InputError(run.refusal)
    print(*run.findings, sep="\n")
    print(f"Wrote {output}", file=sys.stderr)
    raise Exit(0 if run.passed else 1)
