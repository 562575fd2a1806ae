"""The Compare tab: the results that are shown, against the like part of others."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from workbench.comparison.result import Comparison
from workbench.model.errors import InputError
from workbench.widgets.state.basics import Call, Choices, Memo, Menu, Option, Variable, menu, percentage
from workbench.widgets.state.sources import Part, Source, nearest_comparable, parts_of


@dataclass(frozen=True, eq=False)
class Pairing:
    old: Part
    new: Part
    threshold: float | None

    @property
    def _call(self) -> Call:
        return Call(
            "compare", Variable("old", self.old.results), self.new.variable(), threshold=self.threshold
        )

    @cached_property
    def comparison(self) -> Comparison:
        return self._call.run()

    def compare(self) -> Comparison:
        """`comparison` as a call, for a template's `attempt`."""
        return self.comparison

    @property
    def plot(self) -> Call:
        return Call("plots.changes", Variable("comparison", self.comparison))

    @property
    def code(self) -> str:
        opening = self.old.source.opening.code("old") + self.old.narrowing("old")
        return opening + self._call.code("comparison") + self.plot.code()


class Comparer:
    """Remembers the old results and the last comparison."""

    def __init__(self) -> None:
        self._nearest: Memo[Source | None] = Memo()
        self._parts: Memo[list[Part]] = Memo()
        self._pairing: Memo[Pairing] = Memo()

    def menu(self, shown: Part, sources: Sequence[Source], choices: Choices) -> Menu:
        """The Old menu. Its value is None if nothing is chosen and nothing has a cell in common."""
        others = [source for source in sources if source.key != shown.source.key]
        options = [source.option for source in others]
        if choices.get("old") in [source.key for source in others]:
            return menu("old", options, choices["old"])
        nearest = self._nearest.get((shown, others), lambda: nearest_comparable(shown, others))
        return (
            menu("old", options, nearest.key) if nearest else menu("old", [Option("Choose", None), *options])
        )

    def pairing(self, shown: Part, old: Source, version: object, choices: Choices) -> Pairing:
        """`version` changes when the rows of `old` may have."""
        threshold = percentage("Threshold", choices.get("threshold", ""))
        parts = self._parts.get((old.key, version), lambda: parts_of(old))
        if not (alike := [part for part in parts if part.spec == shown.spec]):
            held = "; ".join(dict.fromkeys(str(part.spec) for part in parts)) or "no rows"
            raise InputError(f"The old results have {held}, and nothing in {shown.spec}.")
        like = max(alike, key=lambda part: len(part.setting.items() & shown.setting.items()))
        return self._pairing.get((like, shown, threshold), lambda: Pairing(like, shown, threshold))
