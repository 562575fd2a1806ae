"""Answering what a kernel file's host code asks about its GPU, where there is none or it must not be used."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

from workbench.model.architecture import Architecture
from workbench.toolchains import triton_compiler

USUAL_CARD = "sm_90"
"""What host code finds where no architecture is asked for, as in the interpreter."""
_ASSUMED_CUS = 128
"""For a file that sizes its grid by the device, where the architecture's file names no count."""


def hide_gpus() -> None:
    """Hides the GPUs from this process, which must be a worker that has not used one."""
    os.environ.update(dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1"))


@contextmanager
def pretending_a_gpu(arch: Architecture, device: str) -> Iterator[None]:
    """PyTorch and Triton describe a card of `arch`, and tensors that are made for it go to `device`."""
    hide_gpus()  # A sweep may be timing on them.
    import torch
    import triton

    def moved(value: Any) -> Any:
        return device if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    class Elsewhere(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is torch.Tensor.cuda:
                return args[0].to(device)
            return function(*map(moved, args), **{name: moved(x) for name, x in (kwargs or {}).items()})

    major, minor = divmod(int(arch.name[3:]), 10) if arch.vendor == "nvidia" else (9, 0)
    card = {"major": major, "minor": minor, "name": arch.product, "gcnArchName": arch.name}
    properties = SimpleNamespace(**card, multi_processor_count=arch.cu_count or _ASSUMED_CUS)
    answers = {"get_device_properties": properties, "get_device_capability": (major, minor)}
    answers |= {"get_device_name": arch.product, "current_device": 0, "is_available": True}
    driver = _triton_driver(triton_compiler.target_of(arch), arch, torch.device(device))
    with ExitStack() as patches:
        for name, answer in (answers | {"device": nullcontext(), "synchronize": None}).items():
            patches.enter_context(mock.patch.object(torch.cuda, name, return_value=answer))
        patches.enter_context(mock.patch.object(torch.Tensor, "is_cuda", True, create=True))
        patches.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        patches.enter_context(Elsewhere())
        yield


def _triton_driver(target: Any, arch: Architecture, torch_device: Any) -> SimpleNamespace:
    device = object()  # Triton keeps kernels by device, so with a new one no function has a kernel yet.
    limits = {"multiprocessor_count": arch.cu_count or _ASSUMED_CUS, "max_shared_mem": arch.shared_bytes}
    return SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: device,
        get_current_stream=lambda _: 0,
        get_active_torch_device=lambda: torch_device,
        get_benchmarker=lambda: _call_untimed,
        utils=SimpleNamespace(get_device_properties=lambda _: limits | {"warpSize": arch.wave_size}),
    )


def _call_untimed(call: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    """Stands in for an autotuner's timer, so that each of its configs is compiled."""
    call()
    return [0] * len(quantiles)
