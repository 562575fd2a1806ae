"""The `hopper` family: its knobs, and how one kernel is generated and compiled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import jinja2

from workbench.families.base import Artifact, Family, Launch, RebindableLaunch, Resizer
from workbench.families.hopper import rules
from workbench.families.hopper.params import host_layout
from workbench.families.hopper.rules import Geometry, slice_elements, transposed_axes
from workbench.families.hopper.tilings import whole_wave_tilings
from workbench.model.architecture import Architecture
from workbench.model.config import Config, Knob, KnobValue
from workbench.model.constraints import ShapeConstraint
from workbench.model.datatypes import WEIGHT_ONLY, datatype
from workbench.model.paths import bundled
from workbench.model.problem import Problem
from workbench.model.spec import FEATURES, LAYOUTS, GemmSpec
from workbench.numerics.arrays import Array, Operands
from workbench.toolchains import nvrtc
from workbench.toolchains.cache import BuildStats, Sources, cached_build
from workbench.toolchains.machine_code import disassemble_cubin

_UNUSED_VARIABLE = 177
_OPTIONS = (
    "--gpu-architecture=sm_90a",
    "--std=c++17",
    "--device-as-default-execution-space",
    f"--diag-suppress={_UNUSED_VARIABLE}",  # No pipeline uses all of an instance's constants.
)
_DTYPES = ("bf16", "fp16", "fp8", "int8", "fp8_block", "mxfp8", "mxfp4", *WEIGHT_ONLY)
_PTX_TYPES = {"bf16": "bf16", "fp16": "f16", "fp8": "e4m3", "int8": "s8"}
_TILES = (8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256)
_TILE_STEPS = (8, 16, 64)
"""wgmma takes one side of a tile in steps of 8, and the other in steps of 64."""

_KNOBS = (
    Knob("tile_m", (16, 64, 128, 256), _TILES, "Rows of C in a tile", steps=_TILE_STEPS),
    Knob("tile_n", (64, 128, 256), _TILES, "Columns of C in a tile", steps=_TILE_STEPS),
    Knob("stages", ("auto",), ("auto", 2, 3, 4, 5, 6, 8), "Pipeline stages; auto is as many as fit"),
    Knob("split_k", (1, 2, 4), (1, 2, 3, 4, 6, 8), "CTAs that share a tile's K, in splitk and preshuffle"),
    Knob("cluster_m", (1, 2), (1, 2, 4), "CTAs along M that share B by multicast"),
    Knob("cluster_n", (1,), (1, 2, 4), "CTAs along N that share A by multicast"),
    Knob("swap_ab", (False, True), help="Give wgmma B first, so that tile_m can go down to 8"),
    Knob("epilogue", ("direct",), rules.EPILOGUES, "overlap stores a tile during the next one's main loop"),
    Knob("raster", ("n",), rules.RASTERS, "The axis along which tiles are handed out"),
    Knob("raster_width", (8,), (1, 2, 4, 8, 16), "Clusters across each strip of the raster", reach=4),
    # Timed replays overlap with it too, so refinement would choose it for a gain that a model may not get.
    Knob("dependent_launch", (False,), (False, True), "Start before the previous kernel has ended", reach=0),
)
_WEIGHT_ONLY_VALUES = {"swap_ab": (True,), "cluster_m": (1,)}
"""The only legal ones with 4-bit weights."""


@lru_cache
def _template(text: str) -> jinja2.Template:
    return jinja2.Template(
        text, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )


class HopperFamily(Family):
    name = "hopper"
    summary = "CUDA C++ with TMA and wgmma, for H100 and H200"
    layouts = LAYOUTS
    adds_d_operands = True
    features = FEATURES
    launch_version = 4

    def __init__(self) -> None:
        super().__init__(Sources.of_folder(bundled("kernels", "hopper")))

    def dtypes(self, arch: Architecture) -> tuple[str, ...]:
        return _DTYPES if arch.name == "sm_90" else ()

    def knobs(self, arch: Architecture, dtype: str) -> tuple[Knob, ...]:
        form = datatype(dtype).a
        least = slice_elements(form)
        depths = (least, 4 * least) if form.scaling == "mx" or dtype in WEIGHT_ONLY else (least,)
        knobs = (
            Knob("pipeline", rules.pipelines(form), help="How the consumer warpgroups divide the work"),
            *_KNOBS[:2],
            Knob("tile_k", depths, (least, 2 * least, 4 * least), "Elements of K in a stage"),
            *_KNOBS[2:],
        )
        fixed = _WEIGHT_ONLY_VALUES if dtype in WEIGHT_ONLY else {}
        return tuple(replace(k, default=fixed[k.name], choices=()) if k.name in fixed else k for k in knobs)

    def reject_spec(self, arch: Architecture, spec: GemmSpec) -> str | None:
        if spec.dtype in self.dtypes(arch) and spec.a.bits != 16 and transposed_axes(spec):
            return f"hopper has {spec.dtype} only in layout rcr: wgmma transposes only 16-bit inputs"
        if spec.dtype in WEIGHT_ONLY and transposed_axes(spec):
            return f"hopper has {spec.dtype} only in layout rcr"
        if spec.epilogue.gated and "n" in transposed_axes(spec):
            return f"hopper has {spec.epilogue.activation} only for a B contiguous along K"
        if spec.grouped and "m" in transposed_axes(spec):
            return "hopper groups only a row-major A: TMA could not start a tile at any token of another"
        return super().reject_spec(arch, spec)

    def has_feature(self, feature: str, spec: GemmSpec) -> bool:
        if feature == "activation" and spec.epilogue.definition:
            return f"float {spec.epilogue.definition.function}(" in self.sources.text("activation.cuh")
        return feature in self.features

    def reject(self, config: Config, arch: Architecture, spec: GemmSpec) -> str | None:
        return rules.reject(config, spec)

    def moves(self, config: Config, arch: Architecture, spec: GemmSpec) -> Iterator[Mapping[str, KnobValue]]:
        """Also between tiles and splits of K that keep the number of CTAs, since each alone would not."""
        yield from super().moves(config, arch, spec)
        splitting = "preshuffle" if config["pipeline"] == "preshuffle" else "splitk"
        for side in ("tile_m", "tile_n"):
            doubled = {side: 2 * config[side], "split_k": 2 * config["split_k"]}
            yield doubled | {"pipeline": splitting, "epilogue": "direct"}
            if config["split_k"] % 2 == 0:
                yield {side: config[side] // 2, "split_k": config["split_k"] // 2}

    def fitted_to(self, problem: Problem, config: Config, cus: int) -> Iterator[Config]:
        return iter(()) if problem.spec.grouped else whole_wave_tilings(config, problem, cus)

    def resolve(self, config: Config, arch: Architecture, spec: GemmSpec) -> Config:
        return Config(config, stages=Geometry.of(config, spec).stages)

    def constraints(self, config: Config, arch: Architecture, spec: GemmSpec) -> list[ShapeConstraint]:
        return rules.constraints(config, spec)

    def kernel_name(self, config: Config, spec: GemmSpec) -> str:
        form = (
            "{pipeline}_{tile_m}x{tile_n}x{tile_k}_s{stages}_c{cluster_m}x{cluster_n}_r{raster}{raster_width}"
        )
        parts = [self.name, spec.dtype, form.format_map(config)]
        parts += [f"k{config['split_k']}"] if config["split_k"] > 1 else []
        parts += ["swap"] if config["swap_ab"] else []
        parts += [config["epilogue"]] if config["epilogue"] != "direct" else []
        parts += ["dependent"] if config["dependent_launch"] else []
        return "_".join(parts)

    def compiler(self, arch: Architecture) -> str:
        return "NVRTC {}.{}".format(*nvrtc.version())

    def instance_source(self, config: Config, spec: GemmSpec) -> str:
        """The constants and instructions of one kernel, which then includes its pipeline's header."""
        geometry = Geometry.of(config, spec)
        try:
            return _template(self.sources.text("instance.cu.j2")).render(
                name=self.kernel_name(config, spec),
                g=geometry,
                host_layout=host_layout(mx=bool(geometry.mx_bits), packed=bool(geometry.packed)),
                spec=spec,
                input_type=_PTX_TYPES["bf16" if geometry.mx_bits else spec.a.element],
                half_type=_PTX_TYPES["bf16" if geometry.fp32_output else spec.out_dtype],
            )
        except jinja2.UndefinedError as error:
            raise self.another_version("instance.cu.j2", error) from None

    def build_inputs(self, config: Config, arch: Architecture, spec: GemmSpec) -> list[str]:
        return [self.instance_source(config, spec), *_OPTIONS]

    def build(self, config: Config, arch: Architecture, spec: GemmSpec) -> Artifact:
        geometry = Geometry.of(config, spec)
        source, *options = self.build_inputs(config, arch, spec)

        def make(folder: Path) -> BuildStats:
            cubin, log = nvrtc.compile_cubin(source, self.sources.files, options)
            (folder / "kernel.cubin").write_bytes(cubin)
            (folder / "instance.cu").write_text(source)
            (folder / "compile.log").write_text(log)
            stats = nvrtc.ptxas_stats(log)
            return stats | {"shared_bytes": geometry.shared_bytes, "threads": geometry.threads}

        key = [self.compiler(arch), self.sources.hash, source, *options]
        return Artifact(config, arch, spec, *cached_build(arch.name, key, make))

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        return next(self.bind_each(artifact, [operands]))

    def bind_each(self, artifact: Artifact, copies: Sequence[Operands]) -> Iterator[Launch]:
        from workbench.families.hopper.launch import bind_each

        return bind_each(artifact, copies)

    def rebindable(self, artifact: Artifact, like: Operands) -> RebindableLaunch:
        from workbench.families.hopper.launch import rebindable

        return rebindable(artifact, like)

    def resizer(self, artifact: Artifact, like: Operands) -> Resizer | None:
        from workbench.families.hopper.launch import resizer

        return resizer(artifact, like)

    def load(self, artifact: Artifact, device: Array) -> None:
        from workbench.families.hopper.launch import load

        load(artifact, device.index)

    def disassemble(self, artifact: Artifact) -> str:
        assert artifact.folder is not None
        return disassemble_cubin(artifact.folder / "kernel.cubin")
