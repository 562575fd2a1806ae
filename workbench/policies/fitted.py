"""A fitted policy: a selector, with where it came from and how well it did on shapes that it had not seen."""

import html
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from workbench.families.registry import FAMILY_NAMES, builtin_version
from workbench.model.errors import counted
from workbench.model.problem import Problem
from workbench.model.reading import BASELINE
from workbench.model.spec import GemmSpec
from workbench.policies.borrowing import can_lend, distance, lent
from workbench.policies.candidate import VENDOR, Candidate, Shape, first_legal, shape_of
from workbench.policies.kernel_files import caveats, never_checked
from workbench.policies.policy import Decision, Policy, Scope
from workbench.policies.selectors import Selector
from workbench.policies.selectors.table import TableSelector
from workbench.policies.selectors.tree import TreeSelector
from workbench.policies.selectors.tree_rules import key_lines, rules_html


@dataclass(frozen=True)
class Efficiency:
    """The best measured time over the pick's, summarised over shapes. None if no shape has one."""

    mean: float | None
    """The geometric mean, weighted by the shapes' weights."""
    p10: float | None
    worst: float | None
    shapes: int
    """How many shapes the figures cover."""
    missing: int
    """How many shapes are left out because their pick was never measured, or had no rival."""

    @classmethod
    def of(cls, values: ArrayLike, weights: ArrayLike) -> "Efficiency":
        every = np.asarray(values, float)
        known = every[np.isfinite(every)]
        if not len(known):
            return cls(None, None, None, 0, len(every))
        figures = (weighted_mean(every, weights), float(np.quantile(known, 0.1)), float(known.min()))
        return cls(*figures, len(known), len(every) - len(known))

    @property
    def coverage(self) -> str:
        return coverage(self.shapes, self.shapes + self.missing)

    def __str__(self) -> str:
        if self.mean is None:
            return (
                f"unknown: on none of {counted(self.missing, 'shape')} were the pick and a rival both timed"
            )
        return f"{self.mean:.1%} (P10 {self.p10:.1%}, worst {self.worst:.1%}) {self.coverage}"


def coverage(scored: int, shapes: int) -> str:
    """The words that follow every score, such as "on 324 shapes" or "on only 16 of 346 shapes"."""
    return f"on {f'only {scored} of ' * (scored < shapes)}{counted(shapes, 'shape')}"


def weighted_mean(ratios: ArrayLike, weights: ArrayLike) -> float:
    """The geometric mean of the ratios that are not NaN. If all their weights are 0, they count alike."""
    logs, shares = np.log(np.asarray(ratios, float)), np.asarray(weights, float)
    logs, shares = logs[np.isfinite(logs)], shares[np.isfinite(logs)]
    if not len(logs):
        return np.nan
    return float(np.exp(np.average(logs, weights=shares if shares.any() else None)))


@dataclass(frozen=True)
class Recipe:
    """The options that `fit_policy` was given."""

    kind: str
    max_kernels: int | None = None
    max_leaves: int = 64
    margin: float = 0.01
    baseline: str = BASELINE
    vendor: bool = True
    seed: int = 0


@dataclass(frozen=True)
class Validation:
    """The results of cross-validation. Empty if there was only one (N, K) group, so none to hold out."""

    picks: dict[Shape, Candidate] = field(default_factory=dict)
    """Each shape's pick by the fit from which its group was withheld."""
    efficiency: Efficiency | None = None
    by_budget: dict[int, Efficiency] = field(default_factory=dict)
    """For a number of kernels, the efficiency of always picking their best: a ceiling for any selector."""
    by_top_k: dict[int, Efficiency] = field(default_factory=dict)
    """For a model, the efficiency of the best among its first k kernels, which a guided sweep would find."""
    as_table: "Validation | None" = None
    """For a tree or a model, the results of an exported table of its picks for the fitted shapes."""


@dataclass(frozen=True)
class KernelSource:
    """The version of a family's kernels whose times a policy was fitted to."""

    family: str
    source_hash: str
    compiler: str
    origin: str
    aliases: Mapping[str, str] = field(default_factory=dict)
    """A kernel file's own names for the shared knobs."""

    def __str__(self) -> str:
        details = [f"source {self.source_hash}" * bool(self.source_hash), self.compiler, self.origin]
        return f"{self.family} ({', '.join(filter(None, details))})"


@dataclass(frozen=True, repr=False, eq=False)
class FittedPolicy(Policy):
    name: str
    scope: Scope
    selector: Selector
    sources: tuple[KernelSource, ...]
    recipe: Recipe
    shapes: tuple[Shape, ...]
    """The shapes that it was fitted on."""
    validation: Validation
    barred: tuple[Candidate, ...]
    """Kernels that were wrong, or failed, on some shape."""
    borrowed_from: GemmSpec | None = None
    """The kind of GEMM that was measured, if that is not the scope's."""

    @property
    def held_out(self) -> Efficiency | None:
        """Its `mean`, `p10` and `worst` efficiency, over `shapes` shapes with `missing` more left out.

        None if it was fitted on a single (N, K), or was exported as a table of other shapes than the fitted.
        """
        return own_validation(self).efficiency

    def _choose(self, problems: Sequence[Problem]) -> list[Decision]:
        return [self._choice(problem) for problem in problems]

    def _choice(self, problem: Problem) -> Decision:
        if not self.scope.covers(problem):
            if (kind := self.scope.named_kind(problem)) and (other := self._for_kind(kind)):
                return other._ranked(shape_of(problem))
            asked = f"{problem} in {self.scope.spec_of(problem)}{self.scope.hint(problem)}"
            return Decision(VENDOR, f"the policy covers only {self.scope.what}, not {asked}")
        return self._ranked(shape_of(problem))

    def _ranked(self, shape: Shape) -> Decision:
        ranking, why = self.selector.rank(shape)
        if self.borrowed_from:
            why = f"borrowed from {self.borrowed_from}, where {why}"
        kernel = first_legal(ranking, shape)
        if ranking and kernel != ranking[0]:
            why += f"; {ranking[0].name} is not legal here: {ranking[0].rejection(shape)}"
        return Decision(kernel, why)

    def _for_kind(self, spec: GemmSpec) -> "FittedPolicy | None":
        """Itself, or its ranking for another kind. None if none of its kernels is legal for that kind."""
        if spec == self.scope.spec:
            return self
        if spec not in self._lent and can_lend(self.scope.spec, spec):
            scope, measured = replace(self.scope, spec=spec), self.borrowed_from or self.scope.spec
            selector = lent(self.selector, self.scope.spec, scope)
            other = replace(
                self, scope=scope, selector=selector, validation=Validation(), borrowed_from=measured
            )
            self._lent[spec] = other if selector.kernels else None
        return self._lent.get(spec)

    @cached_property
    def _lent(self) -> "dict[GemmSpec, FittedPolicy | None]":
        return {}

    def provenance(self) -> list[str]:
        """Lines that say what it covers, what it was fitted on and how it scored. Every export has them."""
        return [*description(self), *score_lines(self), *warning_lines(caveats(self.selector.kernels))]

    def summary(self) -> list[str]:
        """`provenance`, followed by what a user should know before relying on the policy."""
        lines = [
            *self.provenance(),
            *warning_lines(never_checked(self.selector.kernels)),
            *outdated_notes(self),
        ]
        by_top_k = own_validation(self).by_top_k.items()
        if top := [f"{k}: {each.mean:.1%} {each.coverage}" for k, each in by_top_k if each.mean]:
            lines.append(f"Held-out efficiency of the best of its top k: {', '.join(top)}")
        if self.barred:
            names = [kernel.name for kernel in self.barred[:5]] + ["..."] * (len(self.barred) > 5)
            lines.append(
                f"Never picked, being wrong or failing somewhere ({len(self.barred)}): {', '.join(names)}"
            )
        if unsure := sum(k.rules_from == "readings" and not k.caveat for k in self.selector.kernels):
            lines.append(
                f"With unknown rules, so kept to shapes like those that they passed on: {unsure} kernels"
            )
        return lines

    def __repr__(self) -> str:
        key = key_lines(self.selector) if isinstance(self.selector, TreeSelector) else []
        return "\n".join([*self.summary(), "", str(self.selector), *["", "Key", *key] * bool(key)])

    def _repr_html_(self) -> str:
        if not isinstance(self.selector, TreeSelector):
            return super()._repr_html_()
        summary = "<br>".join(map(html.escape, self.summary()))
        return f"{rules_html(self.selector, self.shapes)}<p>{summary}</p>"


def nearest_for(policies: Sequence[FittedPolicy], spec: GemmSpec) -> FittedPolicy | None:
    """The policy for this kind of GEMM, or else the nearest kind's ranking. The first wins a tie."""
    nearest_first = sorted(policies, key=lambda policy: distance(policy.scope.spec, spec))
    return next(filter(None, (policy._for_kind(spec) for policy in nearest_first)), None)


def warning_lines(sentences: Sequence[str]) -> list[str]:
    return [f"Warning: {sentence}" for sentence in sentences]


def description(policy: FittedPolicy) -> list[str]:
    """Lines that say what a policy covers, and what it was fitted on."""
    selector, groups = policy.selector, len({shape[1:3] for shape in policy.shapes})
    leaves = f" in {len(selector.leaves)} leaves" if isinstance(selector, TreeSelector) else ""
    vendor = policy.recipe.vendor and not policy.scope.reference_only
    estimated = len(estimated_rows(policy))
    return [
        f"A {selector.kind} of {counted(len(selector.kernels), 'kernel')}{leaves}, for {policy.scope}",
        f"Kernel source: {'; '.join(map(str, policy.sources))}",
        f"Fitted on {counted(len(policy.shapes), 'shape')} in {counted(groups, '(N, K) group')}, "
        f"{'with' if vendor else 'without'} the vendor's library competing",
        *[f"Estimated, not measured: {counted(estimated, 'row')} between those shapes"] * bool(estimated),
    ]


def tabulated(policy: FittedPolicy, shapes: Sequence[Shape]) -> FittedPolicy:
    """A table of the policy's picks for these shapes. On any other shape it may pick differently."""
    return replace(policy, selector=TableSelector({s: policy.selector.rank(s)[0] for s in shapes}))


def tabulated_shapes(policy: FittedPolicy) -> list[Shape]:
    """The rows of a policy that `tabulated` made. A policy that is as it was fitted has none."""
    table = policy.selector
    if not isinstance(table, TableSelector):
        return []
    as_fitted = policy.recipe.kind == table.kind and set(table.rows) == {
        *policy.shapes,
        *estimated_rows(policy),
    }
    return [] if as_fitted else list(table.rows)


def estimated_rows(policy: FittedPolicy) -> list[Shape]:
    """A fitted table's rows for an M between two measured ones. `tune` adds them."""
    if not isinstance(policy.selector, TableSelector) or policy.recipe.kind != policy.selector.kind:
        return []
    measured = defaultdict(list)
    for shape in policy.shapes:
        measured[shape[1:]].append(shape[0])
    return [
        shape
        for shape in policy.selector.rows
        if (ms := measured.get(shape[1:])) and min(ms) < shape[0] < max(ms) and shape[0] not in ms
    ]


def own_validation(policy: FittedPolicy) -> Validation:
    """The held-out results of the selector that the policy has now. Empty if it was never cross-validated."""
    if not (rows := tabulated_shapes(policy)):
        return policy.validation
    return (policy.validation.as_table if set(rows) == set(policy.shapes) else None) or Validation()


def table_warning(origin: str, rows: int) -> str:
    """`origin` is the kind of policy that the table was made from, such as "model"."""
    return (
        f"this export holds the {origin}'s picks for {counted(rows, 'shape')} only. Any other shape takes a "
        f"nearby row, which may name another kernel, so the {origin}'s score does not apply to it"
    )


def score_lines(policy: FittedPolicy) -> list[str]:
    if policy.borrowed_from:
        return [f"Held-out efficiency: unknown: the ranking is borrowed from {policy.borrowed_from}"]
    if not (rows := tabulated_shapes(policy)):
        score = policy.held_out or "unknown: with one (N, K) group there is nothing to hold out"
        return [f"Held-out efficiency: {score}"]
    score = policy.held_out or "unknown: it was not cross-validated; score it on a sweep of other shapes"
    return [
        f"Warning: {table_warning(policy.recipe.kind, len(rows))}",
        f"Held-out efficiency of this table: {score}",
    ]


def outdated_notes(policy: Policy) -> list[str]:
    """Says so if a policy was fitted to an earlier source of a built-in family. It still picks as before."""
    sources = policy.sources if isinstance(policy, FittedPolicy) else ()
    changed = dict.fromkeys(
        source.family
        for source in sources
        if source.family in FAMILY_NAMES
        and source.origin != "imported"
        and not builtin_version(source.family, source.source_hash).has_source(source.source_hash)
    )
    return [
        f"{policy.name} was fitted to earlier kernels of {family}. Today's may rank differently."
        for family in changed
    ]
