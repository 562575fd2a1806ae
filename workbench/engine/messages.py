"""What passes between the driver and the timing worker."""

from collections.abc import Mapping
from dataclasses import dataclass

from workbench.families.base import Artifact, Family
from workbench.model.problem import Problem
from workbench.model.reading import Reading, Stage


@dataclass(frozen=True)
class Entry:
    index: int
    family: Family
    artifact: Artifact


@dataclass(frozen=True)
class Request:
    problem: Problem
    stage: Stage
    entries: tuple[Entry, ...]
    best_us: Mapping[str, float]
    """Each family's best latency on this problem so far."""
    order_seed: int
    address_seed: int
    """The same for all of a run's requests, so that a problem's kernels meet the same conditions."""
    kernel_timeout_s: float


@dataclass(frozen=True)
class Working:
    """Names the entries to blame if the worker now dies or falls silent. None while it sets a problem up."""

    indices: tuple[int, ...]
    patience: int = 1
    """How many kernel time-outs this step may take."""


@dataclass(frozen=True)
class Measured:
    readings: Mapping[int, Reading]


class WorkerSpoiltError(Exception):
    """The worker is alive but cannot measure any more, as after a GPU fault."""
