"""Finding the local files that a kernel file needs: its imports, its SOURCES, and a KERNEL's includes."""

import ast
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from workbench.model.errors import InputError
from workbench.model.text import as_utf8, read_bytes
from workbench.toolchains.cache import Sources
from workbench.toolchains.single_kernel import VENDORS

_INSTALLED = {"site-packages", "dist-packages"}
_INCLUDE = re.compile(rb'#\s*include\s*["<]([^">\n]+)')


@dataclass(frozen=True)
class Bundle:
    """A kernel file together with the local files that it needs."""

    sources: Sources
    main: str
    """The kernel file's path among the sources."""
    import_roots: tuple[str, ...]


def gather(path: Path, module: ModuleType, usual_path: Collection[str]) -> Bundle:
    """Collects the files that an imported kernel file needs. `usual_path` is `sys.path` before the import."""
    added = [Path(entry).resolve() for entry in sys.path if entry not in usual_path]
    roots = [root for root in dict.fromkeys([path.parent, *added]) if root == path.parent or is_local(root)]
    files = _with_imports({path, *_imported_from(roots), *_declared_sources(module, path.parent)}, roots)
    compiled = _with_includes(module, path.parent) if is_native(module) else {}
    files |= set(compiled)
    roots = [root for root in roots if any(file.is_relative_to(root) for file in files)]
    top = Path(os.path.commonpath([*roots, *(file.parent for file in files)]))
    portable = {file.relative_to(top).as_posix(): code for file, code in compiled.items()}
    return Bundle(
        Sources({**Sources.read(top, files).files, **portable}),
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


def is_native(module: ModuleType) -> bool:
    return hasattr(module, "KERNEL") and not (hasattr(module, "gemm") or hasattr(module, "prepare"))


def native_source(module: ModuleType, folder: Path) -> Path:
    name = module.KERNEL
    if not isinstance(name, str | os.PathLike) or Path(name).suffix not in VENDORS:
        raise InputError(f"KERNEL cannot be {name!r}; accepted: a file that ends in {', '.join(VENDORS)}")
    if not (path := Path(os.path.normpath(folder / name))).is_file():
        raise InputError(f"KERNEL names {os.fspath(name)!r}, but there is no such file in {folder}")
    return path


def compiler_options(module: ModuleType) -> tuple[str, ...]:
    """OPTIONS, with each `-I` joined to its folder."""
    options = getattr(module, "OPTIONS", [])
    words = options.split() if isinstance(options, str) else names_in(module, "OPTIONS", [])
    return tuple(filter(None, "\0".join(words).replace("-I\0", "-I").split("\0")))


def _with_includes(module: ModuleType, folder: Path) -> dict[Path, bytes]:
    """The code of KERNEL and of what it includes, from beside the including file or from a relative `-I`."""
    searched = [Path(each[2:]) for each in compiler_options(module) if each.startswith("-I")]
    files, pending = dict[Path, bytes](), [native_source(module, folder)]
    while pending:
        if (file := pending.pop()) in files:
            continue
        files[file] = _portable_code(file)
        for name in _INCLUDE.findall(files[file]):
            for base in (file.parent, *(folder / each for each in searched if not each.is_absolute())):
                if (found := Path(os.path.normpath(base / os.fsdecode(name)))).is_file():
                    pending.append(found)
    return files


def _portable_code(file: Path) -> bytes:
    """Compilers on Linux refuse what Windows allows: a byte order mark, UTF-16, and `\\` in an include."""
    code = as_utf8(read_bytes(file), file.name)
    return _INCLUDE.sub(lambda include: re.sub(rb"\\+", b"/", include[0]), code)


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
