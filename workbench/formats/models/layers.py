"""From a model's weights to the GEMMs that one GPU runs: split among ranks, fused, and counted."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from workbench.formats.models.projections import PLAIN_TYPES, Network, Projection
from workbench.model.datatypes import DATATYPES
from workbench.model.errors import InputError, one_line
from workbench.model.problem import Problem

_FUSED = {
    ("q", "k", "v"): "qkv",
    ("q", "k"): "qk",
    ("k", "v"): "kv",
    ("gate", "up"): "gate_up",
    ("in_qkv", "in_z"): "in_qkvz",
    ("in_b", "in_a"): "in_ba",
}
"""Siblings that read the same input, so that one GEMM can do them all. The first that fits is taken."""


@dataclass(frozen=True)
class Deployment:
    """How a model is run."""

    tokens: Sequence[int]
    tp: int = 1
    ep: int | None = None
    """How many ranks share the routed experts, as grouped GEMMs. With None, they are one expert's GEMMs."""
    backward: bool = False
    accelerated: bool = False
    """Whether layers are fused as `accelerate` fuses them. Otherwise they are fused as servers do."""


@dataclass(frozen=True)
class RankGemm:
    """A GEMM of the forward pass on one rank, for any number of tokens."""

    name: str
    n: int
    k: int
    dtype: str | None
    plain_dtype: str | None
    """The type of its input and output before any quantisation."""
    bias: bool = False
    experts: int = 1
    batch: int = 1
    layout: str = "rcr"
    activation: str | None = None


class Rank:
    """One GPU's share of a model."""

    def __init__(self, network: Network, deployment: Deployment) -> None:
        self._network, self._deployment = network, deployment
        self._tp, self._ep = deployment.tp, deployment.ep

    def problems(self, plain_dtype: str | None) -> list[tuple[int, Problem]]:
        """Each layer's problem at each token count, weighted by its calls in one pass."""
        self._share(self._network.heads, "num_attention_heads")
        layers = Counter(self._fused(list(map(self._split, self._network.projections)), plain_dtype))
        forward = [
            (layer, tokens, self._forward(layer, calls, tokens))
            for layer, calls in layers.items()
            for tokens in self._deployment.tokens
        ]
        found = [(tokens, problem) for _, tokens, problem in forward]
        if self._deployment.backward:
            found += [(t, each) for layer, t, problem in forward for each in _gradients(problem, layer)]
        return found

    def notes(self) -> Iterator[str]:
        projections, chosen = self._network.projections, self._network.experts_per_token
        routed = any(each.experts > 1 for each in projections)
        if self._ep is None:
            if routed:
                yield (
                    "routed experts run as grouped GEMMs, which --ep 1 (ep=1) gives; "
                    "the expert_ shapes are one expert's, as single GEMMs"
                )
        elif not routed:
            if not self._deployment.accelerated or self._ep > 1:
                yield "ep is unused, since the model has no routed experts"
        elif chosen % self._ep:
            yield (
                f"ep={self._ep} does not divide the {chosen} experts of a token, so the expert_ problems "
                "have one GPU's mean rows, each as a token of its own; a vllm-moe or sglang-moe export of "
                "them would be keyed by those rows, and not by the model's tokens"
            )
        if routed and self._ep and self._ep > self._tp:
            yield (
                f"ep={self._ep} is more than tp={self._tp}, so {self._ep // self._tp} data-parallel replicas "
                "share the experts, and none is split; the expert_ problems take m as the tokens of all "
                "the replicas together, and the other layers as the tokens of one"
            )
        if routed and not chosen:
            yield "it does not say how many experts a token takes, so the expert_ shapes count one"
        if self._tp > 1 and (whole := names_of(each for each in projections if each.split is None)):
            yield f"nothing says how tp splits its layers {whole}, so each rank is given all of them"
        if self._deployment.backward and routed and self._ep is not None:
            yield "the experts' weight gradients are left out, since no kernel here groups a GEMM along K"

    def left_to_pytorch(self) -> dict[str, str]:
        """For the name of each layer that `accelerate` does not run, the reason."""
        reasons: dict[str, str] = {}
        in_training = "it runs experts only where no gradient is needed" * self._deployment.backward
        for each in self._network.projections:
            if reason := each.left_to_pytorch or in_training * (each.experts > 1):
                # Only experts are fused whether or not `accelerate` knows their module.
                is_half = each.experts > 1 and each.role in ("gate", "up")
                for role in (each.role, *["gate_up"] * is_half):
                    reasons |= {each.part + role + ending: reason for ending in ("", "_dgrad", "_wgrad")}
        return reasons

    def _share(self, total: int, what: str) -> int:
        if total % self._tp:
            raise InputError(f"tp={self._tp} does not divide {what}, which is {total}")
        return total // self._tp

    def _split(self, whole: Projection) -> Projection:
        if not whole.split:
            return whole
        if whole.role == "lm_head":  # Servers pad the vocabulary so that it divides.
            return replace(whole, n=-(-whole.n // self._tp))
        if whole.kv_heads:
            copied = self._tp % whole.kv_heads == 0
            heads = 1 if copied else self._share(whole.kv_heads, "num_key_value_heads")
            queries = self._share(whole.n - whole.kv_columns, "the width of the queries")
            return replace(whole, n=queries + whole.kv_columns // whole.kv_heads * heads)
        halves = 2 if whole.role == "gate_up" else 1
        width = getattr(whole, whole.split) // halves
        what = f"the {whole.split.upper()} of {whole.part}{whole.role}"
        if whole.role in ("gate", "up", "gate_up", "down"):
            what = "the shared experts' intermediate size" if whole.part == "shared_" else "intermediate_size"
        own = self._expert_share(whole, width) if whole.experts > 1 else self._share(width, what)
        size: dict[str, Any] = {whole.split: own * halves}
        return replace(whole, **size)

    def _expert_share(self, whole: Projection, width: int) -> int:
        """Expert parallelism takes its ranks out of `tp`. Only the ranks that are left split an expert."""
        tp, ep, what = self._tp, self._ep, "an expert's intermediate size"
        if ep is None:
            return self._share(width, what)
        if whole.experts % ep:
            raise InputError(f"ep={ep} does not divide the number of experts, which is {whole.experts}")
        if tp % ep and ep % tp:
            raise InputError(f"one of tp={tp} and ep={ep} must divide the other")
        if width % (ranks := max(1, tp // ep)):
            raise InputError(f"tp={tp} over ep={ep} does not divide {what}, which is {width}")
        return width // ranks

    def _fused(self, projections: Iterable[Projection], plain_dtype: str | None) -> Iterator[RankGemm]:
        siblings: dict[str, list[Projection]] = defaultdict(list)
        for each in projections:
            siblings[each.path.rpartition(".")[0]].append(each)
        for own in siblings.values():
            by_role = {each.role: each for each in own}
            fits = (roles for roles in _FUSED if self._can_fuse([by_role.get(role) for role in roles]))
            together = {by_role[role].path: roles for roles in _disjoint(fits) for role in roles}
            for each in own:
                if (roles := together.get(each.path)) is None:
                    yield self._layer(each.role, [each], plain_dtype)
                elif each.role == roles[0]:
                    yield self._layer(_FUSED[roles], [by_role[role] for role in roles], plain_dtype)
            # Some servers fuse latent attention's two down-projections and some do not, so both are listed.
            pair = [by_role.get("q_a"), by_role.get("kv_a")]
            if not self._deployment.accelerated and self._can_fuse(pair):
                yield self._layer("q_a_kv_a", [by_role["q_a"], by_role["kv_a"]], plain_dtype)

    def _can_fuse(self, parts: Sequence[Projection | None]) -> bool:
        present = [each for each in parts if each is not None]
        if len(present) < len(parts) or len({(each.k, each.dtype) for each in present}) > 1:
            return False
        if present[0].role == "q" and present[0].part == "cross_":  # Its keys are another sequence's.
            return False
        if not self._deployment.accelerated or present[0].experts > 1:
            return True
        # Where a gradient is needed, `accelerate` runs the layers apart.
        return all(each.fusable for each in present) and not self._deployment.backward

    def _layer(self, role: str, parts: Sequence[Projection], plain_dtype: str | None) -> RankGemm:
        first, accelerated = parts[0], self._deployment.accelerated
        is_plain = first.dtype in PLAIN_TYPES
        # The backward pass needs the gate and the up projection, which a fused SwiGLU does not keep.
        gated = role == "gate_up" and first.swiglu and accelerated and not self._deployment.backward
        return RankGemm(
            first.part + role,
            sum(each.n for each in parts),
            first.k,
            first.dtype,
            first.dtype if is_plain else plain_dtype,
            any(each.bias for each in parts),
            first.experts,
            first.batch,
            "rrr" if first.transposed and accelerated and (is_plain or not first.dtype) else "rcr",
            "swiglu" if gated else None,
        )

    def _forward(self, layer: RankGemm, calls: int, tokens: int) -> Problem:
        sizes: dict[str, Any] = {"M": tokens, "batch": layer.batch}
        if layer.experts > 1 and self._ep is None:
            calls *= self._network.experts_per_token or 1
        elif layer.experts > 1:
            sizes = self._routed_sizes(layer.experts, tokens)
        writes = layer.dtype is not None and layer.plain_dtype in DATATYPES[layer.dtype].outputs
        return Problem(
            N=layer.n,
            K=layer.k,
            dtype=layer.dtype,
            layout=layer.layout,
            out_dtype=layer.plain_dtype if writes else None,
            d_operands=("bias",) * layer.bias,
            activation=layer.activation,
            name=layer.name,
            weight=calls,
            **sizes,
        )

    def _routed_sizes(self, experts: int, tokens: int) -> dict[str, int]:
        """The sizes of a grouped GEMM on one rank, which gets its share of each token's experts."""
        chosen, ranks = self._network.experts_per_token, self._ep or 1
        if not chosen:
            raise InputError("a model's config needs num_experts_per_tok")
        return {
            "M": -(-tokens * chosen // ranks),
            "experts": experts // ranks,
            "experts_per_token": 1 if chosen % ranks else chosen // ranks,
        }


def _disjoint(groups: Iterable[tuple[str, ...]]) -> Iterator[tuple[str, ...]]:
    taken: set[str] = set()
    for group in groups:
        if taken.isdisjoint(group):
            taken.update(group)
            yield group


def _gradients(forward: Problem, layer: RankGemm) -> Iterator[Problem]:
    """The GEMMs for the input's and the weight's gradient. Training does them without quantisation."""
    plain = replace(forward, dtype=layer.plain_dtype, out_dtype=None, d_operands=())
    as_stored = forward.layout == "rcr"
    layout = "rrr" if as_stored else "rcr"
    yield replace(plain, N=forward.K, K=forward.N, layout=layout, name=f"{layer.name}_dgrad")
    if forward.experts == 1:
        m, n = (forward.N, forward.K) if as_stored else (forward.K, forward.N)
        yield replace(plain, M=m, N=n, K=forward.M, layout="crr", name=f"{layer.name}_wgrad")


def names_of(projections: Iterable[Projection]) -> str:
    """Their layers' names, for a note."""
    return one_line(", ".join(dict.fromkeys(each.part + each.role for each in projections)), 100)


def with_dtypes(network: Network, dtype_of: Callable[[Projection], str | None]) -> Network:
    """Gives a datatype to each weight that has none of its own."""
    typed = [each if each.dtype else replace(each, dtype=dtype_of(each)) for each in network.projections]
    return replace(network, projections=typed)
