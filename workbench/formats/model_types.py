"""The datatype of a model's linear layers, from its `quantization_config`."""

import re
from collections.abc import Mapping
from typing import Any

from workbench.model.datatypes import FP8_BLOCK, MX_BLOCK
from workbench.model.errors import one_line

_METHODS = {"fp8": "fp8", "fbgemm_fp8": "fp8", "w8a8_int8": "int8", "mxfp8": "mxfp8", "mxfp4": "mxfp4"}
_EXEMPTIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")
_NEVER_QUANTIZED = re.compile(r"lm_head|embed|norm|router|gate(?!_)|vis(ion|ual)|projector")


def quantized_type(config: Mapping[str, Any]) -> str | None:
    """None where we have no such type, as when only the weights are quantised."""
    method = method_of(config)
    if method == "compressed-tensors":
        groups = config.get("config_groups")
        types = {_group_type(group) for group in groups.values()} if isinstance(groups, dict) else set()
        return types.pop() if len(types) == 1 else None
    if method == "modelopt":
        return "fp8" if config.get("quant_algo") == "FP8" else None
    if method == "fp8" and (block := config.get("weight_block_size")):
        return "fp8_block" if _is_our_block(block) else None
    return _METHODS.get(method)


def method_of(config: Mapping[str, Any]) -> str:
    return one_line(config.get("quant_method", "unnamed"), 40).lower()


def exempted(config: Mapping[str, Any]) -> list[str]:
    """The layers that it leaves unquantised, beyond those that always are."""
    lists = [config[key] for key in _EXEMPTIONS if isinstance(config.get(key), list)]
    return [str(name) for names in lists for name in names if not _NEVER_QUANTIZED.search(str(name))]


def _is_our_block(sizes: Any) -> bool:
    return (
        isinstance(sizes, list) and [str(size).removesuffix(".0") for size in sizes] == [str(FP8_BLOCK)] * 2
    )


def _group_type(group: Any) -> str | None:
    weights, inputs = (
        group.get(key) if isinstance(group, dict) else None for key in ("weights", "input_activations")
    )
    if not isinstance(weights, dict) or not isinstance(inputs, dict):
        return None
    element = f"{weights.get('type')}{weights.get('num_bits')}"
    if element != f"{inputs.get('type')}{inputs.get('num_bits')}":
        return None
    if weights.get("strategy") == "block":
        return "fp8_block" if element == "float8" and _is_our_block(weights.get("block_structure")) else None
    if weights.get("group_size") == MX_BLOCK:
        return {"float8": "mxfp8", "float4": "mxfp4"}.get(element)
    return None if weights.get("group_size") else {"float8": "fp8", "int8": "int8"}.get(element)
