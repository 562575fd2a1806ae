"""From a search space to a family's legal kernels, with a reason for each combination left out."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from workbench.families.base import Family
from workbench.model.architecture import Architecture
from workbench.model.config import Config, Knob
from workbench.model.errors import InputError, unknown
from workbench.model.problem import Signature
from workbench.model.space import SearchSpace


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
    """A warning for each word, such as a pipeline's name, that no family offers. It may be a newer one."""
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
    family: Family, space: SearchSpace | None, arch: Architecture, signature: Signature
) -> Iterator[tuple[Config, str | None]]:
    """Each combination once, with the reason why it is illegal, or None."""
    full = family.space(arch, signature.dtype)
    if space is not None:
        full = full.overridden_by(space)
    seen = set()
    for config in full:
        reason = family.reject(config, arch, signature)
        if reason is None:
            config = family.resolve(config, arch, signature)
        elif len(full.products) == 1:  # Cannot come twice, and millions of them would fill the memory.
            yield config, reason
            continue
        if config not in seen:
            seen.add(config)
            yield config, reason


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
