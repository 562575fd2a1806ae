"""Repacking one layer of a 4-bit checkpoint into our layout. The weights are not quantised again."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from workbench.model.datatypes import INT4_GROUPS, INT4_ZERO, MX_BLOCK, NVFP4_BLOCK, int4_datatype
from workbench.model.errors import InputError, unknown
from workbench.numerics.arrays import NumpyArrays
from workbench.numerics.decode import pack_nibbles

Fields = dict[str, Any]
"""The keywords of a `Quantized`."""

_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]
_WORDS = ("int32", "uint32")
_FLOATS = ("float16", "bfloat16", "float32")


def read_layer(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> Fields:
    """See `Quantized.from_checkpoint`."""
    for name, given in (("tensors", tensors), ("config", config)):
        if not isinstance(given, Mapping):
            raise InputError(f"{name} must be a dict, not {type(given).__name__}")
    config = config.get("quantization_config") or config
    if (method := str(config.get("quant_method")).lower()) not in _READERS:
        raise unknown("quant_method", config.get("quant_method"), _READERS)
    fields = _READERS[method](_Layer(tensors), config)
    return {name: x.copy(order="C") if isinstance(x, np.ndarray) else x for name, x in fields.items()}


class _Layer:
    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = {name: x for name, x in tensors.items() if x is not None}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def array(self, name: str, types: tuple[str, ...], *shape: int | None) -> Any:
        """A tensor in NumPy. It must have one of these types, and this shape, in which None is any size."""
        if name not in self:
            raise InputError(f"the layer has no tensor {name}, only {', '.join(self._tensors) or 'none'}")
        x = self._tensors[name]
        x = x if hasattr(x, "detach") else np.asarray(x)
        found = str(x.dtype).removeprefix("torch.")
        fits = len(x.shape) == len(shape) and all(
            size and wanted in (None, size) for size, wanted in zip(x.shape, shape, strict=False)
        )
        if found not in types or not fits:
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise InputError(f"{name} must be {' or '.join(types)} [{wanted}], not {found} {list(x.shape)}")
        return _from_torch(x, found) if hasattr(x, "detach") else x

    def scalar(self, name: str) -> Any:
        """One float, in an array. Checkpoints keep it with one axis or none."""
        shape = [1] * np.ndim(self._tensors.get(name, 0))
        return self.array(name, _FLOATS, *shape).astype(np.float32).reshape(1)


def _from_torch(x: Any, type_name: str) -> Any:
    """Through bytes, since PyTorch gives NumPy neither bf16 nor FP8."""
    import torch

    as_bytes = x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    return NumpyArrays().view(as_bytes, type_name).reshape(x.shape)


def _bytes(words: Any) -> Any:
    """Rows of int32 as rows of bytes, whose nibbles then run from a word's lowest to its highest."""
    return np.ascontiguousarray(words, "<u4").view(np.uint8)


def _nibbles(words: Any) -> Any:
    pairs = _bytes(words)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(words), -1)


def _require(config: Mapping[str, Any], key: str, *accepted: object) -> Any:
    """A setting that decides the layout. The first of the accepted values is its default."""
    value = accepted[0] if config.get(key) is None else config[key]
    if (value := value.lower() if isinstance(value, str) else value) not in accepted:
        raise InputError(
            f"weights with {key}={value!r} cannot be converted; accepted: {', '.join(map(str, accepted))}"
        )
    return value


def _refuse_activation_order(
    layer: _Layer, name: str, k: int, groups: int, setting: str, is_set: bool
) -> None:
    """The layer's own index of groups decides. With none, the config's setting does."""
    if name in layer:
        is_set = (layer.array(name, ("int32", "int64"), k) != np.arange(k) * groups // k).any()
    if is_set:
        raise InputError(
            f"weights in activation order ({setting}, {name}) cannot be converted:"
            " their groups are scattered along K, and ours are runs of it"
        )


def _int4(values: Any, scales: Any, zeros: Any, group_size: object) -> Fields:
    """From pairs [N, K/2], and scales and zero points [N, groups]. A long group becomes several of ours."""
    k, groups = 2 * values.shape[1], scales.shape[1]
    if k % groups or group_size not in (None, -1, k // groups):
        raise InputError(f"K={k} is not {groups} whole groups of group_size={group_size}, one for each scale")
    if scales.itemsize != 2:
        raise InputError(f"the scales are {scales.dtype.name}; cast them to bf16 or fp16, the type of A")
    size = k // groups
    own = next((each for each in INT4_GROUPS if size % each == 0), size)
    return {
        "dtype": int4_datatype(own, zeros is not None).name,
        "values": values,
        "scales": scales.repeat(size // own, axis=1),
        "zeros": None if zeros is None else zeros.repeat(size // own, axis=1),
    }


def _gptq(layer: _Layer, config: Mapping[str, Any]) -> Fields:
    _require(config, "bits", 4)
    _require(config, "is_marlin_format", False)
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    version = _require(config, key, "gptq", "gptq_v2")
    values = _bytes(layer.array("qweight", _WORDS, None, None).T)
    scales = layer.array("scales", _FLOATS, None, n := len(values))
    reordered = bool(config.get("desc_act")) and not config.get("static_groups") and len(scales) > 1
    _refuse_activation_order(layer, "g_idx", 2 * values.shape[1], len(scales), "desc_act", reordered)
    stored = _nibbles(layer.array("qzeros", _WORDS, len(scales), -(-n // 8)))[:, :n].T
    zeros = (stored + (version == "gptq")) & 15  # The first version stores one less.
    if (symmetric := config.get("sym", True)) and (zeros != INT4_ZERO).any():
        raise InputError(
            f"the config says sym, but read as {key}={version!r} a zero point is not {INT4_ZERO}"
        )
    return _int4(values, scales.T, None if symmetric else zeros, config.get("group_size"))


def _awq(layer: _Layer, config: Mapping[str, Any]) -> Fields:
    def by_column(words: Any) -> Any:
        in_order = _nibbles(words).reshape(len(words), -1, 8)[..., _AWQ_NIBBLE_OF_COLUMN]
        return in_order.reshape(len(words), -1).T

    _require(config, "bits", 4)
    _require(config, "version", "gemm")
    _require(config, "format", "gemm")
    codes = by_column(layer.array("qweight", _WORDS, None, None))
    if codes.shape[1] % 2:
        raise InputError(f"K={codes.shape[1]} is odd, and a byte holds two weights")
    scales, zeros = layer.array("scales", _FLOATS, None, len(codes)), None
    if config.get("zero_point", True):
        zeros = by_column(layer.array("qzeros", _WORDS, len(scales), len(codes) // 8))
    return _int4(pack_nibbles(codes), scales.T, zeros, config.get("group_size"))


def _compressed_tensors(layer: _Layer, config: Mapping[str, Any]) -> Fields:
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise InputError(f"sparse weights ({sparse}) cannot be converted")
    layout = _require(config, "format", "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
    if layout.startswith("nvfp4"):  # It stores the reciprocal of the tensor's scale.
        return _nvfp4(layer, "weight_packed", 1 / layer.scalar("weight_global_scale"))
    if layout.startswith("mxfp4"):
        return _mxfp4(layer, layer.array("weight_packed", ("uint8",), None, None), "weight_scale")
    schemes = [
        group["weights"] for group in (config.get("config_groups") or {}).values() if group.get("weights")
    ]
    values = _bytes(layer.array("weight_packed", _WORDS, None, None))
    n, k = len(values), 2 * values.shape[1]
    if "weight_shape" not in layer:  # Only that tells a 4-bit layer from the 8-bit ones of the same model.
        for scheme in schemes:
            _require(scheme, "num_bits", 4)
    elif (shape := layer.array("weight_shape", ("int32", "int64"), 2).tolist()) != [n, k]:
        raise InputError(f"weight_packed holds {[n, k]} weights if num_bits=4, but weight_shape is {shape}")
    scales, zeros = layer.array("weight_scale", _FLOATS, n, None), None
    reordered = {scheme.get("actorder") in (True, "group", "dynamic") for scheme in schemes} == {True}
    _refuse_activation_order(layer, "weight_g_idx", k, scales.shape[1], "actorder", reordered)
    if "weight_zero_point" in layer or {bool(each.get("symmetric", True)) for each in schemes} == {False}:
        zeros = _nibbles(layer.array("weight_zero_point", _WORDS, -(-n // 8), scales.shape[1]).T)[:, :n].T
    return _int4(values, scales, zeros, None)


def _modelopt(layer: _Layer, config: Mapping[str, Any]) -> Fields:
    _require(config.get("quantization", config), "quant_algo", "nvfp4", "w4a16_nvfp4")
    return _nvfp4(layer, "weight", layer.scalar("weight_scale_2"))


def _gpt_oss(layer: _Layer, config: Mapping[str, Any]) -> Fields:
    blocks = layer.array("blocks", ("uint8",), None, None, MX_BLOCK // 2)
    return _mxfp4(layer, blocks.reshape(len(blocks), -1), "scales")


def _nvfp4(layer: _Layer, name: str, tensor_scale: Any) -> Fields:
    values = layer.array(name, ("uint8",), None, None)
    scales = layer.array("weight_scale", ("float8_e4m3fn", "uint8"), *_scale_shape(values, NVFP4_BLOCK))
    return {
        "dtype": "w4a16_nvfp4",
        "values": values,
        "scales": scales.view(np.uint8),
        "tensor_scale": tensor_scale,
    }


def _mxfp4(layer: _Layer, values: Any, name: str) -> Fields:
    scales = layer.array(name, ("uint8", "float8_e8m0fnu"), *_scale_shape(values, MX_BLOCK))
    return {"dtype": "w4a16_mxfp4", "values": values, "scales": scales.view(np.uint8)}


def _scale_shape(pairs: Any, block: int) -> tuple[int, int]:
    if (k := 2 * pairs.shape[1]) % block:
        raise InputError(f"K={k} is not a multiple of {block}, which each scale covers")
    return len(pairs), k // block


_READERS: dict[str, Callable[[_Layer, Mapping[str, Any]], Fields]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": _gpt_oss,
}
