"""Races against other libraries than PyTorch's default, and the rows that they keep in `vs_peers.csv`."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

import pandas as pd

import workbench
from workbench.comparison.alternation import time_in_turn
from workbench.engine.jobs import Settings
from workbench.engine.measure.protocol import FINALISTS
from workbench.families.base import Artifact, Family, Launch, UnsupportedError
from workbench.families.registry import builtin_family
from workbench.families.vendor import ProductOnly, VendorFamily
from workbench.model import columns
from workbench.model.architecture import Architecture
from workbench.model.config import Config, Knob
from workbench.model.problem import Problem
from workbench.model.reading import BASELINE, REFERENCE_KERNEL, Stage, Status
from workbench.model.routing import group_slices, hard_routings
from workbench.model.spec import GemmSpec
from workbench.numerics.arrays import Array, Operands, TorchArrays
from workbench.numerics.inputs import as_operands, offsets_of
from workbench.results.output import write_csv
from workbench.results.results import Results
from workbench.results.winners import geometric_mean
from workbench.sweeps.target import choose_target

_CASE = ["device", "suite", "dtype", "M", "N", "K", "batch", "experts", "activation"]
COLUMNS = [*_CASE, "kernel", "latency_us", "peer", "peer_us"]
_LAYOUTS = ("contiguous", "masked")
_MOST_MASKED_ROWS = 2**18
"""Every expert gets a slot for the busiest one's rows. Beyond this many in all, that layout is not used."""
_GROUP_ALIGNMENT = 128
_INNER_K_TILES = 8
"""How many tiles of 16 along K PyTorch packs together for its int4 kernel. This is the most that it takes."""


class DeepGemm(VendorFamily):
    """DeepGEMM on operands that were laid out for it beforehand, as its users' quantisers leave them.

    Only its GEMM is timed. For the check, the same steps run again on the inputs as they are then.
    """

    name = "deepgemm"
    summary = "DeepGEMM, dense and in its two grouped layouts"
    adds_d_operands = False
    features = ("experts",)

    def knobs(self, arch: Architecture, dtype: str) -> tuple[Knob, ...]:
        return (Knob("groups", _LAYOUTS, help="How a grouped A is laid out"),)

    def kernel_name(self, config: Config, spec: GemmSpec) -> str:
        return f"{self.name}_{config['groups'] if spec.grouped else 'dense'}"

    def compiler(self, arch: Architecture) -> str:
        return f"sgl-deep-gemm {version('sgl-deep-gemm')}"

    def reject(self, config: Config, arch: Architecture, spec: GemmSpec) -> str | None:
        return None if spec.grouped or config["groups"] == _LAYOUTS[0] else "a dense GEMM has one layout"

    def roundings(self, config: Config, spec: GemmSpec) -> int:
        return 1

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        groups, problem = str(artifact.config["groups"]), operands.problem

        def answer() -> Array:
            # The check's other routings can be too skewed for a masked layout to fit in memory.
            call, read = deep_gemm_call(operands, groups if _fits_masked(_rows(operands)) else _LAYOUTS[0])
            call()
            return read()

        if groups == "masked" and not _fits_masked(problem.group_rows):
            raise UnsupportedError("the masked layout would be mostly empty")
        return _Peer(deep_gemm_call(operands, groups)[0], lambda: operands.out.copy_(answer()))


@dataclass(frozen=True)
class _Peer:
    timed: Callable[[], object]
    finish: Callable[[], object]
    is_whole_job = True

    def __call__(self) -> None:
        self.timed()


def deep_gemm_call(operands: Operands, groups: str) -> tuple[Callable[[], object], Callable[[], Array]]:
    """DeepGEMM's call on copies of A and its scales, and a function that gives C's rows in their order."""
    import torch

    library, problem, out = import_module("deep_gemm"), operands.problem, operands.out
    lead: tuple[int, ...] = (problem.M,)
    layout: tuple[Any, ...] = ()
    places = torch.arange(problem.M)
    if problem.spec.grouped:
        rows = _rows(operands)
        padded = [count + -count % _GROUP_ALIGNMENT for count in rows]
        slots = [max(padded)] * len(rows) if groups == "masked" else padded
        starts = accumulate(slots, initial=0)
        places = torch.cat([start + torch.arange(count) for start, count in zip(starts, rows, strict=False)])
        counts = torch.tensor(rows, dtype=torch.int32)
        if groups == "masked":
            lead, layout = (len(rows), slots[0]), (counts.to(out.device), -(-problem.M // len(rows)))
        else:
            experts = torch.full(lead := (sum(slots),), -1, dtype=torch.int32)
            experts[places] = torch.arange(len(rows), dtype=torch.int32).repeat_interleave(counts)
            layout = (experts.to(out.device),)
    places = places.to(out.device)

    def laid_out(x: Array) -> Array:
        as_bytes = x.view(torch.uint8)  # PyTorch cannot index FP8.
        spread = as_bytes.new_zeros((*lead, as_bytes.shape[-1]))
        spread.flatten(0, -2)[places] = as_bytes
        return spread.view(x.dtype)

    a, b, c = laid_out(operands.a), operands.b, out.new_empty((*lead, problem.N))
    if scaled := problem.spec.a.scaling:
        a_scale = library.get_mn_major_tma_aligned_tensor(laid_out(operands.extras["a_scale"]))
        a, b = (a, a_scale), (b, operands.extras["b_scale"])
    name = "fp8_fp4_gemm_nt" if scaled else "bf16_gemm_nt"
    function = getattr(library, f"m_grouped_{name}_{groups}" if problem.spec.grouped else name)
    return partial(function, a, b, c, *layout, compiled_dims="nk"), lambda: c.flatten(0, -2)[places]


def _rows(operands: Operands) -> list[int]:
    if not operands.problem.spec.grouped:
        return [operands.problem.M]
    groups = group_slices(operands.extras["offsets"].tolist(), operands.problem.M)
    return [rows.stop - rows.start for rows in groups]


def _fits_masked(rows: Sequence[int]) -> bool:
    return len(rows) * max(rows) <= _MOST_MASKED_ROWS


def warm_deep_gemm(problems: Sequence[Problem], processes: int = 12) -> None:
    """Fills DeepGEMM's cache side by side. It compiles with nvcc at a shape's first call, for seconds."""
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_call_once, problems))


def _call_once(problem: Problem) -> None:
    import torch

    arrays = TorchArrays("cuda")
    stored = {name: arrays.empty(each.stored_shape, each.dtype) for name, each in problem.tensors().items()}
    others = hard_routings(problem.M, problem.experts).values() if problem.spec.grouped else ()
    for rows in (problem.group_rows, *others):  # The check runs it on the other routings too.
        stored |= {"offsets": offsets_of(rows, arrays)} if problem.spec.grouped else {}
        operands = as_operands(problem, stored, stored["out"])
        for groups in _LAYOUTS[: 1 + (problem.spec.grouped and _fits_masked(rows))]:
            deep_gemm_call(operands, groups)[0]()
    torch.cuda.synchronize()
    del stored, operands
    torch.cuda.empty_cache()


class OneScale(VendorFamily):
    """cuBLAS's good path in FP8, which takes one scale a tensor. That is an easier job than ours.

    Only the product is timed. The row and column scales are applied afterwards, for the check.
    """

    name = "one_scale"
    summary = "torch._scaled_mm with one scale a tensor"

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        import torch

        product, one = torch.empty_like(operands.out), torch.ones((), device=operands.out.device)
        timed = partial(
            torch._scaled_mm, operands.a, operands.b.mT, one, one, out_dtype=product.dtype, out=product
        )
        return ProductOnly(timed, product, operands, TorchArrays(str(product.device)), self.summary)


class Int4Pack(VendorFamily):
    """PyTorch's own kernel for int4 weights. They are packed for it beforehand, as ours are reshuffled."""

    name = "int4pack"
    summary = "torch._weight_int4pack_mm"
    adds_d_operands = False
    features = ()

    def dtypes(self, arch: Architecture) -> tuple[str, ...]:
        return ("w4a16_int4",)

    def kernel_name(self, config: Config, spec: GemmSpec) -> str:
        return self.name

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        import torch

        scales = operands.extras["b_scale"].T
        # It wants the even element in the high nibble, and an offset beside each scale.
        packed = torch._convert_weight_to_int4pack(operands.b << 4 | operands.b >> 4, _INNER_K_TILES)
        affine = torch.stack([scales, torch.zeros_like(scales)], dim=-1).contiguous()
        call = partial(torch._weight_int4pack_mm, operands.a, packed, artifact.spec.b.block_k, affine)
        return _Peer(call, lambda: operands.out.copy_(call()))


@dataclass(frozen=True)
class Race:
    suite: str
    dtype: str
    peer: str = "torch"
    """The opponent beside PyTorch's default, by its name in the CSV."""
    activation: str | None = None

    def problems(self, source: Any = None) -> list[Problem]:
        return list(
            workbench.load_problems(source or self.suite, dtype=self.dtype, activation=self.activation)
        )

    def opponents(self) -> list[str | Path | Family]:
        if self.activation:
            return [Path(__file__).with_name("cublas_then_swiglu.py")]
        if self.dtype == "fp8":
            return [OneScale()]
        if self.dtype == "w4a16_int4":
            return [Int4Pack()]
        return {"torch": [], "deepgemm": [DeepGemm()]}.get(self.peer, [self.peer])  # type: ignore[return-value]

    def without_absent_peer(self) -> "Race":
        absent = self.peer == "deepgemm" and find_spec("deep_gemm") is None
        return replace(self, peer="torch") if absent else self


RACES = {
    "dense": Race("dense", "bf16", "cublaslt"),
    "unseen": Race("unseen", "bf16", "cublaslt"),
    "fp8": Race("quantized", "fp8"),
    "moe-bf16": Race("moe", "bf16", "deepgemm"),
    "moe-fp8_block": Race("moe", "fp8_block", "deepgemm"),
    "moe-w4a16_mxfp4": Race("moe", "w4a16_mxfp4"),
    "block_fp8": Race("block_fp8", "fp8_block", "deepgemm"),
    "swiglu": Race("weight_only", "bf16", activation="swiglu"),
    "batched": Race("batched", "bf16"),
    **{name: Race("weight_only", name) for name in ("w4a16_int4", "w4a16_mxfp4", "w4a16_nvfp4")},
}


def timed_afresh(results: Results, family: str, race: Race) -> pd.DataFrame:
    """One more final for each problem, at other addresses: our winner against the peers' fastest.

    Refinement holds a final in each round, and the best time of them all would flatter us.
    """
    finals = _finals(results.df).sort_values("latency_us").groupby([*columns.PROBLEM, "family"], dropna=False)
    cells = pd.concat([finals.head(1), finals.head(FINALISTS - 1).query("family != @family")])
    target = choose_target([family, *race.opponents()], None, compile_only=False)
    families = {each.name: each for each in (builtin_family(BASELINE), *target.families)}
    rows = time_in_turn(
        cells.drop_duplicates([*columns.PROBLEM, "family", "config"]),
        lambda cell: families[cell["family"]],
        Settings(target.arch, target.device, seed=1, retiming=True),
    )
    assert (rows["status"] == Status.OK).all(), rows["reason"].unique()
    return rows


def _finals(cells: pd.DataFrame) -> pd.DataFrame:
    return cells[(cells["status"] == Status.OK) & (cells["stage"] == Stage.FINAL)]


def peer_rows(cells: pd.DataFrame, family: str, suite: str) -> pd.DataFrame:
    """For each problem and peer, our best kernel and the peer's, from the final that timed them in turn.

    A kernel file, `OneScale` and `Int4Pack` count as `torch`, since they are PyTorch at its best.
    """
    finals = _finals(cells)
    in_torch = finals["family"].isin([BASELINE, OneScale.name, Int4Pack.name])
    peers = finals["family"].mask(in_torch | finals["family"].str.endswith(".py"), "torch")
    finals = finals.assign(peer=peers.mask(finals["kernel"] == REFERENCE_KERNEL, "torch_bf16"))
    best = finals.sort_values("latency_us").drop_duplicates([*columns.PROBLEM, "peer"])
    theirs = best.loc[best["peer"] != family, [*columns.PROBLEM, "peer", "latency_us"]]
    ours = best[best["peer"] == family].drop(columns="peer")
    return ours.merge(theirs.rename(columns={"latency_us": "peer_us"})).assign(suite=suite)[COLUMNS]


def speedups(rows: pd.DataFrame) -> pd.DataFrame:
    series = (
        rows.assign(speedup=rows["peer_us"] / rows["latency_us"])
        .astype({"activation": object})
        .fillna({"activation": ""})
    )
    groups = series.groupby(["device", "suite", "dtype", "activation", "peer"])["speedup"]
    return groups.agg(mean=geometric_mean, lowest="min", cases="count")


def record(rows: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Puts the rows in the file, in place of earlier ones for the same case and peer."""
    kept = pd.concat([pd.read_csv(path, keep_default_na=False), rows]) if Path(path).exists() else rows
    write_csv(kept.drop_duplicates(key := [*_CASE, "peer"], keep="last").sort_values(key), Path(path))
