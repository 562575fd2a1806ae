"""Finding a family: a built-in one by name, a kernel file by path, or the best one for an architecture."""

import os
from collections.abc import Callable, Mapping
from copy import copy
from importlib import import_module
from pathlib import Path

from workbench.families.base import Family, without_versions
from workbench.families.spaces import parse_space
from workbench.families.user.describe import Description, describe
from workbench.families.user.family import UserFamily
from workbench.families.user.native import NativeFamily
from workbench.model.architecture import CPU, Architecture
from workbench.model.errors import InputError, ToolchainError, WorkbenchError, unknown
from workbench.model.reading import BASELINE, LIBRARIES
from workbench.toolchains.cache import Sources, cached_copy, cached_folder
from workbench.toolchains.devices import architecture_of, survey_gpus
from workbench.toolchains.single_kernel import VENDORS
from workbench.toolchains.worker import call_in_worker

# In order of preference: the default is the first that can be built for the architecture.
_CLASSES = {
    "hopper": "hopper.family.HopperFamily",
    "triton": "triton.family.TritonFamily",
    "ck_tile": "ck_tile.family.CkTileFamily",
    "ck_tile_mx": "ck_tile_mx.family.CkTileMxFamily",
    "cpu": "cpu.CpuFamily",
    "cublaslt": "cublaslt.family.CublasLtFamily",
    BASELINE: "vendor.VendorFamily",
}

FAMILY_NAMES = tuple(_CLASSES)
IMPORT_TIMEOUT_S = 300
_COPIES = "copy"

FamilySource = str | os.PathLike[str] | Family


def describe_here(path: Path, absent: Architecture | None = None) -> Description:
    """Imports a kernel file in a worker of this machine, so that its faults cannot end this process."""
    return call_in_worker("its import", IMPORT_TIMEOUT_S, describe, path, (), absent)


def load_family(source: FamilySource, describe: Callable[[Path], Description] = describe_here) -> Family:
    """From a built-in family's name, a folder with a changed copy of its sources, or a kernel file's path.

    A cluster passes its own `describe`.
    """
    if isinstance(source, Family):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"family cannot be {source!r}; accepted: a family's name, or the path of a .py file")
    path = Path(source).expanduser()
    if os.fspath(source) and source not in _CLASSES and path.is_dir():
        family = from_folder(path)
        # `folder_of` finds this copy, when results of the folder are inspected or run.
        cached_copy(_COPIES, [family.name, family.hash_of(family.sources)], family.sources)
        return family
    if path.suffix in VENDORS:
        raise InputError(
            f'{path} needs a few lines of Python that give its entry, grid and arguments: see "A CUDA or HIP '
            'kernel" in docs/your-kernel.md'
        )
    if path.suffix != ".py":
        return builtin_family(str(source))
    if not path.is_file():
        raise InputError(f"there is no kernel file {path}")
    try:
        description = describe(path.resolve())
        kind = NativeFamily if description.native else UserFamily
        return kind(description, parse_space(description.space))
    except (WorkbenchError, RuntimeError) as error:
        raise InputError(f"{path}: {error}") from None


def builtin_family(name: str) -> Family:
    """A new instance, which has read its sources afresh."""
    if name not in _CLASSES:
        raise unknown("family", name, [*FAMILY_NAMES, "or the path of a .py file or of a folder"])
    module, _, cls = _CLASSES[name].rpartition(".")
    return getattr(import_module(f"workbench.families.{module}"), cls)()


def from_folder(folder: Path, family: Family | None = None) -> Family:
    """A built-in family, with the files of `folder` in place of its own of the same names.

    Without `family`, it is the one that has most of the folder's file names.
    """
    try:
        given = Sources.of_folder(folder).files
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if family is None:
        known = [each for each in map(builtin_family, FAMILY_NAMES) if each.sources.files]
        family = max(known, key=lambda each: len(given.keys() & each.sources.files.keys()))
        if not given.keys() & family.sources.files.keys():
            folders = ", ".join(f"kernels/{each.name}" for each in known)
            raise InputError(f"{folder} holds no source of a built-in family; accepted: a copy of {folders}")
    if isinstance(family, UserFamily) or not family.sources.files:
        raise InputError(f"{folder} is a folder, and {family.name} is not built from one")
    if not given.keys() & family.sources.files.keys():
        raise InputError(f"{folder} holds none of {family.name}'s sources: {', '.join(family.sources.files)}")
    other = copy(family)
    other.sources = Sources({**family.sources.files, **given})
    return other


def folder_of(name: str, source_hash: str) -> Path | None:
    """The build cache's copy of a folder that was swept as this built-in family, if it has one."""
    entry = cached_folder(_COPIES, [name, without_versions(source_hash)])
    return entry and entry / "sources"


def builtin_version(name: str, source_hash: str) -> Family:
    """The built-in family with the sources of this hash, if they were a folder's. Else as it is today."""
    family = builtin_family(name)
    if not family.has_source(source_hash) and (kept := folder_of(name, source_hash)):
        family.sources = Sources.of_folder(kept)
    return family


def families_for(arch: Architecture) -> list[Family]:
    """The built-in families that can target `arch`, without the vendors' libraries."""
    families = [builtin_family(name) for name in FAMILY_NAMES if name not in LIBRARIES]
    return [family for family in families if family.dtypes(arch)]


def default_family(arch: Architecture, demerits: Mapping[str, int] | None = None) -> Family:
    """The best family for `arch`: one whose compiler is installed if possible, with the fewest `demerits`."""
    candidates = sorted(families_for(arch), key=lambda family: (demerits or {}).get(family.name, 0))
    if not candidates:
        raise ToolchainError(f"no built-in family targets {arch.name}; give a kernel file of your own")
    return next((family for family in candidates if not missing_toolchain(family, arch)), candidates[0])


def usable_architecture() -> Architecture:
    """That of this machine's first GPU for which some family can be built, or else the CPU's."""
    for arch in map(architecture_of, survey_gpus().devices):
        if any(not missing_toolchain(family, arch) for family in families_for(arch)):
            return arch
    return CPU


def missing_toolchain(family: Family, arch: Architecture) -> str | None:
    """What to install before `family` can be built, or None."""
    try:
        family.compiler(arch)
    except ToolchainError as error:
        return str(error)
    return None
