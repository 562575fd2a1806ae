"""The timing method, against a scripted clock."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.engine.measure.scripted import Scripted
from workbench import Problem
from workbench.engine.measure import bench, protocol, session
from workbench.engine.measure.arena import operand_sets
from workbench.engine.measure.timing_worker import Measured, TimingRequest
from workbench.model.architecture import CPU, architecture
from workbench.model.reading import Stage
from workbench.toolchains.devices import cpu_device, describe_gpu

PROBLEM = Problem(256, 256, 256, "fp32")
H100 = replace(cpu_device(), kind="gpu", l2_bytes=50 * 2**20, last_level_bytes=50 * 2**20)


@pytest.fixture
def measure(monkeypatch):
    def measure(latencies_us, stage, arch=CPU, seed=0):
        scripted = Scripted()
        monkeypatch.setattr(session, "timer_for", lambda device: scripted)
        entries = scripted.entries(latencies_us, PROBLEM.spec, arch)
        messages = session.Session(cpu_device(), protocol.protocol_for("burst", "cpu")).measure(
            TimingRequest(PROBLEM, stage, entries, {}, seed, seed, 60)
        )
        readings = {i: r for m in messages if isinstance(m, Measured) for i, r in m.readings.items()}
        log = [(us, rest_us / launches) for us, launches, rest_us in scripted.log]
        return [readings[i] for i in range(len(entries))], log

    return measure


def test_hopeless_kernels_get_three_samples_and_hopeful_ones_more(measure):
    readings, log = measure([1000, 1100, 5000], Stage.SCREENING)
    assert [len(reading.samples_us) for reading in readings] == [7, 7, 3]
    assert [reading.latency_us for reading in readings] == [1000, 1100, 5000]
    assert log[-1] == (5000, 1000)  # It rests for as long as the fastest kernel works.


def test_a_long_first_replay_is_one_of_the_screening_samples(measure, monkeypatch):
    burst = replace(
        protocol.protocol_for("burst", "cpu"), long_replay_us=3000 * operand_sets(PROBLEM, cpu_device())[0]
    )
    monkeypatch.setattr(protocol, "protocol_for", lambda *_: burst)
    readings, log = measure([1000, 2000, 5000], Stage.SCREENING)
    assert [len(reading.samples_us) for reading in readings] == [7, 3, 3]
    assert [log.count((us, 1000)) for us in (2000, 5000)] == [3, 2]


def test_finalists_alternate_in_an_order_that_the_seed_shuffles(measure):
    rounds = protocol.protocol_for("burst", "cpu").final_rounds
    orders = [
        [us for us, rest in measure([900, 901, 902], Stage.FINAL, seed=seed)[1] if rest] for seed in (0, 1)
    ]
    turns = [tuple(orders[0][i : i + 3]) for i in range(0, len(orders[0]), 3)]
    assert [sorted(turn) for turn in turns] == [[900, 901, 902]] * rounds
    assert len(set(turns)) > 1
    assert orders[0] != orders[1]


def test_the_seed_draws_where_the_operands_start(measure, monkeypatch):
    pages = []
    bind = Scripted.bind

    def watched(self, artifact, operands):
        pages[-1].add(operands.a.ctypes.data % 2**21)
        return bind(self, artifact, operands)

    monkeypatch.setattr(Scripted, "bind", watched)
    for seed in (0, 0, 1, 2):
        pages.append(set())
        measure([900], Stage.SCREENING, seed=seed)
    assert pages[0] == pages[1]
    assert len({min(each) for each in pages}) == 3


def test_a_reshuffle_of_the_weights_is_timed_apart_from_the_kernel(measure, monkeypatch):
    bind = Scripted.bind

    def with_preparation(self, artifact, operands):
        launch = bind(self, artifact, operands)
        launch.prepare = lambda: setattr(self, "last_us", 7000)
        return launch

    assert measure([900], Stage.FINAL)[0][0].prepare_us is None
    monkeypatch.setattr(Scripted, "bind", with_preparation)
    (reading,), _ = measure([900], Stage.FINAL)
    assert (reading.latency_us, reading.prepare_us) == (900, 7000)


def test_a_speed_above_the_peak_is_a_fault(measure, monkeypatch):
    monkeypatch.setattr(bench, "_MAX_LAUNCHES", 8)
    (reading,), _ = measure([0.01], Stage.SCREENING, architecture("sm_90"))
    assert reading.status == "failed"
    assert "above the hardware's peak" in reading.reason
    assert reading.latency_us is None


@pytest.mark.parametrize("shape", [(256, 256, 256), (16, 4096, 4096), (1, 4096, 14336), (4096, 4096, 4096)])
def test_twice_the_l2_passes_between_two_uses_of_an_operand(shape):
    problem = Problem(*shape, "bf16")
    sets, cache = operand_sets(problem, H100)
    assert cache == "cold"
    assert (sets - 1) * (problem.input_bytes + problem.output_bytes) >= 2 * H100.l2_bytes


def test_a_problem_too_small_to_rotate_is_called_warm():
    assert operand_sets(Problem(64, 64, 64, "bf16"), H100) == (512, "warm")


def test_an_rdna_device_counts_its_physical_cus():
    class Properties:
        name, gcnArchName, multi_processor_count = "Radeon 8060S", "gfx1151:xnack-", 20
        total_memory, L2_cache_size, uuid = 2**35, 2**21, "1234"

    device = describe_gpu(Properties(), 1, "ROCm 7.1")
    assert (device.arch, device.cu_count, device.driver, device.index) == ("gfx1151", 40, "ROCm 7.1", 1)


@pytest.mark.parametrize(
    ("arch", "l2_mib", "rotated_mib", "cache"),
    [
        ("gfx942", 4, 512, "cold"),
        ("gfx1100", 6, 192, "cold"),
        ("gfx1151", 2, 64, "cold"),
        ("gfx1201", 8, 128, "cold"),
        ("gfx1150", 2, 4, "cold"),
        ("gfx1103", 2, 4, "unknown"),
        ("gfx90a", 8, 16, "cold"),
        ("gfx1030", 4, 8, "unknown"),
    ],
)
def test_cold_counts_the_infinity_cache_and_is_not_claimed_where_its_size_is_unknown(
    arch, l2_mib, rotated_mib, cache
):
    reported = {"name": "", "multi_processor_count": 8, "total_memory": 2**36, "uuid": ""}
    device = describe_gpu(
        SimpleNamespace(gcnArchName=arch, L2_cache_size=l2_mib << 20, **reported), 0, "ROCm 7.0"
    )
    problem = Problem(16, 1024, 1024, "bf16")
    sets, found = operand_sets(problem, device)
    assert found == cache
    assert (sets - 1) * (problem.input_bytes + problem.output_bytes) / 2**20 == pytest.approx(
        rotated_mib, abs=2.1
    )


def test_a_cpus_operands_are_warm_while_they_fit_its_l3():
    cpu = replace(cpu_device(), l2_bytes=2**20, last_level_bytes=32 * 2**20)
    caches = [operand_sets(Problem(size, size, size, "fp32"), cpu)[1] for size in (512, 4096)]
    assert caches == ["warm", "cold"]
