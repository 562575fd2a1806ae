"""Screening and the final on a device that starts slow, or is busy, against a scripted clock."""

import random

import pytest

from tests.engine.measure.scripted import Scripted
from workbench import Problem
from workbench.engine.jobs import Job, Kernel
from workbench.engine.measure import protocol, session
from workbench.engine.measure.arena import Arena
from workbench.engine.measure.bench import Bench
from workbench.engine.measure.timing_worker import Measured, TimingRequest
from workbench.families.base import Artifact
from workbench.model.architecture import CPU, Device
from workbench.model.config import Config
from workbench.model.reading import NOISY, Stage

PROBLEM = Problem(8, 8, 8, "fp32")
DEVICE = Device("cpu", "Stand-in", "cpu", 1, "", 2**30, l2_bytes=1)
COSTS_US = (2000, 2300, 2700, 3200)


@pytest.fixture
def sweep(monkeypatch):
    """Screens COSTS_US in an order drawn from the seed, and holds the final. Gives its readings by cost."""

    def sweep(slowdown, seed):
        device = Scripted(slowdown)
        monkeypatch.setattr(session, "timer_for", lambda _: device)
        worker, job = session.Session(DEVICE, protocol.protocol_for("burst", "cpu")), Job(PROBLEM)
        listed = device.entries(random.Random(seed).sample(COSTS_US, 4), PROBLEM.spec)
        entries = {Kernel(device, entry.artifact.config, PROBLEM.spec): entry for entry in listed}
        kernels = list(entries)

        def measure(stage, chosen, reserves=()):
            request = TimingRequest(
                PROBLEM, stage, tuple(map(entries.get, chosen)), job.best_us(), seed, 0, 60, reserves
            )
            found = (m.readings.items() for m in worker.measure(request) if isinstance(m, Measured))
            return {kernels[index]: reading for items in found for index, reading in items}

        for kernel, reading in measure(Stage.SCREENING, kernels).items():
            job.record(kernel, reading, None)
        reserves = tuple((entries[k], job.screened_us[k]) for k in job.reserves(job.finalists()))
        return {k.config["us"]: r for k, r in measure(Stage.FINAL, job.finalists(), reserves).items()}

    return sweep


def winner(final):
    return min(final, key=lambda us: final[us].latency_us)


@pytest.mark.parametrize("slow_samples", [0, 10, 20, 30])
def test_the_best_kernel_wins_even_if_it_was_screened_while_the_clock_was_low(sweep, slow_samples):
    for seed in range(8):
        final = sweep(lambda sample: 1 / 0.7 if sample <= slow_samples else 1, seed)
        assert winner(final) == 2000, seed
        assert slow_samples or list(final) == [2000]


def test_a_final_that_was_disturbed_is_timed_again_with_the_kernels_that_it_may_have_cost(sweep):
    for seed in range(8):
        noise = random.Random(seed)
        final = sweep(lambda sample, noise=noise: noise.uniform(1, 1.9) if sample < 60 else 1, seed)
        assert (winner(final), final[2000].latency_us) == (2000, 2000), seed


def test_a_machine_that_stays_busy_gets_three_attempts_and_keeps_its_noise(sweep):
    noise, taken = random.Random(0), []
    final = sweep(lambda sample: taken.append(sample) or noise.choice((1, 1.3, 1.9, 2.6)), 0)
    assert all(reading.noise > NOISY and len(reading.samples_us) == 11 for reading in final.values())
    assert len(taken) > 3 * 11 * len(final)


def test_a_launch_that_is_slow_after_each_pause_is_not_taken_for_one_that_looks_answers_up():
    paused = []
    device = Scripted(lambda sample: 5 if paused and paused.pop() else 1)
    bench = Bench(
        Arena(PROBLEM, DEVICE, device.arrays, None, 0), device, protocol.protocol_for("burst", "cpu")
    )
    timed = bench.start(device, Artifact(Config(us=2000), CPU, PROBLEM.spec, None, {}), 1, draw=0)
    assert [paused.append(True) for _ in bench.check_for_memo(timed)] == [None]
