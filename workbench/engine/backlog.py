"""The driver's record of what is left to do. It changes only with the rows that have arrived."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from workbench.engine.cells import Job, Kernel, Outcome
from workbench.engine.finals import finalists
from workbench.engine.orders import Assignment, Finding
from workbench.engine.seats import Seat
from workbench.model.errors import WorkbenchError
from workbench.model.reading import Reading, Stage, Status

_JOBS_IN_HAND = 2
"""A seat starts its next job without waiting for the driver."""


@dataclass(eq=False)
class Ticket:
    job: Job
    kernels: list[Kernel] = field(default_factory=list)
    """Those of its current assignment."""
    answered: set[Kernel] = field(default_factory=set)
    losses: int = 0
    """How many workers were lost with it since its last row."""

    def assign(self, seat: Seat, number: int) -> Assignment:
        job = self.job
        self.kernels = [*job.screened_us, *self._todo()]
        return Assignment(
            seat,
            number,
            job.problem,
            [(kernel.family.name, kernel.config, kernel.signature) for kernel in self.kernels],
            dict(enumerate(job.screened_us.values())),
            {i: job.final_of[kernel] for i, kernel in enumerate(self.kernels) if kernel in job.final_of},
        )

    def note(self, finding: Finding) -> Outcome:
        kernel = self.kernels[finding.position]
        self.job.note(kernel, finding.reading, final=("assignment", finding.assignment))
        self.answered.add(kernel)
        self.losses = 0
        return Outcome(self.job.problem, kernel, finding.reading, finding.figures)

    def give_up(self, reason: str) -> list[Outcome]:
        todo = self._todo()
        reading = Reading(Status.CRASHED, reason, Stage.SCREENING if todo else Stage.FINAL)
        return [Outcome(self.job.problem, kernel, reading, {}) for kernel in todo or finalists(self.job)]

    def _todo(self) -> list[Kernel]:
        return [kernel for kernel in self.job.todo if kernel not in self.answered]


class Backlog:
    """The jobs of one set-up. The largest go first, so that the devices finish together."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        open_jobs = [job for job in jobs if job.todo or finalists(job)]
        open_jobs.sort(key=lambda job: -job.problem.flops * len(job.todo))
        self.waiting = deque(map(Ticket, open_jobs))
        self.unfinished = len(open_jobs)
        self.vacant_since: float | None = None
        """When it lost its last seat."""
        self.failure: WorkbenchError | None = None
        """Why that seat is not expected back."""

    def hand_size(self, seat: Seat, seats: int) -> float:
        """How many jobs a seat should hold. The last ones wait for whichever seat comes free."""
        if seat.device is None:  # Problems share their builds, so a second machine would only repeat them.
            return math.inf
        return _JOBS_IN_HAND if len(self.waiting) >= seats else 1
