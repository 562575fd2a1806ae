"""Finding the weight matrices among a PyTorch model's modules. The model may be on the meta device."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from workbench.formats.kinds import type_name
from workbench.formats.models.formulas import EXPERTS_PER_TOKEN
from workbench.formats.models.projections import PLAIN_TYPES, Network, Projection
from workbench.model.errors import one_line
from workbench.runtime.structure import experts_of, gated_mlp_of, layout_of, qkv_of

_EXPERT_WEIGHTS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
_ONE_EXPERT = re.compile(r"(.*\bexperts)\.(?:expert_)?(\d+)(\..+)")
_ROUTER = re.compile(r"Router|Gate$|Gating")
_NO_GEMM = re.compile(r"A_log|bias|embed|token|pos|ape$|table|scale|norm")
"""Parameters with two axes or more that no matrix product reads."""
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")
_ADVICE = "record_gemms sees the GEMMs that it really runs"


def network_of(model: Any, own_dtypes: bool) -> Network:
    """With `own_dtypes`, a weight's datatype is its tensor's. A model that was only built has none yet."""
    return _Walk(model, own_dtypes).network()


class _Walk:
    def __init__(self, model: Any, own_dtypes: bool) -> None:
        self._model, self._own_dtypes = model, own_dtypes
        self._modules = dict(model.named_modules(remove_duplicate=False))
        config = getattr(model, "config", None)
        self._config = self._whole_config = config if hasattr(config, "get_text_config") else None
        if self._config is not None and not self._config.is_encoder_decoder:
            self._config = self._config.get_text_config()
        self._head = model.get_output_embeddings() if self._config is not None else None
        self._left_out: list[str] = []

    def network(self) -> Network:
        found = [each for path, module in self._on_tokens() for each in self._weights(path, module)]
        found = [self._with_heads(each) for each in _stacked(found)]
        chosen = [self._size(key) for key in EXPERTS_PER_TOKEN]
        chosen += [getattr(module, "top_k", 0) for module in self._modules.values()]
        per_token = next((each for each in chosen if isinstance(each, int) and each), 0)
        return Network(found, self._size("num_attention_heads"), per_token, list(self._notes(found)))

    def _size(self, key: str) -> int:
        value = vars(self._config).get(self._config.attribute_map.get(key, key)) if self._config else 0
        return value if isinstance(value, int) else 0

    def _on_tokens(self) -> Iterator[tuple[str, Any]]:
        """The modules whose rows are the tokens: not a vision tower's, nor the pooler of a sequence."""
        text = self._model.get_decoder() if self._config is not self._whole_config else self._model
        root = next((path for path, module in self._modules.items() if module is text), "")
        for path, module in self._modules.items():
            inside = not root or path.startswith(f"{root}.") or module is self._head
            if inside and "pooler" not in path:
                yield path, module
            elif isinstance(module, nn.Linear):
                self._left_out.append(path.removeprefix("model.").partition(".")[0])

    def _weights(self, path: str, module: Any) -> Iterator[Projection]:
        parameters = dict(module.named_parameters(recurse=False))
        weight, bias = parameters.get("weight"), getattr(module, "bias", None) is not None
        matrices = {name: x for name, x in parameters.items() if sum(size > 1 for size in x.shape) > 1}
        known: dict[str, Any] = {
            "bias": bias,
            "dtype": self._dtype(weight),
            "planned_split": self._plan(path),
            "left_to_pytorch": self._why_not_routed(path, module),
        }
        if _is_linear(module):
            groups = getattr(module, "n_groups", 1)  # A block-diagonal weight is one GEMM for each block.
            parent = self._parent(path)
            swiglu = gated_mlp_of(parent) is not None
            known |= {"batch": groups, "swiglu": swiglu, "fusable": swiglu or qkv_of(parent) is not None}
            named = "lm_head" if module is self._head else path
            yield Projection(named, module.out_features // groups, module.in_features, **known)
        elif weight is not None and type(module).__name__ == "Conv1D":  # GPT-2's linear layer.
            yield Projection(path, weight.shape[1], weight.shape[0], transposed=True, **known)
        elif weight is not None and weight.dim() == 2 and _ROUTER.search(type(module).__name__):
            yield Projection(path, weight.shape[0], weight.shape[1], **known)
        elif "down_proj" in matrices and matrices["down_proj"].dim() == 3:
            yield from self._experts(path, module, matrices)
        elif not isinstance(module, nn.Embedding) and getattr(module, "groups", 1) == 1:
            names = (name for name in matrices if not _NO_GEMM.search(name))
            self._left_out += [f"{_INDEX.sub('*', path)}.{name}".lstrip(".") for name in names]

    def _experts(self, path: str, module: Any, matrices: dict[str, Any]) -> Iterator[Projection]:
        """Experts whose weights are stacked as [E, N, K], or transposed as [E, K, N]."""
        stacks = {name: matrices[name] for name in _EXPERT_WEIGHTS if name in matrices}
        transposed = getattr(module, "is_transposed", None)
        if transposed is None:
            up, down = next(iter(stacks.values())), stacks["down_proj"]
            transposed = up.shape[2] == 2 * down.shape[1] if "gate_up_proj" in stacks else False
        swiglu = (routed := experts_of(module)) is not None and routed.swiglu
        foreign = f"{type(module).__name__} does not follow transformers' interface for experts"
        for name, stack in stacks.items():
            experts, n, k = (stack.mT if transposed else stack).shape
            known: dict[str, Any] = {"dtype": self._dtype(stack), "transposed": transposed, "swiglu": swiglu}
            known["left_to_pytorch"] = foreign * (routed is None)
            bias = getattr(module, f"{name}_bias", None) is not None
            counted = "batch" if "shared" in path else "experts"  # Every token goes to each shared expert.
            yield Projection(f"{path}.{name}", n, k, bias, **known | {counted: experts})

    def _why_not_routed(self, path: str, module: Any) -> str:
        """Why `accelerate` does not run this module as a linear layer, or "" if it does."""
        if isinstance(self._parent(path), nn.MultiheadAttention):
            return "nn.MultiheadAttention uses its weight without calling it"
        return "" if layout_of(module) else f"{type(module).__name__} is no plain nn.Linear"

    def _with_heads(self, weight: Projection) -> Projection:
        """Says which columns of a key or value projection belong to how many heads."""
        if weight.role not in ("k", "v", "qkv") or weight.part not in ("", "cross_"):
            return weight
        parent = self._parent(weight.path)
        width, keys = getattr(parent, "head_dim", None), getattr(parent, "k_proj", None)
        if not isinstance(width, int):
            return weight
        if weight.role == "qkv":
            columns = weight.n - self._size("num_attention_heads") * width
            heads = columns // (2 * width)
        else:  # A value head may be narrower than a key head.
            columns, heads = weight.n, getattr(keys, "out_features", weight.n) // width
        fits = heads > 0 and columns % heads == 0
        return replace(weight, kv_heads=heads, kv_columns=columns) if fits else weight

    def _parent(self, path: str) -> Any:
        return self._modules.get(path.rpartition(".")[0])

    def _dtype(self, weight: Any) -> str | None:
        name = type_name(str(getattr(weight, "dtype", "")))
        return name if self._own_dtypes and name in PLAIN_TYPES else None

    def _plan(self, path: str) -> str | None:
        """The size that the model's `base_model_tp_plan` splits. A layer that a plan leaves out is whole."""
        if not (plan := getattr(self._config, "base_model_tp_plan", None)):
            return None
        pattern = _INDEX.sub("*", path)
        style = next((str(style) for name, style in plan.items() if pattern.endswith(name)), "")
        return "n" if "colwise" in style else "k" if "rowwise" in style else ""

    def _notes(self, found: list[Projection]) -> Iterator[str]:
        if self._left_out:
            names = one_line(", ".join(dict.fromkeys(self._left_out)), 160)
            yield f"left out, as no linear layer over the tokens: {names}; {_ADVICE}"
        if getattr(self._config, "is_encoder_decoder", False):
            yield f"its encoder and its decoder are read with the same number of tokens; {_ADVICE}"
        elif any(each.part == "cross_" for each in found):
            yield f"its cross-attention is read as if the other sequence had as many tokens; {_ADVICE}"
        longest = max((len(m) for m in self._modules.values() if isinstance(m, nn.ModuleList)), default=0)
        if 0 < longest < (depth := self._size("num_hidden_layers")):
            yield f"its {depth} layers may share modules, and each module is counted once; {_ADVICE}"


def _is_linear(module: Any) -> bool:
    """Also the quantised layers of other libraries, which keep these two sizes but are no nn.Linear."""
    sized = all(isinstance(getattr(module, name, None), int) for name in ("in_features", "out_features"))
    return isinstance(module, nn.Linear) or (sized and next(module.children(), None) is None)


def _stacked(weights: list[Projection]) -> Iterator[Projection]:
    """Where each expert is a module of its own, the first stands for them all."""
    matches = [_ONE_EXPERT.fullmatch(each.path) for each in weights]
    counts = {match[1]: int(match[2]) + 1 for match in matches if match}
    for each, match in zip(weights, matches, strict=True):
        if match is None:
            yield each
        elif match[2] == "0":
            apart = "each expert is a module of its own, so there is no grouped GEMM"
            yield replace(each, path=match[1] + match[3], experts=counts[match[1]], left_to_pytorch=apart)
