"""Noticing other processes on a GPU. Sweeps take turns through a lock, but nothing else does."""

import os
import time

import psutil

from workbench.engine import nvml, worker
from workbench.model.device import Device

_INTERVAL_S = 10
_RESERVED_BYTES = 2 * 2**30
"""More than the driver keeps for itself on an idle GPU."""


class TenantWatch:
    """Ask first before any worker has started on the device: in a container, ours look like strangers."""

    def __init__(self, device: Device | None) -> None:
        self._device = device
        self._next_look: float | None = None
        self._known = {os.getpid()}

    def warnings(self) -> list[str]:
        """Each process is reported once. Cheap enough to call at every step."""
        device, first = self._device, self._next_look is None
        if device is None or device.kind != "gpu" or time.monotonic() < (self._next_look or 0):
            return []
        self._next_look = time.monotonic() + _INTERVAL_S
        listed = nvml.process_ids(device.uid) or []
        ours = set(filter(_is_a_sweeps, listed))
        if not first and not ours:  # NVML numbers processes otherwise than we do, so one of these is ours.
            return []
        strangers = sorted(set(listed) - ours - self._known)
        self._known.update(listed)
        evidence = ", ".join(f"pid {pid}" for pid in strangers)
        if first and not listed and (used := nvml.used_bytes(device.uid) or 0) > _RESERVED_BYTES:
            evidence = f"{used / 2**30:.1f} GiB are taken"
        if not evidence:
            return []
        return [f"another process is using GPU {device.index} ({evidence}), which can disturb the timings"]


def _is_a_sweeps(pid: int) -> bool:
    """Whether it is any sweep's worker, or was started by one."""
    try:
        process = psutil.Process(pid)
        return any(worker.__name__ in " ".join(each.cmdline()) for each in (process, *process.parents()))
    except psutil.Error:
        return False
