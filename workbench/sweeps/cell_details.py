"""One row of results in words: its times and build stats, its readings, and the command that repeats it."""

import json
import os
import shlex

import pandas as pd

from workbench.families.registry import FAMILY_NAMES, builtin_family, folder_of
from workbench.model.config import Config
from workbench.model.grid import Grid
from workbench.model.problem import LABELS, problem_of, without_defaults
from workbench.model.reading import BASELINE, Status
from workbench.model.routing import routing_text
from workbench.plots.style import number
from workbench.results import frames
from workbench.results.caveats import was_interpreted
from workbench.results.database import reading
from workbench.results.results import Results

_MOST_READINGS = 4


def is_interpreted(cell: pd.Series) -> bool:
    return bool(was_interpreted(cell.to_frame().T).item())


def describe_cell(cell: pd.Series) -> dict[str, str]:
    """A row of results in words, by heading. The text is empty where nothing is known."""

    def said(*parts: tuple[str, str]) -> str:
        return ", ".join(
            form.format(cell[name]) for name, form in parts if pd.notna(cell[name]) and cell[name] != ""
        )

    if cell["origin"] == "measured" and not cell["device"]:
        origin = "run in Triton's interpreter" if is_interpreted(cell) else "compiled here, and never run"
        cell = pd.Series({**cell, "origin": origin})
    config, ok = json.loads(cell["config"]), cell["status"] == Status.OK
    speed = (
        f"{number(cell['latency_us'])} µs, {number(cell['tflops'])} TFLOPS, {number(cell['gbps'])} GB/s"
        if ok
        else ""
    )
    return {
        "Status": said(("status", "{}"), ("reason", "{}")),
        "Speed": speed,
        "Vendor": said(
            ("baseline_us", "{:,.2f} µs"),
            ("baseline_job", "for another job ({})"),
            ("speedup", "so this is {:.3f}x"),
        )
        * ok,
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
    names = ["family", "config", "source_hash", "compiler", "device", "driver", "mode"]
    key = {name: getattr(cell[name], "item", lambda name=name: cell[name])() for name in names}
    with reading(results.path) as sql:
        readings = frames.read_samples(sql, problem_of(cell), key)
    return readings[readings["run"] <= cell["run"]].tail(_MOST_READINGS)


def command_for(cell: pd.Series, kernel_file: str = "") -> str:
    """The shell command that checks and times this cell again. Empty for an imported cell."""
    if cell["origin"] == "imported":
        return ""
    family = cell["family"]
    if os.path.basename(kernel_file) == family:  # noqa: PTH119
        family = kernel_file
    elif family in FAMILY_NAMES and not builtin_family(family).has_source(cell["source_hash"]):
        family = str(folder_of(family, cell["source_hash"]) or family)
    problem = problem_of(cell)
    words = [f"--family={family}", f"--arch={cell['arch']}", f"--problems={problem}"]
    for name, value in without_defaults(problem).items():
        flag = f"--{name.replace('_', '-')}"
        if name == "d_operands":
            words += [f"--add={operand}" for operand in value]
        elif name == "routing":
            words.append(f"{flag}={routing_text(value)}")
        elif name not in (*"MNK", *LABELS):
            words.append(flag if value is True else f"{flag}={value}")
    untimed = "--fresh" if is_interpreted(cell) else "--compile-only"
    words += [f"--mode={cell['mode']}", "--fresh"] if cell["device"] else [untimed]
    if cell["family"] == BASELINE:
        return f"gemm-workbench sweep {shlex.join(words)}"
    return f"printf %s {shlex.quote(cell['config'])} | gemm-workbench sweep /dev/stdin {shlex.join(words)}"


def _grid(cell: pd.Series, config: Config) -> str:
    """How the kernel's tiles cover the output and the device. Empty if it has no tile knobs."""
    problem = problem_of(cell)
    if (grid := Grid.of(problem, config, int(cell["cu_count"]))) is None:
        return ""
    where = f" in each of {problem.batch:,} GEMMs" * (problem.batch > 1)
    where += f" in {problem.active_experts:,} active experts" * (problem.experts > 1)
    over = f", {grid.waves:.2f} waves over {grid.cus} CUs" if grid.cus > 1 else ""
    return f"{grid.down:,} x {grid.across:,} tiles{where}{over}, tile fill {grid.fill:.0%}"
