"""Finding a notebook, and reading the parameters that it is given."""

import ast
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
import yaml

from workbench.formats.text import read_text
from workbench.model.errors import InputError, one_line, unknown
from workbench.model.paths import bundled

_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def find_notebook(name: str) -> Path:
    """A file, or else a bundled notebook, as `performance` or `regression/performance.ipynb`."""
    if os.path.lexists(path := os.path.expanduser(name)):  # noqa: PTH111
        return Path(path)
    root = bundled("notebooks")
    for path in map(str, sorted(root.glob("*/*.ipynb"))):
        if name in (Path(path).stem, os.path.relpath(path, root)):
            return Path(path)
    gates = ", ".join(path.stem for path in sorted(root.glob("regression/*.ipynb")))
    others = "or the name of a bundled tutorial or benchmark"
    raise InputError(f"there is no notebook {one_line(name, 200)}; accepted: a file, {gates}, {others}")


def read_notebook(path: Path) -> Any:
    text = read_text(path)
    try:
        notebook = nbformat.reads(text, as_version=4, capture_validation_error=(found := {}))
    except Exception as error:  # nbformat raises whatever the JSON's shape leads it to.
        found = {"ValidationError": error}
    if found:
        raise InputError(f"{path} is not a notebook: {one_line(found['ValidationError'], 120)}")
    if (language := notebook.metadata.get("kernelspec", {}).get("language", "python")) != "python":
        raise InputError(f"{path} is written in {language}; accepted: Python")
    if not any(cell.cell_type == "code" and cell.source.strip() for cell in notebook.cells):
        raise InputError(f"{path} has no code to run")
    return notebook


def defaults(notebook: Any) -> dict[str, str]:
    """What the cell tagged `parameters` assigns, as source text."""
    from IPython.core.inputtransformer2 import TransformerManager

    cell = next((cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())), None)
    try:
        statements = ast.parse(TransformerManager().transform_cell(cell.source)).body if cell else []
    except SyntaxError as error:
        raise InputError(f"the notebook's parameters are not Python: {error.msg}") from None
    return {
        name.id: ast.unparse(statement.value)
        for statement in statements
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value
        for target in (statement.targets if isinstance(statement, ast.Assign) else [statement.target])
        for name in ast.walk(target)
        if isinstance(name, ast.Name)
    }


def parse_parameters(pairs: Sequence[tuple[str, str]], known: Mapping[str, str]) -> dict[str, Any]:
    """papermill only warns of a misspelt name, and would then run on the default."""
    parameters: dict[str, Any] = {}
    for name, text in pairs:
        if name not in known:
            raise unknown("parameter", name, known)
        if name in parameters:
            raise InputError(f"the parameter {name} is given twice")
        parameters[name] = _value(name, text)
    return parameters


def _value(name: str, text: str) -> Any:
    """Lists and maps are YAML. Other text is not, or `no`, `1:30` and `a #b` would change."""
    word = text.strip()
    if word.startswith(("[", "{", '"', "'")):
        try:
            value = yaml.safe_load(word)
            json.dumps(value, sort_keys=True)  # As papermill will, to keep it in the notebook.
        except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
            problem = one_line(getattr(error, "problem", error), 120)
            raise InputError(f"the value of {name} is not YAML that JSON could hold: {problem}") from None
        return value
    if _DECIMAL.fullmatch(word):
        with suppress(ValueError):
            return int(word)
        return float(word)
    return _WORDS.get(word.lower(), text)
