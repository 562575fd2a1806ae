"""Grouped GEMMs in `cpu`, `vendor` and a kernel file, and the check that changes their routing."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

import workbench
from workbench import Problem
from workbench.engine.measure.arena import operand_sets
from workbench.families.registry import builtin_family
from workbench.families.vendor import bind_torch
from workbench.model.architecture import CPU, Device
from workbench.model.config import Config
from workbench.model.reading import Status
from workbench.model.routing import hard_routings
from workbench.model.spec import D_OPERANDS
from workbench.numerics.arrays import NumpyArrays, TorchArrays
from workbench.numerics.check import check
from workbench.numerics.inputs import as_operands, draw_inputs, offsets_of
from workbench.numerics.reference import compute_reference
from workbench.results.labels import shape_labels
from workbench.sweeps.cell_details import command_for

pytestmark = pytest.mark.usefixtures("quick_sweeps")

TILE = {"pipeline": "pack_ab", "tile_m": 12, "tile_n": 16, "tile_k": 64, "micro_m": 6, "micro_n": 8}
PLAIN = Problem(38, 42, 96, "fp32", "crr", experts=5, experts_per_token=2)
RECORDED = Problem(38, 42, 96, "mxfp4", experts=3, routing=[30, 0, 8])
FUSED = Problem(38, 48, 96, "bf16", experts=7, activation="swiglu", d_operands=D_OPERANDS, accumulate=True)

KERNEL = """
    DEVICE, SPACE = "cpu", {"fault": ["none", "keeps_offsets", "stops_at_empty", "few_rows"]}

    def prepare(problem, operands, *, offsets, fault):
        ends = offsets.copy() if fault == "keeps_offsets" else offsets
        most = 30 if fault == "few_rows" else problem.M

        def launch():
            for weights, start, end in zip(operands.b, [0, *ends], ends):
                if start == end and fault == "stops_at_empty":
                    break
                rows = slice(start, min(end, start + most))
                operands.out[rows] = operands.a[rows] @ weights.T

        return launch
"""


def test_cpu_and_the_baseline_pass_and_the_rows_name_their_problems(db):
    problems = [PLAIN, RECORDED, FUSED]
    results = workbench.sweep(problems, TILE, family="cpu", db=db, progress=False)
    assert results.df[["status", "reason"]].to_numpy().tolist() == [["ok", ""]] * 6
    assert set(shape_labels(results.df)) == {
        "38x42x96 (5 experts, top 2, skewed)",
        "38x42x96 (3 experts, rows 30+0+8)",
        "38x48x96 (swiglu, accumulate, 7 experts, skewed)",
    }
    results.to_csv(csv := db.with_name("rows.csv"))
    assert set(workbench.load_problems(csv)) == set(problems)
    assert len(workbench.compare(csv, db).df) >= 3
    command = command_for(results.df[results.df["experts"] == 3].iloc[0])
    assert {"--experts=3", "--routing=30+0+8"} <= set(shlex.split(command))


def test_a_kernel_that_is_right_only_on_its_own_routing_fails(write, db):
    problem = Problem(40, 8, 8, experts=4, routing=[10, 10, 10, 10])
    files = [write("grouped.py", KERNEL), write("dense.py", 'DEVICE = "cpu"\ndef gemm(a, b, out, **_): ...')]
    rows = workbench.sweep(problem, family=files, db=db, progress=False).df
    reasons = rows[rows["family"] == "grouped.py"].set_index("fault")["reason"]
    assert reasons["none"] == ""
    for fault in ("keeps_offsets", "stops_at_empty", "few_rows"):
        assert reasons[fault].startswith("after `offsets` changed in place, to ")
    (skipped,) = rows.loc[rows["family"] == "dense.py", "reason"]
    assert skipped == "dense.py has no grouped GEMM: its entry point has no keyword offsets"


@pytest.mark.parametrize(("m", "experts"), [(1, 2), (1, 8), (5, 3), (100, 2), (4096, 256)])
def test_the_checks_routings_have_every_row_and_some_empty_groups(m, experts):
    ragged, busy = hard_routings(m, experts).values()
    assert [len(ragged), sum(ragged), len(busy), sum(busy), max(busy)] == [experts, m, experts, m, m]
    assert 1 in ragged
    assert experts == 2 or ragged[0] == 0


def test_cold_rotation_counts_only_the_experts_with_rows():
    card = Device("gpu", "Stand-in", "sm_90", 132, "", 2**36, l2_bytes=2**25, last_level_bytes=2**25)
    one_token = Problem(8, 1024, 1024, "bf16", experts=256, experts_per_token=8)  # 16 MiB of 512 are read.
    assert operand_sets(one_token, card) == (5, "cold")


@pytest.mark.parametrize("ends", [[-5, 9, 3, 1000, 20], [4, 4, 17, 2, 30], [0, 0, 0, 0, 0]])
def test_the_cpu_kernel_bounds_bad_offsets_and_leaves_later_rows_alone(ends):
    arrays, family = NumpyArrays(), builtin_family("cpu")
    around = np.full((PLAIN.M + 2, PLAIN.N), np.nan, np.float32)
    inputs = draw_inputs(PLAIN, arrays) | {"offsets": np.array(ends, np.int32)}
    operands = as_operands(PLAIN, inputs, around[1:-1])
    family.bind(family.build(Config(TILE), CPU, PLAIN.spec), operands)()
    assert check(operands.out[None], PLAIN, compute_reference(operands, arrays), arrays).status is Status.OK
    assert np.isfinite(around).sum() == min(max(ends), PLAIN.M) * PLAIN.N


@pytest.mark.parametrize(
    "problem",
    [
        FUSED,
        replace(FUSED, accumulate=False, activation="gelu", d_operands=["bias"]),
        FUSED.with_dtype("fp8"),
        Problem(38, 256, 256, "fp8_block", experts=3, out_dtype="fp16"),
    ],
    ids=str,
)
def test_pytorchs_grouped_gemm_passes_the_check_and_follows_new_offsets(problem):
    """The GPU's baseline, on the CPU's `torch._grouped_mm`."""
    pytest.importorskip("torch")
    arrays, vendor, c = TorchArrays("cpu"), builtin_family("vendor"), problem.tensors()["out"]
    inputs = draw_inputs(problem, arrays)
    operands = as_operands(problem, inputs, inputs.get("out", arrays.empty(c.shape, c.dtype)))
    launch = bind_torch(operands)
    for rows in hard_routings(problem.M, problem.experts).values():
        inputs["offsets"][:] = offsets_of(rows, arrays)
        expected = compute_reference(operands, arrays)
        launch()
        getattr(launch, "finish", lambda: None)()
        roundings = vendor.roundings(Config(), problem.spec)
        assert check(operands.out[None], problem, expected, arrays, roundings).reason == ""
    assert ("yardstick" in vendor.kernel_name(Config(), problem.spec)) == (problem.dtype != "bf16")
