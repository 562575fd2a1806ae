"""Finding a HIP compiler, and building a shared library with it: ROCm's hipcc, or a plain clang."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from workbench.model.architecture import Architecture
from workbench.model.errors import ToolchainError
from workbench.toolchains.cache import CompileError, CompilerCrashError
from workbench.toolchains.command import run_tool

COMPILER = "GEMM_WORKBENCH_HIP_COMPILER"

# What a clang that is no part of ROCm has to be told: a variable, and a file that its folder holds.
_PARTS = {
    "GEMM_WORKBENCH_HIP_INCLUDE": "hip/hip_runtime.h",
    "GEMM_WORKBENCH_HIP_LIB": "libamdhip64.so",
    "GEMM_WORKBENCH_HIP_DEVICE_LIBS": "ocml.bc",
}


@dataclass(frozen=True)
class HipCompiler:
    program: Path
    version: str
    resource_dir: Path
    parts: tuple[Path, ...]
    """HIP's headers, its runtime and the device libraries. Empty for a compiler that finds its own."""

    def command(self, arch: Architecture, source: str, library: str, flags: list[str]) -> list[str]:
        command = [str(self.program), "-x", "hip", f"--offload-arch={arch.name}", "-std=c++20", "-O3"]
        # Every instance defines the same C++ names, and one process loads many.
        command += ["-fPIC", "-fvisibility=hidden", "-shared", *flags, source, "-o", library]
        if not self.parts:
            return command
        include, runtime, device_libs = map(str, self.parts)
        return [
            *command,
            *("-nogpuinc", "-D__HIP_PLATFORM_AMD__", f"-D__AMDGCN_WAVEFRONT_SIZE={arch.wave_size}"),
            *("-isystem", include, "-include", "__clang_hip_runtime_wrapper.h"),
            *("-isystem", str(self.resource_dir / "include" / "cuda_wrappers")),
            f"--rocm-device-lib-path={device_libs}",
            *("-no-hip-rt", "-L", runtime, "-lamdhip64", "-Xlinker", "-rpath", "-Xlinker", runtime),
        ]

    def tool(self, name: str) -> Path:
        """An LLVM program of the compiler's own release, since an older one may not know the target."""
        beside = self.resource_dir.parents[2] / "bin" / name  # The resources are in lib/clang/<release>.
        found = shutil.which(beside) or shutil.which(name)
        if found is None:
            raise ToolchainError(
                f"no {name} in {beside.parent} or on PATH; install the compiler's llvm package"
            )
        return Path(found)


def rocm_dir() -> Path:
    return chosen_path("ROCM_PATH") or Path("/opt/rocm")


def chosen_path(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser().absolute() if value else None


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
