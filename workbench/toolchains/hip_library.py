"""The device code inside a HIP shared library, and what its metadata says of a kernel."""

import re
import struct
from pathlib import Path

from workbench.toolchains.cache import Figures
from workbench.toolchains.command import run_tool
from workbench.toolchains.hip import HipCompiler

CODE_OBJECT = "kernel.hsaco"

_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
_COUNT = struct.Struct("<Q")
_ENTRY = struct.Struct("<QQQ")

_FIELDS = {
    "registers": "vgpr_count",  # Includes the accumulation registers.
    "shared_bytes": "group_segment_fixed_size",
    "spill_bytes": "private_segment_fixed_size",
}


def code_object(library: bytes, arch: str) -> bytes | None:
    """The library's code for `arch`. None if it has none, or holds it compressed."""
    for bundle in re.finditer(_BUNDLE, library):
        try:
            (entries,) = _COUNT.unpack_from(library, bundle.end())
            position = bundle.end() + _COUNT.size
            for _ in range(entries):
                offset, size, name_length = _ENTRY.unpack_from(library, position)
                position += _ENTRY.size + name_length
                target = library[position - name_length : position]
                if target.partition(b":")[0].endswith(f"-{arch}".encode()):
                    return library[bundle.start() + offset : bundle.start() + offset + size]
        except (struct.error, OverflowError):  # The marker's text, with no bundle behind it.
            continue
    return None


def kernel_figures(compiler: HipCompiler, code: Path) -> Figures:
    """Those of the kernel with the most registers: CK puts small ones, to flush caches, beside a GEMM."""
    notes = run_tool([compiler.tool("llvm-readelf"), "--notes", code])
    kernels = [dict(re.findall(r"\.(\w+): +(\d+)$", text, re.MULTILINE)) for text in notes.split("\n  - .")]
    complete = [kernel for kernel in kernels if kernel.keys() >= set(_FIELDS.values())]
    figures = [{figure: int(kernel[field]) for figure, field in _FIELDS.items()} for kernel in complete]
    return max(figures, key=lambda found: found["registers"], default={})


def disassembly(compiler: HipCompiler, code: Path) -> str:
    return run_tool(
        [compiler.tool("llvm-objdump"), "--disassemble", "--demangle", code.name], cwd=code.parent
    )
