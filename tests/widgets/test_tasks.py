"""What the panel runs beside sweeps and fits: confirmations, variants and the self-test."""

import threading

import pandas as pd
import pytest

import workbench
from tests.widgets.driver import Driver
from workbench.model.cancelling import check_cancelled
from workbench.sweeps.selftest.steps import Step, Steps
from workbench.widgets.state.code import code_of

pytestmark = pytest.mark.usefixtures("quick_sweeps")


def test_picks_are_confirmed_on_the_shapes_shown_and_into_the_panels_store(db):
    routed = {"experts": 2, "experts_per_token": 2, "routing": "uniform"}
    problems = [workbench.Problem(m, 32, 32, weight=m, **routed) for m in (8, 16)]
    workbench.sweep(problems, family="cpu", db=db, max_instances=1, progress=False)
    panel = Driver(family="cpu", db=db)
    panel.choose(tab="policies", fit_kind="table", fit_vendor=False)
    panel.finish("fit")
    panel.choose(policy_view="confirm")
    panel.finish("confirm")
    scores = panel.state.workspace.jobs["confirm"].result
    assert scores.df[["M", "weight", "status"]].to_numpy().tolist() == [[8, 8, "ok"], [16, 16, "ok"]]
    timed = workbench.open_results(db, run="last").df
    assert timed[list(routed)].drop_duplicates().to_dict("records") == [routed]
    assert "measured now" in panel.text()
    assert panel.download("confirm").read().decode() == scores.to_markdown()
    assert (len(workbench.open_results(db).runs), panel.state.source().key) == (3, 1)
    assert "confirm=True" in code_of(panel.state)

    panel.do("open_policy", value="bundled:h100-bf16")
    assert "measured now" not in panel.text()
    panel.finish("confirm")
    assert "Confirming the picks of bundled:h100-bf16 failed: " in panel.text("bar")


def test_two_variants_are_compared_by_their_code_on_the_forms_kernels(db):
    panel = Driver(family="cpu", db=db, problems="8x64x64")
    panel.edit(limit="1")
    panel.choose(tab="compare", compare_what="variants")
    panel.finish("compare_variants", "code")
    assert "Give at least one variant" in panel.text("bar")

    panel.choose(variant_old="micro_n=16", variant_new="micro_n=32")
    panel.finish("compare_variants", "code")
    assert "1 kernel for cpu: 1 differs" in panel.text()
    assert 'class="gi"' in panel.page.view["html"]
    assert pd.read_csv(panel.download("variants"))["code"].tolist() == ["differs"]
    assert panel.download("variants:diff").read().startswith(b"--- old/cpu_")
    assert "workbench.compare(\n    'micro_n=16',\n    'micro_n=32'," in code_of(panel.state)


def test_two_kernel_files_are_timed_in_alternation(db, write):
    source = 'import time\nDEVICE = "cpu"\ndef gemm(a, b, out):\n    time.sleep({})\n    out[...] = a @ b.T\n'
    old, new = write("old.py", source.format(0)), write("new.py", source.format(0.005))
    panel = Driver(family=new, db=db, problems="8x8x8")
    panel.choose(tab="compare", compare_what="variants", variant_old=str(old))
    panel.finish("compare_variants", "times")
    assert "Timed in alternation" in panel.text()
    assert panel.figure["data"]
    assert pd.read_csv(panel.download("variants"))["change"].item() > 1
    assert not db.exists()


def test_the_self_test_shows_each_step_and_after_cancel_its_report_names_the_last(db, monkeypatch):
    started = threading.Event()

    def endless():
        started.set()
        while not threading.Event().wait(0.01):
            check_cancelled()

    steps = {"first": lambda: [Step("first", "failed", "<b>no</b>")], "endless": endless}
    monkeypatch.setattr(Steps, "in_order", lambda self: steps)
    panel = Driver(family="cpu", db=db)
    panel.choose(tab="machine")
    assert str(db) in panel.text()
    panel.do("self_test")
    assert started.wait(60)
    panel.do("self_test")
    assert "Testing this machine has not ended" in panel.text("bar")
    assert "first failed <b>no</b>" in panel.text()
    panel.finish("cancel", "self_test")
    assert "Testing this machine was cancelled" in panel.text("bar")
    assert panel.download("self_test").read().startswith(b"The self-test did not get past the step endless.")

    del steps["endless"]
    panel.finish("self_test")
    assert "The self-test failed at: first." in panel.text()
