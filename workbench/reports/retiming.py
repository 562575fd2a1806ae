"""Timing some of a sweep's cells again, in rounds."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from workbench.engine.cells import Settings
from workbench.families.base import Family
from workbench.families.registry import builtin_family
from workbench.model.reading import BASELINE, Status
from workbench.model.wording import counted
from workbench.results import columns
from workbench.results.verdicts import CELL, pooled
from workbench.results.winners import LEAST_MARGIN
from workbench.workflows.alternation import time_in_turn


@dataclass(frozen=True)
class Retimer:
    swept: pd.DataFrame
    families: Sequence[Family]
    settings: Settings
    progress: bool

    def settle(
        self, first: pd.DataFrame, unsettled: Callable[[pd.DataFrame], pd.DataFrame], most_rounds: int
    ) -> pd.DataFrame:
        """The sweep's cells, with the median of their new readings for those that were timed again.

        Args:
            first: The cells for the first round.
            unsettled: Given the cells that were timed again, pooled, says which need another round.
            most_rounds: Each has a process, a seed and so operand addresses of its own.
        """
        families = {BASELINE: builtin_family(BASELINE)} | {family.name: family for family in self.families}
        rounds: list[pd.DataFrame] = []
        cells, todo = pooled(self.swept).assign(rounds=0), first
        while len(rounds) < most_rounds and len(chosen := self._with_control(cells, todo)):
            if self.progress:
                print(
                    f"Round {len(rounds) + 1}: timing {counted(len(chosen), 'cell')} again", file=sys.stderr
                )
            settings = replace(self.settings, seed=self.settings.seed + 1 + len(rounds))
            rounds.append(time_in_turn(chosen, lambda cell: families[cell["family"]], settings))
            again = _pooled_with_luck(pd.concat(rounds, ignore_index=True))
            cells = pd.concat([again, cells], ignore_index=True).drop_duplicates(CELL)
            todo = unsettled(again)
        return cells

    def _with_control(self, cells: pd.DataFrame, todo: pd.DataFrame) -> pd.DataFrame:
        """The sweep's rows for `todo`, and the vendor's library on the same problems, where they are `ok`."""
        working = cells.loc[cells["status"] == Status.OK, CELL]
        own = working.merge(todo.loc[todo["family"] != BASELINE, CELL])
        controls = working[working["family"] == BASELINE].merge(own[columns.PROBLEM].drop_duplicates())
        return pd.concat([controls, own]).merge(self.swept)


def _pooled_with_luck(readings: pd.DataFrame) -> pd.DataFrame:
    """The margin reaches down to the fastest sample: some kernels have several speeds, and among thousands
    of cells a few baselines caught the best.
    """
    cells = pooled(readings.assign(fastest_us=readings.groupby(CELL)["fastest_us"].transform("min")))
    luck = np.log(cells["latency_us"] / cells["fastest_us"]) + LEAST_MARGIN
    return cells.assign(margin=np.maximum(cells["margin"], luck))
