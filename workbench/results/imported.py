"""Adding another tool's results to a store, as a run of their own."""

import hashlib
import json
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.results.store import DeviceKey, Ids, Row, insert_readings


@dataclass(frozen=True)
class ImportedRun:
    source: str
    device: DeviceKey
    mode: str
    rows: Sequence[Row]

    @property
    def uid(self) -> str:
        """From what the rows say, so that a file is known again under another name, order or encoding."""
        said = sorted(
            repr((vars(row.problem), row.kernel, row.name, dict(row.figures), row.reading, row.spread))
            for row in self.rows
        )
        return hashlib.sha256(repr((self.device, self.mode, said)).encode()).hexdigest()[:32]


def add_run(sql: sqlite3.Connection, run: ImportedRun) -> int:
    """Returns how many readings were new: all, or none."""
    problems = {row.problem: row.problem for row in run.rows}.values()
    details = {
        "device": run.device.device,
        "arch": run.device.arch,
        "problems": len(problems),
        "source": run.source,
    }
    added = sql.execute(
        "INSERT OR IGNORE INTO runs (uid, started, origin, mode, cells, details, outcome) "
        "VALUES (?, ?, 'imported', ?, ?, ?, 'complete')",
        (run.uid, time.time(), run.mode, len(run.rows), json.dumps(details)),
    )
    if not added.rowcount or (number := added.lastrowid) is None:
        return 0
    ids = Ids(sql)
    sql.executemany(
        "INSERT INTO labels VALUES (?, ?, ?, ?)",
        [(number, ids.problem(p), p.name, p.weight) for p in problems],
    )
    insert_readings(sql, ids, number, run.device, run.rows)
    return len(run.rows)
