"""Layers packed as each tool describes its format, with Python's integers, and converted to ours."""

import ml_dtypes
import numpy as np
import pytest

from workbench import InputError, Quantized, quantize

N, K, GROUP = 16, 256, 64
RNG = np.random.default_rng(0)
CODES, ZEROS = RNG.integers(0, 16, (N, K)), RNG.permutation(N * K // GROUP).reshape(N, -1) % 16
SCALES = RNG.uniform(-1, 1, ZEROS.shape).astype(np.float16)
EIGHTS = np.full_like(ZEROS, 8)
AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)


def words(codes, order=range(8)):
    """Each row's codes by eights, with the one at `order[i]` in bits 4i and up."""
    eights = codes.reshape(len(codes), -1, 8).tolist()
    rows = [[sum(eight[at] % 16 << 4 * i for i, at in enumerate(order)) for eight in row] for row in eights]
    return np.array(rows, np.uint32).view(np.int32)


def gptq(zeros=ZEROS, stored_less=1, **config):
    tensors = {"qweight": words(CODES).T, "qzeros": words(zeros.T - stored_less), "scales": SCALES.T}
    config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": zeros is EIGHTS} | config
    return tensors | {"g_idx": np.arange(K, dtype=np.int32) // GROUP}, config


def awq(**config):
    tensors = {
        "qweight": words(CODES.T, AWQ_COLUMNS),
        "qzeros": words(ZEROS.T, AWQ_COLUMNS),
        "scales": SCALES.T,
    }
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"} | config


def compressed(symmetric=False, config=(), **scheme):
    tensors = {"weight_packed": words(CODES), "weight_scale": SCALES, "weight_shape": np.array([N, K])}
    groups = {"group_0": {"weights": {"num_bits": 4, "symmetric": symmetric} | scheme}}
    own = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    return tensors | ({} if symmetric else {"weight_zero_point": words(ZEROS.T).T}), own | dict(config)


def having(layer, **tensors):
    return layer[0] | tensors, layer[1]


@pytest.mark.parametrize(
    ("layer", "zeros"),
    [
        (gptq(), ZEROS),
        (gptq(EIGHTS), EIGHTS),
        (gptq(stored_less=0, checkpoint_format="gptq_v2"), ZEROS),
        (gptq(desc_act=True, static_groups=True), ZEROS),
        (awq(), ZEROS),
        (compressed(), ZEROS),
        (compressed(symmetric=True, actorder="weight"), EIGHTS),
    ],
)
def test_int4_weights_keep_their_values(layer, zeros):
    found = Quantized.from_checkpoint(*layer)
    assert found.dtype == "w4a16_int4_g64" + "_zp" * (zeros is ZEROS)
    assert (found.dequantize() == (CODES - zeros.repeat(GROUP, 1)) * SCALES.repeat(GROUP, 1)).all()


def test_one_scale_for_a_whole_row_becomes_groups_of_128():
    found = Quantized.from_checkpoint(*having(compressed(symmetric=True), weight_scale=SCALES[:, :1]))
    assert (found.dtype, found.scales.shape) == ("w4a16_int4", (N, 2))
    assert (found.dequantize() == (CODES - 8) * SCALES[:, :1]).all()


def test_torch_tensors_and_a_whole_config():
    torch = pytest.importorskip("torch", reason="torch is not installed")
    tensors, config = awq()
    tensors = {name: torch.from_numpy(x) for name, x in tensors.items()}
    tensors["scales"] = tensors["scales"].bfloat16()
    found = Quantized.from_checkpoint(tensors, {"quantization_config": config})
    assert found.scales.dtype == ml_dtypes.bfloat16
    scales = SCALES.astype(ml_dtypes.bfloat16).astype(float)
    assert (found.dequantize() == (CODES - ZEROS.repeat(GROUP, 1)) * scales.repeat(GROUP, 1)).all()


NV, MX = (quantize(RNG.standard_normal((N, K)), name, operand="b") for name in ("w4a16_nvfp4", "w4a16_mxfp4"))
E4M3 = {"weight_scale": NV.scales.view(ml_dtypes.float8_e4m3fn)}


@pytest.mark.parametrize(
    ("tensors", "config", "expected"),
    [
        (
            E4M3 | {"weight_packed": NV.values, "weight_global_scale": 1 / NV.tensor_scale},
            {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
            NV,
        ),
        (
            E4M3 | {"weight": NV.values, "weight_scale_2": NV.tensor_scale[0]},
            {"quant_method": "modelopt"},
            NV,
        ),
        (
            {"weight_packed": MX.values, "weight_scale": MX.scales},
            {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"},
            MX,
        ),
        ({"blocks": MX.values.reshape(N, -1, 16), "scales": MX.scales}, {"quant_method": "mxfp4"}, MX),
    ],
)
def test_fp4_weights_keep_their_values(tensors, config, expected):
    found = Quantized.from_checkpoint(tensors, config)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found.dequantize(), expected.dequantize(), rtol=2**-23)


SCATTERED = RNG.permutation(K).astype(np.int32) // GROUP


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (having(gptq(), g_idx=SCATTERED), r"activation order \(desc_act, g_idx\)"),
        (having(gptq(desc_act=True), g_idx=None), "activation order"),
        (having(compressed(), weight_g_idx=SCATTERED), r"activation order \(actorder, weight_g_idx\)"),
        (compressed(actorder="group"), "activation order"),
        (gptq(bits=8), "bits=8"),
        (gptq(checkpoint_format="marlin"), "checkpoint_format='marlin'"),
        (gptq(EIGHTS, stored_less=0), "says sym, but read as format='gptq'"),
        (gptq(group_size=128), "not 4 whole groups of group_size=128"),
        (gptq(quant_method="bitsandbytes"), "unknown quant_method 'bitsandbytes'"),
        (({}, {"quantization_config": None}), "unknown quant_method None"),
        (awq(version="gemv"), "version='gemv'"),
        (having(awq(), qzeros=None), "no tensor qzeros, only qweight, scales"),
        (having(awq(), scales=SCALES), r"scales must be .* \[any, 16\], not float16 \[16, 4\]"),
        (having(awq(), scales=SCALES.T.astype(np.float32)), "are float32; cast them"),
        (having(compressed(), weight_shape=np.array([N, K // 2])), "if num_bits=4"),
        (having(compressed(), weight_zero_point=None), "no tensor weight_zero_point"),
        (
            having(compressed(symmetric=True), weight_scale=SCALES.repeat(4, 1)),
            "group size of int4 weights 16",
        ),
        (compressed(config={"format": "marlin-24"}), "format='marlin-24'"),
        (compressed(config={"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse weights"),
    ],
)
def test_a_layout_that_cannot_be_converted_is_refused_by_name(layer, cause):
    with pytest.raises(InputError, match=cause):
        Quantized.from_checkpoint(*layer)
