"""The baseline: cuBLAS or hipBLASLt through PyTorch, or NumPy's BLAS."""

from contextlib import suppress
from functools import partial
from importlib import metadata

from workbench.families.base import Artifact, Family, Launch
from workbench.model.architecture import Architecture
from workbench.model.config import Config, Knob
from workbench.model.problem import LAYOUTS, Signature
from workbench.model.reading import BASELINE
from workbench.numerics.operands import Operands
from workbench.toolchains.sources import Sources

_PACKAGES = {"cpu": ("numpy",), "gpu": ("torch", "nvidia-cublas", "nvidia-cublas-cu12")}


class VendorFamily(Family):
    name = BASELINE
    summary = "The baseline: cuBLAS or hipBLASLt through PyTorch, or NumPy's BLAS"
    kind = "any"
    builds_ahead = False
    layouts = LAYOUTS

    def __init__(self) -> None:
        super().__init__(Sources({}))

    def dtypes(self, arch: Architecture) -> tuple[str, ...]:
        return ("fp32", "fp16", "bf16") if arch.kind == "cpu" else ("bf16", "fp16", "fp32")

    def knobs(self, arch: Architecture, dtype: str) -> tuple[Knob, ...]:
        return ()

    def kernel_name(self, config: Config, signature: Signature) -> str:
        return self.name

    def compiler(self, arch: Architecture) -> str:
        versions = []
        for package in _PACKAGES[arch.kind]:
            with suppress(metadata.PackageNotFoundError):
                versions.append(f"{package} {metadata.version(package)}")
        return ", ".join(versions)

    def roundings(self, config: Config) -> int:
        """PyTorch's defaults let the library add split-K partial sums in the output type."""
        return 4

    def build(self, config: Config, arch: Architecture, signature: Signature) -> Artifact:
        return Artifact(config, arch, signature, None, {})

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        return (_bind_numpy if artifact.arch.kind == "cpu" else _bind_torch)(operands)


def _bind_torch(operands: Operands) -> Launch:
    import torch

    torch.set_float32_matmul_precision("highest")  # A user's kernel file may have turned TF32 on.
    return partial(torch.mm, operands.a, operands.b.T, out=operands.out)


def _bind_numpy(operands: Operands) -> Launch:
    import numpy as np

    a, b, out = operands.a, operands.b, operands.out
    if out.dtype == np.float32:
        return partial(np.matmul, a, b.T, out=out)

    def through_fp32() -> None:  # A BLAS has no 16-bit types, so the conversions are part of its time.
        out[...] = a.astype(np.float32) @ b.astype(np.float32).T

    return through_fp32
