"""Explanations of planted cases whose cause is known, and of a recording."""

import os
import shlex
import sys

import pytest

import workbench
from workbench import InputError, Problem, explain
from workbench.model.architecture import Device
from workbench.model.cards import save_measured
from workbench.tuning.explanation import counters

H100 = "NVIDIA H100 80GB HBM3"


def tile(m, n, **knobs):
    return (("tile_m", m), ("tile_n", n), *knobs.items())


@pytest.mark.parametrize(
    ("shape", "knobs", "latency_us", "bound", "evidence"),
    [
        ((16, 33792, 8192), tile(16, 256), 180, "memory", "Only fewer bytes"),
        ((8448, 8192, 8192), tile(128, 256), 1400, "tensor cores", "reaches 82% of that speed"),
        ((16, 33792, 512), tile(1024, 256), 40, "empty tile area", "Only 2% of the tiles' area"),
        ((256, 256, 65536), tile(128, 128), 300, "too few workgroups", "4 workgroups for 132 CUs"),
        ((64, 64, 64), tile(16, 16), 2.1, "launch time", "batching"),
        ((8448, 8192, 8192), tile(128, 256), 4000, "not explained", "Counters can tell"),
    ],
)
def test_a_planted_cause_is_named_and_the_costs_sum_to_the_time(
    plant, shape, knobs, latency_us, bound, evidence
):
    found = explain(plant({shape: {knobs: latency_us}}, device=H100), shape)
    assert (found.bound, evidence in str(found)) == (bound, True), found
    assert sum(found.costs_us.values()) == pytest.approx(latency_us)
    assert list(found.figure.data[0].y[: len(found.costs_us)]) == list(found.costs_us)


def test_one_tile_more_than_a_wave_costs_nearly_a_wave_and_spills_take_the_rest(plant):
    shape = (133 * 256, 256, 8192)
    rows = workbench.open_results(plant({shape: {tile(256, 256): 900}}, device=H100)).df
    found = explain(rows.assign(spill_bytes=480), shape)
    assert found.costs_us["a partial wave"] == pytest.approx(
        2 * 2 * 256 * 256 * 8192 * 132 / 989.4e6 - 173, abs=3
    )
    assert (found.bound, "spills 480 bytes" in found.measured[-2]) == ("spills and the rest", True)


def test_it_gives_the_winners_differences_and_the_best_single_change(plant, cli):
    times = {tile(64, 64, stages=8): 30, tile(128, 64, stages=6): 20, tile(64, 128, stages=6): 25}
    db = plant({(512, 512, 512): times | {tile(128, 128, stages=4): 10, "vendor": 15}}, device=H100)
    found = explain(db, "512x512x512", "64x64x8")
    assert found.measured[1] == "That is 0.50x the vendor library."
    assert "3.00x as fast, by screening times. It changes stages from 8 to 4, tile_m" in found.measured[2]
    assert "gained most is stages from 8 to 6, tile_m from 64 to 128: 1.50x" in found.measured[3]
    assert "fastest of the 4 kernels" in str(explain(db, "512x512x512"))
    assert cli("explain --problems 512x512x512 --kernel 64x64x8")[:2] == (0, f"{found}\n")


@pytest.mark.parametrize(("latency_us", "share"), [(400, "50%"), (190, "105%")])
def test_an_unlisted_card_is_held_to_its_measured_limits(plant, tmp_path, monkeypatch, latency_us, share):
    monkeypatch.setenv("GEMM_WORKBENCH_CONFIG", str(tmp_path))
    db = plant({(1000, 1000, 1000): {"k": latency_us}}, device="New")
    cell = workbench.open_results(db).df.iloc[0]
    save_measured(cell["arch"], "New", int(cell["cu_count"]), {"bf16": 10.0}, 3.0)
    found = explain(db, "1000x1000x1000")
    assert f"200 µs, and the kernel reaches {share}" in found.estimated[0]
    assert sum(found.costs_us.values()) == pytest.approx(latency_us)
    assert "doctor --check measured" in found.notes[-1]


def test_a_problem_is_found_by_its_sizes_unless_several_have_them(plant):
    plant({(8, 8, 8): {"<b>a": 1, "b": "mismatch"}}, device=H100)
    db = plant({(8, 8, 8): {"gated": 1}}, device=H100, activation="swiglu")
    assert explain(db, "8x8x8").kernel == "<b>a"
    assert "<b>a" not in explain(db, "8x8x8")._repr_html_()
    assert explain(db, Problem(8, 8, 8, activation="swiglu")).kernel == "gated"
    assert explain(db, "8x8x8", "b").measured == ["It has no time, since its status is mismatch: planted"]

    plant({(8, 8, 8): {"half": 1}}, dtype="fp16", arch="cpu")
    assert "are unknown" in explain(db, Problem(8, 8, 8, "fp16")).notes[0]
    for arguments, cause in (
        (["8x8x8"], r"several times.* \(run 1\).* \(run 3\)"),
        (["9x9x9"], "accepted: 8x8x8[^.]*$"),
        (["8x8x8,9x9x9"], "one problem"),
        ([Problem(8, 8, 8, "bf16"), "c"], "kernel"),
    ):
        with pytest.raises(InputError, match=cause):
            explain(db, *arguments)


def test_on_a_recording_decoding_is_bound_by_memory_and_large_squares_by_tensor_cores():
    results = workbench.open_results("recorded:h100-dense")
    assert explain(results, "1x28672x4096").bound == "memory"
    assert explain(results, "8192x8192x8192").bound == "tensor cores"
    rows = results.df.query("M == 1 and N == 1280 and status == 'ok'")
    slowest = explain(results, "1x1280x8192", rows["kernel"][rows["latency_us"].idxmax()])
    assert slowest.bound == "too few workgroups"


NCU = """#!{python}
import sys
open(sys.argv[sys.argv.index("--log-file") + 1], "w").write({log!r})
"""
PROFILE = """==PROF== Connected to process 7
"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"
"0","gemm","gpu__time_duration.sum","ns","9,120"
"0","gemm","lts__t_sector_hit_rate.pct","%","41.5"
"0","gemm","sm__warps_active.avg.pct_of_peak_sustained_active","%","n/a"
"""


@pytest.mark.parametrize(
    ("log", "said"),
    [
        (PROFILE, "gemm: time, ns 9,120; L2 hits, % 41.5"),
        ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", "gave none: ERR_NVGPUCTRPERM"),
        (None, "Nsight Compute is not installed"),
    ],
)
def test_counters_are_read_or_the_reason_is_given_beside_the_rest(
    plant, write, monkeypatch, tmp_path, log, said
):
    if log:
        write("ncu", NCU.format(python=sys.executable, log=log)).chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    card = Device("gpu", H100, "sm_90", 132, "1.0", 2**36, 2**25, uid="made-up")
    monkeypatch.setattr(counters, "survey_gpus", lambda: type("Survey", (), {"devices": [card]}))
    found = explain(plant({(64, 64, 64): {tile(16, 16): 9}}, device=H100), "64x64x64", counters=True)
    assert (said in str(found), bool(found.estimated)) == (True, True), found


def test_for_amd_it_gives_a_command_in_which_names_stay_text(plant):
    db = plant({(8, 8, 8): {"a'; touch x": 1}}, arch="gfx942")
    command = explain(db, "8x8x8", counters=True).notes[-1].split("`")[1]
    words = shlex.split(command)
    assert (words[:2], "touch x" in words[-1]) == (["rocprof-compute", "profile"], True)


@pytest.mark.gpu(alone=True)
def test_nsight_compute_sees_busy_tensor_cores(db, tool):
    tool("ncu")
    results = workbench.sweep("4096x4096x4096", max_instances=4, db=db, progress=False)
    found = explain(results, "4096x4096x4096", counters=True)
    assert found.counters is not None, found.notes
    assert found.counters["tensor cores busy, %"].max() > 10, found


def test_routings_of_one_shape_are_told_apart(plant):
    for routing in ("uniform", "skewed", [8, 0]):
        db = plant({(8, 8, 8, 1, 2): {tile(8, 8): 1, tile(8, 16): 2}}, device=H100, routing=routing)
    with pytest.raises(InputError, match=r"give its routing too.*uniform.*skewed.*rows 8\+0"):
        explain(db, "8x8x8")
    assert "uniform" in explain(db, "M,N,K,experts,routing\n8,8,8,2,uniform").shape
    titles = " ".join(each.text for each in workbench.plots.heatmap(db).layout.annotations)
    assert all(routing in titles for routing in ("uniform", "skewed", "rows 8+0"))
