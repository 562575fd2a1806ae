"""Writing the Python that does what the panel does. Every value goes in as its repr, so text stays text."""

from keyword import iskeyword
from typing import Any

_WIDTH = 80


class Name(str):
    """A variable, which goes in as it is."""

    def __repr__(self) -> str:
        return str(self)


def call(function: str, /, *arguments: Any, **options: Any) -> str:
    parts = list(map(repr, arguments))
    parts += [f"{name}={value!r}" for name, value in options.items() if _is_keyword_argument(name)]
    if odd := {name: value for name, value in options.items() if not _is_keyword_argument(name)}:
        parts.append(f"**{odd!r}")
    if len(line := f"{function}({', '.join(parts)})\n") <= _WIDTH:
        return line
    return "".join([f"{function}(\n", *(f"    {part},\n" for part in parts), ")\n"])


def _is_keyword_argument(name: str) -> bool:
    return name.isidentifier() and not iskeyword(name)
