"""Knobs, a config that gives each knob one value, and a search space of configs."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

from workbench.model.errors import InputError

KnobValue = int | float | str | bool | None


class Config(Mapping[str, Any]):
    """A frozen map of knob to value. The order of the knobs is no part of its identity."""

    def __init__(self, values: Mapping[str, KnobValue] | None = None, /, **more: KnobValue) -> None:
        self._values = {**(values or {}), **more}

    @cached_property
    def key(self) -> str:
        return json.dumps(self._values, sort_keys=True, separators=(",", ":"))

    def __getitem__(self, knob: str) -> Any:
        return self._values[knob]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, Config) else self._values == other

    def __repr__(self) -> str:
        return f"Config({self._values!r})"


@dataclass(frozen=True)
class Knob:
    """One axis of a family's search space."""

    name: str
    default: tuple[KnobValue, ...]
    """The values that a sweep takes when it does not name this knob."""
    choices: tuple[KnobValue, ...] = ()
    """The values that the panel offers, if there are more than the default ones."""
    help: str = ""
    minimum: int | None = 1
    """The smallest number that makes sense here. Less is bad input, not an illegal config."""
    closed: bool = True
    """Whether `choices` has every word that means something. A user's own kernel may know others."""
    reach: int = 1
    """How many of the offered numbers on either side of a value are its neighbours. With 0 it has none."""
    steps: tuple[int, ...] = ()
    """Distances to further neighbours, for a knob that takes more numbers than it offers."""

    @property
    def offered(self) -> tuple[KnobValue, ...]:
        return self.choices or self.default

    def neighbours(self, value: KnobValue) -> list[KnobValue]:
        """The values that refinement tries in place of this one. If the knob has few words, all of them."""
        numbers = sorted(each for each in self.offered if _is_number(each))
        found: list[KnobValue] = []
        if self.reach and _is_number(value):
            found += [each for each in numbers if each < value][-self.reach :]
            found += [each for each in numbers if each > value][: self.reach]
            found += [value + sign * step for step in self.steps for sign in (-1, 1)]
        elif self.reach and len(self.offered) <= _FEW_WORDS:
            found += self.offered
        return [each for each in dict.fromkeys(found) if each != value and self.accepts(each)]

    def accepts(self, value: KnobValue) -> bool:
        """Whether it is the right kind of value. Whether it is legal is for the family's rules to say."""
        if type(value) is int and self.minimum is not None and value < self.minimum:
            return False
        if isinstance(value, str) and int in self._kinds:
            return value in self.offered  # Among numbers a word is a keyword, such as "auto".
        return type(value) in self._kinds

    @property
    def accepted(self) -> str:
        words = [json.dumps(choice) for choice in self.offered if type(choice) not in (int, float)]
        if int not in self._kinds:
            return ", ".join(words)
        numbers = "numbers" if float in self._kinds else "whole numbers"
        return ", ".join([numbers if self.minimum is None else f"{numbers} from {self.minimum}", *words])

    @property
    def _kinds(self) -> set[type]:
        kinds = {type(choice) for choice in self.offered}
        return kinds | {int} if float in kinds else kinds


def _is_number(value: KnobValue) -> TypeGuard[float]:
    return type(value) in (int, float)


_FEW_WORDS = 8
MAX_COMBINATIONS = 10_000_000

Product = Mapping[str, Sequence[KnobValue]]


@dataclass(frozen=True)
class SearchSpace:
    """The union of some products. In each, the first knob varies slowest."""

    products: tuple[Product, ...]

    def __post_init__(self) -> None:
        if self.size > MAX_COMBINATIONS:
            raise too_large(self.size)

    @classmethod
    def of_defaults(cls, knobs: Iterable[Knob]) -> "SearchSpace":
        return cls(({knob.name: knob.default for knob in knobs},))

    @property
    def size(self) -> int:
        return sum(math.prod(map(len, product.values())) for product in self.products)

    @property
    def knob_names(self) -> list[str]:
        return list(dict.fromkeys(name for product in self.products for name in product))

    def values(self, knob: str) -> list[KnobValue]:
        return list(dict.fromkeys(value for product in self.products for value in product.get(knob, ())))

    def overridden_by(self, other: "SearchSpace") -> "SearchSpace":
        """This space with `other`'s values for the knobs that both have. The knobs keep this order."""
        return SearchSpace(
            tuple(
                {name: theirs.get(name, values) for name, values in ours.items()}
                for theirs in other.products
                for ours in self.products
            )
        )

    def __iter__(self) -> Iterator[Config]:
        for product in self.products:
            for values in itertools.product(*product.values()):
                yield Config(dict(zip(product, values, strict=True)))


def too_large(size: int) -> InputError:
    return InputError(f"the search space has {size:,} combinations; accepted: at most {MAX_COMBINATIONS:,}")
