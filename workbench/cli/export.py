from pathlib import Path
from typing import Annotated

from typer import Option

import workbench
from workbench.cli import policy_options as shared


def export(
    policy: shared.Policy,
    output: Annotated[
        Path, Option("--output", "-o", help="A file; for vllm and sglang a folder.", show_default=False)
    ],
    format: Annotated[
        str | None, Option(help="json, csv, python, cpp, vllm or sglang. Default: by the file's ending.")
    ] = None,
    problems: Annotated[list[str] | None, Option(help="Write a table over these shapes. Can repeat.")] = None,
    db: Annotated[Path | None, Option(help="For vllm and sglang: results to score their lookup on.")] = None,
    force: shared.Force = False,
) -> None:
    """Write a fitted policy in a form that needs no package and no GPU, and print the files' paths."""
    from workbench.workflows.policy_loading import policy_for

    listed = workbench.load_problems(problems) if problems else None
    loaded = policy_for(policy, listed or ())
    paths = loaded.export(output, format, problems=listed, db=db, force=force)
    shared.say_which(policy, loaded)
    print(*paths, sep="\n")
