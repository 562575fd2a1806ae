"""The warp grids and warp tiles that CK's universal GEMM has on each architecture."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from workbench.families.ck_tile.tiling import Shape
from workbench.model.architecture import Architecture, architectures

Shapes = tuple[Shape, ...]


@dataclass(frozen=True)
class Target:
    """The first of each list is the default."""

    warps: Shapes
    warp_tiles: Mapping[str, Shapes]
    """By datatype."""


def _target(warps: Shapes, sixteen_bit: Shapes, **eight_bit: Shapes) -> Target:
    return Target(warps, {"fp16": sixteen_bit, "bf16": sixteen_bit, **eight_bit})


_CDNA_WARPS = ((2, 2, 1), (1, 4, 1), (4, 1, 1))
_RDNA_WARPS = ((4, 2, 1), (2, 4, 1), (1, 8, 1), (8, 1, 1))

_MFMA_16_BIT = ((32, 32, 16), (32, 32, 8), (16, 16, 16), (16, 16, 32))
_MFMA_NARROW = ((64, 4, 16),)
_MFMA_FP8 = ((32, 32, 16), (32, 32, 32), (16, 16, 32), (16, 16, 64))
_MFMA_INT8 = ((32, 32, 16), (16, 16, 32))
_WMMA = ((16, 16, 16),)

_TARGETS = {
    "gfx908": _target(_CDNA_WARPS, _MFMA_16_BIT),
    "gfx90a": _target(_CDNA_WARPS, _MFMA_16_BIT + _MFMA_NARROW, fp8=_MFMA_FP8[:2]),
    "gfx942": _target(_CDNA_WARPS, _MFMA_16_BIT + _MFMA_NARROW, fp8=_MFMA_FP8, int8=_MFMA_INT8),
    "gfx950": _target(
        _CDNA_WARPS,
        _MFMA_16_BIT + _MFMA_NARROW,
        fp8=((32, 32, 64), (16, 16, 128), *_MFMA_FP8),
        int8=_MFMA_INT8,
    ),
    "gfx1100": _target(_RDNA_WARPS, _WMMA, int8=_WMMA),
    "gfx1151": _target(_RDNA_WARPS, _WMMA, int8=_WMMA),
    "gfx1201": _target(_RDNA_WARPS, _WMMA, fp8=_WMMA, int8=_WMMA),
    "gfx1250": _target(
        (*_RDNA_WARPS, *_CDNA_WARPS, (2, 1, 1), (1, 2, 2)),
        ((16, 16, 32),),
        fp8=((16, 16, 64), (16, 16, 128), (32, 32, 128)),
        int8=((16, 16, 64),),
    ),
}


def target(arch: Architecture) -> Target | None:
    """None where CK's shapes are not known. A user's architecture has those of one with its instructions."""
    return _TARGETS.get(arch.name) or _of_relative(arch)


@cache
def _of_relative(arch: Architecture) -> Target | None:
    if arch.vendor != "amd" or not arch.instructions:
        return None
    known = architectures()
    return next(
        (found for name, found in _TARGETS.items() if known[name].instructions == arch.instructions), None
    )
