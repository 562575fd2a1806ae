"""Stopping loses no row and leaves no worker; starting again repeats nothing."""

import resource
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest

import workbench
from tests.processes import is_gone, wait_until
from workbench.engine.jobs import Settings
from workbench.engine.pool.contention import DeviceLock
from workbench.families.registry import load_family
from workbench.model.cancelling import Cancelled, cancelled_when
from workbench.sweeps.plan import plan_sweep
from workbench.sweeps.run import Controls, Execution
from workbench.sweeps.sweep import ProgressBar
from workbench.sweeps.target import choose_target
from workbench.toolchains.devices import cpu_device

pytestmark = pytest.mark.usefixtures("quick_sweeps")

KERNEL = """
    import ctypes, os
    import numpy as np

    DEVICE = "cpu"
    SPACE = {"variant": [0, 1, 2, 3, 4, 5]}
    seen = set()

    def gemm(a, b, out, *, variant):
        seen.add(variant)
        if len(seen) > int(os.environ.get("HANG_AFTER", 99)):
            ctypes.PyDLL(None).sleep(600)
        np.matmul(a, b.T, out=out)
"""
LOADED = {}
"""Families by their file's text. Loading one starts a process."""


@pytest.fixture
def kernel(write):
    return write("kernel.py", KERNEL)


def loaded(kernel):
    if (text := kernel.read_text()) not in LOADED:
        LOADED[text] = load_family(kernel)
    return LOADED[text]


def sweep(kernel, db, space=None, problems="64x64x64", **options):
    return workbench.sweep(problems, space, family=loaded(kernel), db=db, progress=False, **options)


def new_readings(results, stage="screening"):
    readings = results.history()
    return readings[(readings["run"] == results.run) & (readings["stage"] == stage)]


@pytest.fixture
def start(quick_sweeps):
    """Starts the command line's sweep in a process of its own."""

    def start(kernel, db, problems="64x64x64", **options):
        command = [sys.executable, "-c", f"{quick_sweeps}\nimport workbench.__main__", "sweep"]
        command += ["--problems", problems, "--family", kernel, "--db", db]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)

    return start


def stored_rows(db):
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{db}?mode=ro", uri=True)) as sql:
        return sql.execute("SELECT count(*) FROM readings").fetchone()[0]
    return 0


@pytest.mark.parametrize(
    ("stop", "status", "outcome"), [(signal.SIGKILL, -9, "unfinished"), (signal.SIGINT, 130, "interrupted")]
)
def test_a_stopped_sweep_keeps_its_rows_and_leaves_no_worker(
    start, kernel, db, monkeypatch, stop, status, outcome
):
    with monkeypatch.context() as patch:
        patch.setenv("HANG_AFTER", "3")
        driver = start(kernel, db, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    try:
        wait_until(lambda: stored_rows(db) == 4)
        workers = psutil.Process(driver.pid).children(recursive=True)
    finally:
        driver.send_signal(stop)
    _, errors = driver.communicate(timeout=60)

    assert driver.returncode == status
    assert "Traceback" not in errors
    assert workers
    wait_until(lambda: all(map(is_gone, workers)))
    stopped = workbench.open_results(db, run="last")
    assert f"Partial ({outcome}): 4 of 7 cells" in repr(stopped)
    assert "Provisional" in repr(stopped)

    resumed = sweep(kernel, db)
    assert len(new_readings(resumed)) == 3
    assert set(new_readings(resumed)["kernel"]).isdisjoint(stopped.df["kernel"])
    assert resumed.passed


def test_widening_runs_only_new_cells_and_fresh_keeps_the_old(kernel, db):
    sweep(kernel, db, {"variant": [0, 1]})
    assert sweep(kernel, db, {"variant": [0, 1]}).history()["run"].unique().tolist() == [1]
    wider = sweep(kernel, db, {"variant": [0, 1, 2]})
    assert new_readings(wider)["variant"].tolist() == [2]
    assert len(wider) == 4

    before = len(workbench.open_results(db).history())
    fresh = sweep(kernel, db, {"variant": [0]}, fresh=True)
    assert len(new_readings(fresh)) == 2
    assert len(workbench.open_results(db).history()) == before + len(fresh.history())


def test_another_source_or_mode_is_another_measurement(kernel, db):
    sweep(kernel, db, {"variant": [0, 1]})
    kernel.write_text(kernel.read_text() + "# edited\n")
    assert new_readings(sweep(kernel, db, {"variant": 0}))["family"].tolist() == ["kernel.py"]
    assert workbench.open_results(db).best(vendor=False)["variant"].tolist() == [0]

    good = kernel.read_text()
    for text in (good + "    out[0, 0] = 99\n", good):  # Undoing an edit brings the earlier readings back.
        kernel.write_text(text)
        assert len(new_readings(sweep(kernel, db, {"variant": 0}))) == (text != good)
        assert workbench.open_results(db).passed == (text == good)
    assert len(new_readings(sweep(kernel, db, {"variant": 0}, mode="sustained"))) == 2


def test_the_time_budget_ends_even_a_hung_kernel(kernel, db, monkeypatch):
    monkeypatch.setenv("HANG_AFTER", "0")
    results = sweep(kernel, db, time_budget_s=4, kernel_timeout_s=500)
    assert "Partial (out of time)" in repr(results)
    assert not results.passed
    assert not [
        child
        for child in psutil.Process().children()
        if "workbench.toolchains.worker" in " ".join(child.cmdline())
    ]


def test_a_sweep_waits_while_another_holds_the_device(kernel, db):
    with closing(DeviceLock(cpu_device())) as lock:
        assert lock.try_acquire()
        assert len(sweep(kernel, db, time_budget_s=4)) == 0
    assert sweep(kernel, db).passed


def test_waiting_for_a_device_can_be_cancelled_in_a_sweep_and_outside_one(kernel, db):
    waits = []
    with closing(DeviceLock(cpu_device())) as taken, closing(DeviceLock(cpu_device())) as lock:
        taken.acquire(lambda: waits.append("taken"))
        with cancelled_when(lambda: bool(waits)):
            with pytest.raises(Cancelled):
                lock.acquire(lambda: waits.append("lock"))
            with pytest.raises(Cancelled):
                sweep(kernel, db)
    assert (waits, workbench.open_results(db).runs["outcome"].tolist()) == (["lock"], ["cancelled"])


def test_two_sweeps_can_write_one_new_store(start, kernel, db, tmp_path, monkeypatch):
    drivers = []
    for size in (32, 48):
        monkeypatch.setenv("GEMM_WORKBENCH_LOCKS", str(tmp_path / str(size)))  # As on two hosts.
        drivers.append(start(kernel, db, f"{size}x64x64,{size}x32x64"))
    for driver in drivers:
        assert driver.communicate(timeout=120)
        assert driver.returncode == 0
    assert workbench.open_results(db).df["status"].tolist() == ["ok"] * 28


def test_a_full_disk_stops_the_sweep_cleanly(start, kernel, db, monkeypatch):
    # Python 3.11 would keep a .pyc that the limit cut short.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    sweep(kernel, db, {"variant": 0})
    with closing(sqlite3.connect(db)) as sql:
        sql.execute("VACUUM")  # Free pages would make room.
    limit = db.stat().st_size + 8192
    shapes = ",".join(f"{m}x16x16" for m in range(1, 13))
    driver = start(
        kernel, db, shapes, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    _, errors = driver.communicate(timeout=120)

    assert driver.returncode == 2
    assert "if the disk is full" in errors.splitlines()[-1]
    assert "Traceback" not in errors
    kept = workbench.open_results(db, run="last")
    assert 0 < len(kept) < 12 * 7
    assert len(new_readings(sweep(kernel, db, problems=shapes))) == 12 * 7 - len(kept)


def execution(kernel, db, fresh=False):
    target = choose_target(loaded(kernel), None, compile_only=False)
    return Execution(plan_sweep("64x64x64", None, target), Settings(target.arch, target.device), db, fresh)


@pytest.mark.parametrize("fresh", [False, True])
def test_the_second_of_two_identical_sweeps_resumes_from_the_first(kernel, db, fresh):
    first, second = execution(kernel, db), execution(kernel, db, fresh)
    second_has_begun, futures = threading.Event(), []

    def start_second(progress):
        if not futures:
            futures.append(pool.submit(second.run, Controls(lambda _: second_has_begun.set())))
            assert second_has_begun.wait(60)

    with ThreadPoolExecutor(1) as pool:
        first.run(Controls(start_second))
        results = workbench.open_results(db, run=futures[0].result(120))
    assert results.passed
    assert len(new_readings(results)) == 7 * fresh


def test_a_waiting_sweep_can_be_stopped_and_outlives_a_killed_one(start, kernel, db, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("HANG_AFTER", "3")
        first = start(kernel, db)
    try:
        wait_until(lambda: stored_rows(db) == 4)
        late = sweep(kernel, db, time_budget_s=0.001)
        assert "Partial (out of time): 4 of 7 cells" in repr(late)
        bar, answers = ProgressBar(), iter([None, None, "cancelled"])
        cancelled = execution(kernel, db).run(Controls(bar, answers.__next__))
        bar.close()
        assert workbench.open_results(db).runs.at[cancelled, "outcome"] == "cancelled"
        assert capsys.readouterr().err.count("waiting for another sweep") == 1
        number = execution(kernel, db).run(Controls(lambda progress: first.kill()))
    finally:
        first.kill()
        first.communicate()
    assert len(new_readings(workbench.open_results(db, run=number))) == 3


def test_sweeps_on_other_devices_do_not_wait_for_each_other(kernel, db, monkeypatch):
    first, reported = execution(kernel, db), []
    monkeypatch.setattr("workbench.engine.pool.slots.machine_id", lambda: "another")
    second = execution(kernel, db)

    def run_second(progress):
        if not reported:
            watch = Controls(lambda own: reported.append(own.run), lambda: "cancelled" if reported else None)
            second.run(watch)

    first.run(Controls(run_second, lambda: "cancelled"))
    assert reported[0] == 2  # A sweep that waits has no number yet.
