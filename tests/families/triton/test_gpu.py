"""The kernels on a real GPU. The sweep checks each one element by element, before and after its replays."""

import pytest

import workbench
from workbench.model.problem import Problem
from workbench.model.spec import ACTIVATIONS, D_OPERANDS

pytestmark = pytest.mark.gpu

PIPELINES = [
    {"pipeline": "plain", "tile_m": 64, "tile_n": 96, "tile_k": 32},
    {"pipeline": "persistent", "tile_m": 80, "tile_n": 64, "tile_k": 32, "subtiles": 2},
    {"pipeline": "splitk", "tile_m": 16, "tile_n": 64, "tile_k": 32, "split_k": 3},
]
QUANTIZED = ("fp8", "int8", "fp8_block", "mxfp8", "mxfp4")
TILE_K = 128
# These tiles suit every scaled instruction. The last is swapped wherever wgmma or tcgen05 does the work.
COMMON = {"tile_k": TILE_K, "warps": 8, "stages": 3}
SCALED = [
    COMMON | {"pipeline": "plain", "tile_m": 128, "tile_n": 32},
    COMMON | {"pipeline": "persistent", "tile_m": 128, "tile_n": 64, "subtiles": 2},
    COMMON | {"pipeline": "splitk", "tile_m": 16, "tile_n": 128, "split_k": 3},
]
EVERY_KIND = {"batch": 3, "activation": "swiglu", "accumulate": True, "d_operands": D_OPERANDS}


def check_every_kernel(problems, space, db, **options):
    """Every row of `triton` has to be ok. The baseline's may also be skipped, where PyTorch refuses it."""
    rows = workbench.sweep(problems, space, family="triton", progress=False, db=db, **options).df
    ours, refused = rows["family"] == "triton", rows["reason"].str.startswith("PyTorch refuses")
    not_ok = rows[(rows["status"] != "ok") & ~refused]
    assert not_ok[["M", "N", "K", "batch", "activation", "kernel", "reason"]].to_numpy().tolist() == []
    assert ours.sum() == options.get("max_instances", len(space)) * len(problems)
    return rows


def test_each_pipeline_dtype_and_layout_on_ragged_shapes(db):
    odd, aligned = (131, 77, 203), (208, 304, 176)
    problems = [
        Problem(*shape, "bf16", layout) for shape in (odd, aligned) for layout in ("rcr", "rrr", "crr", "ccr")
    ]
    problems += [Problem(*odd, "fp16", "crr"), Problem(*aligned, "fp16"), Problem(*odd, "fp32")]
    problems += [Problem(*aligned, "fp32", "rrr"), Problem(33, 77, 176, "bf16"), Problem(1, 1, 1, "bf16")]
    # These share a build: one row, one K step, and several tiles for each persistent workgroup.
    problems += [Problem(*shape, "bf16") for shape in ((1, 48, 1040), (70, 16, 16), (2500, 2064, 272))]
    check_every_kernel(problems, PIPELINES, db)


def test_a_sample_of_the_default_preset(db):
    problems = [Problem(*shape, "bf16") for shape in ((321, 1296, 1040), (3000, 2576, 208))]
    assert check_every_kernel(problems, "default", db, max_instances=36)["pipeline"].nunique() == 3


def test_each_datatype_and_pipeline_on_ragged_shapes_and_1_to_8_k_steps(db):
    problems = []
    for dtype in QUANTIZED:
        ks = [steps * TILE_K - 32 * (steps % 4) for steps in range(1, 9)]
        problems += [Problem(131, 272, k, dtype, d_operands=("bias",)) for k in ks]
        # Several tiles for each persistent workgroup; then no alignment at all.
        problems += [Problem(2500, 2064, 288, dtype, d_operands=("bias",))]
        problems += [Problem(33, 141, 224 if dtype.startswith("mx") else 203, dtype, d_operands=D_OPERANDS)]
    check_every_kernel(problems, SCALED, db)


def test_d_operands_layouts_and_the_options_of_fp8(db):
    shape = (208, 304, 176)
    problems = [
        Problem(*shape, "bf16", d_operands=D_OPERANDS),
        Problem(*shape, "int8", "crr", d_operands=D_OPERANDS),
        Problem(*shape, "fp8", "rrr", out_dtype="fp16"),
        Problem(*shape, "fp8", fast_accumulation=True),
        Problem(144, 144, 16384, "fp8"),  # Sums that are never promoted drift with K.
    ]
    check_every_kernel(problems, [config | {"tile_k": 64} for config in SCALED], db)


def test_a_c_and_d_above_2_to_the_31_elements(db):
    import torch

    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("gpu: needs 40 GiB of free memory")
    problem = Problem(2**23 + 77, 256, 256, "int8", d_operands=D_OPERANDS)
    check_every_kernel([problem], SCALED[:2], db)


def test_each_kind_of_problem_here_and_in_the_baseline(db):
    kinds = [{"activation": name, "d_operands": ["bias"]} for name in ACTIVATIONS]
    kinds += [{"batch": 3}, {"out_dtype": "fp32"}, {"accumulate": True}, EVERY_KIND]
    kinds += [{"out_dtype": "fp32", "accumulate": True, "layout": "crr", "batch": batch} for batch in (1, 2)]
    kinds += [{"out_dtype": "fp32", "d_operands": ["bias"], "batch": batch} for batch in (1, 2)]
    problems = [Problem(208, 352, 176, "bf16", **kind) for kind in kinds]
    problems += [Problem(131, 78, 203, "fp16", "ccr", **EVERY_KIND)]
    problems += [Problem(208, 352, 176, dtype, "rrr", **EVERY_KIND) for dtype in ("fp16", "fp32")]
    problems += [
        Problem(1100, 2080, 80, "bf16", **EVERY_KIND)
    ]  # Several tiles for each persistent workgroup.
    assert set(check_every_kernel(problems, PIPELINES, db)["status"]) == {"ok"}


def test_every_kind_at_once_in_each_quantised_datatype(db):
    problems = [Problem(144, 352, 384, dtype, out_dtype="bf16", **EVERY_KIND) for dtype in QUANTIZED]
    problems += [Problem(33, 142, 224, dtype, out_dtype="bf16", **EVERY_KIND) for dtype in QUANTIZED]
    problems += [Problem(131, 272, 224, "fp8", batch=2, activation="gelu")]
    check_every_kernel(problems, SCALED, db)


def test_every_kind_at_once_in_a_sample_of_the_default_preset(db):
    check_every_kernel([Problem(321, 1312, 1040, "bf16", **EVERY_KIND)], "default", db, max_instances=24)


def test_grouped_problems_with_ragged_and_empty_groups(db):
    groups = {"experts": 6, "routing": (0, 330, 1, 0, 190, 0)}
    fused = {"activation": "swiglu", "d_operands": ["bias"]}
    problems = [Problem(521, 352, 176, "bf16", **groups, **kind) for kind in ({}, fused)]
    check_every_kernel(problems, PIPELINES, db)
    check_every_kernel([Problem(521, 512, 384, "fp8_block", **groups, **fused)], SCALED, db)


def test_4_bit_weights_in_each_format_and_kind(db):
    problems = [
        Problem(131, 272, 1024, "w4a16_int4"),
        Problem(33, 141, 224, "w4a16_int4_g32_zp", out_dtype="fp16", d_operands=D_OPERANDS),
        Problem(200, 352, 2880, "w4a16_mxfp4", experts=6, activation="swiglu", d_operands=["bias"]),
        Problem(40, 272, 528, "w4a16_nvfp4", batch=2),
    ]
    check_every_kernel(problems, [config | {"tile_k": 64} for config in SCALED], db)


def test_the_largest_tile_of_4_bit_weights_with_and_without_tma(db):
    """Its wgmmas run longest, so it is the first to show weights that are overwritten in their registers."""
    tile = {"pipeline": "plain", "tile_m": 256, "tile_n": 128, "tile_k": 64, "warps": 8, "stages": 3}
    problems = [Problem(2048, 4096, 4096, f"w4a16_{name}") for name in ("int4", "mxfp4", "nvfp4")]
    check_every_kernel(problems, [tile | {"tma": tma} for tma in (False, True)], db)


@pytest.mark.parametrize("config", PIPELINES, ids=lambda config: config["pipeline"])
def test_matmul_rebinds_a_batched_swiglu_to_other_tensors(config):
    import torch

    policy = workbench.load_policy(lambda m, n, k: config, family="triton", dtype="bf16")
    for seed in range(2):
        torch.manual_seed(seed)
        a, b = (torch.randint(-2, 3, (3, rows, 96), device="cuda").bfloat16() for rows in (70, 160))
        with torch.profiler.profile() as profile:
            out = workbench.matmul(a, b.mT, policy=policy, activation="swiglu", out_dtype=torch.float32)
        assert not any("mm" in event.name for event in profile.events() if event.name.startswith("aten::"))
        gate, up = (a.double() @ b.double().mT).chunk(2, dim=-1)
        torch.testing.assert_close(out, (torch.nn.functional.silu(gate) * up).float())


KERNEL_FILE = """
    import torch

    DEVICE, SPACE = "gpu", {"faulty": [False, True]}

    def gemm(a, b, out, *, faulty, batch=1, activation=None, accumulate=False, out_dtype=None):
        x = a.float() @ (b[:1] if faulty and batch > 1 else b).float().mT
        if activation == "swiglu":
            gate, up = x.chunk(2, dim=-1)[:: -1 if faulty else 1]
            x = torch.nn.functional.silu(gate) * up
        elif activation:
            x = x if faulty else getattr(torch.nn.functional, activation)(x)
        if out_dtype and faulty:
            x = x.to(a.dtype)
        out.copy_(out + x if accumulate and not faulty else x)
"""


def test_a_kernel_file_gets_each_kind_and_its_mistake_in_each_is_caught(write, db):
    kinds = [{"activation": name} for name in ACTIVATIONS]
    kinds += [{"batch": 3}, {"out_dtype": "fp32"}, {"accumulate": True}]
    problems = [Problem(600, 704, 176, "bf16", **kind) for kind in kinds]
    rows = workbench.sweep(problems, family=write("kernel.py", KERNEL_FILE), progress=False, db=db).df
    found = rows[rows["family"] == "kernel.py"].groupby("faulty")["status"].agg(list).to_dict()
    assert found == {False: ["ok"] * len(kinds), True: ["mismatch"] * len(kinds)}
