"""How long the panel takes to answer, for its benchmark. The browser's own drawing is not included."""

import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial

from workbench.results.results import store_path
from workbench.widgets.page import Page
from workbench.widgets.state.heatmap import FILTER
from workbench.widgets.state.panel_state import PanelState
from workbench.widgets.state.sources import ROW

_M_STEP = 10_007
"""More than any M of a recording, so that no two copies of a problem meet."""


def enlarged_store(source: str, path: str | os.PathLike[str], rows: int) -> None:
    """Made-up data: the first run of `source`, copied to other values of M until its last run has `rows`."""
    shutil.copyfile(store_path(source), path)
    with closing(sqlite3.connect(path)) as sql, sql:
        query = "SELECT count(*), max(problem_id) FROM readings WHERE run_id = 1 AND stage != 'final'"
        cells, problems = sql.execute(query).fetchone()
        run = sql.execute("SELECT max(id) FROM runs").fetchone()[0]
        sql.execute("UPDATE runs SET origin = 'imported', details = json_set(details, '$.device', 'made up')")
        for copy in range(1, -(-rows // cells)):
            moved = {"id": f"id + {copy * problems}", "M": f"M + {copy * _M_STEP}"}
            _copy(sql, "problems", moved, f"id <= {problems}")
            moved = {"id": "NULL", "run_id": str(run), "problem_id": f"problem_id + {copy * problems}"}
            for table in ("labels", "readings"):
                _copy(sql, table, moved, f"run_id = 1 AND problem_id <= {problems}")


def view_times_s(db: str | os.PathLike[str]) -> dict[str, float]:
    """From each action to the figure that is sent to the browser."""
    started = time.monotonic()
    page = Page(state := PanelState(db=db))
    times = {"open the store": _until_drawn(page, lambda: None, started)}
    part = state.shown()
    assert part is not None
    heatmap = state.heatmap(part)
    scope = next(name for name in ("shape", "layer") if name in heatmap.menus)
    actions = {
        "another shape": ("choose", scope, heatmap.menus[scope].values[-1]),
        "another metric": ("choose", "value", "speedup"),
        "a filter": ("choose", f"{FILTER}pipeline", heatmap.filters["pipeline"].values[1]),
        "a size as an axis": ("choose", "x", "K"),
        "click a cell": ("select", "", int(part.leaders[ROW].iloc[0])),
        "the Shapes tab": ("choose", "tab", "shapes"),
        "the roofline": ("choose", "shapes_plot", "roofline"),
    }
    for label, (do, name, value) in actions.items():
        action = partial(page.receive, {"do": do, "name": name, "value": value})
        times[label] = _until_drawn(page, action, time.monotonic())
    return times


def figures(view_s: Mapping[str, float], cancel_s: float) -> dict[str, float]:
    """The seconds that the manual gives, from those of `view_times_s` and `cancel_time_s`."""
    menus = [view_s[action] for action in ("another shape", "another metric", "a filter")]
    return {
        "click": view_s["click a cell"],
        "fastest_menu": min(menus),
        "slowest_menu": max(menus),
        "shapes": max(view_s["the Shapes tab"], view_s["the roofline"]),
        "size_axis": view_s["a size as an axis"],
        "open": view_s["open the store"],
        "cancel": cancel_s,
    }


def cancel_time_s(db: str | os.PathLike[str], after_s: float = 8) -> float:
    """From pressing Cancel, in the middle of the default sweep, until Run can be pressed again."""
    sweep = PanelState(db=db).run()
    time.sleep(after_s)
    assert sweep.running, "the sweep ended too soon to be cancelled"
    started = time.monotonic()
    sweep.cancel()
    sweep.wait()
    return time.monotonic() - started


def _copy(sql: sqlite3.Connection, table: str, changes: dict[str, str], where: str) -> None:
    values = (changes.get(name, name) for _, name, *_ in sql.execute(f"PRAGMA table_info({table})"))
    sql.execute(f"INSERT INTO {table} SELECT {', '.join(values)} FROM {table} WHERE {where}")


def _until_drawn(page: Page, action: Callable[[], object], started: float) -> float:
    action()
    page.settle()
    elapsed_s = time.monotonic() - started
    if not page.view["figure"]:
        raise RuntimeError(f"the panel drew no figure, but {page.view['html']}")
    return elapsed_s
