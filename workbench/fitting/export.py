"""Exporting a policy as a policy file, a CSV table, Python, C++, or another tool's configs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from workbench.fitting import consumers, moe_configs
from workbench.fitting.codegen import Program, cpp_text, python_text
from workbench.fitting.tile_rule_code import rule_sources, tile_rule_program
from workbench.formats.problems import ProblemSource, load_problems
from workbench.model.columns import SETTING
from workbench.model.errors import InputError, unknown
from workbench.model.problem import Problem
from workbench.policies.candidate import Candidate, Shape, first_legal, shape_of
from workbench.policies.file import policy_text
from workbench.policies.fitted import (
    Efficiency,
    FittedPolicy,
    KernelSource,
    estimated_rows,
    table_warning,
    tabulated,
    tabulated_shapes,
)
from workbench.policies.kernel_files import is_kernel_file, limits
from workbench.policies.policy import Policy, Scope, picked_kernels, warn
from workbench.policies.policy_set import PolicySet, kinds_text, policy_for_kind
from workbench.policies.rules.rules import RulePolicy, TileRule
from workbench.policies.selectors.table import TableSelector
from workbench.results.output import csv_text, write_files

_CONFIG_FORMATS = (*consumers.FORMATS, *moe_configs.FORMATS)
FORMATS = ("json", "csv", "python", "cpp", *_CONFIG_FORMATS)
_ENDINGS = {"": "json", ".json": "json", ".csv": "csv", ".py": "python"}
_ENDINGS |= dict.fromkeys([".h", ".hh", ".hpp", ".hxx", ".cuh", ".cc", ".cpp", ".cxx", ".cu", ".hip"], "cpp")
_CODE = {"python": python_text, "cpp": cpp_text}


def format_of(path: Path) -> str | None:
    """The format that a file's ending names, if it names one."""
    return _ENDINGS.get(path.suffix.lower())


def export(
    policy: Policy,
    path: Path,
    format: str | None,
    problems: ProblemSource | None,
    db: str | os.PathLike[str] | None,
    force: bool,
) -> list[Path]:
    if format is None and (format := format_of(path)) is None:
        raise InputError(
            f"the ending of {path.name} names no format; give --format (format=): {', '.join(FORMATS)}"
        )
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if db is not None and format not in _CONFIG_FORMATS:
        using = ", ".join(_CONFIG_FORMATS)
        raise InputError(f"a result store is used only by the formats {using}, not by {format}")
    if format in moe_configs.FORMATS and problems is not None:
        problems = _routed_experts(problems, format)
    if isinstance(policy, PolicySet):
        if format == "json" and problems is None:
            return write_files({path: policy_text(policy)}, force)
        policy = _one_kind(policy, format, problems)
    if not isinstance(policy, FittedPolicy):
        return write_files({path: _rule_text(policy, format, problems)}, force)
    if format in moe_configs.FORMATS:  # Its configs come from the store, and it checks them itself.
        # The problems give only sizes, since a model may be served in another datatype than its config's.
        sizes = policy.shapes if problems is None else list(map(shape_of, load_problems(problems)))
        return write_files(moe_configs.config_texts(policy, format, path, sizes, db), force)
    shapes = None if problems is None else _shapes(policy.scope, problems)
    # A policy file gets no warning: its fit has given one, and `matmul` checks the picks of an older file.
    for sentence in limits(policy.selector.kernels) if format != "json" else ():
        warn(sentence)
    if format in consumers.FORMATS:
        return write_files(
            consumers.config_texts(policy, format, path, shapes or list(policy.shapes), db), force
        )
    if shapes is None and policy.selector.kind == "model" and format != "json":
        raise InputError(
            f"a model exports to {format} as a table: name its shapes with --problems (problems=)"
        )
    if format == "csv":
        table = policy.selector.rows if isinstance(policy.selector, TableSelector) else ()
        has_other_rows = tabulated_shapes(policy) or estimated_rows(policy)
        shapes = shapes or list(table if has_other_rows else policy.shapes)
    if shapes is not None:
        policy = tabulated(policy, shapes)
    if format == "csv":
        picks = {shape: first_legal(policy.selector.rank(shape)[0], shape) for shape in shapes or ()}
        text = _csv_text(policy.scope, picks, policy.sources, policy.held_out)
    else:
        text = policy_text(policy) if format == "json" else _CODE[format](Program.of(policy))
    written = write_files({path: text}, force)
    if shapes is not None and tabulated_shapes(policy):
        own = f"The table's own held-out efficiency is {policy.held_out or 'unknown'}"
        warn(f"{table_warning(policy.recipe.kind, len(shapes))}. {own}")
    return written


def _routed_experts(problems: ProblemSource, format: str) -> list[Problem]:
    """The grouped GEMMs among the problems, which may be all the layers of a model."""
    if not (grouped := [problem for problem in load_problems(problems) if problem.experts > 1]):
        raise InputError(
            f"{format} configs are for grouped GEMMs, and none of the problems is one; "
            "a model's routed experts are grouped with --ep 1 (ep=1)"
        )
    return grouped


def _one_kind(policy: PolicySet, format: str, problems: ProblemSource | None) -> FittedPolicy:
    """The part that the problems are for, since a table or a function picks by sizes alone."""
    if len(policy.policies) == 1:
        return policy.policies[0]
    listed, first = [] if problems is None else load_problems(problems), policy.policies[0].scope
    kinds = list(dict.fromkeys(map(first.spec_of, listed)))
    if len(kinds) != 1:
        raise InputError(
            f"{policy.name} covers several kinds of GEMM ({kinds_text(policy)}), and this {format} export "
            f"holds one: give problems of one kind with --problems (problems=)"
        )
    if (part := policy_for_kind(policy, kinds[0])) is None:
        raise InputError(f"{listed[0]} is in {kinds[0]}, and the policy covers {kinds_text(policy)}")
    return part


def _rule_text(policy: Policy, format: str, problems: ProblemSource | None) -> str:
    """A tile rule's code picks as the rule does on every shape, so it needs no problems."""
    if not (isinstance(policy, RulePolicy) and isinstance(policy.rule, TileRule)):
        raise InputError(
            f"{policy.name} cannot be exported, as only a fitted policy or a tile rule can; "
            f"`pick --problems` lists its picks"
        )
    if format not in (*_CODE, "csv"):
        raise InputError(
            f"{policy.name} is a tile rule, which exports as python, cpp or csv; "
            f"only a fitted policy exports as {format}"
        )
    scope = policy.catalogue.scope
    shapes = None if problems is None else _shapes(scope, problems)
    if format != "csv":
        return _CODE[format](tile_rule_program(policy))
    if shapes is None:
        raise InputError("a tile rule exports to csv as a table: name its shapes with --problems (problems=)")
    picks = picked_kernels(policy, list(map(scope.problem, shapes)))
    for name in filter(is_kernel_file, policy.catalogue.families):
        warn(f"this table's picks from {name} were not run; `score --confirm` checks them")
    return _csv_text(scope, dict(zip(shapes, picks, strict=True)), rule_sources(policy), None)


def _shapes(scope: Scope, problems: ProblemSource) -> list[Shape]:
    listed = load_problems(problems)
    for problem in listed:
        alike = problem.dtype in (None, scope.dtype) and problem.layout == scope.layout
        if not (scope.covers(problem) or (alike and scope.takes_sizes_of(problem))):
            asked = f"{problem} is in {scope.spec_of(problem)}"
            raise InputError(f"{asked}, and the policy covers {scope.what}{scope.hint(problem)}")
    return list(dict.fromkeys(map(shape_of, listed)))


def _csv_text(
    scope: Scope,
    picks: Mapping[Shape, Candidate],
    sources: Sequence[KernelSource],
    held_out: Efficiency | None,
) -> str:
    """A row for each shape. Every row carries the provenance, since a CSV has no comments."""
    features = [option for option in scope.spec.features if option not in scope.dims]
    kind = ["dtype", "out_dtype", "layout", "d_operands", "fast_accumulation", *features]
    about = {name: scope.filters[name] for name in (*kind, *SETTING)}
    about |= {f"held_out_{name}": getattr(held_out, name, None) for name in ("mean", "p10", "worst")}
    about["held_out_of"] = "table"
    coverage = {f"held_out_{name}": getattr(held_out, name, None) for name in ("shapes", "missing")}
    knobs = list(dict.fromkeys(knob for kernel in picks.values() for knob in kernel.config))

    rows = [
        [
            *(*shape, kernel.family, kernel.name, *map(kernel.config.get, knobs)),
            *(*about.values(), _source_hash(sources, kernel), *coverage.values()),
        ]
        for shape, kernel in picks.items()
    ]
    names = [f"knob_{knob}" if knob in (*about, *coverage, *scope.dims) else knob for knob in knobs]
    columns = [*scope.dims, "family", "kernel", *names, *about, "source_hash", *coverage]
    return csv_text(pd.DataFrame(rows, columns=columns, dtype=object))


def _source_hash(sources: Sequence[KernelSource], kernel: Candidate) -> str:
    return " ".join(dict.fromkeys(s.source_hash for s in sources if s.family == kernel.family))
