"""Running `mx_gemm_full_benchmark.py` on one kernel, so that its exit code and output concern no other."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from workbench.families.base import Artifact
from workbench.families.ck_tile_mx.checkout import DRIVER, Checkout
from workbench.families.ck_tile_mx.pipelines import SPELLINGS
from workbench.families.driven import Batch
from workbench.model.config import Config
from workbench.model.device import Device

SWEEP = "instance.json"
BUILD = "build"
TOLERANCE = 2e-2
"""The driver's own limit on max|output - reference| / max|reference|."""

# The driver's defaults, pinned so that no reading depends on the user's shell.
_ITERATIONS = {"CK_TILE_BENCH_WARMUP": "50", "CK_TILE_BENCH_REPEAT": "100"}
_VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Run:
    exit_code: int | None
    """None where it was stopped for taking too long."""
    console: str
    table: str = ""
    """The CSV that it wrote."""


def sweep_text(config: Config) -> str:
    """A Tile Engine sweep of just this config."""
    sweep: dict[str, dict[str, object]] = {"tile_config": {}, "trait_config": {}}
    for knob in sorted(config.keys() - {"k_block_per_cu"}):
        section = "tile_config" if knob.startswith(("tile_", "warp_")) else "trait_config"
        sweep[section][knob] = {"values": [config[knob]]}
    return json.dumps({**sweep, "k_block_per_cu": config["k_block_per_cu"]}, indent=2) + "\n"


def compile_kernel(checkout: Checkout, folder: Path, arch: str, dtype: str) -> Run:
    """Builds the sweep in `folder` into its build directory."""
    return _run(checkout, folder, [*_target(folder, arch, dtype), "--compile-only"], {}, None)


def run_kernel(checkout: Checkout, artifact: Artifact, batch: Batch, limit_s: float) -> Run:
    assert artifact.folder is not None
    with tempfile.TemporaryDirectory(prefix="gemm-workbench-mx-") as scratch:
        # The driver writes into its build directory, and an entry of the cache must not change.
        folder = Path(shutil.copytree(artifact.folder, Path(scratch, "kernel")))
        problems, table = folder / "problems.json", folder / "results.csv"
        problems.write_text(json.dumps({"problems": [{dim: getattr(batch.problem, dim) for dim in "MNK"}]}))
        options = [
            *_target(folder, artifact.arch.name, artifact.signature.dtype),
            *("--problems", str(problems), "--csv", str(table), "--verify", "--verify-tol", str(TOLERANCE)),
            *("--kernel-timeout", str(max(1, round(batch.kernel_timeout_s)))),
        ]
        run = _run(checkout, folder, options, _only(batch.device), limit_s)
        return Run(run.exit_code, run.console, table.read_text(errors="replace") if table.exists() else "")


def _target(folder: Path, arch: str, dtype: str) -> list[str]:
    # A bare file name would be looked up among the checkout's own sweeps.
    sweep, build = str(folder.absolute() / SWEEP), str(folder.absolute() / BUILD)
    return [sweep, "--dtype", SPELLINGS[dtype], "--arch", arch, "--output-dir", build, "--workers", "1"]


def _only(device: Device) -> dict[str, str]:
    """Hides the other GPUs, since the driver uses all that it sees and only this one is locked."""
    listed = next((os.environ[name] for name in _VISIBLE if os.environ.get(name)), None)
    return dict.fromkeys(_VISIBLE, listed.split(",")[device.index].strip() if listed else str(device.index))


def _run(
    checkout: Checkout, folder: Path, options: list[str], extra: dict[str, str], limit_s: float | None
) -> Run:
    environment = os.environ | _ITERATIONS | extra | {"CK_TILE_HIPCC": str(checkout.compiler.program)}
    environment |= {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, str(checkout.root / DRIVER), *options]
    # A file, where a pipe would keep us waiting for as long as one of the driver's workers held it open.
    with tempfile.TemporaryFile("w+", errors="replace") as console:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=console, stderr=console
        )
        try:
            exit_code = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            exit_code = None
        finally:
            _stop(process)
        console.seek(0)
        text = console.read()
    checkout.check_unchanged()
    return Run(exit_code, text)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Ends a driver that is still running, and its workers, which would go on using the GPU."""
    if process.poll() is None:
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        process.wait()
