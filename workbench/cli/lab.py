import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def lab(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where your notebooks live.")] = Path("lab"),
    jupyter: Annotated[
        list[str] | None,
        Argument(metavar="[-- JUPYTER OPTIONS]", help="Such as --port=8890.", show_default=False),
    ] = None,
    browser: Annotated[bool, Option(help="Open a browser, or only print the address.")] = True,
) -> None:
    """Copy the starter notebooks to DIR, overwriting nothing, and open JupyterLab there."""
    from workbench.workflows.starter import copy_notebooks

    arguments = list(jupyter or [])
    if str(folder).startswith("--"):  # No DIR was given before Jupyter's options.
        folder, arguments = Path("lab"), [str(folder), *arguments]
    folder = folder.expanduser().absolute()
    print(f"{len(copy_notebooks(folder))} new notebooks in {folder}", file=sys.stderr, flush=True)
    arguments += [] if browser else ["--no-browser"]
    arguments += ["--allow-root"] if os.geteuid() == 0 else []  # As in most GPU containers.
    os.chdir(folder)
    # A kernel starts as `python`, which has to be this environment's.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    opening = "--LabApp.default_url=/lab/tree/workbench.ipynb"
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", opening, *arguments])
