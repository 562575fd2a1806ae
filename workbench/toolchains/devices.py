"""This machine's CPU and GPUs. PyTorch lists the GPUs in a worker process, and NVML tells their state."""

import ctypes.util
import os
import platform
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from workbench.model.architecture import (
    CPU,
    Architecture,
    Device,
    architecture,
    architecture_or_relative,
    architectures,
    canonical_name,
    physical_cu_count,
    same_generation,
)
from workbench.model.errors import WorkbenchError, one_line
from workbench.toolchains import blas
from workbench.toolchains.blas import TorchBlas
from workbench.toolchains.worker import call_in_worker

NO_DRIVER = "no NVIDIA or AMD driver is loaded"

_DRIVER_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_PROBE_TIMEOUT_S = 300
_ASSUMED_L2_BYTES = 4 * 2**20
"""Used if the system reports no L2 size. Too high a guess only rotates through more operands than needed."""


@dataclass(frozen=True)
class GpuSurvey:
    devices: tuple[Device, ...] = ()
    why_none: str = ""
    blas: TorchBlas | None = None


@cache
def survey_gpus() -> GpuSurvey:
    if not any(Path(node).exists() for node in _DRIVER_NODES) and not ctypes.util.find_library("cuda"):
        return GpuSurvey(why_none=NO_DRIVER)
    if find_spec("torch") is None:
        return GpuSurvey(why_none="PyTorch is not installed: pip install torch, or its ROCm build")
    try:
        return call_in_worker("PyTorch", _PROBE_TIMEOUT_S, _ask_torch)
    except (WorkbenchError, RuntimeError) as error:
        return GpuSurvey(why_none=f"PyTorch cannot list the GPUs: {one_line(error, 200)}")


def torch_blas() -> TorchBlas | None:
    """The BLAS libraries of a PyTorch that is started in the present environment. None with no GPU."""
    surveyed = survey_gpus().blas
    if surveyed is None or surveyed.switches == blas.switches("gpu"):
        return surveyed
    return _torch_blas_with(blas.switches("gpu"))


@cache
def _torch_blas_with(switches: tuple[str, ...]) -> TorchBlas:
    return call_in_worker("PyTorch", _PROBE_TIMEOUT_S, blas.ask_torch)


@cache
def cpu_device() -> Device:
    return Device(
        kind="cpu",
        name=f"CPU: {_cpu_model()}",
        arch=CPU.name,
        cu_count=1,  # Everything is timed on one thread.
        driver=platform.system(),
        memory_bytes=psutil.virtual_memory().total,
        l2_bytes=_cpu_caches().get(2, _ASSUMED_L2_BYTES),
        uid="cpu",
        last_level_bytes=max(_cpu_caches().values(), default=None),
    )


def architecture_of(device: Device) -> Architecture:
    """A GPU with no architecture file gets its own limits with its nearest relative's instructions."""
    if device.arch in (known := architectures()):
        return known[device.arch]
    arch = architecture_or_relative(device.arch)
    return replace(
        arch,
        wave_size=device.wave_size or arch.wave_size,
        shared_bytes=device.shared_bytes or arch.shared_bytes,
    )


def local_architecture(name: str, survey: Callable[[], GpuSurvey] | None = None) -> Architecture:
    """The architecture of this name, from its file, or else from a GPU of this machine or of `survey`.

    With neither, it needs a relative of its own generation: any other name is more likely a typing error.
    """
    if (bare := canonical_name(name)) not in architectures():
        for device in (survey or survey_gpus)().devices:
            if device.arch == bare:
                return architecture_of(device)
        if same_generation(bare, (arch := architecture_or_relative(bare)).relative):
            return arch
    return architecture(name)


def _ask_torch() -> GpuSurvey:
    import torch

    if not torch.cuda.is_available():
        why = "sees none: check the driver and the visible-devices variables"
        why = why if torch.version.cuda or torch.version.hip else "is a CPU build"
        return GpuSurvey(why_none=f"PyTorch {torch.__version__} {why}")
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    devices = tuple(describe_gpu(each, index, rocm_of(torch.version)) for index, each in enumerate(found))
    return GpuSurvey(devices, blas=blas.ask_torch())


def rocm_of(version: Any) -> str | None:
    """An AMD GPU's `driver`, from `torch.version`. An older PyTorch has only HIP's version."""
    if not version.hip:
        return None
    return f"ROCm {version.rocm}" if getattr(version, "rocm", None) else f"HIP {version.hip}"


def describe_gpu(properties: object, index: int, rocm: str | None) -> Device:
    """Makes a `Device` from the results of `torch.cuda.get_device_properties` and `rocm_of`."""
    p = {name: getattr(properties, name) for name in dir(properties) if not name.startswith("_")}
    arch = canonical_name(p["gcnArchName"]) if rocm else f"sm_{p['major']}{p['minor']}"
    cu_count, described = physical_cu_count(arch, p["multi_processor_count"]), architecture_or_relative(arch)
    beyond_l2 = (described.card(p["name"], cu_count) or described).infinity_cache_bytes if rocm else 0
    return Device(
        kind="gpu",
        name=p["name"] or arch,
        arch=arch,
        cu_count=cu_count,
        driver=rocm or _nvidia_driver_version(),
        memory_bytes=p["total_memory"],
        l2_bytes=p["L2_cache_size"],
        wave_size=p.get("warp_size"),
        shared_bytes=p.get("shared_memory_per_block_optin") or p.get("shared_memory_per_block"),
        index=index,
        uid=str(p["uuid"]),
        last_level_bytes=None if beyond_l2 is None else max(beyond_l2, p["L2_cache_size"]),
    )


def _nvidia_driver_version() -> str:
    reported = _ask_nvml(lambda nvml: nvml.nvmlSystemGetDriverVersion())
    found = re.search(r"\d+\.\d+(\.\d+)?", str(reported or _read("/proc/driver/nvidia/version")))
    return found[0] if found else "unknown"


def _cpu_model() -> str:
    found = re.search(r"^model name\s*:\s*(.+)$", _read("/proc/cpuinfo"), re.MULTILINE)
    return (found[1].strip() if found else _sysctl("machdep.cpu.brand_string")) or platform.machine()


@cache
def _cpu_caches() -> dict[int, int]:
    """The bytes of the L2 and the L3, by level, as far as the system reports them."""
    found = {}
    for level in (2, 3):
        listed = re.match(r"(\d+)K", _read(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size"))
        found[level] = int(listed[1]) * 1024 if listed else int(_sysctl(f"hw.l{level}cachesize") or 0)
    return {level: size for level, size in found.items() if size}


def _sysctl(name: str) -> str:
    if os.uname().sysname != "Darwin":
        return ""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text()
    return ""


def sm_clock_mhz(uid: str) -> int | None:
    return _ask_nvml(lambda nvml: nvml.nvmlDeviceGetClockInfo(_nvml_handle(uid), nvml.NVML_CLOCK_SM))


def gpu_process_ids(uid: str) -> list[int] | None:
    """The processes that compute on the GPU. In a container the ids may be the host's, or be left out."""
    return _ask_nvml(
        lambda nvml: [p.pid for p in nvml.nvmlDeviceGetComputeRunningProcesses(_nvml_handle(uid))]
    )


def gpu_used_bytes(uid: str) -> int | None:
    """The GPU's memory in use, including what the driver reserves."""
    return _ask_nvml(lambda nvml: nvml.nvmlDeviceGetMemoryInfo(_nvml_handle(uid)).used)


def _ask_nvml(question: Callable[[Any], Any]) -> Any:
    """None if NVIDIA's management library is missing, or cannot answer."""
    if (nvml := _nvml()) is not None:
        with suppress(nvml.NVMLError):
            return question(nvml)
    return None


@cache
def _nvml_handle(uid: str) -> Any:
    return _nvml().nvmlDeviceGetHandleByUUID(f"GPU-{uid}")


@cache
def _nvml() -> Any:
    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return pynvml
    return None
