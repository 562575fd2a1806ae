"""Stores that a release wrote. The files in `released/` are never written again."""

import io
import itertools
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import workbench
from workbench import Problem
from workbench.model.problem import problem_of
from workbench.model.reading import Reading, Status
from workbench.results.schema import MIGRATIONS, v1_spec
from workbench.results.store import DeviceKey, KernelKey, Row, Store, problem_key

RELEASED = Path(__file__).with_name("released")
each_store = pytest.mark.parametrize("path", sorted(RELEASED.glob("*.db")), ids=lambda path: path.name)


def assert_whole(db, released):
    expected = pd.read_csv(released.with_suffix(".csv"))
    found = workbench.open_results(db).history()[list(expected)].head(len(expected))
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(found.to_csv(index=False))), expected)


def version(db):
    with closing(sqlite3.connect(db)) as sql:
        return sql.execute("PRAGMA user_version").fetchone()[0]


def test_every_version_has_a_sample():
    assert set(map(version, RELEASED.glob("*.db"))) == {*range(1, len(MIGRATIONS) + 1)}


def test_a_store_of_every_kind_gives_its_problems_its_resumed_rows_and_a_policy(db):
    shutil.copyfile(RELEASED / "v2-kinds.db", db)
    results = workbench.open_results(db, run=2)
    assert results.df.groupby(["run", "status"]).size().to_dict() == {
        (1, "ok"): 6,
        (2, "ok"): 30,
        (2, "skipped"): 2,
    }
    problems = set(map(problem_of, results.df.to_dict("records")))
    assert len(problems) == 13
    assert problems > {
        Problem(96, 64, 128, "bf16", experts=4, experts_per_token=2, activation="swiglu"),
        Problem(12, 32, 64, "w4a16_mxfp4", experts=3, routing=(5, 0, 7)),
        Problem(8, 32, 64, "w4a16_nvfp4", experts=4, routing="uniform"),
        Problem(8, 32, 64, "w4a16_int4_g32_zp", out_dtype="fp16"),
        Problem(8, 32, 64, "fp32", batch=3),
        Problem(8, 32, 64, "bf16", activation="gelu", d_operands=["bias"]),
        Problem(8, 32, 64, "fp16", out_dtype="fp32", accumulate=True),
    }
    policy = workbench.fit_policy(db, "table", dtype="w4a16_nvfp4")
    assert sorted(policy.shapes) == [(8, 32, 64, 1, 4), (96, 64, 128, 1, 4)]


@each_store
def test_reading_gives_every_row_and_leaves_the_file_as_it_is(path, db):
    shutil.copyfile(path, db)
    assert_whole(db, path)
    assert db.read_bytes() == path.read_bytes()


@each_store
def test_writing_migrates_and_keeps_every_row(path, db):
    shutil.copyfile(path, db)
    problem = Problem(8, 8, 8, "bf16", batch=2, activation="gelu")
    row = Row(problem, KernelKey("ours", "{}", "hash", "cc"), "ours", {}, Reading(Status.OK, samples_us=(5,)))
    with closing(Store(db)) as store:
        run = store.begin_run([problem], "burst", 0, 1, [], {"device": "H100", "problems": 1})
        store.append(run, DeviceKey("H100", "sm_90", 132, "580"), [row])
    assert version(db) == len(MIGRATIONS)
    assert_whole(db, path)
    added = workbench.open_results(db).history().iloc[len(pd.read_csv(path.with_suffix(".csv"))) :]
    assert added[["batch", "activation", "latency_us"]].to_numpy().tolist() == [[2, "gelu", 5]]


@each_store
def test_merging_takes_every_row_and_leaves_the_source_as_it_is(path, db, tmp_path):
    source = shutil.copyfile(path, tmp_path / "source.db")
    for _ in range(2):
        workbench.import_results(source, db=db)
    assert_whole(db, path)
    assert len(workbench.open_results(db).history()) == len(workbench.open_results(source).history())
    assert source.read_bytes() == path.read_bytes()


KILLED_AT_EACH_STEP = """
import os, signal, shutil, sys
from pathlib import Path
from workbench.results import database, schema

steps = list(schema.MIGRATIONS[1])
for done in range(1, len(steps) + 1):
    copy = Path(shutil.copyfile(sys.argv[1], f"{sys.argv[2]}/{done}.db"))
    if (child := os.fork()) == 0:
        schema.MIGRATIONS[1][:] = [*steps[:done], "SELECT die()"]
        store = database.Database(copy, create=False)
        store.connection.execute("PRAGMA cache_size = 1")  # So that changed pages reach the file.
        store.connection.create_function("die", 0, lambda: os.kill(os.getpid(), signal.SIGKILL))
        store._migrate()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_migration_that_is_killed_at_any_step_loses_nothing(tmp_path):
    released = RELEASED / "v1.db"
    ends = subprocess.check_output([sys.executable, "-c", KILLED_AT_EACH_STEP, released, tmp_path], text=True)
    assert ends.split() == [str(-signal.SIGKILL)] * len(MIGRATIONS[1])
    copies = list(tmp_path.glob("*.db"))
    assert any(copy.read_bytes() != released.read_bytes() for copy in copies)
    for copy in copies:
        assert_whole(copy, released)
        assert version(copy) == 1
        Store(copy).close()
        assert_whole(copy, released)


def test_a_migrated_problem_has_the_key_that_a_sweep_looks_for():
    outputs = {"fp32": ["fp32"], "fp16": ["fp16"], "bf16": ["bf16"], "mxfp8": ["fp16"], "mxfp4": ["fp16"]}
    outputs |= dict.fromkeys(["fp8", "int8", "fp8_block"], ("bf16", "fp16"))
    for dtype, layout, added in itertools.product(outputs, ["rcr", "ccr"], [(), ("bias", "residual")]):
        for out_dtype, fast in itertools.product(outputs[dtype], {False, dtype == "fp8"}):
            problem = Problem(
                1, 2, 3, dtype, layout, out_dtype=out_dtype, d_operands=added, fast_accumulation=fast
            )
            assert v1_spec(dtype, out_dtype, layout, "+".join(added), fast) == problem_key(problem)[-1]
