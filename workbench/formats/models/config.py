"""Reading a model, from its config.json or from its modules, as the GEMMs of its linear layers."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from workbench.formats.document import existing_file
from workbench.formats.kinds import type_name
from workbench.formats.models import defaults, meta_model
from workbench.formats.models.formulas import KEYS, KNOWN_TYPES, Formulas
from workbench.formats.models.layers import Deployment, Rank, with_dtypes
from workbench.formats.models.projections import PLAIN_TYPES, Network
from workbench.formats.models.quantization import Quantization
from workbench.formats.tables import cells
from workbench.model.errors import InputError, one_line
from workbench.model.problem import Problem
from workbench.model.text import parse_json, read_text

DEFAULT_M = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)

_NESTS = ("text_config", "llm_config", "language_config")
_SHARED = ("quantization_config", "compression_config", "torch_dtype", "dtype")
_SIGNS = {"hidden_size", "num_attention_heads", "architectures", "model_type"}
_RECORD = "run the model inside workbench.record_gemms() for the GEMMs that it really has"


class ModelGemms(NamedTuple):
    problems: list[tuple[int, Problem]]
    """Each with the token count that it is for."""
    notes: list[str]
    left_to_pytorch: dict[str, str]
    """For the name of each layer that `accelerate` does not run, the reason."""


def language_model(data: Any) -> dict[str, Any] | None:
    """The fields of a config's language model, or None if `data` is no model's config."""
    if not isinstance(data, dict):
        return None
    for nest in _NESTS:
        if isinstance(data.get(nest), dict):
            shared = {key: data[key] for key in _SHARED if key in data}
            return shared | {key: value for key, value in data[nest].items() if value is not None}
    return data if _SIGNS & set(data) else None


def refuse_adapter(data: Any, origin: str) -> None:
    """PEFT's adapter_config.json lies where a model's config would, and has none of its sizes."""
    if isinstance(data, dict) and "peft_type" in data:
        base = one_line(data.get("base_model_name_or_path") or "the model that it adapts", 120)
        raise InputError(f"{origin} describes an adapter, and has no sizes; give the config.json of {base}")


def is_module(source: object) -> bool:
    """Whether it is a PyTorch model. If PyTorch has not been imported, it cannot be one."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(source, torch.nn.Module)


def is_config_object(source: object) -> bool:
    """Whether it is a config of transformers, such as a model's `config`."""
    return hasattr(source, "get_text_config") and hasattr(source, "to_dict")


def config_in(folder: str | os.PathLike[str]) -> Path | None:
    """The config of the checkpoint in this folder, if it is one."""
    return existing_file(f"{folder}/config.json") if folder else None


def token_counts(m: int | str | Iterable[int]) -> list[int]:
    """The token counts in a number, a list, or text such as "1,16,256"."""
    listed = re.findall(r"[^\s,;]+", m) if isinstance(m, str) else m if isinstance(m, Iterable) else [m]
    words = list(map(str, listed))
    if any(re.fullmatch(r"0\d+", word) for word in words):
        raise InputError(f"m is {one_line(m, 60)!r}, where a comma seems to mark thousands; leave it out")
    if not words:
        raise InputError("m is empty; accepted: a list such as 1,16,256")
    return list(dict.fromkeys(cells.size(word, "m") for word in words))


def read_config(data: dict[str, Any], folder: Path | None, deployment: Deployment) -> ModelGemms:
    """`folder` holds the config's file, and may hold ModelOpt's description of the quantisation."""
    config = language_model(data) or {}
    quantization = config.get("quantization_config") or config.get("compression_config")
    if not quantization and folder and (beside := folder / "hf_quant_config.json").is_file():
        quantization = parse_json(read_text(beside), str(beside))
    plain = type_name(str(config.get("torch_dtype") or config.get("dtype")))
    network = _network(data, config)
    if own := config.get("expert_dtype"):
        unread = f"its expert_dtype, {one_line(own, 20)}, is not read"
        network.notes.append(f"{unread}: the experts get the datatype of the other layers")
    return _gemms(network, deployment, quantization, plain)


def read_module(model: Any, deployment: Deployment) -> ModelGemms:
    from workbench.formats.models.modules import network_of

    network = network_of(model, own_dtypes=True)
    quantization = getattr(getattr(model, "config", None), "quantization_config", None)
    if hasattr(quantization, "to_dict"):
        quantization = quantization.to_dict()  # type: ignore[union-attr]
    wide = (x.dtype for x in model.parameters() if x.is_floating_point() and x.element_size() > 1)
    return _gemms(network, deployment, quantization, type_name(str(next(wide, ""))))


def _gemms(network: Network, deployment: Deployment, described: Any, plain: str) -> ModelGemms:
    if not network.projections:
        raise InputError(f"it has no linear layer; {_RECORD}")
    # A quantised checkpoint that names no type, as gpt-oss does, keeps its other weights in bf16.
    plain_dtype = plain if plain in PLAIN_TYPES else "bf16" if described else None
    quantization = Quantization(described if isinstance(described, dict) else {})
    rank = Rank(with_dtypes(network, lambda each: quantization.dtype_of(each) or plain_dtype), deployment)
    problems = rank.problems(plain_dtype)
    return ModelGemms(
        problems, [*network.notes, *rank.notes(), *quantization.notes()], rank.left_to_pytorch()
    )


def _network(data: Mapping[str, Any], config: Mapping[str, Any]) -> Network:
    """transformers' own layers if it can build the model. Otherwise our formulas, with any doubt stated."""
    named = config.get("model_type") or data.get("model_type")
    if not named:
        unread = [*(data.get("architectures") or ()), *(key for key in config if key not in KEYS)]
        doubt = f"it has no model_type, so nothing says what {one_line(', '.join(map(str, unread)), 80)} mean"
        return _by_formulas(config, doubt * bool(unread))
    try:
        model = meta_model.build(data, config)
    except meta_model.CannotBuildError as error:
        needed = KNOWN_TYPES.get(str(named))
        doubt = f"the layers of the model type {one_line(named, 40)!r} are not known here, since {error}"
        return _by_formulas(config, doubt * (needed is None or not set(needed) <= set(config)))
    from workbench.formats.models.modules import network_of

    network = network_of(model, own_dtypes=False)
    built = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    network.notes += defaults.of_transformers(
        config, built, any(each.experts > 1 for each in network.projections)
    )
    return network


def _by_formulas(config: Mapping[str, Any], doubt: str) -> Network:
    try:
        network = Formulas(config).network()
    except InputError as error:
        has_sizes = {"hidden_size", "num_attention_heads"} <= set(config)
        if not doubt or (has_sizes and "model_type" not in config):
            raise
        cause = f", and as a Llama it cannot be read ({error})" * has_sizes
        raise InputError(f"{doubt}{cause}; {_RECORD}") from None
    network.notes += [f"{doubt}. It is read as a Llama, which may be wrong; {_RECORD}"] * bool(doubt)
    network.notes += defaults.of_formulas(config, KEYS)
    return network
