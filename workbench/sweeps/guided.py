"""Guided sweeps: only the kernels that a cost model ranks first are compiled and measured."""

from dataclasses import replace
from pathlib import Path

from workbench.engine.jobs import Kernel
from workbench.families.user.family import UserFamily
from workbench.fitting.fit import fit_guide
from workbench.fitting.training_data import Readings
from workbench.model.errors import InputError
from workbench.model.problem import Problem
from workbench.model.reading import BASELINE
from workbench.policies.candidate import Candidate, shape_of
from workbench.policies.fitted import FittedPolicy, outdated_notes
from workbench.policies.kernel_files import rejections
from workbench.policies.loading import PolicySource, read_unbound
from workbench.policies.policy import Scope, warn
from workbench.policies.policy_set import fitted_in, policy_for_kind
from workbench.policies.selectors.model import ModelSelector
from workbench.sweeps.plan import Plan


def guide(plan: Plan, top_k: int, source: PolicySource | None, store: Path, mode: str) -> Plan:
    """Narrows the plan to `top_k` kernels a problem. With no policy, a model is fitted on the store."""
    device = plan.target.device
    where = (device.name, device.arch, device.cu_count) if device else ("", plan.target.arch.name, 0)
    scopes = {Scope.of(problem, *where, mode) for problem in plan.problems}
    if len(scopes) > 1:
        kinds = "; ".join(sorted(scope.what for scope in scopes))
        raise InputError(f"a guided sweep takes one kind of problem, and these are a mixture: {kinds}")
    scope, families = scopes.pop(), [family for family in plan.families if family.name != BASELINE]
    wanted = {**scope.filters, "families": [family.name for family in families]}
    policy = _fitted_here(plan, scope, store) if source is None else read_unbound(source, **wanted)
    if parts := fitted_in(policy):
        policy = policy_for_kind(policy, scope.spec) or parts[0]
    if not isinstance(policy, FittedPolicy) or not isinstance(policy.selector, ModelSelector):
        raise InputError(f"{policy.name} cannot guide a sweep: top_k needs a policy of kind model")
    if not policy.scope.covers(plan.problems[0]):
        raise InputError(f"{policy.name} covers {policy.scope.what}, and the sweep is for {scope.what}")
    if unranked := [family.name for family in families if family.name not in policy.selector.costs.families]:
        raise InputError(f"{policy.name} was fitted on no kernel of {unranked[0]}, so cannot rank them")
    if device and (foreign := policy.scope.foreign(scope)):
        warn(f"{policy.name} {foreign}")

    # A kernel that was wrong gets another chance once its source has changed.
    unchanged = {
        f.name for f in families for s in policy.sources if s.family == f.name and f.has_source(s.source_hash)
    }
    barred = {kernel for kernel in policy.barred if kernel.family in unchanged}
    legal = legal_kernels(plan)
    chosen = {}
    for problem in plan.problems:
        kernels = [kernel for kernel in legal[problem] if candidate_of(kernel) not in barred]
        candidates = list(map(candidate_of, kernels))
        costs = policy.selector.costs.log_costs([shape_of(problem)], candidates)[0] if kernels else ()
        first = {kernels[j] for j in sorted(range(len(kernels)), key=costs.__getitem__)[:top_k]}
        chosen[problem] = [
            (kernel, illegal)
            for kernel, illegal in plan.cells(problem)
            if kernel in first
            or kernel.family.name == BASELINE
            or (not first and candidate_of(kernel) not in barred)
        ]
    held_out = policy.validation.by_top_k.get(top_k)
    note = f"Guided: only each shape's {top_k} kernels of least predicted cost."
    note += f" Their held-out efficiency was {held_out}." if held_out else ""
    return replace(plan, warnings=(*plan.warnings, note, *outdated_notes(policy)), chosen=chosen)


def _fitted_here(plan: Plan, scope: Scope, store: Path) -> FittedPolicy:
    try:
        known = Readings(store).scopes() if store.exists() else []
    except InputError as error:
        raise InputError(f"top_k needs a policy, or earlier results to fit one on: {error}") from None
    if scope not in known:
        raise InputError(
            f"top_k needs a model: give one with --policy (policy=), or first sweep some shapes in full, "
            f"as {store} has no results for {scope}"
        )
    return fit_guide(store, scope, [family for family in plan.families if family.name != BASELINE])


def legal_kernels(plan: Plan) -> dict[Problem, list[Kernel]]:
    """Each problem's legal kernels. A kernel file's `reject` is asked now, so its refusals use no rank."""
    legal = {
        problem: [k for k, illegal in plan.cells(problem) if not illegal and k.family.name != BASELINE]
        for problem in plan.problems
    }
    for family in (family for family in plan.families if isinstance(family, UserFamily)):
        cells = [(problem, k) for problem, kernels in legal.items() for k in kernels if k.family is family]
        reasons = rejections(family, [(problem, kernel.config) for problem, kernel in cells])
        for (problem, kernel), reason in zip(cells, reasons, strict=True):
            if reason:
                legal[problem].remove(kernel)
    return legal


def candidate_of(kernel: Kernel) -> Candidate:
    return Candidate(kernel.family.name, kernel.config, "")
