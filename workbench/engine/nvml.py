"""What only NVIDIA's management library knows. Without it, these are unknown."""

from functools import cache
from typing import Any


def driver_version() -> str | None:
    return _ask(lambda nvml: str(nvml.nvmlSystemGetDriverVersion()))


def clock_mhz(uid: str) -> int | None:
    return _ask(lambda nvml: nvml.nvmlDeviceGetClockInfo(_handle(uid), nvml.NVML_CLOCK_SM))


def _ask(question: Any) -> Any:
    if (nvml := _library()) is None:
        return None
    try:
        return question(nvml)
    except nvml.NVMLError:
        return None


@cache
def _handle(uid: str) -> Any:
    return _library().nvmlDeviceGetHandleByUUID(f"GPU-{uid}")


@cache
def _library() -> Any:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml
