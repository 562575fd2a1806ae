"""Naming the sizes that a model's config does not state. Real configs omit some, so that is no error."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

_SIZE = re.compile(
    r"\w*(?:hidden|intermediate|embedding|state)_size\w*|vocab_size|\w*(?:_dim|_rank|heads|layers|experts)"
    r"|\w*experts_per_tok\w*|d_(?:model|ff|kv)|n_(?:embd|head|layer|inner)|dim|first_k_dense_replace"
)
"""The fields of a config that set a linear layer's shape, or how often it runs."""
_NO_SIZE = re.compile(r"window|conv_kernel|mtp|nextn|rotary")
_OF_EXPERTS = re.compile(r"expert|moe")
_LIKENESS = 0.9
"""How alike a key and a field must be for the key to count as a misspelling, from 0 to 1."""
_WITHOUT = {"num_hidden_layers": "one layer is counted", "vocab_size": "lm_head is left out"}
"""What our formulas do without these keys."""


def of_transformers(stated: Mapping[str, Any], config: Any, has_experts: bool) -> Iterator[str]:
    """Notes on the sizes in transformers' `config` that are its defaults, and not among the `stated` keys.

    A size that follows from others, as `head_dim` usually does, is no default.
    """
    parameters, aliases = inspect.signature(type(config)).parameters, config.attribute_map
    given = {aliases.get(key, key) for key in stated}
    absent = [name for name in parameters if _is_size(name) and aliases.get(name, name) not in given]
    relevant = (name for name in absent if has_experts or not _OF_EXPERTS.search(name))
    used = {name: vars(config).get(aliases.get(name, name)) for name in relevant}
    values = [
        x for value in stated.values() for x in (value.values() if isinstance(value, dict) else [value])
    ]
    defaulted = [
        f"{name}={value}"
        for name, value in used.items()
        if all(type(each) is int and each > 0 for each in (value, parameters[name].default))
        # Another value than the default, if the config has it, came from an older name of the field.
        and (value == parameters[name].default or value not in values)
    ]
    if defaulted:
        yield f"it does not state these sizes, so transformers' defaults are used: {', '.join(defaulted)}"
    unknown = [key for key in stated if key not in {*parameters, *aliases, *aliases.values()}]
    yield from _misspelt(unknown, absent)


def of_formulas(stated: Mapping[str, Any], keys: Collection[str]) -> Iterator[str]:
    """The same for our formulas, which read these `keys`. With no model type, one layer is the usual use."""
    if "model_type" in stated:
        yield from (f"it has no {key}, so {effect}" for key, effect in _WITHOUT.items() if key not in stated)
    absent = [key for key in sorted(keys) if _is_size(key) and key not in stated]
    yield from _misspelt([key for key in stated if key not in keys], absent)


def _is_size(name: str) -> bool:
    return bool(_SIZE.fullmatch(name)) and not _NO_SIZE.search(name)


def _misspelt(unknown: Collection[str], absent: Collection[str]) -> Iterator[str]:
    for key in unknown:
        for meant in get_close_matches(str(key), absent, 1, _LIKENESS):
            yield f"it has {key} but no {meant}; if that is a misspelling, the shapes are wrong"
