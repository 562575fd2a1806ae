"""Choosing the readings of one scope from a store."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

import pandas as pd

from workbench.model.config import Config
from workbench.model.errors import InputError, unknown
from workbench.model.reading import BASELINE, FAILURES, NO_MODE, Stage, Status
from workbench.policies.candidate import Candidate
from workbench.policies.scope import Scope
from workbench.results import frames
from workbench.results.database import Database
from workbench.results.results import Results, store_path

ResultSource = Results | str | os.PathLike[str] | None
Run = int | Literal["last"] | None

_SCOPE = list(Scope.__dataclass_fields__)
_KERNEL = ["family", "config"]
_VERSION = ["family", "source_hash"]
_WRONG = (Status.MISMATCH, Status.ZERO)


@dataclass(frozen=True, eq=False)
class Selection:
    scope: Scope
    cells: pd.DataFrame
    """The latest reading of each cell."""
    history: pd.DataFrame
    """Every reading in the store, of any run, for this architecture and datatype."""

    @cached_property
    def barred(self) -> tuple[Candidate, ...]:
        """A wrong result counts even if a later reading was right, since a race is not always lost."""
        sources = self.cells[_VERSION].drop_duplicates()
        history = self.history.merge(sources, on=_VERSION)
        failed = self.cells[self.cells["status"].isin(FAILURES - {Status.TIMEOUT})]
        rows = pd.concat([history[history["status"].isin(_WRONG)], failed])
        return tuple(kernels_in(rows))

    @cached_property
    def swept(self) -> set[tuple[int, ...]]:
        """The shapes whose best kernel was searched for. Confirming screens nothing."""
        rows = _within(self.history, self.scope)
        timed = rows[rows["status"] == Status.OK]
        searched = timed[(timed["stage"] != Stage.FINAL) | (timed["origin"] != "measured")]
        return set(map(tuple, searched[["M", "N", "K"]].to_numpy().tolist()))


class Readings:
    """A store, or one run of it."""

    def __init__(self, source: ResultSource, run: Run = None) -> None:
        given = isinstance(source, Results)
        self.path = source.path if isinstance(source, Results) else store_path(source)
        with closing(Database(self.path, create=False)) as database, database.transaction(write=False) as sql:
            self._history, self.runs = frames.read_readings(sql, None), frames.read_runs(sql)
        if run is not None:
            cells = Results(self.path, run).df
        else:
            cells = source.df if given else frames.latest(self._history)  # type: ignore[union-attr]
        self._cells = cells[(cells["status"] != Status.COMPILED) & (cells["mode"] != NO_MODE)]

    @property
    def has_timings(self) -> bool:
        return not self._cells.empty

    def source_hashes(self) -> dict[str, str]:
        """Each family's newest."""
        rows = self._cells.sort_values(["last_run", "time"], kind="stable")
        return dict(zip(rows["family"], rows["source_hash"], strict=True))

    def scopes(self, **filters: Any) -> list[Scope]:
        rows = self._filtered(filters)
        return [_scope(row) for row in rows[_SCOPE].drop_duplicates().to_dict("records")]

    def select(self, scope: Scope, family: str | Sequence[str] | None = None) -> Selection:
        cells = _within(self._filtered({"family": family}), scope).sort_values(
            ["last_run", "time"], kind="stable"
        )
        # An earlier source or compiler's kernels can no longer be had.
        versions = cells[["source_hash", "compiler"]]
        newest = cells.groupby(["M", "N", "K", "family"], sort=False)[list(versions)].transform("last")
        history = self._history[
            (self._history["arch"] == scope.arch) & (self._history["dtype"] == scope.dtype)
        ]
        return Selection(scope, cells[(versions == newest).all(axis=1)], history)

    def _filtered(self, filters: Mapping[str, Any]) -> pd.DataFrame:
        rows = self._cells
        if rows.empty:
            raise InputError(f"{self.path} holds no timings; run a sweep first")
        for column, wanted in filters.items():
            if wanted is None:
                continue
            values = list(wanted) if isinstance(wanted, list | tuple) else [wanted]
            known = rows[column].unique().tolist()
            if column == "device":
                values = [name for value in values for name in _devices(rows, str(value))]
            if stray := [value for value in values if value not in known]:
                raise unknown(column, stray[0], map(repr, known) if column == "d_operands" else known)
            rows = rows[rows[column].isin([*values, BASELINE] if column == "family" else values)]
            if column == "family":  # The baseline alone makes no scope.
                rows = rows.merge(rows[rows["family"].isin(values)][_SCOPE].drop_duplicates(), on=_SCOPE)
        return rows


def single(scopes: Sequence[Scope]) -> Scope:
    if len(scopes) > 1:
        differing = [key for key in _SCOPE if len({getattr(scope, key) for scope in scopes}) > 1]
        keys = [k for k in differing if k != "arch" and (k != "cu_count" or "device" not in differing)]
        keys = [key for key in keys if key != "out_dtype" or "dtype" not in keys] or differing
        choices = [" ".join(f"{key}={_values(scope)[key]!r}" for key in keys) for scope in scopes]
        flags = " and ".join(f"--{key.replace('_', '-')}" for key in keys)
        listed = f"{'; '.join(choices)} ({flags} in a command)"
        raise InputError(f"the results are a mixture, and a policy covers one of: {listed}")
    return scopes[0]


def kernels_in(rows: pd.DataFrame) -> list[Candidate]:
    """Without the vendor's library, and with no rules yet."""
    own = rows[rows["family"] != BASELINE].drop_duplicates(_KERNEL).sort_values(_KERNEL)
    return [Candidate(row.family, Config(json.loads(row.config)), row.kernel) for row in own.itertuples()]


def _devices(rows: pd.DataFrame, wanted: str) -> list[str]:
    """By name, by part of the name, or by architecture."""
    pairs = rows[["device", "arch"]].drop_duplicates().to_numpy().tolist()
    exact = [name for name, _ in pairs if name == wanted]
    return (
        exact
        or [name for name, arch in pairs if wanted.lower() in name.lower() or wanted == arch]
        or [wanted]
    )


def _values(scope: Scope) -> dict[str, Any]:
    return asdict(scope) | {"d_operands": "+".join(scope.d_operands)}


def _within(rows: pd.DataFrame, scope: Scope) -> pd.DataFrame:
    return rows[(rows[_SCOPE] == pd.Series(_values(scope))).all(axis=1)]


def _scope(row: dict[str, Any]) -> Scope:
    row["d_operands"] = tuple(filter(None, row["d_operands"].split("+")))
    return Scope(**row)
