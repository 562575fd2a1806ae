"""A sweep's account with the store for one set-up: what is there already, and what to add."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle

from workbench.engine.cells import Job, Kernel, Outcome
from workbench.engine.seats import Setup
from workbench.model.problem import Problem
from workbench.model.reading import BASELINE, RETRIED, Reading, Stage, Status
from workbench.results.store import DeviceKey, Earlier, KernelKey, Row, Store
from workbench.workflows.plan import Plan
from workbench.workflows.progress import Progress

_SKIPS_PER_WRITE = 20_000


class Ledger:
    def __init__(self, plan: Plan, setup: Setup, mode: str, fresh: bool, progress: Progress) -> None:
        self.setup = setup
        self.reused: list[int] = []
        self._plan, self._mode, self._fresh, self._progress = plan, mode, fresh, progress
        self._device = DeviceKey(setup.device, setup.arch, setup.cu_count, setup.driver)
        self._compilers = dict(setup.compilers)
        self._skipped: list[Outcome] = []

    def known_cells(self, store: Store, problem: Problem) -> int:
        earlier = self._earlier(store, problem)
        return sum(self._key(kernel) in earlier for kernel, _ in self._plan.cells(problem)) if earlier else 0

    def resume(self, store: Store, problem: Problem) -> Job:
        earlier, job = self._earlier(store, problem), Job(problem)
        for kernel, illegal in self._plan.cells(problem):
            self._progress.cells += 1
            known = earlier.get(self._key(kernel))
            if known is None or known.status in RETRIED or (illegal and known.status is not Status.SKIPPED):
                if illegal:
                    self._skipped.append(Outcome(problem, kernel, Reading(Status.SKIPPED, illegal), {}))
                else:
                    job.todo.append(kernel)
                continue
            self.reused.append(known.id)
            self._progress.resumed += 1
            self._progress.statuses[known.status] += 1
            if known.status is Status.OK and known.screening_us is not None:
                job.screened_us[kernel] = known.screening_us
                if known.stage is Stage.FINAL:
                    job.final_of[kernel] = known.run
        return job

    def store_skipped(self, store: Store) -> None:
        for first in range(0, len(self._skipped), _SKIPS_PER_WRITE):
            self.store(store, self._skipped[first : first + _SKIPS_PER_WRITE])

    def store(self, store: Store, outcomes: Sequence[Outcome]) -> None:
        rows = [Row(o.problem, self._key(o.kernel), _name(o.kernel), o.figures, o.reading) for o in outcomes]
        store.append(self._progress.run, self._device, rows)
        self._progress.rows_stored += len(rows)
        for outcome in outcomes:
            self._progress.statuses[outcome.reading.status] += 1
            if outcome.reading.stage is Stage.FINAL:  # It was counted as ok when screened.
                self._progress.statuses[Status.OK] -= 1

    def _earlier(self, store: Store, problem: Problem) -> dict[KernelKey, Earlier]:
        return {} if self._fresh else store.earlier(self._device, self._mode, problem)

    def _key(self, kernel: Kernel) -> KernelKey:
        family = kernel.family
        return KernelKey(family.name, kernel.config.key, family.source_hash, self._compilers[family.name])


def share_out(
    store: Store, problems: Sequence[Problem], seats: Counter[Ledger]
) -> Iterator[tuple[Ledger, Problem]]:
    """Every model of device gets all the problems.

    Where a model's drivers or compilers differ, a problem goes to the set-up that has begun it, or else
    to each in turn, by its number of seats.
    """
    for model in dict.fromkeys(ledger.setup.model for ledger in seats):
        ledgers = [ledger for ledger in seats if ledger.setup.model == model]
        turns = cycle(ledger for ledger in seats.elements() if ledger in ledgers)
        for problem in problems:
            known = {each: each.known_cells(store, problem) for each in ledgers} if len(ledgers) > 1 else {}
            yield max(known, key=known.__getitem__) if any(known.values()) else next(turns), problem


def _name(kernel: Kernel) -> str:
    named = kernel.config or kernel.family.name == BASELINE
    return kernel.family.kernel_name(kernel.config, kernel.signature) if named else kernel.family.name
