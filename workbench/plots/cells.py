"""Which row each cell of a heatmap stands for, and which cells win."""

import numpy as np
import pandas as pd

from workbench.model.errors import InputError
from workbench.model.reading import BASELINE, FAILURES, Stage
from workbench.plots.metrics import METRICS, values_of
from workbench.plots.selection import first_of_each, groups
from workbench.results.winners import noise_margin

PROBLEM_AXES = ("shape", "M", "N", "K", "dtype")
NO_VALUE = "-"
WINNER, TIE = "★", "≈"

_MOST_CELLS = 10_000
_WITHIN_A_PLOT = ["shape", "dtype", "out_dtype", "fast_accumulation"]
"""All that tells a plot's problems apart."""


def best_per_cell(rows: pd.DataFrame, x: str, y: str, metric: str) -> pd.DataFrame:
    """One row a cell, with `_x`, `_y`, `_value` and `_mark`. With no value, a failure goes before a skip."""
    is_baseline = (rows["family"] == BASELINE).to_numpy()
    on_problems, timed = [axis for axis in (x, y) if axis in PROBLEM_AXES], METRICS[metric].timed
    # Against a problem axis the baseline gets a row or a column of its own. Otherwise it is in the subtitle.
    shows_baseline = (len(on_problems) == 1 and timed) or (len(on_problems) == 2 and is_baseline.all())
    cell, firsts = groups([rows[x], rows[y], is_baseline])
    across, down = (rows[axis].iloc[firsts].nunique() for axis in (x, y))
    if across * down > _MOST_CELLS:
        raise InputError(f"{across:,} x {down:,} cells are too many to show; filter, or choose other axes")

    values = values_of(rows, metric).to_numpy()
    cost = -values if METRICS[metric].higher_is_better else values
    if timed:  # Within one problem, finals decide.
        contest = groups([cell, *(rows[name] for name in _WITHIN_A_PLOT)])[0]
        final = (rows["stage"] == Stage.FINAL).to_numpy() & ~np.isnan(cost)
        cost = np.where(~final & (np.bincount(contest, final) > 0)[contest], np.nan, cost)
    blank = np.where(rows["status"].isin(FAILURES), np.finfo(float).max, np.inf)
    cost, least = np.where(np.isnan(cost), blank, cost), np.full(len(firsts), np.inf)
    np.minimum.at(least, cell, cost)
    leaders = np.flatnonzero(cost == least[cell])
    best = first_of_each(cell[leaders], leaders)
    best = best[shows_baseline | ~is_baseline[best]]

    cells = rows.iloc[best].assign(_value=values[best])
    for name, axis in (("_x", x), ("_y", y)):
        labels = cells[axis].astype(object).where(cells[axis].notna(), NO_VALUE)
        cells[name] = labels if axis in PROBLEM_AXES else labels.mask(is_baseline[best], BASELINE)
    cells["_mark"] = _marks(cells, on_problems, metric) if timed and len(on_problems) < 2 else ""
    return cells


def _marks(cells: pd.DataFrame, per: list[str], metric: str) -> pd.Series:
    """The winner, of each line along a problem axis, and those within the noise of it."""
    own = cells[cells["_value"].notna() & (cells["family"] != BASELINE)].assign(_all=0)
    # A reading that was re-timed outranks any that was only screened.
    ranked = own.assign(_screened=own["stage"] != Stage.FINAL).sort_values(
        ["_screened", "_value"], ascending=[True, not METRICS[metric].higher_is_better], kind="stable"
    )
    keys = per or ["_all"]
    leads = ~ranked.duplicated(keys)
    rival = ranked[keys].merge(ranked[leads], on=keys, how="left").set_axis(ranked.index)
    behind = (ranked["_value"] / rival["_value"]) ** (-1 if METRICS[metric].higher_is_better else 1) - 1
    tied = (behind <= noise_margin(ranked, rival)) & (ranked["shape"] == rival["shape"])
    marks = pd.Series(np.where(leads, WINNER, np.where(tied, TIE, "")), ranked.index)
    return marks.reindex(cells.index, fill_value="")
