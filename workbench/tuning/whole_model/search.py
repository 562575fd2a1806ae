"""The search for each problem's best kernel, in stages that are each an ordinary run in the store.

Every choice follows from screening times, which the store keeps. So a second search makes the same choices,
finds their readings, and goes on from where the first one stopped.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from workbench.engine.jobs import Job, Kernel, Settings
from workbench.families.spaces import sample_evenly
from workbench.fitting.cost_fitting import fit_cost_model
from workbench.fitting.matrix import Matrix
from workbench.model.errors import InputError
from workbench.model.problem import Problem
from workbench.model.reading import BASELINE
from workbench.policies.candidate import VENDOR, shape_of
from workbench.policies.loading import bundled_policy
from workbench.policies.policy import Scope
from workbench.policies.selectors.model import CostModel, ModelSelector
from workbench.results.store import Store
from workbench.sweeps.guided import candidate_of, legal_kernels
from workbench.sweeps.plan import Plan
from workbench.sweeps.refine import Neighbourhood
from workbench.sweeps.run import Controls, Execution, Progress, ResumeIndex

Stage = Callable[[str], AbstractContextManager[Controls]]
"""Gives the controls for a stage of this name."""
Passes = Sequence[Mapping[Problem, float]]
"""For each token count, how often one pass runs each problem."""

SAMPLE_SHAPES, SAMPLE_KERNELS = 6, 128
"""Where no cost model is at hand, one is fitted on so many shapes of a kind, and at most so many kernels."""
REFINED_SHARE = 0.8
"""Refinement takes the problems that make up this share of each pass's time."""
_SET_UP_FLOPS = 3e11
"""Measuring a problem takes a fixed time, and more in step with its FLOPs. Here the two are about equal."""


class Search:
    """Call `guide`, then `refine`, then `finish`.

    Attributes:
        runs: The number of each stage's run in the store.
        stopped: Why the guided search or its finals ended early, or nothing.
        refinement_stopped: The same for refinement.
        warnings: Each stage's, such as of another process on the GPU. The keys are the warnings.
    """

    def __init__(self, plan: Plan, passes: Passes, settings: Settings, store: Path, stage: Stage) -> None:
        setups = list(dict.fromkeys(slot.setup for slot in plan.device_set().slots))
        if len({setup.model for setup in setups}) > 1:
            names = " and ".join(dict.fromkeys(setup.device for setup in setups))
            raise InputError(f"a policy is for one model of GPU, not {names}; choose some with --devices")
        self.runs: list[int] = []
        self.stopped = self.refinement_stopped = ""
        self.warnings: dict[str, None] = {}
        self._plan, self._passes, self._settings = plan, passes, settings
        self._store, self._stage, self._setup = store, stage, setups[0]
        self._legal = legal_kernels(plan)
        self._cells: dict[Problem, list[tuple[Kernel, str | None]]] = {}
        listing = replace(plan, chosen=self._cells)
        self._indexes = [ResumeIndex(listing, setup, settings.mode, False, Progress()) for setup in setups]
        self._tried = {problem: self._always_tried(problem) for problem in plan.problems}

    def scope_of(self, problem: Problem) -> Scope:
        setup = self._setup
        return Scope.of(problem, setup.device, setup.arch, setup.cu_count, self._settings.mode)

    def guide(self, top_k: int) -> None:
        """Measures each problem's `top_k` kernels of least predicted cost, or all if there are few more."""
        problems = _by_worth(self._tried, self._passes)
        models = self._cost_models([p for p in problems if len(self._legal[p]) > 2 * top_k])
        if self.stopped:
            return
        for problem in problems:
            kernels = self._legal[problem]
            if costs := models.get(problem):
                predicted = costs.log_costs([shape_of(problem)], list(map(candidate_of, kernels)))[0]
                kernels = [kernels[j] for j in np.argsort(predicted, kind="stable")[:top_k]]
            self._add(problem, kernels)
        self.stopped = self._measure("Searching", problems)

    def refine(self, rounds: int, stop_reason: Callable[[], str | None]) -> None:
        """Tries the best kernels' neighbours, where most of the time is. `stop_reason` ends only this."""
        if self.stopped or not rounds:
            self.refinement_stopped = self.stopped * bool(rounds)
            return
        problems = self._worth_refining()
        neighbourhood = Neighbourhood(self._plan.target.arch, self._setup.cu_count)
        for number in range(1, rounds + 1):
            for problem, job in self._jobs(problems).items():
                tried = [kernel for kernel, _ in self._tried[problem]]
                self._add(problem, neighbourhood.untried(problem, _leaders(job), tried))
            name = f"Refining, round {number} of {rounds}"
            if stopped := self._measure(name, problems, stop_reason):
                self.refinement_stopped = stopped
                return

    def finish(self) -> int | None:
        """Makes one run of all that was measured, and holds any final that is still due."""
        jobs = self._jobs(self._tried)
        measured = {
            problem: [cell for cell in self._tried[problem] if cell[0] not in job.todo]
            for problem, job in jobs.items()
            if job.screened_us
        }
        if not measured:
            return None
        self.stopped = self._run("Finishing", measured) or self.stopped
        return self.runs[-1]

    def _always_tried(self, problem: Problem) -> list[tuple[Kernel, str | None]]:
        """The baseline, and where no kernel is legal one that is not, so that its row gives the reason."""
        cells = list(self._plan.cells(problem))
        refused = [cell for cell in cells if cell[0].family.name != BASELINE and not self._legal[problem]]
        return [cell for cell in cells if cell[0].family.name == BASELINE] + refused[:1]

    def _add(self, problem: Problem, kernels: Iterable[Kernel]) -> None:
        known = {kernel for kernel, _ in self._tried[problem]}
        self._tried[problem] += [(kernel, None) for kernel in kernels if kernel not in known]

    def _cost_models(self, problems: Sequence[Problem]) -> dict[Problem, CostModel | None]:
        """The card's bundled model for each problem, or else one that is fitted on a sample now."""
        scopes = {problem: self.scope_of(problem) for problem in problems}
        bundled = {scope: self._bundled_model(scope) for scope in set(scopes.values())}
        models = {problem: bundled[scope] for problem, scope in scopes.items()}
        alike: dict[object, list[Problem]] = defaultdict(list)
        for problem in (problem for problem in problems if models[problem] is None):
            spec = problem.spec  # An epilogue changes a ranking too little to deserve a sample of its own.
            alike[spec.dtype, spec.layout, spec.batched, spec.grouped].append(problem)
        samples = {kind: _sample(own) for kind, own in alike.items()}
        for sample in samples.values():
            self._add_sample(sample)
        self.stopped = self._measure("Sampling", [problem for own in samples.values() for problem in own])
        for kind, own in () if self.stopped else alike.items():
            models |= dict.fromkeys(own, self._fitted_model(samples[kind]))
        return models

    def _add_sample(self, sample: Sequence[Problem]) -> None:
        for family in self._plan.target.families:
            legal = {p: [k for k in self._legal[p] if k.family.name == family.name] for p in sample}
            configs = dict.fromkeys(kernel.config for kernels in legal.values() for kernel in kernels)
            drawn = set(sample_evenly(list(configs), SAMPLE_KERNELS, seed=0))
            for problem, kernels in legal.items():
                self._add(problem, (kernel for kernel in kernels if kernel.config in drawn))

    def _bundled_model(self, scope: Scope) -> CostModel | None:
        policy = bundled_policy(scope.spec, scope.arch, scope.device)
        if policy is None or not isinstance(policy.selector, ModelSelector):
            return None
        card, costs = policy.name.partition("-")[0], policy.selector.costs
        ranks_all = all(family.name in costs.families for family in self._plan.target.families)
        return (
            costs if ranks_all and card in scope.device.lower() and costs.cu_count == scope.cu_count else None
        )

    def _fitted_model(self, sample: Sequence[Problem]) -> CostModel | None:
        """None if no kernel passed on the sample."""
        times = {
            problem: {candidate_of(k): us for k, us in job.screened_us.items() if k.family.name != BASELINE}
            for problem, job in self._jobs(sample).items()
        }
        if not (times := {problem: own for problem, own in times.items() if own}):
            return None
        kernels = (*dict.fromkeys(kernel for own in times.values() for kernel in own), VENDOR)
        latency_us = np.array([[own.get(kernel, np.nan) for kernel in kernels] for own in times.values()])
        matrix = Matrix(
            self.scope_of(sample[0]),
            tuple(map(shape_of, times)),
            kernels,
            weights=np.ones(len(times)),
            latency_us=latency_us,
            uncertainty=np.zeros_like(latency_us),
            final=np.zeros(latency_us.shape, bool),
            legal=np.isfinite(latency_us),
            vendor_competes=False,
            contested=np.ones(len(times), bool),
        )
        return fit_cost_model(matrix)

    def _worth_refining(self) -> list[Problem]:
        """The problems that take most of a pass."""
        jobs = {problem: job for problem, job in self._jobs(self._tried).items() if _leaders(job)}
        best_us = {problem: min(_leaders(job).values()) for problem, job in jobs.items()}
        chosen: dict[Problem, None] = {}
        for calls in self._passes:
            spent = Counter({p: count * best_us[p] for p, count in calls.items() if p in best_us})
            left = REFINED_SHARE * spent.total()
            for problem, time_us in spent.most_common():
                if left > 0:
                    chosen[problem] = None
                left -= time_us
        return _by_worth(chosen, self._passes)

    def _jobs(self, problems: Iterable[Problem]) -> dict[Problem, Job]:
        """What the store has of the kernels that were chosen for each problem so far, and what is left."""
        self._cells.update(self._tried)
        with closing(Store(self._store)) as store:
            return {
                problem: min(
                    (index.resume(store, problem) for index in self._indexes), key=lambda job: len(job.todo)
                )
                for problem in problems
            }

    def _measure(
        self, name: str, problems: Iterable[Problem], stop_reason: Callable[[], str | None] = lambda: None
    ) -> str:
        """Leaves out a problem that an earlier search has taken past this stage, whose final stands."""
        jobs = self._jobs(problems)
        due = [p for p, job in jobs.items() if job.todo or (job.screened_us and not job.final_of)]
        return self._run(name, {problem: self._tried[problem] for problem in due}, stop_reason) if due else ""

    def _run(
        self,
        name: str,
        cells: Mapping[Problem, Sequence[tuple[Kernel, str | None]]],
        stop_reason: Callable[[], str | None] = lambda: None,
    ) -> str:
        """Returns why the run stopped early, or nothing."""
        plan, reasons = replace(self._plan, problems=tuple(cells), chosen=cells), [""]
        with self._stage(name) as controls:

            def asked() -> str | None:
                reasons.append(controls.stop_reason() or stop_reason() or "")
                return reasons[-1] or None

            def note(progress: Progress) -> None:
                self.warnings |= dict.fromkeys(progress.warnings)
                controls.on_progress(progress)

            execution = Execution(plan, self._settings, self._store, fresh=False)
            self.runs.append(execution.run(Controls(note, asked)))
        return reasons[-1]


def _leaders(job: Job) -> dict[Kernel, float]:
    """Each family's fastest kernel and its time, without the baseline."""
    best_us = job.best_us()
    return {
        kernel: time_us
        for kernel, time_us in job.screened_us.items()
        if kernel.family.name != BASELINE and time_us == best_us[kernel.family.name]
    }


def _by_worth(problems: Iterable[Problem], passes: Passes) -> list[Problem]:
    """In case the time runs out: first those with the largest share of a pass's FLOPs, for their cost."""
    shares: dict[Problem, float] = defaultdict(float)
    for calls in passes:
        total = sum(count * problem.flops for problem, count in calls.items()) or 1
        for problem, count in calls.items():
            shares[problem] += count * problem.flops / total
    return sorted(problems, key=lambda each: -shares[each] / (_SET_UP_FLOPS + each.flops))


def _sample(problems: Sequence[Problem]) -> list[Problem]:
    """Shapes from the least M to the greatest. They share one spec, and so their builds."""
    spec = Counter(problem.spec for problem in problems).most_common(1)[0][0]
    own = sorted({shape_of(p): p for p in problems if p.spec == spec}.values(), key=lambda each: each.flops)
    own = sorted(own[: len(own) - len(own) // 10], key=shape_of)  # The largest would take most of the time.
    places = np.linspace(0, len(own) - 1, SAMPLE_SHAPES).round().astype(int)
    return [own[place] for place in dict.fromkeys(places.tolist())]
