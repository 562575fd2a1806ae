"""Opening a store's SQLite file, and transactions on it.

It keeps SQLite's rollback journal: write-ahead logging needs shared memory, which a network file system
does not have. Every write is one immediate transaction, so concurrent writers wait for each other.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from workbench.model.errors import InputError, StoreError, one_line
from workbench.results.recordings import is_recording
from workbench.results.schema import APPLICATION_ID, MIGRATIONS, VIEWS, v1_spec

SQLITE_HEADER = b"SQLite format 3\0"
_BUSY_TIMEOUT_S = 120


class Database:
    def __init__(self, path: Path, create: bool) -> None:
        """`create` opens it for writing: the file is made, or migrated to the present version, if need be."""
        self.path = path
        if create and is_recording(path):
            raise InputError(f"the recording {path.stem} is read-only: import it into a store of your own")
        try:
            if path.is_dir():
                raise InputError(f"{path} is a folder, not a result store")
            if create:
                path.parent.mkdir(parents=True, exist_ok=True)
            elif not path.exists():
                raise InputError(f"there is no result store at {path}")
        except OSError as error:
            raise StoreError(f"cannot open the store {path}: {error.strerror}") from None
        with self._explained():
            self.connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S, isolation_level=None)
        try:
            if create:
                self._migrate()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def transaction(self, write: bool) -> Iterator[sqlite3.Connection]:
        with self._explained():
            self.connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield self.connection
                self.connection.commit()
            except BaseException:
                self.connection.rollback()
                raise

    def close(self) -> None:
        self.connection.close()

    def _migrate(self) -> None:
        with self.transaction(write=False):
            if self.version(may_be_empty=True) == len(MIGRATIONS):
                return
        with self.transaction(write=True) as sql:  # One transaction, so a kill leaves the old version whole.
            sql.create_function("v1_spec", 5, v1_spec, deterministic=True)
            for statements in MIGRATIONS[self.version(may_be_empty=True) :]:  # Another process may be first.
                for statement in statements:
                    sql.execute(statement)
            sql.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            sql.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def version(self, may_be_empty: bool = False) -> int:
        """Refuses a file that is no store, or is from a later release. Call it inside a transaction."""
        application, version, tables = (
            self.connection.execute(query).fetchone()[0]
            for query in (
                "PRAGMA application_id",
                "PRAGMA user_version",
                "SELECT count(*) FROM sqlite_master",
            )
        )
        if may_be_empty and not (application or version or tables):
            return 0
        if application != APPLICATION_ID:
            raise InputError(f"{self.path} is not a result store")
        if version > len(MIGRATIONS):
            raise InputError(
                f"{self.path} has format {version}, from a newer release: upgrade gemm-workbench"
            )
        return version

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorname", "")
            if code == "SQLITE_NOTADB":
                raise InputError(f"{self.path} is not a result store") from None
            full = code.startswith(("SQLITE_FULL", "SQLITE_IOERR"))
            advice = "; if the disk is full, free some space: stored rows are safe, and a rerun resumes"
            raise StoreError(f"cannot use the store {self.path}: {error}{advice if full else ''}") from None


def is_database(path: Path) -> bool:
    """Whether a file is SQLite's, by its first bytes."""
    try:
        with path.open("rb") as file:
            return file.read(len(SQLITE_HEADER)) == SQLITE_HEADER
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """A consistent view of a store of any version, with the present version's tables. It writes nothing."""
    with closing(Database(path, create=False)) as database, database.transaction(write=False) as sql:
        show_as_present(sql, database.version())
        yield sql


def show_as_present(sql: sqlite3.Connection, version: int) -> None:
    """Adds the temporary views that make a store of an earlier version read like the present one."""
    sql.create_function("v1_spec", 5, v1_spec, deterministic=True)
    for statement in VIEWS.get(version, ()):
        sql.execute(statement)


def json_field(text: Any, column: str, kind: type = dict) -> Any:
    """The value in a JSON column. Call it inside a transaction, which adds the store's path to the error."""
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(value := json.loads(text), kind):
            return value
    raise sqlite3.DatabaseError(f"it is damaged: {column} holds {one_line(text, 60)!r}")


@contextmanager
def decoding(table: str) -> Iterator[None]:
    """Reports a value that this table's column cannot have as damage to the store."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise sqlite3.DatabaseError(f"it is damaged: in the table {table}, {one_line(error, 200)}") from None
