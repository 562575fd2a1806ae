"""A table or a tree as a Python module or a C++17 header, with no dependencies."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import jinja2

from workbench import __version__
from workbench.model.config import KnobValue
from workbench.model.paths import bundled
from workbench.policies.candidate import Candidate
from workbench.policies.fitted import FittedPolicy
from workbench.policies.table import Ranking, Table
from workbench.policies.tree import Feature, Node, Split, Tree

_PLAIN_BYTES = frozenset(range(32, 127)) - set(b'"\\?')
"""A question mark could start a trigraph."""
_EXACT_IN_A_DOUBLE = 2**53


def python_text(policy: FittedPolicy) -> str:
    def leaf(indices: list[int]) -> str:
        return f"return {tuple(indices)}"

    return _render("selector.py.j2", policy, ("if {}:", "", leaf), text=ascii)


def cpp_text(policy: FittedPolicy) -> str:
    def leaf(indices: list[int]) -> str:
        return f"return first_legal({{{', '.join(map(str, indices))}}}, M, N, K);"

    return _render("selector.hpp.j2", policy, ("if ({}) {{", "}", leaf), text=_cpp_string, knob=_cpp_knob)


def _render(
    template: str, policy: FittedPolicy, syntax: tuple[str, str, Callable[[list[int]], str]], **filters: Any
) -> str:
    """Users' text reaches the code only through `text`, as a string literal: never as a name or a comment."""
    selector, kernels = policy.selector, policy.selector.kernels
    index = {kernel: place for place, kernel in enumerate(kernels)}
    opening, closing, leaf = syntax

    def indices(ranking: Ranking) -> list[int]:
        return [index[kernel] for kernel in ranking]

    def lines(node: Node, indent: str) -> Iterator[str]:
        while isinstance(node, Split):
            yield indent + opening.format(f"{_expression(node.feature)} <= {node.threshold!r}")
            yield from lines(node.low, indent + "    ")
            yield from [indent + closing] * bool(closing)
            node = node.high
        yield indent + leaf(indices(node))

    def knobs(kernel: Candidate) -> dict[str, KnobValue]:
        """Under the names that the kernel itself takes."""
        aliases = next((source.aliases for source in policy.sources if source.family == kernel.family), {})
        return {aliases.get(knob, knob): value for knob, value in kernel.config.items()}

    values: dict[str, Any] = {"about": policy.provenance(), "kernels": kernels, "knobs": knobs, "rows": None}
    if isinstance(selector, Tree):
        values |= {"rules": list(lines(selector.root, "    ")), "cu_count": selector.cu_count}
    else:
        assert isinstance(selector, Table)
        values["rows"] = [(shape, indices(ranking)) for shape, ranking in selector.rows.items()]
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.filters.update(filters)
    source = bundled("data", "export_templates", template).read_text()
    return environment.from_string(source).render(values, version=__version__)


def _expression(feature: Feature) -> str:
    tilings = [tiling for tiling in (feature.tiling, feature.over) if tiling]
    calls = ["{}(m, n, {}, {}, {})".format(feature.measure, *tiling) for tiling in tilings]
    return " / ".join(calls) or feature.measure.lower().replace("*", " * ")


def _cpp_string(text: str) -> str:
    data = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if byte in _PLAIN_BYTES else f"\\{byte:03o}" for byte in data) + '"'


def _cpp_knob(value: KnobValue) -> str:
    """As text, and as a number where it is one."""
    number = (
        float(value)
        if isinstance(value, int | float) and (isinstance(value, float) or abs(value) <= _EXACT_IN_A_DOUBLE)
        else 0.0
    )
    return f"{_cpp_string(value if isinstance(value, str) else json.dumps(value))}, {number!r}"
