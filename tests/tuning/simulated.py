"""A SIMULATED Hopper card, on which a search takes no builds. No number from it is ever reported."""

from collections import Counter, deque
from dataclasses import replace

from tests.policies.synthetic_hopper import true_us
from workbench.engine.jobs import Outcome
from workbench.engine.pool.slots import DeviceSlot, RunJob, SlotUpdate
from workbench.families.registry import builtin_family
from workbench.model.architecture import Device, architecture
from workbench.model.reading import BASELINE, Reading, Stage, Status
from workbench.sweeps.hosts import DeviceSet
from workbench.sweeps.target import Target
from workbench.tuning.whole_model import tune


class Card:
    """Stands in for the pool. It finishes one job in each step of the scheduler."""

    def __init__(self, monkeypatch, name="NVIDIA H100 80GB HBM3"):
        self.screened, self.finals = Counter(), Counter()
        self.status = lambda problem, kernel: Status.OK
        self.after_job, self.warnings = lambda: None, []
        self._jobs = deque()
        arch, family = architecture("sm_90"), builtin_family("hopper")
        device = Device("gpu", name, "sm_90", 132, "none", 80 * 2**30, 50 * 2**20, uid="simulated")
        slot = DeviceSlot.local(arch, device)
        slot = replace(slot, setup=slot.setup._replace(compilers=(("hopper", "none"), (BASELINE, "none"))))
        target = Target((family,), arch, device, device_set=DeviceSet((slot,)))
        monkeypatch.setattr(tune, "choose_target", lambda *_, **__: target)
        monkeypatch.setattr(DeviceSet, "open_pool", lambda *_: self)

    def exchange(self, commands, wait_s):
        self._jobs += [command for command in commands if isinstance(command, RunJob)]
        if not self._jobs or not wait_s:
            return []
        slot, number, job = self._jobs.popleft()
        outcomes = [self._measure(job, kernel, Stage.SCREENING) for kernel in job.todo]
        outcomes += [self._measure(job, kernel, Stage.FINAL) for kernel in job.finalists()]
        self.screened[job.problem] += len(job.todo)
        self.finals[job.problem] += 1
        self.after_job()
        numbered = [(number, each) for each in outcomes]
        return [SlotUpdate(slot, outcomes=numbered, finished_jobs=[number], warnings=self.warnings)]

    def close(self):
        self._jobs.clear()
        return []

    def _measure(self, job, kernel, stage):
        problem = job.problem
        status = self.status(problem, kernel)
        samples = (time_us(problem, kernel.config),) * 3 if status is Status.OK else ()
        reading = Reading(status, "" if samples else "planted", stage, samples)
        job.record(kernel, reading, final=job)
        return Outcome(problem, kernel, reading, {})


def time_us(problem, config):
    """An empty config is the vendor's library, which streams the weights at a fixed rate."""
    m, n, k = problem.M, problem.N, problem.K
    return true_us(config, m, n, k) if config else 4 + max(n * k / 1.1e6, m * n * k / 3.3e8)
