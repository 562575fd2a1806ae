"""The measurements that come with the workbench. Their names stand wherever a store's path does."""

from pathlib import Path

from workbench.model.errors import unknown
from workbench.model.paths import bundled

PREFIX = "recorded:"


def recordings() -> dict[str, Path]:
    return {PREFIX + path.stem: path for path in sorted(bundled("data", "recordings").glob("*.db"))}


def recording(name: str) -> Path:
    if name not in (known := recordings()):
        raise unknown("recording", name, known)
    return known[name]
