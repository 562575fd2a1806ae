"""Whatever a release offered keeps working: names, parameters, commands, flags, columns and bundled files.

Each file in `released/` was written by its release, with `python tests/test_released_surface.py`.
Never edit one.
"""

import dataclasses
import inspect
import json
import types
import typing
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import typer

import workbench
from workbench.cli.main import app
from workbench.model.paths import bundled

MODULES = ("workbench", "workbench.plots", "workbench.reports")
DOCUMENTED_IMPORTS = {
    "workbench.model.architecture": ["architecture"],
    "workbench.model.instructions": ["dispatch", "matrix_instructions"],
}
NEED_TORCH = [f"workbench.{name}" for name in ("matmul", "grouped_matmul", "accelerate", "add_to_inductor")]
RELEASES = sorted(Path(__file__).with_name("released").glob("*.json"))


def parameters(function):
    return [
        [each.name, each.kind.name, "required" if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def members(cls):
    """The parameters of each public method, and None for each public attribute."""
    found = dict.fromkeys(f.name for f in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else {}
    for name, value in inspect.getmembers(cls):
        if not name.startswith("_") and not hasattr(Exception, name):
            found[name] = parameters(value) if inspect.isfunction(value) else None
    return found


def described(path):
    module, _, name = path.rpartition(".")
    value = getattr(import_module(module), name)
    if inspect.isclass(value):
        called = {} if issubclass(value, Exception) else {"()": parameters(value)}
        return called | members(value)
    # What a function returns is part of the surface too.
    returned = inspect.signature(value).return_annotation
    if isinstance(returned, types.UnionType):  # The first is what a call with no new argument returns.
        returned = typing.get_args(returned)[0]
    ours = inspect.isclass(returned) and not typing.get_origin(returned)
    ours = ours and returned.__module__.startswith("workbench.")
    return {"()": parameters(value)} | ({f"().{k}": v for k, v in members(returned).items()} if ours else {})


def python_names():
    names = {module: import_module(module).__all__ for module in MODULES} | DOCUMENTED_IMPORTS
    return [f"{module}.{name}" for module in names for name in names[module] if name != "plots"]


def commands():
    group = typer.main.get_command(app)
    return {
        name: {
            flag if each.param_type_name == "option" else f"argument {place}": {
                "required": each.required,
                "repeats": each.multiple or each.nargs == -1,
                "takes_value": not getattr(each, "is_flag", False),
                "default": repr(each.default),
            }
            for place, each in enumerate(sorted(command.params, key=lambda p: p.param_type_name))
            for flag in (*each.opts, *each.secondary_opts)
        }
        for name, command in {"": group, **group.commands}.items()
    }


@cache
def columns():
    results = workbench.open_results("recorded:h100-fp8-block")
    policy = workbench.load_policy("bundled:h100-fp8-block")
    scores = workbench.score_policies(policy, results)
    frames = {
        "Results.df": results.df,
        "Results.best()": results.best(),
        "Results.history()": results.history(),
        "Results.runs": results.runs,
        "Policy.picks()": policy.picks("16x4096x4096"),
        "Policy.budgets": policy.budgets,
        "Scores.df": scores.df,
        "Scores.summary": scores.summary,
        "Comparison.df": workbench.compare(results, results).df,
    }
    return {name: list(frame.columns) for name, frame in frames.items()}


def bundled_files():
    folders = ("architectures", "policies", "presets", "recordings", "suites", "tile_rules")
    roots = [*(bundled("data", folder) for folder in folders), bundled("notebooks", "regression")]
    files = (path for root in roots for path in root.rglob("[!.]*.*"))
    return sorted(path.relative_to(bundled()).as_posix() for path in files)


def assert_old_calls_work(before, now):
    """The same defaults, the same places for positional parameters, and no new one that is required."""
    positional = [each for each in before if each[1].startswith("POSITIONAL")]
    assert [each[:2] for each in now[: len(positional)]] == [each[:2] for each in positional]
    defaults = {name: default for name, _, default in now}
    for name, _, default in before:
        assert name in defaults
        assert default in ("required", defaults[name])
    required = {name for name, kind, default in now if default == "required" and not kind.startswith("VAR")}
    assert required <= {name for name, _, default in before if default == "required"}


def released(part):
    return [
        pytest.param(name, value, id=f"{path.stem}-{name}")
        for path in RELEASES
        for name, value in json.loads(path.read_text())[part].items()
    ]


@pytest.mark.parametrize(("path", "before"), released("python"))
def test_a_released_name_keeps_its_members_and_parameters(path, before):
    if path in NEED_TORCH:
        pytest.importorskip("torch")
    assert path in python_names()
    now = described(path)
    assert before.keys() <= now.keys()
    for member in filter(before.get, before):
        assert_old_calls_work(before[member], now[member])


@pytest.mark.parametrize(("command", "before"), released("commands"))
def test_a_released_command_keeps_its_flags(command, before):
    now = commands()[command]
    assert {flag: now.get(flag) for flag in before} == before
    assert not [flag for flag in now.keys() - before.keys() if now[flag]["required"]]


@pytest.mark.parametrize(("frame", "before"), released("columns"))
def test_released_columns_stay_in_their_order(frame, before):
    assert [name for name in columns()[frame] if name in before] == before


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_bundled_files_keep_their_names(release):
    assert set(json.loads(release.read_text())["bundled"]) <= set(bundled_files())


if __name__ == "__main__":
    surface = {
        "python": {path: described(path) for path in python_names()},
        "commands": commands(),
        "columns": columns(),
    }
    lines = [
        f' "{part}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in items.items())
        + "\n }"
        for part, items in surface.items()
    ]
    print("{\n" + ",\n".join([*lines, f' "bundled": {json.dumps(bundled_files())}']) + "\n}")
