"""Every view says so where the baseline timed another job than the problem."""

import io
from contextlib import closing

import pandas as pd
import pytest

import workbench
from workbench import Problem, plots
from workbench.cli.main import run
from workbench.model.reading import Reading, Stage, Status
from workbench.results.store import DeviceKey, KernelKey, Row, Store
from workbench.sweeps.cell_details import describe_cell

BF16 = "torch.mm in bf16, on dequantised operands"
REFUSED = f"{BF16} (with block scales, PyTorch refuses it: N)"
SAME, OTHER = Problem(8, 128, 512, "fp8_block"), Problem(8, 200, 512, "fp8_block")


def add_run(db, *cells):
    rows = [
        Row(
            problem,
            KernelKey(name.partition("_")[0], '{"tile_m":16}' if "vendor" not in name else "{}", "s", "c"),
            name,
            {},
            Reading(Status.OK, reason, Stage.FINAL, (us,) * 3),
        )
        for problem, name, us, reason in cells
    ]
    with closing(Store(db)) as store:
        problems = list(dict.fromkeys(row.problem for row in rows))
        number = store.begin_run(problems, "burst", 0, len(rows), [], {"device": "Card", "problems": 2})
        store.append(number, DeviceKey("Card", "sm_90", 132, "1"), rows)
        store.end_run(number, "complete", 1)
    return workbench.open_results(db)


@pytest.fixture
def results(db):
    own = [(problem, "mine", 10, "") for problem in (SAME, OTHER)]
    return add_run(db, *own, (SAME, "vendor", 8, ""), (OTHER, "vendor_yardstick", 5, REFUSED))


def test_only_the_same_job_can_win(results):
    assert results.best()["kernel"].tolist() == ["vendor", "mine"]
    assert results.best(vendor=False)["baseline_job"].tolist() == ["", REFUSED]


def test_a_row_keeps_the_job_that_its_own_speedup_is_over(db):
    add_run(db, (SAME, "old", 10, ""), (SAME, "vendor_yardstick", 20, ""))
    rows = add_run(db, (SAME, "new", 10, ""), (SAME, "vendor", 8, "")).df.set_index("family")
    assert rows.loc["old", ["speedup", "baseline_job"]].tolist() == [2, BF16]
    assert rows.loc["new", ["speedup", "baseline_job"]].tolist() == [0.8, ""]


def test_summaries_tables_and_scores_name_the_job(results, tmp_path):
    sentence = f"On 1 of 2 problems (fp8_block) the baseline is another job: {REFUSED}."
    assert sentence in repr(results).splitlines()
    assert "vendor library" not in repr(results)
    assert "<th>baseline_job</th>" in results._repr_html_()
    results.to_csv(tmp_path / "best.csv", best=True)
    assert pd.read_csv(tmp_path / "best.csv")["baseline_job"].iloc[1] == REFUSED
    assert REFUSED in describe_cell(results.best().iloc[1])["Vendor"]
    scores = workbench.score_policies(lambda m, n, k: {"tile_m": 16}, results)
    assert sentence in scores.notes
    assert BF16 in plots.policy_speedups(scores).layout.title.subtitle.text.replace("<br>", " ")


@pytest.mark.parametrize("plot", [plots.speedups, plots.roofline, plots.heatmap])
def test_plots_name_the_job_only_where_there_is_one(results, plot):
    def subtitle(**filters):
        return plot(results, **filters).layout.title.subtitle.text.replace("<br>", " ")

    assert f"In part, the baseline is another job: {BF16}" in subtitle()
    assert f"The baseline is another job: {BF16}" in subtitle(N=200)
    assert "another job" not in subtitle(N=128)


def test_results_and_csvs_of_release_0_1_name_it_too():
    rows = workbench.open_results("recorded:h100-quantized").df
    jobs = rows[rows["speedup"].notna()].groupby("dtype")["baseline_job"].unique().map(list).to_dict()
    int8 = "torch._int_mm alone, with no scales or epilogue"
    assert jobs == {"fp8": [""], "int8": [int8], "mxfp4": [BF16], "mxfp8": [BF16]}
    assert int8 in plots.speedups(
        rows.drop(columns="baseline_job"), dtype="int8"
    ).layout.title.subtitle.text.replace("<br>", " ")


def test_the_command_line_prints_it_beside_the_speedup(db, capfd, write, quick_sweeps):
    space = write("one.json", '{"pipeline": "pack_ab", "tile_m": 48, "tile_n": 64, "micro_n": 16}')
    assert run(["sweep", str(space), *f"--family cpu --dtype mxfp8 --problems 8x8x32 --db {db}".split()]) == 0
    out, err = capfd.readouterr()
    assert pd.read_csv(io.StringIO(out))["baseline_job"].item() == "NumPy in fp32, on converted operands"
    assert "the baseline is another job: NumPy in fp32" in err
