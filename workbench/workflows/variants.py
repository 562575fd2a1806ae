"""Reading what a user names as a variant of a kernel."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.families.base import Family
from workbench.families.registry import FAMILY_NAMES
from workbench.families.user.family import UserFamily
from workbench.model.errors import InputError, one_line
from workbench.toolchains.sources import Sources
from workbench.workflows.target import FamilySource, choose_target, load_family

VariantSource = FamilySource | Mapping[str, Any]

_ACCEPTED = "a kernel file, a family, a folder with a family's sources, or KNOB=VALUE"


@dataclass(frozen=True)
class Variant:
    family: Family
    knobs: Mapping[str, Any] = field(default_factory=dict)
    """These replace the space's values."""


def load_variants(old: Any, new: Any, family: FamilySource | None) -> tuple[Variant, Variant]:
    """`family` is whose knobs or sources a variant names. By default the other's, or the best here."""
    loaded = {name: load_family(name) for name in (old, new) if _is_family(name)}
    if family is not None and all(map(_is_family, (old, new))):
        raise InputError("both variants name their kernels, so a family cannot be given too")
    if family is None and loaded:
        base = next(iter(loaded.values()))
    else:
        base = choose_target(family, None, compile_only=False).families[0]
    first, second = (Variant(loaded[s]) if _is_family(s) else _variant_of(base, s) for s in (old, new))
    return first, second


def _is_family(source: object) -> bool:
    named = isinstance(source, str | os.PathLike) and os.fspath(source).endswith(".py")
    return named or isinstance(source, Family) or (isinstance(source, str) and source in FAMILY_NAMES)


def _variant_of(family: Family, source: Any) -> Variant:
    if isinstance(source, Mapping):
        return Variant(family, dict(source))
    if isinstance(source, str | os.PathLike) and os.path.isdir(folder := os.path.expanduser(source)):  # noqa: PTH111, PTH112
        return Variant(_built_from(family, Path(folder)))
    if isinstance(source, str) and all("=" in part for part in source.split(",")):
        pairs = (part.split("=", 1) for part in source.split(","))
        return Variant(family, {knob.strip(): _value(text.strip()) for knob, text in pairs})
    shown = os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__
    raise InputError(f"{one_line(shown, 120)!r} is no variant to time on problems; accepted: {_ACCEPTED}")


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


def _built_from(family: Family, folder: Path) -> Family:
    """The family's own host code, with another copy of its folder in `kernels/`."""
    if isinstance(family, UserFamily) or not family.sources.files:
        raise InputError(f"{folder} is a folder, and {family.name} is not built from one")
    try:
        sources = Sources.of_folder(folder)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not sources.files.keys() & family.sources.files.keys():
        raise InputError(f"{folder} holds none of {family.name}'s sources: {', '.join(family.sources.files)}")
    other = copy(family)
    Family.__init__(other, sources)
    return other
