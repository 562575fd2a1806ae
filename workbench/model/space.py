"""A set of configs, written as products of knob values."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from workbench.model.config import Config, Knob, KnobValue
from workbench.model.errors import InputError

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
