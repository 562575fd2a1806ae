"""What the readers collect: each problem's calls, and notes on what they left out or had to assume."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from workbench.formats.kinds import Kind, Sizes
from workbench.model.errors import counted
from workbench.model.problem import Problem


class FileWarning(UserWarning):
    """Part of a source was left out, or was not read exactly as it was written."""


class Notes:
    """Remarks for the user. All the rows of a source that share a cause make one note."""

    def __init__(self, unit: str = "row") -> None:
        self.units: dict[str, str] = defaultdict(lambda: unit)
        """What is counted in each source."""
        self._found: dict[tuple[str, str], list[int]] = {}

    def say(self, origin: str, text: str) -> None:
        """Adds a note about a source as a whole."""
        self._found.setdefault((origin, text), [])

    def count(self, origin: str, line: int, text: str, rows: int = 1) -> None:
        """Adds rows to a note. `text` continues a phrase such as "3 rows", as "left out: ..." does."""
        self._found.setdefault((origin, text), [line, 0])[1] += rows

    def texts(self) -> list[str]:
        return [self._sentence(origin, text, *found) for (origin, text), found in self._found.items()]

    def _sentence(self, origin: str, text: str, line: int = 0, rows: int = 0) -> str:
        where = f"{origin}, line {line}{' and later' * (rows > 1)}" if line else origin
        return f"{where}: {counted(rows, self.units[origin])} {text}" if rows else f"{where}: {text}"


def warn_of(texts: Iterable[str], stacklevel: int = 3) -> None:
    for text in texts:
        warnings.warn(text, FileWarning, stacklevel=stacklevel)


class Problems(list[Problem]):
    """A list of problems.

    Attributes:
        notes: A sentence for each thing in their source that was left out, or not taken as written.
    """

    def __init__(self, problems: Iterable[Problem] = (), notes: Iterable[str] = ()) -> None:
        super().__init__(problems)
        self.notes = list(notes)


class Tally:
    """Adds up each problem's calls. `change` applies the user's overrides.

    A log has many shapes but few kinds of GEMM, so each kind is checked once, and the problems are made last.
    """

    def __init__(self, notes: Notes, change: Callable[[Problem], Problem] = lambda problem: problem) -> None:
        self.notes = notes
        self._change = change
        self._index_of_kind: dict[Kind, int] = {}
        self._templates: dict[Problem, int] = {}
        self._weights: dict[tuple[int, int, int, int], float] = {}
        self._names: dict[tuple[int, int, int, int], str] = {}

    def add(
        self, origin: str, line: int, sizes: Sizes, kind: Kind, weight: float, rows: int = 1, name: str = ""
    ) -> None:
        """Adds `rows` equal rows of `weight` each. The caller has checked `sizes` and `weight`."""
        if kind.note:
            self.notes.count(origin, line, kind.note, rows)
        if kind.template is None:
            return
        if (index := self._index_of_kind.get(kind)) is None:
            index = self._templates.setdefault(self._change(kind.template), len(self._templates))
            self._index_of_kind[kind] = index
        key = sizes[0], sizes[1], sizes[2], index
        self._weights[key] = self._weights.get(key, 0.0) + weight * rows
        if name:
            self._names.setdefault(key, name)

    def add_problem(self, problem: Problem) -> None:
        kind = Kind(_template_of(problem))
        self.add("", 0, (problem.M, problem.N, problem.K), kind, problem.weight, name=problem.name)
        del self._index_of_kind[kind]

    def add_layer(self, problem: Problem) -> None:
        """As `add_problem`, but layers that share a problem all stay in its name, as in "linear_out+o"."""
        self.add_problem(problem)
        key = problem.M, problem.N, problem.K, self._templates[self._change(_template_of(problem))]
        if problem.name and problem.name not in self._names[key].split("+"):
            self._names[key] += f"+{problem.name}"

    def problems(self) -> Problems:
        """The problems, in the order of their first calls."""
        templates, names = list(map(vars, self._templates)), self._names
        listed = (
            _resized(templates[key[3]], key[0], key[1], key[2], names.get(key, "") if names else "", weight)
            for key, weight in self._weights.items()
        )
        return Problems(listed, self.notes.texts())


def _template_of(problem: Problem) -> Problem:
    return _resized(vars(problem), problem.M if problem.experts > 1 else 2, 2, 2, "", 1.0)


def _resized(template: dict[str, Any], m: int, n: int, k: int, name: str, weight: float) -> Problem:
    """Copies a checked problem with new sizes. `replace` checks every field, which is slower than reading."""
    own = template.copy()
    own["M"], own["N"], own["K"], own["name"], own["weight"] = m, n, k, name, weight
    if n % 2 and own["activation"]:  # A gated activation needs an even N.
        return Problem(**own)
    problem = object.__new__(Problem)
    object.__setattr__(problem, "__dict__", own)
    return problem
