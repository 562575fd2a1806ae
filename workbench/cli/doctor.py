from typing import Annotated

from typer import Option


def doctor(
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Show this Dask scheduler's workers in place of this machine."),
    ] = None,
) -> None:
    """Show the devices and toolchains here, what each family can do, and how to get what is missing."""
    from workbench.workflows.diagnosis import diagnose, diagnose_cluster

    findings = diagnose() if scheduler is None else diagnose_cluster(scheduler)
    for heading, entries in findings.items():
        print(heading)
        width = max(map(len, entries))
        for name, text in entries.items():
            print(f"  {name:<{width}}  {text}")
