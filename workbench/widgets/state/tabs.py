"""What the tabs show of some results or a policy, given the user's choices. Nothing here has state."""

import pandas as pd

from workbench.fitting.learner import KINDS
from workbench.model.errors import InputError
from workbench.model.problem import LABELS, problem_of, without_defaults
from workbench.model.reading import BASELINE, FAILURES
from workbench.policies.policy_set import PolicySet
from workbench.policies.rules.rules import RulePolicy
from workbench.widgets.state.basics import Call, Choices, Menu, Variable, menu, percentage, whole_number
from workbench.widgets.state.form import typed_shapes
from workbench.widgets.state.policies import PolicyEntry
from workbench.widgets.state.sources import ROW, Part

POLICY_PLOTS = {
    "speedups": "policy_speedups",
    "map": "selection_map",
    "held_out": "pick_map",
    "budget": "kernel_budget",
}


def overview(part: Part) -> Call:
    return Call("plots.overview", part.variable(part.rows))


def shapes_plot(part: Part, choices: Choices) -> tuple[Menu, Call | None]:
    """The Shapes tab's menu and its plot. The table is no plot, and nothing untimed has one."""
    options = [("Speedups" if part.has_vendor else "TFLOPS", "speedups"), ("Roofline", "roofline")]
    kinds = menu("shapes_plot", [*options, ("Table", "table")], choices.get("shapes_plot"))
    if kinds.value == "table" or not (part.leaders["family"] != BASELINE).any():
        return kinds, None
    return kinds, Call(f"plots.{kinds.value}", part.variable(part.leaders.drop(columns=ROW)))


def explanation(part: Part, cell: pd.Series, counters: bool = False) -> Call:
    """The call of `explain` for one of the part's rows."""
    problem = problem_of(cell)
    fields = (f"{name}={x!r}" for name, x in without_defaults(problem).items() if name not in LABELS)
    written = Variable(f"workbench.Problem({', '.join(fields)})", problem)
    return Call("explain", part.variable(), written, cell["kernel"], counters=counters or None)


def failures(part: Part) -> pd.DataFrame:
    """A row for each kernel and way of failing: its first such cell, and the `count` of them."""
    failed = part.rows[part.rows["status"].isin(FAILURES)].reset_index(names=ROW)
    counts = failed.groupby(["kernel", "status"])["status"].transform("size")
    return failed.assign(count=counts).drop_duplicates(["kernel", "status"])


def policy_views(entry: PolicyEntry, part: Part | None, choices: Choices) -> Menu:
    """The ways to look at a policy. Those that could only be empty are not offered."""
    scored, folded = not entry.mismatch(part), bool(entry.fitted and entry.fitted.held_out)
    views = [("Scores", "scores"), *[("Speedups", "speedups")] * scored, ("Map", "map")]
    views += [("Held out", "held_out")] * (scored and folded) + [("Budget", "budget")] * folded
    views += [("Rules", "rules"), ("Try", "try"), ("Confirm", "confirm")]
    return menu("policy_view", views, choices.get("policy_view"))


def policy_plot(entry: PolicyEntry, part: Part | None, name: str, rival: PolicyEntry | str) -> Call:
    """One of POLICY_PLOTS. Raises the reason why the policy has none."""
    if name == "budget":
        return Call("plots.kernel_budget", Variable("policy", entry.policy))
    if name == "map" and isinstance(entry.policy, PolicySet):  # The kind of the results, or else the first.
        kinds = [each.scope.spec for each in entry.policy.policies]
        at = kinds.index(part.spec) if part and part.spec in kinds else 0
        return Call("plots.selection_map", Variable(f"policy.policies[{at}]", entry.policy.policies[at]))
    if name == "map":
        sizes: list[object] = []
        rule = entry.policy if isinstance(entry.policy, RulePolicy) else None
        if part and rule and not (rule.dense_layers or rule.moe_layers):  # It has no sizes of its own.
            sizes = [Variable('shown.df[["M", "N", "K"]].drop_duplicates()', part.sizes)]
        return Call("plots.selection_map", Variable("policy", entry.policy), *sizes)
    if isinstance(scores := entry.scores(part, rival), str):
        raise InputError(scores)
    return Call(f"plots.{POLICY_PLOTS[name]}", Variable("scores", scores))


def fit_kinds(choices: Choices) -> Menu:
    return menu("fit_kind", sorted(KINDS, key=lambda kind: kind != "tree"), choices.get("fit_kind"))


def fitting(part: Part, baseline: PolicyEntry | str, choices: Choices) -> tuple[Call, str]:
    """The call of `fit_policy` that the Fit controls ask for, and a name for its policy."""
    kind, key = fit_kinds(choices).value, part.source.key
    options = {
        "max_kernels": whole_number("Kernels", choices.get("fit_kernels", "")),
        "max_leaves": whole_number("Leaves", choices.get("fit_leaves", "")) if kind == "tree" else None,
        "baseline": None if isinstance(baseline, str) else baseline.source,
        "margin": percentage("Margin", choices.get("fit_margin", "")),
        "vendor": None if choices.get("fit_vendor", True) else False,
    }
    where = f"run{key}" if isinstance(key, int) else key.rpartition(":")[2]
    words = [kind, options["max_kernels"], "no-vendor" * (options["vendor"] is False), where]
    name = "-".join(map(str, filter(None, [*words, part.spec.dtype * bool(part.conditions)])))
    return Call("fit_policy", part.variable(), kind, **options), name


def trial(entry: PolicyEntry, choices: Choices) -> pd.DataFrame | None:
    """The policy's picks for the shapes that the user typed. None if none are typed."""
    if not (text := str(choices.get("trial", ""))).strip() or entry.policy is None:
        return None
    counts = {}
    if name := trial_count(entry):
        counts[name] = whole_number(name.title(), choices.get("trial_count", "")) or 2
    return entry.policy.picks(Call("load_problems", typed_shapes(text), **counts).run())


def trial_count(entry: PolicyEntry) -> str:
    """The size that the policy's shapes have beside M, N and K: "batch", "experts" or nothing."""
    return "".join(entry.fitted.scope.dims[3:][-1:]) if entry.fitted else ""
