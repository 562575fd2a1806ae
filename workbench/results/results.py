"""What a sweep returns, and what `open_results` opens."""

import html
import os
from pathlib import Path
from typing import Literal

import pandas as pd

from workbench.model import columns
from workbench.model.errors import counted, unknown
from workbench.model.paths import default_store
from workbench.model.reading import BASELINE, FAILURES, Stage, Status, mode_in_words
from workbench.results import frames, recordings
from workbench.results.caveats import baseline_name, caveats, was_interpreted
from workbench.results.database import reading
from workbench.results.labels import (
    job_column,
    kind_columns,
    shape_labels,
)
from workbench.results.output import ck_table, write_csv, write_parquet
from workbench.results.winners import geometric_mean, winners

_COMPLAINTS_SHOWN = 5
_SHOWN_ROWS = 20


def builds(cells: pd.DataFrame) -> pd.DataFrame:
    """Each build that was only compiled, with its shapes: a kernel may differ by their alignment."""
    compiled = cells[cells["status"] == Status.COMPILED]
    grouped = compiled.assign(shapes=shape_labels(compiled)).groupby(
        ["kernel", "arch", *columns.BUILD_STATS], sort=False, dropna=False
    )
    return grouped["shapes"].agg(" ".join).reset_index()


def complaints(cells: pd.DataFrame, complete: bool) -> list[str]:
    """The first reasons for failures, and in a complete run for problems that every kernel skipped."""
    own = cells[cells["family"] != BASELINE]
    hopeless = (
        (own["status"] == Status.SKIPPED).groupby([own[name] for name in columns.PROBLEM]).transform("all")
    )
    failed = cells[cells["status"].isin(FAILURES)].drop_duplicates("kernel")
    skipped = own[hopeless & complete].drop_duplicates(columns.PROBLEM)
    rows = pd.concat([failed, skipped]).head(_COMPLAINTS_SHOWN)
    labelled = rows.assign(label=shape_labels(rows))
    return [f"{row.status}: {row.kernel} on {row.label}: {row.reason}" for row in labelled.itertuples()]


class Results:
    """A store's contents as they were when opened: all of them, or one run's.

    Attributes:
        df: One row for each (problem, kernel): its latest reading.
        runs: One row for each run, with its seed, versions and outcome.
    """

    def __init__(self, path: Path, run: int | Literal["last"] | None = None) -> None:
        self.path = path
        with reading(path) as sql:
            self.runs: pd.DataFrame = frames.read_runs(sql)
            if run == "last" and len(self.runs):
                run = int(self.runs.index.max())
            if run is not None and (isinstance(run, str) or run not in self.runs.index):
                raise unknown("run", run, [f"1 to {self.runs.index.max()}", "last"] if len(self.runs) else [])
            self.run: int | None = run
            self.df: pd.DataFrame = frames.read_cells(sql, run)
        if run is not None:
            self.runs = self.runs.loc[[run]]

    def best(self, *, vendor: bool = True) -> pd.DataFrame:
        """The winner for each problem: the vendor's library, unless a kernel beats it beyond the noise.

        With `vendor=False`, the best of the other kernels, however it compares.
        """
        return winners(self.df, with_baseline=vendor)

    def history(self) -> pd.DataFrame:
        """Every reading, superseded ones too, oldest first and with its samples."""
        with reading(self.path) as sql:
            return frames.read_readings(sql, self.run)

    @property
    def failures(self) -> pd.DataFrame:
        """The rows that are wrong, did not compile, raised, crashed or hung."""
        return self.df[self.df["status"].isin(FAILURES)]

    @property
    def speedup(self) -> float:
        """The geometric mean, over the problems, of the best kernel's speedup over the vendor's library."""
        return geometric_mean(self.best(vendor=False)["speedup"])

    @property
    def passed(self) -> bool:
        """No kernel failed, and each problem that was run has an `ok` kernel besides the baseline."""
        return len(self.df) > 0 and self.failures.empty and self._unsolved() == 0

    def to_csv(self, path: str | os.PathLike[str], *, best: bool = False, ck: bool = False) -> None:
        """Writes `df`, or with `best=True` the winners. `ck=True` gives the columns of CK's drivers."""
        rows = self.best() if best else self.df
        write_csv(ck_table(rows) if ck else rows, Path(path).expanduser())

    def to_parquet(self, path: str | os.PathLike[str], *, best: bool = False) -> None:
        """Writes `df`, or with `best=True` the winners."""
        write_parquet(self.best() if best else self.df, Path(path).expanduser())

    def __len__(self) -> int:
        return len(self.df)

    def __repr__(self) -> str:
        return "\n".join([*self._summary(), *complaints(self.df, (self.runs["outcome"] == "complete").all())])

    def _repr_html_(self) -> str:
        text = "<br>".join(map(html.escape, self._summary()))
        best, failures = self.best(vendor=False), self.failures
        problem = ["M", "N", "K", "dtype", *kind_columns(self.df), "kernel"]
        tables = [
            best[[*problem, "latency_us", "tflops", "baseline_us", "speedup", *job_column(best)]],
            failures[[*problem, "status", "reason"]],
            builds(self.df),
        ]
        with pd.option_context("display.max_colwidth", None):
            shown = [
                table.dropna(axis=1, how="all").to_html(
                    index=False, max_rows=_SHOWN_ROWS, float_format="{:.4g}".format, border=0, na_rep=""
                )
                for table in tables
                if len(table)
            ]
        return f"<p>{text}</p>{''.join(shown)}"

    def _summary(self) -> list[str]:
        counts = ", ".join(
            f"{count:,} {status}" for status, count in self.df["status"].value_counts().items()
        )
        problems = len(self.df.drop_duplicates(columns.PROBLEM))
        lines = [f"{counted(len(self.df), 'row')} for {counted(problems, 'problem')}: {counts or 'none'}"]
        best = self.best(vendor=False)
        for setting, own in self.df.groupby(columns.SETTING):
            device, arch, _, mode = setting
            here = best[(best[columns.SETTING] == list(setting)).all(axis=1)]
            where = f"{device}, {mode_in_words(mode)}"
            if was_interpreted(own).all():
                lines.append("Checked in Triton's interpreter: nothing was timed")
            elif not device:
                lines.append(f"Compiled only, for {arch}: nothing was run")
            elif here["speedup"].notna().any():
                lines.append(
                    f"{where}: the best kernels reach {geometric_mean(here['speedup']):.3f}x "
                    f"{baseline_name(here)} (geometric mean of {here['speedup'].count()})"
                )
            else:
                lines.append(where)
        if self.run is not None and (outcome := self.runs.at[self.run, "outcome"]) != "complete":
            lines.append(
                f"Partial ({outcome}): {len(self.df):,} of {self.runs.at[self.run, 'cells']:,} cells"
            )
        if provisional := int((best["stage"] != Stage.FINAL).sum()):
            lines.append(f"Provisional winners, not yet re-timed: {provisional}")
        if unsolved := self._unsolved():
            lines.append(f"Problems with no ok kernel but the baseline: {unsolved}")
        return lines + caveats(self.df)

    def _unsolved(self) -> int:
        group = [*columns.SETTING, *columns.PROBLEM]
        run = self.df[self.df["device"] != ""]
        solved = run[(run["status"] == Status.OK) & (run["family"] != BASELINE)]
        asked = len(run.drop_duplicates(group))
        if self.run is not None and self.runs.at[self.run, "device"]:
            # A run that was stopped has no rows for the problems that it did not reach.
            asked = int(self.runs.at[self.run, "problems"])
        return asked - len(solved.drop_duplicates(group))


def open_results(
    db: str | os.PathLike[str] | None = None, *, run: int | Literal["last"] | None = None
) -> Results:
    """Opens a result store, by default the user's own. `run` narrows it to one run."""
    return Results(store_path(db), run)


def store_path(db: str | os.PathLike[str] | None) -> Path:
    if db is not None and os.fspath(db).startswith(recordings.PREFIX):
        return recordings.recording(os.fspath(db))
    return default_store() if db is None else Path(db).expanduser().absolute()
