"""What each family of a target is asked to sweep."""

from dataclasses import dataclass, field

from workbench.families.expansion import check_knobs, unknown_words
from workbench.formats.sweep_file import SpaceSource, default_preset, load_space, preset_path
from workbench.model.config import Knob
from workbench.model.errors import InputError, unknown
from workbench.model.reading import BASELINE
from workbench.model.space import SearchSpace
from workbench.workflows.target import Target


@dataclass
class Spaces:
    by_family: dict[str, SearchSpace] = field(default_factory=dict)
    """A family that is not here sweeps its knobs' defaults."""
    warnings: list[str] = field(default_factory=list)


def choose_dtype(target: Target, dtype: str | None) -> str:
    first = target.families[0]
    if dtype is None:
        return first.dtypes(target.arch)[0]
    accepted = dict.fromkeys(name for family in target.families for name in family.dtypes(target.arch))
    try:
        if (named := first.dtype_named(dtype)) in accepted:
            return named
    except InputError:
        raise unknown("dtype", dtype, accepted) from None
    raise InputError(
        f"{first.name} has no dtype {dtype!r} on {target.arch.name}; accepted: {', '.join(accepted)}"
    )


def choose_spaces(target: Target, source: SpaceSource | None, dtype: str, layout: str) -> Spaces:
    spaces = Spaces()
    for name in (family.name for family in target.families if family.name != BASELINE):
        preset = default_preset(name, dtype, layout) if source is None else preset_path(source, name)
        if preset is not None:
            # Not checked: it serves several architectures, so may name knobs that this one lacks.
            spaces.by_family[name] = load_space(preset)
        elif source is not None:
            space = spaces.by_family[name] = load_space(source, name)
            knobs = _all_knobs(target, dtype)
            check_knobs(space, knobs)
            spaces.warnings = unknown_words(space, knobs)
    return spaces


def _all_knobs(target: Target, dtype: str) -> list[Knob]:
    knobs: list[Knob] = []
    for family in target.families:
        dtypes = family.dtypes(target.arch)
        knobs += family.knobs(target.arch, dtype if dtype in dtypes else dtypes[0])
    return knobs
