"""`matmul` and `grouped_matmul` with 4-bit weights."""

import numpy as np
import pytest

import workbench
from workbench import InputError, Problem
from workbench.model.datatypes import WEIGHT_ONLY

torch = pytest.importorskip("torch", reason="torch is not installed")

TILE = {"pipeline": "pack_ab", "tile_m": 12, "tile_n": 16, "tile_k": 64, "micro_m": 6, "micro_n": 8}
BY_KERNEL = {"policy": lambda m, n, k: TILE, "family": "cpu"}


@pytest.mark.parametrize("dtype", WEIGHT_ONLY)
@pytest.mark.parametrize("kind", [{}, {"batch": 2}, {"experts": 3}], ids=str)
def test_pytorch_takes_each_format(dtype, kind, drawn):
    out_dtype = "fp16" if kind and dtype != "w4a16_mxfp4" else "bf16"
    problem = Problem(9, 24, 256, dtype, out_dtype=out_dtype, **kind)
    tensors, verify = drawn(problem)
    call = workbench.grouped_matmul if "offsets" in tensors else workbench.matmul
    verify(call(**tensors, policy="vendor"), roundings=2)


def test_a_kernel_takes_grouped_nvfp4_as_a_checkpoint_keeps_its_scales(drawn, fallbacks):
    tensors, verify = drawn(Problem(9, 24, 48, "w4a16_nvfp4", experts=3))
    tensors["b_scale"] = tensors["b_scale"].view(torch.float8_e4m3fn)
    tensors["b_tensor_scale"] = tensors["b_tensor_scale"][:, 0]
    verify(workbench.grouped_matmul(**tensors, **BY_KERNEL, constant_b=True))
    assert not fallbacks


def test_quantised_weights_reach_a_kernel_when_compiled_and_pass_a_gradient_to_a(fallbacks):
    weights = workbench.quantize(
        np.random.default_rng(0).standard_normal((24, 64)), "w4a16_int4_g32_zp", operand="b"
    )
    b = {"b": torch.from_numpy(weights.values).T, "b_zero": torch.from_numpy(weights.zeros).T}
    b["b_scale"] = torch.from_numpy(weights.scales.astype(np.float32)).bfloat16().T
    a = torch.eye(64, dtype=torch.bfloat16)
    expected = torch.from_numpy(weights.dequantize()).T.bfloat16()
    call = torch.compile(lambda a: workbench.matmul(a, **b, **BY_KERNEL), fullgraph=True, backend="eager")
    assert call(a).equal(expected)
    assert not fallbacks

    workbench.matmul(a.requires_grad_(), **b, **BY_KERNEL).backward(torch.eye(64, 24, dtype=a.dtype))
    assert a.grad[:24].equal(expected.T)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"b_scale": None, "b_zero": None}, "cannot have no scales; accepted: b_scale torch.bfloat16"),
        ({"b_scale": torch.ones(2, 24, dtype=torch.float16)}, r"cannot have b_scale torch.float16 \[2, 24\]"),
        ({"b_zero": torch.ones(24, 2, dtype=torch.uint8)}, r"b_zero torch.uint8 \[2, 24\] for w4a16_int4_zp"),
        ({"a_scale": torch.ones(9)}, "cannot have a_scale"),
        ({"b": torch.ones(256, 24, dtype=torch.uint8)}, r"b \[K/2, N\]"),
        ({"b": torch.ones(256, 24, dtype=torch.bfloat16)}, "are for 4-bit weights"),
        ({"a": torch.ones(9, 128)}, "beside a 16-bit a"),
        ({"out_dtype": torch.float16}, "unknown out_dtype"),
    ],
)
def test_tensors_that_fit_no_format_are_refused_with_the_cause(changed, cause, drawn):
    tensors, _ = drawn(Problem(9, 24, 256, "w4a16_int4_zp"))
    with pytest.raises(InputError, match=cause):
        workbench.matmul(**tensors | changed, policy="vendor")
