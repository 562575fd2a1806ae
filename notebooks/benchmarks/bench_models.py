"""Timing whole transformers models with random weights, with and without `accelerate`."""

import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from workbench.results.output import write_csv

CONFIGS: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
    },
}
COLUMNS = ["device", "model", "tokens", "timing", "latency_us", "torch_us"]

_ATTENTION = "causal_sdpa"
_NEW_SIZES = 200
_ROUNDS = 31
_SAMPLE_US = 10_000
"""A sample repeats a pass for about this long."""
_MOST_ERROR = 0.25
"""Of the median token's logits. Rounding gives a few percent, and a wrong layer about 100%."""


def random_model(config: Mapping[str, Any], layers: int) -> Any:
    """In bf16 on the GPU, or else in fp32. Its experts are transformers' `grouped_mm`.

    Its attention is transformers' `sdpa` under another name, for which transformers makes no mask. Under its
    own name it would get one while a graph is captured, and so take a slower kernel than it does eagerly.
    """
    transformers.AttentionInterface.register(_ATTENTION, sdpa_attention_forward)
    on_gpu, given = torch.cuda.is_available(), {**config, "num_hidden_layers": layers}
    options = {"experts_implementation": "grouped_mm"} if "num_experts" in config else {}
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**given),
            dtype=torch.bfloat16 if on_gpu else torch.float32,
            attn_implementation=_ATTENTION,
            **options,
        )
    return model.eval()


def passes(ours: Any, plain: Any, tokens: int) -> Iterator[dict[str, Any]]:
    """A row for each way of timing one pass over a sequence, with every token's logits."""
    ids = torch.randint(plain.config.vocab_size, (1, tokens), device=plain.device)
    calls = [
        torch.no_grad()(lambda model=model: model(ids, use_cache=False).logits) for model in (ours, plain)
    ]
    for timing in ("eager", "graph") if ids.is_cuda else ("eager",):
        timed = calls if timing == "eager" else list(map(_Captured, calls))
        found, expected = (call()[0].float() for call in timed)
        error = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
        if not error < _MOST_ERROR:
            raise AssertionError(f"at {tokens} tokens, {timing}, the logits are off by {error:.0%}")
        latency_us, torch_us = _in_alternation(timed)
        yield {
            "tokens": tokens,
            "timing": timing,
            "latency_us": latency_us,
            "torch_us": torch_us,
            "error": error,
        }


class _Captured:
    def __init__(self, call: Callable[[], Any]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._out = call()

    def __call__(self) -> Any:
        self._graph.replay()
        return self._out


def _in_alternation(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """Each call's median time by the clock, until the device is done. The order changes in every round."""
    repeats = max(1, round(_SAMPLE_US / _time_us(calls[-1], 2)))
    samples: list[list[float]] = [[] for _ in calls]
    for number in range(_ROUNDS + 1):
        for at in range(len(calls))[:: -1 if number % 2 else 1]:
            samples[at].append(_time_us(calls[at], repeats))
    return [round(statistics.median(own[1:]), 1) for own in samples]


def _time_us(call: Callable[[], Any], repeats: int) -> float:
    _synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    _synchronize()
    return (time.perf_counter() - started) * 1e6 / repeats


def _synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def first_calls_ms(ours: Any, plain: Any, most: int, seen: Sequence[int]) -> dict[str, dict[str, float]]:
    """The host's time for a linear layer's first call at new values of M, up to `most`.

    Each of the two layers gets its own values, since the vendor's library remembers those that it has met.
    """
    sizes = [m for m in range(1, most) if m not in seen]
    sizes = random.Random(0).sample(sizes, min(2 * _NEW_SIZES, len(sizes)))
    times = {"accelerated": _first_calls(ours, sizes[::2]), "untouched": _first_calls(plain, sizes[1::2])}
    table = ours._route.gemm.table if getattr(ours, "_route", None) else None
    times["by a kernel"] = {
        m: ms for m, ms in times["accelerated"].items() if table and table.may_have_kernel(m)
    }
    return {
        label: {"median_ms": statistics.median(own.values()), "most_ms": max(own.values()), "sizes": len(own)}
        for label, own in times.items()
        if own
    }


def _first_calls(layer: Any, sizes: Sequence[int]) -> dict[int, float]:
    rows, times = layer.weight.new_ones((max(sizes) + 1, layer.in_features)), {}
    with torch.no_grad():
        layer(rows)  # The allocator then has memory for any of the outputs.
        for m in sizes:
            x = rows[:m]
            _synchronize()
            started = time.perf_counter()
            layer(x)
            times[m] = round((time.perf_counter() - started) * 1e3, 3)
    return times


def record(rows: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Puts the rows in the file, in place of earlier ones for the same card, model, tokens and timing."""
    kept = pd.concat([pd.read_csv(path), rows[COLUMNS]]) if Path(path).exists() else rows[COLUMNS]
    write_csv(kept.drop_duplicates(COLUMNS[:4], keep="last").sort_values(COLUMNS[:4]), Path(path))
