"""The `triton` family."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from workbench.families.base import Artifact, Family, Launch, RebindableLaunch
from workbench.families.triton import launch, rules
from workbench.families.triton.instance import ENTRY, Instance
from workbench.families.triton.plan import (
    ALIGNMENT,
    AUTO,
    SCALE_ALIGNMENT,
    SCALES_ALIGNED,
    contiguous_dims,
    experts_mark,
    make_plan,
)
from workbench.model.architecture import Architecture
from workbench.model.config import Config, Knob
from workbench.model.constraints import ShapeConstraint, layout_violation
from workbench.model.datatypes import WEIGHT_ONLY, datatype
from workbench.model.paths import bundled
from workbench.model.problem import MAX_SIZE, Problem
from workbench.model.spec import FEATURES, LAYOUTS, GemmSpec
from workbench.numerics.arrays import Array, Operands
from workbench.toolchains import triton_compiler
from workbench.toolchains.cache import BuildStats, Sources, cached_build

_DTYPES = ("bf16", "fp16", "fp32", "fp8", "int8", "fp8_block", "mxfp8", "mxfp4", *WEIGHT_ONLY)
_KNOBS = (
    Knob("pipeline", rules.PIPELINES, help="How workgroups divide the tiles"),
    Knob("tile_m", (64, 128), rules.TILES, "Rows of C in a tile"),
    Knob("tile_n", (64, 128), rules.TILES, "Columns of C in a tile"),
    Knob("tile_k", (32, 64), rules.TILE_KS, "Elements of K in a step"),
    Knob("warps", (4,), rules.WARPS, "Warps (waves) in a workgroup"),
    Knob("stages", (AUTO,), (AUTO, 1, 2, 3, 4, 5, 6, 8), "Pipeline depth; auto is all that fit, or 2 on AMD"),
    Knob(
        "split_k", (AUTO,), (AUTO, 1, 2, 3, 4, 6, 8, 16), "Workgroups to a tile; auto is 4 in splitk, else 1"
    ),
    Knob(
        "swap_ab", (AUTO,), (AUTO, False, True), "Compute the transpose; auto does for a short or odd tile_m"
    ),
    Knob("subtiles", (1,), rules.SUBTILES, "Parts in which a tile is stored"),
    Knob("group_m", (8,), (1, 4, 8, 16, 32), "Rows of tiles that are in flight together"),
)
_QUANTIZED_TILE_K = Knob("tile_k", (128,), rules.TILE_KS[1:], "Elements of K in a step")
_TMA_KNOB = Knob("tma", (AUTO,), (AUTO, False, True), "Move aligned operands by TMA; auto does in persistent")
_AMD_KNOBS = (
    Knob("matrix_instr_nonkdim", (0,), rules.NONKDIMS, "M and N of the instruction; 0 lets Triton pick", 0),
    Knob("waves_per_eu", (0,), (0, 1, 2, 3, 4, 8), "Waves a SIMD that registers must allow; 0 is any", 0),
    Knob("kpack", (1,), rules.KPACKS, "Instructions along K that one LDS read feeds"),
)
_EXPERTS_LIMIT = ShapeConstraint("experts", "each one's end is kept in registers", maximum=2048)
_NAME_PARTS = (
    ("warps", "w", None), ("stages", "s", None), ("split_k", "k", 1), ("subtiles", "sub", 1),
    ("group_m", "g", 8), ("matrix_instr_nonkdim", "mi", 0), ("waves_per_eu", "eu", 0), ("kpack", "kp", 1),
)  # fmt: skip
"""Knob, its prefix in a kernel's name, and the value at which it is left out."""


class TritonFamily(Family):
    name = "triton"
    summary = "Portable kernels in Triton, for NVIDIA and AMD GPUs"
    layouts = LAYOUTS
    adds_d_operands = True
    features = FEATURES

    def __init__(self) -> None:
        super().__init__(Sources.of_folder(bundled("kernels", "triton")))

    def dtypes(self, arch: Architecture) -> tuple[str, ...]:
        if "mma_turing" in arch.instructions:  # Triton fails to compile an int8 product there.
            return tuple(dtype for dtype in _DTYPES if dtype != "int8")
        return _DTYPES if arch.kind == "gpu" and arch.wave_size else ()

    def has_feature(self, feature: str, spec: GemmSpec) -> bool:
        if feature == "activation" and spec.epilogue.definition:
            return f'FUNCTION == "{spec.epilogue.definition.function}"' in self.sources.text("epilogue.py")
        return feature in self.features

    def knobs(self, arch: Architecture, dtype: str) -> tuple[Knob, ...]:
        knobs: tuple[Knob, ...] = _KNOBS
        if datatype(dtype).b.scaling:
            knobs = tuple(_QUANTIZED_TILE_K if knob.name == "tile_k" else knob for knob in knobs)
        return knobs + (_AMD_KNOBS if arch.vendor == "amd" else (_TMA_KNOB,) if arch.tma else ())

    def kernel_name(self, config: Config, spec: GemmSpec) -> str:
        tile = "x".join(str(config[f"tile_{dim}"]) for dim in "mnk")
        parts = [self.name, spec.dtype, spec.layout, config["pipeline"], tile]
        for knob, prefix, usual in _NAME_PARTS:
            if config.get(knob, usual) != usual:
                parts.append(f"{prefix}{config[knob]}")
        for knob, word in (("swap_ab", "swap"), ("tma", "tma")):
            if value := config.get(knob):
                parts.append(word if value is True else f"{word}{value}")
        return "_".join(parts)

    def spec(self, problem: Problem) -> GemmSpec:
        """Only a contiguous dimension's alignment changes the code, so in rcr every M shares one build."""
        weights, n = problem.spec.b, problem.N // (1 + problem.spec.epilogue.gated)
        sizes = {"M": problem.M, "N": n, "K": problem.K // weights.packing}
        contiguous = contiguous_dims(problem.layout).values()
        aligned = "".join(dim for dim, size in sizes.items() if dim in contiguous and size % ALIGNMENT == 0)
        if weights.k_multiple > 1 and problem.K % (SCALE_ALIGNMENT * weights.k_multiple) == 0:
            aligned += SCALES_ALIGNED
        return replace(problem.spec, aligned=aligned + experts_mark(problem.experts) * problem.spec.grouped)

    def reject_spec(self, arch: Architecture, spec: GemmSpec) -> str | None:
        if reason := layout_violation(spec):
            return reason
        if spec.grouped and spec.layout[0] == "c":
            return f"a grouped GEMM needs A's rows to be contiguous, which they are not in {spec.layout}"
        return super().reject_spec(arch, spec)

    def reject(self, config: Config, arch: Architecture, spec: GemmSpec) -> str | None:
        return rules.reject(config, arch, spec)

    def resolve(self, config: Config, arch: Architecture, spec: GemmSpec) -> Config:
        plan = make_plan(config, arch, spec)
        return Config(config, **{knob: getattr(plan, knob) for knob in config if config[knob] == AUTO})

    def constraints(self, config: Config, arch: Architecture, spec: GemmSpec) -> Sequence[ShapeConstraint]:
        """Indices have 32 bits. Only a tile whose size is no power of two can overhang 2^31."""
        sizes = {"M": config["tile_m"], "N": config["tile_n"]}
        limits = {dim: MAX_SIZE // size * size for dim, size in sizes.items() if size not in rules.PIECES}
        if spec.grouped:  # An expert's tiles can start at any row.
            limits["M"] = MAX_SIZE - sizes["M"]
        why = "the last tile's indices would overflow"
        found = [ShapeConstraint(dim, why, maximum=limit) for dim, limit in limits.items()]
        return found + [_EXPERTS_LIMIT] * spec.grouped

    def compiler(self, arch: Architecture) -> str:
        triton_compiler.require_target(arch)
        return triton_compiler.compiler_version()

    def build_inputs(self, config: Config, arch: Architecture, spec: GemmSpec) -> list[str]:
        instance = Instance(config, arch, spec)
        compiled_for = [instance.types(), sorted(instance.aligned()), instance.options(), arch.wave_size]
        try:
            source = instance.source(self.sources)
        except LookupError as error:
            raise self.another_version("gemm.py", error) from None
        return [source, json.dumps(compiled_for, sort_keys=True)]

    def build(self, config: Config, arch: Architecture, spec: GemmSpec) -> Artifact:
        source, compiled_for = self.build_inputs(config, arch, spec)
        # Read back, so that the compiler gets nothing that is not part of a reading's identity.
        types, aligned, options, _ = json.loads(compiled_for)

        def make(folder: Path) -> BuildStats:
            path = folder / "instance.py"
            path.write_text(source)
            return triton_compiler.compile_kernel(path, ENTRY, types, aligned, options, arch)

        key = [self.name, self.compiler(arch), source, compiled_for]
        return Artifact(config, arch, spec, *cached_build(arch.name, key, make))

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        return next(self.bind_each(artifact, [operands]))

    def bind_each(self, artifact: Artifact, copies: Sequence[Operands]) -> Iterator[Launch]:
        return launch.bind_each(artifact, copies)

    def rebindable(self, artifact: Artifact, like: Operands) -> RebindableLaunch:
        return launch.rebindable(artifact, like)

    def load(self, artifact: Artifact, device: Array) -> None:
        launch.loaded_on(artifact, device)

    def disassemble(self, artifact: Artifact) -> str:
        assert artifact.folder is not None
        return triton_compiler.disassembly(artifact.folder, artifact.arch)
