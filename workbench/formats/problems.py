"""Problems from wherever a user has them. A file's format is told by its content."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.formats.table import column_name, problem_from, read_table
from workbench.formats.text import parse_json, read_text
from workbench.model.errors import InputError, one_line
from workbench.model.paths import bundled
from workbench.model.problem import Problem

ProblemSource = Problem | str | os.PathLike[str] | Iterable[Any]

_TIMES = r"[ \t]*[xX\u00d7*][ \t]*"
_SIZE = r"[+-]?\d{1,18}"
_TYPED = re.compile(rf"({_SIZE}){_TIMES}({_SIZE}){_TIMES}({_SIZE})")


def suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("data", "suites").glob("*.csv"))}


def load_problems(
    source: ProblemSource,
    *,
    dtype: str | None = None,
    layout: str | None = None,
    d_operands: Iterable[str] | None = None,
    fast_accumulation: bool | None = None,
) -> list[Problem]:
    """Problems from a file, a suite's name, text such as "4096x4096x4096,16x7168x2048", a DataFrame,
    an (M, N, K) tuple, a Problem, or a list of any of these.

    The other arguments replace the source's own. A problem given twice comes once, with the weights added.
    """
    options: dict[str, Any] = {
        "layout": layout,
        "d_operands": d_operands,
        "fast_accumulation": fast_accumulation,
    }
    changes = {name: value for name, value in options.items() if value is not None}
    merged: dict[Problem, Problem] = {}
    for problem in _read(source):
        problem = problem if dtype is None else problem.with_dtype(dtype)
        problem = replace(problem, **changes) if changes else problem
        if (first := merged.get(problem)) is not None:
            problem = replace(first, weight=first.weight + problem.weight, name=first.name or problem.name)
        merged[problem] = problem
    if not merged:
        raise InputError(f"no problems in {one_line(source, 80) or 'the empty text'}")
    return list(merged.values())


def _read(source: Any) -> list[Problem]:
    if isinstance(source, Problem):
        return [source]
    if isinstance(source, str | os.PathLike):
        return _read_named(os.fspath(source))
    if hasattr(source, "to_dict") and hasattr(source, "columns"):  # A DataFrame.
        return _read(source.astype(object).where(source.notna(), None).to_dict("records"))
    if isinstance(source, Mapping):
        record = {column_name(key): value for key, value in source.items()}
        return _read(record["problems"]) if "problems" in record else [problem_from(record)]
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise InputError(f"{source!r} is no problem; accepted: a Problem, (M, N, K), text, a file or a suite")
    items = list(source)
    if items and all(hasattr(item, "__float__") and not hasattr(item, "__len__") for item in items):
        if len(items) != 3:
            raise InputError(f"a shape is (M, N, K), not {one_line(tuple(items), 80)}")
        return [Problem(*items)]
    return [problem for item in items for problem in _read(item)]


def _read_named(source: str) -> list[Problem]:
    path = Path(os.path.expanduser(source.strip()))  # noqa: PTH111
    if os.path.exists(path) and not os.path.isdir(path):  # noqa: PTH110, PTH112
        return _read_content(read_text(path), str(path))
    if source.strip() in suites():
        return _read_named(str(suites()[source.strip()]))
    if "\n" in source.strip() or (_TYPED.search(source) and not path.suffix[1:].isalpha()):
        return _read_content(source, "the shapes")
    raise InputError(
        f"problems {one_line(source, 120)!r} is no file, suite ({', '.join(suites())}) or list of MxNxK"
    )


def _read_content(text: str, origin: str) -> list[Problem]:
    if text.lstrip().startswith(("{", "[", "//", "/*")):
        return _read_json(parse_json(text, origin), origin)
    problems = read_table(text, origin)
    return _read_typed(text, origin) if problems is None else problems


def _read_json(data: Any, origin: str) -> list[Problem]:
    entries = data.get("problems") if isinstance(data, dict) else data
    if not isinstance(entries, list):
        raise InputError(f'{origin} has no problems; accepted: {{"problems": [{{"M": 1, "N": 2, "K": 3}}]}}')
    problems = []
    for number, entry in enumerate(entries, 1):
        try:
            if isinstance(entry, dict):
                problems.append(problem_from({column_name(key): value for key, value in entry.items()}))
            elif isinstance(entry, list) and len(entry) == 3:
                problems.append(Problem(*entry))
            else:
                raise InputError("it needs M, N and K")
        except InputError as error:
            raise InputError(f"{origin}, problem {number}: {error}") from None
    return problems


def _read_typed(text: str, origin: str) -> list[Problem]:
    problems = []
    lines = text.strip("\n").split("\n")
    for number, line in enumerate(lines, 1):
        where = f"{origin}, line {number}: " if len(lines) > 1 else ""
        for word in re.findall(r"[^\s,;]+", re.sub(_TIMES, "x", line.partition("#")[0])):
            if (shape := _TYPED.fullmatch(word)) is None:
                raise InputError(
                    f"{where}{one_line(word, 40)!r} is no shape; accepted: MxNxK, or a table of M, N and K"
                )
            try:
                problems.append(Problem(int(shape[1]), int(shape[2]), int(shape[3])))
            except InputError as error:
                raise InputError(f"{where}{word}: {error}") from None
    return problems
