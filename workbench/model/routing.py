"""How a grouped GEMM's rows are shared among its experts."""

import bisect
import itertools
import operator
import random
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from workbench.model.errors import InputError, counted

Routing = str | tuple[int, ...]
"""A key of `ROUTINGS`, or the rows of each expert."""

ROUTINGS = {"skewed": 0.5, "uniform": 0.0}
"""Tokens choose the expert of rank r with the weight r ** -exponent. These are the exponents."""
DEFAULT_ROUTING = "skewed"
MAX_EXPERTS = 2**16
_MOST_DRAWS = 2**17
"""The most pairs of a token and an expert that are drawn. Further tokens repeat the earlier ones' choices."""


def checked_routing(routing: Any, m: int, experts: int, experts_per_token: int) -> Routing | None:
    """A routing in its one spelling, or None for a single expert, which is a dense GEMM."""
    if experts > MAX_EXPERTS:
        raise InputError(f"experts must be at most {MAX_EXPERTS}, not {experts}")
    if experts_per_token > experts:
        raise InputError(f"experts_per_token={experts_per_token} is more than experts={experts}")
    if m % experts_per_token:
        raise InputError(
            f"M={m} is not a multiple of experts_per_token={experts_per_token}: "
            "M counts all the rows, which is tokens x experts_per_token"
        )
    if routing is None or isinstance(routing, str):
        name = (routing or "").strip().lower() or DEFAULT_ROUTING
        if name in ROUTINGS:
            return name if experts > 1 else None
    rows = _whole_numbers(routing)
    if len(rows) != experts:
        raise InputError(f"routing gives the rows of {len(rows)} experts, but experts={experts}")
    if sum(rows) != m:
        raise InputError(f"routing's rows sum to {sum(rows)}, not to M={m}")
    if max(rows) > (tokens := m // experts_per_token):
        raise InputError(
            f"routing gives one expert {max(rows)} rows, but M={m} with "
            f"experts_per_token={experts_per_token} is only {counted(tokens, 'token')}, "
            "and a token goes to an expert at most once"
        )
    return rows if experts > 1 else None


def _whole_numbers(routing: Any) -> tuple[int, ...]:
    """From a list, an array, a tensor, or text such as "3+0+5" or "[3, 0, 5]"."""
    try:
        if isinstance(routing, str):
            rows = [int(word) for word in re.split(r"\s*[+,;|]\s*|\s+", routing.strip("[]() \t"))]
        else:
            listed = routing.tolist() if hasattr(routing, "tolist") else routing
            rows = [int(x) if isinstance(x, float) and x.is_integer() else operator.index(x) for x in listed]
    except (TypeError, ValueError):
        rows = []
    if not rows or min(rows) < 0:
        raise InputError(
            f"routing must be {' or '.join(ROUTINGS)}, or each expert's rows as whole numbers of 0 or more, "
            f"not {routing!r:.80}"
        )
    return tuple(rows)


def routing_text(routing: Routing | None) -> str:
    """A routing as the cell of a table: its name, or rows such as "3+0+5"."""
    return "+".join(map(str, routing)) if isinstance(routing, tuple) else routing or ""


@lru_cache(maxsize=1024)
def drawn_rows(routing: str, tokens: int, experts: int, experts_per_token: int) -> tuple[int, ...]:
    """The rows of each expert, after every token has drawn its experts without replacement.

    The draw depends on these arguments alone, so the two GEMMs of a layer get the same one on any machine.
    """
    # Of a generator's methods, only `random` gives the same stream in every version of Python.
    draw = random.Random(f"{tokens} {experts} {experts_per_token}").random
    ranks = sorted(range(1, experts + 1), key=lambda _: draw())
    ends = list(itertools.accumulate(rank ** -ROUTINGS[routing] for rank in ranks))
    rows, drawn = [0] * experts, min(tokens, _MOST_DRAWS // experts_per_token)
    repeats, rest = divmod(tokens, drawn)
    for token in range(drawn):
        chosen: set[int] = set()
        while len(chosen) < experts_per_token:
            chosen.add(bisect.bisect(ends, draw() * ends[-1], hi=experts - 1))
        for expert in chosen:
            rows[expert] += repeats + (token < rest)
    return tuple(rows)


def hard_routings(m: int, experts: int) -> dict[str, tuple[int, ...]]:
    """Rows for each expert that a kernel is likely to get wrong, each under a phrase that describes them."""
    rng = random.Random(f"{m} {experts}")
    # The last expert has rows, and the first has none unless there are only two.
    busy = [*sorted(rng.sample(range(experts > 2, experts - 1), max(1, experts // 2 - 1))), experts - 1]
    ends = [0, 1, *sorted(rng.randint(1, m) for _ in busy[2:]), m]
    ragged = {
        expert: end - start for expert, (start, end) in zip(busy, itertools.pairwise(ends), strict=True)
    }
    return {
        "ragged and empty groups": tuple(ragged.get(expert, 0) for expert in range(experts)),
        "every row in one group": tuple(m * (expert == (experts - 1) // 2) for expert in range(experts)),
    }


def group_slices(offsets: Iterable[int], m: int) -> list[slice]:
    """Each expert's rows, as every kernel must read `offsets`: an end never falls, and never exceeds M."""
    ends = itertools.accumulate((min(end, m) for end in offsets), max, initial=0)
    return [slice(start, end) for start, end in itertools.pairwise(ends)]
