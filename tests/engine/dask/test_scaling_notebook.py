import papermill
import pytest

from tests.notebooks.measurements import assert_renews
from workbench.model.paths import bundled


def test_the_notebook_measures_and_fails_above_its_limit(tmp_path):
    """Too small to say anything about growth: the limit is one that no sweep can meet."""
    notebook, out = str(bundled("notebooks", "benchmarks/driver_scaling.ipynb")), tmp_path / "out.ipynb"
    parameters = {"problems": 1, "kernels": 1, "factor": 2, "cancels": 1, "most_growth": 0}
    parameters["record_in"] = "m.csv"
    with pytest.raises(papermill.PapermillExecutionError, match="a cost grew too fast"):
        papermill.execute_notebook(notebook, out, parameters, cwd=tmp_path, progress_bar=False)
    assert "more kernels" in out.read_text()
    assert "slowest of 1: " in out.read_text()
    assert_renews("driver_scaling", tmp_path / "m.csv")
