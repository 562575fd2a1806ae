import nbformat
import pandas as pd
import papermill
import pytest

from workbench.model.paths import bundled
from workbench.workflows.starter import copy_notebooks


@pytest.fixture
def execute(tmp_path):
    """Runs a bundled notebook, and gives what it printed."""

    def execute(name, **parameters):
        path = str(bundled("notebooks", name))
        assert set(parameters) <= set(papermill.inspect_notebook(path))
        done = papermill.execute_notebook(
            path, tmp_path / "out.ipynb", parameters, cwd=tmp_path, progress_bar=False
        )
        return "".join(output.get("text", "") for cell in done.cells for output in cell.get("outputs", []))

    return execute


def test_the_correctness_notebook_passes(execute):
    assert "PASSED" in execute("regression/correctness.ipynb", family="cpu", max_instances=4)


def test_the_correctness_notebook_fails_on_a_dropped_k_step(execute, write):
    kernel = write("k.py", 'DEVICE = "cpu"\ndef gemm(a, b, out):\n    out[...] = a[:, :512] @ b[:, :512].T')
    with pytest.raises(papermill.PapermillExecutionError, match="2 mismatch"):
        execute("regression/correctness.ipynb", family=str(kernel))


def test_the_benchmark_notebook_records_a_row_a_shape(execute, tmp_path):
    space = {"tile_m": 48, "tile_n": 64, "micro_n": 16}
    shapes = "64x64x64,32x96x64"
    assert "cells_per_s" in execute(
        "benchmarks/vs_vendor.ipynb", family="cpu", space=space, problems=shapes, record_in="r.csv"
    )
    rows = pd.read_csv(tmp_path / "r.csv")
    assert ",".join(rows) == "device,dtype,layout,mode,pick,M,N,K,kernel,latency_us,baseline,baseline_us"
    assert rows["M"].tolist() == [32, 64]


def test_the_architecture_tutorial_explores_gfx950_without_one(execute):
    pytest.importorskip("triton", reason="triton is not installed")
    printed = execute("tutorials/another_architecture.ipynb", tiles=[64, 128])
    assert "mx_gemm_fp4_rcr_comp_async" in printed
    assert "4 kernels x 1 problems on gfx950, compile only" in printed


def test_the_datatype_tutorial_sweeps_each_type(execute):
    assert (
        "10 problems" in (printed := execute("tutorials/quantised_types.ipynb"))
        or "5 problems on CPU" in printed
    )


def test_starter_notebooks_are_clean_and_overwrite_nothing(tmp_path):
    (tmp_path / "workbench.ipynb").write_text("mine")
    copied = copy_notebooks(tmp_path)
    assert (tmp_path / "workbench.ipynb").read_text() == "mine"
    assert tmp_path / "regression/correctness.ipynb" in copied
    for path in (path for path in copied if path.suffix == ".ipynb"):
        assert not any(cell.get("outputs") for cell in nbformat.read(path, 4).cells)
    assert copy_notebooks(tmp_path) == []
