"""The `cpu` family: a packed GEMM in C, on one core."""

import ctypes
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from workbench.families.base import Artifact, Family, Launch, not_among
from workbench.model.architecture import Architecture
from workbench.model.config import Config, Knob
from workbench.model.datatypes import INT4_ZERO, WEIGHT_ONLY
from workbench.model.paths import bundled
from workbench.model.spec import D_OPERANDS, FEATURES, LAYOUTS, GemmSpec
from workbench.numerics.arrays import Operands
from workbench.toolchains import cc
from workbench.toolchains.cache import BuildStats, Sources, cached_build

_DTYPES = ("fp32", "bf16", "fp16", "mxfp8", "mxfp4", *WEIGHT_ONLY)
_PIPELINES = ("pack_ab", "pack_b")
_NARROWEST_VECTOR = 4
_MAX_MICRO_TILE = 512
"""The floats in 32 vector registers of 512 bits."""
_MAX_TILE = 8192
_CACHE_LINE_BYTES = 64

_KNOBS = (
    Knob("pipeline", _PIPELINES, help="pack_b reads A where it lies"),
    Knob("tile_m", (48, 96, 192), (24, 48, 96, 192, 384), "Rows of A kept in L2"),
    Knob("tile_n", (64, 256, 1024), (64, 128, 256, 512, 1024, 2048), "Columns of B packed at a time"),
    Knob("tile_k", (256,), (64, 128, 256, 512), "Depth of the packed panels"),
    Knob("micro_m", (6,), (2, 4, 6, 8, 12), "Rows of C held in registers"),
    Knob("micro_n", (16, 64), (8, 16, 32, 64), "Columns of C held in registers"),
)


class CpuMatrix(ctypes.Structure):
    """`matrix` in gemm.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("data", "scales", "zeros", "tensor_scale")),
        *((name, ctypes.c_ssize_t) for name in ("start", "line_stride", "k_stride")),
    )


class CpuArguments(ctypes.Structure):
    """`arguments` in gemm.c."""

    _fields_ = (
        *((name, CpuMatrix) for name in ("a", "b")),
        *((name, ctypes.c_void_p) for name in (*D_OPERANDS, "offsets", "out")),
        *((name, ctypes.c_ssize_t) for name in ("m", "n", "k", "gemms")),
        ("workspace", ctypes.c_void_p),
    )


class CpuFamily(Family):
    name = "cpu"
    summary = "A packed GEMM in C, on one CPU core"
    kind = "cpu"
    layouts = LAYOUTS
    adds_d_operands = True
    features = FEATURES

    def __init__(self) -> None:
        super().__init__(Sources.of_folder(bundled("kernels", "cpu")))

    def dtypes(self, arch: Architecture) -> tuple[str, ...]:
        return _DTYPES if arch.kind == "cpu" else ()

    def has_feature(self, feature: str, spec: GemmSpec) -> bool:
        if feature == "activation":
            return f"float {_activation(spec)}(" in self.sources.text("gemm.c")
        return feature in self.features

    def knobs(self, arch: Architecture, dtype: str) -> tuple[Knob, ...]:
        return _KNOBS

    def reject(self, config: Config, arch: Architecture, spec: GemmSpec) -> str | None:
        if config["micro_n"] % _NARROWEST_VECTOR:
            return f"micro_n must be a multiple of {_NARROWEST_VECTOR}, the narrowest vector"
        if config["micro_m"] * config["micro_n"] > _MAX_MICRO_TILE:
            return f"micro_m x micro_n is above {_MAX_MICRO_TILE}, more than any CPU's vector registers hold"
        for axis in "mn":
            if config[f"tile_{axis}"] % config[f"micro_{axis}"]:
                return f"tile_{axis} must be a multiple of micro_{axis}"
        if max(config[f"tile_{axis}"] for axis in "mnk") > _MAX_TILE:
            return f"tiles are at most {_MAX_TILE} along each axis"
        if config["pipeline"] == "pack_b" and spec.dtype != "fp32":
            return f"pack_b reads A where it lies, and {spec.dtype} has to be converted to fp32 first"
        return not_among("pipeline", config["pipeline"], _PIPELINES)

    def kernel_name(self, config: Config, spec: GemmSpec) -> str:
        form = "{pipeline}_{tile_m}x{tile_n}x{tile_k}_{micro_m}x{micro_n}"
        return f"cpu_{spec.dtype}_{form.format_map(config)}"

    def compiler(self, arch: Architecture) -> str:
        return cc.version()

    def build_inputs(self, config: Config, arch: Architecture, spec: GemmSpec) -> list[str]:
        self.check_arguments("gemm.c", CpuArguments)
        macros: dict[str, object] = {
            knob.upper(): int(config[knob]) for knob in sorted(config) if knob != "pipeline"
        }
        macros |= {
            "PACK_A": int(config["pipeline"] == "pack_ab"),
            "OUTPUT": spec.out_dtype,
            "B_ZERO": INT4_ZERO * (spec.b.element == "int4"),
            "ACTIVATION": _activation(spec),
            "GATED": int(spec.epilogue.gated),
            "ACCUMULATE": int(spec.epilogue.accumulate),
            "DIRECT": int(_sums_in_c(spec)),
        }
        for name, form in (("A", spec.a), ("B", spec.b)):
            macros |= {f"{name}_ELEMENT": form.element, f"{name}_SCALE": form.scale_type or "fp32"}
            macros[f"{name}_BLOCK"] = form.block_k or 0
        defines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        return [defines + self.sources.text("formats.h") + self.sources.text("gemm.c"), *cc.FLAGS]

    def build(self, config: Config, arch: Architecture, spec: GemmSpec) -> Artifact:
        source, *_ = self.build_inputs(config, arch, spec)

        def make(folder: Path) -> BuildStats:
            (folder / "instance.c").write_text(source)
            cc.compile_library(folder / "instance.c", folder / "kernel.so")
            return {}

        return Artifact(config, arch, spec, *cached_build(arch.name, [cc.fingerprint(), source], make))

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        config, problem, spec = artifact.config, operands.problem, artifact.spec
        floats = (config["tile_m"] + config["tile_n"]) * config["tile_k"]
        floats += 0 if _sums_in_c(spec) else problem.M * config["tile_n"] * (1 + spec.epilogue.gated)
        workspace = _workspace(floats)
        addresses = {name: x.ctypes.data for name, x in operands.by_name().items()}
        matrices, tensors = [], problem.tensors()
        for name, rows in (("a", problem.M), ("b", problem.N)):
            strides = (1, rows) if tensors[name].transposed else (problem.K, 1)
            scales = [addresses.get(f"{name}_{part}") for part in ("scale", "zero", "tensor_scale")]
            matrices.append(CpuMatrix(addresses[name], *scales, 0, *strides))
        arguments = CpuArguments(
            *matrices,
            *map(addresses.get, (*D_OPERANDS, "offsets", "out")),
            *(problem.M, problem.N, problem.K, problem.batch * problem.experts),
            _aligned(ctypes.addressof(workspace)),
        )
        return partial(_call, _entry(artifact.folder), ctypes.byref(arguments), (operands, workspace))

    def disassemble(self, artifact: Artifact) -> str:
        assert artifact.folder is not None
        return cc.assembly(artifact.folder / "instance.c")


def _activation(spec: GemmSpec) -> str:
    """The name of its function in gemm.c."""
    definition = spec.epilogue.definition
    return f"activation_{definition.function if definition else 'none'}"


def _sums_in_c(spec: GemmSpec) -> bool:
    """Whether C itself can hold the partial sums. Otherwise they wait in the workspace for the epilogue."""
    return spec.out_dtype == "fp32" and not spec.d_operands and not spec.epilogue.activation


def _call(entry: Any, arguments: Any, kept_alive: object) -> None:
    entry(arguments)


@cache
def _entry(folder: Path) -> Any:
    entry = ctypes.CDLL(str(folder / "kernel.so")).gemm
    entry.restype = None
    return entry


@lru_cache(maxsize=1)
def _workspace(floats: int) -> Any:
    """One for all the launches of a kernel, as a BLAS keeps its packing buffers between calls."""
    return ctypes.create_string_buffer(4 * floats + _CACHE_LINE_BYTES)


def _aligned(address: int) -> int:
    return address + -address % _CACHE_LINE_BYTES
