"""All that is known of one row of some results."""

import json
import os
import shlex
from contextlib import closing
from copy import copy

import pandas as pd

from workbench.families.registry import FAMILY_NAMES
from workbench.model.config import Config
from workbench.model.errors import InputError
from workbench.model.reading import BASELINE, Status
from workbench.plots.metrics import number
from workbench.policies.candidate import Candidate
from workbench.policies.roofline import describe_work, geometry_of
from workbench.results import columns, frames
from workbench.results.database import Database
from workbench.results.results import Results
from workbench.workflows.inspection import inspect_kernel
from workbench.workflows.kernel_files import cached_family

_MOST_READINGS = 4


def describe_cell(cell: pd.Series) -> dict[str, str]:
    """In words, by heading. What is not known is empty."""

    def said(*parts: tuple[str, str]) -> str:
        return ", ".join(
            form.format(cell[name]) for name, form in parts if pd.notna(cell[name]) and cell[name] != ""
        )

    config, ok = json.loads(cell["config"]), cell["status"] == Status.OK
    speed = (
        f"{number(cell['latency_us'])} µs, {number(cell['tflops'])} TFLOPS, {number(cell['gbps'])} GB/s"
        if ok
        else ""
    )
    return {
        "Status": said(("status", "{}"), ("reason", "{}")),
        "Speed": speed,
        "Vendor": said(("baseline_us", "{:,.2f} µs"), ("speedup", "so this is {:.3f}x")) * ok,
        "Timing": said(
            ("stage", "{}"),
            ("samples", "{} samples"),
            ("noise", "noise {:.1%}"),
            ("timing", "{}"),
            ("cache", "{} operands"),
            ("clock_mhz", "{} MHz"),
            ("prepare_us", "{:,.1f} µs once for the weights"),
        )
        * ok,
        "Error": said(("error", "{:.2g} of the largest value")),
        "Config": ", ".join(f"{knob}={value}" for knob, value in config.items()),
        "Build": said(
            ("registers", "{} registers"),
            ("shared_bytes", "{:,} bytes of shared memory"),
            ("spill_bytes", "{:,} spilled"),
            ("threads", "{} threads"),
            ("compile_s", "{:.1f} s to compile"),
        ),
        "Machine code": said(("instructions", "{}"), ("occupancy", "occupancy {:g}"), ("flags", "{}")),
        "Grid": _grid(cell, Config(config)),
        "Origin": said(
            ("origin", "{}"), ("run", "run {}"), ("device", "{}"), ("compiler", "{}"), ("driver", "driver {}")
        ),
    }


def readings_of(results: Results, cell: pd.Series) -> pd.DataFrame:
    """This measurement's last few timed readings up to the row's own, with their samples."""
    names = [*columns.PROBLEM, "family", "config", "source_hash", "compiler", "device", "driver", "mode"]
    key = {name: getattr(cell[name], "item", lambda name=name: cell[name])() for name in names}
    with closing(Database(results.path, create=False)) as database, database.transaction(write=False) as sql:
        readings = frames.read_samples(sql, key)
    return readings[readings["run"] <= cell["run"]].tail(_MOST_READINGS)


def command_for(cell: pd.Series, kernel_file: str = "") -> str:
    """The shell command that checks and times this cell again. Empty for an imported one."""
    if cell["origin"] == "imported":
        return ""
    family = kernel_file if os.path.basename(kernel_file) == cell["family"] else cell["family"]  # noqa: PTH119
    words = [f"--family={family}", f"--arch={cell['arch']}"]
    problem = frames.problem_of(cell)
    if problem.out_dtype == problem.signature.datatype.outputs[0]:
        words += [f"--problems={problem}"]
    else:
        words += [
            f"--problems=M,N,K,dtype,out_dtype\n{problem.M},{problem.N},{problem.K},{problem.dtype},{problem.out_dtype}"
        ]
    words += [
        f"--dtype={problem.dtype}",
        f"--layout={problem.layout}",
        *(f"--add={name}" for name in problem.d_operands),
    ]
    words += ["--fast-accumulation"] * problem.fast_accumulation
    words += [f"--mode={cell['mode']}", "--fresh"] if cell["device"] else ["--compile-only"]
    if cell["family"] == BASELINE:
        return f"gemm-workbench sweep {shlex.join(words)}"
    return f"printf %s {shlex.quote(cell['config'])} | gemm-workbench sweep /dev/stdin {shlex.join(words)}"


def listings(results: Results, cell: pd.Series) -> dict[str, str]:
    """Its source and its machine code, by title. Of a kernel file there is only the source."""
    if cell["origin"] != "imported" and cell["family"] not in FAMILY_NAMES:
        if (family := cached_family(cell["family"], cell["source_hash"])) is None:
            raise InputError(f"this version of {cell['family']} is no longer in the build cache")
        return {name: family.sources.text(name) for name in family.sources.files if name.endswith(".py")}
    alone = copy(results)
    alone.df = results.df.loc[[cell.name]]
    code = inspect_kernel(alone, cell["kernel"])
    return {"Source": code.source, "Disassembly": code.disassembly}


def _grid(cell: pd.Series, config: Config) -> str:
    if not all(type(config.get(knob)) is int for knob in ("tile_m", "tile_n")):
        return ""
    geometry = geometry_of([Candidate(cell["family"], config, cell["kernel"])])
    work = describe_work([(cell["M"], cell["N"], cell["K"])], geometry, max(1, cell["cu_count"]))
    down, across, waves, fill = (work[name].item() for name in ("down", "across", "waves", "tile_fill"))
    over = f", {waves:.2f} waves over {cell['cu_count']} CUs" * int(cell["cu_count"] > 1)
    return f"{down:,.0f} x {across:,.0f} tiles{over}, tile fill {fill:.0%}"
