"""Whether a cell became faster or slower, from two readings and their noise.

A margin is how far a time may be off, as a natural logarithm: for small ones, a share.
"""

from collections.abc import Sequence
from enum import StrEnum

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from workbench.model import columns
from workbench.model.reading import BASELINE, FAILURES, UNTIMED, Stage, Status
from workbench.results.winners import LEAST_MARGIN, uncertainty

CELL = [*columns.PROBLEM, "family", "config"]

THRESHOLD = 0.03
COMPILE_THRESHOLD = 0.2

_UNKNOWN_MARGIN = np.log(2)
"""Where no noise was measured, only a doubling is believed."""
_SCREENING_MARGIN = 0.12
"""On a GPU most screening readings repeat closely, but a few in a thousand are this far off next time."""
_BEYOND_ANY_NOISE = np.log(3)
"""No noise excuses a tripling of the time."""
_CSV_ROUNDING = 1e-6
"""Our CSV keeps seven digits, so a reading and its copy there can differ by this share."""
_BUILDS_FOR_SCATTER = 5
_TWO_SIGMA_PER_MAD = 2.97
_PAIRED = ["kernel", "status", "reason", "latency_us", "margin", "compile_s", "compile_margin", "compiler"]
_PAIRED += ["stage", "timing"]


class Verdict(StrEnum):
    """What became of a cell, in the order in which reports list them."""

    BROKEN = "broken"
    SLOWER = "slower"
    MISSING = "missing"
    FASTER = "faster"
    AMBIGUOUS = "ambiguous"
    SAME = "same"
    NEW = "new"
    UNTIMED = "untimed"


REGRESSIONS = (Verdict.BROKEN, Verdict.MISSING, Verdict.SLOWER)


def judge(shift: pd.Series, margin: pd.Series, threshold: float) -> pd.Series:
    """A change must exceed both threshold and margin. For `same`, shift plus margin fit in the threshold."""
    limit = np.log1p(threshold)
    clear = shift.abs() > np.maximum(limit, margin)
    rules = {
        Verdict.UNTIMED: shift.isna(),
        Verdict.SLOWER: clear & (shift > 0),
        Verdict.FASTER: clear,
        Verdict.SAME: shift.abs() + margin <= limit,
    }
    return _first_that_holds(rules, pd.Series(Verdict.AMBIGUOUS.value, shift.index))


def margins(rows: pd.DataFrame) -> pd.Series:
    """The 95% confidence margin of each row's latency, by Student's t, since samples are few."""
    if "margin" in rows:
        return rows["margin"]
    samples = rows["samples"].astype(float)
    return (stdtrit(samples - 1, 0.975) * uncertainty(rows)).where(rows["noise"].notna())


def compare_cells(
    old: pd.DataFrame,
    new: pd.DataFrame,
    threshold: float,
    key: Sequence[str] = CELL,
    control: bool = True,
    retimed: bool = False,
) -> pd.DataFrame:
    """A row for each cell of either side, regressions first.

    With `control`, the vendor's library shows how far the machine itself moved between the two.
    With `retimed`, rounds rule out a passing disturbance, so only its move on a typical problem counts.
    """
    before, after = (
        rows.assign(margin=margins(rows)).reindex(columns=[*key, *_PAIRED]) for rows in (old, new)
    )
    cells = before.rename(columns=lambda name: name if name in key else f"old_{name}").merge(
        after, on=list(key), how="outer"
    )
    cells = cells.rename(columns={"old_latency_us": "old_us", "latency_us": "new_us"})
    shift = np.log(cells["new_us"].astype(float) / cells["old_us"].astype(float))
    own = [cells[name].astype(float).fillna(_UNKNOWN_MARGIN) for name in ("old_margin", "margin")]
    drift = _drift(cells, shift, key, typical_only=retimed) if control else 0
    margin = np.sqrt(own[0] ** 2 + own[1] ** 2 + (2 * drift) ** 2 + LEAST_MARGIN**2)
    screened = [
        (cells[f"{x}stage"] == Stage.SCREENING) & (cells[f"{x}timing"] == "graph") for x in ("old_", "")
    ]
    beyond = shift.abs() > np.log1p(threshold)
    margin = margin.mask(beyond & (screened[0] | screened[1]), np.maximum(margin, _SCREENING_MARGIN))
    margin = margin.clip(upper=_BEYOND_ANY_NOISE)
    one_reading = (shift.abs() < _CSV_ROUNDING) & np.isclose(own[0], own[1], rtol=_CSV_ROUNDING, atol=0)
    margin = margin.mask(one_reading, 0).where(shift.notna())

    cells = cells.assign(
        kernel=cells["kernel"].fillna(cells["old_kernel"]),
        verdict=_first_that_holds(_changes_of_status(cells), judge(shift, margin, threshold)),
        change=np.expm1(shift),
        margin=margin,
        old_status=cells["old_status"].fillna(""),
        new_status=cells["status"].fillna(""),
        reason=cells["reason"].fillna(""),
        new_compile_s=cells["compile_s"],
        **_compile_verdicts(cells),
    )
    rank = cells["verdict"].map({verdict.value: place for place, verdict in enumerate(Verdict)})
    order = np.lexsort((-shift.abs().fillna(0), rank))
    shown = ["M", "N", "K", "dtype", "family", "kernel", "verdict", "old_us", "new_us", "change", "margin"]
    shown += ["old_status", "new_status", "reason"]
    shown += ["compile_verdict", "old_compile_s", "new_compile_s", "compile_change", "compile_margin"]
    return cells.iloc[order][list(dict.fromkeys([*shown, *key]))].reset_index(drop=True)


def pooled(readings: pd.DataFrame, key: Sequence[str] = CELL) -> pd.DataFrame:
    """A row for each cell from its several readings: their median, or else the first that is not `ok`.

    The margin is at least their range, as samples that agree can still be off together.
    """
    rows = readings.assign(
        margin=margins(readings),
        _run=np.log(readings["latency_us"].astype(float)),
        _build=np.log(readings["compile_s"].astype(float).where(lambda seconds: seconds > 0)),
    ).reset_index(drop=True)
    groups, ok = rows.groupby(list(key), sort=False), rows["status"] == Status.OK
    count = groups["status"].transform("size")
    run, build = (
        groups[name].transform("max") - groups[name].transform("min") for name in ("_run", "_build")
    )
    rows = rows.assign(
        latency_us=groups["latency_us"].transform("median").where(ok),
        margin=np.maximum(groups["margin"].transform("median") / np.sqrt(count), run).where(ok),
        compile_s=groups["compile_s"].transform("median"),
        compile_margin=build.where(count > 1),
        rounds=count,
    )
    failures_first = rows.iloc[np.argsort(ok.to_numpy(), kind="stable")]
    return failures_first.drop_duplicates(list(key)).drop(columns=["_run", "_build"]).sort_index()


def without_drift(readings: pd.DataFrame, pair: Sequence[str]) -> pd.DataFrame:
    """Removes the change from round to round that both kernels of a pair share: the machine caused it."""
    rows = readings.reset_index(drop=True)
    level = np.log(rows["latency_us"]).groupby([rows[name] for name in (*pair, "round")]).transform("mean")
    usual = level.groupby([rows[name] for name in pair]).transform("median")
    return rows.assign(latency_us=rows["latency_us"] * np.exp(usual - level))


def _changes_of_status(cells: pd.DataFrame) -> dict[Verdict, pd.Series]:
    old, new = cells["old_status"], cells["status"]
    worked = old.isin([Status.OK, *UNTIMED])
    return {
        Verdict.BROKEN: worked & new.isin(FAILURES),
        Verdict.MISSING: worked & (new != old) & (new != Status.OK),
        Verdict.NEW: new.isin([Status.OK, *UNTIMED]) & (new != old) & (old != Status.OK),
    }


def _drift(cells: pd.DataFrame, shift: pd.Series, key: Sequence[str], typical_only: bool) -> pd.Series:
    """How far an unchanged vendor's library moved on each problem, or on a typical one if that is more."""
    moved = shift.abs().where((cells["family"] == BASELINE) & (cells["old_compiler"] == cells["compiler"]))
    if moved.isna().all():
        return moved.fillna(0)
    if typical_only:
        return pd.Series(moved.median(), moved.index)
    problem = [cells[name] for name in key if name not in ("family", "config")]
    return moved.groupby(problem).transform("max").fillna(0).clip(lower=moved.median())


def _compile_verdicts(cells: pd.DataFrame) -> dict[str, pd.Series]:
    """Verdicts on compile time. For a build that was timed once, all the builds' scatter is the margin."""
    old_s, new_s = (
        cells[name].astype(float).where(lambda s: s > 0) for name in ("old_compile_s", "compile_s")
    )
    shift = np.log(new_s / old_s)
    builds = shift[
        ~cells.duplicated(["family", "config", "old_compile_s", "compile_s"]) & (shift != 0)
    ].dropna()
    scatter = _UNKNOWN_MARGIN
    if len(builds) >= _BUILDS_FOR_SCATTER:
        scatter = _TWO_SIGMA_PER_MAD * (builds - builds.median()).abs().median()
    own = np.hypot(cells["old_compile_margin"].astype(float), cells["compile_margin"].astype(float))
    margin = own.fillna((shift != 0) * scatter).where(shift.notna())  # No shift at all: one cached build.
    return {
        "compile_verdict": judge(shift, margin, COMPILE_THRESHOLD),
        "compile_change": np.expm1(shift),
        "compile_margin": margin,
    }


def _first_that_holds(rules: dict[Verdict, pd.Series], otherwise: pd.Series) -> pd.Series:
    for verdict, holds in reversed(rules.items()):
        otherwise = otherwise.mask(holds, verdict.value)
    return otherwise
