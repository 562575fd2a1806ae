"""A real Dask scheduler and worker processes on 127.0.0.1, which stand in for separate hosts.

Each worker has its own cache and locks, and neither it nor its children can open the driver's files.
"""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from tests.processes import wait_until

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
NO_MONITORING = {
    "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "60s",
    "DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES": "[]",
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
}

HIDE_FILES = """
import os, sys

def refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir", "sqlite3.connect") and not isinstance(arguments[0], int):
        path = os.path.abspath(os.fsdecode(arguments[0] or "."))
        if path.startswith({hidden!r}) and not path.startswith({visible!r}):
            raise FileNotFoundError(2, "Not on this host", path)

sys.addaudithook(refuse)
"""

NOT_INSTALLED = """raise ModuleNotFoundError("No module named 'workbench'", name="workbench")"""


def _first_on_the_path(folder):
    return {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}


class ClusterProcesses:
    def __init__(self, folder, hidden, preload):
        self.folder = folder
        self.workers = {}
        self._processes = []
        (folder / "host").mkdir()
        (folder / "host/sitecustomize.py").write_text(
            HIDE_FILES.format(hidden=str(hidden), visible=str(folder))
        )
        (folder / "host/only_on_workers.py").write_text(
            "ONE = 1\n\ndef jit(function):\n    return function\n"
        )
        (folder / "preload.py").write_text(preload)
        (folder / "bare/workbench").mkdir(parents=True)
        (folder / "bare/workbench/__init__.py").write_text(NOT_INSTALLED)
        self.without_workbench = _first_on_the_path(folder / "bare")

    def start(self):
        from distributed import Client

        contact = self.folder / "scheduler.json"
        self.scheduler = self._spawn(
            "scheduler", ["scheduler", "--port", "0", "--scheduler-file", contact], self.without_workbench
        )
        wait_until(lambda: self.scheduler.poll() or (contact.exists() and contact.read_text().endswith("}")))
        assert not self.scheduler.returncode, (self.folder / "scheduler.log").read_text()
        self.address = json.loads(contact.read_text())["address"]
        self.client = Client(self.address, set_as_default=False)

    def add(self, name, **environment):
        home = self.folder / name
        home.mkdir(exist_ok=True)
        own = {
            f"GEMM_WORKBENCH_{part}": str(home / part.lower()) for part in ("CACHE", "CONFIG", "LOCKS", "DB")
        }
        own |= _first_on_the_path(self.folder / "host")
        own |= {"HOST": name, "TMPDIR": str(home)}
        options = ["--no-nanny", "--nthreads", "1", "--name", name, "--memory-limit", "0"]
        options += [] if "PYTHONPATH" in environment else ["--preload", self.folder / "preload.py"]
        self.workers[name] = self._spawn(name, ["worker", self.address, *options], own | environment)

    def keep_only(self, *names):
        """Leaves exactly these workers in the cluster."""
        for name in set(self.workers) - set(names):
            self.kill(name)
        for name in set(names) - set(self.workers):
            wait_until(lambda name=name: name not in self.addresses())
            self.add(name)
        wait_until(lambda: set(self.addresses()) == set(names))

    def addresses(self):
        return {
            worker["name"]: address for address, worker in self.client.scheduler_info()["workers"].items()
        }

    def kill(self, name):
        self.workers[name].kill()
        self.workers.pop(name).wait()

    def close(self):
        if hasattr(self, "client"):
            self.client.close()
        for process in self._processes:
            process.kill()
            process.wait()

    def _spawn(self, name, arguments, environment):
        with (self.folder / f"{name}.log").open("a") as log:
            command = [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK]
            environment = os.environ | NO_MONITORING | environment
            process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        self._processes.append(process)
        return process


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, quick_sweeps):
    pytest.importorskip("distributed", reason="distributed is not installed")
    folder, hidden = tmp_path_factory.mktemp("cluster"), tmp_path_factory.getbasetemp()
    with closing(ClusterProcesses(folder, hidden, quick_sweeps)) as cluster:
        cluster.start()
        yield cluster
