"""The tabs that show results and policies, on made-up and recorded readings."""

import json
import threading
import zipfile
from pathlib import Path

import bench_figures
import bench_panel
import pandas as pd
import pytest

import workbench
from tests.fitting import test_moe_configs as moe
from tests.notebooks.measurements import assert_renews
from tests.policies.fixtures import plant
from tests.widgets.driver import Driver
from workbench.families.base import Family
from workbench.fitting import learner
from workbench.model.cancelling import check_cancelled
from workbench.widgets.state import tabs
from workbench.widgets.state.code import code_of
from workbench.widgets.state.panel_state import TABS
from workbench.widgets.state.sources import ALL_RUNS

__all__ = ["plant"]

SMALL, LARGE = ((("tile_m", m), ("tile_n", 64)) for m in (16, 128))
CELLS = {
    (m, n, 64): {SMALL: 10 + m / 4, LARGE: 20 + m / 16, "vendor": 25 + m / 8}
    for m in (8, 32, 256, 1024)
    for n in (64, 128, 256)
}
TUNABLEOP = "Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-\n" + "".join(
    f"GemmTunableOp_Half_TN,tn_{n}_{m}_512,Gemm_Hipblaslt_{m + n},0.0{m + n}\n"
    for m in range(1, 120)
    for n in (256, 1024)
)


def fitted(panel, **choices):
    panel.choose(tab="policies", **choices)
    panel.finish("fit")
    return panel.state.policy()


def test_a_policy_of_several_kinds_shows_the_kind_of_the_results(plant, db, tmp_path):
    plant(CELLS)
    plant(CELLS, dtype="fp16")
    parts = [workbench.fit_policy(db, "table", dtype=dtype) for dtype in ("fp16", "bf16")]
    (path,) = workbench.load_policy(parts).export(tmp_path / "both.json")
    panel = Driver(family="cpu", db=db)
    panel.choose(tab="policies", results="all", part="bf16, rcr")
    panel.upload("policy", "both.json", path.read_bytes())
    assert panel.state.policy().scores(panel.state.shown(), "vendor").summary["missing"].tolist() == [0]
    for view in ("scores", "speedups", "map", "rules", "try"):
        panel.choose(policy_view=view)
        assert ("policy.policies[1]" in code_of(panel.state)) == (view == "map")
        assert ("Policies for 2 kinds" in panel.text()) == (view == "rules")
    panel.choose(tab="export")
    assert json.loads(panel.download("policy:json").read())["kind"] == "set"


def test_policies_are_kept_and_an_earlier_choice_holds(plant, db):
    plant(CELLS)
    plant(CELLS, dtype="fp16")
    panel = Driver(family="cpu", db=db)
    tree, table = fitted(panel, fit_leaves="2"), fitted(panel, fit_kind="table")
    assert (tree.name, table.name, len(tree.policy.selector.leaves)) == ("tree-run2", "table-run2", 2)

    panel.choose(policy=tree.source, results=1, tab="export")
    panel.choose(results="all", part="bf16, rcr")
    assert json.loads(panel.download("policy:json").read()) == json.loads(Path(tree.source).read_text())
    assert ("Why not vLLM" in panel.text(), 'name="policy:vllm"' in panel.page.view["html"]) == (True, False)

    panel = Driver.restarted(db=db)
    assert panel.state.policy_menu().labels == ["table-run2", "tree-run2"]
    panel.do("remove_policy", value=table.source)
    assert panel.state.policy_menu().labels == ["tree-run2"]
    assert len(list(panel.state.workspace.policies.glob("removed/table-run2*"))) == 1


def test_an_moe_layer_is_downloaded_as_vllm_reads_it(plant, db):
    plant(moe.CELLS, family="theirs.py", experts_per_token=2, device=moe.H100)
    panel = Driver(family="cpu", db=db)
    fitted(panel, fit_kind="table")
    panel.choose(tab="export")
    with zipfile.ZipFile(panel.download("policy:vllm-moe")) as folder:
        configs = json.loads(folder.read("E=8,N=128,device_name=NVIDIA_H100_80GB_HBM3.json"))
    assert {tokens: knobs["BLOCK_SIZE_M"] for tokens, knobs in configs.items()} == {"1": 32, "64": 64}


def test_every_view_of_a_fit_is_drawn_and_it_scores_exactly_1_against_itself(plant, db):
    plant(CELLS)
    panel = Driver(family="cpu", db=db)
    entry = fitted(panel)
    panel.choose(rival=entry.source)
    assert panel.text().count("1.000x") == 3  # Held out, as fitted, and summed.
    for view in ("speedups", "held_out", "budget", "map"):
        panel.choose(policy_view=view)
        assert panel.figure["data"]
    assert {note["text"] for note in panel.figure["layout"]["annotations"]} == {"16x64", "128x64"}
    panel.choose(policy_view="rules")
    assert "If M ≤ 32 → 16x64" in panel.text()
    assert "vendor : The vendor's library" in panel.text()


def test_a_fit_shows_its_progress_and_can_be_cancelled(plant, db, monkeypatch):
    plant(CELLS)
    started, panel = threading.Event(), Driver(family="cpu", db=db)

    def endless(self):
        while True:
            started.set()
            check_cancelled()

    monkeypatch.setattr(learner.Learner, "selector", endless)
    panel.do("fit")
    started.wait()
    panel.choose(tab="policies")
    assert all(words in panel.text("bar") for words in ("Fitting tree-run1: step", "Cancel"))
    panel.do("cancel", "fit")
    panel.state.wait()
    panel.settle()
    assert ("was cancelled" in panel.text("bar"), panel.state.policy()) == (True, None)


def test_a_policy_file_a_bundled_one_and_a_rule_open_like_a_fit(plant, db, tmp_path):
    (path,) = workbench.fit_policy(plant(CELLS), "table").export(tmp_path / "mine.json")
    panel = Driver(family="cpu", db=db)
    panel.choose(tab="policies")
    panel.upload("policy", "mine.json", path.read_bytes())
    assert "mine 100.0%" in panel.text()
    panel.upload("policy", "broken.json", "{")
    assert "broken.json" in panel.text("bar")

    panel.do("open_policy", value="bundled")
    panel.do("open_policy", value="gfx1151")
    assert panel.state.policy_menu().labels == ["mine", "gfx1151", "bundled:h100-bf16"]
    panel.choose(policy_view="map")
    assert panel.figure["data"]
    assert b"def select(" in panel.download("policy:python").read()


def test_a_vllm_config_is_mapped_over_its_own_layer(db):
    panel = Driver(family="cpu", db=db)
    config = {m: {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128} for m in (16, 64)}
    name = "N=768,K=256,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128,128].json"
    panel.upload("policy", name, json.dumps(config))
    panel.choose(tab="policies", policy_view="map")
    layout = panel.figure["layout"]
    assert {note["text"] for note in layout["annotations"]} == {"16x128", "64x128"}
    assert len(layout["title"]["text"]) <= 101
    assert layout["yaxis"]["ticktext"] == ["768x256"]

    panel.upload("policy", "E=8,N=704,device_name=NVIDIA_H200.json", json.dumps(config))
    layout = panel.figure["layout"]
    assert (layout["xaxis"]["title"]["text"], layout["yaxis"]["ticktext"]) == ("Tokens", ["E=8, N=704"])
    assert {trace["name"]: len(trace["x"]) for trace in panel.figure["data"]} == {"16x128": 6, "64x128": 7}


def test_a_part_alone_is_exported_and_compared_with_the_nearest_like_run(plant, db):
    plant(CELLS)
    plant(CELLS, device="Another")
    plant({(5, 5, 5): {"other": 1}})
    plant({shape: cells | {SMALL: 2 * cells[SMALL]} for shape, cells in CELLS.items()}, source="2")
    panel = Driver(family="cpu", db=db)
    panel.choose(tab="compare")
    assert panel.state.old_menu(panel.state.shown()).value == 1
    assert "24 cells: 12 slower" in panel.text()
    assert panel.figure["layout"]["yaxis"]["range"][0] >= -1
    assert pd.read_csv(panel.download("comparison"))["verdict"].eq("slower").sum() == 12
    panel.choose(old=2, compare_view="table")
    plant(CELLS)
    panel.settle()
    assert panel.state.old_menu(panel.state.shown()).value == 2

    panel.choose(results="all", part="bf16, rcr, Another", old=1)
    assert "24 cells" in panel.text()
    assert set(pd.read_csv(panel.download("results:rows"))["device"]) == {"Another"}
    assert set(pd.read_parquet(panel.download("results:parquet"))["device"]) == {"Another"}


def test_imports_are_listed_at_once_and_shown_as_their_tools_winners(db, write):
    panel = Driver(family="cpu", db=db)
    workbench.import_results(write("times.csv", "M,N,K,kernel,latency_us\n8,8,8,k,1\n"), db, device="Mine")
    panel.settle()
    assert "Run 1:" in panel.page.view["html"]

    panel.upload("results", "tuned.csv", TUNABLEOP)
    assert "Imported 238 readings from tuned.csv" in panel.text("bar")
    assert "Imported from TunableOp, on gfx942. Not timed here." in panel.text()
    assert sum(value is not None for row in panel.figure["data"][1]["z"] for value in row) == 16
    for tab in TABS:
        panel.choose(tab=tab)
        assert "cannot be drawn" not in panel.text()
    panel.choose(tab="shapes")
    assert panel.figure["layout"]["title"]["text"] == "TFLOPS of each shape's best kernel"
    scope = fitted(panel, fit_kind="table").policy.scope
    assert str(scope) == "fp16, rcr on gfx942, timed by another tool"
    panel.choose(results=1)
    assert str(fitted(panel).policy.scope).endswith(" on Mine, timed by another tool")


def test_it_opens_on_a_full_heatmap_of_a_recording_and_says_if_its_kernels_are_earlier_ones(db, monkeypatch):
    monkeypatch.setattr(Family, "has_source", lambda family, source_hash: False)
    panel = Driver(family="cpu", db=db)
    assert all(words in panel.text() for words in ("Recorded", "Earlier kernels in"))
    assert None not in [value for row in panel.figure["data"][1]["z"] for value in row]
    assert 'name="filter:' not in panel.page.view["html"]
    panel.choose(by="pipeline", filters=True)
    assert 'name="filter:stages"' in panel.page.view["html"]
    assert len(panel.figure["data"]) == 2 * 3


def test_the_kernel_tab_explains_the_kernel_that_was_clicked(db):
    panel = Driver(family="cpu", db=db)
    panel.do("select", value=panel.figure["data"][1]["customdata"][0][-1])
    panel.choose(kernel_view="explain")
    cell = panel.state.selection.cell
    call = tabs.explanation(panel.state.selection.part, cell)
    assert "Too few workgroups: about" in panel.text()
    assert panel.figure["data"]
    assert call.code() in code_of(panel.state)
    exec(call.code("found"), names := {"workbench": workbench, "shown": panel.state.shown().results})
    assert sum(names["found"].costs_us.values()) == pytest.approx(cell["latency_us"])


def test_the_selected_kernel_follows_later_readings(plant):
    panel = Driver(db=plant({(8, 8, 8): {"a": 30}}))
    panel.choose(results=ALL_RUNS, kernel_view="explain")
    panel.do("select", value=int(panel.state.shown().rows.index[0]))
    assert "It takes 30 µs" in panel.text()

    plant({(8, 8, 8): {"b": 10, "a": 20}})
    panel.state.refresh()
    panel.choose(tab="kernel")
    assert "It takes 20 µs" in panel.text()
    assert "No other kernel" not in panel.text()


def test_the_kernel_tab_reads_counters_or_says_why_not(db, monkeypatch):
    panel = Driver(family="cpu", db=db)
    panel.choose(tab="kernel", kernel_view="explain")
    assert "Read counters" in panel.text()
    monkeypatch.setenv("PATH", "")
    panel.finish("read_counters")
    assert "There are no counters: Nsight Compute is not installed" in panel.text()
    assert "counters=True" in code_of(panel.state)


def test_the_response_benchmark_enlarges_the_recording_and_times_its_views(db):
    rows = len(workbench.open_results(name := "recorded:h100-dense"))
    bench_panel.enlarged_store(name, db, 2 * rows)
    assert len(workbench.open_results(db, run="last")) == 2 * rows
    cases = {"seconds": bench_panel.figures(bench_panel.view_times_s(db), cancel_s=0)}
    bench_figures.record_measurements(db.with_name("m.csv"), "panel_response", cases)
    assert_renews("panel_response", db.with_name("m.csv"))
