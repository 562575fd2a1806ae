"""Building a shared library with ROCm's hipcc or a plain clang, and reading the device code in it."""

import os
import re
import shutil
import struct
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from workbench.model.architecture import Architecture
from workbench.model.errors import ToolchainError
from workbench.model.paths import chosen_path
from workbench.toolchains.cache import BuildStats, CompileError, CompilerCrashError
from workbench.toolchains.command import run_tool

COMPILER = "GEMM_WORKBENCH_HIP_COMPILER"

# A clang outside ROCm needs three folders: the variable that names each, and a file that it must hold.
_PARTS = {
    "GEMM_WORKBENCH_HIP_INCLUDE": "hip/hip_runtime.h",
    "GEMM_WORKBENCH_HIP_LIB": "libamdhip64.so",
    "GEMM_WORKBENCH_HIP_DEVICE_LIBS": "ocml.bc",
}

CODE_OBJECT = "kernel.hsaco"
_COMPRESSED_BUNDLE = b"CCOB"  # How a bundle starts if it was built with --offload-compress.
_STATS = {
    "registers": "vgpr_count",  # Includes the accumulation registers.
    "shared_bytes": "group_segment_fixed_size",
    "spill_bytes": "private_segment_fixed_size",
}


@dataclass(frozen=True)
class HipCompiler:
    program: Path
    version: str
    resource_dir: Path
    parts: tuple[Path, ...]
    """HIP's headers, its runtime and the device libraries. Empty for a compiler that finds its own."""

    def command(self, arch: Architecture, arguments: list[str]) -> list[str]:
        """The command line, with what a clang outside ROCm needs to find HIP."""
        if not self.parts:
            return [str(self.program), *arguments]
        include, runtime, device_libs = map(str, self.parts)
        return [
            *(str(self.program), *arguments),
            *("-nogpuinc", "-D__HIP_PLATFORM_AMD__", f"-D__AMDGCN_WAVEFRONT_SIZE={arch.wave_size}"),
            *("-isystem", include, "-include", "__clang_hip_runtime_wrapper.h"),
            *("-isystem", str(self.resource_dir / "include" / "cuda_wrappers")),
            f"--rocm-device-lib-path={device_libs}",
            *("-no-hip-rt", "-L", runtime, "-lamdhip64", "-Xlinker", "-rpath", "-Xlinker", runtime),
        ]

    def extract_code(self, libraries: Iterable[Path], arch: Architecture, folder: Path) -> BuildStats | None:
        """Saves the libraries' device code in `folder` and gives its stats. None if they hold no such code.

        The stats are of the kernel with the most registers: CK puts small cache-flushing ones beside a GEMM.
        """
        code = next(filter(None, (self._device_code(path, arch) for path in libraries)), None)
        if code is None:
            return None
        (folder / CODE_OBJECT).write_bytes(code)
        return max(self.kernel_stats(folder).values(), key=lambda found: found["registers"], default={})

    def kernel_stats(self, folder: Path) -> dict[str, BuildStats]:
        """The stats of each kernel in the folder's CODE_OBJECT, by its symbol."""
        notes = run_tool([self._tool("llvm-readelf"), "--notes", CODE_OBJECT], cwd=folder)
        kernels = [dict(re.findall(r"\.(\w+): +(\S+)$", text, re.M)) for text in notes.split("\n  - .")]
        return {
            kernel["symbol"].removesuffix(".kd"): {stat: int(kernel[field]) for stat, field in _STATS.items()}
            for kernel in kernels
            if kernel.keys() >= set(_STATS.values())
        }

    def function_held_by(self, folder: Path, variable: str) -> str:
        """The symbol of the function whose address a `__device__` variable of the CODE_OBJECT holds."""
        text = run_tool([self._tool("llvm-readelf"), "--relocs", "--dyn-syms", CODE_OBJECT], cwd=folder)
        rows = [line.split() for line in text.splitlines()]
        symbols = {row[-1]: int(row[1], 16) for row in rows if "FUNC" in row or "OBJECT" in row}
        relocations = {int(row[0], 16): int(row[3], 16) for row in rows if row[2:] and "R_AMDGPU" in row[2]}
        return next(name for name, address in symbols.items() if address == relocations[symbols[variable]])

    def _device_code(self, library: Path, arch: Architecture) -> bytes | None:
        data = library.read_bytes()
        if (code := code_object(data, arch.name)) or _COMPRESSED_BUNDLE not in data:
            return code
        with tempfile.TemporaryDirectory() as scratch:
            bundle, unpacked = Path(scratch, "bundle"), Path(scratch, "code")
            section = ("--output-target=binary", "--only-section=.hip_fatbin")
            run_tool([self._tool("llvm-objcopy"), *section, library, bundle])
            target = f"--targets=hipv4-amdgcn-amd-amdhsa--{arch.name}"
            files = (f"--input={bundle}", f"--output={unpacked}", "--allow-missing-bundles")
            run_tool([self._tool("clang-offload-bundler"), "--unbundle", "--type=o", target, *files])
            return unpacked.read_bytes() or None

    def disassemble(self, folder: Path, symbol: str = "") -> str:
        """The folder's CODE_OBJECT as text, or only that of one kernel. Empty if there is none."""
        if not (folder / CODE_OBJECT).exists():
            return ""
        what = [f"--disassemble-symbols={symbol}"] if symbol else ["--disassemble", "--demangle"]
        return run_tool([self._tool("llvm-objdump"), *what, CODE_OBJECT], cwd=folder)

    def _tool(self, name: str) -> Path:
        """An LLVM program of the compiler's own release, since an older one may not know the target."""
        beside = self.resource_dir.parents[2] / "bin" / name  # The resources are in lib/clang/<release>.
        found = shutil.which(beside) or shutil.which(name)
        if found is None:
            raise ToolchainError(
                f"no {name} in {beside.parent} or on PATH; install the compiler's llvm package"
            )
        return Path(found)


def language_options(arch: Architecture) -> list[str]:
    return ["-x", "hip", f"--offload-arch={arch.name}", "-std=c++20", "-O3"]


def options(arch: Architecture) -> list[str]:
    """For a shared library. Symbols are hidden: one process loads many instances with the same names."""
    return [*language_options(arch), "-fPIC", "-fvisibility=hidden", "-shared"]


def rocm_dir() -> Path:
    return chosen_path("ROCM_PATH") or Path("/opt/rocm")


def find_hip_compiler(variable: str = COMPILER) -> HipCompiler:
    """The compiler that `variable` names, or else ROCm's hipcc."""
    program = _program(variable)
    try:
        banner = run_tool([program, "--version"])
        resources = run_tool([program, "-print-resource-dir"]).strip()
    except (CompileError, CompilerCrashError) as error:
        raise ToolchainError(f"the HIP compiler {program} does not run: {error}") from None
    releases = re.findall(r"HIP version: \S+|clang version \S+(?: \(.*\))?", banner)
    if not releases or not resources:
        raise ToolchainError(f"{program} is neither hipcc nor clang; set {variable} to one of them")
    return HipCompiler(program, ", ".join(releases), Path(resources.splitlines()[-1]), _parts())


def _program(variable: str) -> Path:
    if chosen := os.environ.get(variable):
        found = shutil.which(Path(chosen).expanduser())
        if found is None:
            raise ToolchainError(f"{variable} is {chosen!r}, which is not a program")
    else:
        found = shutil.which(rocm_dir() / "bin" / "hipcc") or shutil.which("hipcc")
        if found is None:
            raise ToolchainError(
                f"no hipcc in {rocm_dir() / 'bin'} or on PATH; install ROCm's HIP SDK (rocm-hip-sdk), "
                f"or set {variable} to another HIP compiler as docs/ck-tile.md describes"
            )
    return Path(found).absolute()


def _parts() -> tuple[Path, ...]:
    if not any(map(chosen_path, _PARTS)):
        return ()
    folders = []
    for variable, held in _PARTS.items():
        folder = chosen_path(variable)
        if folder is None or not (folder / held).exists():
            raise ToolchainError(
                f"{variable} has to name the folder that holds {held}; it is {folder or 'unset'}"
            )
        folders.append(folder)
    return tuple(folders)


def code_object(library: bytes, arch: str) -> bytes | None:
    """The library's code for `arch`. None if it has none, or holds it compressed."""
    for bundle in re.finditer(b"__CLANG_OFFLOAD_BUNDLE__", library):
        try:
            (entries,) = struct.unpack_from("<Q", library, bundle.end())
            position = bundle.end() + 8
            for _ in range(entries):
                offset, size, name_length = struct.unpack_from("<3Q", library, position)
                position += 24 + name_length
                target = library[position - name_length : position]
                if target.partition(b":")[0].endswith(f"-{arch}".encode()):
                    return library[bundle.start() + offset : bundle.start() + offset + size]
        except (struct.error, OverflowError):  # The marker's text, with no bundle behind it.
            continue
    return None
