from dataclasses import fields
from typing import Annotated

from typer import Argument, Option

from workbench.cli import options


def shapes(
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...", help="Files, suites, or shapes as MxNxK,MxNxK.")
    ],
    tp: Annotated[int, Option(min=1, help="For a model's config.json: the tensor-parallel size.")] = 1,
    m: Annotated[
        str | None, Option(metavar="LIST", help="For a model's config.json: token counts, as 1,16,256.")
    ] = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    add: options.DOperands = None,
    fast_accumulation: options.FastAccumulation = False,
) -> None:
    """Print problems as CSV: from tables, logs of AITER, hipBLASLt or TunableOp, or a model's config."""
    import pandas as pd

    from workbench.formats.problems import load_problems
    from workbench.results.csv_file import csv_text

    problems = load_problems(
        sources,
        dtype=dtype,
        layout=layout,
        d_operands=add or None,
        fast_accumulation=fast_accumulation or None,
        tp=tp,
        m=m,
    )
    table = pd.DataFrame(
        {field.name: [getattr(p, field.name) for p in problems] for field in fields(problems[0])}
    )
    table["d_operands"] = table["d_operands"].map("+".join)
    table["weight"] = table["weight"].map("{:.15g}".format)  # A call count keeps all its digits.
    print(csv_text(table), end="")
