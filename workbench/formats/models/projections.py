"""A model's weight matrices, and what their names say about their roles."""

import re
from dataclasses import dataclass, field
from functools import cached_property

PLAIN_TYPES = ("fp32", "fp16", "bf16")

_ATTENTION = r"(?:attn|attention|Attention)(?:\.\w+)?\."
_ROLES = {
    "q": ("n", r"q_proj|query|q|wq|q_lin"),
    "k": ("n", r"k_proj|key|k|wk|k_lin"),
    "v": ("n", r"v_proj|value|v|wv|v_lin"),
    "qkv": ("n", r"qkv_proj|query_key_value|c_attn|Wqkv|qkv"),
    "o": ("k", rf"o_proj|(?!linear_)\w*{_ATTENTION}(?:out_proj|dense|c_proj|o|wo|Wo|out_lin)"),
    "q_a": ("", r"q_a_proj"),
    "q_b": ("n", r"q_b_proj"),
    "kv_a": ("", r"kv_a_proj_with_mqa"),
    "kv_b": ("n", r"kv_b_proj"),
    "gate": ("n", r"gate_proj|wi_0|w1"),
    "up": ("n", r"up_proj|fc1|fc_in|c_fc|dense_h_to_4h|intermediate\.dense|wi|wi_1|w3|lin1"),
    "gate_up": ("n", r"gate_up_proj"),
    "down": ("k", r"down_proj|fc2|fc_out|c_proj|dense_4h_to_h|output\.dense|wo|w2|lin2"),
    "router": ("", r"gate|router(?:\.\w+)?"),
    "shared_router": ("", r"shared_expert_gate"),
    "in": ("n", r"in_proj"),
    **{f"in_{part}": ("n", f"in_proj_{part}") for part in ("qkv", "z", "b", "a", "qkvz", "ba")},
    "out": ("k", r"out_proj"),
    "lm_head": ("n", r"lm_head"),
}
"""For each role, the size that servers split under tensor parallelism, and the names that models use."""
_PATTERNS = {role: re.compile(rf"(?:^|\.)(?:{names})$") for role, (_, names) in _ROLES.items()}
_PARTS = {
    "shared_": r"shared_(?:experts?|mlp)\.",
    "indexer_": r"indexer\.",
    "compressor_": r"compressor\.",
    "linear_": r"linear_attn\.",
    "cross_": r"(?:cross_?attention|cross_attn|encoder_attn|EncDecAttention)\.",
}
"""The prefix that a layer's name gets in each of these parts of a model."""


@dataclass(frozen=True)
class Projection:
    """One weight matrix, or one for each expert, as a single GPU would hold it."""

    path: str
    """Its module's name in the model, such as model.layers.0.mlp.down_proj."""
    n: int
    k: int
    bias: bool = False
    experts: int = 1
    batch: int = 1
    kv_heads: int = 0
    kv_columns: int = 0
    """How many of the N columns belong to the `kv_heads`, which ranks copy if there are too few to split."""
    planned_split: str | None = None
    """What the model's own plan splits, for a layer whose role is not known: "n", "k", or "" for nothing."""
    dtype: str | None = None
    """The weight's own datatype, in a live model."""
    transposed: bool = False
    """Whether the module stores it as [K, N]."""
    fusable: bool = True
    """Whether `accelerate` runs it in one GEMM with its siblings, as q with k and v."""
    swiglu: bool = False
    """Whether `accelerate` also applies SwiGLU in that GEMM."""
    left_to_pytorch: str = ""
    """Why `accelerate` does not run its module, or "" if it does."""

    @cached_property
    def role(self) -> str:
        """A key of `_ROLES`, or else the module's own name."""
        known = (role for role, pattern in _PATTERNS.items() if pattern.search(self.path))
        named = [word for word in self.path.split(".") if not word.isdecimal()] or ["linear"]
        return next(known, named[-1].removesuffix("_proj"))

    @cached_property
    def part(self) -> str:
        """The start of its layer's name, such as "expert_" or "shared_". Most layers have none."""
        if self.experts > 1:
            return "expert_"
        return next((prefix for prefix, pattern in _PARTS.items() if re.search(pattern, self.path)), "")

    @property
    def split(self) -> str | None:
        """The size that tensor parallelism divides: "n", "k", or "" for neither. None if it is not known."""
        if self.part in ("indexer_", "compressor_"):
            return self.planned_split or ""
        return _ROLES[self.role][0] if self.role in _ROLES else self.planned_split


@dataclass
class Network:
    """All that is known of a model's weights."""

    projections: list[Projection]
    heads: int = 0
    experts_per_token: int = 0
    """Like `heads`, 0 if it is not known."""
    notes: list[str] = field(default_factory=list)
