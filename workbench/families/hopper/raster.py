"""The host's side of scheduler.cuh: it does the divisions, so that no kernel has to."""

from dataclasses import dataclass

from workbench.families.hopper.geometry import Geometry


@dataclass(frozen=True)
class Raster:
    """Patches, in strips `width` wide."""

    across: int
    along: int
    width: int

    @classmethod
    def of(cls, g: Geometry, rows: int, cols: int) -> "Raster":
        down, right = -(-rows // (g.rows * g.cluster_rows)), -(-cols // (g.cols * g.cluster_cols))
        across, along = (right, down) if g.raster_along_rows else (down, right)
        return cls(across, along, g.raster_width)

    @property
    def patches(self) -> int:
        return self.across * self.along

    @property
    def fields(self) -> tuple[int, ...]:
        """`Raster` in kernel.cuh."""
        whole_strips, last_width = divmod(self.across, self.width)
        per_strip = min(self.width, self.across) * self.along
        return self.patches, self.along, whole_strips, *divisor(per_strip), *divisor(last_width or 1)


def divisor(value: int) -> tuple[int, int, int]:
    """`Divisor` in kernel.cuh. The multiplier is rounded up by too little to carry a number below 2^31."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift
