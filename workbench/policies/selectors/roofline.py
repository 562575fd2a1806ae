"""The cost model's physical part: a roofline with wave quantisation, and the features that correct it.

Policy files name these terms and features. A released name never changes its meaning: add a new one.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from workbench.model.problem import DIMS
from workbench.numerics.arrays import Array
from workbench.policies.candidate import Candidate, Shape

OVERLAPPING = ("compute", "feed", "step", "l2", "dram")
"""The slowest of these sets the main loop's time."""
OVERHANGS = ("lone_overhang", "last_overhang")
"""Rows of a tile that lie past the edge of A, for an M below the tile's and above it. They can cost more than
real rows, since a copy engine has to make up their zeros. A model that met none gives them no time."""
SERIAL = ("launch", "wave", "epilogue", "reduction", *OVERHANGS)
TERMS = (*OVERLAPPING, *SERIAL)
GEOMETRY = ("tile_m", "tile_n", "tile_k", "split_k", "cluster_m", "cluster_n")

_SHARPNESS = 4
"""The p of the p-norm that replaces a maximum: near a roofline's ridge, neither limit is quite reached."""


def geometry_of(kernels: Sequence[Candidate]) -> Array:
    return np.array([[kernel.count(knob) for knob in GEOMETRY] for kernel in kernels], float).reshape(
        -1, len(GEOMETRY)
    )


def describe_work(shapes: Sequence[Shape], geometry: Array, cu_count: int) -> dict[str, Array]:
    """The amount of work for each of TERMS, and further features. Each is an array of shapes by kernels."""
    m, n, k, batch, experts = np.array([(*shape, 1, 1)[:5] for shape in shapes], float).T[:, :, None]
    tile_m, tile_n, tile_k, split_k, cluster_m, cluster_n = geometry.T[:, None, :]
    if len(shapes[0]) == len(DIMS):
        # A grouped GEMM counts as a batch: the experts that random routing gives rows, with their mean rows.
        batch = np.maximum(1, -experts * np.expm1(-m / experts))
        m = m / batch
        # Experts differ in their rows, so on average the last tile of each is half empty.
        down = np.maximum(1, m / (tile_m * cluster_m) + 0.5) * cluster_m
    else:
        down = np.ceil(m / (tile_m * cluster_m)) * cluster_m
    across = np.ceil(n / (tile_n * cluster_n)) * cluster_n
    workgroups, cluster = down * across * split_k * batch, cluster_m * cluster_n
    slots = np.maximum(1, cu_count // cluster) * cluster
    waves = np.ceil(workgroups / slots)
    steps = np.ceil(np.ceil(k / tile_k) / split_k)
    depth, tile_fill = steps * tile_k, m * n / (down * tile_m * across * tile_n)
    rows, columns = np.minimum(m, tile_m), np.minimum(n, tile_n)  # Nothing is loaded beyond the edge.
    overhang = np.minimum(down * tile_m - m, tile_m) * (len(shapes[0]) < len(DIMS))  # Experts share their A.
    past_the_edge = depth * overhang * np.maximum(1, waves / down)
    work = {
        "compute": waves * depth * tile_m * tile_n,
        "feed": waves * depth * (tile_m + tile_n),
        "step": waves * steps,
        "l2": workgroups * depth * (rows / cluster_n + columns / cluster_m),
        "dram": ((m + n) * k + m * n) * batch,
        "launch": np.ones(1),
        "wave": waves,
        "epilogue": waves * rows * columns,
        "reduction": waves * tile_m * tile_n * (split_k > 1),
        "lone_overhang": past_the_edge * (m < tile_m),
        "last_overhang": past_the_edge * (m > tile_m),
        **{"M": m, "N": n, "K": k, "M*N": m * n, "N*K": n * k},
        "intensity": m * n * k / ((m + n) * k + m * n),
        **{"down": down, "across": across, "steps": steps, "tile_area": tile_m * tile_n},
        "waves": workgroups / cu_count,
        "last_wave_fill": workgroups / slots - (waves - 1),
        "tile_fill": tile_fill,
        "m_fill": m / (down * tile_m),
        "overhang": overhang,
        # The vendor's library has tiles of its own, so its lead also depends on how round M is.
        **{f"m_fill_of_{size}": m / (np.ceil(m / size) * size) for size in (64, 128)},
        "k_fill": k / (depth * split_k),
        "fill": tile_fill * workgroups / (waves * cu_count),
        "tile_intensity": tile_m * tile_n / (tile_m + tile_n),
        "sharers": cluster * split_k,
        **{f"{dim}_alignment": np.gcd(size.astype("int64"), 256) for dim, size in (("N", n), ("K", k))},
    }
    if len(shapes[0]) > 3:
        work |= {"batch": batch, "batch*M*N": batch * m * n}
    return {name: np.broadcast_to(values, waves.shape) for name, values in work.items()}


def roofline_us(work: Mapping[str, Array], unit_us: Mapping[str, float]) -> Array:
    loop = sum((unit_us[term] * work[term]) ** _SHARPNESS for term in OVERLAPPING) ** (1 / _SHARPNESS)
    return np.asarray(loop + sum(unit_us[term] * work[term] for term in SERIAL))
