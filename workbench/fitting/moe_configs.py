"""Exporting the config files of vLLM's and SGLang's mixture-of-experts kernel.

A file is for one layer, and has one config for each count of tokens. That config runs both of the layer's
GEMMs, so it is chosen by their summed time in the result store, and need not be the policy's pick for either.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.fitting import consumers
from workbench.fitting.matrix import Matrix
from workbench.fitting.ragged import RaggedChecks
from workbench.model.datatypes import FP8_BLOCK
from workbench.model.errors import InputError, counted
from workbench.model.problem import Problem, problem_of
from workbench.model.reading import Status
from workbench.numerics.arrays import Array
from workbench.policies.candidate import Candidate, Shape, shape_of, shape_text
from workbench.policies.fitted import Efficiency, FittedPolicy, warning_lines
from workbench.policies.kernel_checks import CannotCheckError
from workbench.policies.kernel_files import cached_family
from workbench.policies.policy import Scope, warn
from workbench.policies.rules import vllm

FORMATS = ("vllm-moe", "sglang-moe")
_USUAL_TRITON = "3.6.0"
"""Names SGLang's folder if the results name no Triton. With another version, SGLang warns and loads it."""
_ADVICE = "name one model's expert GEMMs with --problems (problems=)"

Gemms = Mapping[int, tuple[Problem, Problem]]
"""A layer's two GEMMs at each count of tokens, in rising order."""
_Weight = tuple[int, int, int, int]
"""The experts, the experts of a token, N and K."""


@dataclass(frozen=True)
class _LayerTimes:
    """Every kernel's times on one layer's two GEMMs."""

    matrix: Matrix
    gemms: Gemms

    def each_us(self, tokens: int) -> Array:
        """A row for each GEMM and a column for each kernel, with NaN where there is no time."""
        return self.matrix.contest_us[[self.matrix.row[shape_of(gemm)] for gemm in self.gemms[tokens]]]

    def summed_us(self, tokens: int, kernel: Candidate) -> float:
        return float(self.each_us(tokens)[:, self.matrix.column[kernel]].sum())

    def ranking(self, tokens: int) -> list[Candidate]:
        """The kernels that have a time for both GEMMs, the fastest first."""
        sums = self.each_us(tokens).sum(axis=0)
        return [self.matrix.kernels[j] for j in np.argsort(sums, kind="stable") if np.isfinite(sums[j])]

    def efficiency(self, tokens: int, kernel: Candidate) -> float:
        """The best summed time over this kernel's. NaN if it has no time or no rival."""
        best, *rivals = self.ranking(tokens)
        return self.summed_us(tokens, best) / self.summed_us(tokens, kernel) if rivals else np.nan


def config_texts(
    policy: FittedPolicy, format: str, folder: Path, shapes: Sequence[Shape], db: consumers.StorePath
) -> dict[Path, str]:
    """A config file for each layer, and the side file."""
    scope, source, server = policy.scope, policy.sources[-1], format.removesuffix("-moe")
    consumers.check_export(policy, format, folder, vllm.MOE_DTYPES)
    if list(scope.spec.features) != ["experts"] or scope.layout != "rcr":
        raise InputError(
            f"{format} configs are for grouped GEMMs in layout rcr, with no activation, accumulation or "
            f"wider output, and this policy covers {scope.what}"
        )
    if db is None:
        raise InputError(
            f"{format} chooses each config by the summed time of a layer's two GEMMs, which a policy does "
            "not hold: give the result store with --db (db=)"
        )
    matrix, cells = consumers.measured_times(policy, db)
    wanted = set(shapes).intersection(matrix.shapes)
    if absent := [shape for shape in shapes if shape not in wanted]:
        raise InputError(
            f"{db} has no time of {source.family} for {shape_text(absent[0])}; sweep it first, "
            "or for a model give the --tp, --ep and --m that were swept"
        )
    problems = map(problem_of, cells.drop_duplicates(scope.dims).to_dict("records"))
    warnings: list[str] = []
    layers = _layers([problem for problem in problems if shape_of(problem) in wanted], warnings)
    times = {layer: _LayerTimes(matrix, gemms) for layer, gemms in layers.items()}

    family = cached_family(source.family, source.source_hash)
    with closing(RaggedChecks(scope, {source.family: family} if family else {})) as checks:
        chooser = _ConfigChooser(policy, format, cells, checks, warnings)
        picks = {layer: chooser.picks(each) for layer, each in times.items()}

    device = vllm.device_name(server, scope.device, scope.arch)
    files = {
        name: {
            str(tokens): consumers.consumer_knobs(policy, format, kernel) for tokens, kernel in own.items()
        }
        for layer, own in picks.items()
        for name in _file_names(server, layer, device, scope.dtype, source.compiler)
    }
    for sentence in dict.fromkeys(warnings):
        warn(sentence)
    about = [
        f"Configs for {counted(len(layers), 'mixture-of-experts layer')}, for {scope}",
        f"Kernel source: {source}",
        "Each entry has the least summed time of its layer's two GEMMs. "
        "Its key is a count of tokens, which is M over experts_per_token.",
        *warning_lines(list(dict.fromkeys(warnings))),
        *(line for layer in layers for line in _lookup_scores(layer, times[layer], picks[layer])),
        *_how_to_use(server, scope),
    ]
    return consumers.with_side_file(folder, files, consumers.SIDE_FILE.format(format, device), about)


def _layers(problems: Sequence[Problem], warnings: list[str]) -> dict[vllm.MoeLayer, Gemms]:
    """Sorts grouped problems into layers. A count of tokens that has only one of the GEMMs is left out."""
    by_weight: dict[_Weight, dict[int, Problem]] = {}
    for problem in problems:
        weight = (problem.experts, problem.experts_per_token, problem.N, problem.K)
        by_weight.setdefault(weight, {})[problem.tokens] = problem
    layers: dict[vllm.MoeLayer, Gemms] = {}
    for up, down in _pairs({weight: next(iter(own.values())) for weight, own in by_weight.items()}):
        layer, firsts, seconds = vllm.MoeLayer(down[0], down[3]), by_weight[up], by_weight[down]
        if layer in layers:
            raise InputError(f"two different layers would share the file for {layer}; {_ADVICE}")
        layers[layer] = {
            tokens: (firsts[tokens], seconds[tokens]) for tokens in sorted({*firsts} & {*seconds})
        }
        if not layers[layer]:
            raise InputError(f"the two GEMMs of {layer} were never timed at the same count of tokens")
        if lone := ", ".join(map(str, sorted({*firsts} ^ {*seconds}))):
            warnings.append(f"{layer} has no entry for {lone} tokens, where only one of its GEMMs was timed")
    return layers


def _pairs(examples: Mapping[_Weight, Problem]) -> Iterator[tuple[_Weight, _Weight]]:
    """Each layer's first and second GEMM: (N, K) is (2I, H) and then (H, I).

    Without a gate the first is (I, H). Then the sizes are symmetric, and only a name tells the second.
    """
    unpaired = dict(examples)
    for gated in (True, False):
        for down, problem in examples.items():
            up = (*down[:2], problem.K * (1 + gated), problem.N)
            if up != down and {up, down} <= set(unpaired) and (gated or problem.name.endswith("down")):
                del unpaired[up], unpaired[down]
                yield up, down
    for problem in unpaired.values():
        raise InputError(
            f"{shape_text(shape_of(problem))} lacks the other GEMM of its layer. A layer's (N, K) are "
            "(2I, H) and (H, I), or with no gate (I, H) and an (H, I) whose name ends in 'down'; " + _ADVICE
        )


@dataclass(frozen=True)
class _ConfigChooser:
    """Finds the fastest configs that a server can use at any count of tokens, since it has no fallback."""

    policy: FittedPolicy
    format: str
    cells: pd.DataFrame
    checks: RaggedChecks
    warnings: list[str]

    def picks(self, times: _LayerTimes) -> dict[int, Candidate]:
        refused = self._refused({shape_of(gemm) for pair in times.gemms.values() for gemm in pair})
        picks: dict[int, Candidate] = {}
        while tokens := next((each for each in times.gemms if each not in picks), 0):
            usable = (
                k for k in times.ranking(tokens) if k.config.key not in refused and self._fits_scales(k)
            )
            if (kernel := next(usable, None)) is None:
                depth = f", has a BLOCK_SIZE_K that divides {FP8_BLOCK}" * (self._scale_block is not None)
                raise InputError(
                    f"no config is right on both {' and '.join(map(str, times.gemms[tokens]))}{depth} and "
                    "ran at every count of tokens, as a lookup with no fallback needs"
                )
            if self._passes_nearby(kernel, times.gemms[tokens]):
                picks[tokens] = kernel
            else:
                refused.add(kernel.config.key)
                picks = {each: other for each, other in picks.items() if other != kernel}
        return dict(sorted(picks.items()))

    def _refused(self, shapes: Collection[Shape]) -> set[str]:
        """The keys of the configs that were tried on one of these shapes, and did not run."""
        failed = self.cells.loc[self.cells["status"] != Status.OK, ["config", *self.policy.scope.dims]]
        return {config for config, *shape in failed.to_numpy().tolist() if tuple(shape) in shapes}

    @property
    def _scale_block(self) -> int | None:
        return self.policy.scope.spec.b.block_k

    def _fits_scales(self, kernel: Candidate) -> bool:
        knobs = consumers.consumer_knobs(self.policy, self.format, kernel)
        return consumers.fits_scales(knobs, self._scale_block)

    def _passes_nearby(self, kernel: Candidate, gemms: Sequence[Problem]) -> bool:
        """Checks the kernel at the next odd count of tokens. Sweeps mostly have round ones."""
        for gemm in gemms:
            nearby = replace(gemm, M=((gemm.tokens + 1) | 1) * gemm.experts_per_token, routing=None)
            try:
                reason = self.checks.failure(kernel, nearby)
            except CannotCheckError as error:
                self.warnings.append(f"the configs were checked only at the swept counts of tokens: {error}")
                return True
            if reason:
                where = f"a check on {shape_text(shape_of(nearby))}"
                self.warnings.append(f"{kernel.name} is left out, because {where} failed: {reason}")
                return False
        return True


def _file_names(server: str, layer: vllm.MoeLayer, device: str, dtype: str, compiler: str) -> list[str]:
    """Where the server looks for a layer's file, below the folder that its environment variable names."""
    name = vllm.moe_file_name(server, layer, device, dtype)
    if server == "vllm":
        return [name]
    timed = re.search(r"triton (\d+\.\d+\.\d+)", compiler)
    folder = f"configs/triton_{(timed[1] if timed else _USUAL_TRITON).replace('.', '_')}"
    # SGLang has one name for a model with a scale for each tensor, and another for a scale for each channel.
    per_channel = [name.removesuffix(".json") + ",per_channel_quant=True.json"] * (dtype == "fp8")
    return [f"{folder}/{each}" for each in (name, *per_channel)]


def _lookup_scores(layer: vllm.MoeLayer, times: _LayerTimes, picks: Mapping[int, Candidate]) -> list[str]:
    """Efficiencies of summed times. A withheld entry shows what a count of tokens between two keys loses."""

    def summary(values: Sequence[float]) -> str:
        found = Efficiency.of(values, np.ones(len(values)))
        if found.mean is None:
            return "unknown"
        return (
            f"{found.mean:.1%} (worst {found.worst:.1%}) at {found.shapes} of {len(values)} counts of tokens"
        )

    own, withheld, shared = [], [], []
    for tokens, kernel in picks.items():
        others = [each for each in picks if each != tokens]
        own.append(times.efficiency(tokens, kernel))
        withheld.append(times.efficiency(tokens, picks[vllm.nearest(others, tokens)]) if others else np.nan)
        shared.append(np.nanmin(times.each_us(tokens), axis=1).sum() / times.summed_us(tokens, kernel))
    return [
        f"{layer}: efficiency under the nearest-tokens lookup",
        f"  on the measured counts of tokens (not held out): {summary(own)}",
        f"  with each count's own entry withheld: {summary(withheld)}",
        f"  against a config of its own for each GEMM: {summary(shared)}",
    ]


def _how_to_use(server: str, scope: Scope) -> list[str]:
    if server == "sglang":
        return [
            "To use them, set SGLANG_MOE_CONFIG_DIR to this folder. It replaces all of SGLang's own files.",
            "SGLang runs this kernel with --moe-runner-backend triton, "
            "and then logs 'Using MoE kernel config from'.",
        ]
    return [
        "To use them, set VLLM_TUNED_CONFIG_FOLDER to this folder.",
        "vLLM runs this kernel with --moe-backend triton, and then logs 'Using configuration from'.",
        *["If vLLM ships a file for this layer that ends in _down, it may use that for the second GEMM."]
        * (scope.dtype == "fp8_block"),
        *consumers.device_name_caveat(server, scope),
    ]
