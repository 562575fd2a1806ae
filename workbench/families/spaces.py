"""Sweep files and presets, and their expansion into a family's legal kernels."""

import math
import numbers
import os
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from workbench.families.base import Family
from workbench.model.architecture import Architecture
from workbench.model.config import MAX_COMBINATIONS, Config, Knob, KnobValue, Product, SearchSpace, too_large
from workbench.model.datatypes import WEIGHT_ONLY, datatype
from workbench.model.errors import InputError, unknown
from workbench.model.paths import bundled
from workbench.model.spec import GemmSpec
from workbench.model.text import read_json

SpaceSource = SearchSpace | str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_SECTIONS = ("tile_config", "trait_config", "tuning_config")
_GENERATIONS = {
    "cdna": {"cdna1", "cdna2", "cdna3", "cdna4"},
    "rdna": {"rdna3", "rdna4"},
    "blackwell": {"tcgen05", "tcgen05_float", "mma_mx"},
    "hopper": {"wgmma"},
    "ampere": {"mma"},
    "turing": {"mma_turing"},
}
"""The instruction sets that mark each generation, as presets name it. The first match counts."""
_FORMS = 'a list, {"values": [...]} or {"min": a, "max": b, "step": c}'


def presets(family: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("data", "presets", family).glob("*.json"))}


def default_preset(
    family: str, dtype: str, layout: str, grouped: bool = False, arch: Architecture | None = None
) -> Path | None:
    """The most specific preset that the family has for such problems on `arch`."""
    kind = "w4a16" if dtype in WEIGHT_ONLY else dtype
    names = [f"grouped-{kind}", "grouped"] * grouped
    if arch is not None and dtype != "fp32" and (generation := _generation(arch)):
        names.append(f"{generation}-quantized" if datatype(dtype).a.scaling else generation)
    names += [f"default-{kind}", f"default-{layout}", "default"]
    return next(filter(None, map(presets(family).get, names)), None)


def _generation(arch: Architecture) -> str | None:
    """Goes by the instructions, so that a user's or an unknown architecture gets its relative's presets."""
    return next((name for name, sets in _GENERATIONS.items() if sets.intersection(arch.instructions)), None)


def preset_path(source: SpaceSource, family: str) -> Path | None:
    """The file of `family`'s preset that `source` names. None if there is none, or a file has that name."""
    return presets(family).get(source) if isinstance(source, str) and not os.path.isfile(source) else None  # noqa: PTH113


def load_space(source: SpaceSource, family: str = "") -> SearchSpace:
    """The space in a sweep file, in one of `family`'s presets, or in the same structure in memory."""
    if isinstance(source, SearchSpace):
        return source
    if not isinstance(source, str | os.PathLike):
        return parse_space(source)
    path = preset_path(source, family) or Path(source).expanduser()
    if not os.path.exists(path):  # noqa: PTH110
        listed = f"; presets of {family}: {', '.join(presets(family))}" if family and presets(family) else ""
        raise InputError(f"no sweep file or preset {str(source)!r}{listed}")
    data = read_json(path)
    try:
        return parse_space(data)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_space(data: object) -> SearchSpace:
    maps: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    if not maps or not all(isinstance(item, Mapping) for item in maps):
        raise InputError("a sweep is a map of knob to values, or a list of such maps")
    return SearchSpace(tuple(_product(item) for item in maps))


def _product(data: Mapping[str, Any]) -> Product:
    product: dict[str, Sequence[KnobValue]] = {}
    for key, value in data.items():
        if key == "problem" and value == {}:  # CK Tile Engine's older files have this empty section.
            continue
        section = value if key in _SECTIONS and isinstance(value, Mapping) else {key: value}
        for knob, values in section.items():
            if knob in product:
                raise InputError(f"{knob} is given twice")
            product[knob] = _values(knob, _with_clusters_spelled(values) if knob == "cluster_dim" else values)
    return product


def _with_clusters_spelled(given: Any) -> Any:
    """CK writes a cluster as [4, 2] or [4, 2, 1]. A knob's value is no list, so here it is "4x2"."""
    if isinstance(given, Mapping):
        return {key: _with_clusters_spelled(value) for key, value in given.items()}
    if not isinstance(given, list | tuple):
        return given
    return [
        "x".join(map(str, each[:2] if list(each[2:]) == [1] else each))
        if isinstance(each, list | tuple)
        else each
        for each in given
    ]


def _values(knob: str, given: Any) -> Sequence[KnobValue]:
    if isinstance(given, Mapping):
        if set(given) in ({"min", "max"}, {"min", "max", "step"}):
            given = _range(knob, given)
        elif set(given) == {"values"} and not isinstance(given["values"], Mapping):
            given = given["values"]
        else:
            raise InputError(
                f"{knob} has the keys {', '.join(map(str, given)) or 'none'}; accepted: {_FORMS}"
            )
    if isinstance(given, range):
        if given[MAX_COMBINATIONS:]:
            raise too_large((given[-1] - given[0]) // given.step + 1)
        values: Sequence[KnobValue] = given
    else:
        listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        scalars = [_scalar(knob, value) for value in listed]
        values = tuple({repr(value): value for value in scalars}.values())
    if not values:
        raise InputError(f"{knob} has no values; accepted: {_FORMS}")
    return values


def _range(knob: str, given: Mapping[str, Any]) -> range:
    low, high, step = (_scalar(knob, given.get(part, 1)) for part in ("min", "max", "step"))
    if not (type(low) is int and type(high) is int and type(step) is int):
        raise InputError(f"{knob}: min, max and step must be whole numbers")
    if step < 1:
        raise InputError(f"{knob}: step cannot be {step}; accepted: whole numbers from 1")
    if high < low:
        raise InputError(f"{knob}: max {high} is below min {low}")
    return range(low, high + 1, step)


def _scalar(knob: str, value: Any) -> KnobValue:
    if getattr(value, "ndim", None) == 0:
        value = value.item()  # A NumPy scalar.
    if value is None or isinstance(value, bool | str | int):
        return value
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return int(float(value)) if float(value).is_integer() else float(value)
    raise InputError(f"{knob} cannot be {value!r}; accepted: numbers, text, true, false and null")


def check_knobs(space: SearchSpace, knobs: Sequence[Knob]) -> None:
    """Refuses a knob that is not among `knobs`, and a value of the wrong kind."""
    names = list(dict.fromkeys(knob.name for knob in knobs))
    for product in space.products:
        for name, values in product.items():
            if name not in names:
                raise unknown("knob", name, names)
            namesakes = [knob for knob in knobs if knob.name == name]  # Of several families.
            for value in (values[0], values[-1]) if isinstance(values, range) else values:
                if not any(knob.accepts(value) for knob in namesakes):
                    raise InputError(f"{name} cannot be {value!r}; accepted: {namesakes[0].accepted}")


def unknown_words(space: SearchSpace, knobs: Sequence[Knob]) -> list[str]:
    """A warning for each word that no family offers. It is no error, since a newer pipeline may have it."""
    warnings = []
    for name in space.knob_names:
        namesakes = [knob for knob in knobs if knob.name == name]
        known = dict.fromkeys(str(value) for knob in namesakes for value in knob.offered)
        warnings += [
            f"{name} {value!r} is unknown here, so its combinations are rejected; known: {', '.join(known)}"
            for value in space.values(name)
            if isinstance(value, str) and value not in known and all(knob.closed for knob in namesakes)
        ]
    return warnings


def expand(
    family: Family, space: SearchSpace | None, arch: Architecture, spec: GemmSpec
) -> Iterator[tuple[Config, str | None]]:
    """Each combination of knob values once, with the reason why it is illegal, or None if it is legal."""
    full = family.space(arch, spec.dtype)
    free_form = [knob for knob in family.knobs(arch, spec.dtype) if not knob.closed]
    if space is not None:
        full = full.overridden_by(space)
    for knob in free_form:
        _refuse_lookalikes(knob.name, [*knob.offered, *full.values(knob.name)])
    seen, names = set(), dict[str, Config]()
    for config in full:
        reason = family.reject(config, arch, spec)
        if reason is None:
            config = family.resolve(config, arch, spec)
        elif len(full.products) == 1:  # One product has no repeats, so millions of rejects need not be kept.
            yield config, reason
            continue
        if config not in seen:
            seen.add(config)
            if (
                free_form
                and (other := names.setdefault(name := family.kernel_name(config, spec), config)) != config
            ):
                raise InputError(f"the kernels {other.key} and {config.key} would both be named {name}")
            yield config, reason


def _refuse_lookalikes(knob: str, values: Iterable[KnobValue]) -> None:
    """Names, plots and CSV show a value as text, and so could not tell 1 from "1"."""
    by_text: dict[str, KnobValue] = {}
    for value in values:
        if (other := by_text.setdefault(str(value), value)) != value:
            raise InputError(
                f"{knob} has the values {other!r} and {value!r}, which would give two kernels one name"
            )


def sample_evenly(configs: Sequence[Config], limit: int | None, seed: int) -> list[Config]:
    """At most `limit` configs in their own order, drawn in turn from each pipeline and its epilogues."""
    if limit is None or len(configs) <= limit:
        return list(configs)
    rng = random.Random(seed)
    strata: dict[object, dict[object, list[Config]]] = defaultdict(lambda: defaultdict(list))
    for config in rng.sample(list(configs), len(configs)):
        strata[config.get("pipeline")][config.get("epilogue")].append(config)
    chosen = set(_in_turn([_in_turn(list(epilogues.values())) for epilogues in strata.values()])[:limit])
    return [config for config in configs if config in chosen]


def _in_turn(groups: list[list[Config]]) -> list[Config]:
    return [config for turn in zip_longest(*groups) for config in turn if config is not None]
