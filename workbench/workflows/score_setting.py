"""Where a score's times came from, and what limits its figures, in words."""

from collections.abc import Iterator, Sequence

import pandas as pd

from workbench import __version__
from workbench.model.reading import BASELINE, Status
from workbench.policies.scoring import MISSING, Trial
from workbench.workflows.trials import Request


def setting(
    trials: Sequence[Trial], cells: pd.DataFrame, seeds: Sequence[int] | None, request: Request
) -> dict[str, str]:
    scope, timed = trials[0].scope, cells[cells["status"] == Status.OK]
    versions = timed[["family", "compiler", "source_hash"]].drop_duplicates().to_numpy().tolist()
    tools = [
        f"{name}: {compiler or 'unknown compiler'}" + f", source {code}" * bool(code and name != BASELINE)
        for name, compiler, code in versions
    ]
    if seeds:
        when = "measured now, each pick checked and then timed in shuffled alternation"
    else:
        runs = request.readings.runs.loc[sorted(timed["run"].unique())]
        seeds = runs["seed"].dropna().astype(int).unique().tolist()
        when = f"{' and '.join(timed['origin'].unique())} earlier, in runs {', '.join(map(str, runs.index))}"
    return {
        "Device": f"{scope.where}, driver {', '.join(filter(None, timed['driver'].unique())) or 'unknown'}",
        "Problems": "; ".join(trial.scope.what for trial in trials),
        "Versions": "; ".join([f"gemm-workbench {__version__}", *tools]),
        "Times": f"{scope.mode} mode, {when}",
        "Seeds": ", ".join(map(str, seeds or ())) or "unknown",
    }


def notes(trials: Sequence[Trial], rows: pd.DataFrame, confirmed: bool) -> list[str]:
    found = [note for trial in trials for note in _on_trial(trial)]
    if rows["fitted"].any() and not confirmed:
        found.append(
            "Speedups on fitted shapes may rest on the readings that the fit saw. Held-out ones do not."
        )
    if unscored := int((rows["fitted"] & rows["held_out_kernel"].isna()).sum()):
        found.append(f"No held-out pick is known for {unscored} rows whose (N, K) a fit had seen.")
    if (rows[["status", "baseline_status"]] == MISSING).any(axis=None):
        found.append("A missing pick was never measured, and is in no mean. Confirming measures it.")
    return found


def _on_trial(trial: Trial) -> Iterator[str]:
    matrix, dtype = trial.matrix, trial.scope.dtype
    if matrix is None or not matrix.shapes:
        yield f"Efficiency in {dtype} is unknown: it needs a sweep, to find each shape's best kernel."
    else:
        measured = int(pd.DataFrame(matrix.latency_us[:, :-1]).count(axis=1).median())
        rivals = (
            f"measured kernels (median {measured} a shape)"
            + " and the vendor's library" * matrix.vendor_competes
        )
        yield f"Efficiency in {dtype} is against the best of the {rivals}."
    if trial.scope.yardstick:
        yield f"In {dtype} the vendor's library does only part of the job: speedups over it are lower bounds."
    if trial.barred:
        yield f"Wrong or failing in {dtype}, so not counted or picked: {len(trial.barred)} kernels."
