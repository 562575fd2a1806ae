import papermill
import pytest

from tests.notebooks.measurements import assert_renews
from workbench.model.paths import bundled


def test_the_notebook_reads_each_format_and_holds_its_limits(tmp_path):
    """It checks each log's problems and calls before its limits, which nothing can meet here."""
    notebook = str(bundled("notebooks", "benchmarks/reading_logs.ipynb"))
    parameters = {"lines": 50, "limit_mb": 1, "record_in": str(tmp_path / "m.csv")}
    with pytest.raises(papermill.PapermillExecutionError, match=r"over the limits: AITER, .*, table"):
        papermill.execute_notebook(notebook, tmp_path / "out.ipynb", parameters, progress_bar=False)
    assert_renews("reading_logs", tmp_path / "m.csv")
