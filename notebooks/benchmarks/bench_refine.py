"""Choosing the shapes for the benchmark of `refine`, and timing its winners afresh."""

import pandas as pd

from workbench.comparison.alternation import ROUNDS, time_in_turn
from workbench.engine.jobs import Settings
from workbench.families.registry import builtin_family
from workbench.model import columns
from workbench.model.config import Config
from workbench.model.problem import Problem, problem_of
from workbench.model.reading import BASELINE, Status
from workbench.results.results import Results
from workbench.results.winners import geometric_mean
from workbench.sweeps.target import choose_target


def weakest_quarter(results: Results) -> list[Problem]:
    """The problems whose best kernels have the lowest speedups."""
    best = results.best(vendor=False)
    return [problem_of(row) for row in best.nsmallest(-(-len(best) // 4), "speedup").to_dict("records")]


def retimed(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """A row for each shape: the two winners' and the vendor's microseconds, as the mean of fresh finals."""
    vendor = before.assign(family=BASELINE, config=Config().key)
    roles = pd.concat(
        [before.assign(role="preset"), after.assign(role="refined"), vendor.assign(role="vendor")]
    )
    cell = [*columns.PROBLEM, "family", "config"]
    families = {name: builtin_family(name) for name in roles["family"].unique()}
    target = choose_target(before["family"].iloc[0], None, compile_only=False)
    finals = pd.concat(
        time_in_turn(
            roles[cell].drop_duplicates(),
            lambda each: families[each["family"]],
            Settings(target.arch, target.device, seed=1 + turn, retiming=True),
        )
        for turn in range(ROUNDS)
    )
    assert (finals["status"] == Status.OK).all(), finals["reason"].unique()
    timed = roles[[*cell, "role"]].merge(finals, on=cell)
    times = timed.pivot_table("latency_us", list("MNK"), "role", geometric_mean)
    return times.assign(
        gain=times["preset"] / times["refined"], kernel=after.set_index(list("MNK"))["kernel"]
    )


def figures(times: pd.DataFrame) -> dict[str, dict[str, float]]:
    """The gain on all the shapes, on the two that gained most, and on the others."""
    gain = times["gain"].sort_values(ascending=False)
    before, after = (geometric_mean(times["vendor"] / times[role]) for role in ("preset", "refined"))
    found = {
        "all": {"shapes": len(gain), "gain": geometric_mean(gain), "before": before, "after": after},
        "best two": dict(zip(("first", "second"), gain, strict=False)),
    }
    if len(others := gain.iloc[2:]):
        found["others"] = {"gain": geometric_mean(others), "lowest": others.min(), "highest": others.max()}
    return found


def summary(times: pd.DataFrame) -> str:
    gain, means = times["gain"], figures(times)["all"]
    return (
        f"gain: {means['gain']:.3f}x, from {gain.min():.3f}x to {gain.max():.3f}x; "
        f"against the vendor's library, {means['before']:.3f}x before and {means['after']:.3f}x after"
    )
