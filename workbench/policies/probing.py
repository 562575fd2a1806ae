"""Turning a yes-or-no function of the shape, or a list of readings, into size rules."""

import math
import random
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from workbench.model.problem import MAX_SIZE
from workbench.policies.candidate import Shape, SizeRule, SizeRules

Accepts = Callable[[Shape], bool]

_TRIALS = 1500
_USUAL_SIZES = (256, 4096, 65536, MAX_SIZE)


def envelope(passed: Collection[Shape]) -> SizeRules:
    """The narrowest rules that admit these shapes."""
    return tuple(SizeRule(math.gcd(*sizes), min(sizes), max(sizes)) for sizes in zip(*passed, strict=True))


def probe(accepts: Accepts, passed: Collection[Shape]) -> SizeRules | None:
    """Rules that admit `passed`, and no shape that `accepts` was seen to refuse. None if there are none."""
    anchor, narrowest = min(passed), envelope(passed)
    widest = tuple(_along(accepts, anchor, axis) for axis in range(3))
    # A limit on a product of sizes holds along each axis, and fails in the far corner.
    capped = tuple(replace(rule, maximum=seen.maximum) for rule, seen in zip(widest, narrowest, strict=True))
    for rules in (widest, capped, narrowest):
        if all(map(SizeRule.covers, rules, narrowest)) and all(map(accepts, _trials(rules))):
            return rules
    return None


def _along(accepts: Accepts, anchor: Shape, axis: int) -> SizeRule:
    def at(size: int) -> bool:
        m, n, k = (size if i == axis else anchor[i] for i in range(3))
        return 1 <= size <= MAX_SIZE and accepts((m, n, k))

    start = anchor[axis]
    small = [d for d in range(1, math.isqrt(start) + 1) if start % d == 0]
    divisors = sorted({*small, *(start // d for d in small)})
    step = next((d for d in divisors if at(start + d) or at(start - d)), start)
    below, above = range(step, start + 1, step), range(start, MAX_SIZE + 1, step)
    lowest = below[min(bisect_left(below, True, key=at), len(below) - 1)]
    count = max(1, bisect_left(above, True, key=lambda size: not at(size)))
    return SizeRule(
        step, 1 if lowest == step else lowest, MAX_SIZE if count == len(above) else above[count - 1]
    )


def _trials(rules: SizeRules) -> Iterator[Shape]:
    rng = random.Random(0)
    spans = [(-(-rule.minimum // rule.multiple_of), rule.maximum // rule.multiple_of) for rule in rules]

    def size(axis: int, limit: int) -> int:
        (low, high), step = spans[axis], rules[axis].multiple_of
        high = max(low, min(high, limit // step))
        spread = round(math.exp(rng.uniform(math.log(low), math.log(high))))
        round_size = max(low, min(high, 2 ** rng.randrange(15) // step))
        return step * rng.choice([low, high, round_size, spread, spread, spread, spread, spread])

    for trial in range(_TRIALS):
        limit = _USUAL_SIZES[trial % len(_USUAL_SIZES)]
        yield size(0, limit), size(1, limit), size(2, limit)
