"""The policy gate: a policy has to keep its picks, and they have to stay near the best kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from workbench.families.base import Family
from workbench.families.registry import FamilySource
from workbench.families.spaces import SpaceSource
from workbench.formats.problems import ProblemSource, load_problems
from workbench.model import columns
from workbench.model.errors import InputError, check_share, check_switch, counted
from workbench.model.problem import Problem, as_row, problem_of
from workbench.model.reading import BASELINE, MODES, Status
from workbench.model.spec import GemmSpec
from workbench.plots.policies import policy_speedups
from workbench.policies.candidate import shape_of
from workbench.policies.fitted import FittedPolicy, weighted_mean
from workbench.policies.loading import PolicySource, read_unbound
from workbench.policies.policy import Policy
from workbench.policies.policy_set import fitted_in, policy_for_kind
from workbench.reports.findings import Check, Findings
from workbench.reports.gates.baseline import Baseline, PathSource
from workbench.reports.gates.gate import Gate, check_options, model_problems
from workbench.results.labels import shape_labels
from workbench.results.results import Results
from workbench.sweeps.sweep import sweep
from workbench.sweeps.target import choose_target
from workbench.tuning.score import score_policies
from workbench.tuning.scores import Scores

_SHAPE = [
    "M",
    "N",
    "K",
    "dtype",
    *(name for name in columns.ADDED if name not in columns.GROUPING),
    "experts",
]
"""What tells one pick in a baseline from another. A policy picks before it knows the routing."""
_RECORDED = [*columns.SETTING, *_SHAPE, "pick"]


def policy_gate(
    policy: PolicySource,
    problems: ProblemSource | None = None,
    space: SpaceSource | None = None,
    *,
    baseline: PathSource,
    accept: bool = False,
    least_efficiency: float = 0.9,
    family: FamilySource | Sequence[FamilySource] | None = None,
    vendor: bool | None = None,
    **options: Any,
) -> Gate:
    """Fails if a pick has changed or does not run, or if the picks fall too far short of the best kernels.

    A sweep finds each shape's best kernel. It and the pick are then timed in alternation, with two seeds.

    Args:
        policy: Anything that `load_policy` takes.
        problems: By default the shapes that the policy was fitted on.
        baseline: A CSV of picks that `accept` wrote.
        accept: Record these picks as this device's baseline, if they are good enough.
        least_efficiency: For the best time over the pick's, as a weighted geometric mean.
        family: By default those that the policy was fitted on.
        vendor: Whether the vendor's library counts among the best. By default as it was fitted, or else True.
        space: As for `sweep`.
        options: `sweep`'s dtype, layout, mode, db, max_instances, seed, kernel_timeout_s and progress.
            For a model among the problems, also tp, ep and m.
    """
    problems = model_problems(problems, options)
    check_options(options, "mode")
    check_share("least_efficiency", least_efficiency)
    if vendor is not None:
        check_switch("vendor", vendor)
    stored = Baseline(baseline, accept, _RECORDED)
    loaded = read_unbound(policy, dtype=options.get("dtype"), layout=options.get("layout"))
    if parts := fitted_in(loaded):
        names = dict.fromkeys(source.family for part in parts for source in part.sources)
        family = family or [name for name in names if name != BASELINE]
        options["mode"] = options.get("mode") or parts[0].scope.mode
        vendor = all(part.recipe.vendor for part in parts) if vendor is None else vendor
    options["mode"] = options.get("mode") or MODES[0]
    problems = list(load_problems(_problems(loaded, problems), layout=options.get("layout")))
    target = choose_target(family, None, compile_only=False, problems=problems, dtype=options.get("dtype"))
    results = sweep(problems, space, family=target.families, fresh=True, **options)
    title = f"Picks of {loaded.name} on {target.device}"

    best = results.best(vendor=vendor is not False)
    shapes = results.df.drop_duplicates(columns.PROBLEM)
    if len(best) < len(shapes):
        detail = "; ".join(str(results).splitlines())
        return Gate(Findings(title, [Check("Every shape has a kernel that runs", False, detail)]), results.df)
    kinds: dict[GemmSpec, dict[Problem, str | None]] = {}
    for row in best.drop_duplicates(_SHAPE).to_dict("records"):
        problem = problem_of(row)
        kinds.setdefault(problem.spec, {})[problem] = None if row["family"] == BASELINE else row["kernel"]
    scores = {
        spec: _against_the_best(
            policy_for_kind(loaded, spec) or loaded, results, winners, target.families, options
        )
        for spec, winners in kinds.items()
    }
    rows = pd.concat(
        each.df.assign(activation=spec.epilogue.activation or "", accumulate=spec.epilogue.accumulate)
        for spec, each in scores.items()
    ).reset_index(drop=True)
    rows = rows.assign(pick=rows["kernel"], efficiency=rows["speedup"].clip(upper=1))
    rows = rows.assign(**results.df[columns.SETTING].iloc[0].to_dict(), shape=shape_labels(rows))

    checks = [_efficient(rows, least_efficiency), _running(rows)]
    if accept:
        checks.append(stored.record(rows[_RECORDED], checks, "pick"))
    else:
        checks += _unchanged(stored, rows)
    notes = [target.note] if target.note else []
    if fitted := int(rows["fitted"].sum()):
        notes.append(f"Not held out: the policy was fitted on the N and K of {counted(fitted, 'shape')} here")
    if failed := len(results.failures):
        notes.append(f"Failed in the sweep, so not among the best: {counted(failed, 'cell')}")
    if twins := len(best) - len(rows):
        notes.append(
            f"Not judged, as another problem has the same sizes and datatype: {counted(twins, 'problem')}"
        )
    figures = [policy_speedups(each) for each in scores.values()]
    shown = [*_SHAPE, "weight", "pick", "status", "latency_us", "efficiency"]
    df = rows[shown].assign(best=rows["baseline_kernel"], best_us=rows["baseline_us"])
    return Gate(Findings(title, checks, notes), df, figures)


def _problems(policy: Policy, problems: ProblemSource | None) -> ProblemSource:
    """The problems to sweep. A fitted policy takes only their sizes, and is of one kind of GEMM."""
    if isinstance(policy, FittedPolicy):
        listed = load_problems(map(policy.scope.problem, policy.shapes) if problems is None else problems)
        return [policy.scope.problem(shape_of(p), p.weight, p) for p in listed]
    if problems is None and (parts := fitted_in(policy)):
        return [part.scope.problem(shape) for part in parts for shape in part.shapes]
    if problems is None:
        raise InputError(f"{policy.name} is a rule, which has no shapes of its own: give problems")
    return problems


def _against_the_best(
    policy: Policy,
    results: Results,
    winners: Mapping[Problem, str | None],
    families: Sequence[Family],
    options: Mapping[str, Any],
) -> Scores:
    """Times the picks against `winners`, which names the best kernel for each problem of one kind."""
    by_shape = {shape_of(problem): kernel for problem, kernel in winners.items()}

    def best_kernel(problem: Problem) -> str | None:
        return by_shape[shape_of(problem)]

    best_kernel.__name__ = "the best kernel"
    first = next(iter(winners))
    return score_policies(
        policy,
        results,
        baseline=best_kernel,
        problems=list(winners),
        confirm=True,
        family=families,
        mode=options["mode"],
        batched=first.spec.batched,
        grouped=first.spec.grouped,
        **{name: as_row(first)[name] for name in first.spec.options},
        **{name: options[name] for name in ("seed", "kernel_timeout_s", "progress") if name in options},
    )


def _efficient(rows: pd.DataFrame, least: float) -> Check:
    claim = f"The picks reach {least * 100:g}% of the best kernels' speed"
    timed = rows.dropna(subset="efficiency").sort_values("efficiency")
    if timed.empty:
        return Check(claim, False, "no pick was timed")
    mean = weighted_mean(timed["efficiency"], timed["weight"])
    detail = f"{mean:.1%} over {counted(len(timed), 'shape')}, and {timed['efficiency'].min():.1%} at worst"
    poor = timed[(timed["efficiency"] < least) & (mean < least)]
    table = {"Shape": poor["shape"], "Pick": poor["pick"], "Best": poor["baseline_kernel"]}
    return Check.none_of(
        claim, pd.DataFrame(table | {"Speed": poor["efficiency"].map("{:.1%}".format)}), detail
    )


def _running(rows: pd.DataFrame) -> Check:
    failed = rows[(rows["status"] != Status.OK) | (rows["baseline_status"] != Status.OK)]
    table = failed[["shape", "pick", "status", "baseline_kernel", "baseline_status"]]
    table = table.set_axis(["Shape", "Pick", "Its status", "Best", "Status of the best"], axis=1)
    return Check.none_of("Every pick passes its check", table, f"{len(rows) - len(failed)} of {len(rows)}")


def _unchanged(stored: Baseline, rows: pd.DataFrame) -> list[Check]:
    both = stored.matching(rows)[[*_SHAPE, "pick"]].merge(rows, on=_SHAPE, how="left", suffixes=("_old", ""))
    changed = both[both["pick_old"] != both["pick"]]
    now = changed["pick"].fillna("not among the problems")
    table = pd.DataFrame({"Shape": shape_labels(changed), "Baseline": changed["pick_old"], "Now": now})
    return [
        Check.none_of("Every pick is the baseline's", table, f"{len(both) - len(changed)} of {len(both)}"),
        stored.overlap(rows, int(both["pick"].count()), "shape"),
    ]
