"""Sweeps that are started, watched, cancelled and resumed in the panel."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.widgets.driver import Driver
from workbench import Workbench, open_results
from workbench.sweeps.cell_details import command_for
from workbench.widgets.state import tabs

pytestmark = pytest.mark.usefixtures("quick_sweeps")

SLOW_OR_WRONG = """
    import os, time
    DEVICE = "cpu"
    SPACE = {"<i>way</i>": ["a", "b'; touch x"], "tile_m": [1, 2], "tile_n": [1, 2]}
    def gemm(a, b, out, **config):
        time.sleep(float(os.environ["PAUSE"]))
        out[...] = a @ b.T + (list(map(config.get, SPACE)) == ["b'; touch x", 2, 1])
"""


def wait_for(panel, words):
    while words not in panel.text("bar"):
        assert panel.state.workspace.is_running("sweep"), panel.text("bar")
        time.sleep(0.05)
        panel.do("choose", "form", True)


def test_a_second_panel_attaches_cancels_and_resumes_a_measure_again(write, db, monkeypatch, tmp_path):
    monkeypatch.setenv("PAUSE", "600")
    arguments = {"family": (kernel := write("my k.py", SLOW_OR_WRONG)), "problems": "32x32x32", "db": db}
    first = Driver(**arguments)
    first.edit(fresh=True)
    assert "Resume" not in first.text("form")
    first.do("run")

    panel = Driver(**arguments)
    assert panel.state.form == first.state.form
    wait_for(panel, "1 of 9 cells")
    assert "Cancel" in panel.text("bar")
    panel.do("cancel", "sweep")
    panel.state.wait()
    panel.settle()
    assert "Run 1 was cancelled after 1 of 9 cells Resume" in panel.text("bar")
    assert not [c for c in psutil.Process().children() if "toolchains.worker" in " ".join(c.cmdline())]

    monkeypatch.setenv("PAUSE", "0")
    panel = Driver.restarted(db=db)
    assert "8 cells to measure, 1 already in the store" in panel.text("form")
    assert "Resume" in panel.text("form")
    panel.finish("run")
    assert "Run 2 is done: 8 ok, 1 mismatch" in panel.text("bar")
    assert "9 cells to measure" in panel.text("form")
    panel.edit(limit="1")
    assert "Run 2" not in panel.text("bar")

    # The wrong config shares its cell with a right one.
    panel.choose(y="tile_m", x="tile_n")
    assert "⚠" in panel.figure["data"][1]["text"][1][0]
    assert "mismatch" in panel.figure["data"][1]["hovertext"][1][0]
    panel.choose(tab="overview", overview="failures")
    assert "<i>way</i>" in panel.text()
    assert "<i>" not in panel.page.view["html"] + panel.page.form["html"]
    panel.do("select", value=int(tabs.failures(panel.state.shown())["_row"].item()))
    panel.choose(kernel_view="Source")
    panel.state.wait()
    panel.settle()
    assert '<span class="k">def</span>' in panel.page.view["html"]
    panel.choose(kernel_view="Disassembly")
    assert "builds nothing ahead of its run" in panel.text()

    cell, path = (
        panel.state.selection.cell,
        os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    )
    again = os.environ | {"PATH": path, "GEMM_WORKBENCH_DB": str(tmp_path / "again.db")}
    done = subprocess.run(command_for(cell, str(kernel)), shell=True, cwd=tmp_path, env=again)
    repeated = open_results(tmp_path / "again.db").failures
    assert (done.returncode, repeated["config"].tolist()) == (1, [cell["config"]])
    assert not (tmp_path / "x").exists()


def test_refinement_goes_beyond_the_ticks(write, db):
    source = """
        DEVICE = "cpu"
        SPACE = {"tile_m": [1, 2]}
        def gemm(a, b, out, tile_m):
            out[...] = a @ b.T
    """
    panel = Driver(family=write("k.py", source), problems="8x8x8", db=db)
    panel.tick("tile_m", 2, False)
    panel.edit(refine="1")
    assert all(words in panel.text("form") for words in ("1 kernel +", "Then 1 round of refinement."))
    assert "refine=1" in panel.state.preview().code
    panel.finish("run")
    assert set(panel.state.shown().rows["tile_m"].dropna()) == {1, 2}


def test_the_code_reproduces_the_sweep_and_every_tab_that_was_opened(db):
    panel = Driver(family="cpu", problems="M,N,K,batch\n8,32,32,2\n8,32,32,3\n16,64,32,2\n", db=db)
    panel.upload(
        "sweep", "s.json", json.dumps({"pipeline": "pack_ab", "tile_m": 48, "tile_n": 64, "micro_n": 16})
    )
    panel.edit(dtype="bf16", activation="relu", out_dtype="fp32", accumulate=True)
    panel.finish("run")
    assert "Run 1: cpu bf16 batched, 3 shapes" in panel.state.source().label
    panel.choose(tab="policies", fit_vendor=False)
    panel.finish("fit")
    panel.choose(policy_view="try", trial="12x32x32")
    assert "cpu_bf16" in panel.text()

    figures = []
    for choices in (
        {"tab": "overview"},
        {"tab": "heatmap"},
        {"tab": "shapes"},
        {"tab": "policies", "policy_view": "map"},
    ):
        panel.choose(**choices)
        figures.append(panel.figure["data"])
    names = panel.run_code()
    assert [json.loads(each.to_json())["data"] for each in names["displayed"]] == figures
    assert names["results"].run == 2
    assert {(p.activation, p.out_dtype, p.accumulate) for p in names["problems"]} == {("relu", "fp32", True)}
    assert names["policy"].scope == panel.state.policy().policy.scope

    panel.choose(tab="kernel", kernel_view="explain")
    assert "so the time is not divided among its causes" in panel.text()

    panel.choose(results="recorded:h100-fp8-block", tab="code")
    code = panel.text()
    assert code.index("recorded:h100-fp8-block") < code.rindex("display") < code.index("workbench . sweep")

    public = Workbench(db=db)
    assert (public.results.run, public.selection, public.policy.name) == (2, None, "tree-no-vendor-run1")
    assert "workbench.sweep(" in public.code


def test_a_compiled_kernel_shows_no_speed_and_is_not_called_measured(db):
    pytest.importorskip("triton", reason="triton is not installed")
    panel = Driver(family="triton", arch="gfx942", problems="16x256x256", db=db)
    panel.edit(limit="1")
    assert "1 kernel on 1 shape Options: at most 1 1 cell to compile" in panel.text("form")
    panel.finish("run")
    assert "tflops" not in panel.state.heatmap(panel.state.shown()).menus["value"].values
    for tab in ("overview", "heatmap", "shapes", "policies", "compare", "export", "kernel"):
        panel.choose(tab=tab)
        assert "Compiled only" in panel.text()
    assert "measured" not in panel.text().lower()


@pytest.mark.gpu
def test_a_sweep_a_fit_and_an_export_on_the_gpu(db):
    panel = Driver(problems="16x2048x2048,512x2048x2048,16x4096x1024,512x4096x1024", db=db)
    panel.edit(limit="8")
    panel.finish("run")
    assert "Run 1 is done" in panel.text("bar")
    assert panel.state.shown().results.failures.empty
    assert panel.state.shown().setting["arch"] != "cpu"
    panel.choose(tab="policies", fit_vendor=False)
    panel.finish("fit")
    exec(panel.download("policy:python").read(), selector := {})
    picked = panel.state.policy().policy.pick(100, 2048, 2048)
    assert selector["select"](100, 2048, 2048).name == picked.kernel

    panel.choose(policy_view="confirm", confirm_shapes="100x2048x2048")
    panel.finish("confirm")
    confirmed = panel.state.workspace.jobs["confirm"]
    assert confirmed.result is not None, confirmed.error
    assert confirmed.result.df[["kernel", "status"]].to_numpy().tolist() == [[picked.kernel, "ok"]]
