"""How many workgroups fit on a processor at once, from what a build says that each one needs."""

from workbench.model.architecture import Architecture
from workbench.toolchains.cache import Figures


def resident_workgroups(arch: Architecture, figures: Figures) -> int | None:
    """The least that registers, shared memory and wave slots each allow. None if a figure is unknown."""
    processor = arch.processor
    registers, shared_bytes, threads = (
        figures.get(name) for name in ("registers", "shared_bytes", "threads")
    )
    if processor is None or registers is None or shared_bytes is None or not threads:
        return None
    if arch.shared_bytes is not None and shared_bytes > arch.shared_bytes:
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


def occupancy(arch: Architecture, figures: Figures) -> float | None:
    """Resident waves for each SIMD: on NVIDIA, warps for each scheduler."""
    workgroups = resident_workgroups(arch, figures)
    if workgroups is None or arch.processor is None:
        return None
    return workgroups * _waves(arch, figures["threads"]) / arch.processor.simds


def _waves(arch: Architecture, threads: int) -> int:
    assert arch.wave_size is not None  # An architecture's file cannot describe a processor without it.
    return -(-threads // arch.wave_size)


def _rounded_up(size: int, granule: int) -> int:
    return -(-size // granule) * granule
