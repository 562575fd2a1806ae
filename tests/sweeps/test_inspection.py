"""`inspect_kernel` and the summaries, on rows of today's kernels and of earlier ones."""

import shlex
import shutil
import sqlite3
from contextlib import closing

import pytest

import workbench
from workbench import InputError, Problem
from workbench.cli.main import run
from workbench.sweeps.cell_details import command_for

ONE_KERNEL = {"pipeline": "pack_ab", "tile_m": 48, "tile_n": 64, "micro_n": 16}
KERNEL = "cpu_bf16_pack_ab_48x64x256_6x16"
FUSED = Problem(8, 8, 8, "bf16", batch=3, activation="relu", accumulate=True, out_dtype="fp32")


@pytest.fixture(scope="module")
def results(tmp_path_factory, quick_sweeps):
    db = tmp_path_factory.mktemp("inspection") / "results.db"
    return workbench.sweep([Problem(8, 8, 8, "bf16"), FUSED], ONE_KERNEL, family="cpu", db=db, progress=False)


@pytest.fixture
def edited(results, db):
    """A copy of the results, with these assignments made to the kernel's row."""

    def edited(assignments):
        shutil.copyfile(results.path, db)
        with closing(sqlite3.connect(db)) as sql, sql:
            sql.execute(f"UPDATE kernels SET {assignments} WHERE family = 'cpu'")
            sql.execute("UPDATE runs SET origin = 'recorded'")
        return workbench.open_results(db)

    return edited


def test_a_label_chooses_among_the_builds_of_one_name(results):
    label = "8x8x8 (batch 3, relu, accumulate, to fp32)"
    with pytest.raises(InputError, match="give shape") as refusal:
        workbench.inspect_kernel(results, KERNEL)
    assert label in str(refusal.value)
    code = workbench.inspect_kernel(results, KERNEL, shape=label)
    assert "#define ACTIVATION activation_relu" in code.source
    assert code.note == ""
    assert "Earlier" not in repr(results)


def test_problems_that_differ_only_in_layout_or_d_operands_get_longer_labels(db):
    problems = [Problem(8, 8, 8, "bf16"), Problem(8, 8, 8, "bf16", d_operands=["bias"])]
    results = workbench.sweep(problems, ONE_KERNEL, family="cpu", db=db, compile_only=True, progress=False)
    with pytest.raises(InputError, match="give shape") as refusal:
        workbench.inspect_kernel(results, KERNEL, shape="8x8x8")
    labels = sorted(str(refusal.value).partition("shape: ")[2].split(", "))
    assert labels == ["8x8x8 bf16 rcr", "8x8x8 bf16 rcr bias"]
    assert workbench.inspect_kernel(results, KERNEL, shape=labels[1]).kernel == KERNEL


def test_rows_of_earlier_kernels_say_so_and_show_todays_source(edited, capsys):
    earlier = edited("source_hash = 'earlier'")
    note = "Earlier kernels in 2 rows: the source of cpu has changed since."
    assert note in repr(earlier)
    assert note in earlier._repr_html_()
    assert "with earlier kernels" in workbench.plots.speedups(earlier).layout.title.subtitle.text
    assert run(["results", "--db", str(earlier.path)]) == 0
    assert note in capsys.readouterr().err
    with pytest.warns(UserWarning, match="built from today's cpu source"):
        code = workbench.inspect_kernel(earlier, KERNEL, shape="8x8x8")
    assert "#define ACTIVATION activation_none" in code.source
    assert "earlier kernel" in code._repr_html_()


def test_another_launch_version_is_no_earlier_kernel(edited):
    assert "Earlier" not in repr(edited("source_hash = source_hash || '-9.9'"))


def test_an_earlier_kernel_whose_knobs_are_gone_is_refused(edited):
    earlier = edited("source_hash = 'earlier', config = json_set(config, '$.unroll', 2)")
    with pytest.raises(InputError, match="today's source cannot build: the knobs differ in unroll"):
        workbench.inspect_kernel(earlier, KERNEL, shape="8x8x8")


def test_the_command_for_a_cell_names_its_whole_problem(results, capsys):
    cell = results.df[(results.df["batch"] == 3) & (results.df["family"] == "cpu")].iloc[0]
    words = shlex.split(command_for(cell))
    flags = words[words.index("--problems=8x8x8") + 1 : words.index("--mode=burst")]
    assert run(["shapes", "8x8x8", *flags]) == 0
    assert workbench.load_problems(capsys.readouterr().out) == [FUSED]
