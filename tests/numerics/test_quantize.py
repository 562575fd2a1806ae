"""The expected values are worked out here from the OCP specifications' bit layouts, not from ml_dtypes."""

import math

import numpy as np
import pytest

from workbench import InputError, Quantized, quantize, reference

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def e4m3(code, fnuz=False):
    if code == 0x80 if fnuz else code & 0x7F == 0x7F:
        return math.nan
    exponent, mantissa, bias = code >> 3 & 15, code & 7, 8 if fnuz else 7
    magnitude = (mantissa + 8 * (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias - 3)
    return -magnitude if code & 0x80 else magnitude


def codes_of(quantized):
    raw = quantized.values.view(np.uint8)
    return (
        np.stack([raw & 15, raw >> 4], axis=-1).reshape(len(raw), -1) if quantized.dtype == "mxfp4" else raw
    )


def in_blocks_led_by(largest, values):
    """One block for each value, in which `largest` sets the scale to 1."""
    blocks = np.zeros((len(values), 32))
    blocks[:, 0], blocks[:, 1] = largest, values
    return blocks


@pytest.mark.parametrize(
    ("dtype", "fp8", "ladder"),
    [
        ("mxfp4", "ocp", E2M1),
        ("mxfp8", "ocp", [e4m3(code) for code in range(0x7F)]),
        ("fp8", "ocp", [e4m3(code) for code in range(0x7F)]),
        ("fp8", "fnuz", [e4m3(code, fnuz=True) for code in range(0x80)]),
        ("int8", "ocp", list(range(128))),
    ],
)
def test_every_code_point_and_every_tie(dtype, fp8, ladder):
    def codes(values):
        return codes_of(quantize(in_blocks_led_by(ladder[-1], values), dtype, fp8=fp8))[:, 1].tolist()

    ladder, steps = np.array(ladder, float), np.arange(len(ladder))
    ties = (ladder[1:] + ladder[:-1]) / 2
    assert codes(ladder) == steps.tolist()
    assert codes(ties) == (steps[:-1] + steps[:-1] % 2).tolist()
    assert codes(np.nextafter(ties, 0)) == steps[:-1].tolist()
    assert codes(np.nextafter(ties, np.inf)) == steps[1:].tolist()
    signed = in_blocks_led_by(ladder[-1], [*ladder, *-ladder])
    assert (quantize(signed, dtype, fp8=fp8).dequantize() == signed).all()


@pytest.mark.parametrize("fp8", ["ocp", "fnuz"])
def test_every_fp8_byte_decodes_to_its_value(fp8):
    element = quantize([[1]], "fp8", fp8=fp8).values.dtype
    every_byte = Quantized("fp8", np.arange(256, dtype=np.uint8).view(element)[None], np.float32([1]))
    np.testing.assert_array_equal(
        every_byte.dequantize()[0], [e4m3(code, fp8 == "fnuz") for code in range(256)]
    )


def test_every_scale_byte_and_the_nibble_order():
    packed = Quantized("mxfp4", np.full((256, 16), 0xF2, np.uint8), np.arange(256, dtype=np.uint8)[:, None])
    values = packed.dequantize()
    assert values[:255, :2].tolist() == [
        [2.0 ** (code - 127), -6 * 2.0 ** (code - 127)] for code in range(255)
    ]
    assert np.isnan(values[255]).all()


@pytest.mark.parametrize(
    ("dtype", "largest", "scale", "becomes"),
    [
        ("mxfp4", 7.9, 127, 6),  # Saturates: the scale comes from the floor of the logarithm.
        ("mxfp4", 8, 128, 8),
        ("mxfp4", 1, 125, 1),
        ("mxfp8", 511, 127, 448),
        ("mxfp8", -512, 128, -512),
        ("mxfp8", 2.0**-130, 0, 2.0**-130),
        ("mxfp8", 2.0**200, 254, 448 * 2.0**127),
        ("mxfp8", 0, 0, 0),
        ("mxfp4", 0, 0, 0),
    ],
)
def test_mx_scales_saturation_and_zero_blocks(dtype, largest, scale, becomes):
    quantized = quantize(in_blocks_led_by(largest, [0]), dtype)
    assert (quantized.scales.item(), quantized.dequantize()[0, 0]) == (scale, becomes)


@pytest.mark.parametrize("dtype", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nan_spoils_its_own_block_alone(dtype, bad):
    x = np.ones((1, 64))
    x[0, 40] = bad
    quantized = quantize(x, dtype)
    assert quantized.scales[0, 1] == 255
    assert np.isnan(quantized.dequantize()[0]).tolist() == [False] * 32 + [True] * 32


def test_line_and_block_scales_with_tails():
    x = np.random.default_rng(0).standard_normal((130, 200))
    x[7] = 0
    by_line, a, b = quantize(x, "int8"), quantize(x, "fp8_block"), quantize(x, "fp8_block", operand="b")
    assert (by_line.scales.shape, a.scales.shape, b.scales.shape) == ((130,), (130, 2), (2, 2))
    assert by_line.scales[7] == 1
    assert b.scales[1, 1] == np.float32(abs(x[128:, 128:]).max() / 448)
    assert (abs(by_line.dequantize() - x) <= by_line.scales[:, None] * 0.5001).all()
    np.testing.assert_allclose(b.dequantize(), x, rtol=2**-4, atol=1e-4)


def test_the_reference_adds_each_d_operand_along_its_axis():
    a, b = quantize([[127, 0], [0, 254]], "int8"), [[1, 0], [0, 1], [1, 1]]
    out = reference(a, b, bias=[1, 2, 3], row_bias=[10, 20], residual=np.full((2, 3), 0.5))
    assert out.tolist() == [[138.5, 12.5, 140.5], [21.5, 276.5, 277.5]]
    with pytest.raises(InputError, match=r"bias must have the shape \[3\]"):
        reference(a, b, bias=[1, 2])


@pytest.mark.parametrize(
    ("x", "dtype", "message"),
    [
        (np.ones((2, 40)), "mxfp4", "K=40 is not a multiple of 32"),
        (np.ones(32), "fp8", "must be a matrix"),
        ([[math.nan]], "int8", "NaN"),
        ([[1]], "bf16", "accepted: fp8, int8, fp8_block, mxfp8, mxfp4"),
    ],
)
def test_bad_input(x, dtype, message):
    with pytest.raises(InputError, match=message):
        quantize(x, dtype)


def test_a_layers_own_weight_can_be_quantised_and_multiplied():
    torch = pytest.importorskip("torch", reason="torch is not installed")
    layer = torch.nn.Linear(64, 8, dtype=torch.bfloat16)
    weight, bias = (x.detach().float().numpy() for x in (layer.weight, layer.bias))
    assert (quantize(layer.weight, "int8").values == quantize(weight, "int8").values).all()
    assert (
        reference(layer.weight, layer.weight, bias=layer.bias) == reference(weight, weight, bias=bias)
    ).all()
    with pytest.raises(InputError, match="x is no array of numbers"):
        quantize("weights.pt", "int8")
