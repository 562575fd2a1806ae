import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import workbench
from workbench.cli import options
from workbench.cli import policy_options as shared


def fit(
    output: Annotated[Path, Option("--output", "-o", help="The policy file to write.", show_default=False)],
    db: shared.Db = None,
    kind: Annotated[str, Option(help="table, tree or model.")] = "tree",
    max_kernels: Annotated[int | None, Option(min=1, help="Default: 16 for a tree, else any number.")] = None,
    max_leaves: Annotated[int, Option(min=1, help="For a tree.")] = 64,
    problems: shared.Problems = None,
    baseline: Annotated[str, Option(help="The policy whose picks stay unless they are beaten.")] = "vendor",
    margin: Annotated[float, Option(min=0, help="By how much: 0.01 is 1%.")] = 0.01,
    vendor: Annotated[bool, Option(help="Let the vendor's library compete, or be only the fallback.")] = True,
    family: options.Families = None,
    dtype: Annotated[str | None, Option(help="Only this datatype's rows.")] = None,
    device: shared.Device = None,
    cu_count: shared.CuCount = None,
    layout: shared.Layout = None,
    mode: shared.Mode = None,
    out_dtype: shared.OutDtype = None,
    d_operands: shared.DOperands = None,
    fast_accumulation: shared.FastAccumulation = None,
    run: shared.Run = None,
    seed: Annotated[int, Option(min=0, help="For the folds.")] = 0,
    force: shared.Force = False,
) -> None:
    """Fit a policy to a store's results, and print its held-out scores and a tree's rules."""
    from workbench.policies.output import check_target

    check_target(output.expanduser(), force)
    policy = workbench.fit_policy(
        db,
        kind,
        max_kernels=max_kernels,
        max_leaves=max_leaves,
        problems=problems or None,
        baseline=baseline,
        margin=margin,
        vendor=vendor,
        family=family or None,
        run=shared.run_named(run),
        seed=seed,
        dtype=dtype,
        device=device,
        cu_count=cu_count,
        layout=layout,
        mode=mode,
        out_dtype=out_dtype,
        d_operands=d_operands,
        fast_accumulation=fast_accumulation,
    )
    policy.export(output, "json", force=force)
    print(policy if kind == "tree" else "\n".join(policy.summary()))
    print(f"Wrote {output}", file=sys.stderr)
