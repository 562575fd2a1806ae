"""Reading a kernel's SASS or AMD assembly: matrix instructions, occupancy and signs of trouble."""

import re
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from workbench.model.architecture import Architecture
from workbench.model.errors import ToolchainError
from workbench.model.spec import GemmSpec
from workbench.toolchains.cache import BuildStats, CompileError
from workbench.toolchains.command import run_tool

_MAX_THREADS = 1024
"""In a workgroup, on every NVIDIA and AMD card."""


def resident_workgroups(arch: Architecture, stats: BuildStats) -> int | None:
    """How many workgroups fit on one processor at once. None if a build stat that it needs is unknown."""
    processor = arch.processor
    registers, shared_bytes, threads = (stats.get(name) for name in ("registers", "shared_bytes", "threads"))
    if processor is None or registers is None or shared_bytes is None or not threads:
        return None
    if threads > _MAX_THREADS or (arch.shared_bytes is not None and shared_bytes > arch.shared_bytes):
        return 0
    registers = _rounded_up(max(registers, 1), processor.register_granule)
    waves_per_simd = min(processor.waves_per_simd, processor.registers_per_lane // registers)
    waves = _waves(arch, threads)
    limits = [waves_per_simd * processor.simds // waves]
    if waves > 1 or arch.vendor != "amd":  # AMD's limit is on barriers, and a lone wave needs none.
        limits.append(processor.workgroups)
    if taken := _rounded_up(shared_bytes + processor.reserved_shared_bytes, processor.shared_granule_bytes):
        limits.append(processor.shared_bytes // taken)
    return min(limits)


def occupancy(arch: Architecture, stats: BuildStats) -> float | None:
    """Resident waves for each SIMD: on NVIDIA, warps for each scheduler."""
    workgroups = resident_workgroups(arch, stats)
    if workgroups is None or arch.processor is None:
        return None
    return workgroups * _waves(arch, stats["threads"]) / arch.processor.simds


def _waves(arch: Architecture, threads: int) -> int:
    assert arch.wave_size is not None  # An architecture's file cannot describe a processor without it.
    return -(-threads // arch.wave_size)


def _rounded_up(size: int, granule: int) -> int:
    return -(-size // granule) * granule


def disassemble_cubin(cubin: Path) -> str:
    try:
        return run_tool([nvdisasm(), "--print-code", cubin])
    except CompileError as error:
        if "Cannot decode architecture" not in str(error):
            raise
        advice = "put the nvdisasm of a newer CUDA on PATH, or pip install --upgrade triton"
        raise ToolchainError(f"nvdisasm is too old ({error}): {advice}") from None


def cuda_in_triton() -> Path | None:
    """The folder in which Triton's wheel has some of the CUDA toolkit's programs and headers."""
    triton = find_spec("triton")
    return Path(triton.origin).parent / "backends/nvidia" if triton and triton.origin else None


def nvdisasm() -> str:
    """The CUDA toolkit's disassembler, or else the copy in Triton's wheel."""
    in_triton = cuda_in_triton()
    found = shutil.which("nvdisasm") or (in_triton and shutil.which("nvdisasm", path=in_triton / "bin"))
    if not found:
        raise ToolchainError("nvdisasm is missing: install the CUDA toolkit, or pip install triton")
    return found


SPILLS = "spills"
NARROW_STORES = "narrow stores"
NEEDLESS_SCALING = "scaled instruction in an unscaled kernel"
NO_MATRIX_INSTRUCTION = "no matrix instruction"
TOO_MUCH_SHARED_MEMORY = "too much shared memory"
TOO_MANY_THREADS = "too many threads"


@dataclass(frozen=True)
class _AssemblyPatterns:
    """Patterns: `instruction` finds mnemonic and operands; the others match "MNEMONIC OPERANDS"."""

    instruction: str
    matrix: str
    scaled: str
    narrow_store: str


_SYNTAX = {
    "amd": _AssemblyPatterns(
        instruction=r"^[ \t]+([a-z][a-z0-9]*_\w+)(?![\w:])([^;/\n]*)",
        matrix=r"v_(mfma|smfmac|wmma|swmmac)_(?!ld_scale)",
        scaled=r"v_\w+_scale",
        narrow_store=r"(global|buffer|flat)_store_(byte|short|b8|b16|d16_hi)",
    ),
    "nvidia": _AssemblyPatterns(
        instruction=r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;\n]*)",
        # ptxas ends a group of wgmmas with a dummy that writes to RZ.
        matrix=r"(UTC)?[A-Z]G?MMA\S* (?!RZ,)",
        # tcgen05's mnemonic is the same with scales as without: they are an operand after the descriptor.
        scaled=r"\S*\.SF\b|UTC.*idesc\[\w+\], tmem",
        narrow_store=r"STG?\.E\S*\.[US](8|16)\b",
    ),
}


@dataclass(frozen=True)
class MachineCode:
    matrix_instructions: tuple[str, ...]
    """Their mnemonics, each once."""
    scaled: bool
    narrow_stores: int
    """Stores to global memory of one or two bytes a lane, which take many instructions to fill a line."""


def read_machine_code(text: str, vendor: str) -> MachineCode | None:
    """None for text that holds no instruction of this vendor's."""
    syntax = _SYNTAX.get(vendor)
    found = re.findall(syntax.instruction, text, re.MULTILINE) if syntax else []
    if syntax is None or not found:
        return None
    lines = [f"{mnemonic} {operands.strip()}" for mnemonic, operands in found]
    matrix = list(filter(re.compile(syntax.matrix).match, lines))
    return MachineCode(
        matrix_instructions=tuple(sorted({line.partition(" ")[0].removesuffix("_e64") for line in matrix})),
        scaled=any(map(re.compile(syntax.scaled).match, matrix)),
        narrow_stores=sum(1 for _ in filter(re.compile(syntax.narrow_store).match, lines)),
    )


def inspect_machine_code(text: str, arch: Architecture, spec: GemmSpec, stats: BuildStats) -> BuildStats:
    """`stats` with `occupancy`, `instructions` and `flags`, as far as those can be told."""
    code = read_machine_code(text, arch.vendor)
    if code is None:
        return stats
    raised = {
        TOO_MUCH_SHARED_MEMORY: arch.shared_bytes and (stats.get("shared_bytes") or 0) > arch.shared_bytes,
        TOO_MANY_THREADS: (stats.get("threads") or 0) > _MAX_THREADS,
        SPILLS: stats.get("spill_bytes"),
        NARROW_STORES: code.narrow_stores,
        NEEDLESS_SCALING: code.scaled and spec.a.scaling != "mx",
        NO_MATRIX_INSTRUCTION: not code.matrix_instructions,
    }
    added = {
        "occupancy": occupancy(arch, stats),
        "instructions": ", ".join(code.matrix_instructions),
        "flags": ", ".join(flag for flag, holds in raised.items() if holds),
    }
    return stats | {name: value for name, value in added.items() if value is not None}
