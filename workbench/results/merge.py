"""Merging one store into another.

A run is known by its uid. Its readings are only ever appended, so where both stores have a run, the shorter
copy is the beginning of the longer one.
"""

import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from workbench.model.errors import InputError
from workbench.results.database import Database, show_as_present
from workbench.results.store import PROBLEM_KEY, DeviceKey, Ids, KernelKey, insert_reused

_SHARED = {
    "devices": DeviceKey._fields,
    "problems": PROBLEM_KEY,
    "kernels": (*KernelKey._fields, "kernel", "stats"),
}
_JSON_COLUMNS = [
    ("runs", "details", "object"),
    ("problems", "spec", "object"),
    ("kernels", "config", "object"),
    ("kernels", "stats", "object"),
    ("readings", "samples_us", "array"),
]
_RUN = "uid, started, origin, mode, seed, cells, details, outcome, elapsed_s"
_CATCH_UP = """UPDATE runs SET cells = max(cells, ?), outcome = ?, elapsed_s = ?
    WHERE id = ? AND outcome = 'unfinished'"""
_RESUMED = """SELECT r.id FROM reused u CROSS JOIN readings r ON r.id BETWEEN first_id AND last_id
    WHERE u.run_id = ?"""


@contextmanager
def snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """A temporary copy, so that a sweep can go on writing, and no two merges lock each other out."""
    with closing(sqlite3.connect("")) as copy:
        with closing(Database(path, create=False)) as source, source.transaction(write=False) as sql:
            version = source.version()  # Takes the lock, within the time limit.
            sql.backup(copy)
            if (
                copy.execute("PRAGMA quick_check").fetchone() != ("ok",)
                or copy.execute("PRAGMA foreign_key_check").fetchone()
            ):
                raise InputError(f"the store {path} is damaged, as by a copy that was made during a sweep")
        show_as_present(copy, version)
        for table, column, kind in _JSON_COLUMNS:
            value = f"CASE WHEN json_valid({column}) THEN json_type({column}) END"
            if copy.execute(f"SELECT 1 FROM {table} WHERE {value} IS NOT ?", [kind]).fetchone():
                raise InputError(f"the store {path} is damaged: {table}.{column} is not a JSON {kind}")
        yield copy


def merge(sql: sqlite3.Connection, source: sqlite3.Connection) -> tuple[int, int]:
    """Returns how many readings were new, and how many were there already."""
    ids, runs = Ids(sql), {}
    devices, problems, kernels = (
        {
            old: ids.of(table, names, row)
            for old, *row in source.execute(f"SELECT id, {', '.join(names)} FROM {table}")
        }
        for table, names in _SHARED.items()
    )
    for old, *run in source.execute(f"SELECT id, {_RUN} FROM runs ORDER BY id"):
        sql.execute(f"INSERT OR IGNORE INTO runs ({_RUN}) VALUES (?{', ?' * 8})", run)
        uid, *_, cells, _, outcome, elapsed_s = run
        (runs[old],) = sql.execute("SELECT id FROM runs WHERE uid = ?", [uid]).fetchone()
        sql.execute(_CATCH_UP, (cells, outcome, elapsed_s, runs[old]))
    for run_id, problem, *label in source.execute("SELECT * FROM labels"):
        sql.execute(
            "INSERT OR IGNORE INTO labels VALUES (?, ?, ?, ?)", (runs[run_id], problems[problem], *label)
        )

    in_run = "SELECT id FROM readings WHERE run_id = ? ORDER BY id"
    held = {old: deque(row[0] for row in sql.execute(in_run, (new,))) for old, new in runs.items()}
    readings, added = {}, 0
    for old, run_id, device, problem, kernel, *rest in source.execute("SELECT * FROM readings ORDER BY id"):
        if held[run_id]:
            readings[old] = held[run_id].popleft()
            continue
        values = (runs[run_id], devices[device], problems[problem], kernels[kernel], *rest)
        readings[old] = sql.execute(
            f"INSERT INTO readings VALUES (NULL{', ?' * len(values)})", values
        ).lastrowid
        added += 1

    for old, new in runs.items():  # Each round of refinement can resume from more readings.
        theirs = {readings[reading] for (reading,) in source.execute(_RESUMED, [old])}
        insert_reused(sql, new, theirs.difference(reading for (reading,) in sql.execute(_RESUMED, [new])))
    return added, len(readings) - added
