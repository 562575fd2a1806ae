"""The `ck_tile` family: its knobs, and how one instance of the universal GEMM is generated and compiled."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from string import Template

from workbench.families.base import Artifact, Family, Launch, UnsupportedError
from workbench.families.ck_tile import rules, tiling
from workbench.families.ck_tile.generations import Generation, read_generation
from workbench.families.ck_tile.launch import CkArguments, load_library
from workbench.families.ck_tile.rules import EPILOGUES, PIPELINES, SCHEDULERS, warp_shapes
from workbench.families.ck_tile.tiling import Tiling, shape_values
from workbench.families.ck_tile.toolchain import CkToolchain, find_headers
from workbench.model.architecture import Architecture
from workbench.model.config import Config, Knob
from workbench.model.constraints import ShapeConstraint
from workbench.model.datatypes import DATATYPES
from workbench.model.errors import unknown
from workbench.model.paths import bundled
from workbench.model.spec import D_OPERANDS, LAYOUTS, GemmSpec
from workbench.numerics.arrays import Operands
from workbench.toolchains import hip
from workbench.toolchains.cache import BuildStats, CompileError, Sources, cached_build
from workbench.toolchains.command import run_tool

SOURCE = "instance.hip"
LIBRARY = "libinstance.so"

_TYPES = {"fp16": "ck::half_t", "bf16": "ck::bf16_t", "fp8": "ck::fp8_t", "int8": "ck::int8_t"}
_ORDERS = {"r": "RowMajor", "c": "ColumnMajor"}

# CK orders loads and matrix instructions by hand, and scheduling after register allocation undoes that.
# CK's forced early inlining is left out: with it, clang 22 takes over ten minutes for one kernel.
_OPTIONS = ("-fno-offload-uniform-block", "-mllvm", "-enable-post-misched=0")


class CkTileFamily(Family):
    name = "ck_tile"
    summary = "CK-Tile's universal GEMM pipelines for AMD GPUs, built by hipcc or clang"
    layouts = LAYOUTS
    adds_d_operands = True
    features = ("experts",)
    launch_version = 2

    def __init__(self) -> None:
        super().__init__(Sources.of_folder(bundled("kernels", "ck_tile")))

    @cached_property
    def _toolchain(self) -> CkToolchain:
        return find_headers()

    @cached_property
    def _generation(self) -> Generation:
        return read_generation(self._toolchain.root)

    def dtypes(self, arch: Architecture) -> tuple[str, ...]:
        listed = warp_shapes(arch)
        return tuple(listed.warp_tiles) if listed else ()

    def knobs(self, arch: Architecture, dtype: str) -> tuple[Knob, ...]:
        listed = warp_shapes(arch)
        if listed is None or dtype not in listed.warp_tiles:
            raise unknown(f"dtype of {self.name} on {arch.name}", dtype, self.dtypes(arch))
        warp_tiles = listed.warp_tiles[dtype]
        line = 64 * 8 // DATATYPES[dtype].a.bits  # The elements in 64 bytes, a cache line.
        return tiling.tile_engine_knobs(
            defaults={
                "tile_m": (128, 256),
                "tile_n": (128, 256),
                "tile_k": (line, 2 * line),
                **shape_values("warp", listed.warps[:1]),
                **shape_values("warp_tile", warp_tiles[:1]),
                "pipeline": ("compv3",),
                "epilogue": ("cshuffle",),
                "split_k": (1,),
            },
            choices={
                **dict.fromkeys(("tile_m", "tile_n"), (16, 32, 64, 128, 192, 256)),
                "tile_k": (32, 64, 128, 256),
                **shape_values("warp", listed.warps),
                **shape_values("warp_tile", warp_tiles),
                "pipeline": tuple(PIPELINES),
                "epilogue": tuple(EPILOGUES),
                "scheduler": tuple(SCHEDULERS),
                "split_k": (1, 2, 4, 8, 16, 32),
            },
        )

    def kernel_name(self, config: Config, spec: GemmSpec) -> str:
        name = tiling.tile_engine_name("gemm_universal", spec.dtype, spec.layout, config)
        return name + tiling.name_suffix(config)

    def reject_spec(self, arch: Architecture, spec: GemmSpec) -> str | None:
        if spec.grouped and spec.layout[0] != "r":
            return f"{self.name} has grouped GEMM only with a row-major A, as in rcr and rrr"
        return super().reject_spec(arch, spec)

    def reject(self, config: Config, arch: Architecture, spec: GemmSpec) -> str | None:
        return rules.reject(config, arch, spec)

    def constraints(self, config: Config, arch: Architecture, spec: GemmSpec) -> Sequence[ShapeConstraint]:
        return rules.constraints(config, arch, spec)

    def roundings(self, config: Config, spec: GemmSpec) -> int:
        """Each split rounds its own sum, and each atomic add after the first rounds the running one."""
        return 2 * config["split_k"] - 1

    def compiler(self, arch: Architecture) -> str:
        self._generation.check_target(arch)
        return f"{self._toolchain} ({self._generation.name})"

    def instance_source(self, config: Config, arch: Architecture, spec: GemmSpec) -> str:
        """The source for any generation of headers. Knobs that are text enter only through fixed tables."""
        self.check_arguments("operators.hpp", CkArguments)
        switches = {operand: operand in spec.d_operands for operand in D_OPERANDS} | {
            "double_lds": config["pipeline"] == "compv4",
            "cshuffle": config["epilogue"] == "cshuffle",
            "grouped": spec.grouped,
            "scaled": spec.a.scaling is not None,
        }
        numbers = {knob: value for knob, value in config.items() if isinstance(value, int)} | switches
        text = Template(self.sources.text("instance.hip.in")).substitute(
            {knob: str(value).lower() for knob, value in numbers.items()},
            name=self.kernel_name(config, spec),
            arch=arch.name,
            ocp_fp8=int(arch.fp8 != "fnuz"),
            native_bf16=int(arch.name == "gfx950"),
            input=_TYPES[spec.a.element],
            accumulator="ck::int32_t" if spec.a.element == "int8" else "float",
            output=_TYPES[spec.out_dtype],
            layout_a=_ORDERS[spec.layout[0]],
            layout_b=_ORDERS[spec.layout[1]],
            threads=Tiling.of(config).threads(arch),
            store_vector=Tiling.of(config).store_vector(arch),
            pipeline=PIPELINES[config["pipeline"]],
            scheduler=SCHEDULERS[config["scheduler"]],
        )
        return re.sub(r'^#include "(.+)"$', lambda match: self.sources.text(match[1]), text, flags=re.M)

    def build_inputs(self, config: Config, arch: Architecture, spec: GemmSpec) -> list[str]:
        """The source and the options. Paths are left out, since they differ between a cluster's machines."""
        wmma = ["-DCK_TILE_USE_WMMA=1"] if arch.wave_size == 32 else []
        return [self.instance_source(config, arch, spec), *hip.options(arch), *_OPTIONS, *wmma]

    def build(self, config: Config, arch: Architecture, spec: GemmSpec) -> Artifact:
        toolchain, (source, *options) = self._toolchain, self.build_inputs(config, arch, spec)
        command = toolchain.compiler.command(
            arch, [*options, "-I", str(toolchain.root), SOURCE, "-o", LIBRARY]
        )

        def make(folder: Path) -> BuildStats:
            (folder / SOURCE).write_text(self._generation.defines + source)
            try:
                run_tool(command, cwd=folder)
            finally:  # If the headers changed meanwhile, neither the library nor an error may be recorded.
                toolchain.check_unchanged()
            stats = toolchain.compiler.extract_code([folder / LIBRARY], arch, folder)
            if stats is None:
                raise CompileError(f"the compiler's output holds no code for {arch.name}")
            return stats | {"threads": Tiling.of(config).threads(arch)}

        folder, stats = cached_build(arch.name, [self.name, self.compiler(arch), source, *command], make)
        return Artifact(config, arch, spec, folder, stats)

    def disassemble(self, artifact: Artifact) -> str:
        assert artifact.folder is not None
        return self._toolchain.compiler.disassemble(artifact.folder)

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        assert artifact.folder is not None
        config, problem = artifact.config, operands.problem
        reason = rules.beyond_offsets(config, artifact.arch, problem)
        if not self._generation.compv4_has_one_step:
            reason = reason or rules.single_compv4_step(config, problem)
        if reason:
            raise UnsupportedError(reason)
        return load_library(artifact.folder / LIBRARY).bind(operands)
