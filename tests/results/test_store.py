import csv
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

import workbench
from workbench import InputError, Problem
from workbench.cli.main import run
from workbench.model.config import Config
from workbench.model.reading import Reading, Stage, Status
from workbench.results import frames
from workbench.results.store import DeviceKey, KernelKey, Row, Store

PROBLEM = Problem(1000, 1000, 500, "bf16", name="=cmd()'; DROP TABLE runs", weight=3)
GPU = DeviceKey("H100", "sm_90", 132, "580")


def row(family, us, stage=Stage.FINAL, spread=0.0, status=Status.OK, **knobs):
    samples = (us * (1 - spread), us, us * (1 + spread)) if status is Status.OK else ()
    reading = Reading(status, "" if samples else "why <not>", stage, samples)
    key = KernelKey(family, Config(knobs).key, "hash", "cc 1")
    return Row(PROBLEM, key, "_".join([family, *map(str, knobs.values())]), {"registers": 40}, reading)


@pytest.fixture
def stored(db):
    def stored(*rows, device=GPU):
        with closing(Store(db)) as store:
            run = store.begin_run(
                [PROBLEM], "burst", 0, len(rows), [], {"device": device.device, "problems": 1}
            )
            store.append(run, device, rows)
            store.end_run(run, "complete", 1)
        return workbench.open_results(db)

    return stored


def test_derived_figures(stored):
    (best,) = stored(row("vendor", 12.5), row("own", 10, tile_m=64)).best().itertuples()
    assert (best.tflops, best.speedup, best.gbps) == pytest.approx((100, 1.25, 400))
    assert (best.tile_m, best.registers, best.weight) == (64, 40, 3)


def test_final_readings_decide_and_a_later_failure_unseats(stored):
    lucky = row("own", 8, Stage.SCREENING, tile_m=1)
    assert stored(lucky, row("own", 10, tile_m=2), row("own", 11, tile_m=3)).best()["tile_m"].item() == 2
    assert stored(row("own", 0, status=Status.MISMATCH, tile_m=2)).best()["tile_m"].item() == 3


@pytest.mark.parametrize(("us", "spread", "winner"), [(9, 0, "own"), (9.98, 0, "vendor"), (9, 0.2, "vendor")])
def test_the_baseline_stays_unless_clearly_beaten(stored, us, spread, winner):
    results = stored(row("vendor", 10), row("own", us, spread=spread, tile_m=1))
    assert results.best()["family"].item() == winner
    assert results.best(vendor=False)["family"].item() == "own"


def test_a_later_run_on_a_busier_machine_makes_no_speedup(stored):
    stored(row("vendor", 10), row("old", 10.2, tile_m=1))
    results = stored(row("vendor", 15), row("new", 16, tile_m=1))
    assert results.df.set_index("family")["baseline_us"].to_dict() == {"old": 10, "vendor": 15, "new": 15}
    assert results.best()["family"].item() == "vendor"
    assert stored(row("later", 12, Stage.SCREENING, tile_m=1)).df["baseline_us"].iloc[-1] == 15


def test_there_is_no_winner_when_every_kernel_failed(stored):
    results = stored(row("own", 0, status=Status.CRASHED, tile_m=1))
    assert results.best().empty
    assert not results.passed


def test_a_run_whose_final_stayed_noisy_says_that_it_is_unreliable(stored):
    assert "Unreliable" not in str(
        stored(row("vendor", 10, spread=0.05), row("own", 9, spread=0.05, tile_m=1))
    )
    noisy = stored(row("vendor", 10, spread=0.4), row("own", 9, spread=0.4, tile_m=1))
    assert "Unreliable: the finals of 1 of 1 problem have noise of up to 30%" in str(noisy)


def test_devices_are_never_mixed(stored):
    stored(row("vendor", 10), row("own", 5, tile_m=1))
    results = stored(row("vendor", 40), row("own", 10, tile_m=1), device=GPU._replace(device="H200"))
    assert results.best().set_index("device")["speedup"].to_dict() == {"H100": 2, "H200": 4}
    with pytest.raises(InputError, match="device='H100' or 'H200'"):
        workbench.plots.heatmap(results)
    assert workbench.plots.speedups(results, device="H200").data[0].y == (3,)


def test_a_partition_of_a_card_gets_a_summary_of_its_own(stored):
    stored(row("vendor", 10), row("own", 5, tile_m=1))
    summary = repr(stored(row("vendor", 80), row("own", 10, tile_m=1), device=GPU._replace(cu_count=16)))
    assert ("reach 2.000x" in summary, "reach 8.000x" in summary) == (True, True)


def test_the_csv_starts_with_the_promised_columns_and_holds_no_formula(stored, tmp_path):
    stored(row("own", 10, tile_m=64, note="@sum"), row("vendor", 10)).to_csv(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        header, *lines = csv.reader(file)
    assert (
        ",".join(header[:13])
        == "M,N,K,dtype,family,kernel,status,reason,latency_us,tflops,noise,error,tile_m"
    )
    own = dict(zip(header, lines[0], strict=True))
    assert (own["tile_m"], own["note"], own["name"]) == ("64", "'@sum", "'" + PROBLEM.name)


def test_the_heatmap_marks_the_winner_and_tells_failures_from_skips(stored):
    results = stored(
        row("vendor", 20),
        row("own", 10, tile_m=64, tile_n=8, stages=2),
        row("own", 50, tile_m=64, tile_n=8, stages=3),
        row("own", 25, tile_m=64, tile_n=128),
        row("own", 0, status=Status.SKIPPED, tile_m=128, tile_n=8),
        row("own", 0, status=Status.MISMATCH, tile_m=128, tile_n=128),
    )
    figure = workbench.plots.heatmap(results)
    blanks, values = figure.to_dict()["data"]
    assert (values["x"], values["y"]) == (["8", "128"], ["64", "128"])
    assert values["z"] == [[pytest.approx(100), pytest.approx(40)], [None, None]]
    assert values["text"][0] == ["<b>100★</b>", "<b>40</b>"]
    assert (blanks["z"][1], blanks["text"][1]) == (
        [0, 1],
        ["skipped", '<span style="color:white">mismatch</span>'],
    )
    assert "why &lt;not&gt;" in values["hovertext"][1][1]
    assert figure.layout.title.subtitle.text == "bf16, measured on H100. The vendor library: 50. 1 failure"
    assert workbench.plots.heatmap(results, x="tile_n", y="shape").data[1].x == ("8", "128", "vendor")
    with pytest.raises(InputError, match="unknown axis 'tile_q'"):
        workbench.plots.heatmap(results, x="tile_q")


def test_readings_are_append_only_and_the_journal_suits_a_network_disk(stored, db):
    stored(row("vendor", 10))
    with closing(sqlite3.connect(db)) as sql:
        assert sql.execute("PRAGMA journal_mode").fetchone() == ("delete",)
        with pytest.raises(sqlite3.IntegrityError, match="append-only"):
            sql.execute("DELETE FROM readings")


def test_a_newer_store_and_a_strangers_files_are_refused_untouched(stored, db, tmp_path):
    stored(row("vendor", 10))
    for path, statement in ((db, "PRAGMA user_version = 99"), (tmp_path / "other.db", "CREATE TABLE t (x)")):
        with closing(sqlite3.connect(path)) as sql:
            sql.execute(statement)
    (tmp_path / "notes.txt").write_text("dear diary " * 99)
    for name, message in (
        (db.name, "newer release"),
        ("other.db", "not a result"),
        ("notes.txt", "not a result"),
    ):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(InputError, match=message):
            Store(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_opening_a_missing_store_does_not_make_one(db):
    with pytest.raises(InputError, match="no result store"):
        workbench.open_results(db)
    assert not db.exists()


def test_one_run_is_read_without_the_other_runs_problems(stored, db, monkeypatch):
    stored(row("vendor", 12), row("own", 10, tile_m=1), row("own", 9, tile_m=2))
    others = [Problem(m, 8, 8, "bf16") for m in range(1, 201)]
    rows = [
        replace(row(family, 5, tile_m=problem.M), problem=problem)
        for problem in others
        for family in ("vendor", "own")
    ]
    rows.append(replace(row("own", 0, status=Status.MISMATCH, tile_m=2), problem=others[0]))
    with closing(Store(db)) as store:
        store.append(store.begin_run(others, "burst", 0, len(rows), [], {}), GPU, rows)

    fetched = []

    def counting(*arguments, connect=sqlite3.connect, **options):
        sql = connect(*arguments, **options)
        sql.row_factory = lambda _, values: fetched.append(values) or values
        return sql

    monkeypatch.setattr(sqlite3, "connect", counting)
    policy = workbench.fit_policy(db, "table", run=1)
    assert len(fetched) < 100
    assert [kernel.name for kernel in policy.barred] == ["own_2"]  # It was wrong in the other run.


def test_pages_of_readings_join_up(stored, db, monkeypatch):
    stored(
        *(
            row("own", 10 + tile, status=Status.ZERO if tile % 3 else Status.OK, tile_m=tile)
            for tile in range(7)
        )
    )
    with closing(Store(db)) as store:
        store.begin_run([PROBLEM], "burst", 0, 4, [1, 3, 4, 7], {})
    monkeypatch.setattr(frames, "_PAGE_ROWS", 3)
    for number, tiles in ((1, range(7)), (2, [0, 2, 3, 6])):
        found = workbench.open_results(db, run=number).history().fillna({"latency_us": 0})
        assert found[["tile_m", "status", "latency_us"]].to_numpy().tolist() == [
            [tile, "zero", 0] if tile % 3 else [tile, "ok", 10 + tile] for tile in tiles
        ]


@pytest.mark.parametrize("value", ['{"cut', "7"])
@pytest.mark.parametrize("field", ["runs.details", "problems.spec", "kernels.config", "kernels.stats"])
def test_a_damaged_field_is_one_line_and_is_never_merged(stored, db, tmp_path, capsys, field, value):
    stored(row("own", 10, tile_m=1))
    with closing(sqlite3.connect(db)) as sql, sql:
        sql.execute("UPDATE {} SET {} = ?".format(*field.split(".")), [value])
    for command in (["results", "--db", db], ["import", db, "--db", tmp_path / "other.db"]):
        assert run(list(map(str, command))) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert all(part in line for part in (str(db), "damaged", field))


@pytest.mark.parametrize(
    "change", ["samples_us = '[1,'", "latency_us = 'x'", "samples = 'x'", "kernel_id = 9"]
)
def test_a_damaged_reading_is_reported(stored, db, change):
    stored(row("own", 10, tile_m=1), row("own", 10, tile_m=2))
    with closing(sqlite3.connect(db)) as sql, sql:
        sql.execute("DROP TRIGGER readings_refuse_update")
        sql.execute(f"UPDATE readings SET {change} WHERE id = 2")
    with pytest.raises(workbench.WorkbenchError, match="damaged"):
        workbench.open_results(db).history()
