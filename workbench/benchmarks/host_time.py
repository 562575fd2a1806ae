"""What a call costs the host, for the benchmark of `matmul`."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

_CALLS = 100
"""Few enough that the GPU's queue never fills, which would make the host wait."""
_ROUNDS = 21


def host_times_us(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The median time of each, taken in alternation."""
    times = defaultdict(list)
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(_CALLS):
                call()
            times[name].append((time.perf_counter() - started) * 1e6 / _CALLS)
    return {name: statistics.median(own) for name, own in times.items()}
