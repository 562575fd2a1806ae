import sys
from typing import Annotated

from typer import Argument, Option

import workbench
from workbench.cli import policy_options as shared
from workbench.model.errors import InputError


def pick(
    policy: shared.Policy,
    sizes: Annotated[list[int] | None, Argument(metavar="[M N K]", show_default=False)] = None,
    problems: Annotated[
        list[str] | None, Option(help="Print a CSV of picks for these instead. Can repeat.")
    ] = None,
    family: Annotated[str | None, Option(help="Whose kernels a rule picks: a name or a kernel file.")] = None,
    arch: Annotated[str | None, Option(help="The architecture to pick for.")] = None,
    dtype: Annotated[str | None, Option(help="The datatype to pick for.")] = None,
) -> None:
    """Print the kernel that a policy picks, and on standard error why."""
    from workbench.results.csv_file import csv_text

    if len(sizes or ()) != (0 if problems else 3):
        raise InputError("give a shape as M N K, or else --problems")
    loaded = workbench.load_policy(policy, family=family, arch=arch, dtype=dtype)
    if problems:
        print(csv_text(loaded.picks(problems)), end="")
        return
    picked = loaded.pick(*sizes or ())
    print(picked.kernel)
    print(picked.why, file=sys.stderr)
