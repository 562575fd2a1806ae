import sys
from typing import Annotated

from typer import Option

from workbench.cli import options


def expand(
    space: options.Space = None,
    family: options.Families = None,
    arch: options.Arch = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    rejected: Annotated[bool, Option("--rejected", help="Print the illegal combinations, and why.")] = False,
    max_instances: options.MaxInstances = None,
    seed: options.Seed = 0,
) -> None:
    """Print a sweep's legal kernels, one name a line. Needs no GPU and no compiler."""
    from workbench.workflows.listing import list_kernels
    from workbench.workflows.spaces import choose_dtype, choose_spaces
    from workbench.workflows.target import choose_target

    target = choose_target(family, arch, compile_only=True)
    dtype = choose_dtype(target, dtype)
    spaces = choose_spaces(target, space, dtype, (layout or "rcr").lower())
    for warning in spaces.warnings:
        print(warning, file=sys.stderr)
    listing = list_kernels(target, spaces, dtype, layout, max_instances, seed)
    legal = illegal = 0
    for name, reason in listing:
        legal, illegal = legal + (reason is None), illegal + (reason is not None)
        if (reason is not None) == rejected:
            print(f"{name}\t{reason}" if rejected else name)
    print(f"{legal:,} legal, {illegal:,} rejected on {target.arch.name}", file=sys.stderr)
