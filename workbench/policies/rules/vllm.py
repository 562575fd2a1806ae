"""The config files of vLLM's and SGLang's Triton kernels: their names, their content and their lookup.

The block-scaled FP8 kernel has a file for each (N, K), keyed by M. The mixture-of-experts kernel has one for
each layer, keyed by tokens.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from workbench.model.config import KnobValue
from workbench.model.errors import InputError
from workbench.model.problem import Problem

KNOBS = {
    "BLOCK_SIZE_M": "tile_m",
    "BLOCK_SIZE_N": "tile_n",
    "BLOCK_SIZE_K": "tile_k",
    "GROUP_SIZE_M": "group_m",
    "num_warps": "warps",
    "num_stages": "stages",
}
"""The knobs of their kernels, and the workbench's shared names for them."""
ROCM_KNOBS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
"""The options that Triton's AMD compiler takes as well. They have the same names here."""

MOE_DTYPES = {"bf16": "", "fp16": "", "fp8": "fp8_w8a8", "fp8_block": "fp8_w8a8"}
"""The datatypes of the mixture-of-experts files, and what a file's name calls each."""

Entries = dict[int, dict[str, KnobValue]]

_BLOCK_SHAPES = {"vllm": "[128,128]", "sglang": "[128, 128]"}
_WEIGHT = re.compile(r"N=(\d{1,10}),K=(\d{1,10}),")
_LAYER = re.compile(r"E=(\d{1,10}),N=(\d{1,10}),")
_VERSION_KEY = "triton_version"
_ROCM_NAMES = {
    r"MI300X[ _]HF": "AMD_Instinct_MI300X_HF",
    **{rf"\b{card}\b": f"AMD_Instinct_{card}" for card in ("MI300A", "MI300X", "MI308X", "MI325X")},
    r"RX ?7900": "AMD_Radeon_RX7900XTX",
    r"RX ?9070": "AMD_Radeon_RX9070XT",
    r"\bR9700\b": "AMD_Radeon_R9700",
    r"\bgfx1150\b": "AMD_Radeon_890M",
    r"\bgfx1151\b": "AMD_Radeon_8060S",
}
"""vLLM names these cards by PCI id. A pattern finds the cards with that id, by name or by architecture."""


class MoeLayer(NamedTuple):
    """A mixture-of-experts layer on one GPU, as the name of its config file gives it."""

    experts: int
    width: int
    """An expert's intermediate size: the K of the second GEMM, and half the N of a gated first one."""

    def __str__(self) -> str:
        return f"E={self.experts}, N={self.width}"

    def has(self, problem: Problem) -> bool:
        return problem.experts == self.experts and (
            self.width == problem.K or problem.N in (self.width, 2 * self.width)
        )


def rocm_name(device: str, arch: str) -> str | None:
    """vLLM's own name for an AMD card. For a card that has none, it takes the name that amd-smi gives."""
    return next((name for sign, name in _ROCM_NAMES.items() if re.search(sign, f"{device} {arch}")), None)


def device_name(server: str, device: str, arch: str) -> str:
    """What `server`, vllm or sglang, calls a device in a file's name. SGLang takes PyTorch's name for it."""
    if server == "vllm":
        device = re.sub(r"[\s/]+", "_", rocm_name(device, arch) or device)
    return re.sub(r"[\s/\\\x00]", "_", device)


def file_name(server: str, n: int, k: int, device: str) -> str:
    """`device` is from `device_name`."""
    return f"N={n},K={k},device_name={device},dtype=fp8_w8a8,block_shape={_BLOCK_SHAPES[server]}.json"


def moe_file_name(server: str, layer: MoeLayer, device: str, dtype: str) -> str:
    """`device` is from `device_name`. For this kernel alone, vLLM gives every kind of H200 one name."""
    if server == "vllm" and "H200" in device.split("_"):
        device = "NVIDIA_H200"
    parts = [f"E={layer.experts}", f"N={layer.width}", f"device_name={device}"]
    parts += [f"dtype={MOE_DTYPES[dtype]}"] * bool(MOE_DTYPES[dtype])
    parts += [f"block_shape={_BLOCK_SHAPES[server]}"] * (dtype == "fp8_block")
    return ",".join(parts) + ".json"


def weight_of(path: Path) -> tuple[int, int] | None:
    """The N and K in a file's name."""
    found = _WEIGHT.match(path.name)
    return (int(found[1]), int(found[2])) if found else None


def layer_of(path: Path) -> MoeLayer | None:
    """The layer in the name of a mixture-of-experts file."""
    found = _LAYER.match(path.name)
    return MoeLayer(int(found[1]), int(found[2])) if found else None


def moe_dtype_of(path: Path) -> str:
    """The datatype in the name of a mixture-of-experts file, or bf16 if it names none of ours."""
    if "dtype=fp8_w8a8" not in path.name:
        return "bf16"
    return "fp8_block" if "block_shape=" in path.name else "fp8"


def is_vllm(data: Any) -> bool:
    return isinstance(data, dict) and any(key.isdecimal() for key in data)


def read_entries(data: Any, origin: str) -> Entries:
    if not is_vllm(data):
        raise InputError(f"{origin} is no vLLM config, which maps each M to its knobs")
    entries = {}
    for key, knobs in data.items():
        if re.fullmatch(r"[0-9]{1,10}", key):
            entries[int(key)] = read_knobs(knobs, f"{origin}: M={key}")
        elif key != _VERSION_KEY:
            raise InputError(f"{origin} has the key {key!r}; a vLLM config has only values of M")
    return entries


def read_knobs(knobs: Any, where: str) -> dict[str, KnobValue]:
    """One entry's knobs. A kernel is named by them in their order, which sorting a file must not change."""
    usable = isinstance(knobs, Mapping) and all(
        _is_whole(value) or (name not in KNOBS and isinstance(value, bool | str | None))
        for name, value in knobs.items()
    )
    if not knobs or not usable:
        raise InputError(f"{where} must map knobs such as BLOCK_SIZE_M to whole numbers")
    ordered = (name for name in (*KNOBS, *sorted(knobs)) if name in knobs)
    return {name: int(knobs[name]) if _is_whole(knobs[name]) else knobs[name] for name in ordered}


def _is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def nearest(keys: Iterable[int], m: int) -> int:
    """The lookup of vLLM and SGLang: the nearest key, and on a tie the first in the file."""
    return min(keys, key=lambda key: abs(key - m))
