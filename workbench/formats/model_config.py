"""A model's config.json, as the GEMMs of its linear layers."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from workbench.formats import cells, model_types
from workbench.formats.kinds import type_name
from workbench.formats.model_layers import Model
from workbench.formats.tally import Tally
from workbench.model.datatypes import DATATYPES
from workbench.model.errors import InputError, one_line
from workbench.model.problem import Problem

DEFAULT_M = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)

_NESTS = ("text_config", "llm_config", "language_config")


def language_model(data: Any) -> dict[str, Any] | None:
    """The fields of its language model, or None if `data` is no model's config."""
    if not isinstance(data, dict):
        return None
    for nest in _NESTS:
        if isinstance(data.get(nest), dict):
            shared = {
                key: data[key] for key in ("quantization_config", "torch_dtype", "dtype") if key in data
            }
            return shared | {key: value for key, value in data[nest].items() if value is not None}
    return data if {"hidden_size", "num_attention_heads", "architectures", "model_type"} & set(data) else None


def token_counts(m: int | str | Iterable[int]) -> list[int]:
    """From a number, a list, or text such as "1,16,256"."""
    listed = re.findall(r"[^\s,;]+", m) if isinstance(m, str) else m if isinstance(m, Iterable) else [m]
    words = list(map(str, listed))
    if any(re.fullmatch(r"0\d+", word) for word in words):
        raise InputError(f"m is {one_line(m, 60)!r}, where a comma seems to mark thousands; leave it out")
    if not words:
        raise InputError("m is empty; accepted: a list such as 1,16,256")
    return list(dict.fromkeys(cells.size(word, "m") for word in words))


def read_model(config: Mapping[str, Any], origin: str, tp: int, tokens: Iterable[int], tally: Tally) -> None:
    model = Model(config, tp)
    plain = type_name(str(config.get("torch_dtype") or config.get("dtype")))
    base = plain if plain in ("fp32", "fp16", "bf16") else None
    quantization = config.get("quantization_config")
    quantization = quantization if isinstance(quantization, dict) else {}
    quantized = model_types.quantized_type(quantization)
    try:
        for layer in model.layers():
            dtype = quantized if quantized and layer.quantized else base
            options: dict[str, Any] = {"d_operands": ("bias",) * layer.bias, "name": layer.name}
            options["out_dtype"] = base if dtype and base in DATATYPES[dtype].outputs else None
            for m in tokens:
                tally.add_problem(Problem(m, layer.n, layer.k, dtype, weight=layer.calls, **options))
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    for note in _notes(model, quantization, quantized):
        tally.notes.say(origin, note)


def _notes(model: Model, quantization: Mapping[str, Any], quantized: str | None) -> Iterator[str]:
    if model.experts > 1:
        yield "routed experts run as grouped GEMMs; the expert_ shapes are one expert's, as single GEMMs"
    if quantization and not quantized:
        method = model_types.method_of(quantization)
        yield f"no datatype here is its {method} quantisation, so it is read as unquantised"
    if quantized and (names := model_types.exempted(quantization)):
        yield f"read as {quantized} throughout, though it exempts {one_line(', '.join(names), 100)}"
    kinds = model.config.get("layer_types")
    usual = ("full_attention", "sliding_attention", "chunked_attention", "attention")
    if isinstance(kinds, list) and (others := sorted({str(kind) for kind in kinds if kind not in usual})):
        yield f"its {one_line(', '.join(others), 100)} layers are read as plain attention"
