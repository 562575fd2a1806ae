"""Quantising and decoding 4-bit weights, against ml_dtypes and against arithmetic on Python's own numbers."""

import ml_dtypes
import numpy as np
import pytest

from workbench import InputError, Quantized, quantize, reference
from workbench.model.datatypes import DATATYPES, WEIGHT_ONLY
from workbench.numerics.decode import pack_nibbles

CODES = np.tile(np.arange(16, dtype=np.uint8), (256, 2))
BYTES = np.arange(256, dtype=np.uint8)[:, None]
E2M1 = CODES.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
INT4 = [name for name in WEIGHT_ONLY if "int4" in name]


def weights(x, dtype):
    return quantize(x, dtype, operand="b")


def test_every_fp4_code_under_every_scale_byte():
    mx = Quantized("w4a16_mxfp4", pack_nibbles(CODES), BYTES)
    np.testing.assert_array_equal(mx.dequantize(), E2M1 * BYTES.view(ml_dtypes.float8_e8m0fnu).astype(float))
    scales = np.hstack([BYTES, BYTES[::-1]])
    nv = Quantized("w4a16_nvfp4", pack_nibbles(CODES), scales, tensor_scale=np.float32([0.375]))
    factors = scales.view(ml_dtypes.float8_e4m3fn).astype(float).repeat(16, axis=1)
    np.testing.assert_array_equal(nv.dequantize(), E2M1 * factors * 0.375)


def test_every_int4_code_under_every_zero_point():
    values, scales = pack_nibbles(CODES[:16]), np.full((16, 1), -0.25, np.float16)
    shifted = Quantized("w4a16_int4_g32_zp", values, scales, zeros=BYTES[:16]).dequantize()
    assert shifted.tolist() == [[(zero - code % 16) / 4 for code in range(32)] for zero in range(16)]
    assert (Quantized("w4a16_int4_g32", values, scales).dequantize() == shifted[8]).all()


@pytest.mark.parametrize(("given", "scale_type"), [("float64", "bfloat16"), ("float16", "float16")])
def test_values_on_the_int4_grid_get_their_own_codes_back(given, scale_type):
    found = weights((CODES[:16] - BYTES[:16].astype(given)) * 0.375, "w4a16_int4_g32_zp")
    assert (found.values == pack_nibbles(CODES[:16])).all()
    assert (found.zeros == BYTES[:16]).all()
    assert (found.scales.dtype.name, set(found.scales.flat)) == (scale_type, {0.375})
    codes = CODES[:1].clip(1, None)
    assert (weights((codes.astype(given) - 8) * 3, "w4a16_int4_g32").values == pack_nibbles(codes)).all()


def test_values_on_the_nvfp4_grid_get_their_own_codes_and_scales_back():
    scales = BYTES[1:127].repeat(2, axis=1)
    exact = Quantized("w4a16_nvfp4", pack_nibbles(CODES[1:127]), scales, tensor_scale=np.float32([2**-5]))
    found = weights(exact.dequantize(), "w4a16_nvfp4")
    assert (found.values == exact.values).all()
    assert (found.scales == scales).all()
    assert found.tensor_scale == exact.tensor_scale


@pytest.mark.parametrize(
    ("dtype", "given", "rounded"),
    [
        ("w4a16_int4_g32", [7, 0.5, 1.5, 2.5, -6.5, 0.51], [7, 0, 2, 2, -6, 1]),
        (
            "w4a16_nvfp4",
            [2688, *(448 * x for x in (0.25, 0.75, 2.5, 3.5, -5))],
            [2688, 0, 448, 896, 1792, -1792],
        ),
        ("w4a16_mxfp4", [7.9, 0.25, 0.75, 2.5, 3.5, -5], [6, 0, 1, 2, 4, -4]),
    ],
)
def test_ties_go_to_the_even_code(dtype, given, rounded):
    assert weights([given + [0] * 26], dtype).dequantize()[0, :6].tolist() == rounded


@pytest.mark.parametrize("dtype", INT4)
def test_int4_is_within_half_a_step_whatever_the_groups_range(dtype):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((64, 256)) + rng.integers(-5, 6, (64, 1))) * 10.0 ** rng.integers(-9, 4, (64, 1))
    found = weights(x := x.astype(np.float16), dtype)
    steps = found.scales.astype(float).repeat(DATATYPES[dtype].b.block_k, axis=1)
    assert (abs(found.dequantize() - x) <= steps / 2).all()


@pytest.mark.parametrize("dtype", WEIGHT_ONLY)
def test_zeros_stay_zeros_and_the_reference_takes_plain_activations(dtype):
    assert not weights(np.zeros((2, 128)), dtype).dequantize().any()
    found = weights(np.linspace(-1, 2, 256).reshape(2, 128), dtype)
    assert (reference(np.eye(128), found) == found.dequantize().T).all()


@pytest.mark.parametrize(
    ("x", "dtype", "options", "cause"),
    [
        (np.ones((2, 96)), "w4a16_int4_g64", {}, "K=96 is not a multiple of 64"),
        (np.ones((2, 32)), "w4a16_nvfp4", {"operand": "a"}, "leaves A in 16 bits"),
        (np.full((2, 32), np.nan), "w4a16_nvfp4", {}, "NaN"),
    ],
)
def test_what_cannot_be_quantised_is_refused_with_the_cause(x, dtype, options, cause):
    with pytest.raises(InputError, match=cause):
        quantize(x, dtype, **{"operand": "b"} | options)
