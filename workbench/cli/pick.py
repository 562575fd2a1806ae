import sys
from typing import Annotated

from typer import Argument, Option

import workbench
from workbench.cli import policy_options as shared
from workbench.model.errors import InputError


def pick(
    policy: shared.Policy,
    sizes: Annotated[
        list[str] | None, Argument(metavar="[M N K]", help="Or MxNxK.", show_default=False)
    ] = None,
    problems: Annotated[
        list[str] | None, Option(help="Print a CSV of picks for these instead. Can repeat.")
    ] = None,
    family: Annotated[str | None, Option(help="Whose kernels a rule picks: a name or a kernel file.")] = None,
    arch: Annotated[str | None, Option(help="The architecture to pick for.")] = None,
    dtype: Annotated[str | None, Option(help="The datatype to pick for.")] = None,
) -> None:
    """Print the kernel that a policy picks, and on standard error why."""
    from workbench.formats.cells import sizes as checked_sizes
    from workbench.results.csv_file import csv_text
    from workbench.workflows.policy_loading import policy_for

    words = [word for text in sizes or () for word in text.lower().split("x")]
    if len(words) != (0 if problems else 3):
        raise InputError("give a shape as M N K, or else --problems")
    listed = workbench.load_problems(problems) if problems else [workbench.Problem(*checked_sizes(*words))]
    loaded = policy_for(policy, listed, family=family, arch=arch, dtype=dtype)
    shared.say_which(policy, loaded)
    if problems:
        print(csv_text(loaded.picks(listed)), end="")
        return
    picked = loaded.pick(listed[0])
    print(picked.kernel)
    print(picked.why, file=sys.stderr)
