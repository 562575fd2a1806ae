"""What the state is built from: menus, cached values, and calls that can be run or written as Python."""

import threading
from collections.abc import Callable, Iterable, Mapping
from keyword import iskeyword
from operator import attrgetter
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import workbench
from workbench.model.errors import InputError, WorkbenchError, one_line

T = TypeVar("T")
Choices = Mapping[str, Any]
"""What the user chose in the views, by name."""

_CODE_WIDTH = 88
_PANEL_WORDS = {
    "--ep 1 (ep=1)": "an EP of 1",
    "Sweep with --fresh": "Use Measure again",
    "The same call": "Tune",
}


class Option(NamedTuple):
    label: str
    value: Any
    group: str = ""


class Menu(NamedTuple):
    """What a choice can be, and what it is. `name` is the field or the choice that it sets."""

    name: str
    options: list[Option]
    value: Any

    @property
    def values(self) -> list[Any]:
        return [option.value for option in self.options]

    @property
    def labels(self) -> list[str]:
        return [option.label for option in self.options]

    @property
    def label(self) -> str:
        return next((option.label for option in self.options if option.value == self.value), "")


def menu(name: str, options: Iterable[Any], *preferred: Any) -> Menu:
    """A menu that is set to the first of `preferred` that it offers, or else to its first option.

    An option is an `Option`, a label and a value as a tuple, or a value that is its own label.
    """
    listed = [Option(*each) if isinstance(each, tuple) else Option(str(each), each) for each in options]
    values = [option.value for option in listed]
    return Menu(name, listed, next((v for v in (*preferred, *values) if v in values), None))


class Memo(Generic[T]):
    """The last value of a slow computation, or its error. Threads that ask at once share one computation."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._key: object = object()
        self._value: T | WorkbenchError

    def get(self, key: object, compute: Callable[[], T]) -> T:
        with self._lock:
            if key != self._key:
                try:
                    self._value = compute()
                except WorkbenchError as error:
                    self._value = error
                self._key = key
            if isinstance(self._value, WorkbenchError):
                raise self._value.with_traceback(None)
            return self._value


Stamp = tuple[int, int] | None


def stamp(path: Path) -> Stamp:
    """A value that changes whenever the file does. None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def message(error: BaseException) -> str:
    """An error as the user reads it. One that the workbench did not foresee keeps its type's name."""
    return str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"


def in_panel_words(note: str) -> str:
    """A note that names a flag of the command line, with the form's field in that flag's place."""
    for flag, field in _PANEL_WORDS.items():
        note = note.replace(flag, field)
    return note


def whole_number(label: str, typed: object) -> int | None:
    """The number in a field, or None if the field is empty."""
    if not (text := str(typed).strip()):
        return None
    if not (text.isascii() and text.isdecimal() and len(text) <= 10 and int(text) > 0):
        raise InputError(f"{label} cannot be {one_line(text, 40)!r}; accepted: a whole number from 1")
    return int(text)


def percentage(label: str, typed: object) -> float | None:
    """The share that a field gives in percent, or None if the field is empty."""
    if not (text := str(typed).strip().removesuffix("%")):
        return None
    try:
        if 0 <= (percent := float(text)) < 100:
            return percent / 100
    except ValueError:
        pass
    raise InputError(f"{label} cannot be {one_line(text, 40)!r}; accepted: a percentage below 100, as 2.5")


class Variable:
    """An argument that a `Call` passes by its value, and writes by its name."""

    def __init__(self, name: str, value: Any = None) -> None:
        self.name, self.value = name, value

    def __repr__(self) -> str:
        return self.name


class Call:
    """A call of the public API. The panel runs the very call that its Code tab writes."""

    def __init__(self, function: str, /, *arguments: Any, **options: Any) -> None:
        """`function` is a name below `workbench`. An option that is None is left out."""
        self.function, self.arguments = function, arguments
        self.options = {name: value for name, value in options.items() if value is not None}

    def run(self) -> Any:
        def value(argument: Any) -> Any:
            return argument.value if isinstance(argument, Variable) else argument

        options = {name: value(each) for name, each in self.options.items()}
        return attrgetter(self.function)(workbench)(*map(value, self.arguments), **options)

    def code(self, variable: str = "") -> str:
        """The statement that assigns the result, or else displays it. Text is written as its repr."""
        odd = {name: x for name, x in self.options.items() if not name.isidentifier() or iskeyword(name)}
        parts = [*map(repr, self.arguments), *(f"{k}={v!r}" for k, v in self.options.items() if k not in odd)]
        parts += [f"**{odd!r}"] if odd else []
        head, tail = (f"{variable} = ", ")") if variable else ("display(", "))")
        head += f"workbench.{self.function}("
        if len(line := f"{head}{', '.join(parts)}{tail}") <= _CODE_WIDTH:
            return line + "\n"
        return "".join([f"{head}\n", *(f"    {part},\n" for part in parts), f"{tail}\n"])
