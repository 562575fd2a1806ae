import lzma

import bench_figures
import bench_refine
import pandas as pd
import pytest

import workbench
from tests.notebooks.measurements import assert_renews

ONE_TILE = {"pipeline": "pack_ab", "tile_m": [48], "tile_n": [64], "micro_n": 16}


def test_the_benchmark_notebook_finds_its_helpers_and_records_a_row_a_shape(in_kernel, tmp_path):
    knobs = {"pipeline": "pack_ab", "tile_m": 48, "tile_n": 64, "tile_k": 128, "micro_m": 6, "micro_n": 16}
    options = {"problems": "64x64x64,32x96x64", "record_in": "r.csv", "keep_as": "kept.db.xz"}
    assert "cells_per_s" in in_kernel("benchmarks/vs_vendor.ipynb", family="cpu", knobs=knobs, **options)
    (tmp_path / "kept.db").write_bytes(lzma.decompress((tmp_path / "kept.db.xz").read_bytes()))
    assert workbench.open_results(tmp_path / "kept.db").runs["origin"].tolist() == ["recorded"]
    rows = pd.read_csv(tmp_path / "r.csv")
    assert ",".join(rows) == "device,dtype,layout,mode,pick,M,N,K,kernel,latency_us,baseline,baseline_us"
    assert rows["M"].tolist() == [32, 64]
    assert rows["kernel"].str.endswith("_48x64x128_6x16").all()
    assert_renews("vs_vendor", tmp_path / "measurements.csv")
    assert_renews("repeatability", tmp_path / "measurements.csv")


def test_the_repeatability_notebook_compares_the_two_hosts(execute):
    printed = execute("benchmarks/repeatability.ipynb")
    assert ["winners", "77.0"] in [line.split()[:2] for line in printed.splitlines()]
    assert "slower" in printed


def test_the_autotuner_times_the_same_cells_as_the_sweep(execute):
    pytest.importorskip("triton", reason="triton is not installed")
    space = ONE_TILE | {"tile_m": [48, 96]}
    options = {"family": "cpu", "space": space, "problems": "64x64x64,32x96x64,96x96x64", "sample": 2}
    printed = execute("benchmarks/vs_autotune.ipynb", record_in="r.csv", **options)
    assert "sweep: 6 cells" in printed
    assert "triton.autotune: 4 cells" in printed
    assert "0 missing" in printed
    assert_renews("vs_autotune", "measurements.csv")


def test_the_policy_benchmarks_keep_a_model_and_try_it_on_new_shapes(execute, tmp_path, db):
    workbench.sweep(
        "8x64x64,96x64x64,8x256x128", ONE_TILE | {"tile_m": [48, 96]}, family="cpu", db=db, progress=False
    )
    options = {"db": str(db), "kinds": ["model"], "keep_model_as": "model.json"}
    assert "fit_s" in execute("benchmarks/policy_quality.ipynb", record_in="measurements.csv", **options)
    options = {"policy": "model.json", "problems": "16x96x96,64x96x96", "top_k": 1, "record_in": "r.csv"}
    pytest.importorskip("torch", reason="torch is not installed")
    assert "2 shapes in" in execute("benchmarks/new_models.ipynb", **options)
    assert pd.read_csv(tmp_path / "r.csv")["pick"].tolist() == ["matmul"] * 2 + ["policy"] * 2
    assert_renews("policy_quality", "measurements.csv", but=["top_4", "top_8"])  # It has only two kernels.
    assert_renews("new_models", "measurements.csv")


def test_the_refine_benchmark_refines_the_weakest_quarter_and_times_it_afresh(execute, quick_sweeps):
    options = {"family": "cpu", "space": ONE_TILE, "problems": "64x64x64,32x96x64", "rounds": 0}
    printed = execute("benchmarks/refine_gain.ipynb", record_in="m.csv", **options)
    assert "on the weakest 1 of 2 shapes" in printed
    assert "gain: 1.000x, from 1.000x to 1.000x" in printed  # With no round, the winner stays.
    assert_renews("refine_gain", "m.csv", but=["second", "lowest", "highest"])  # Those need more shapes.


def test_the_refine_benchmark_sets_its_two_largest_gains_apart():
    gain = pd.Series([1.0, 4.0, 9.0, 2.25])
    figures = bench_refine.figures(pd.DataFrame({"gain": gain, "preset": gain, "refined": 1, "vendor": 3}))
    assert figures["all"] == pytest.approx({"shapes": 4, "gain": 3, "before": 1, "after": 3})
    assert figures["best two"] == {"first": 9, "second": 4}
    assert figures["others"] == pytest.approx({"gain": 1.5, "lowest": 1, "highest": 2.25})


def test_a_measurement_replaces_only_its_own_earlier_row(tmp_path):
    path = tmp_path / "m.csv"
    bench_figures.record_measurements(path, "b", {"x": {"s": 1, "mb": 2}, "y": {"s": 3}}, "old")
    bench_figures.record_measurements(path, "b", {"x": {"s": 4.5, "unknown": None}}, "new")
    assert path.read_text().splitlines()[1:] == ["b,x,mb,2,old", "b,x,s,4.5,new", "b,y,s,3,old"]


def test_the_host_time_benchmark_records_each_call(execute):
    pytest.importorskip("torch", reason="torch is not installed")
    assert "ratio" in execute(
        "benchmarks/host_time.ipynb", policy="vendor", shapes="2x8x8", record_in="m.csv"
    )
    assert_renews("host_time", "m.csv")


def test_the_models_benchmark_tunes_accelerates_and_records_a_row_a_token_count(
    execute, quick_sweeps, tmp_path
):
    pytest.importorskip("transformers", reason="transformers is not installed")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 64}
    tiny = {"model_type": "llama", "num_hidden_layers": 1, "bos_token_id": 1, "eos_token_id": 2} | sizes
    options = {"tune_options": {"m": [8], "space": ONE_TILE, "refine": 0}, "record_in": "models.csv"}
    printed = execute("benchmarks/models.ipynb", models={"tiny": tiny}, layers=1, tokens=[2, 8], **options)
    assert "tiny: o_proj's first call with a new M, accelerated: {'median_ms'" in printed
    assert_renews("models", "measurements.csv")
    rows = pd.read_csv(tmp_path / "models.csv")
    assert ",".join(rows) == "device,model,tokens,timing,latency_us,torch_us"
    assert rows[["model", "tokens", "timing"]].to_numpy().tolist() == [
        ["tiny", 2, "eager"],
        ["tiny", 8, "eager"],
    ]
