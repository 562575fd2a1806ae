"""From the search's readings to a table for each kind of GEMM, and each problem's time before and after."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.families.base import Family
from workbench.fitting.learner import fit_and_validate
from workbench.fitting.ragged import fit_checked
from workbench.fitting.training_data import KERNEL_KEY, Readings, gather
from workbench.model.problem import Problem
from workbench.model.reading import BASELINE, Stage, Status
from workbench.policies.candidate import VENDOR, first_legal, shape_of
from workbench.policies.fitted import FittedPolicy, Recipe
from workbench.policies.policy import Scope
from workbench.policies.selectors.table import TableSelector
from workbench.tuning.whole_model.between import rows_between
from workbench.tuning.whole_model.report import NO_KERNEL, NOT_MEASURED, TUNED

_RECIPE = Recipe("table")


class LayerResult(NamedTuple):
    """What became of one problem. The fields are columns of `ModelReport.df`."""

    status: str
    kernel: str = BASELINE
    before_us: float = math.nan
    after_us: float = math.nan
    reason: str = ""


class KindTable:
    """The table of one kind of GEMM. It picks only among finalists, whose every launch was checked.

    Attributes:
        policy: None if no kernel passed on any of the problems.
    """

    def __init__(
        self,
        readings: Readings,
        scope: Scope,
        problems: Sequence[Problem],
        families: Sequence[Family],
        failures: pd.DataFrame,
    ) -> None:
        """`failures` has the failed rows of the search's earlier runs, whose kernels are not picked."""
        selection = readings.select(scope)
        cells, failed = selection.cells, failures[failures["dtype"] == scope.dtype]
        failed = failed[(failed["family"] != BASELINE) & (failed["status"] != Status.TIMEOUT)]
        sound = ~cells.set_index(KERNEL_KEY).index.isin(failed.set_index(KERNEL_KEY).index)
        kept = (cells["status"] != Status.OK) | ((cells["stage"] == Stage.FINAL) & sound)
        self._refusals = cells[(cells["status"] != Status.OK) & (cells["family"] != BASELINE)]
        data = gather(replace(selection, cells=cells[kept]), families, vendor=True)
        self._matrix = data.matrix
        self.policy: FittedPolicy | None = None
        if len(data.matrix.kernels) == 1:
            return
        matrix = data.matrix.take(np.isfinite(data.matrix.best_us))
        table, validation = fit_checked(data, matrix, partial(fit_and_validate, recipe=_RECIPE))
        assert isinstance(table, TableSelector)
        # A shape that was not measured stays with the vendor's library, since a nearby row's kernel may be
        # slower. Where the baseline is only a reference, any kernel is better than that.
        left = [] if scope.reference_only else [s for s in map(shape_of, problems) if s not in table.rows]
        table = TableSelector(table.rows | dict.fromkeys(left, ()))
        if validation.picks:
            validation = replace(validation, picks=validation.picks | dict.fromkeys(left, VENDOR))
        shapes, barred = tuple(table.rows), data.selection.barred
        table = TableSelector(table.rows | rows_between(table, matrix))
        self.policy = FittedPolicy(
            table.kind, scope, table, data.sources, _RECIPE, shapes, validation, barred
        )

    def result(self, problem: Problem) -> LayerResult:
        matrix, shape = self._matrix, shape_of(problem)
        refused = self._refusals[(self._refusals[matrix.scope.dims] == list(shape)).all(axis=1)]
        reason = str(refused["reason"].iloc[0]) if len(refused) else ""
        if shape not in matrix.row:
            return LayerResult(NO_KERNEL if reason else NOT_MEASURED, reason=reason)
        times_us = matrix.latency_us[matrix.row[shape]]
        if self.policy is None or np.isnan(times_us[:-1]).all():
            return LayerResult(
                NO_KERNEL, BASELINE, times_us[-1], times_us[-1], reason or "its kernels failed"
            )
        kernel = first_legal(self.policy.selector.rank(shape)[0], shape)
        status = BASELINE if kernel == VENDOR else TUNED
        return LayerResult(status, kernel.name, times_us[-1], times_us[matrix.column[kernel]])
