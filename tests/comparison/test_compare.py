import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import workbench
from workbench.model.paths import bundled
from workbench.model.reading import Status

KERNEL = """
    import time
    import numpy as np

    DEVICE = "cpu"
    SPACE = {space}

    def gemm(a, b, out, **config):
        np.matmul(a, b.T, out=out)
        {then}
"""


def verdicts(out, column="verdict"):
    """By tile_m."""
    rows = pd.read_csv(io.StringIO(out)).query("family != 'vendor'")
    return {json.loads(row["config"])["tile_m"]: row[column] for _, row in rows.iterrows()}


@pytest.fixture
def sweep(machine, tiles):
    def sweep(*tile_m, **options):
        options = {"family": "cpu", "fresh": True, "progress": False} | options
        return workbench.sweep("64x64x64", tiles(*tile_m), **options)

    return sweep


def test_every_verdict_worst_first(machine, sweep, cli):
    sweep(6, 12, 18, 24, 30, 36)
    factors = {6: Status.MISMATCH, 18: 1.1, 24: 0.9, 30: 1.029}
    machine.factor = lambda cell: factors.get(cell.tile_m, 1)
    sweep(6, 18, 24, 30, 36, 42)
    status, out, err = cli("compare 1 last")
    assert status == 1
    assert list(verdicts(out)) == [6, 18, 12, 24, 30, 36, 42]
    assert " ".join(verdicts(out).values()) == "broken slower missing faster ambiguous same new"
    assert "mismatch: as planted" in err


@pytest.mark.parametrize(
    ("noise", "threshold", "verdict"),
    [(0.001, 0.03, "slower"), (0.001, 0.2, "same"), (0.3, 0.03, "ambiguous")],
)
def test_the_same_change_is_judged_by_the_noise_and_the_threshold(machine, sweep, noise, threshold, verdict):
    old = sweep(48)
    machine.factor = lambda cell: 1.1 if cell.family == "cpu" else 1
    new = sweep(48)
    new.df["noise"] = noise
    found = workbench.compare(old, new, threshold=threshold)
    assert found.df.query("family == 'cpu'")["verdict"].tolist() == [verdict]
    assert found.passed == (verdict != "slower")


def test_compile_times_get_verdicts_too(machine, sweep, cli):
    sweep(6, 12, 18, 24, 30, 36, compile_only=True, db="old.db")
    machine.stats = lambda cell: {"compile_s": {6: 2, 12: 0.5}.get(cell.tile_m, 1 + cell.tile_m / 1e4)}
    sweep(6, 12, 18, 24, 30, 36, compile_only=True, db="new.db")
    status, out, err = cli("compare old.db new.db")
    assert (status, verdicts(out, "compile_verdict")[6]) == (0, "slower")
    assert err.startswith("Compile time of 6 builds: 1 slower, 1 faster, 4 same")


def test_it_says_when_devices_or_modes_differ(sweep, cli, refused):
    sweep(48).df.assign(device="NVIDIA H100").to_csv("h100.csv", index=False)
    sweep(48, mode="sustained", db="hot.db")
    err = cli("compare h100.csv hot.db")[2]
    assert "The devices differ: NVIDIA H100 before, CPU" in err
    assert "The timing modes differ: burst before, sustained now" in err

    sweep(48, db="hot.db")
    assert "a mixture; choose a device, a mode or a run" in refused("compare h100.csv hot.db")
    assert "modes differ" not in cli("compare h100.csv hot.db --mode burst")[2]


def test_nothing_in_common_fails_and_a_shared_reading_is_named(sweep, cli):
    sweep(48), sweep(48, layout="rrr")
    err = cli("compare 1 1")[2]
    assert ("the very same reading for 2 cells" in err, "1 from the build cache" in err) == (True, True)
    status, _, err = cli("compare 1 2")
    assert (status, err.splitlines()[0]) == (1, "No cells in common: 1 missing, 1 new")


def test_noisy_readings_are_the_same_as_their_own_csv(machine, sweep):
    machine.noise = 0.2
    (results := sweep(6, 12)).to_csv("own.csv")
    assert set(workbench.compare("own.csv", results).df["verdict"]) == {"same"}


def test_a_kernels_name_stays_text(sweep, cli):
    rows = sweep(48).df.assign(kernel="=<b>bold</b>")
    rows.to_csv("old.csv", index=False)
    rows.assign(status="failed", latency_us=None, reason="<i>why</i>").to_csv("new.csv", index=False)
    html = workbench.compare("old.csv", "new.csv")._repr_html_()
    assert ("&lt;b&gt;" in html, "<b>" in html, "<i>" in html) == (True, False, False)
    assert ",'=<b>bold</b>," in cli("compare old.csv new.csv")[1]


def test_two_kernel_files_are_really_timed_in_alternation(write, cli, quick_sweeps):
    """The one sleeps for several hundred times as long as the other works."""
    write("old/k.py", KERNEL.format(space={"tile_m": [1]}, then=""))
    write("new/k.py", KERNEL.format(space={"tile_m": [1]}, then="time.sleep(0.002)"))
    status, out, err = cli("compare old/k.py new/k.py --problems 8x8x8")
    assert (status, verdicts(out)) == (1, {1: "slower"})
    assert "identical" not in err
    assert not Path("results.db").exists()


def test_a_knob_on_and_off_meets_in_each_final_and_drift_cancels(machine, tiles):
    machine.factor = lambda cell: (1 + cell.turn) * (1.05 if (cell.tile_m, cell.tile_k) == (6, 128) else 1)
    found = workbench.compare(
        "tile_k=64", {"tile_k": 128}, family="cpu", problems="8x8x8", space=tiles(6, 12, 18)
    )
    assert found.df["verdict"].tolist() == ["slower", "same", "same"]
    finals = [
        sorted((cell.tile_m, cell.tile_k) for cell in final) for turn in machine.turns for final in turn
    ]
    assert finals == [[(6, 64), (6, 128), (12, 64), (12, 128)], [(18, 64), (18, 128)]] * 3


def test_a_refactored_copy_of_a_familys_sources_is_the_same_but_compiles_slower(machine, tiles):
    source = Path(shutil.copytree(bundled("kernels", "cpu"), "mine"), "gemm.c")
    compare = lambda: workbench.compare("cpu", "mine", problems="8x8x8,9x9x9", space=tiles(48))  # noqa: E731
    assert "The two variants are identical" in compare().notes

    source.write_text(source.read_text() + "// Refactored.\n")
    machine.stats = lambda cell: {"compile_s": (2 if "Refactored" in cell.source else 1) + cell.M / 1e3}
    found = compare()
    assert found.passed
    assert "2 cells: 2 same" in str(found)
    assert "Compile time of 1 build: 1 slower" in str(found)


def test_variants_may_differ_in_their_knobs_and_a_broken_one_fails(machine, write, cli):
    write("old.py", KERNEL.format(space={"tile_m": [1, 2], "unroll": [1, 2]}, then=""))
    write("new.py", KERNEL.format(space={"tile_m": [1, 2]}, then=""))
    machine.factor = lambda cell: Status.MISMATCH if (cell.family, cell.tile_m) == ("new.py", 2) else 1
    status, out, err = cli("compare old.py new.py --problems 8x8x8")
    assert (status, verdicts(out)) == (1, {1: "same", 2: "broken"})
    assert "take their first legal value: unroll" in err


def test_bad_input_gets_one_line(sweep, write, refused):
    rows = sweep(48).df
    rows.assign(latency_us=-1).to_csv("negative.csv", index=False)
    pd.concat([rows, rows]).to_csv("twice.csv", index=False)
    write("notes/to-do.txt", "all of it")
    variants = "--family cpu --problems 8x8x8"
    for line, message in {
        "1 9": "unknown run 9",
        "1 absent.db": "there is no file absent.db",
        "1 recorded:absent": "unknown recording",
        "old.py new.py": "give --problems",
        "1 notes/to-do.txt": "it has no column M",
        "1 negative.csv": "line 2: latency_us cannot be '-1'",
        "1 twice.csv": "line 4: an earlier line is about the same cell",
        "1 1 --threshold 5": "a share between 0 and 1",
        "1 1 --device h100": "unknown device 'h100'",
        "1 1 --max-instances 1": "needs problems",
        "results.db results.db --db results.db": "neither does",
        f"tile_q=1 tile_q=2 {variants}": "unknown knob 'tile_q'",
        f"tile_m=48 tile_m=7 {variants}": "tile_m must be a multiple of micro_m",
        f"cpu notes {variants}": "notes holds none of cpu's sources",
        f"cpu results.db {variants}": "is no variant",
        f"cpu cpu {variants} --db results.db": "takes no --db",
    }.items():
        assert message in refused(f"compare {line}")


def test_sides_with_nothing_in_common_say_why():
    notes = workbench.compare("recorded:h100-fp16", "recorded:h100-triton").notes
    assert "The datatypes differ: fp16 before, bf16 now" in notes
    assert "The families differ: hopper, vendor before, triton, vendor now" in notes


def test_two_recorded_runs_of_the_same_code_seldom_differ():
    """They are from two hosts, where cuBLAS's own times differ, so most cells are ambiguous."""
    first, second = "recorded:h100-dense", "recorded:h100-repeat"
    shares = (
        workbench.compare(first, second).df.dropna(subset="change")["verdict"].value_counts(normalize=True)
    )
    assert shares["slower"] + shares["faster"] < 0.01
    assert shares["same"] > 0.15


def test_a_csv_of_release_0_1_may_have_a_knob_named_batch(machine, tiles, db):
    rows = workbench.sweep("64x64x64", tiles(48), family="cpu", progress=False).df
    old = rows.drop(columns=["activation", "accumulate"]).assign(batch=rows["tile_m"])
    old.to_csv("old.csv", index=False)
    assert workbench.compare("old.csv", db).passed


def test_variants_are_timed_on_the_kind_that_the_flags_name(machine, cli, refused):
    flags = "--family cpu --max-instances 1 --batch 3 --activation silu"
    _, out, _ = cli(f"compare tile_k=64 tile_k=128 --problems 64x64x64 {flags}")
    assert pd.read_csv(io.StringIO(out))[["batch", "activation"]].to_numpy().tolist() == [[3, "silu"]]
    assert "apply to --problems" in refused("compare old.db new.db --batch 3")
