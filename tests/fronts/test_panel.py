"""The panel's behaviour, driven from Python. test_browser.py has it in JupyterLab."""

import time

import psutil

from workbench import Workbench


def test_cancel_stops_a_hung_kernel_and_run_resumes(write, db, monkeypatch):
    kernel = write(
        "k.py",
        """
        import os, time
        DEVICE = "cpu"
        SPACE = {"<i>way</i>": ["a", "b"]}
        def gemm(a, b, out, **config):
            time.sleep(float(os.environ["PAUSE"]))
            out[...] = a @ b.T
        """,
    )
    monkeypatch.setenv("PAUSE", "600")
    panel = Workbench(family=kernel, problems="32x32x32", db=db)
    panel._run.click()
    running = panel._sweep
    while panel.results is None:
        assert running.is_alive(), panel._error.value
        time.sleep(0.05)
    panel._cancel.click()
    running.join(60)

    assert "Partial (cancelled): 1 of 3 cells" in panel._status.value
    assert not [
        child for child in psutil.Process().children() if "workbench.engine" in " ".join(child.cmdline())
    ]

    monkeypatch.setenv("PAUSE", "0")
    panel._run.click()
    panel._sweep.join(60)
    assert panel.results.passed
    assert panel._error.value == ""
    assert "<i>" not in panel._view.winners.value + panel._view.plot.layout.yaxis.title.text
    assert (panel._run.disabled, panel._cancel.disabled, panel._save.disabled) == (False, True, False)


def test_an_error_in_the_sweep_is_shown_and_run_comes_back(write):
    panel = Workbench(family="cpu", problems="8x8x8", db=write("notes.txt", "not a database " * 99))
    panel._run.click()
    while panel._status.value != "Stopped":
        time.sleep(0.05)
    assert "is not a result store" in panel._error.value
    assert not panel._run.disabled
