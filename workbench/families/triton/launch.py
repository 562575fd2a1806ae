"""Binding a built kernel to torch tensors."""

from dataclasses import dataclass
from typing import Any

from workbench.families.base import Artifact, Launch, UnsupportedError
from workbench.families.triton.instance import Instance
from workbench.families.triton.matrices import matrices
from workbench.model.problem import Problem
from workbench.numerics.operands import Array, Operands
from workbench.toolchains.occupancy import resident_workgroups
from workbench.toolchains.triton_binary import Description
from workbench.toolchains.triton_driver import LoadedKernel

_TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class _Prepared:
    """What all of a kernel's launches on one device have in common."""

    instance: Instance
    kernel: LoadedKernel
    resident_workgroups: int
    """On the whole device."""


_prepared: dict[tuple[object, ...], _Prepared] = {}


def bind(artifact: Artifact, operands: Operands) -> Launch:
    import torch

    device = operands.out.device
    key = (artifact.folder, artifact.config, device)
    if key not in _prepared:
        with torch.cuda.device(device):
            _prepared[key] = _prepare(
                artifact, torch.cuda.get_device_properties(device).multi_processor_count
            )
    prepared = _prepared[key]
    instance, problem = prepared.instance, operands.problem
    arguments = instance.arguments(problem, matrices(instance.arch, instance.signature, operands))
    buffers = workspace(instance, problem, device)
    arguments |= {"partials": 0, "arrivals": 0} | {
        name: buffer.data_ptr() for name, buffer in buffers.items()
    }
    on_stream = prepared.kernel.bind(arguments, workgroups(instance, problem, prepared.resident_workgroups))

    def launch(_alive: object = (operands, buffers)) -> None:
        if torch.cuda.current_device() == device.index:
            on_stream(torch.cuda.current_stream().cuda_stream)
        else:
            with torch.cuda.device(device):
                on_stream(torch.cuda.current_stream().cuda_stream)

    return launch


def workgroups(instance: Instance, problem: Problem, resident: int) -> int:
    tiles = instance.tile_count(problem)
    return min(tiles, resident) if instance.plan.pipeline == "persistent" else tiles * instance.plan.split_k


def workspace(instance: Instance, problem: Problem, device: Any) -> dict[str, Array]:
    """Split-K's 32-bit partial sums and its counters, which each launch leaves at zero again."""
    import torch

    plan, tiles = instance.plan, instance.tile_count(problem)
    if plan.split_k == 1:
        return {}
    elements = tiles * plan.split_k * plan.rows * plan.width
    sums = torch.int32 if instance.signature.datatype.element == "int8" else torch.float32
    try:
        return {
            "partials": torch.empty(elements, dtype=sums, device=device),
            "arrivals": torch.zeros(tiles, dtype=torch.int32, device=device),
        }
    except torch.OutOfMemoryError:
        raise UnsupportedError(f"no room for {elements * 4 // 2**20} MiB of split-K partial sums") from None


def _prepare(artifact: Artifact, processors: int) -> _Prepared:
    import torch

    arch, folder = artifact.arch, artifact.folder
    assert folder is not None
    needs = Description.load(folder)
    if arch.shared_bytes is not None and needs.shared_bytes > arch.shared_bytes:
        raise UnsupportedError(
            f"it compiled to {needs.shared_bytes} bytes of shared memory; {arch.name} has {arch.shared_bytes}"
        )
    if needs.tensor_memory_columns > _TENSOR_MEMORY_COLUMNS:
        raise UnsupportedError(
            f"it compiled to {needs.tensor_memory_columns} columns of tensor memory;"
            f" {arch.name} has {_TENSOR_MEMORY_COLUMNS}"
        )
    torch.cuda.current_stream().query()  # Makes torch's context this thread's: the module is loaded into it.
    instance = Instance.of(artifact.config, arch, artifact.signature)
    resident = resident_workgroups(arch, artifact.figures) or 1
    return _Prepared(instance, LoadedKernel(folder, arch.vendor), processors * resident)
