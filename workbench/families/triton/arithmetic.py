"""How a datatype's elements are stored, multiplied and summed on an architecture."""

from workbench.model.architecture import Architecture
from workbench.model.datatypes import FP8_BLOCK, MX_BLOCK
from workbench.model.instructions import matrix_instructions
from workbench.model.problem import Signature

PROMOTION_K = 128
"""The most elements of K that an FP8 instruction may sum by itself, without fast accumulation."""


def stored_type(arch: Architecture, signature: Signature) -> str:
    """Triton's name for the elements of A and B in memory."""
    kind = signature.datatype
    if kind.element == "fp4" or decodes(arch, signature):
        return "u8"
    if kind.element == "fp8":
        return "fp8e4b8" if is_fnuz(arch, signature) else "fp8e4nv"
    return "i8" if kind.element == "int8" else kind.element


def is_fnuz(arch: Architecture, signature: Signature) -> bool:
    """MX elements are OCP's on every device."""
    return signature.datatype.element == "fp8" and signature.datatype.scaling != "mx" and arch.fp8 == "fnuz"


def decodes(arch: Architecture, signature: Signature) -> bool:
    """Whether the kernel takes bytes and turns them into 16-bit floats with code of its own.

    Triton has no E4M3 type before sm_89, and cannot compile its own MX conversion for CDNA before gfx950.
    Hopper keeps Triton's.
    """
    if converts_mx(arch, signature):
        return not any(found.kind == "wgmma" for found in matrix_instructions(arch))
    return signature.datatype.element == "fp8" and arch.fp8 is None


def packing(signature: Signature) -> int:
    """Elements of K in each stored one."""
    return 2 if signature.datatype.element == "fp4" else 1


def scale_k(signature: Signature) -> int:
    """Elements of K that share a scale; 0 where no scale changes along K."""
    return {"block": FP8_BLOCK, "mx": MX_BLOCK}.get(signature.datatype.scaling or "", 0)


def promotes(arch: Architecture, signature: Signature) -> bool:
    """Whether each step's sums are added to fp32 apart. FP8 mma and wgmma keep too few bits of a long sum."""
    if signature.dtype != "fp8" or signature.fast_accumulation:
        return False
    kinds = {found.kind for found in matrix_instructions(arch, "fp8")}
    return bool(kinds & {"mma", "wgmma"}) and "tcgen05" not in kinds


def converts_mx(arch: Architecture, signature: Signature) -> bool:
    return signature.datatype.scaling == "mx" and not matrix_instructions(arch, signature.dtype)


def multiplied_type(arch: Architecture, signature: Signature) -> str:
    """The datatype whose matrix instructions do the work."""
    if converts_mx(arch, signature):
        return "bf16"
    if decodes(arch, signature):
        return "fp16"
    return "fp8" if signature.dtype == "fp8_block" else signature.dtype
