"""The measurements that come with the workbench. Their names are accepted in place of a store's path."""

import json
import lzma
from functools import cache
from pathlib import Path

from workbench.families.registry import builtin_family
from workbench.model.errors import unknown
from workbench.model.paths import bundled
from workbench.toolchains.cache import BuildStats, cached_build, digest

PREFIX = "recorded:"
_SUFFIX = ".db.xz"


def recordings() -> dict[str, Path]:
    """The path of each recording's compressed store, by name."""
    paths = sorted(bundled("data", "recordings").glob(f"*{_SUFFIX}"))
    return {PREFIX + path.name.removesuffix(_SUFFIX): path for path in paths}


def menu_labels(prefix: str) -> dict[str, str]:
    """A label for each name that starts with "recorded:" or "bundled:". It says if the kernels have changed.

    They come from an index, so that nothing is unpacked or parsed for a menu.
    """
    index, family_of = json.loads(bundled("data", "kernel_sources.json").read_text()), cache(builtin_family)
    return {
        name: name.removeprefix(prefix)
        + " (earlier kernels)" * any(not family_of(family).has_source(used) for family, used in own.items())
        for name, own in index.items()
        if name.startswith(prefix)
    }


def recording(name: str) -> Path:
    """The path of this recording's store, which is unpacked into the cache on first use."""
    if name not in (known := recordings()):
        raise unknown("recording", name, known)
    packed, file = known[name].read_bytes(), known[name].stem

    def unpack(folder: Path) -> BuildStats:
        (folder / file).write_bytes(lzma.decompress(packed))
        return {}

    return cached_build("recording", [file, digest(packed)], unpack)[0] / file


def is_recording(path: Path) -> bool:
    return (name := PREFIX + path.stem) in recordings() and path == recording(name)
