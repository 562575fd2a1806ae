"""4-bit weights with 16-bit activations, in `vendor`, `cpu` and a kernel file."""

import pytest

import workbench
from tests.families.code_points import FORMATS, assert_decoded, every_code_point
from workbench import Problem
from workbench.families.cpu import CpuFamily
from workbench.model.architecture import CPU
from workbench.model.config import Config

pytestmark = pytest.mark.usefixtures("quick_sweeps")

TILE = {"pipeline": "pack_ab", "tile_m": 12, "tile_n": 16, "tile_k": 64, "micro_m": 6, "micro_n": 8}
SHAPE = (19, 42, 256)

OWN_KERNEL = """
import numpy as np

DEVICE, DTYPES = "cpu", ["w4a16_int4_zp"]
SPACE = {"fault": ["none", "rounded_weights", "no_zeros", "zeros_off_by_one", "nibbles_swapped", "one_scale"]}

def gemm(a, b, out, *, fault, b_scale, b_zero):
    nibbles = [b & 15, b >> 4][:: -1 if fault == "nibbles_swapped" else 1]
    codes = np.stack(nibbles, -1).reshape(*b_scale.shape, -1).astype(np.float32)
    zeros = {"no_zeros": 8, "zeros_off_by_one": b_zero[..., None] + 1}.get(fault, b_zero[..., None])
    weights = (codes - zeros) * b_scale[:, : 1 if fault == "one_scale" else None, None].astype(np.float32)
    if fault == "rounded_weights":
        weights = weights.astype(a.dtype).astype(np.float32)
    out[...] = a.astype(np.float32) @ weights.reshape(len(b), -1).T
"""


def test_cpu_and_the_baseline_pass_each_format_and_kind(db):
    problems = [
        Problem(*SHAPE, "w4a16_int4", d_operands=["bias"]),
        Problem(*SHAPE, "w4a16_int4_g32_zp", out_dtype="fp16", batch=2),
        Problem(*SHAPE, "w4a16_mxfp4", activation="swiglu"),
        Problem(*SHAPE, "w4a16_nvfp4", experts=3),
    ]
    df = workbench.sweep(problems, TILE, family="cpu", db=db, progress=False).df
    assert df[["status", "reason"]].drop_duplicates().to_numpy().tolist() == [["ok", ""]]
    assert len(df) == 2 * len(problems)


@pytest.mark.parametrize(("dtype", "out_dtype"), FORMATS)
def test_the_cpu_kernel_decodes_every_code_point(dtype, out_dtype):
    family, operands = CpuFamily(), every_code_point(dtype, out_dtype)
    config = Config(TILE, micro_m=1, micro_n=4)  # The least to unroll, so it builds quickly.
    family.bind(family.build(config, CPU, operands.problem.spec), operands)()
    assert_decoded(operands, operands.out)


def test_a_k_that_does_not_fit_the_group_is_skipped_with_the_reason(db):
    problems = [Problem(8, 8, 192, "w4a16_int4"), Problem(8, 8, 24, "w4a16_nvfp4")]
    df = workbench.sweep(problems, TILE, family="cpu", db=db, progress=False).df
    assert set(df["status"]) == {"skipped"}
    assert set(df["reason"]) == {
        "K=192 is not a multiple of 128: each scale of w4a16_int4 covers that many",
        "K=24 is not a multiple of 16: each scale of w4a16_nvfp4 covers that many",
    }


def test_the_check_allows_rounded_weights_and_catches_wrong_ones(db, tmp_path):
    (path := tmp_path / "own.py").write_text(OWN_KERNEL)
    df = workbench.sweep(Problem(*SHAPE, "w4a16_int4_zp"), family=str(path), db=db, progress=False).df
    own = df[df["family"] != "vendor"]
    assert set(own[own["status"] == "ok"]["fault"]) == {"none", "rounded_weights"}
    assert (own["status"] == "mismatch").sum() == 4
