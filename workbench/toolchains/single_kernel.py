"""Compiling one `__global__` function of a user's CUDA or HIP source, with NVRTC or the HIP compiler."""

import itertools
import json
import os
import re
import struct
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import jinja2

from workbench.model.architecture import Architecture
from workbench.model.paths import bundled
from workbench.toolchains import hip, nvrtc
from workbench.toolchains.cache import BuildStats, CompileError, Sources
from workbench.toolchains.command import run_tool
from workbench.toolchains.host_code import HOST_HEADERS, without_host_functions
from workbench.toolchains.machine_code import disassemble_cubin

VENDORS = {".cu": "nvidia", ".cuh": "nvidia", ".hip": "amd"}
"""Whose GPUs a source is for, by its suffix."""

_BINARIES = {"nvidia": "kernel.cubin", "amd": hip.CODE_OBJECT}
_INTERFACE = "launch.json"
_MARKER = "gemm-workbench:"
"""With its final zero it is a multiple of 4 bytes, so no padding follows it."""
_STANDARD_HEADERS = [
    name
    for stem in ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib")
    for name in (f"{stem}.h", f"c{stem}")
]
_REDEFINED_MACRO = 47
"""An error here, since a `#define` in the source would otherwise make every config the same kernel."""
_HOST_CODE = re.compile(r"cannot open source file|\"cuda[A-Z]\w+\" is undefined|kernel launch")
_HOST_CODE_ADVICE = "if only host code needs that, put it under #ifndef __CUDACC_RTC__"


class Parameter(NamedTuple):
    kind: str
    """p for a pointer, i for an integer, f for a float, or s for a struct."""
    nbytes: int


@dataclass(frozen=True)
class CompiledKernel:
    binary: Path
    symbol: str
    parameters: tuple[Parameter, ...]

    @classmethod
    def load(cls, folder: Path, arch: Architecture) -> "CompiledKernel":
        symbol, parameters = json.loads((folder / _INTERFACE).read_bytes())
        return cls(folder / _BINARIES[arch.vendor], symbol, tuple(Parameter(*each) for each in parameters))


def compiler_version(arch: Architecture) -> str:
    if arch.vendor == "amd":
        return hip.find_hip_compiler().version
    return "NVRTC {}.{}".format(*nvrtc.version()) + f", headers of CUDA {nvrtc.cuda_headers().version}"


def instance_source(file: str, entry: str, macros: Mapping[str, str], arch: Architecture) -> str:
    """The source that defines `macros`, includes `file`, and instantiates `entry`."""
    return _template().render(file=file, entry=entry, macros=macros, marker=_MARKER, hip=arch.vendor == "amd")


def default_options(arch: Architecture) -> list[str]:
    if arch.vendor == "amd":
        device_only = ["--offload-device-only", "--no-gpu-bundle-output"]
        return [*hip.language_options(arch), *device_only, "-Werror=macro-redefined"]
    specific = "a" * (int(arch.name.removeprefix("sm_")) >= 90)  # Only these targets have wgmma and tcgen05.
    return [
        f"--gpu-architecture={arch.name}{specific}",
        "--device-as-default-execution-space",
        f"--diag-error={_REDEFINED_MACRO}",
    ]


def compile_kernel(
    source: str, entry: str, files: Sources, options: Sequence[str], arch: Architecture, folder: Path
) -> BuildStats:
    """Leaves a `CompiledKernel` in `folder`. A relative `-I` and an error's path are among `files`."""
    build = _with_hip if arch.vendor == "amd" else partial(_with_nvrtc, entry)
    try:
        with tempfile.TemporaryDirectory(prefix="gemm-workbench-") as scratch:
            (files if arch.vendor == "amd" else without_host_functions(files)).write(top := Path(scratch))
            placed = [f"-I{os.path.normpath(top / one[2:])}" if one[:2] == "-I" else one for one in options]
            symbol, stats = build(source, [*placed, f"-I{top}"], arch, folder, top)
    except CompileError as error:
        said = re.sub(r"^(\S.*?)\((\d+)\): ", r"\1:\2: ", str(error))
        said = re.sub(r"^ENTRY:[\d:]+", f"ENTRY {entry}:", said)
        advice = f"; {_HOST_CODE_ADVICE}" * bool(arch.vendor == "nvidia" and _HOST_CODE.search(said))
        raise CompileError(said + advice) from None
    _, _, described = (folder / _BINARIES[arch.vendor]).read_bytes().partition(_MARKER.encode() + b"\0")
    pairs = struct.iter_unpack("<2i", described[: len(described) // 8 * 8])
    parameters = [(chr(kind), nbytes) for kind, nbytes in itertools.takewhile(any, pairs)]
    (folder / _INTERFACE).write_text(json.dumps([symbol, parameters]))
    return stats


def disassembly(folder: Path, arch: Architecture) -> str:
    """The entry's machine code, without the file's other kernels."""
    kernel = CompiledKernel.load(folder, arch)
    if arch.vendor == "amd":
        return hip.find_hip_compiler().disassemble(folder, kernel.symbol)
    sections = re.split(r"^(?=//-+ )", disassemble_cubin(kernel.binary), flags=re.M)
    return "".join(text for text in sections if f".text.{kernel.symbol}," in text)


def _with_nvrtc(
    entry: str, source: str, options: list[str], arch: Architecture, folder: Path, top: Path
) -> tuple[str, BuildStats]:
    absent = [name for name in (*_STANDARD_HEADERS, *HOST_HEADERS) if not any(top.rglob(name))]
    headers = dict.fromkeys(absent, b'#include "gemm_workbench/standard.h"')
    headers["gemm_workbench/standard.h"] = bundled("kernels", "user", "standard.h").read_bytes()
    options += [f"-I{each}" for each in nvrtc.cuda_headers().folders]
    cubin, log, (symbol,) = nvrtc.compile_with_symbols(source, headers, options, [entry], shorten=f"{top}/")
    (folder / _BINARIES[arch.vendor]).write_bytes(cubin)
    report = log.partition(f"Compiling entry function '{symbol}'")[2].partition("Compiling entry function")[0]
    static = re.search(r"(\d+) bytes smem", report)
    return symbol, nvrtc.ptxas_stats(report) | {"shared_bytes": int(static[1]) if static else 0}


def _with_hip(
    source: str, options: list[str], arch: Architecture, folder: Path, top: Path
) -> tuple[str, BuildStats]:
    compiler = hip.find_hip_compiler()
    (folder / "instance.hip").write_text(source)
    command = compiler.command(arch, [*options, "instance.hip", "-o", hip.CODE_OBJECT])
    run_tool(command, cwd=folder, shorten=f"{top}/")
    symbol = compiler.function_held_by(folder, "gemm_workbench_entry")
    return symbol, compiler.kernel_stats(folder)[symbol]


@cache
def _template() -> jinja2.Template:
    text = bundled("kernels", "user", "instance.cu.j2").read_text()
    return jinja2.Template(text, trim_blocks=True, keep_trailing_newline=True)
