"""Each layer's datatype, from a checkpoint's `quantization_config` or ModelOpt's hf_quant_config.json."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from workbench.formats.models.projections import Projection
from workbench.model.datatypes import FP8_BLOCK, MX_BLOCK, NVFP4_BLOCK, int4_datatype
from workbench.model.errors import InputError, one_line

_METHODS = {"fbgemm_fp8": "fp8", "w8a8_int8": "int8", "mxfp8": "mxfp8", "mxfp4": "w4a16_mxfp4"}
_MODELOPT = {
    **dict.fromkeys(["FP8", "FP8_PER_CHANNEL_PER_TOKEN"], "fp8"),
    **dict.fromkeys(["NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"], "w4a16_nvfp4"),
    **{"FP8_PB_WO": "fp8_block", "MXFP8": "mxfp8", "W8A8_SQ_PER_CHANNEL": "int8"},
}
_QUARK_ELEMENTS = {"fp8_e4m3": "float8", "fp4": "float4", "uint4": "int4"}
_EXEMPTIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")
_NO_LAYER = re.compile(
    r"lm_head|embed|norm|rout|gate(?!_)|vis(ion|ual)|audio|projector|conv|mtp|output_layer"
)
"""Exemptions of what is never quantised, or is no linear layer of the language model."""
_ROOT = re.compile(r"^(?:(?:model|language_model|backbone|transformer)\.)+")
_UNQUANTIZED_ROLES = ("router", "shared_router", "weights")
_WIDE_ACTIVATIONS = (
    "its activations are quantised too, but it is read as w4a16_nvfp4, which keeps them in 16 bits"
)


class Quantization:
    """A quantisation scheme. Its `notes` tell of the layers that `dtype_of` was asked about."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config = _section(config, "quantization") or config
        method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else "unnamed")
        self._method = one_line(method, 40).lower()
        self._remarks: dict[str, None] = {}
        exempt = [str(name) for key in _EXEMPTIONS for name in _listed(config.get(key))]
        exempt += [f"re:{key[2:]}" for key in _section(config, "dynamic") if str(key).startswith("-:")]
        self._exempt = {name: _pattern(name) for name in exempt}
        self._unused = {name: None for name in exempt if not _NO_LAYER.search(name)}
        self._rules = [(_pattern(name), dtype) for name, dtype in self._schemes()] if config else []

    def dtype_of(self, weight: Projection) -> str | None:
        """None for a weight that stays unquantised."""
        names = _checkpoint_names(weight) if self._rules else ""
        exempted = [name for name, pattern in self._exempt.items() if pattern.search(names)]
        for name in exempted:
            self._unused.pop(name, None)
        is_plain_head = weight.role == "lm_head" and self._config.get("lm_head") is not True
        if exempted or is_plain_head or weight.role in _UNQUANTIZED_ROLES:
            return None
        return next((dtype for pattern, dtype in self._rules if pattern.search(names)), None)

    def notes(self) -> Iterator[str]:
        yield from self._remarks
        if self._unused and any(dtype for _, dtype in self._rules):
            names = one_line(", ".join(self._unused), 100)
            yield f"its quantisation exempts {names}, which no linear layer here is called"

    def _schemes(self) -> Iterator[tuple[str, str | None]]:
        """Patterns of layers' names, each with its datatype. The first that fits a layer counts."""
        config = self._config
        if self._method == "quark":
            own = _section(config, "layer_quant_config")
            yield from ((name, self._known(self._quark(_section(own, name)))) for name in own)
            yield "*", self._known(self._quark(_section(config, "global_quant_config")))
        elif own := _section(config, "quantized_layers"):  # ModelOpt's mixed precision.
            yield from ((name, self._known(self._modelopt(_section(own, name)))) for name in own)
        elif self._method.startswith("modelopt"):
            yield "*", self._known(self._modelopt(config))
        elif self._method == "compressed-tensors" and (groups := _section(config, "config_groups")):
            targets = [
                ("*" if target == "Linear" else str(target), self._known(self._compressed(group)))
                for group in (_section(groups, name) for name in groups)
                for target in _listed(group.get("targets")) or ["Linear"]
            ]
            yield from sorted(targets, key=lambda each: each[0] == "*")
        else:
            if any(not str(key).startswith("-:") for key in _section(config, "dynamic")):
                self._remarks["the settings that its key 'dynamic' gives single layers are not read"] = None
            yield "*", self._known(self._by_method())

    def _known(self, dtype: str | None) -> str | None:
        if dtype is None:
            what = f"its {self._method} quantisation"
            self._remarks[f"no datatype here is {what}, so those layers are read as unquantised"] = None
        return dtype

    def _by_method(self) -> str | None:
        config, method = self._config, self._method
        if method == "fp8":
            block = config.get("weight_block_size")
            return "fp8" if not block else "fp8_block" if _is_our_block(block) else None
        if method not in ("gptq", "awq", "gptq_marlin", "awq_marlin", "auto-round"):
            return _METHODS.get(method)
        group = config.get("group_size", config.get("q_group_size", 128))
        if config.get("desc_act") is True and group != -1 and config.get("static_groups") is not True:
            raise _activation_order("desc_act")
        zeros = config.get("zero_point", True) if "awq" in method else not config.get("sym", True)
        return _int4(group, zeros) if config.get("bits", config.get("w_bit")) == 4 else None

    def _modelopt(self, config: Mapping[str, Any]) -> str | None:
        algorithm = str(config.get("quant_algo")).upper()
        if algorithm == "W4A16_AWQ":
            return _int4(config.get("group_size", 128), config.get("has_zero_point", False))
        if algorithm.startswith("NVFP4"):
            self._remarks[_WIDE_ACTIVATIONS] = None
        return _MODELOPT.get(algorithm)

    def _compressed(self, group: Mapping[str, Any]) -> str | None:
        weights, inputs = _section(group, "weights"), _section(group, "input_activations")
        if weights.get("actorder") in (True, "group", "dynamic"):
            raise _activation_order("actorder")
        element, activations = (
            f"{x.get('type')}{x.get('num_bits')}" if x else None for x in (weights, inputs)
        )
        block = weights.get("block_structure") if weights.get("strategy") == "block" else None
        zeros = not weights.get("symmetric", True)
        return self._of_elements(element, activations, weights.get("group_size"), block, zeros)

    def _quark(self, config: Mapping[str, Any]) -> str | None:
        weights, inputs = _section(config, "weight"), _section(config, "input_tensors")
        named = (str(x.get("dtype")) if x else "" for x in (weights, inputs))
        element, activations = (_QUARK_ELEMENTS.get(name, name) or None for name in named)
        block = weights.get("block_size") if weights.get("qscheme") == "per_block" else None
        zeros = weights.get("symmetric") is False
        return self._of_elements(element, activations, weights.get("group_size"), block, zeros)

    def _of_elements(
        self, element: str | None, activations: str | None, group: Any, block: Any, zeros: bool
    ) -> str | None:
        """The datatype with these elements in the weights and the activations. None means 16-bit ones."""
        if element == "float4" and group == NVFP4_BLOCK:
            if activations:
                self._remarks[_WIDE_ACTIVATIONS] = None
            return "w4a16_nvfp4"
        if activations is None:
            is_mx = element == "float4" and group == MX_BLOCK
            return _int4(group, zeros) if element == "int4" else "w4a16_mxfp4" if is_mx else None
        if element != activations:
            return None
        if block is not None:
            return "fp8_block" if element == "float8" and _is_our_block(block) else None
        if group == MX_BLOCK:
            return {"float8": "mxfp8", "float4": "mxfp4"}.get(activations)
        return None if group else {"float8": "fp8", "int8": "int8"}.get(activations)


def _activation_order(key: str) -> InputError:
    return InputError(
        f"its weights are quantised in activation order ({key}), which scatters each group along K, and no "
        "kernel here takes that; without its quantization_config it is read as unquantised"
    )


def _int4(group: Any, zero_points: Any) -> str | None:
    try:
        return int4_datatype(group, bool(zero_points)).name
    except InputError:
        return None


def _is_our_block(sizes: Any) -> bool:
    return [str(size).removesuffix(".0") for size in _listed(sizes)] == [str(FP8_BLOCK)] * 2


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return found if isinstance(found := config.get(key), dict) else {}


def _listed(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else ()


def _checkpoint_names(weight: Projection) -> str:
    """The names that checkpoints give a weight, one on each line. They keep experts as separate modules."""
    names = [path := _ROOT.sub("", weight.path)]
    if weight.experts > 1:
        parent, _, leaf = path.rpartition(".")
        names.append(f"{parent}.0.{leaf.replace('gate_up', 'up')}")
        old = "w2" if weight.role == "down" else "w3"
        names.append(f"{parent.replace('.mlp.', '.block_sparse_moe.')}.0.{old}")
    roots = ("", "model.", "model.language_model.", "language_model.model.", "backbone.", "transformer.")
    return "\n".join(root + name for name in names for root in roots)


def _pattern(name: str) -> re.Pattern[str]:
    """Matches a module's name and its children's. It may have wildcards, or be a regex after "re:"."""
    if not name.startswith("re:"):
        parts = ".*".join(map(re.escape, name.removesuffix(".").split("*")))
        return re.compile(rf"(?:^|\.){parts}(?:\.|$)", re.MULTILINE)
    try:
        return re.compile(f"^(?:{name[3:]})", re.MULTILINE)
    except re.error as error:
        raise InputError(f"its quantisation has the bad pattern {one_line(name, 60)!r}: {error}") from None
