"""What a store says about one scope: the kernels that can be picked, where each is legal, and their times."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from workbench.families.base import Family
from workbench.families.registry import FAMILY_NAMES, builtin_family
from workbench.families.user.family import UserFamily
from workbench.model.architecture import Architecture, architectures
from workbench.model.config import Config
from workbench.model.constraints import ShapeConstraint, datatype_violation
from workbench.model.reading import BASELINE, Status
from workbench.policies.candidate import ANY_SIZES, Candidate, Shape, SizeRule, SizeRules, admitted
from workbench.policies.fitted import Source
from workbench.policies.matrix import Matrix
from workbench.policies.probing import envelope, probe
from workbench.policies.scope import Scope
from workbench.policies.selection import Selection, kernels_in
from workbench.workflows.kernel_files import aliases_of, cached_family, probed_rules

_ALIGNMENT = 16
"""That of `Signature.aligned`."""
_ALIGNED_SIZE = 4096


@dataclass(frozen=True, eq=False)
class Evidence:
    selection: Selection
    families: Mapping[str, Family]
    """Those whose code is at hand."""
    sources: tuple[Source, ...]
    matrix: Matrix


def gather(selection: Selection, given: Sequence[Family], vendor: bool) -> Evidence:
    cells, scope = selection.cells, selection.scope
    own = cells[(cells["family"] != BASELINE) & (cells["status"] == Status.OK)]
    versions = own[["family", "source_hash", "compiler", "origin"]].drop_duplicates(keep="last")
    newest = dict(zip(versions["family"], versions["source_hash"], strict=True))
    found = {name: _family(name, source_hash, given) for name, source_hash in newest.items()}
    families = {name: family for name, family in found.items() if family is not None}
    sources = tuple(Source(*row, aliases_of(families.get(row[0]))) for row in versions.to_numpy().tolist())  # type: ignore[call-arg]

    passed: dict[tuple[str, str], set[Shape]] = defaultdict(set)
    refused: dict[tuple[str, str], set[Shape]] = defaultdict(set)
    for name, config, status, m, n, k in cells[["family", "config", "status", *"MNK"]].to_numpy().tolist():
        (passed if status == Status.OK else refused)[name, config].add((m, n, k))
    barred = set(selection.barred)
    bare = {k: passed[k.family, k.config.key] for k in kernels_in(own) if k not in barred}
    rules = _rules(bare, families, scope)
    kernels = [
        _with_rules(k, rules.get(k), k in rules, bare[k], refused[k.family, k.config.key]) for k in bare
    ]
    kernels = [
        replace(k, rules_from="reject") if isinstance(families.get(k.family), UserFamily) and rules[k] else k
        for k in kernels
    ]
    return Evidence(selection, families, sources, Matrix.of(scope, cells, kernels, vendor))


def architecture_named(name: str) -> Architecture:
    return architectures().get(name) or Architecture(name, "amd" if name.startswith("gfx") else "nvidia")


def declared_rules(family: Family, config: Config, scope: Scope) -> SizeRules | None:
    """A family may build for each alignment. A config must then be legal in every build that it can meet."""
    arch = architecture_named(scope.arch)
    by_class: dict[tuple[int, ...], Sequence[ShapeConstraint]] = {}
    for m, n, k in product((0, 1), repeat=3):
        signature = family.signature(scope.problem((_ALIGNED_SIZE + m, _ALIGNED_SIZE + n, _ALIGNED_SIZE + k)))
        if not (family.reject_signature(arch, signature) or family.reject(config, arch, signature)):
            by_class[m, n, k] = family.constraints(config, arch, signature)
    for free in sorted(by_class, key=sum, reverse=True):
        classes = list(product(*(range(unaligned + 1) for unaligned in free)))
        if all(each in by_class for each in classes):
            rules = {dim: SizeRule(1 if odd else _ALIGNMENT) for dim, odd in zip("MNK", free, strict=True)}
            for constraint in (constraint for each in classes for constraint in by_class[each]):
                rules[constraint.dim] &= SizeRule(
                    constraint.multiple_of, constraint.minimum, constraint.maximum
                )
            return tuple(rules.values())
    return None


def _family(name: str, source_hash: str, given: Sequence[Family]) -> Family | None:
    if name in FAMILY_NAMES:
        return builtin_family(name)
    same = (family for family in given if (family.name, family.source_hash) == (name, source_hash))
    return next(same, None) or cached_family(name, source_hash)


def _rules(
    passed: Mapping[Candidate, set[Shape]], families: Mapping[str, Family], scope: Scope
) -> dict[Candidate, SizeRules | None]:
    """Absent where nothing is known, and None where a `reject` is known that size rules cannot express."""
    rules: dict[Candidate, SizeRules | None] = {}
    for name, family in families.items():
        own = {kernel.config: kernel for kernel in passed if kernel.family == name}
        if isinstance(family, UserFamily):
            probed = probed_rules(family, scope, {config: passed[kernel] for config, kernel in own.items()})
            rules |= {own[config]: sizes for config, sizes in probed.items()}
            continue
        arch = architecture_named(scope.arch)
        if scope.dtype in family.dtypes(arch):
            knobs = {knob.name for knob in family.knobs(arch, scope.dtype)}
            declared = {k: declared_rules(family, c, scope) for c, k in own.items() if knobs <= set(c)}
            rules |= {kernel: sizes for kernel, sizes in declared.items() if sizes}
    anchor = [(_ALIGNED_SIZE,) * 3]
    of_datatype = probe(lambda shape: not datatype_violation(scope.problem(shape)), anchor) or ANY_SIZES
    return {k: sizes and tuple(map(SizeRule.__and__, sizes, of_datatype)) for k, sizes in rules.items()}


def _with_rules(
    kernel: Candidate, sizes: SizeRules | None, asked: bool, passed: set[Shape], refused: set[Shape]
) -> Candidate:
    if sizes is not None:
        return replace(kernel, sizes=sizes, never=frozenset(s for s in refused if admitted(sizes, s)))
    sizes = envelope(passed)
    doubtful = asked or any(admitted(sizes, shape) for shape in refused)
    return replace(kernel, sizes=sizes, only=frozenset(passed) if doubtful else None, rules_from="readings")
