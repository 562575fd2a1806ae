"""Several devices of one machine. CPU devices stand in for the GPUs, and all else is real."""

import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

import workbench
from workbench import InputError, WorkbenchError
from workbench.cli.main import run
from workbench.engine.jobs import Job, Kernel
from workbench.engine.measure import timing_worker
from workbench.engine.pool import contention, scheduler
from workbench.engine.pool.contention import DeviceLock
from workbench.engine.pool.slots import DeviceSlot, RunJob, SlotUpdate, WorkerLostError
from workbench.families.registry import builtin_family, load_family
from workbench.model.architecture import CPU
from workbench.model.config import Config
from workbench.model.errors import ToolchainError
from workbench.sweeps import hosts
from workbench.sweeps.hosts import list_devices
from workbench.sweeps.target import choose_target
from workbench.toolchains import devices
from workbench.toolchains.worker import Worker

pytestmark = pytest.mark.usefixtures("quick_sweeps")

# Each kernel leaves a mark with its process and problem, and waits until MEET processes have left one.
KERNEL = """
    import os, time
    from pathlib import Path
    import numpy as np

    DEVICE = "cpu"
    SPACE = {"variant": [0, 1]}

    def prepare(problem, operands, *, variant):
        marks = Path(os.environ["MARKS"])
        (marks / f"{os.getpid()}-{problem.M}").touch()
        while len({mark.name.split("-")[0] for mark in marks.iterdir()}) < int(os.environ.get("MEET", 0)):
            time.sleep(0.02)
        return lambda: np.matmul(operands.a, operands.b.T, out=operands.out)
"""
SHAPES = "8x32x32,16x32x32,24x32x32"


@pytest.fixture
def stand_ins(monkeypatch):
    def stand_ins(*differences):
        like = replace(devices.cpu_device(), name="Stand-in")
        found = [replace(like, index=i, uid=f"stand-in-{i}", **own) for i, own in enumerate(differences)]
        monkeypatch.setattr(devices, "survey_gpus", lambda: devices.GpuSurvey(tuple(found)))
        return found

    return stand_ins


@pytest.fixture
def marks(tmp_path, monkeypatch):
    (folder := tmp_path / "marks").mkdir()
    monkeypatch.setenv("MARKS", str(folder))
    return lambda: [mark.name.split("-") for mark in folder.iterdir()]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    (path := tmp_path_factory.mktemp("kernel") / "kernel.py").write_text("if True:" + KERNEL)
    return load_family(path)


@pytest.fixture
def sweep(kernel, db, marks):
    return lambda shapes=SHAPES: workbench.sweep(shapes, family=kernel, db=db, devices="all", progress=False)


def break_device(device, monkeypatch):
    start = timing_worker.TimingWorker.start

    def start_or_fail(self):
        if self.device == device:
            raise ToolchainError("it has fallen off the bus")
        start(self)

    monkeypatch.setattr(timing_worker.TimingWorker, "start", start_or_fail)


def test_devices_of_one_model_share_the_problems_and_none_is_split(stand_ins, sweep, marks, monkeypatch):
    stand_ins({}, {})
    monkeypatch.setenv("MEET", "2")
    results = sweep()

    assert results.passed
    assert len(results) == len(results.history().query("stage == 'screening'")) == 9
    assert sorted(int(m) for _, m in marks()) == [8, 16, 24]
    assert len({process for process, _ in marks()}) == 2


def test_each_model_of_device_measures_everything(stand_ins, write, db, marks, monkeypatch, capsys):
    stand_ins({}, {"name": "Another"}, {"name": "Older", "arch": "older"})
    monkeypatch.setattr(hosts, "architecture_of", lambda device: replace(CPU, name=device.arch))
    command = ["sweep", "--family", str(write("k.py", KERNEL)), "--problems", "8x8x8,9x8x8", "--db", str(db)]

    assert run([*command, "--devices", "0,1,2"]) == 0
    assert capsys.readouterr().out.partition("\n")[0].endswith(",device")
    assert workbench.open_results(db).df.groupby(["device", "arch"]).size().to_dict() == {
        ("Another", "cpu"): 6,
        ("Older", "older"): 6,
        ("Stand-in", "cpu"): 6,
    }


def test_a_problem_resumes_under_the_driver_that_began_it(stand_ins, sweep):
    stand_ins({"driver": "1"}, {"driver": "2"})
    first = sweep("8x32x32,16x32x32").df
    assert first.groupby("M")["driver"].agg(set).to_dict() == {8: {"1"}, 16: {"2"}}
    assert sweep("16x32x32,8x32x32").history()["run"].unique().tolist() == [1]


def test_work_avoids_a_device_that_is_taken_or_broken(stand_ins, sweep, marks, monkeypatch, capsys):
    taken, broken, _ = stand_ins({}, {}, {})
    break_device(broken, monkeypatch)
    with closing(DeviceLock(taken)) as lock:
        assert lock.try_acquire()
        assert len(sweep().df.query("status == 'ok'")) == 9
    assert len({process for process, _ in marks()}) == 1
    assert capsys.readouterr().err == "warning: going on without GPU 1: it has fallen off the bus\n"


def test_a_broken_device_with_no_twin_is_an_error_after_the_others_finish(stand_ins, sweep, db, monkeypatch):
    break_device(stand_ins({"name": "Broken"}, {})[0], monkeypatch)
    with pytest.raises(ToolchainError, match="fallen off the bus"):
        sweep("8x32x32")
    assert workbench.open_results(db).best(vendor=False)[["device", "stage"]].values.tolist() == [
        ["Stand-in", "final"]
    ]


def test_devices_share_one_compile_pool_and_every_kind_of_problem(stand_ins, write, db, kinds, monkeypatch):
    stand_ins({}, {})
    compiler = write("cc", f'#!/bin/sh\necho "$@" >> {db.parent}/calls\nexec cc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    space = {"pipeline": "pack_ab", "tile_m": 24, "tile_n": 64, "micro_n": 16}
    problems = [*kinds, *(replace(kinds[0], M=m) for m in (1, 2, 3))]

    rows = workbench.sweep(problems, space, family="cpu", db=db, devices=[0, 1], progress=False).df
    assert rows[["status", "stage"]].values.tolist() == [["ok", "final"]] * 2 * len(problems)
    assert (db.parent / "calls").read_text().count("-shared") == 4  # A batch needs no build of its own.


def test_choosing_devices(stand_ins):
    found = stand_ins({}, {}, {"arch": "sm_80", "kind": "gpu"}, {"arch": "sm_90", "kind": "gpu"})
    assert [each.device for each in list_devices()] == [*found, devices.cpu_device()]

    assert choose_target("cpu", None, False, devices=1).devices == [found[1]]
    assert choose_target("cpu", None, False, devices=" 1, 0,1").devices == found[:2]
    assert choose_target("vendor", "sm_90", False, devices="all").device == found[3]
    with pytest.raises(InputError, match="there is no GPU 4 here; accepted: all, or some of 0, 1, 2, 3"):
        choose_target("cpu", None, False, devices="0,4")
    with pytest.raises(InputError, match="names a GPU of sm_80, but this sweep runs hopper on sm_90"):
        choose_target("hopper", None, False, devices="2,3")
    for bad in ("", "-1", "0-3", "cuda:0", [], [0.5], True, "٣"):
        with pytest.raises(InputError, match="accepted: all, or GPUs' numbers"):
            choose_target("cpu", None, False, devices=bad)


def test_dask_is_needed_only_for_a_cluster(monkeypatch):
    script = "import sys, workbench; workbench.sweep; sys.exit('dask' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ToolchainError, match="a cluster needs Dask"):
        list_devices("127.0.0.1:1")


class FakePool:
    """Answers each job with `answer(command)`, and keeps the jobs of each exchange."""

    def __init__(self, slots, answer):
        self.slots, self.answer, self.batches = slots, answer, []

    def exchange(self, commands, wait_s):
        if jobs := [command for command in commands if isinstance(command, RunJob)]:
            self.batches.append([command.job.problem.M for command in jobs])
        return list(map(self.answer, jobs)) or list(map(SlotUpdate, self.slots))

    def close(self):
        return []


def schedule(workers, sizes, answer):
    """The M of the jobs in each exchange, and all the outcomes."""
    slots = [DeviceSlot.local(CPU, replace(devices.cpu_device(), uid=w), worker=w) for w in workers]
    problems = [workbench.Problem(m, 8, 8, "fp32") for m in sizes]
    kernel = Kernel(builtin_family("vendor"), Config(), problems[0].spec)
    jobs, pool, outcomes = [Job(problem, [kernel]) for problem in problems], FakePool(slots, answer), []
    running = scheduler.Scheduler({slots[0].setup: jobs}, slots, pool, warn=lambda text: None)
    assert running.run(lambda new: outcomes.extend(new.get(slots[0].setup, ()))) == "complete"
    return pool.batches, outcomes


def test_one_device_gets_every_job_at_once_and_several_get_the_largest_first():
    def finish(command):
        return SlotUpdate(command.slot, finished_jobs=[command.number])

    assert schedule([""], range(1, 8), finish)[0] == [[1, 2, 3, 4, 5, 6, 7]]
    assert schedule(["a", "b"], range(1, 8), finish)[0] == [[7, 6, 5, 4], [3, 2], [1]]


def test_a_problem_that_kills_every_worker_is_given_up():
    batches, (outcome,) = schedule(
        ["a"], [8], lambda job: SlotUpdate(job.slot, failure=WorkerLostError("gone"))
    )
    assert batches == [[8]] * 3
    assert (outcome.reading.status, "workers were lost" in outcome.reading.reason) == ("crashed", True)


def test_the_last_devices_failure_stops_the_sweep(stand_ins, db, monkeypatch):
    stand_ins({}, {})
    db.with_name("cache").write_text("a file in the way")
    monkeypatch.setenv("GEMM_WORKBENCH_CACHE", str(db.with_name("cache")))
    with pytest.raises(WorkbenchError, match="cannot write the build cache"):
        workbench.sweep(SHAPES, family="cpu", max_instances=1, db=db, devices="all", progress=False)


def test_other_processes_on_a_gpu_are_reported_once(monkeypatch):
    """With stand-ins for NVML's answers."""
    unseen = 2**22 + 1  # Above Linux's largest.
    listed, used = [os.getpid()], [3 * 2**30]
    monkeypatch.setattr(devices, "gpu_process_ids", lambda uid: listed)
    monkeypatch.setattr(devices, "gpu_used_bytes", lambda uid: used[0])
    monkeypatch.setattr(contention, "_INTERVAL_S", 0)
    gpu = replace(devices.cpu_device(), kind="gpu", index=3)

    watch = contention.ContentionWatch(gpu)
    assert watch.warnings() == []
    listed.append(unseen)  # As our own worker looks from inside a container.
    assert watch.warnings() == []
    assert f"GPU 3 (pid {unseen})" in contention.ContentionWatch(gpu).warnings()[0]
    with closing(Worker()) as ours:
        ours.submit(os.getpid)
        listed.append(ours.connection.recv().value)
        assert f"GPU 3 (pid {unseen})" in watch.warnings()[0]
        assert watch.warnings() == []

    listed.clear()
    assert "3.0 GiB are taken" in contention.ContentionWatch(gpu).warnings()[0]
    used[0] = 2**29
    assert contention.ContentionWatch(gpu).warnings() == []
