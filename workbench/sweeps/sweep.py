"""The blocking sweep that scripts, notebooks and the command line call."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

from workbench.engine.dask.connection import connected
from workbench.engine.jobs import Settings
from workbench.families.registry import FamilySource
from workbench.families.spaces import SpaceSource
from workbench.formats.problems import ProblemSource, TokenCounts, for_model, load_problems
from workbench.model.errors import InputError, check_number, counted, unknown
from workbench.model.reading import MODES
from workbench.results.results import Results, store_path
from workbench.sweeps.hosts import DeviceChoice
from workbench.sweeps.plan import Plan, plan_sweep, with_refinement
from workbench.sweeps.run import Controls, Execution, Progress
from workbench.sweeps.target import choose_target

if TYPE_CHECKING:
    from workbench.policies.loading import PolicySource

_LOG_INTERVAL_S = 10


def sweep(
    problems: ProblemSource,
    space: SpaceSource | None = None,
    *,
    family: FamilySource | Sequence[FamilySource] | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    arch: str | None = None,
    db: str | os.PathLike[str] | None = None,
    mode: str = "burst",
    seed: int = 0,
    fresh: bool = False,
    compile_only: bool = False,
    max_instances: int | None = None,
    kernel_timeout_s: float = 60,
    time_budget_s: float | None = None,
    top_k: int | None = None,
    policy: "PolicySource | None" = None,
    progress: bool = True,
    devices: DeviceChoice | None = None,
    client: object = None,
    refine: int = 0,
    tp: int = 1,
    ep: int | None = None,
    m: TokenCounts | None = None,
) -> Results:
    """Compiles, checks and times every legal kernel of `space` on every problem, beside the vendor's library.

    Rows are stored as they finish, and cells that the store already holds are not measured again.

    Args:
        problems: Anything that `load_problems` takes.
        space: A map of knob to values, a list of such maps, a sweep file or a preset's name. Knobs that
            it leaves out keep their default values. None is the family's default preset.
        family: A family's name, a kernel file, a folder with a changed copy of a family's sources, or a list
            of them. None is the best that runs here and has the problems' options, such as `batch`.
        dtype: Replaces the problems' own. Those with none get the family's default. A problem keeps an
            `out_dtype` that it names, if this datatype can give it.
        layout: Replaces the problems' own.
        arch: The architecture. If no device here has it, the kernels are only compiled. With "cpu", a
            file of Triton kernels is checked in Triton's interpreter, as it is on a machine with no GPU.
        db: The result store. None is the user's own.
        mode: "burst" rests between samples; "sustained" heats the card and does not.
        seed: For the order of measuring, operands' addresses and `max_instances`. The values never change.
        fresh: Measure every cell again. The earlier readings stay in the store.
        compile_only: Build and inspect the kernels, but run none.
        max_instances: Sample at most this many of each family's kernels, evenly across its pipelines.
        kernel_timeout_s: How long checking and timing one kernel on one problem may take.
        time_budget_s: Stop after this long, with the results labelled as partial.
        top_k: Compile and measure only the k kernels that a cost model ranks first for each problem.
        policy: The `model` policy for `top_k`. None fits one on what the store holds.
        progress: Show notes and a progress bar.
        devices: "all", or GPUs' numbers as `doctor` shows them. GPUs of one model share the problems, and
            each model measures them all. None is the first GPU here, or all of a cluster's.
        client: A Dask `distributed.Client`, or its scheduler's address, to run on the workers' devices.
        refine: Rounds of a search beyond `space`. Each tries the neighbours of every problem's three best
            kernels in each family, such as the next tile size or one stage more.
        tp, ep, m: For a model among the problems: as for `load_problems`.
    """
    started = time.monotonic()
    check_search_options(mode, refine, max_instances, time_budget_s)
    check_number("seed", seed, int, least=0)
    check_number("kernel_timeout_s", kernel_timeout_s, float, least=0.001)
    if top_k is not None:
        check_number("top_k", top_k, int, least=1)
    elif policy is not None:
        raise InputError("a policy guides a sweep only together with top_k")

    path, deadline = store_path(db), started + (time_budget_s or math.inf)
    problems = for_model(problems, tp, ep, m)
    listed = list(load_problems(problems, layout=layout))
    with connected(client) as connection:
        target = choose_target(
            family,
            arch,
            compile_only,
            devices=devices,
            client=connection,
            problems=listed,
            dtype=dtype,
            may_interpret=True,
        )
        plan = plan_sweep(listed, space, target, dtype=dtype, max_instances=max_instances, seed=seed)
        if top_k is not None:
            from workbench.sweeps.guided import guide

            first, *others = (guide(each, int(top_k), policy, path, mode) for each in (plan, *plan.others))
            plan = replace(first, others=tuple(others))
        settings = Settings(target.arch, target.device, mode, int(seed), kernel_timeout_s)
        execution = Execution(with_refinement(plan, int(refine)), settings, path, fresh)
        if progress:
            print(*filter(None, (target.note, *plan.warnings, describe(plan))), sep="\n", file=sys.stderr)
        with stopping_at(deadline) as stop_reason, closing(ProgressBar(progress)) as bar:
            run = execution.run(Controls(bar, stop_reason))
    return Results(path, run)


def describe(plan: Plan) -> str:
    names = ", ".join(family.name for family in plan.target.families)
    rejected = f" ({plan.rejected.total():,} combinations rejected)" if plan.rejected else ""
    kernels, problems = counted(plan.kernel_count, "kernel"), counted(len(plan.problems), "problem")
    where = "in Triton's interpreter" if plan.target.interpreted else f"on {plan.device_set()}"
    return f"{names}: {kernels}{rejected} x {problems} {where}"


class ProgressBar:
    """A widget in a notebook, a line on a terminal, and an occasional line in a log."""

    def __init__(self, shown: bool = True, name: str | None = None) -> None:
        """Warnings are printed even where the bar is not shown."""
        self._shown, self._name = shown, name
        self._bar: tqdm | None = None
        self._warned, self._waited = 0, False

    def __call__(self, progress: Progress) -> None:
        for warning in progress.warnings[self._warned :]:
            tqdm.write(f"warning: {warning}", file=sys.stderr)
            self._warned += 1
        if not self._shown:
            return
        if not progress.run:
            if not self._waited:
                print(progress.state, file=sys.stderr, flush=True)
            self._waited = True
            return
        if self._bar is None:
            live = sys.stderr.isatty() or "ipykernel" in sys.modules
            self._bar = tqdm(
                desc=self._name,
                total=progress.cells,
                initial=progress.done,
                unit="cell",
                miniters=0,
                mininterval=0.25 if live else _LOG_INTERVAL_S,
                smoothing=0,
            )
        self._bar.total = progress.cells
        self._bar.set_postfix_str(progress.state, refresh=False)
        self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def stopping_at(deadline: float) -> Iterator[Callable[[], str | None]]:
    """Gives a function that says why to stop, if it is time to.

    Ctrl-C is held back until the finished rows are stored. A second one is not held back.
    """
    interrupted, previous = threading.Event(), signal.getsignal(signal.SIGINT)

    def defer(number: int, frame: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)

    def reason() -> str | None:
        if interrupted.is_set():
            return "interrupted"
        return "out of time" if time.monotonic() > deadline else None

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread() and callable(previous):
            undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, defer))
        yield reason
    if interrupted.is_set():
        raise KeyboardInterrupt


def check_search_options(
    mode: str, refine: int, max_instances: int | None, time_budget_s: float | None
) -> None:
    """Refuses bad values of the options that `sweep`, `tune` and `compare` share."""
    if mode not in MODES:
        raise unknown("mode", mode, MODES)
    check_number("refine", refine, int, least=0)
    if max_instances is not None:
        check_number("max_instances", max_instances, int, least=1)
    if time_budget_s is not None:
        check_number("time_budget_s", time_budget_s, float, least=0.001)
