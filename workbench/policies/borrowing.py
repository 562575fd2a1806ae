"""A kind of GEMM that has no policy of its own takes the ranking of the nearest kind that has one."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from workbench.families.registry import FAMILY_NAMES, builtin_family
from workbench.model.architecture import architecture_or_relative
from workbench.model.spec import GemmSpec
from workbench.policies.candidate import VENDOR, Candidate, Ranking, SizeRule
from workbench.policies.policy import Scope
from workbench.policies.selectors import Selector
from workbench.policies.selectors.table import TableSelector
from workbench.policies.selectors.tree import Node, Split, TreeSelector
from workbench.policies.size_rules import declared_rules, kind_rules


def can_lend(own: GemmSpec, wanted: GemmSpec) -> bool:
    """Whether both kinds have the same sizes, and move the same bytes through the main loop."""
    unscaled_alike = not (own.b.scaling or wanted.b.scaling) and own.b.bits == wanted.b.bits
    same_sizes = (own.batched, own.grouped) == (wanted.batched, wanted.grouped)
    return same_sizes and (own.dtype == wanted.dtype or unscaled_alike)


def distance(own: GemmSpec, wanted: GemmSpec) -> tuple[int, ...]:
    """How two kinds differ, starting with what changes a ranking most."""
    return (
        sum(mine != theirs for mine, theirs in zip(own.layout, wanted.layout, strict=True)),
        own.fast_accumulation != wanted.fast_accumulation,
        own.epilogue.gated != wanted.epilogue.gated,
        (own.out_dtype == "fp32") != (wanted.out_dtype == "fp32"),
        own.dtype != wanted.dtype,
        len({*own.d_operands} ^ {*wanted.d_operands}),
        sum(own.options[name] != value for name, value in wanted.options.items()),
    )


def lent(selector: Selector, own: GemmSpec, scope: Scope) -> Selector:
    """The selector for the scope's kind. Each kernel has its rules for that kind, or is left out."""
    converted = cache(lambda kernel: _converted(kernel, scope))

    def ranking(kernels: Iterable[Candidate]) -> Ranking:
        return tuple(filter(None, map(converted, kernels)))

    def tree(node: Node) -> Node:
        if isinstance(node, Split):
            return replace(node, low=tree(node.low), high=tree(node.high))
        return ranking(node)

    if isinstance(selector, TableSelector):
        return TableSelector({shape: ranking(row) for shape, row in selector.rows.items()})
    if isinstance(selector, TreeSelector):
        return replace(selector, root=tree(selector.root))
    # The vendor's library applies an activation in a kernel of its own, which its times did not include.
    competes = selector.vendor_competes and (own.epilogue.activation or not scope.spec.epilogue.activation)
    winners = {shape: converted(kernel) for shape, kernel in selector.measured.items()}
    return replace(
        selector,
        kernels=list(ranking(selector.kernels)),
        vendor_competes=bool(competes),
        baseline=replace(selector.baseline, root=tree(selector.baseline.root)),
        measured={shape: k for shape, k in winners.items() if k and (competes or k != VENDOR)},
    )


def _converted(kernel: Candidate, scope: Scope) -> Candidate | None:
    """Only a built-in family's rules hold for a kind that nothing checked. A kernel file's may not."""
    if kernel == VENDOR:
        return kernel
    if kernel.family not in FAMILY_NAMES or kernel.rules_from != "family":
        return None
    family, arch = builtin_family(kernel.family), architecture_or_relative(scope.arch)
    if scope.dtype not in family.dtypes(arch):
        return None
    config = family.with_new_knobs(kernel.config, arch, scope.dtype)
    if config is None or (sizes := declared_rules(family, config, scope)) is None:
        return None
    sizes = tuple(map(SizeRule.__and__, sizes, kind_rules(scope)))
    return replace(kernel, name=family.kernel_name(config, scope.spec), sizes=sizes)
