"""A checkout of Composable Kernel that has the MX GEMM driver."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from workbench.families.ck_tile.toolchain import ck_roots, content_hash
from workbench.model.errors import ToolchainError
from workbench.toolchains.hip import HipCompiler, find_hip_compiler

CHECKOUT = "GEMM_WORKBENCH_CK_MX"
DRIVER = "tile_engine/ops/gemm/mx_gemm_full_benchmark.py"

# The kernels, their generator, and the host code that times and checks them.
_FOLDERS = ("include", "tile_engine", "dispatcher")
_SUFFIXES = (".h", ".hpp", ".inc", ".cpp", ".hip", ".in", ".py", ".json")


@dataclass(frozen=True)
class Checkout:
    root: Path
    compiler: HipCompiler
    hash: str

    @classmethod
    def find(cls, path: Path | None) -> "Checkout":
        if path is None:
            raise ToolchainError(
                f"MX kernels exist only in a recent checkout of Composable Kernel, one with {DRIVER}; "
                f"install ROCm, clone it, and set {CHECKOUT} to its folder"
            )
        root = next((root for root in ck_roots(path) if (root / DRIVER).is_file()), None)
        if root is None:
            raise ToolchainError(
                f"no {DRIVER} in {path}; set {CHECKOUT} to a recent checkout of Composable Kernel"
            )
        # The driver writes the command line, so it needs a compiler that finds HIP by itself.
        compiler = find_hip_compiler("CK_TILE_HIPCC")
        return cls(root, compiler, content_hash(root, _files(root)))

    def __str__(self) -> str:
        return f"{self.compiler.version}, CK checkout {self.hash}"

    def check_unchanged(self) -> None:
        if content_hash(self.root, _files(self.root)) != self.hash:
            raise ToolchainError(f"the CK checkout in {self.root} changed during the sweep; run it again")


def _files(root: Path) -> Iterator[Path]:
    for top in _FOLDERS:
        for folder, children, names in os.walk(root / top):
            children[:] = [child for child in children if child != "build" and not child.startswith(".")]
            yield from (Path(folder, name) for name in names if name.endswith(_SUFFIXES))
