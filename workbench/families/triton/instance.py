"""One config of `kernels/triton/gemm.py`: its source, and the types and values of its arguments."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from workbench.families.triton.plan import (
    SCALE_ALIGNMENT,
    SCALES_ALIGNED,
    contiguous_dims,
    decodes,
    make_plan,
    max_experts,
    promotes,
    reduces_by_tma,
    weights_in_registers,
)
from workbench.model.architecture import Architecture
from workbench.model.config import Config
from workbench.model.problem import Problem
from workbench.model.spec import GemmSpec
from workbench.toolchains.cache import Sources
from workbench.toolchains.gpu_driver import DeviceTensor

ENTRY = "gemm"
MATRICES = ("a", "b", "out", "residual")
"""The tensors for which the kernel takes a row stride. It needs the others to be dense."""
BLOCK_SCALES = ("a_scale", "b_scale", "b_zero")

_AMD_OPTIONS = ("matrix_instr_nonkdim", "waves_per_eu", "kpack")
_FIX_UP_REGISTERS = 128
_TRITON_TYPES = {"fp8": "fp8e4nv", "fp8_fnuz": "fp8e4b8", "int8": "i8", "uint8": "u8", "int32": "i32"}
_SWAPPED = {"a": "b", "b": "a", "a_scale": "b_scale", "b_scale": "a_scale", "M": "N", "N": "M"}
_SECOND_VIEWS = {"b_rest": "b", "out_rest": "out", "previous": "out"}
"""Arguments that give the kernel the same tensor as another argument, and share its strides."""


class Instance:
    def __init__(self, config: Config, arch: Architecture, spec: GemmSpec) -> None:
        self.config, self.arch, self.spec = config, arch, spec
        self.plan = make_plan(config, arch, spec)
        # Which tensors there are, and their types, do not depend on the sizes.
        self._tensors = Problem(2, 2, 2, experts=1 + spec.grouped, **spec.options).tensors(arch.fp8)
        self._contiguous = contiguous_dims(spec.layout)

    def source(self, sources: Sources) -> str:
        """The kernel as a single file, with its imports of sibling files inlined and its constants set.

        Raises a LookupError if the source lacks one of the constants.
        """
        template = re.sub(
            r"^from (\w+) import .*\n",
            lambda line: (
                f"\n{sources.text(name)}\n" if (name := f"{line[1]}.py") in sources.files else line[0]
            ),
            sources.text("gemm.py"),
            flags=re.MULTILINE,
        )
        for name, value in (self._tiling_constants() | self._arithmetic_constants()).items():
            line = f"{name} = tl.constexpr({value!r})"
            template, found = re.subn(rf"^{name} = tl\.constexpr\(.*", line, template, flags=re.MULTILINE)
            if found != 1:
                raise LookupError(f"it has to set {name} once, at the start of a line")
        return f"{template}\n\n# Compiled for {self.arch.name} with {self.options()}\n"

    def options(self) -> dict[str, Any]:
        amd = {name: self.config[name] for name in _AMD_OPTIONS if name in self.config}
        return {"num_warps": self.plan.warps, "num_stages": self.plan.stages, **amd}

    def boxes(self) -> dict[str, list[int]]:
        """The block shape of each argument that is a TMA descriptor, with its contiguous axis last."""
        plan, gated, boxes = self.plan, self.spec.epilogue.gated, {}
        loads = {"a": plan.rows, "b": plan.columns, "b_rest": plan.rest_columns}
        stores = {"out": plan.columns // plan.subtiles, "out_rest": plan.rest_columns}
        for name, rows in loads.items() if plan.tma_loads else ():
            step = plan.tile_k // getattr(self.spec, self._named(name)).packing
            if gated and self._named(name) == "b":
                boxes[name] = [2, rows // 2, step]
            else:
                boxes[name] = [rows, step] if self._k_major(name) else [step, rows]
        for name, width in stores.items() if plan.tma_stores else ():
            rows, columns = (width, plan.rows) if plan.swap_ab else (plan.rows, width)
            boxes[name] = [rows, columns // (1 + gated)]
        return {name: [1] * self._has_batch_axis(name) + box for name, box in boxes.items() if all(box)}

    def types(self) -> dict[str, str]:
        """Triton's type for each argument that this kernel takes. The others are None."""
        spec, boxes = self.spec, self.boxes()
        types = {"partials": "*i32" if spec.a.element == "int8" else "*fp32", "arrivals": "*i32"}
        types |= dict.fromkeys(
            ["M", "N", "K"] + ["batch_size"] * spec.batched + ["experts"] * spec.grouped, "i32"
        )
        for name in self._tensor_arguments():
            dtype = self._tensors[self._named(name)].dtype
            as_bytes = self._named(name) in ("a", "b") and decodes(self.arch, spec)
            element = "u8" if as_bytes else _TRITON_TYPES.get(dtype, dtype)
            types[name] = f"tensordesc<{element}{boxes[name]}>" if name in boxes else f"*{element}"
            types |= dict.fromkeys(self._stride_arguments(name), "i64")
        return types

    def aligned(self) -> set[str]:
        """The arguments that the compiler may take for multiples of 16."""
        aligned = self.spec.aligned
        names = {"partials", "arrivals"} | {dim for dim in "MNK" if self._named(dim) in aligned}
        for name in self._tensor_arguments():
            if self._named(name) in MATRICES and self._contiguous[self._named(name)] in aligned:
                names |= {name, *self._stride_arguments(name)}
            elif name in BLOCK_SCALES and SCALES_ALIGNED in aligned:
                names.add(name)
        return names - set(self.boxes())

    def arguments(
        self, problem: Problem, tensors: Mapping[str, DeviceTensor]
    ) -> dict[str, DeviceTensor | int]:
        """The value of each argument but the split-K workspace, from the tensors of `problem.tensors()`."""
        sizes = {"M": problem.M, "N": tensors["out"].shape[-1], "K": problem.K // self.spec.a.packing}
        arguments: dict[str, DeviceTensor | int] = {dim: sizes[self._named(dim)] for dim in sizes}
        for name in self._tensor_arguments():
            tensor = tensors[self._named(name)]
            arguments |= {
                stride: tensor.strides[axis] for stride, axis in self._stride_arguments(name).items()
            }
            gated = self.spec.epilogue.gated and self._named(name) == "b" and self.plan.tma_loads
            arguments[name] = _as_gate_and_up(tensor) if gated else tensor
        arguments |= {"experts": problem.experts} if self.spec.grouped else {}
        return arguments | ({"batch_size": problem.batch} if self.spec.batched else {})

    def tile_count(self, problem: Problem) -> int:
        """In a grouped GEMM, the most that any routing gives: each expert's last tile can have one row."""
        tile_m = self.config["tile_m"]
        row_tiles = (problem.M + min(problem.experts, problem.M) * (tile_m - 1)) // tile_m
        return problem.batch * row_tiles * -(-problem.N // self.config["tile_n"])

    def _tensor_arguments(self) -> list[str]:
        reads_c = self.spec.epilogue.accumulate and not reduces_by_tma(self.plan, self.spec)
        names = [_SWAPPED.get(name, name) if self.plan.swap_ab else name for name in self._tensors]
        return [*names, "b_rest", "out_rest"] + ["previous"] * reads_c

    def _stride_arguments(self, name: str) -> dict[str, int]:
        """The arguments that hold a tensor argument's strides, each with its axis."""
        name = _SECOND_VIEWS.get(name, name)
        rows = {f"{name}_stride": -2} if name in MATRICES else {}
        return rows | ({f"{name}_batch_stride": 0} if self._has_batch_axis(name) else {})

    def _has_batch_axis(self, argument: str) -> bool:
        return self.spec.batched or (self.spec.grouped and self._tensors[self._named(argument)].constant)

    def _named(self, argument: str) -> str:
        """The problem's name for the tensor or the size that the kernel calls `argument`."""
        name = _SECOND_VIEWS.get(argument, argument)
        return _SWAPPED.get(name, name) if self.plan.swap_ab else name

    def _k_major(self, argument: str) -> bool:
        return not self._tensors[self._named(argument)].transposed

    def _tiling_constants(self) -> dict[str, object]:
        plan = self.plan
        assert self.arch.wave_size is not None
        threads = plan.warps * self.arch.wave_size
        # The fix-up has every part's loads in flight at once, as far as the registers go.
        per_thread = _FIX_UP_REGISTERS >> (plan.split_k - 1).bit_length()
        return {
            "PIPELINE": plan.pipeline,
            "TILE_M": plan.rows,
            "TILE_N": plan.columns,
            "REST_N": plan.rest_columns,
            "TILE_K": plan.tile_k // self.spec.a.packing,
            "GROUP_M": self.config["group_m"],
            "SPLIT_K": plan.split_k,
            "SUBTILES": plan.subtiles,
            "FIX_UP_ELEMENTS": max(per_thread * threads, plan.rows, plan.columns),
            "A_K_MAJOR": self._k_major("a"),
            "B_K_MAJOR": self._k_major("b"),
            "OUT_TRANSPOSED": plan.swap_ab,
            "TMA_LOADS": plan.tma_loads,
            "TMA_STORES": plan.tma_stores,
            "TMA_REDUCES": reduces_by_tma(plan, self.spec),
            "WRAP_ROWS": self.arch.vendor == "amd",
            "RELEASING_THREADS": threads if self.arch.vendor == "amd" else 0,
            "BATCHED": self.spec.batched,
            "MAX_EXPERTS": max_experts(self.spec),
        }

    def _arithmetic_constants(self) -> dict[str, object]:
        spec, form, activation = self.spec, self.spec.a, self.spec.epilogue.definition
        return {
            "INTEGER_SUMS": form.element == "int8",
            "DECODE": decodes(self.arch, spec),
            "WEIGHTS_IN_REGISTERS": weights_in_registers(self.plan, self.arch, spec),
            "PROMOTE": promotes(self.arch, spec),
            "SCALING": form.scaling or "",
            "SCALE_K": (spec.b.block_k or 0) // form.packing,
            "SCALE_ALIGNMENT": SCALE_ALIGNMENT if SCALES_ALIGNED in spec.aligned else 1,
            "A_SCALE_ROWS": getattr(spec, self._named("a")).block_rows,
            "B_SCALE_ROWS": getattr(spec, self._named("b")).block_rows,
            "MX_FORMAT": "e2m1" if form.element == "fp4" else "e4m3",
            "WEIGHTS": spec.dtype.split("_")[1] if spec.datatype.weight_only else "",
            "ACTIVATION": activation.function if activation else "",
            "GATED": spec.epilogue.gated,
        }


def _as_gate_and_up(b: DeviceTensor) -> DeviceTensor:
    """B [N, K] viewed as [2, N/2, K]."""
    (*batch, n, k), (*batch_stride, stride, _) = b.shape, b.strides
    return replace(b, shape=(*batch, 2, n // 2, k), strides=(*batch_stride, n // 2 * stride, stride, 1))
