"""Reading what a kernel file declares. This imports the file, so it runs in a worker."""

import inspect
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.families.user.files import Parcel, gather, names_in
from workbench.families.user.loading import import_file
from workbench.model.datatypes import datatype
from workbench.model.errors import InputError, one_line, unknown
from workbench.model.problem import LAYOUTS

_DEFAULT_DTYPES = {"cpu": ("fp32",), "gpu": ("bf16", "fp16")}


@dataclass(frozen=True)
class Description(Parcel):
    kind: str
    space: Any
    """SPACE, in plain lists and maps."""
    dtypes: tuple[str, ...]
    layouts: tuple[str, ...]
    aliases: Mapping[str, str]
    """The file's own name for each of our knobs."""
    keywords: tuple[str, ...] | None
    """Those that its entry point takes. None if it takes any."""
    roundings: int


def describe(path: Path, import_roots: Sequence[Path] = ()) -> Description:
    sys.dont_write_bytecode = True
    usual_path = set(sys.path)
    sys.path[:0] = map(str, import_roots or [path.parent])
    try:
        module = import_file(path)
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f"line {lines[-1]}: " if lines else ""
        raise InputError(one_line(f"{where}{type(error).__name__}: {error}")) from None
    parcel = gather(path, module, usual_path)

    if (kind := getattr(module, "DEVICE", None)) is None:
        raise InputError('it sets no DEVICE; accepted: DEVICE = "cpu" or "gpu"')
    if kind not in ("cpu", "gpu"):
        raise unknown("DEVICE", kind, _DEFAULT_DTYPES)
    entry = getattr(module, "prepare", None) or getattr(module, "gemm", None)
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
    return Description(
        **vars(parcel),
        kind=kind,
        space=_plain(getattr(module, "SPACE", {})),
        dtypes=tuple(
            datatype(name, "DTYPES entry").name for name in names_in(module, "DTYPES", _DEFAULT_DTYPES[kind])
        ),
        layouts=layouts,
        aliases=dict(aliases),
        keywords=None if takes_any else tuple(parameter.name for parameter in parameters),
        roundings=roundings,
    )


def _plain(value: Any) -> Any:
    """Without the user's own classes, which the driver could not unpickle."""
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
