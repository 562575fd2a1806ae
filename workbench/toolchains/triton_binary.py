"""What it takes to launch a compiled Triton kernel, kept beside it so that a launch needs no Triton."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from workbench.model.architecture import Architecture
from workbench.toolchains.cache import CompileError

BINARY = "kernel.bin"
ASSEMBLY = "kernel.s"
TENSOR_MAP_BYTES = 128
POINTER_BYTES = 8

_DESCRIPTION = "launch.json"


@dataclass(frozen=True)
class Description:
    entry: str
    threads: int
    shared_bytes: int
    tensor_memory_columns: int
    types: dict[str, str]
    """Triton's type for each argument, in order."""
    boxes: dict[str, list[int]]
    """For each descriptor, the rows and columns that one TMA copy moves."""
    swizzles: dict[str, int]
    spare_pointers: int
    """Triton appends pointers to scratch memory, which these kernels do not use."""

    def save(self, folder: Path) -> None:
        (folder / _DESCRIPTION).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "Description":
        return cls(**json.loads((folder / _DESCRIPTION).read_bytes()))


def describe(kernel: Any, types: Mapping[str, str], arch: Architecture) -> Description:
    """Refuses a kernel whose parameters are not those that a launch will pass, whatever Triton's version."""
    metadata = kernel.metadata
    expected = [size for name in types.values() for size in parameter_bytes(name)]
    found = (
        _amd_parameters(kernel.asm["amdgcn"]) if arch.vendor == "amd" else _ptx_parameters(kernel.asm["ptx"])
    )
    spare = len(found) - len(expected)
    descriptors = [name for name, type_name in types.items() if type_name.startswith("tensordesc")]
    layouts = getattr(metadata, "tensordesc_meta", None) or []
    scratch = any(getattr(metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile"))
    if found != expected + [POINTER_BYTES] * spare or len(layouts) != len(descriptors) or scratch:
        raise CompileError(
            "this Triton passes kernel parameters in an unknown way; Triton 3.6 is known to work"
        )
    assert arch.wave_size is not None
    return Description(
        entry=metadata.name,
        threads=metadata.num_warps * arch.wave_size,
        shared_bytes=metadata.shared,
        tensor_memory_columns=getattr(metadata, "tmem_size", None) or 0,
        types=dict(types),
        boxes={name: list(layout["block_size"]) for name, layout in zip(descriptors, layouts, strict=True)},
        swizzles={name: layout["swizzle"] for name, layout in zip(descriptors, layouts, strict=True)},
        spare_pointers=spare,
    )


def parameter_bytes(type_name: str) -> list[int]:
    """A descriptor of a matrix becomes a tensor map, two sizes and two strides."""
    if type_name.startswith("tensordesc"):
        return [TENSOR_MAP_BYTES, 4, 4, 8, 8]
    return [POINTER_BYTES if type_name.startswith("*") else int(type_name[1:]) // 8]


def _ptx_parameters(ptx: str) -> list[int]:
    declared = ptx.partition(".visible .entry")[2].partition(")")[0]
    found = re.findall(r"\.param [^,]*?\.[busf](\d+) [^,\[]*(?:\[(\d+)\])?", declared)
    return [int(bits) // 8 * int(length or 1) for bits, length in found]


def _amd_parameters(assembly: str) -> list[int]:
    """The runtime itself fills in the hidden ones."""
    found = re.findall(r"\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", assembly)
    return [int(size) for size, kind in found if not kind.startswith("hidden")]
