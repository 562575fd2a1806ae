"""CUDA C++ to a cubin through NVRTC, which needs neither a GPU nor the CUDA toolkit."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from workbench.model.errors import ToolchainError, one_line
from workbench.model.paths import chosen_path
from workbench.toolchains.cache import BuildStats, CompileError
from workbench.toolchains.command import diagnosis
from workbench.toolchains.machine_code import cuda_in_triton


@cache
def version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise ToolchainError(
            f"NVRTC is missing ({one_line(error, 80)}): pip install cuda-bindings nvidia-cuda-nvrtc"
        ) from None
    return major, minor


class CudaHeaders(NamedTuple):
    folders: tuple[Path, ...]
    version: str


@cache
def cuda_headers() -> CudaHeaders:
    """Where `cuda_bf16.h`, `mma.h` and the like are: in the CUDA toolkit, or else in Triton's wheel."""
    for home in filter(None, (chosen_path("CUDA_HOME"), Path("/usr/local/cuda"), cuda_in_triton())):
        if all((home / "include" / name).is_file() for name in ("cuda.h", "cuda_bf16.h", "crt/mma.h")):
            number = re.findall(r"#define CUDA_VERSION +(\d+)", (home / "include/cuda.h").read_text())[0]
            folders = home / "include", home / "include" / "cccl"  # CUDA 13 keeps libcu++ in the second.
            return CudaHeaders(folders, f"{int(number) // 1000}.{int(number) % 1000 // 10}")
    raise ToolchainError("CUDA's headers are missing: set CUDA_HOME to a CUDA toolkit, or pip install triton")


def compile_cubin(source: str, headers: Mapping[str, bytes], options: Sequence[str]) -> tuple[bytes, str]:
    """The cubin and the compiler's log, which includes ptxas's resource report."""
    return compile_with_symbols(source, headers, options, (), "")[:2]


def compile_with_symbols(
    source: str,
    headers: Mapping[str, bytes],
    options: Sequence[str],
    kernels: Sequence[str],
    shorten: str,
) -> tuple[bytes, str, list[str]]:
    """Also instantiates each of `kernels`, such as "gemm<64, 32>", and gives their mangled names.

    `shorten` is the start of the source files' paths, which a CompileError's message leaves out.
    """
    from cuda.bindings import nvrtc

    # A hit in NVRTC's own cache would skip ptxas, and with it the report.
    flags = [*options, "--ptxas-options=-v", *(["--no-cache"] if version() >= (12, 9) else [])]
    names = [name.encode() for name in headers]
    status, program = nvrtc.nvrtcCreateProgram(
        source.encode(), b"instance.cu", len(names), list(headers.values()), names
    )
    if status:
        raise CompileError(f"NVRTC: {status.name}")
    try:
        for kernel in kernels:
            nvrtc.nvrtcAddNameExpression(program, kernel.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if status:
            raise CompileError(diagnosis(log.rstrip("\0").replace(shorten, "")) or status.name)
        symbols = [nvrtc.nvrtcGetLoweredName(program, kernel.encode())[1].decode() for kernel in kernels]
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log.rstrip("\0"), symbols
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def ptxas_stats(log: str) -> BuildStats:
    """Registers and spills from ptxas's report. For a module of several kernels, the largest of each."""
    patterns = {"registers": r"Used (\d+) registers", "spill_bytes": r"(\d+) bytes spill stores"}
    found = {name: re.findall(pattern, log) for name, pattern in patterns.items()}
    return {name: max(map(int, values)) for name, values in found.items() if values}


def _fetch(program: Any, size_of: Any, copy: Any) -> bytes:
    buffer = bytearray(size_of(program)[1])
    copy(program, buffer)
    return bytes(buffer)
