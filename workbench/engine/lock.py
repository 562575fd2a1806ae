"""One sweep at a time on a device, across processes and users."""

import fcntl
import os

from workbench.model.device import Device
from workbench.model.errors import StoreError
from workbench.model.paths import lock_dir
from workbench.toolchains.sources import digest


class DeviceLock:
    """The kernel releases it when its holder dies, so there is never a stale one."""

    def __init__(self, device: Device) -> None:
        path = lock_dir() / f"gemm-workbench-{digest(device.uid)}.lock"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._file = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
                os.fchmod(self._file, 0o444)
            except FileExistsError:  # In /tmp, O_CREAT is refused on another user's file.
                self._file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        except OSError as error:
            raise StoreError(
                f"cannot open the lock {path}: {error.strerror}; GEMM_WORKBENCH_LOCKS moves it"
            ) from None

    def try_acquire(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        os.close(self._file)
