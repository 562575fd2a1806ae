"""Which files make up a user's kernel: itself, the local modules that it imports, and its SOURCES."""

import ast
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from workbench.model.errors import InputError
from workbench.toolchains.sources import Sources

_INSTALLED = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class Parcel:
    sources: Sources
    main: str
    """The kernel file's path among the sources."""
    import_roots: tuple[str, ...]


def gather(path: Path, module: ModuleType, usual_path: Collection[str]) -> Parcel:
    """Call this after importing the file. `usual_path` is what `sys.path` held before."""
    added = [Path(entry).resolve() for entry in sys.path if entry not in usual_path]
    roots = [root for root in dict.fromkeys([path.parent, *added]) if root == path.parent or is_local(root)]
    files = _with_imports({path, *_imported_from(roots), *_declared_sources(module, path.parent)}, roots)
    roots = [root for root in roots if any(file.is_relative_to(root) for file in files)]
    top = Path(os.path.commonpath([*roots, *(file.parent for file in files)]))
    return Parcel(
        Sources.read(top, files),
        path.relative_to(top).as_posix(),
        tuple(root.relative_to(top).as_posix() for root in roots),
    )


def names_in(module: ModuleType, setting: str, default: Iterable[str]) -> tuple[str, ...]:
    value = getattr(module, setting, default)
    if isinstance(value, str | os.PathLike):
        return (str(value),)
    if not isinstance(value, Iterable):
        raise InputError(f"{setting} must be a list of names, not {value!r}")
    return tuple(map(str, sorted(value) if isinstance(value, set) else value))


def _declared_sources(module: ModuleType, folder: Path) -> Iterator[Path]:
    for name in names_in(module, "SOURCES", []):
        path = Path(os.path.normpath(folder / name))
        found = (
            [path] if path.is_file() else path.rglob("*") if path.is_dir() else path.parent.glob(path.name)
        )
        files = [file for file in found if file.is_file() and "__pycache__" not in file.parts]
        if not files:
            raise InputError(f"SOURCES names {name!r}, but there is no such file in {folder}")
        yield from files


def is_local(path: Path) -> bool:
    ours = Path(__file__).parents[2]
    return not _INSTALLED & set(path.parts) and not any(
        map(path.is_relative_to, (ours, Path(os.__file__).parent))
    )


def _imported_from(roots: list[Path]) -> Iterator[Path]:
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isabs(file):  # noqa: PTH117
            path = Path(os.path.normpath(file))
            if is_local(path) and any(map(path.is_relative_to, roots)) and path.is_file():
                yield path


def _with_imports(files: set[Path], roots: list[Path]) -> set[Path]:
    """Adds the local modules that are imported inside functions, and so have not been loaded yet."""
    pending = list(files)
    while pending:
        file = pending.pop()
        for candidate in _import_candidates(file, roots) if file.suffix == ".py" else ():
            if candidate not in files and candidate.is_file() and is_local(candidate):
                files.add(candidate)
                pending.append(candidate)
    return files


def _import_candidates(file: Path, roots: list[Path]) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        prefix, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
        for base in file.parents[level - 1 : level] if level else roots:
            for alias in node.names:
                place = base
                for part in filter(None, f"{prefix}.{alias.name}".split(".")):
                    place = place / part
                    yield from (place.with_name(f"{part}.py"), place / "__init__.py")
