import sys
from collections import deque
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option
from typer.core import TyperCommand

from workbench.model.errors import InputError


class ReportCommand(TyperCommand):
    """Typer has no option that repeats and takes two values, so `-p NAME VALUE` becomes `-p NAME=VALUE`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {name for parameter in self.params for name in parameter.opts if name.startswith("-")}
        words, joined = deque(args), []
        while words:
            if (word := words.popleft()) in ("-p", "--parameter") and words:
                word = f"--parameter={(name := words.popleft())}"
                if "=" not in name and words and words[0] not in options:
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
