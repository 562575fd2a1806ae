"""Policies that nobody fitted. A rule asks for knobs, and a catalogue finds the kernel that has them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.families.base import Family
from workbench.families.registry import FamilySource, families_for, load_family, usable_architecture
from workbench.families.spaces import presets
from workbench.model.architecture import CPU, Architecture, architecture_or_relative
from workbench.model.config import Config
from workbench.model.errors import InputError, one_line
from workbench.model.problem import Problem
from workbench.model.reading import MODES
from workbench.policies.candidate import VENDOR, shape_of, shape_text
from workbench.policies.policy import Decision, Policy, Scope
from workbench.policies.rules import aiter_triton, vllm
from workbench.policies.rules.catalogue import Catalogue, KernelRequest, tile_request
from workbench.policies.rules.tile_rules import DISPATCHER, Profile, profile_for
from workbench.toolchains.devices import local_architecture

Rule = Callable[[Problem, Scope], KernelRequest]


@dataclass(repr=False, eq=False)
class RulePolicy(Policy):
    """A rule, bound to the catalogue of kernels that it picks from."""

    name: str
    rule: Rule
    catalogue: Catalogue = field(default_factory=lambda: _catalogue(CPU, "fp32", None))

    def over(self, catalogue: Catalogue) -> "RulePolicy":
        return replace(self, catalogue=catalogue)

    @property
    def dense_layers(self) -> list[tuple[int, int]]:
        """The N and K in the names of another tool's config files."""
        by_weight = self.rule.by_weight if isinstance(self.rule, VllmRule | AiterRule) else {}
        return [weight for weight in by_weight if weight]

    @property
    def moe_layers(self) -> list[vllm.MoeLayer]:
        return list(self.rule.by_layer) if isinstance(self.rule, VllmMoeRule) else []

    def _choose(self, problems: Sequence[Problem]) -> list[Decision]:
        scope = self.catalogue.scope
        typed = [problem if problem.dtype else problem.with_dtype(scope.dtype) for problem in problems]
        return self.catalogue.resolve([(problem, self.rule(problem, scope)) for problem in typed])

    def __repr__(self) -> str:
        return str(self.rule)


class VendorRule:
    def __call__(self, problem: Problem, scope: Scope) -> KernelRequest:
        return KernelRequest("this policy always takes the vendor's library")

    def __str__(self) -> str:
        return "Always the vendor's library"


class TileRule:
    def __init__(self, profile: Profile | None, cu_count: int | None) -> None:
        """With no profile, each architecture gets its own."""
        self.profile, self.cu_count = profile, cu_count
        self._by_arch: dict[str, Profile] = {}

    def __call__(self, problem: Problem, scope: Scope) -> KernelRequest:
        if scope.arch not in self._by_arch:
            self._by_arch[scope.arch] = self.profile or profile_for(scope.arch)
        tile, why = self._by_arch[scope.arch].tile(shape_of(problem), self.cu_count)
        return tile_request(tile, why)

    def __str__(self) -> str:
        scaled = f"With grid sizes scaled to {self.cu_count} CUs: " if self.cu_count else ""
        return scaled + str(self.profile or "the tile rule of the device's architecture")


@dataclass(frozen=True)
class VllmRule:
    by_weight: Mapping[tuple[int, int] | None, vllm.Entries]
    """The entries for each (N, K). The key None is for a file whose name has no sizes, and serves all."""
    dtype: str = "fp8_block"

    def __call__(self, problem: Problem, scope: Scope) -> KernelRequest:
        if features := problem.spec.features:
            return KernelRequest(f"a vLLM config covers no {' and no '.join(features.values())}")
        entries = self.by_weight.get((problem.N, problem.K), self.by_weight.get(None))
        if entries is None:
            return KernelRequest(f"no vLLM config is for N={problem.N}, K={problem.K}")
        key = vllm.nearest(entries, problem.M)
        return KernelRequest(f"the config's nearest M is {key}", Config(entries[key]))

    def __str__(self) -> str:
        weights = (shape_text(weight) if weight else "any" for weight in self.by_weight)
        return f"vLLM configs, by nearest M, for N x K of {', '.join(weights)}"


@dataclass(frozen=True)
class VllmMoeRule:
    by_layer: Mapping[vllm.MoeLayer, vllm.Entries]
    dtype: str

    def __call__(self, problem: Problem, scope: Scope) -> KernelRequest:
        """A shape without experts stands for a layer's tokens, if there is only one layer to choose from."""
        if features := [phrase for option, phrase in problem.spec.features.items() if option != "experts"]:
            return KernelRequest(f"a vLLM config covers no {' and no '.join(features)}")
        only = problem.experts == 1 and len(self.by_layer) == 1
        entries = next((each for layer, each in self.by_layer.items() if only or layer.has(problem)), None)
        if entries is None:
            return KernelRequest(
                f"no vLLM config is for {problem.experts} experts of {problem.N}x{problem.K}"
            )
        key = vllm.nearest(entries, problem.tokens)
        # vLLM overwrites a config's SPLIT_K with 1.
        return KernelRequest(
            f"the config's nearest count of tokens is {key}", Config(entries[key]), optional=("SPLIT_K",)
        )

    def __str__(self) -> str:
        layers = map(str, self.by_layer)
        return f"vLLM's mixture-of-experts configs, by the nearest count of tokens, for {'; '.join(layers)}"


@dataclass(frozen=True)
class AiterRule:
    by_weight: Mapping[tuple[int, int] | None, aiter_triton.Table]
    """The table for each (N, K). The key None is for the default file."""
    dtype: str

    def __call__(self, problem: Problem, scope: Scope) -> KernelRequest:
        if features := problem.spec.features:
            return KernelRequest(f"an AITER config covers no {' and no '.join(features.values())}")
        default = self.by_weight.get(None)
        if (table := self.by_weight.get((problem.N, problem.K), default)) is None:
            return KernelRequest(f"no AITER config is for N={problem.N}, K={problem.K}")
        entries = (default.entries if default and table.falls_back else {}) | table.entries
        if (key := aiter_triton.lookup(entries, problem.M, table.bounds)) is None:
            return KernelRequest(f"the AITER config has no entry for M={problem.M}")
        optional = ("cache_modifier", *["split_k"] * (entries[key].get("NUM_KSPLIT") == 1))
        return KernelRequest(f"M falls under the config's {key}", Config(entries[key]), optional=optional)

    def __str__(self) -> str:
        weights = (shape_text(weight) if weight else "any" for weight in self.by_weight)
        return f"AITER's Triton configs, by bounds on M, for N x K of {', '.join(weights)}"


class FunctionRule:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        required = sum(p.default is p.empty for p in positional)
        self._arity = 3 if any(p.kind is p.VAR_POSITIONAL for p in parameters) else required
        if self._arity not in (1, 2, 3, 4):
            raise InputError(
                f"policy {name} must take (m, n, k), (m, n, k, batch), (problem) or (problem, device)"
            )

    def __call__(self, problem: Problem, scope: Scope) -> KernelRequest:
        sizes = (problem.M, problem.N, problem.K, problem.batch)
        arguments = (sizes if self._arity >= 3 else (problem, scope))[: self._arity]
        try:
            answer = self._function(*arguments)
        except (Exception, SystemExit) as error:
            cause = one_line(f"{type(error).__name__}: {error}")
            raise InputError(f"policy {self._name} failed on {problem}: {cause}") from None
        why = f"{self._name} returned {one_line(repr(answer), 200)}"
        match answer:
            case None | VENDOR.name:
                return KernelRequest(why)
            case str():
                return KernelRequest(why, name=answer)
            case (str() as name, Mapping() as knobs):  # As an exported `select` answers.
                return KernelRequest(why, self._config(knobs, why), name)
            case Mapping():
                return KernelRequest(why, self._config(answer, why))
            case (_, _, _) if all(hasattr(size, "__index__") for size in answer):
                return tile_request(tuple(map(int, answer)), why)
        raise InputError(f"{why}; accepted: a map of knobs, a tile (m, n, k), a kernel's name, or None")

    def _config(self, knobs: Mapping[Any, Any], why: str) -> Config:
        plain = {str(k): v.item() if getattr(v, "ndim", None) == 0 else v for k, v in knobs.items()}
        if not all(value is None or isinstance(value, int | float | str) for value in plain.values()):
            raise InputError(f"{why}; a knob's value is a number, text, True, False or None")
        return Config(plain)

    def __str__(self) -> str:
        return f"The Python function {self._name}"


def bind(policy: RulePolicy, source: FamilySource | None, arch: str | None, dtype: str | None) -> RulePolicy:
    """Gives a rule the family, architecture and datatype to pick for, with defaults for those left out."""
    rule, family = policy.rule, None if source is None else load_family(source)
    home = (
        architecture_or_relative(rule.profile.name) if isinstance(rule, TileRule) and rule.profile else None
    )
    if arch is not None:
        target = local_architecture(arch)
    elif family is not None and family.kind == "cpu":
        target = CPU
    elif home and (family is None or family.dtypes(home)):
        target = home
    else:
        target = usable_architecture() if family or isinstance(rule, TileRule) else CPU
    if family is None and isinstance(rule, TileRule):
        family = next((each for each in families_for(target) if DISPATCHER in presets(each.name)), None)
    if family is None:
        named = dtype or (rule.dtype if isinstance(rule, VllmRule | VllmMoeRule | AiterRule) else "bf16")
    elif family.dtypes(target):
        named = family.dtype_named(dtype) if dtype else family.dtypes(target)[0]
    else:
        raise InputError(f"{family.name} cannot target {target.name}; give the architecture to pick for")
    return policy.over(_catalogue(target, named, family))


def _catalogue(arch: Architecture, dtype: str, family: Family | None) -> Catalogue:
    scope = Scope.of(Problem(1, 1, 1, dtype), "", arch.name, arch.cu_count or 1, MODES[0])
    return Catalogue(scope, {family.name: family} if family else {})
