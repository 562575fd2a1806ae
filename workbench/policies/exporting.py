"""A fitted policy in other forms."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.formats.problems import ProblemSource, load_problems
from workbench.model.errors import InputError, unknown
from workbench.policies.candidate import Candidate, Shape, first_legal
from workbench.policies.code_export import cpp_text, python_text
from workbench.policies.fitted import FittedPolicy
from workbench.policies.output import write_files
from workbench.policies.policy import shape_of
from workbench.policies.policy_file import policy_text
from workbench.policies.table import Table
from workbench.policies.vllm_export import vllm_texts
from workbench.results.csv_file import csv_text

FORMATS = ("json", "csv", "python", "cpp", "vllm", "sglang")
_ENDINGS = {"": "json", ".json": "json", ".csv": "csv", ".py": "python"}
_ENDINGS |= dict.fromkeys([".h", ".hh", ".hpp", ".hxx", ".cuh", ".cc", ".cpp", ".cxx", ".cu", ".hip"], "cpp")


def export(
    policy: FittedPolicy,
    path: Path,
    format: str | None,
    problems: ProblemSource | None,
    db: str | os.PathLike[str] | None,
    force: bool,
) -> list[Path]:
    if format is None and (format := _ENDINGS.get(path.suffix.lower())) is None:
        raise InputError(
            f"the ending of {path.name} names no format; give --format (format=): {', '.join(FORMATS)}"
        )
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    shapes = None if problems is None else _shapes(policy, problems)
    if format in ("vllm", "sglang"):
        return write_files(vllm_texts(policy, format, path, shapes or list(policy.shapes), db), force)
    if db is not None:
        raise InputError(f"a result store is used only by the formats vllm and sglang, not by {format}")
    if shapes is None and policy.selector.kind == "model" and format != "json":
        raise InputError(
            f"a model exports to {format} as a table: name its shapes with --problems (problems=)"
        )
    if format == "csv":
        return write_files({path: _csv_text(policy, shapes or list(policy.shapes))}, force)
    if shapes is not None:
        policy = replace(policy, selector=Table({shape: policy.selector.rank(shape)[0] for shape in shapes}))
    writer = {"json": policy_text, "python": python_text, "cpp": cpp_text}[format]
    return write_files({path: writer(policy)}, force)


def _shapes(policy: FittedPolicy, problems: ProblemSource) -> list[Shape]:
    listed, scope = load_problems(problems), policy.scope
    for problem in listed:
        # An epilogue may differ: a model's layers have a bias only here and there.
        alike = problem.dtype in (None, scope.dtype) and problem.layout == scope.layout
        if not alike and not scope.covers(problem):
            kind = ", ".join(filter(None, (problem.dtype, problem.layout)))
            raise InputError(f"{problem} is in {kind}, and the policy covers {scope.what}")
    return list(dict.fromkeys(map(shape_of, listed)))


def _csv_text(policy: FittedPolicy, shapes: list[Shape]) -> str:
    """A row for each shape. Every row carries the provenance, since a CSV has no comments."""
    picks = [first_legal(policy.selector.rank(shape)[0], shape) for shape in shapes]
    scope, held_out = policy.scope, policy.held_out
    about: dict[str, Any] = {name: getattr(scope, name) for name in ("dtype", "out_dtype", "layout")}
    about |= {"d_operands": "+".join(scope.d_operands), "fast_accumulation": scope.fast_accumulation}
    about |= {name: getattr(scope, name) for name in ("device", "arch", "cu_count", "mode")}
    about |= {f"held_out_{name}": getattr(held_out, name, None) for name in ("mean", "p10", "worst")}
    about["held_out_of"] = policy.recipe.kind
    knobs = list(dict.fromkeys(knob for kernel in picks for knob in kernel.config))

    def rows() -> Iterator[list[Any]]:
        for shape, kernel in zip(shapes, picks, strict=True):
            values = [kernel.config.get(knob) for knob in knobs]
            yield [*shape, kernel.family, kernel.name, *values, *about.values(), _source_hash(policy, kernel)]

    names = [f"knob_{knob}" if knob in about else knob for knob in knobs]
    return csv_text(
        pd.DataFrame(
            rows(), columns=[*"MNK", "family", "kernel", *names, *about, "source_hash"], dtype=object
        )
    )


def _source_hash(policy: FittedPolicy, kernel: Candidate) -> str:
    return " ".join(dict.fromkeys(s.source_hash for s in policy.sources if s.family == kernel.family))
