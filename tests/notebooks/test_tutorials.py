import json
import re

import nbformat
import pandas as pd
import pytest

import workbench
from workbench.cli.main import copy_notebooks
from workbench.families.registry import builtin_family, missing_toolchain
from workbench.model.architecture import architecture

ONE_TILE = {"pipeline": "pack_ab", "tile_m": [48], "tile_n": [64], "micro_n": 16}


def test_the_architecture_tutorial_explores_gfx950_without_one(in_kernel):
    pytest.importorskip("triton", reason="triton is not installed")
    printed = in_kernel("tutorials/4_another_architecture.ipynb", tiles=[32, 64])
    assert "mx_gemm_fp4_rcr_comp_async" in printed
    assert "4 kernels x 1 problem on gfx950, compile only" in printed


def test_the_first_tutorial_resumes_and_saves_the_winners(execute, tmp_path):
    execute(
        "tutorials/1_first_sweep.ipynb",
        problems="64x256x128,200x64x64",
        space=ONE_TILE,
        wider={"tile_m": [48, 96]},
    )
    assert pd.read_csv(tmp_path / "first_sweep.csv")["M"].tolist() == [64, 200]
    first, second = (workbench.open_results(tmp_path / "first_sweep.db", run=run).df for run in (1, 2))
    assert len(second) > len(first) > 0
    readings = workbench.open_results(tmp_path / "first_sweep.db").history()
    screened = readings[(readings["stage"] == "screening") & (readings["family"] == "cpu")]
    assert screened.groupby("run")["tile_m"].agg(set).to_dict() == {1: {48}, 2: {96}}


def test_the_policy_tutorial_gives_a_speedup_table(execute, tmp_path):
    printed = execute("tutorials/2_policies.ipynb", most_shapes=3, recording="recorded:h100-dense")
    assert "gfx1100" in printed
    assert "Geometric mean" in printed
    assert "select(" in (tmp_path / "selector.hpp").read_text()


def test_the_datatype_tutorial_sweeps_each_type(execute):
    printed = execute("tutorials/3_quantised_types.ipynb")
    assert "10 problems" in printed or "5 problems on CPU" in printed


def test_the_kernel_tutorial_writes_vllm_configs(execute, tmp_path):
    assert "nearest-M lookup" in execute("tutorials/5_your_own_kernel.ipynb")
    configs = [json.loads(path.read_text()) for path in (tmp_path / "vllm_configs").glob("*.json")]
    assert [config["16"]["BLOCK_SIZE_K"] for config in configs] == [128, 128]


def test_the_tutorial_on_kinds_sweeps_each_and_fits_the_batched_one(execute, tmp_path):
    printed = execute("tutorials/6_batched_and_fused.ipynb", shape=(16, 64, 32), most_kernels=1)
    best = workbench.open_results(tmp_path / "batched_and_fused.db", run="last").best(vendor=False)
    assert sorted(best["activation"]) == ["", "", "", "gelu", "swiglu"]
    assert best.loc[best["batch"] == 8, "kernel"].item() in printed


def test_the_report_on_a_model_writes_its_policy(execute, tmp_path, db):
    execute("reports/model.ipynb", m=[8], options={"max_instances": 1}, policy_file="tuned.json", db=str(db))
    kinds = [each.scope.what for each in workbench.load_policy(tmp_path / "tuned.json").policies]
    assert kinds == ["fp32, rcr", "fp32, rcr, swiglu"]


def test_starter_notebooks_are_clean_and_overwrite_nothing(tmp_path):
    (tmp_path / "workbench.ipynb").write_text("mine")
    copied = copy_notebooks(tmp_path)
    assert (tmp_path / "workbench.ipynb").read_text() == "mine"
    assert tmp_path / "benchmarks/bench_figures.py" in copied
    assert tmp_path / "regression/correctness.ipynb" in copied
    for path in (path for path in copied if path.suffix == ".ipynb"):
        assert not any(cell.get("outputs") for cell in nbformat.read(path, 4).cells)
    assert copy_notebooks(tmp_path) == []


def test_the_tutorial_on_slow_kernels_checks_inspects_and_compiles_with_no_gpu(
    execute, tmp_path, quick_sweeps
):
    pytest.importorskip("triton", reason="triton is not installed")
    if missing := missing_toolchain(builtin_family("ck_tile"), architecture("gfx942")):
        pytest.skip(missing)
    pytest.importorskip("torch", reason="torch is not installed")
    printed = execute("tutorials/8_bring_your_kernel.ipynb", most_kernels=1, counters=False)
    assert "Checked in Triton's interpreter" in printed or "µs after" in printed
    assert "v_mfma_f32_32x32x8_bf16" in printed
    assert re.search(r"tile_k=16: registers 64 to \d+; spills [1-9][\d,]* to 0;", printed)
    assert "HIP: 1 row for 1 problem: 1 compiled" in printed
    for glue in ("triton_glue.py", "cuda_glue.py"):
        assert len((tmp_path / glue).read_text().splitlines()) <= 10
