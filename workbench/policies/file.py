"""Writing and reading the policy file, which is JSON with a version.

Every release opens every earlier version. A reader ignores keys that it does not know, so adding one that
changes no pick needs no new version. Anything that changes a pick does. A file's values end up in generated
code, so the reader checks the type of each.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np

from workbench import __version__
from workbench.model.config import Config
from workbench.model.errors import InputError, one_line
from workbench.model.problem import DIMS, MAX_SIZE, Problem, without_defaults
from workbench.model.spec import GemmSpec
from workbench.policies.candidate import VENDOR, Candidate, Ranking, Shape, SizeRule
from workbench.policies.fitted import Efficiency, FittedPolicy, KernelSource, Recipe, Validation
from workbench.policies.policy import Scope
from workbench.policies.policy_set import PolicySet
from workbench.policies.selectors import Selector
from workbench.policies.selectors.model import LEAF, CostModel, Forest, ModelSelector
from workbench.policies.selectors.roofline import OVERHANGS, TERMS
from workbench.policies.selectors.table import TableSelector
from workbench.policies.selectors.tree import TILE_MEASURES, Feature, Node, Split, TreeSelector, size_measures

T = TypeVar("T")

FORMAT = "gemm-workbench policy"
VERSION = 2

_VERSION_1_SPEC = ("dtype", "out_dtype", "layout", "d_operands", "fast_accumulation")
"""Version 1 has these keys in `scope`, in place of `spec`. It differs in nothing else."""
_SET = "set"
"""The `kind` of a file that holds a policy for each of several kinds of GEMM."""
_SWITCHES = ("batched", "grouped")
_LINE = 110
_MOST = 2**63


def policy_text(policy: FittedPolicy | PolicySet) -> str:
    document: dict[str, Any] = {"format": FORMAT, "version": VERSION, "written_by": __version__}
    if isinstance(policy, PolicySet):
        parts = list(map(_policy_data, policy.policies))
        document |= {"kind": _SET, "about": policy.provenance(), "policies": parts}
    else:
        document |= _policy_data(policy)
    return _laid_out(document, "") + "\n"


def _policy_data(policy: FittedPolicy) -> dict[str, Any]:
    kernels = policy.selector.kernels
    return {
        "kind": policy.selector.kind,
        "about": policy.provenance(),
        "scope": vars(policy.scope) | {"spec": _spec_data(policy.scope.spec)},
        "sources": list(map(asdict, policy.sources)),
        "kernels": list(map(_kernel_data, kernels)),
        "selector": _selector_data(policy.selector, {kernel: index for index, kernel in enumerate(kernels)}),
        "fit": asdict(policy.recipe)
        | {"shapes": policy.shapes, "barred": list(map(_identity, policy.barred))},
        "held_out": _validation_data(policy.validation, policy.shapes),
    } | ({"borrowed_from": _spec_data(policy.borrowed_from)} if policy.borrowed_from else {})


def _validation_data(validation: Validation, shapes: Sequence[Shape]) -> dict[str, Any] | None:
    if validation.efficiency is None:
        return None
    picked = sorted(set(validation.picks.values()) - {VENDOR}, key=lambda k: (k.family, k.config.key))
    place = {kernel: index for index, kernel in enumerate(picked)}
    curves = {"by_budget": validation.by_budget, "by_top_k": validation.by_top_k}
    return {
        "efficiency": asdict(validation.efficiency),
        **{name: {str(n): asdict(each) for n, each in curve.items()} for name, curve in curves.items()},
        "kernels": list(map(_identity, picked)),
        "picks": [place.get(validation.picks[shape]) for shape in shapes],
    } | ({"as_table": _validation_data(validation.as_table, shapes)} if validation.as_table else {})


def _spec_data(spec: GemmSpec) -> dict[str, Any]:
    """With sorted keys and without the defaults, so that a new option of `Problem` needs no new version."""
    options = without_defaults(Problem(2, 2, 2, **spec.options))
    options |= {switch: True for switch in _SWITCHES if getattr(spec, switch)}
    return {name: options[name] for name in sorted(options) if name not in DIMS}


def _identity(kernel: Candidate) -> dict[str, Any]:
    return {"name": kernel.name, "family": kernel.family, "knobs": dict(kernel.config)}


def _kernel_data(kernel: Candidate) -> dict[str, Any]:
    legal = {dim: asdict(rule) for dim, rule in zip(DIMS, kernel.sizes, strict=False)}
    lists = {"never": sorted(kernel.never), "only": None if kernel.only is None else sorted(kernel.only)}
    origin = {"rules_from": kernel.rules_from} | ({"caveat": kernel.caveat} if kernel.caveat else {})
    return _identity(kernel) | {"legal": legal | lists | origin}


def _selector_data(selector: Selector, index: Mapping[Candidate, int]) -> dict[str, Any]:
    """Kernels are named by their `index` in the file's `kernels`, and the vendor's library by null."""
    if isinstance(selector, TableSelector):
        rows = selector.rows.items()
        return {"rows": [{"shape": shape, "kernels": [index[k] for k in ranking]} for shape, ranking in rows]}
    if isinstance(selector, TreeSelector):
        return {"cu_count": selector.cu_count, "root": _node_data(selector.root, index)}
    costs = selector.costs
    return {
        "vendor_competes": selector.vendor_competes,
        "margin": selector.margin,
        "baseline": _selector_data(selector.baseline, index),
        "measured": [{"shape": shape, "kernel": index.get(k)} for shape, k in selector.measured.items()],
        "cu_count": costs.cu_count,
        "unit_us": {term: us for term, us in costs.unit_us.items() if us},
        "geometries": costs.geometries.astype(int).tolist(),
        "features": costs.features,
        "trees": costs.forest.trees,
    }


def _node_data(node: Node, index: Mapping[Candidate, int]) -> dict[str, Any]:
    if not isinstance(node, Split):
        return {"kernels": [index[kernel] for kernel in node]}
    feature = {name: value for name, value in vars(node.feature).items() if value}
    children = {"low": _node_data(node.low, index), "high": _node_data(node.high, index)}
    return feature | {"threshold": node.threshold} | children


def _laid_out(value: Any, indent: str) -> str:
    """JSON with a line for each kernel and row, so that two policies can be compared with diff."""
    flat, inner = json.dumps(value, allow_nan=False), indent + "  "
    if len(flat) > _LINE and isinstance(value, dict):
        lines = (f"{inner}{json.dumps(key)}: {_laid_out(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if len(flat) > _LINE and isinstance(value, list) and isinstance(value[0], dict | str):
        lines = (inner + (_laid_out(x, inner) if _is_part(x) else json.dumps(x)) for x in value)
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return flat


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and "selector" in value


def is_policy(data: Any) -> bool:
    return isinstance(data, dict) and data.get("format") == FORMAT


def read_policy(data: Any, name: str, origin: str) -> FittedPolicy | PolicySet:
    try:
        if (version := _whole(data["version"])) <= VERSION:
            if data["kind"] == _SET:
                return PolicySet(
                    name, tuple(_policy(x, name, version) for x in _typed(data["policies"], list))
                )
            return _policy(data, name, version)
    except KeyError as error:
        raise InputError(f"{origin} is a damaged policy: it lacks {error}") from None
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{origin} is a damaged policy: {one_line(error, 200)}") from None
    raise InputError(
        f"{origin} is a policy file of version {version}, from a newer release; "
        f"this one reads up to version {VERSION}, so upgrade gemm-workbench"
    )


def _policy(data: Any, name: str, version: int) -> FittedPolicy:
    given, fit = data["scope"], data["fit"]
    scope = Scope(
        *(_typed(given["device"], str), _typed(given["arch"], str)),
        *(_whole(given["cu_count"], 0), _typed(given["mode"], str)),
        _spec(given["spec"] if version > 1 else {key: given[key] for key in _VERSION_1_SPEC}),
    )
    dims = len(scope.dims)
    kernels = [_kernel(kernel, dims) for kernel in data["kernels"]]
    selector = _SelectorReader(kernels, dims).read(data["kind"], data["selector"])
    sources = tuple(
        KernelSource(
            **{key: _typed(source[key], str) for key in ("family", "source_hash", "compiler", "origin")},
            aliases={knob: _typed(alias, str) for knob, alias in source["aliases"].items()},
        )
        for source in data["sources"]
    )
    recipe = Recipe(
        kind=_typed(fit["kind"], str),
        max_kernels=None if fit["max_kernels"] is None else _whole(fit["max_kernels"], most=_MOST),
        max_leaves=_whole(fit["max_leaves"], most=_MOST),
        margin=_number(fit["margin"]),
        baseline=_typed(fit["baseline"], str),
        vendor=_typed(fit["vendor"], bool),
        seed=_whole(fit["seed"], 0, _MOST),
    )
    shapes = tuple(_shape(shape, dims) for shape in fit["shapes"])
    validation = Validation() if data["held_out"] is None else _validation(data["held_out"], shapes)
    barred = tuple(map(_named, fit["barred"]))
    lender = _spec(data["borrowed_from"]) if "borrowed_from" in data else None
    return FittedPolicy(name, scope, selector, sources, recipe, shapes, validation, barred, lender)


def _validation(data: Any, shapes: Sequence[Shape]) -> Validation:
    picked = list(map(_named, data["kernels"]))
    return Validation(
        {shape: _kernel_at(index, picked) for shape, index in zip(shapes, data["picks"], strict=True)},
        _efficiency(data["efficiency"]),
        {int(count): _efficiency(each) for count, each in data["by_budget"].items()},
        {int(count): _efficiency(each) for count, each in data["by_top_k"].items()},
        _validation(data["as_table"], shapes) if "as_table" in data else None,
    )


def _spec(data: Any) -> GemmSpec:
    options = dict(_typed(data, dict))
    switches: dict[str, Any] = {switch: _typed(options.pop(switch, False), bool) for switch in _SWITCHES}
    if all(switches.values()):
        raise ValueError("its spec is both batched and grouped")
    if stray := options.keys() - GemmSpec("", "").options.keys():
        raise ValueError(f"its spec has the option {min(stray)!r}, which only a newer release could know")
    return replace(Problem(2, 2, 2, **options).spec, **switches)


def _named(data: Any) -> Candidate:
    for value in _typed(data["knobs"], dict).values():
        if not (value is None or isinstance(value, int | str)):
            _number(value)
    return Candidate(_typed(data["family"], str), Config(data["knobs"]), _typed(data["name"], str))


def _kernel(data: Any, dims: int) -> Candidate:
    named, legal = _named(data), data["legal"]
    return Candidate(
        *(named.family, named.config, named.name),
        sizes=tuple(
            SizeRule(*(_whole(legal[dim][key]) for key in asdict(SizeRule()))) for dim in DIMS[:dims]
        ),
        never=frozenset(_shape(shape, dims) for shape in legal["never"]),
        only=None if legal["only"] is None else frozenset(_shape(s, dims) for s in legal["only"]),
        rules_from=_typed(legal["rules_from"], str),
        caveat=_typed(legal.get("caveat", ""), str),
    )


def _efficiency(data: Any) -> Efficiency:
    mean, p10, worst = (None if data["mean"] is None else _number(data[k]) for k in ("mean", "p10", "worst"))
    return Efficiency(mean, p10, worst, _whole(data["shapes"], 0), _whole(data["missing"], 0))


class _SelectorReader:
    """Reads a selector over a file's kernels, for shapes of `dims` sizes."""

    def __init__(self, kernels: Sequence[Candidate], dims: int) -> None:
        self._kernels, self._dims = kernels, dims

    def read(self, kind: str, data: Any) -> Selector:
        readers: dict[str, Any] = {"table": self._table, "tree": self._tree, "model": self._model}
        if kind not in readers:
            raise ValueError(f"its kind is {kind!r}, not one of {', '.join(readers)}")
        return readers[kind](data)

    def _ranking(self, data: Any) -> Ranking:
        return tuple(_kernel_at(_typed(index, int), self._kernels) for index in _typed(data["kernels"], list))

    def _table(self, data: Any) -> TableSelector:
        if not data["rows"]:
            raise ValueError("the table has no rows")
        return TableSelector({_shape(row["shape"], self._dims): self._ranking(row) for row in data["rows"]})

    def _tree(self, data: Any) -> TreeSelector:
        return TreeSelector(self._node(data["root"]), _whole(data["cu_count"]))

    def _node(self, data: Any) -> Node:
        if "kernels" in data:
            return self._ranking(data)
        tiling, over = (_shape(data[name], 3) if name in data else None for name in ("tiling", "over"))
        if over and not tiling:
            raise KeyError("tiling")
        if data["measure"] not in (TILE_MEASURES if tiling else size_measures(self._dims)):
            raise ValueError(f"the measure {data['measure']!r} is unknown")
        feature = Feature(data["measure"], tiling, over)
        return Split(feature, _number(data["threshold"]), self._node(data["low"]), self._node(data["high"]))

    def _model(self, data: Any) -> ModelSelector:
        features, margin = tuple(map(tuple, data["features"])), _number(data["margin"])
        given = dict.fromkeys(OVERHANGS, 0) | _typed(data["unit_us"], dict)  # Version 1 has no overhangs.
        unit_us = {term: _number(given[term]) for term in TERMS}
        if any(us < 0 or (us == 0 and term not in OVERHANGS) for term, us in unit_us.items()) or margin < 0:
            raise ValueError("the times in unit_us must be positive, and the margin at least 0")
        geometries = np.array([list(map(_whole, row)) for row in data["geometries"]], float)
        forest = _forest(data["trees"], len(features))
        costs = CostModel(_whole(data["cu_count"]), unit_us, geometries, features, forest)
        costs.log_costs([(1,) * self._dims], [VENDOR])  # An unknown feature fails now, not at a later pick.
        measured = {
            _shape(row["shape"], self._dims): _kernel_at(row["kernel"], self._kernels)
            for row in data["measured"]
        }
        vendor, baseline = _typed(data["vendor_competes"], bool), self._tree(data["baseline"])
        return ModelSelector(costs, list(self._kernels), vendor, margin, baseline, measured)


def _forest(trees: Any, feature_count: int) -> Forest:
    for tree in trees:
        nodes = list(zip(tree["feature"], tree["number"], tree["low"], tree["high"], strict=True))
        _whole(len(nodes))
        for at, (feature, number, *children) in enumerate(nodes):
            _number(number)
            is_leaf = _whole(feature, LEAF, feature_count - 1) == LEAF
            for child in children:  # Children come after their parent, so every walk ends.
                _whole(child, 0 if is_leaf else at + 1, len(nodes) - 1)
    return Forest(trees)


def _kernel_at(index: Any, kernels: Sequence[Candidate]) -> Candidate:
    """null is the vendor's library."""
    return VENDOR if index is None else kernels[_whole(index, 0, len(kernels) - 1)]


def _shape(value: Any, length: int) -> Shape:
    if len(_typed(value, list)) != length:
        raise ValueError(f"{one_line(repr(value), 60)} is no list of {length} sizes")
    return tuple(map(_whole, value))


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"{one_line(repr(value), 60)} is no finite number")
    return float(value)


def _whole(value: Any, least: int = 1, most: int = MAX_SIZE) -> int:
    if not least <= _typed(value, int) <= most:
        raise ValueError(f"{value} is outside {least} to {most}")
    return value


def _typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"{one_line(repr(value), 60)} is no {kind.__name__}")
    return value
