import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from workbench import InputError, Problem, WorkbenchError, import_results, open_results
from workbench.model.config import Config
from workbench.model.reading import Reading, Stage, Status
from workbench.results.store import DeviceKey, KernelKey, Row, Store

PROBLEM = Problem(8, 8, 8, "bf16", name="qkv", weight=3)
HERE, THERE = DeviceKey("H100", "sm_90", 132, "1"), DeviceKey("MI300X", "gfx942", 304, "2")
NUMBERS = ["run", "last_run"]


def row(us, family="own"):
    key = KernelKey(family, Config({} if family == "vendor" else {"tile_m": us}).key, "hash", "cc")
    return Row(
        PROBLEM, key, f"{family}_{us}", {"registers": 40}, Reading(Status.OK, "", Stage.FINAL, (us, us + 1))
    )


def sweep(path, device, rows, reused=(), end=True):
    with closing(Store(path)) as store:
        run = store.begin_run(
            [PROBLEM], "burst", 7, len(rows), reused, {"device": device.device, "problems": 1}
        )
        store.append(run, device, rows)
        if end:
            store.end_run(run, "complete", 1)
    return run


@pytest.fixture
def other(tmp_path):
    path = tmp_path / "other.db"
    sweep(path, THERE, [row(20, "vendor"), row(10), row(12)])
    sweep(path, THERE, [row(11)], reused=[1, 3])
    import_results("M,N,K,dtype,arch,us\n1,2,3,fp16,gfx950,4", path)
    return path


def test_runs_arrive_whole_with_their_origins(db, other):
    sweep(db, HERE, [row(5), row(6)])
    with closing(sqlite3.connect(other)) as sql, sql:
        sql.execute("UPDATE runs SET origin = 'recorded' WHERE id = 1")
    before = other.read_bytes()
    assert import_results(other, db).added == 5
    assert open_results(db).runs["origin"].tolist() == ["measured", "recorded", "measured", "imported"]
    for run in (1, 2, 3):  # The second includes what it resumed from.
        theirs, ours = open_results(other, run=run), open_results(db, run=run + 1)
        pd.testing.assert_frame_equal(
            ours.history().drop(columns=NUMBERS), theirs.history().drop(columns=NUMBERS)
        )
    assert sorted(open_results(db, run=3).df["kernel"]) == ["own_11", "own_12", "vendor_20"]
    assert other.read_bytes() == before


def test_merging_again_back_or_with_itself_adds_nothing_twice(db, other):
    sweep(db, HERE, [row(5), row(6)])
    pairs = [(other, db), (other, db), (db, other), (other, db), (db, db)]
    assert [import_results(*pair).added for pair in pairs] == [5, 0, 2, 0, 0]
    assert len(open_results(db).history()) == len(open_results(other).history()) == 7


def test_a_run_that_was_still_going_is_completed_later(db, tmp_path):
    run = sweep(source := tmp_path / "going.db", THERE, [row(10)], end=False)
    import_results(source, db)
    import_results(source, stale := tmp_path / "stale.db")
    sweep(db, HERE, [row(5)])
    with closing(Store(source)) as store:
        store.append(run, THERE, [row(11)])
        store.end_run(run, "complete", 2)
    done = import_results([source, stale], db)
    merged = open_results(db, run=1)
    assert (done.added, merged.df["kernel"].tolist()) == (1, ["own_10", "own_11"])
    assert merged.runs["outcome"].item() == "complete"


def test_a_run_that_went_on_to_refine_brings_its_new_cells_and_what_it_resumed_from(db, tmp_path):
    sweep(source := tmp_path / "going.db", THERE, [row(9), row(12)])
    run = sweep(source, THERE, [row(10)], reused=[1], end=False)
    import_results(source, db)
    with closing(Store(source)) as store:
        store.extend_run(run, 3, reused=[2])
    for _ in range(2):
        import_results(source, db)
    merged = open_results(db, run=run)
    assert (merged.df["kernel"].tolist(), merged.runs["cells"].item()) == (["own_9", "own_10", "own_12"], 3)


def test_a_sweep_resumes_from_merged_measurements(db, other):
    import_results(other, db)
    with closing(Store(db)) as store:
        assert len(store.earlier(THERE, "burst", PROBLEM)) == 4


def test_a_foreign_or_torn_database_is_refused(db, other, tmp_path):
    with closing(sqlite3.connect(foreign := tmp_path / "foreign.db")) as sql:
        sql.execute("CREATE TABLE runs (id)")
    with pytest.raises(InputError, match="not a result store"):
        import_results([other, foreign], db)
    other.write_bytes(other.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(WorkbenchError, match=r"other\.db"):
        import_results(other, db)
    assert not db.exists()
