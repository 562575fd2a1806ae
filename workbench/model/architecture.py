"""Architectures, read from `data/architectures/` and the user's own folder of the same name."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from workbench.model.errors import InputError, unknown
from workbench.model.paths import bundled, config_dir


@dataclass(frozen=True)
class Architecture:
    """A compile target. A figure that is not known is None, or absent from its map."""

    name: str
    vendor: str
    """nvidia, amd or cpu."""
    product: str = ""
    """The card that `cu_count`, `peak_tflops` and `bandwidth_tbs` describe."""
    wave_size: int | None = None
    shared_bytes: int | None = None
    """The shared memory (LDS) that one workgroup can have."""
    cu_count: int | None = None
    peak_tflops: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Dense peaks by element format."""
    bandwidth_tbs: float | None = None

    @property
    def kind(self) -> str:
        return "cpu" if self.vendor == "cpu" else "gpu"


CPU = Architecture("cpu", "cpu")


def architectures() -> dict[str, Architecture]:
    files = [
        path
        for folder in (bundled("data", "architectures"), config_dir() / "architectures")
        for path in sorted(folder.glob("*.json"))
    ]
    return {CPU.name: CPU} | {arch.name: arch for arch in map(_read, files)}


def architecture(name: str) -> Architecture:
    known = architectures()
    found = known.get(canonical_name(name))
    if found is None:
        raise unknown("architecture", name, known)
    return found


def canonical_name(name: str) -> str:
    """`gfx942:sramecc+:xnack-` is gfx942, and `sm_90a` is sm_90."""
    bare = name.strip().lower().partition(":")[0]
    return bare.rstrip("af") if bare.startswith("sm_") else bare


def _read(path: Path) -> Architecture:
    try:
        return Architecture(name=path.stem, **json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from None
