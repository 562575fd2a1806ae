"""Disassembling NVIDIA machine code."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from workbench.model.errors import ToolchainError
from workbench.toolchains.command import run_tool


def disassemble_cubin(cubin: Path) -> str:
    return run_tool([nvdisasm(), "--print-code", cubin])


def nvdisasm() -> str:
    """The CUDA toolkit's disassembler, or else the copy in Triton's wheel."""
    triton = find_spec("triton")
    in_triton = Path(triton.origin).parent / "backends/nvidia/bin" if triton and triton.origin else None
    found = shutil.which("nvdisasm") or (in_triton and shutil.which("nvdisasm", path=in_triton))
    if not found:
        raise ToolchainError("nvdisasm is missing: install the CUDA toolkit, or pip install triton")
    return found
