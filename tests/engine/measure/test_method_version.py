"""Pins the timing method to METHOD_VERSION: what is launched, how often, in what order, after what rest."""

import importlib.util
import sys
import textwrap
from dataclasses import replace
from itertools import count, groupby
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

from tests.engine.measure.scripted import Scripted
from workbench import Problem
from workbench.engine.jobs import Job, Kernel
from workbench.engine.measure import bench, protocol, session
from workbench.engine.measure.arena import Arena, operand_sets
from workbench.engine.measure.timer import Replay
from workbench.engine.measure.timing_worker import TimingRequest
from workbench.families.registry import builtin_family
from workbench.model.architecture import Device
from workbench.model.config import Config
from workbench.model.reading import METHOD_VERSION, MODES, NOISY, Stage
from workbench.numerics.arrays import NumpyArrays

PROBLEM = Problem(32, 32, 32, "fp32")
DEVICE = Device("cpu", "Stand-in", "cpu", 132, "", 2**30, l2_bytes=2**14)
H100 = replace(DEVICE, kind="gpu", l2_bytes=50 * 2**20, last_level_bytes=50 * 2**20)


class QuickReplays(Scripted):
    """A replay launches once on each copy, however many launches it stands for."""

    def record(self, launches):
        return replace(super().record(list(dict.fromkeys(launches))), launches=len(launches))


def folded(log):
    return textwrap.wrap(
        "; ".join(f"{len(list(same))}*{step}" for step, same in groupby(log)),
        110,
        initial_indent="  ",
        subsequent_indent="  ",
    )


def samples(monkeypatch):
    latencies_us = {Stage.SCREENING: (10, 11, 13, 900), Stage.FINAL: (0.5, 50)}
    for mode, kind, stage in ((m, k, s) for m in MODES for k in ("gpu", "cpu") for s in Stage):
        timer, ticks = QuickReplays(), count(step=0.25)
        monkeypatch.setattr(session, "timer_for", lambda device, timer=timer: timer)
        monkeypatch.setattr(bench, "time", SimpleNamespace(monotonic=ticks.__next__))
        entries = timer.entries(latencies_us[stage], PROBLEM.spec)
        request = TimingRequest(PROBLEM, stage, entries, {}, 0, 0, 60)
        method = protocol.protocol_for(mode, kind)
        list(session.Session(DEVICE, method).measure(request))
        yield f"{stage} in {mode} mode on a {kind}, by {tuple(vars(method).values())}"
        yield from folded(f"{us}us,x{launches},rest={rest_us}" for us, launches, rest_us in timer.log)


def gpu_calls(monkeypatch):
    torch = MagicMock()
    torch.cuda.Event().elapsed_time.return_value = 1.0
    monkeypatch.setitem(sys.modules, "torch", torch)
    spec = importlib.util.find_spec("workbench.engine.measure.gpu_timer")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.TorchArrays = lambda device: torch.arrays
    timer = module.GpuTimer(H100)
    yield f"the GPU's filler kernel: {torch.arrays.empty.call_args} {torch.arrays.empty().expand.call_args}"
    for timing, rest_us in (("graph", 0), ("graph", 500), ("graph", None), ("eager", 0)):
        torch.reset_mock()
        timer.sample(Replay(torch.replay, 1, timing), rest_us)
        yield f"GPU calls of one sample, {timing}, rest={rest_us}"
        names = [(name.rpartition(".")[2], arguments) for name, arguments, _ in torch.mock_calls]
        steps = [f"{name}{arguments}" if name == "_sleep" else name for name, arguments in names]
        yield "  " + " ".join(step for step in steps if step not in ("Event", "current_stream"))


def operands():
    for device in (H100, DEVICE):
        sizes = [Problem(size, size, size, "bf16") for size in (8, 1024, 4096, 6144)]
        yield f"operand sets, {device.kind}: {[operand_sets(problem, device) for problem in sizes]}"
    for seed in (0, 1):
        a, b = (each.a for each in Arena(PROBLEM, DEVICE, NumpyArrays(), None, seed).sets[:2])
        first, second = a.ctypes.data, b.ctypes.data
        yield f"A with seed {seed}: page {first % 2**21 // 4096}, stride {second - first}"
    values = Arena(Problem(512, 1, 512, "fp32"), DEVICE, NumpyArrays(), None, 0).sets[0].a
    yield f"A's values: mean {abs(values.mean()):.1f}, deviation {values.std():.1f}"


def finalists():
    family = builtin_family("vendor")
    for latencies_us in (np.arange(100, 110), np.arange(100, 120, 4)):
        job = Job(PROBLEM, screened_us={Kernel(family, Config(), PROBLEM.spec): us for us in latencies_us})
        yield f"finalists of {latencies_us.tolist()}: {[int(job.screened_us[k]) for k in job.finalists()]}"


def test_a_change_to_the_timing_method_comes_with_a_new_method_version(monkeypatch, tmp_path, request):
    method = [*samples(monkeypatch), *gpu_calls(monkeypatch), *operands(), *finalists()]
    method += [f"hopeful within {protocol.HOPEFUL_WITHIN}, finalists within {protocol.FINALIST_WITHIN}"]
    method += [f"reserves within {protocol.RESERVE_WITHIN}, {protocol.FINAL_ATTEMPTS} attempts above {NOISY}"]
    pinned = request.path.with_name(f"method-v{METHOD_VERSION}.txt")
    (found := tmp_path / "method.txt").write_text("\n".join(method) + "\n")
    if not pinned.exists():
        pytest.fail(f"METHOD_VERSION is new: save {found} as {pinned}, and delete the earlier one.")
    assert method == pinned.read_text().splitlines(), (
        "The timing method has changed, so stored readings no longer compare with new ones. "
        "Raise METHOD_VERSION in workbench/model/reading.py, and run this test again."
    )
