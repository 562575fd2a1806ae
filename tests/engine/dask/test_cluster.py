"""Sweeps through a real scheduler. The workers' devices are CPUs."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing

import pandas as pd
import psutil
import pytest

import workbench
from tests.processes import is_gone, wait_until
from workbench import InputError, WorkbenchError
from workbench.cli.main import run
from workbench.engine.dask import cluster_pool, connection
from workbench.engine.jobs import Settings
from workbench.engine.pool import scheduler
from workbench.families.registry import builtin_family, missing_toolchain
from workbench.model.architecture import Device, architecture
from workbench.model.problem import problem_of
from workbench.results.results import Results
from workbench.sweeps.hosts import list_devices
from workbench.sweeps.plan import plan_sweep
from workbench.sweeps.run import Controls, Execution
from workbench.sweeps.target import choose_target
from workbench.toolchains.devices import GpuSurvey

# Through files in a shared folder, the tests see what the workers ran, and hold a kernel at a known point.
KERNEL = """
    import os, time
    from pathlib import Path
    import numpy as np

    DEVICE = "cpu"
    SPACE = {{"variant": [0, 1, 2, 3]}}
    SHARED = Path({shared!r})
    seen = set()

    def prepare(problem, operands, *, variant):
        host = os.environ["HOST"]
        seen.add((problem.M, variant))
        (SHARED / f"ran-{{host}}-{{problem.M}}").touch()
        if (SHARED / f"hold-{{host}}").exists() and len(seen) > 2:
            (SHARED / f"held-{{host}}").touch()
            time.sleep(600)
        while (SHARED / "meet").exists() and not all(any(SHARED.glob(f"ran-{{h}}-*")) for h in "ab"):
            time.sleep(0.02)
        return lambda: np.matmul(operands.a, operands.b.T, out=operands.out)
"""
LAPTOP = """
import sys
sys.modules.update(dict.fromkeys(["torch", "triton", "cuda", "nvidia", "pynvml"]))
from workbench.sweeps.sweep import choose_target, describe, plan_sweep, sweep

client, db = sys.argv[1:]
space = dict(pipeline="cooperative", tile_m=128, tile_n=128, split_k=1, cluster_m=1, swap_ab=False)
print(describe(plan_sweep("512x512x512", space, choose_target(None, None, False, client=client))))
sweep("512x512x512", space, client=client, db=db, compile_only=True)
"""
EXPIRE_LEASES = """
from workbench.engine.dask.cluster_pool import _agents
for agent in list(_agents.values()):
    agent.polled_at -= seconds
"""
SHAPES = [(m, 32, 32) for m in (8, 16, 24, 32, 40)]
CELL = ["M", "kernel"]


@pytest.fixture
def shared(cluster, tmp_path):
    (folder := cluster.folder / tmp_path.name).mkdir()
    return folder


@pytest.fixture
def kernel(write, shared):
    return write("kernel.py", KERNEL.format(shared=str(shared)))


def execute(target, db, problems=SHAPES, on_progress=lambda progress: None, stop_reason=lambda: None):
    """As the panel does."""
    plan = plan_sweep(problems, None, target)
    execution = Execution(plan, Settings(target.arch, target.device, kernel_timeout_s=500), db, fresh=False)
    return Results(db, execution.run(Controls(on_progress, stop_reason)))


def screenings(results):
    return results.history().query("stage == 'screening'")


def timing_workers(process):
    return psutil.Process(process.pid).children(recursive=True)


def test_the_workers_cannot_see_the_drivers_files(cluster, kernel):
    cluster.keep_only("a", "b")
    read = [sys.executable, "-c", f"open({str(kernel)!r})"]
    children = cluster.client.run(subprocess.run, read, capture_output=True, text=True)
    assert ["Not on this host" in child.stderr for child in children.values()] == [True, True]


def test_two_workers_share_the_problems_and_a_rerun_repeats_nothing(cluster, kernel, shared, db):
    cluster.keep_only("a", "b")
    (shared / "meet").touch()
    results = workbench.sweep(SHAPES, family=kernel, db=db, client=cluster.client, progress=False)

    assert results.passed
    assert len(results) == len(screenings(results)) == 5 * 5
    assert results.best(vendor=False)["stage"].tolist() == ["final"] * 5
    ran = [path.name.split("-")[1:] for path in shared.glob("ran-*")]
    assert sorted(int(m) for _, m in ran) == [8, 16, 24, 32, 40]
    assert {host for host, _ in ran} == {"a", "b"}
    assert not list(cluster.folder.glob("*/db"))

    # A cluster's rows are the same measurements as this machine's, if device and compilers are.
    for client in (cluster.address, None):
        again = workbench.sweep(SHAPES, family=kernel, db=db, client=client, progress=False)
        assert again.history()["run"].unique().tolist() == [1]
    assert [each.worker for each in list_devices(cluster.address)[-2:]] == sorted(
        cluster.addresses().values()
    )


def test_a_kernels_files_travel_from_a_machine_that_cannot_import_it(cluster, write, db):
    cluster.keep_only("a", "b")
    write("project/lib/eager.py", "import only_on_workers\nSCALE = only_on_workers.ONE")
    write("project/kernels/parts/lazy.py", "SCALE = 2")
    write("project/kernels/half.txt", "0.5")
    kernel = write(
        "project/kernels/mine.py",
        """
        import sys
        from pathlib import Path
        from only_on_workers import ONE, jit

        HERE = Path(__file__).parent
        sys.path.insert(0, str(HERE.parent / "lib"))
        import eager

        DEVICE = "cpu"
        SOURCES = [path.name for path in HERE.glob("*.txt")]
        SPACE = {"variant": [ONE, ONE + 1]}
        HALF = float((HERE / "half.txt").read_text())

        @jit
        def gemm(a, b, out, *, variant):
            from parts import lazy
            out[...] = a @ b.T * (eager.SCALE * lazy.SCALE * HALF)
        """,
    )
    with pytest.raises(InputError, match="only_on_workers"):
        choose_target(kernel, None, False)
    target = choose_target(kernel, None, False, client=cluster.address)
    kernel.parents[1].rename(kernel.parents[2] / "gone")

    rows = execute(target, db, "16x24x32").df
    assert rows.set_index("kernel")["status"].to_dict() == dict.fromkeys(
        ["mine_variant=1", "mine_variant=2", "vendor"], "ok"
    )


def test_a_driver_with_no_compiler_uses_the_workers(cluster, write, db, tmp_path, monkeypatch, capsys):
    cluster.keep_only("a", "b")
    monkeypatch.setenv("CC", "no-such-cc")
    space = write("space.json", '{"pipeline": "pack_ab", "tile_m": [24, 48], "tile_n": 64, "micro_n": 16}')
    command = ["sweep", str(space), "--family", "cpu", "--problems", "32x32x32,48x32x32", "--db", str(db)]
    assert run(command) == 2
    for options, statuses in ((["--compile-only"], ["compiled"] * 4), ([], ["ok"] * 6)):
        assert (
            run([*command, "--scheduler", cluster.address, "--csv", str(tmp_path / "r.csv"), *options]) == 0
        )
        assert pd.read_csv(tmp_path / "r.csv")["status"].tolist() == statuses
    assert "2 x CPU" in capsys.readouterr().err

    assert run(["doctor", "--scheduler", cluster.address]) == 0
    assert len(re.findall(r"family cpu +runs fp32", capsys.readouterr().out)) == 2


def test_every_kind_of_problem_runs_on_the_workers(cluster, kinds, db):
    cluster.keep_only("a", "b")
    rows = workbench.sweep(kinds, family="vendor", db=db, client=cluster.client, progress=False).df
    assert rows["status"].tolist() == ["ok"] * len(kinds)
    assert set(map(problem_of, rows.to_dict("records"))) == set(kinds)


def test_a_bare_laptop_plans_for_the_workers_gpu(cluster, db):
    """The worker only claims to have an H100, so the sweep is planned for it and then only compiled."""
    if missing := missing_toolchain(builtin_family("hopper"), architecture("sm_90")):
        pytest.skip(missing)
    cluster.keep_only("a", "b")
    h100 = Device("gpu", "Stand-in H100", "sm_90", 132, "580", 80 * 2**30, 50 * 2**20, uid="stand-in")
    claim = "import workbench.toolchains.devices as d; d.real, d.survey_gpus = d.survey_gpus, lambda: survey"
    worker = [cluster.addresses()["b"]]
    cluster.client.run(exec, claim, {"survey": GpuSurvey((h100,))}, workers=worker)
    try:
        done = subprocess.run(
            [sys.executable, "-c", LAPTOP, cluster.address, db], capture_output=True, text=True
        )
    finally:
        cluster.client.run(
            exec, "import workbench.toolchains.devices as d; d.survey_gpus = d.real", {}, workers=worker
        )

    assert done.returncode == 0, done.stderr
    assert done.stdout == f"hopper: 1 kernel x 1 problem on {h100}, through {cluster.address}\n"
    (row,) = workbench.open_results(db).df.itertuples()
    assert (row.status, row.arch, row.compiler.split()[0]) == ("compiled", "sm_90", "NVRTC")


def test_cancel_keeps_the_rows_and_ends_a_hung_kernel(cluster, kernel, shared, db):
    cluster.keep_only("a", "b")
    for name in ("meet", "hold-a", "hold-b"):
        (shared / name).touch()
    seen, running = [], []

    def stop_reason():
        if seen[-1] < 2 * 3 or len(list(shared.glob("held-*"))) < 2:  # The baseline and two kernels on each.
            return None
        running.extend(child for worker in cluster.workers.values() for child in timing_workers(worker))
        return "cancelled"

    target = choose_target(kernel, None, False, client=cluster.client)
    results = execute(target, db, on_progress=lambda p: seen.append(p.done), stop_reason=stop_reason)

    assert "Partial (cancelled): 6 of 25 cells" in repr(results)
    assert running
    wait_until(lambda: all(map(is_gone, running)))


def test_workers_free_their_devices_when_the_driver_is_killed(cluster, kernel, shared, db):
    cluster.keep_only("a", "b")
    (shared / "hold-a").touch()
    (shared / "hold-b").touch()
    script = (
        "import sys, workbench;"
        "workbench.sweep('8x8x8', family=sys.argv[1], db=sys.argv[2], client=sys.argv[3], progress=False)"
    )
    driver = subprocess.Popen([sys.executable, "-c", script, kernel, db, cluster.address])
    try:
        wait_until(lambda: any(shared.glob("held-*")))
        running = [child for worker in cluster.workers.values() for child in timing_workers(worker)]
    finally:
        driver.kill()
        driver.wait()
    assert running

    def freed_once_the_lease_is_over():
        cluster.client.run(exec, EXPIRE_LEASES, {"seconds": cluster_pool.LEASE_S})
        return all(map(is_gone, running))

    wait_until(freed_once_the_lease_is_over)


def test_bad_input_is_refused_in_one_line(cluster, write, db, monkeypatch, capsys):
    cluster.keep_only("a", "b")

    def refusal(*options):
        assert run(["sweep", "--problems", "8x8x8", "--db", str(db), *options]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    remote = ["--scheduler", cluster.address]
    assert "there is no GPU 99 on the cluster" in refusal(*remote, "--devices", "99")
    absent = write("k.py", "DEVICE = 'cpu'\nimport nowhere")
    assert "line 2: ModuleNotFoundError" in refusal(*remote, "--family", str(absent))
    assert "accepted: an address" in refusal("--scheduler", "tcp://127.0.0.1:port")
    with monkeypatch.context() as patch, closing(socket.socket()) as unused:
        patch.setattr(connection, "CONNECT_TIMEOUT_S", 0.3)
        unused.bind(("127.0.0.1", 0))
        assert "no Dask scheduler answers" in refusal("--scheduler", "{}:{}".format(*unused.getsockname()))
    with pytest.raises(InputError, match="accepted: a Dask Client"):
        workbench.sweep("8x8x8", db=db, client=8786)
    theirs = connection.RELEASE
    monkeypatch.setattr(connection, "RELEASE", "0.0.1")
    assert f"it runs gemm-workbench {theirs}, and this is 0.0.1: install the same there" in refusal(*remote)
    assert not db.exists()


def test_a_worker_with_no_workbench_or_an_earlier_release_is_left_out(cluster):
    cluster.add("bare", **cluster.without_workbench)
    cluster.keep_only("a", "b", "bare")
    target = choose_target("cpu", None, False, client=cluster.client)
    assert len(target.devices) == 2
    assert f"Not using worker {cluster.addresses()['bare']}: install gemm-workbench there" in target.note

    # Release 0.1 has a package `engine`, but not the module in it that today's calls name.
    (cluster.folder / "bare/workbench/__init__.py").write_text("")
    (cluster.folder / "bare/workbench/engine").mkdir()
    (cluster.folder / "bare/workbench/engine/__init__.py").touch()
    target = choose_target("cpu", None, False, client=cluster.client)
    assert len(target.devices) == 2
    assert f"it runs another release of gemm-workbench, and this is {connection.RELEASE}" in target.note


def test_a_killed_worker_loses_no_row_and_doubles_none(cluster, kernel, shared, db):
    cluster.keep_only("a", "b")
    (shared / "meet").touch()
    (shared / "hold-a").touch()
    before, orphans, last = [], [], []

    def kill_in_mid_problem(progress):
        last[:] = [progress]
        if not orphans and (shared / "held-a").exists():
            own = [int(path.name.split("-")[2]) for path in shared.glob("ran-a-*")]
            stored = screenings(Results(db, progress.run))
            stored = stored[stored["M"].isin(own) & (stored["family"] != "vendor")]
            if len(stored) == 2:
                before.append(stored)
                orphans.extend(timing_workers(cluster.workers["a"]))
                cluster.kill("a")

    results = execute(
        choose_target(kernel, None, False, client=cluster.client), db, on_progress=kill_in_mid_problem
    )

    assert results.passed
    assert len(screenings(results).drop_duplicates(CELL)) == len(screenings(results)) == 25
    assert len(before[0].merge(screenings(results), on=[*CELL, "latency_us", "time"])) == 2
    finals = results.history().query("stage == 'final'")
    assert not finals.duplicated(CELL).any()
    assert finals.query("family == 'vendor'")["M"].nunique() == 5
    assert (last[0].done, last[0].cells) == (25, 25)
    assert "going on without the CPU of tcp://127.0.0.1" in str(last[0])
    wait_until(lambda: all(map(is_gone, orphans)))


def test_a_worker_that_joins_takes_over_from_the_last_one(cluster, kernel, shared, db):
    cluster.keep_only("b")
    (shared / "hold-b").touch()
    states = set()

    def replace_the_worker(progress):
        states.add(progress.state)
        if (shared / "held-b").exists() and "b" in cluster.workers:
            cluster.kill("b")
        if progress.waiting_for_worker and "c" not in cluster.workers:
            cluster.add("c")

    target = choose_target(kernel, None, False, client=cluster.client)
    results = execute(target, db, SHAPES[:2], on_progress=replace_the_worker)

    assert results.passed
    assert len(screenings(results)) == len(results) == 10
    assert "waiting for a worker to join the cluster" in states


def test_a_frozen_cluster_stops_the_sweep_with_its_rows_stored(cluster, kernel, shared, db, monkeypatch):
    cluster.keep_only("c")
    (shared / "hold-c").touch()
    target = choose_target(kernel, None, False, client=cluster.client)

    def freeze(progress):
        if progress.done == 3 and scheduler.WORKER_WAIT_S > 1:
            monkeypatch.setattr(scheduler, "WORKER_WAIT_S", 0.2)
            monkeypatch.setattr(cluster_pool, "LEASE_S", 0.5)
            os.kill(cluster.workers["c"].pid, signal.SIGSTOP)

    with pytest.raises(WorkbenchError, match=r"has had no worker for CPU.*the same sweep resumes"):
        execute(target, db, SHAPES[:1], on_progress=freeze)
    assert "Partial (stopped by an error): 3 of 5 cells" in repr(workbench.open_results(db, run="last"))

    cluster.keep_only()
    monkeypatch.setattr("workbench.sweeps.hosts.FIRST_WORKER_S", 0)
    with pytest.raises(InputError, match="has no workers"):
        workbench.sweep("8x8x8", db=db, client=cluster.client)
