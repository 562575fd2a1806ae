"""What each of CK's five MX pipelines is made of, on each architecture that has it."""

from dataclasses import dataclass

from workbench.families.ck_tile.tiling import Shape, Tiling

SPELLINGS = {"mxfp4": "fp4", "mxfp8": "fp8"}
"""CK's names for the datatypes."""

_NATIVE_WARP_TILE = (16, 16, 128)


@dataclass(frozen=True)
class Pipeline:
    epilogue: str
    warps: tuple[Shape, ...]
    """The default first."""
    default_tile: Shape
    fp8_multiple: Shape = (1, 1, 1)
    fp4_multiple: Shape = (1, 1, 1)
    """What its tile has to be a multiple of, beyond what the warps ask."""

    def warp_tiles(self, dtype: str) -> tuple[Shape, ...]:
        if self.epilogue != "tdm":
            return (_NATIVE_WARP_TILE,)
        return _NATIVE_WARP_TILE, (32, 32, 128), *([(32, 16, 128)] if dtype == "mxfp4" else [])

    def tile_multiple(self, dtype: str) -> Shape:
        return self.fp4_multiple if dtype == "mxfp4" else self.fp8_multiple

    def default_tiling(self, dtype: str) -> Tiling:
        m, n, k = map(max, self.default_tile, self.tile_multiple(dtype))
        return Tiling((m, n, k), self.warps[0], _NATIVE_WARP_TILE)


_TDM = Pipeline("tdm", ((2, 2, 1),), (128, 128, 128))
_EIGHT_WAVES = Pipeline("cshuffle", ((4, 2, 1),), (128, 256, 128), (128, 128, 1), (128, 128, 1))
_PRESHUFFLE = Pipeline("cshuffle", ((1, 4, 1),), (64, 256, 256), (32, 128, 256), (32, 512, 256))

PIPELINES = {
    "gfx950": {
        "comp_async": Pipeline("cshuffle", ((2, 2, 1), (1, 4, 1), (4, 1, 1)), (128, 128, 256)),
        "comp_async_eight_waves": _EIGHT_WAVES,
        "weight_preshuffle": _PRESHUFFLE,
    },
    "gfx1250": {
        "comp_tdm": _TDM,
        "comp_tdm_v2": _TDM,
        "comp_async": Pipeline("cshuffle", ((2, 2, 1),), (128, 128, 256)),
        "comp_async_eight_waves": _EIGHT_WAVES,
        "weight_preshuffle": _PRESHUFFLE,
    },
}
"""By architecture, its default pipeline first."""

NAMES = tuple(dict.fromkeys(name for pipelines in PIPELINES.values() for name in pipelines))
EPILOGUES = ("cshuffle", "tdm")
