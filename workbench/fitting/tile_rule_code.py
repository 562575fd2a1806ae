"""A tile rule as the branches of generated code, which picks as the rule does on every shape."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import product

from workbench.fitting.codegen import Block, Branch, Program
from workbench.fitting.ragged import RaggedChecks
from workbench.fitting.training_data import size_rules
from workbench.model.architecture import architecture_or_relative
from workbench.model.errors import InputError
from workbench.policies.candidate import ANY_SIZES, VENDOR, Candidate, Ranking, Shape, shape_text
from workbench.policies.fitted import KernelSource, warning_lines
from workbench.policies.kernel_files import aliases_of, caveats, is_kernel_file
from workbench.policies.policy import warn
from workbench.policies.rules.catalogue import Catalogue, tile_request
from workbench.policies.rules.rules import RulePolicy, TileRule
from workbench.policies.rules.tile_rules import LONG_LADDER, SHORT_K, SHORT_LADDER, Profile, profile_for

_LARGE, _SMALL = (4096,) * 3, (256,) * 3
"""Shapes that every tile of a rule divides: one to ask a family about, and one to run a kernel file on."""


def rule_sources(policy: RulePolicy) -> list[KernelSource]:
    arch = architecture_or_relative(policy.catalogue.scope.arch)
    return [
        KernelSource(family.name, family.source_hash, "", f"for {arch.name}", aliases_of(family))
        for family in policy.catalogue.families.values()
    ]


def tile_rule_program(policy: RulePolicy) -> Program:
    rule, scope, sources = policy.rule, policy.catalogue.scope, rule_sources(policy)
    assert isinstance(rule, TileRule)
    profile = rule.profile or profile_for(scope.arch)
    with closing(RaggedChecks(scope, policy.catalogue.families)) as checks:
        rankings = _rankings(policy.catalogue, list(dict.fromkeys([*LONG_LADDER, *SHORT_LADDER])), checks)
    short, long = (
        _ladder_block(profile, rule.cu_count, ladder, rankings.__getitem__)
        for ladder in (SHORT_LADDER, LONG_LADDER)
    )
    kernels = list(dict.fromkeys(kernel for ranking in rankings.values() for kernel in ranking))
    about = [
        f"The tile rule {profile.name}, for {rule.cu_count or profile.cu_count} CUs and {scope.what}",
        f"Kernel source: {'; '.join(map(str, sources)) or 'none, so a pick is only a tile'}",
        "Where no tile is feasible, as at M = 1, the rule falls back to its largest",
        "Held-out efficiency: unknown, as a rule is fitted to no results; score it on a sweep",
        *warning_lines(caveats(kernels)),
    ]
    for sentence in caveats(kernels):
        warn(sentence)
    aliases = {source.family: source.aliases for source in sources}
    return Program(about, scope, kernels, aliases, [Branch([f"k <= {SHORT_K}"], short), *long])


def _rankings(catalogue: Catalogue, tiles: Sequence[Shape], checks: RaggedChecks) -> dict[Shape, Ranking]:
    """Each tile's kernels with their size rules. A family may offer another kernel for unaligned sizes."""
    scope = catalogue.scope
    shapes = list(product(*((size, size + 1) for size in _LARGE)))
    cells = list(product(tiles, shapes))
    decisions = catalogue.resolve([(scope.problem(shape), tile_request(tile, "")) for tile, shape in cells])
    picked = {cell: each.kernel for cell, each in zip(cells, decisions, strict=True) if each.kernel != VENDOR}
    accepted: dict[Candidate, set[Shape]] = {}
    for (_, shape), kernel in picked.items():
        accepted.setdefault(kernel, set()).add(shape)
    rules = size_rules(accepted, catalogue.families, scope)

    @cache
    def with_rules(kernel: Candidate) -> Candidate:
        if not catalogue.families:
            return replace(kernel, sizes=ANY_SIZES[: len(scope.dims)])
        if (sizes := rules.get(kernel)) is None:
            raise InputError(
                f"the sizes that {kernel.name} accepts cannot be written as multiples and limits, "
                f"so its rule cannot be exported as code; export csv with --problems (problems=)"
            )
        kernel = replace(kernel, sizes=sizes)
        first = _SMALL if kernel.admits(_SMALL) else min(accepted[kernel])
        return checks.run(kernel, (), [first]) if is_kernel_file(kernel.family) else kernel

    return {
        tile: tuple(dict.fromkeys(with_rules(k) for (its_tile, _), k in picked.items() if its_tile == tile))
        for tile in tiles
    }


def _ladder_block(
    profile: Profile, cu_count: int | None, ladder: Sequence[Shape], ranking: Callable[[Shape], Ranking]
) -> Block:
    """The profile's rows, then the smallest feasible tile, and last the largest tile."""
    grids = {f"grid({shape_text(tile)})": "grid(m, n, k, {}, {}, {})".format(*tile) for tile in ladder}

    def branch(tile: Shape, conditions: Sequence[str] = ()) -> Branch:
        return Branch([f"{grids[f'grid({shape_text(tile)})']} > 0", *conditions], [ranking(tile)])

    def condition(name: str, comparison: str, bound: int, scale: Fraction) -> str:
        comparison = "==" if comparison == "=" else comparison
        if name == "aspect":
            return f"aspect(m, n) {comparison} {bound}"
        if name.startswith("grid"):  # A tile of the other ladder is never feasible.
            return f"{grids.get(name, '0')} {comparison} {float(bound / scale)!r}"
        return f"{name.lower()} {comparison} {bound}"

    def rows(profile: Profile, cu_count: int | None) -> Iterator[Branch]:
        scale = Fraction(profile.cu_count, cu_count or profile.cu_count)
        for row in profile.rows:
            if row.tile in ladder:
                yield branch(row.tile, [condition(*each, scale) for each in row.conditions])
        if profile.otherwise is not None:
            yield from rows(profile.otherwise, None)

    return [*rows(profile, cu_count), *map(branch, reversed(ladder)), ranking(ladder[0])]
