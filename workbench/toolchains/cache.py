"""The content-addressed build cache, and the source files that key it."""

import errno
import hashlib
import json
import os
import re
import shutil
import time
import traceback
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from workbench.model.errors import DISK_FULL, StoreError, one_line
from workbench.model.paths import cache_dir
from workbench.toolchains.scratch import clear_abandoned, scratch_folder


@dataclass(frozen=True)
class Sources:
    files: Mapping[str, bytes]
    """Content by relative path."""

    @classmethod
    def read(cls, root: Path, paths: Iterable[Path]) -> "Sources":
        return cls({path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(paths)})

    @classmethod
    def of_folder(cls, folder: Path) -> "Sources":
        """The files directly in `folder`, without editors' hidden and backup files."""
        return cls.read(folder, [path for path in folder.glob("[!.]*[!~]") if path.is_file()])

    @cached_property
    def hash(self) -> str:
        return digest(*(part for name in sorted(self.files) for part in (name, self.files[name])))

    def text(self, name: str) -> str:
        return self.files[name].decode(errors="replace")

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def digest(*parts: str | bytes) -> str:
    state = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little") + data)
    return state.hexdigest()[:24]


BuildStats = dict[str, Any]
"""What a build tells about a kernel: compile_s, registers, shared_bytes, spill_bytes and the like."""

_MANIFEST = "manifest.json"
_BUILDING = ".building-"
_MACHINE_ERRORS = (*DISK_FULL, errno.EIO, errno.ESTALE, errno.EROFS, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class CompileError(Exception):
    """The compiler refused one kernel. The message is its diagnosis."""


class CompilerCrashError(Exception):
    """The compiler died on one kernel, which it may not do again."""


def cached_build(
    arch: str, key: Sequence[str], make: Callable[[Path], BuildStats]
) -> tuple[Path, BuildStats]:
    """The folder that `make` fills, and its stats. `make` runs only if no such folder is cached.

    `key` has to hold everything but the architecture that the result depends on. A folder appears by
    rename, so concurrent builds and killed ones never leave half an entry.
    """
    folder = _entry(arch, key)
    if (stats := _intact_stats(folder)) is not None:
        return folder, stats
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(folder.parent, _BUILDING) as scratch:
            staged = scratch / "entry"
            staged.mkdir()
            started = time.perf_counter()
            stats = make(staged)
            stats.setdefault("compile_s", round(time.perf_counter() - started, 3))
            files = [path for path in staged.rglob("*") if path.is_file()]
            checksums = {str(path.relative_to(staged)): zlib.crc32(path.read_bytes()) for path in files}
            (staged / _MANIFEST).write_text(json.dumps({"figures": stats, "checksums": checksums}))
            _publish(staged, folder)
    except OSError as error:
        raise StoreError(
            f"cannot write the build cache in {folder.parent}: {error}; GEMM_WORKBENCH_CACHE moves it"
        ) from error
    except Exception as error:
        if is_machine_fault(error):
            raise CompilerCrashError(one_line(f"{type(error).__name__}: {error}")) from error
        raise
    return folder, stats


def cached_copy(kind: str, key: Sequence[str], sources: Sources) -> Path:
    """A folder with these files, which stays in the cache when the originals change."""

    def make(folder: Path) -> BuildStats:
        sources.write(folder / "sources")
        return {}

    return cached_build(kind, key, make)[0] / "sources"


def cached_folder(arch: str, key: Sequence[str]) -> Path | None:
    """The folder that `cached_build` made for this key, if it is still there and whole."""
    return None if _intact_stats(folder := _entry(arch, key)) is None else folder


def _entry(arch: str, key: Sequence[str]) -> Path:
    return cache_dir() / "builds" / f"{arch}-{digest(arch, *key)}"


def clear_abandoned_builds() -> None:
    """Removes what builds that were killed have left in the cache."""
    clear_abandoned(cache_dir() / "builds", _BUILDING)


def is_machine_fault(error: BaseException) -> bool:
    """Whether the error came of a full or failing disk, a lack of memory or files, or a damaged cache entry.

    Such an error is no verdict on a kernel. Its text decides, since libraries wrap these in their own types.
    """
    text = "".join(traceback.format_exception(error, limit=0))
    entries = re.findall(rf"{re.escape(str(cache_dir() / 'builds'))}/\w[^/]*(?=/)", text)
    return (
        isinstance(error, MemoryError)
        or any(os.strerror(code) in text for code in _MACHINE_ERRORS)
        or any(_intact_stats(Path(entry)) is None for entry in entries)
    )


def _publish(staged: Path, folder: Path) -> None:
    if folder.is_file():
        folder.unlink()
    elif folder.exists() and _intact_stats(folder) is None:
        shutil.rmtree(folder, ignore_errors=True)
    try:
        staged.rename(folder)
    except OSError:
        if _intact_stats(folder) is None:  # Otherwise another process was first, with the same content.
            raise


def _intact_stats(folder: Path) -> BuildStats | None:
    """An entry's stats. None if it is absent, or if a cache cleaner or a power cut has damaged it."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        intact = all(
            zlib.crc32((folder / name).read_bytes()) == crc for name, crc in manifest["checksums"].items()
        )
        return dict(manifest["figures"]) if intact else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
