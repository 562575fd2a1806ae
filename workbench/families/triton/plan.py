"""What a config comes to on an architecture: its arithmetic, its tiling and its shared memory."""

import math
from dataclasses import dataclass, replace

from workbench.model.architecture import Architecture
from workbench.model.config import Config
from workbench.model.datatypes import BITS, MX_BLOCK
from workbench.model.instructions import matrix_instructions
from workbench.model.spec import GemmSpec
from workbench.toolchains.triton_compiler import copies_directly_to_lds

AUTO = "auto"
ALIGNMENT = 16
SCALE_ALIGNMENT = 4
SCALES_ALIGNED = "S"
"""In a spec's `aligned`: a row has a multiple of 4 MX or group scales, so they can be loaded in words."""
WARPGROUP_WARPS = 4

_FEW_EXPERTS, _MANY_EXPERTS = 32, 256
_AUTO_SPLIT_K = 4
_AUTO_STAGES = range(2, 9)
_BARRIER_BYTES = 256
_LAYOUT_CHANGE_ELEMENTS = 16 * 1024


def experts_mark(experts: int) -> str:
    """How many experts a build takes, as the end of its spec's `aligned`. Rounded up, to share builds."""
    least = _FEW_EXPERTS if experts <= _FEW_EXPERTS else _MANY_EXPERTS
    return f"E{max(least, 1 << (experts - 1).bit_length())}"


def max_experts(spec: GemmSpec) -> int:
    """The length of the kernel's vectors of experts. 0 unless the spec is grouped."""
    return int(spec.aligned.partition("E")[2] or _MANY_EXPERTS) * spec.grouped


def decodes(arch: Architecture, spec: GemmSpec) -> bool:
    """Whether the kernel takes bytes and turns them into 16-bit floats with code of its own.

    Triton has no E4M3 type before sm_89, and cannot compile its own MX conversion for CDNA before gfx950.
    Hopper keeps Triton's.
    """
    if converts_mx(arch, spec):
        return not any(found.kind == "wgmma" for found in matrix_instructions(arch))
    return spec.a.element == "fp8" and arch.fp8 is None


def promotes(arch: Architecture, spec: GemmSpec) -> bool:
    """Whether each K step's sums are promoted to fp32. FP8 mma and wgmma keep too few bits of a long sum."""
    if spec.dtype != "fp8" or spec.fast_accumulation:
        return False
    kinds = {found.kind for found in matrix_instructions(arch, "fp8")}
    return bool(kinds & {"mma", "wgmma"}) and "tcgen05" not in kinds


def weights_in_registers(plan: "KernelPlan", arch: Architecture, spec: GemmSpec) -> bool:
    """Whether decoded 4-bit weights are wgmma's first operand, which it reads from registers as it runs."""
    kinds = {found.kind for found in matrix_instructions(arch, multiplied_type(arch, spec))}
    return spec.datatype.weight_only and plan.swap_ab and "wgmma" in kinds


def converts_mx(arch: Architecture, spec: GemmSpec) -> bool:
    """Whether MX operands are converted to bf16, for want of a scaled instruction."""
    return spec.a.scaling == "mx" and not matrix_instructions(arch, spec.dtype)


def multiplied_type(arch: Architecture, spec: GemmSpec) -> str:
    """The datatype whose matrix instructions do the work."""
    if converts_mx(arch, spec):
        return "bf16"
    if decodes(arch, spec):
        return "fp16"
    return spec.a.element if spec.dtype == "fp8_block" or spec.datatype.weight_only else spec.dtype


@dataclass(frozen=True)
class KernelPlan:
    """A config with each "auto" worked out. With `swap_ab`, the tile's rows run along N."""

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
    """What the config asks for. The two fields below say how far the operands allow it."""
    tma_loads: bool
    tma_stores: bool

    @property
    def width(self) -> int:
        return self.columns + self.rest_columns


def make_plan(config: Config, arch: Architecture, spec: GemmSpec) -> KernelPlan:
    pipeline, tile_m, tile_n = config["pipeline"], config["tile_m"], config["tile_n"]
    swap_ab = config["swap_ab"]
    if swap_ab == AUTO:
        # Only columns come in two pieces; and a warpgroup's instruction can be narrow, but not short.
        too_short = tile_m < warpgroup_rows(arch, spec) <= tile_n
        # That instruction also takes only its first operand from registers, where 4-bit weights are widened.
        widened = spec.datatype.weight_only and 0 < warpgroup_rows(arch, spec) <= tile_n
        swap_ab = tile_n.bit_count() == 1 and (tile_m.bit_count() > 1 or too_short or widened)
    rows, width = (tile_n, tile_m) if swap_ab else (tile_m, tile_n)
    columns = 1 << width.bit_length() - 1
    split_k, tma, stages = config["split_k"], config.get("tma", False), config["stages"]
    if tma == AUTO:  # FMAs read TMA's swizzled tiles badly, and spill.
        tma = pipeline == "persistent" and bool(matrix_instructions(arch, multiplied_type(arch, spec)))
    # A tensor map's rows start at multiples of 16 bytes, and it can pair gate with up only along rows.
    dims = contiguous_dims(spec.layout)
    tma_loads = tma and dims["a"] in spec.aligned and dims["b"] in spec.aligned
    tma_loads = tma_loads and (dims["b"] == "K" or not spec.epilogue.gated)
    plan = KernelPlan(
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
        tma_loads=tma_loads,
        # A tensor map ends with the matrix, so it would let a tile overwrite the next expert's rows.
        tma_stores=tma_loads and "N" in spec.aligned and pipeline != "splitk" and not spec.grouped,
    )
    if stages != AUTO or arch.vendor == "amd" or arch.shared_bytes is None:
        return plan
    # NVIDIA's copies are asynchronous, so depth hides latency. AMD's go through registers, which it costs.
    deeper = (replace(plan, stages=stages) for stages in reversed(_AUTO_STAGES))
    return next((deep for deep in deeper if shared_bytes(deep, arch, spec) <= arch.shared_bytes), plan)


def reduces_by_tma(plan: KernelPlan, spec: GemmSpec) -> bool:
    """Whether TMA itself adds the tile to C. For a 16-bit C that would round twice."""
    return spec.epilogue.accumulate and plan.tma_stores and spec.out_dtype == "fp32"


def warpgroup_rows(arch: Architecture, spec: GemmSpec) -> int:
    """The fewest rows of a wgmma or tcgen05 instruction; 0 with none. Triton does int8 without tcgen05."""
    kinds = ("wgmma",) if spec.dtype == "int8" else ("wgmma", "tcgen05")
    instructions = matrix_instructions(arch, multiplied_type(arch, spec))
    return min((found.m for found in instructions if found.kind in kinds), default=0)


def shared_bytes(plan: KernelPlan, arch: Architecture, spec: GemmSpec) -> int:
    """What Triton allocates for the stages of aligned operands, and for a store that overlaps them."""
    form, rows = spec.a, plan.rows + plan.width
    # wgmma and tcgen05 read a stage in place. Other instructions take theirs into registers, which frees it.
    by_warpgroup = 0 < warpgroup_rows(arch, spec) <= plan.rows and plan.warps >= WARPGROUP_WARPS
    in_place = by_warpgroup and not converts_mx(arch, spec)
    direct = copies_directly_to_lds(arch) and plan.stages > 1
    buffers = plan.stages if in_place or direct else max(plan.stages - 1, 1)
    of_b = plan.rows if plan.swap_ab else plan.width
    total = buffers * (form.nbytes((rows - of_b) * plan.tile_k) + spec.b.nbytes(of_b * plan.tile_k))
    if direct:  # Such a copy cannot swizzle, so padding avoids the bank conflicts.
        total += total // (16 if "gfx125" in arch.instructions else 32)
    if form.scaling == "mx":
        total += buffers * rows * plan.tile_k // MX_BLOCK
    if spec.datatype.weight_only:
        scales = spec.b.scale_tensors(of_b, plan.tile_k).values()
        total += plan.stages * sum(_bytes(dtype, math.prod(shape)) for shape, dtype in scales)
        # The widened weights may pass through, to change their layout or to be read from there.
        total += form.nbytes(of_b * plan.tile_k)
    if form.scaling == "block":
        total += _bytes("fp32", rows)
    if converts_mx(arch, spec) and arch.vendor == "nvidia":
        # wgmma takes its converted `b` from shared memory. For mma, a tile passes through to change layout.
        total += _bytes("bf16", plan.width * plan.tile_k) if by_warpgroup else rows * plan.tile_k
    if spec.dtype == "fp32" and plan.tma_loads and spec.layout == "rcr":
        # FMAs cannot read the second operand as TMA leaves it, so it passes through to change its layout.
        total += _bytes("fp32", plan.columns * plan.tile_k)
    if plan.tma or by_warpgroup:
        total += _BARRIER_BYTES
    overlapped = plan.tma and plan.pipeline == "persistent"
    return total + (_epilogue_bytes(plan, spec) if overlapped else 0)


def _epilogue_bytes(plan: KernelPlan, spec: GemmSpec) -> int:
    """The staged stores, and what passes through shared memory to take on another layout."""
    widths = {plan.columns // plan.subtiles, plan.rest_columns}  # Pieces of one size share a buffer.
    staged = plan.rows * sum(widths)
    gated = spec.epilogue.gated
    total = _bytes(spec.out_dtype, staged // (1 + gated))
    reads_c = spec.epilogue.accumulate and not reduces_by_tma(plan, spec)
    # In a swapped tile, gate and up lie in different warps.
    if "residual" in spec.d_operands or reads_c or (gated and plan.swap_ab):
        return total + min(_bytes("fp32", staged), _bytes(spec.out_dtype, _LAYOUT_CHANGE_ELEMENTS))
    if spec.d_operands or spec.a.scaling == "rowwise":
        return total + _bytes("fp32", max(plan.rows, plan.columns))
    return total


def _bytes(dtype: str, elements: int) -> int:
    return elements * BITS[dtype] // 8


def contiguous_dims(layout: str) -> dict[str, str]:
    """The dimension along which each matrix is contiguous."""
    a, b = "K" if layout[0] == "r" else "M", "K" if layout[1] == "c" else "N"
    return {"a": a, "b": b, "out": "N", "residual": "N"}
