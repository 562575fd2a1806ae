from typing import Annotated

from typer import Argument

from workbench.cli import options


def shapes(
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...", help="Files, suites, or shapes as MxNxK,MxNxK.")
    ],
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    add: options.DOperands = None,
    fast_accumulation: options.FastAccumulation = False,
) -> None:
    """Print problems as CSV."""
    import pandas as pd

    from workbench.formats.problems import load_problems
    from workbench.results.csv_file import csv_text

    problems = load_problems(
        sources,
        dtype=dtype,
        layout=layout,
        d_operands=add or None,
        fast_accumulation=fast_accumulation or None,
    )
    table = pd.DataFrame(
        [vars(problem) | {"d_operands": "+".join(problem.d_operands)} for problem in problems]
    )
    print(csv_text(table), end="")
