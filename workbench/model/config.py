"""One choice of a value for every knob, and the knobs themselves."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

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

    @property
    def offered(self) -> tuple[KnobValue, ...]:
        return self.choices or self.default

    def check(self, value: KnobValue) -> None:
        """Refuses a value of the wrong kind. Whether it is legal is for the family's rules to say."""
        kinds = {type(choice) for choice in self.offered}
        if float in kinds:
            kinds.add(int)
        too_small = type(value) is int and self.minimum is not None and value < self.minimum
        # Among numbers a word is a keyword, such as "auto": only the listed ones mean anything.
        stray_word = isinstance(value, str) and int in kinds and value not in self.offered
        if type(value) not in kinds or too_small or stray_word:
            raise InputError(f"{self.name} cannot be {value!r}; accepted: {self._accepted(kinds)}")

    def _accepted(self, kinds: set[type]) -> str:
        words = [json.dumps(choice) for choice in self.offered if type(choice) not in (int, float)]
        if int not in kinds:
            return ", ".join(words)
        numbers = "numbers" if float in kinds else "whole numbers"
        return ", ".join([numbers if self.minimum is None else f"{numbers} from {self.minimum}", *words])
