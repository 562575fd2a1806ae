"""The RDNA3 tile rules. Each architecture's profile is a file of rows, and the first that matches wins."""

import operator
import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from workbench.model.architecture import canonical_name
from workbench.model.errors import InputError, unknown
from workbench.model.paths import bundled, config_dir
from workbench.model.text import parse_json, read_text
from workbench.policies.candidate import Shape, shape_text

DISPATCHER = "rdna3"
"""The name of the rule that takes its profile from the architecture, and of the preset with these tiles."""

_DEFAULT_PROFILE = "gfx1100"
SHORT_K = 1024
SHORT_LADDER = ((128, 128, 32), (128, 64, 32), (64, 64, 64), (32, 64, 64), (32, 32, 64))
LONG_LADDER = ((256, 256, 32), (128, 128, 32), (64, 64, 64), (32, 64, 64), (32, 32, 64))
_TILES = {shape_text(tile): tile for tile in (*LONG_LADDER, *SHORT_LADDER)}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, ">=": operator.ge, ">": operator.gt}
_CONDITION = re.compile(rf"(M|N|K|aspect|grid\((?:{'|'.join(_TILES)})\)) *([<>]=?|=) *(\d{{1,12}})")


def _ladder(k: int) -> tuple[Shape, ...]:
    return SHORT_LADDER if k <= SHORT_K else LONG_LADDER


def feasible_tiles(shape: Shape) -> list[Shape]:
    """The tiles that divide the shape, with two steps of K or more. The largest comes first."""
    m, n, k = shape[:3]
    return [t for t in _ladder(k) if not (m % t[0] or n % t[1] or k % t[2]) and k >= 2 * t[2]]


@dataclass(frozen=True)
class ProfileRow:
    tile: Shape
    conditions: tuple[tuple[str, str, int], ...]

    def __str__(self) -> str:
        tests = " and ".join(" ".join(map(str, condition)) for condition in self.conditions)
        return f"{shape_text(self.tile)} if {tests or 'it is feasible'}"


@dataclass(frozen=True)
class Profile:
    name: str
    cu_count: int
    """The number of CUs that the rows' grid sizes were chosen for."""
    rows: tuple[ProfileRow, ...]
    otherwise: "Profile | None"

    def tile(self, shape: Shape, cu_count: int | None = None) -> tuple[Shape, str]:
        """The tile, and why. Another `cu_count` scales this profile's grid sizes, not `otherwise`'s."""
        m, n, k, batch = (*shape, 1)[:4]
        if not (feasible := feasible_tiles(shape)):
            largest = _ladder(k)[0]
            why = f"none divides {shape_text(shape[:3])} with two steps of K or more"
            return largest, f"no tile is feasible ({why}), so the rule falls back to its largest"
        scale = Fraction(self.cu_count, cu_count or self.cu_count)
        values: dict[str, int | Fraction] = {"M": m, "N": n, "K": k, "aspect": Fraction(max(m, n), min(m, n))}
        values |= {f"grid({shape_text(t)})": m // t[0] * (n // t[1]) * batch * scale for t in feasible}
        for row in self.rows:
            if row.tile in feasible and all(
                _COMPARISONS[comparison](values.get(name, 0), bound)
                for name, comparison, bound in row.conditions
            ):
                scaled = f", with grids scaled from {self.cu_count} to {cu_count} CUs" * (scale != 1)
                return row.tile, f"{self.name}: {row}{scaled}"
        if self.otherwise is not None:
            return self.otherwise.tile(shape)
        return feasible[-1], f"{self.name}: no row matches, so the smallest feasible tile"

    def __str__(self) -> str:
        last = f"{self.otherwise}" if self.otherwise else "the last feasible tile"
        rows = "".join(f"  {row}\n" for row in self.rows)
        return f"{self.name}, for {self.cu_count} CUs:\n{rows}otherwise {last}"


def profile_files() -> dict[str, Path]:
    """A user's file can add an architecture but not replace a bundled one, so those picks never change."""
    folders = (config_dir() / "tile_rules", bundled("data", "tile_rules"))
    return {path.stem: path for folder in folders for path in sorted(folder.glob("[!.]*.json"))}


def profile_for(arch: str) -> Profile:
    """An architecture with no profile of its own borrows gfx1100's."""
    name = canonical_name(arch)
    return read_profile(name if name in profile_files() else _DEFAULT_PROFILE)


def read_profile(name: str, referrers: tuple[str, ...] = ()) -> Profile:
    files = profile_files()
    if name not in files:
        raise unknown("tile rule", name, files)
    path = files[name]
    if name in referrers:
        raise InputError(f"{path}: 'otherwise' leads back to {name}")
    data = parse_json(read_text(path), str(path))
    if not isinstance(data, dict) or not isinstance(data.get("rows"), list):
        raise InputError(f'{path} must be a map with "cu_count" and a list of "rows"')
    if stray := set(data) - {"cu_count", "rows", "otherwise"}:
        raise unknown(f"key in {path}", min(stray), ("cu_count", "rows", "otherwise"))
    if type(data.get("cu_count")) is not int or data["cu_count"] < 1:
        raise InputError(f"{path}: cu_count must be a whole number from 1")
    otherwise = read_profile(str(data["otherwise"]), (*referrers, name)) if "otherwise" in data else None
    return Profile(name, data["cu_count"], tuple(_row(str(text), path) for text in data["rows"]), otherwise)


def _row(text: str, path: Path) -> ProfileRow:
    tile, _, tests = (part.strip() for part in text.partition(" if "))
    if tile not in _TILES:
        raise unknown(f"tile in {path}", tile, _TILES)
    conditions = []
    for test in tests.split(" and ") if tests else ():
        if (found := _CONDITION.fullmatch(test.strip())) is None:
            raise InputError(
                f"{path}: {test!r} is no condition; accepted: M, N, K, aspect or grid(TILE), "
                f"then one of {' '.join(_COMPARISONS)}, then a whole number"
            )
        conditions.append((found[1], found[2], int(found[3])))
    return ProfileRow(_TILES[tile], tuple(conditions))
