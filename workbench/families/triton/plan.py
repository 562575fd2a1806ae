"""What follows from a config: the tile as the kernel sees it, how it moves data, and what that takes."""

from dataclasses import dataclass, replace

from workbench.model.architecture import Architecture
from workbench.model.config import Config
from workbench.model.datatypes import DATATYPES
from workbench.model.instructions import matrix_instructions
from workbench.model.problem import Signature

AUTO = "auto"
ALIGNMENT = 16
WARPGROUP_ROWS = 64
WARPGROUP_WARPS = 4

_AUTO_SPLIT_K = 4
_AUTO_STAGES = range(2, 9)
_BARRIER_BYTES = 256


@dataclass(frozen=True)
class Plan:
    """Rows, columns, `a` and `b` are the kernel's: with `swap_ab`, its rows run along N."""

    pipeline: str
    swap_ab: bool
    rows: int
    columns: int
    rest_columns: int
    """The second piece of a tile whose width is the sum of two powers of two; else 0."""
    tile_k: int
    warps: int
    stages: int
    split_k: int
    subtiles: int
    tma: bool
    """As the config asks. An operand that is not aligned goes by pointer all the same."""

    @property
    def width(self) -> int:
        return self.columns + self.rest_columns


def make_plan(config: Config, arch: Architecture, signature: Signature) -> Plan:
    """With each "auto" worked out."""
    pipeline, tile_m, tile_n = config["pipeline"], config["tile_m"], config["tile_n"]
    swap_ab = config["swap_ab"]
    if swap_ab == AUTO:
        # Only columns come in two pieces; and a warpgroup's instruction can be narrow, but not short.
        too_short = tile_m < WARPGROUP_ROWS <= tile_n and has_warpgroup_instruction(arch, signature)
        swap_ab = tile_n.bit_count() == 1 and (tile_m.bit_count() > 1 or too_short)
    rows, width = (tile_n, tile_m) if swap_ab else (tile_m, tile_n)
    columns = 1 << width.bit_length() - 1
    split_k, tma, stages = config["split_k"], config.get("tma", False), config["stages"]
    if tma == AUTO:  # FMAs read TMA's swizzled tiles badly, and spill.
        tma = pipeline == "persistent" and bool(matrix_instructions(arch, signature.dtype))
    plan = Plan(
        pipeline=pipeline,
        swap_ab=swap_ab,
        rows=rows,
        columns=columns,
        rest_columns=width - columns,
        tile_k=config["tile_k"],
        warps=config["warps"],
        stages=_AUTO_STAGES[0] if stages == AUTO else stages,
        split_k=(_AUTO_SPLIT_K if pipeline == "splitk" else 1) if split_k == AUTO else split_k,
        subtiles=config["subtiles"],
        tma=tma,
    )
    if stages != AUTO or arch.vendor == "amd" or arch.shared_bytes is None:
        return plan
    # NVIDIA's copies are asynchronous, so depth hides latency. AMD's go through registers, which it costs.
    deeper = (replace(plan, stages=stages) for stages in reversed(_AUTO_STAGES))
    return next((deep for deep in deeper if shared_bytes(deep, arch, signature) <= arch.shared_bytes), plan)


def has_warpgroup_instruction(arch: Architecture, signature: Signature) -> bool:
    return any(found.kind in ("wgmma", "tcgen05") for found in matrix_instructions(arch, signature.dtype))


def shared_bytes(plan: Plan, arch: Architecture, signature: Signature) -> int:
    """What Triton allocates for the stages of aligned operands, and for a store that overlaps them."""
    # wgmma and tcgen05 read a stage in place. Other instructions take theirs into registers, which frees it.
    in_place = (
        has_warpgroup_instruction(arch, signature)
        and plan.rows >= WARPGROUP_ROWS
        and plan.warps >= WARPGROUP_WARPS
    )
    buffers = plan.stages if in_place else max(plan.stages - 1, 1)
    total = buffers * signature.datatype.nbytes((plan.rows + plan.width) * plan.tile_k)
    if plan.tma or in_place:
        total += _BARRIER_BYTES
    if plan.tma and plan.pipeline == "persistent":
        staged = {plan.columns // plan.subtiles, plan.rest_columns}  # Stores of one size share a buffer.
        total += DATATYPES[signature.out_dtype].nbytes(plan.rows * sum(staged))
    return total


def contiguous_dims(layout: str) -> tuple[str, str, str]:
    """The dimension along which each of A, B and C is contiguous."""
    return "K" if layout[0] == "r" else "M", "K" if layout[1] == "c" else "N", "N"
