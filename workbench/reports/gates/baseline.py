"""A gate's baseline: a CSV to keep under version control, with rows for any number of devices."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from workbench.comparison.stored import read_cells
from workbench.model import columns
from workbench.model.errors import InputError, check_switch, counted
from workbench.reports.findings import Check
from workbench.results.output import check_writable, write_csv

PathSource = str | os.PathLike[str]

_STORE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


class Baseline:
    """A baseline file. It is read and checked when this is made, so before anything is measured."""

    def __init__(self, source: PathSource, accept: bool, needed: Sequence[str]) -> None:
        """`needed` are the columns that tell this gate's file from any other."""
        check_switch("accept", accept)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"baseline cannot be {source!r}; accepted: the path of a CSV file")
        self.path, self._needed = Path(source).expanduser(), needed
        if accept and self.path.suffix in _STORE_SUFFIXES:
            raise InputError(f"a baseline is recorded as CSV, and {self.path} is named like a result store")
        if accept:
            check_writable(self.path)
        elif not os.path.exists(self.path):  # noqa: PTH110
            raise InputError(f"there is no baseline {self.path}; record one with --accept (accept=True)")
        self._rows = self._read()

    def matching(self, fresh: pd.DataFrame) -> pd.DataFrame:
        """The baseline's rows for the device and the timing mode of `fresh`."""
        return self._rows[_same_setting(self._rows, fresh)] if len(self._rows) else fresh.iloc[:0]

    def overlap(self, fresh: pd.DataFrame, common: int, noun: str = "cell") -> Check:
        """Fails if the baseline and `fresh` have no cell in common."""
        detail = f"{counted(common, noun)} in common with {self.path}"
        if self.matching(fresh).empty:
            detail += f", which holds {_places(self._rows)} and not {_places(fresh)}"
        return Check("The baseline covers this run", common > 0, detail)

    def record(self, fresh: pd.DataFrame, checks: Sequence[Check], noun: str = "cell") -> Check:
        """Replaces the rows of this device and mode, unless one of the checks failed."""
        claim = "A new baseline is recorded"
        if fresh.empty or not all(check.passed for check in checks):
            why = "there is nothing to record" if fresh.empty else "a check failed"
            return Check(claim, False, f"{why}, so {self.path} is left as it was")
        earlier = self._read()  # Another device's job may have written to the file meanwhile.
        kept = (
            [earlier[~_same_setting(earlier, fresh)].reindex(columns=fresh.columns)] if len(earlier) else []
        )
        rows = pd.concat([*kept, fresh], ignore_index=True)
        order = [name for name in (*columns.SETTING, *columns.PROBLEM, "kernel") if name in rows]
        write_csv(rows.sort_values(order), self.path)
        return Check(claim, True, f"{counted(len(fresh), noun)} in {self.path}")

    def _read(self) -> pd.DataFrame:
        return read_cells(self.path, self._needed) if self.path.exists() else pd.DataFrame()


def _same_setting(rows: pd.DataFrame, fresh: pd.DataFrame) -> pd.Series:
    here, there = (pd.MultiIndex.from_frame(frame[columns.SETTING]) for frame in (fresh, rows))
    return pd.Series(there.isin(here.unique()), rows.index)


def _places(rows: pd.DataFrame) -> str:
    settings = rows[columns.SETTING].drop_duplicates().itertuples() if len(rows) else ()
    names = [
        f"{s.device} ({s.cu_count} CUs, {s.mode})" if s.device else f"builds for {s.arch}" for s in settings
    ]
    return ", ".join(names) or "nothing"
