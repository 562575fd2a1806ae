"""Reading what a kernel file declares. This imports the file, so it runs in a worker."""

import inspect
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from workbench.families.user.autotuned import autotuners, triton_objects
from workbench.families.user.bundle import (
    Bundle,
    compiler_options,
    gather,
    is_local,
    is_native,
    names_in,
    native_source,
)
from workbench.families.user.loading import import_file
from workbench.families.user.pretence import USUAL_CARD, hide_gpus, pretending_a_gpu
from workbench.model.architecture import Architecture, architecture
from workbench.model.datatypes import datatype
from workbench.model.errors import InputError, one_line, unknown
from workbench.model.spec import LAYOUTS

_DEFAULT_DTYPES = {"cpu": ("fp32",), "gpu": ("bf16", "fp16")}


@dataclass(frozen=True)
class NativeKernel:
    """The CUDA or HIP kernel that a kernel file names."""

    file: str
    """Its path among the sources."""
    entries: Mapping[str, str]
    """Its function for each datatype, with knobs' names as the template arguments."""
    options: tuple[str, ...]


@dataclass(frozen=True)
class Description(Bundle):
    """What a kernel file declares."""

    kind: str
    """Its DEVICE: cpu or gpu."""
    space: Any
    """SPACE, in plain lists and maps."""
    dtypes: tuple[str, ...]
    layouts: tuple[str, ...]
    aliases: Mapping[str, str]
    """The file's own name for each of our knobs."""
    keywords: tuple[str, ...]
    """The parameters that its entry point names."""
    takes_any_keyword: bool
    roundings: int
    launches_triton: bool = False
    autotuned: bool = False
    """Whether the knobs go to the file's one `@triton.autotune`, and not to its entry point."""
    native: NativeKernel | None = None


def describe(
    path: Path, import_roots: Sequence[Path] = (), absent: Architecture | None = None
) -> Description:
    """`absent` is the architecture that the file is to be compiled for, if this machine has no such card."""
    sys.dont_write_bytecode = True
    usual_path = set(sys.path)
    sys.path[:0] = map(str, import_roots or [path.parent])
    try:
        module = _imported(path, absent)
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f"line {lines[-1]}: " if lines else ""
        raise InputError(one_line(f"{where}{type(error).__name__}: {error}")) from None
    bundle = gather(path, module, usual_path)

    native = _native_kernel(module, path, bundle) if is_native(module) else None
    if (kind := "gpu" if native else getattr(module, "DEVICE", None)) is None:
        raise InputError('it sets no DEVICE; accepted: DEVICE = "cpu" or "gpu"')
    if kind not in ("cpu", "gpu"):
        raise unknown("DEVICE", kind, _DEFAULT_DTYPES)
    entry = getattr(module, "launch" if native else "prepare", None) or getattr(module, "gemm", None)
    if native and not callable(entry):
        raise InputError(
            "with KERNEL it must define launch(problem, **config), for the grid and the arguments"
        )
    if not callable(entry):
        raise InputError("it must define gemm(a, b, out, **config) or prepare(problem, operands, **config)")
    parameters = inspect.signature(entry).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    layouts = names_in(module, "LAYOUTS", ["rcr"])
    if stray := set(layouts) - set(LAYOUTS):
        raise unknown("LAYOUTS entry", min(stray), LAYOUTS)
    aliases, roundings = getattr(module, "ALIASES", {}), getattr(module, "ROUNDINGS", 1)
    if not isinstance(aliases, Mapping) or not all(
        isinstance(name, str) for pair in aliases.items() for name in pair
    ):
        raise InputError('ALIASES must map our knob names to yours, as in {"tile_m": "BLOCK_SIZE_M"}')
    if type(roundings) is not int or not 1 <= roundings <= 64:
        raise InputError(f"ROUNDINGS cannot be {roundings!r}; accepted: whole numbers from 1 to 64")
    kernels = [] if native else triton_objects(module, _is_own_module)
    tuners, space = autotuners(kernels), _plain(getattr(module, "SPACE", {}))
    products = [each for each in (space if isinstance(space, list) else [space]) if isinstance(each, dict)]
    named = {knob for product in products for knob in product}
    taken = takes_any or named & {parameter.name for parameter in parameters}
    if autotuned := len(tuners) == 1 and not (hasattr(module, "SPACE") and (taken or not named)):
        space = space or _plain(tuners[0].configs)
    return Description(
        **vars(bundle),
        kind=kind,
        space=space,
        dtypes=tuple(native.entries) if native else _dtypes(module, _DEFAULT_DTYPES[kind]),
        layouts=layouts,
        aliases=dict(aliases),
        keywords=tuple(parameter.name for parameter in parameters),
        takes_any_keyword=takes_any,
        roundings=roundings,
        launches_triton=bool(kernels),
        autotuned=autotuned,
        native=native,
    )


def _is_own_module(module: ModuleType) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and is_local(Path(file))


def _imported(path: Path, absent: Architecture | None) -> ModuleType:
    """A Triton file often asks about its GPU as it is imported. With none, it is tried again."""
    if absent is not None:
        hide_gpus()
    try:
        return import_file(path)
    except (AssertionError, RuntimeError):  # What PyTorch and Triton raise for want of a GPU.
        if (
            "triton" not in sys.modules
            or not find_spec("torch")
            or import_module("torch").cuda.is_available()
        ):
            raise
    with pretending_a_gpu(absent or architecture(USUAL_CARD), "meta"):
        return import_file(path)


def _dtypes(module: ModuleType, default: Iterable[str]) -> tuple[str, ...]:
    return tuple(datatype(name, "DTYPES entry").name for name in names_in(module, "DTYPES", default))


def _native_kernel(module: ModuleType, path: Path, bundle: Bundle) -> NativeKernel:
    entries = getattr(module, "ENTRY", None)
    if isinstance(entries, str):
        if not (entries := dict.fromkeys(_dtypes(module, []), entries)):
            raise InputError('it must say which datatypes its ENTRY takes, as in DTYPES = ["bf16"]')
    elif not (entries and isinstance(entries, Mapping) and all(type(e) is str for e in entries.values())):
        raise InputError('ENTRY must name the kernel, as in "gemm<TILE_M, TILE_N>", or one for each datatype')
    top = path.parents[len(Path(bundle.main).parts) - 1]
    return NativeKernel(
        native_source(module, path.parent).relative_to(top).as_posix(),
        {
            datatype(name, "datatype in ENTRY").name: " ".join(entry.split())
            for name, entry in entries.items()
        },
        compiler_options(module),
    )


def _plain(value: Any) -> Any:
    """SPACE in built-in types only, since the main process cannot unpickle the user's own classes."""
    if value is None or type(value) in (bool, int, float, str, range):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "all_kwargs"):  # A triton.Config.
        return _plain({key: item for key, item in value.all_kwargs().items() if item is not None})
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
    raise InputError(f"SPACE holds {value!r}; accepted: numbers, text, True, False and None")
