"""Exporting a policy as the config files that vLLM, SGLang or AITER load for their own Triton kernels.

These tools are the consumers. Each finds a file by its name, and an entry in it by a rule of its own.
"""

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.fitting.matrix import Matrix
from workbench.fitting.training_data import Readings, kernels_in
from workbench.model.datatypes import FP8_BLOCK
from workbench.model.errors import InputError
from workbench.policies.candidate import Candidate, Shape, SizeRule, shape_text
from workbench.policies.fitted import Efficiency, FittedPolicy, description, table_warning, warning_lines
from workbench.policies.kernel_files import is_kernel_file, limits
from workbench.policies.policy import Scope
from workbench.policies.rules import aiter_triton, vllm

AITER = "aiter-triton"
FORMATS = ("vllm", "sglang", AITER)
SIDE_FILE = "gemm_workbench.{}.{}.txt"
"""The provenance beside the configs. The consumers' tools would take a .json file for a config."""

StorePath = str | os.PathLike[str] | None
Picks = Mapping[int, Candidate]
"""The kernel for each M."""

_NEEDED_KNOBS = tuple(knob for knob in vllm.KNOBS if knob != "num_stages")
"""vLLM's own files for ROCm leave num_stages to the compiler."""


@dataclass(frozen=True)
class _Lookup:
    """How a consumer finds the kernel for an M."""

    name: str
    entries: Callable[[Picks], dict[str, Candidate]]
    """A file's keys, and the kernel under each."""
    key: Callable[[Collection[str], int], str | None]


def _bounded_entries(picks: Picks) -> dict[str, Candidate]:
    """Each bound gets the pick for the largest M under it, and `any` gets that for the largest of all."""
    entries = {aiter_triton.key_for(m): picks[m] for m in sorted(picks)}
    return entries | {aiter_triton.ANY: picks[max(picks)]}


_NEAREST = _Lookup(
    "the nearest-M lookup",
    lambda picks: {str(m): picks[m] for m in sorted(picks)},
    lambda keys, m: str(vllm.nearest(map(int, keys), m)),
)
_BOUNDED = _Lookup("AITER's lookup by bounds on M", _bounded_entries, aiter_triton.lookup)


def config_texts(
    policy: FittedPolicy, consumer: str, folder: Path, shapes: Sequence[Shape], db: StorePath
) -> dict[Path, str]:
    """A config file for each (N, K), and the side file."""
    scope, is_aiter = policy.scope, consumer == AITER
    check_export(policy, consumer, folder, aiter_triton.KERNELS if is_aiter else ["fp8_block"])
    if features := scope.spec.features:
        advice = "; the formats vllm-moe and sglang-moe do" * scope.spec.grouped
        lacking = " and no ".join(features.values())
        raise InputError(f"{consumer} configs are for a plain GEMM: they cover no {lacking}{advice}")
    if is_aiter and not scope.arch.startswith("gfx"):
        raise InputError(f"{consumer} configs are for AMD's GPUs, and this policy timed {scope.where}")
    knobs = {kernel: consumer_knobs(policy, consumer, kernel) for kernel in policy.selector.kernels}
    picks: dict[Shape, dict[int, Candidate]] = {}
    for m, n, k in sorted(shapes):
        picks.setdefault((n, k), {})[m] = _usable_pick(
            policy, (m, n, k), knobs, None if is_aiter else FP8_BLOCK
        )

    if is_aiter:
        lookup, label = _BOUNDED, f"{scope.arch}-{aiter_triton.KERNELS[scope.dtype]}"
        names = [aiter_triton.file_name(scope.arch, scope.dtype, *weight) for weight in picks]
    else:
        lookup, label = _NEAREST, vllm.device_name(consumer, scope.device, scope.arch)
        names = [vllm.file_name(consumer, n, k, label) for n, k in picks]
    files = {
        name: {key: knobs[kernel] for key, kernel in lookup.entries(each).items()}
        for name, each in zip(names, picks.values(), strict=True)
    }
    about = [
        *description(policy),
        f"Warning: {table_warning(policy.recipe.kind, len(shapes))}",
        *warning_lines(limits(policy.selector.kernels)),
        *_lookup_scores(policy, picks, lookup, db),
        *_how_to_use(consumer, scope),
    ]
    return with_side_file(folder, files, SIDE_FILE.format(consumer, label), about)


def with_side_file(
    folder: Path, files: Mapping[str, Mapping[str, Any]], side_file: str, about: Sequence[str]
) -> dict[Path, str]:
    texts = {folder / name: json.dumps(entries, indent=4) + "\n" for name, entries in files.items()}
    return texts | {folder / side_file: "\n".join([*about, "Files:", *files]) + "\n"}


def check_export(policy: FittedPolicy, consumer: str, folder: Path, dtypes: Collection[str]) -> None:
    """Tiles tuned on one kernel say little about another, so a built-in family's picks are refused."""
    if folder.suffix == ".json" or folder.is_file():
        raise InputError(
            f"{consumer} configs go in a folder, under names that it sets; {folder} is no folder"
        )
    families = list(dict.fromkeys(source.family for source in policy.sources))
    if policy.scope.dtype not in dtypes or len(families) != 1 or not is_kernel_file(families[0]):
        raise InputError(
            f"{consumer} configs are for one kernel file of yours in {' or '.join(dtypes)}, "
            f"and this policy timed {', '.join(families)} in {policy.scope.dtype}"
        )


def consumer_knobs(policy: FittedPolicy, consumer: str, kernel: Candidate) -> dict[str, Any]:
    """A kernel's knobs under the consumer's names. They must be those of the consumer's own kernel."""
    allowed = aiter_triton.KNOBS if consumer == AITER else (*vllm.KNOBS, *vllm.ROCM_KNOBS)
    aliases = policy.sources[-1].aliases
    named = {aliases.get(knob, knob): value for knob, value in kernel.config.items()}
    whole = all(type(value) is int for knob, value in named.items() if knob != "cache_modifier")
    if not (whole and set(_NEEDED_KNOBS) <= set(named) <= set(allowed)):
        optional = [knob for knob in allowed if knob not in _NEEDED_KNOBS]
        raise InputError(
            f"{consumer} needs exactly the knobs {', '.join(_NEEDED_KNOBS)}, "
            f"and any of {', '.join(optional)}, with sizes as whole numbers; "
            f"{kernel.family} has {', '.join(named) or 'none'}"
        )
    return {knob: named[knob] for knob in allowed if knob in named}


def fits_scales(knobs: Mapping[str, Any], scale_block: int | None) -> bool:
    """The servers' kernels apply one block scale in each step along K, so a step must divide the block."""
    depth: int = knobs["BLOCK_SIZE_K"]
    return depth > 0 and (scale_block or depth) % depth == 0


def _usable_pick(
    policy: FittedPolicy, shape: Shape, knobs: Mapping[Candidate, Mapping[str, Any]], scale_block: int | None
) -> Candidate:
    """The first kernel in the policy's ranking that the consumer's lookup and its kernel can use."""
    for kernel in policy.selector.rank(shape)[0]:
        unlisted = kernel.only is None and all(s[1:] != shape[1:] for s in kernel.never)
        any_m = kernel.sizes[0] == SizeRule() and unlisted
        if fits_scales(knobs[kernel], scale_block) and any_m and kernel.admits(shape):
            return kernel
    depth_rule = f", and its BLOCK_SIZE_K must divide {scale_block}" * bool(scale_block)
    raise InputError(
        f"the policy's pick for {shape_text(shape)} must be legal for every M, as their lookup has no "
        f"fallback{depth_rule}; sweep and fit only such configs"
    )


def measured_times(policy: FittedPolicy, db: str | os.PathLike[str]) -> tuple[Matrix, pd.DataFrame]:
    """The store's times of the policy's kernel file, and all its rows. Barred configs have no times."""
    readings = Readings(db)
    if policy.scope not in readings.scopes():
        raise InputError(f"{readings.path} has no results for {policy.scope}")
    selection = readings.select(policy.scope, policy.sources[-1].family)
    kernels = [kernel for kernel in kernels_in(selection.cells) if kernel not in selection.barred]
    return Matrix.of(policy.scope, selection.cells, kernels, vendor=False), selection.cells


def _lookup_scores(
    policy: FittedPolicy, picks: Mapping[Shape, Picks], lookup: _Lookup, db: StorePath
) -> list[str]:
    if db is None:
        return [f"Efficiency under {lookup.name}: not scored, as no result store was given"]
    matrix, _ = measured_times(policy, db)
    matrix = matrix.take(np.array([shape[1:] in picks for shape in matrix.shapes], bool))

    def efficiency(shape: Shape, withheld: bool) -> float:
        kept = {m: kernel for m, kernel in picks[shape[1:]].items() if not (withheld and m == shape[0])}
        entries = lookup.entries(kept) if kept else {}
        key = entries and lookup.key(entries, shape[0])
        return matrix.efficiency(shape, entries[key]) if key else np.nan

    own, withheld = (
        Efficiency.of([efficiency(shape, each) for shape in matrix.shapes], matrix.weights)
        for each in (False, True)
    )
    return [
        f"Efficiency under {lookup.name}, on the measured shapes (not held out): {own}",
        f"Efficiency under {lookup.name}, with each shape's own entry withheld: {withheld}",
    ]


def _how_to_use(consumer: str, scope: Scope) -> list[str]:
    if consumer == AITER:
        kernel = f"gemm_{aiter_triton.KERNELS[scope.dtype].lower()}"
        return [
            "To use them, copy the files into aiter/ops/triton/configs/gemm/ in the installed AITER. Newer "
            f"releases have configs/{scope.arch}/triton/gemm/{kernel}/ instead, "
            f"where the names lack '{scope.arch}-'."
        ]
    if consumer == "sglang":
        return ["To use them, copy the files into configs/ beside fp8_kernel.py in the installed SGLang."]
    return [
        "To use them, copy the files into vllm/model_executor/layers/quantization/utils/configs/ "
        "in the installed vLLM, since no environment variable names a folder for them.",
        *["On Hopper, vLLM runs this kernel only with --linear-backend triton."] * (scope.arch == "sm_90"),
        *device_name_caveat(consumer, scope),
    ]


def device_name_caveat(server: str, scope: Scope) -> list[str]:
    """A line for the side file, where we cannot know the name that the server looks for."""
    if server != "vllm" or not scope.arch.startswith("gfx") or vllm.rocm_name(scope.device, scope.arch):
        return []
    return [
        f"vLLM calls this card what amd-smi does, which may not be {scope.device!r}. If its log says "
        "'Config file not found', give the files the device_name that it shows."
    ]
