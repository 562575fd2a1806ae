"""Policies that nobody fitted. A rule asks for knobs, and a catalogue finds the kernel that has them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.families.base import Family
from workbench.families.registry import FamilySource, families_for, load_family, usable_architecture
from workbench.families.spaces import check_knobs, default_preset, expand, load_space, presets
from workbench.families.user.family import UserFamily
from workbench.model.architecture import CPU, Architecture, architecture_or_relative
from workbench.model.config import Config, SearchSpace
from workbench.model.constraints import datatype_violation
from workbench.model.errors import InputError, one_line, unknown
from workbench.model.problem import Problem
from workbench.model.reading import MODES
from workbench.model.spec import GemmSpec
from workbench.policies.candidate import TILE_KNOBS, VENDOR, Candidate, Shape, shape_of, shape_text
from workbench.policies.kernel_files import aliases_of, rejections
from workbench.policies.policy import Decision, Policy, Scope
from workbench.policies.rules import aiter_triton, vllm
from workbench.policies.rules.tile_rules import DISPATCHER, Profile, profile_for
from workbench.toolchains.devices import local_architecture


@dataclass(frozen=True)
class KernelRequest:
    """What a rule asks for. With neither knobs nor a name, that is the vendor's library."""

    why: str
    knobs: Config | None = None
    name: str | None = None
    preset: str | None = None
    """Set when only a tile is asked for: the preset that gives the other knobs. `tile_k` is then optional."""
    optional: tuple[str, ...] = ()
    """Knobs, by their shared names, that a kernel need not have to be the one asked for."""


def tile_request(tile: Shape, why: str) -> KernelRequest:
    return KernelRequest(why, Config(dict(zip(TILE_KNOBS, tile, strict=True))), preset=DISPATCHER)


@dataclass(eq=False)
class Catalogue:
    """The kernels that a rule can pick: those that were measured, and any that `families` can build."""

    scope: Scope
    families: Mapping[str, Family] = field(default_factory=dict)
    measured: Sequence[Candidate] = ()
    barred: Sequence[Candidate] = ()
    routed: Mapping[Shape, Problem] = field(default_factory=dict)
    """The problem behind each grouped shape. A shape lacks the experts of a token, which a rule may read."""
    _found: dict[tuple[object, ...], Candidate | str] = field(default_factory=dict)

    def problem(self, shape: Shape, weight: float = 1.0) -> Problem:
        return self.scope.problem(shape, weight, self.routed.get(shape))

    def resolve(self, requests: Sequence[tuple[Problem, KernelRequest]]) -> list[Decision]:
        """For each request, a legal kernel with those knobs, or else the vendor's library."""
        found = [self._kernel(problem, request) for problem, request in requests]
        cells = {i: (requests[i][0], each) for i, each in enumerate(found) if isinstance(each, Candidate)}
        for i, reason in zip(cells, self.rejections(list(cells.values())), strict=True):
            found[i] = f"{cells[i][1].name} is refused: {reason}" if reason else found[i]
        return [
            Decision(kernel, request.why)
            if isinstance(kernel, Candidate)
            else Decision(VENDOR, f"{request.why}; but {kernel}")
            for kernel, (_, request) in zip(found, requests, strict=True)
        ]

    def rejections(self, cells: Sequence[tuple[Problem, Candidate]]) -> list[str | None]:
        """Why each kernel must not run on its problem, or None."""
        reasons = [self._rejection(*cell) for cell in cells]
        for name, family in self.families.items():
            if isinstance(family, UserFamily):
                asked = [i for i, (_, kernel) in enumerate(cells) if kernel.family == name and not reasons[i]]
                answers = rejections(family, [(cells[i][0], cells[i][1].config) for i in asked])
                for i, reason in zip(asked, answers, strict=True):
                    reasons[i] = reason
        return reasons

    def _rejection(self, problem: Problem, kernel: Candidate) -> str | None:
        if kernel == VENDOR:
            return None
        if kernel in self.barred:
            return "it was wrong, or failed, on some shape"
        family, arch = self.families.get(kernel.family), architecture_or_relative(self.scope.arch)
        if family is None or (kernel.rules_from == "readings" and not isinstance(family, UserFamily)):
            return None if kernel.admits(shape_of(problem)) else "it is not known to be legal on this shape"
        never = "it did not run on this shape" if shape_of(problem) in kernel.never else None
        return family_rejection(family, kernel.config, problem, arch) or never

    def _kernel(self, problem: Problem, request: KernelRequest) -> Candidate | str:
        """The kernel that a request asks for, or the reason why there is none."""
        if request.knobs is None and request.name is None:
            return VENDOR
        key = (
            request.knobs,
            request.name,
            request.preset,
            request.optional,
            *(f.spec(problem) for f in self.families.values()),
        )
        if key not in self._found:
            self._found[key] = self._search(problem, request)
        return self._found[key]

    def _search(self, problem: Problem, request: KernelRequest) -> Candidate | str:
        """Ignores timings, so that a rule that leaves knobs open is not credited with their best values."""
        offers = [
            offer for family in self.families.values() for offer in self._offers(family, problem, request)
        ]
        measured = {
            kernel: kernel for kernel in (*self.measured, *self.barred) if self._matches(kernel, request)
        }
        offered = [offer for offer in offers if isinstance(offer, Candidate)]
        ranked = [*(measured[kernel] for kernel in offered if kernel in measured), *measured, *offered]
        if ranked or offers:
            return (ranked or offers)[0]
        if self.families and request.knobs is not None:
            family, arch = next(iter(self.families.values())), architecture_or_relative(self.scope.arch)
            knobs = [knob.name for knob in family.knobs(arch, self.scope.dtype)]
            stray = next(
                name for name in self._shared_names(request, family.name, knobs) if name not in knobs
            )
            advice = "; a kernel file can map it to its own with ALIASES" * bool(request.preset)
            raise InputError(f"{unknown(f'knob of {family.name}', stray, knobs)}{advice}")
        if request.knobs is None and (self.families or self.measured):
            raise InputError(f"{request.why}, and no kernel here has that name; return its knobs instead")
        knobs_text = "_".join(f"{knob}={value}" for knob, value in (request.knobs or {}).items())
        return Candidate("", request.knobs or Config(name=request.name), request.name or knobs_text)

    def _matches(self, kernel: Candidate, request: KernelRequest) -> bool:
        if request.knobs is None:
            return kernel.name == request.name
        wanted = self._shared_names(request, kernel.family, list(kernel.config))
        return all(knob in kernel.config and kernel.config[knob] == value for knob, value in wanted.items())

    def _shared_names(self, request: KernelRequest, family: str, knobs: Sequence[str]) -> Config:
        """The request's knobs, with vLLM's names and a kernel file's aliases replaced by the shared ones."""
        shared = vllm.KNOBS | {"NUM_KSPLIT": "split_k"}
        shared |= {alias: knob for knob, alias in aliases_of(self.families.get(family)).items()}
        wanted = {
            name if name in knobs else shared.get(name, name): v for name, v in (request.knobs or {}).items()
        }
        optional = {*request.optional, *["tile_k"] * bool(request.preset)}
        return Config({k: v for k, v in wanted.items() if k in knobs or k not in optional})

    def _offers(self, family: Family, problem: Problem, request: KernelRequest) -> Iterator[Candidate | str]:
        """A family's kernels that match, those of its presets first, and its reasons for rejecting others."""
        arch, spec = architecture_or_relative(self.scope.arch), family.spec(problem)
        if reason := family.reject_spec(arch, spec):
            yield reason
            return
        knobs = family.knobs(arch, spec.dtype)
        wanted = self._shared_names(request, family.name, [knob.name for knob in knobs])
        if not set(wanted) <= {knob.name for knob in knobs}:
            return
        override = SearchSpace(({knob: (value,) for knob, value in wanted.items()},))
        check_knobs(override, knobs)
        default = default_preset(family.name, spec.dtype, spec.layout, spec.grouped, arch)
        paths = filter(None, [presets(family.name).get(request.preset or ""), default])
        listed = (
            pair for space in (*map(load_space, paths), None) for pair in expand(family, space, arch, spec)
        )
        kernels = (_candidate(family, config, spec) for config, reason in listed if reason is None)
        yield from (kernel for kernel in kernels if self._matches(kernel, request))
        for config, reason in expand(family, override, arch, spec) if request.knobs is not None else ():
            yield (
                _candidate(family, config, spec) if reason is None else f"{family.name} rejects it: {reason}"
            )


def family_rejection(family: Family, config: Config, problem: Problem, arch: Architecture) -> str | None:
    """Why a family's rules forbid this config on this problem, or None."""
    spec = family.spec(problem)
    reason = (
        datatype_violation(problem) or family.reject_spec(arch, spec) or family.reject(config, arch, spec)
    )
    rules = () if reason else family.constraints(config, arch, spec)
    return next(filter(None, (rule.violation(problem) for rule in rules)), reason)


def _candidate(family: Family, config: Config, spec: GemmSpec) -> Candidate:
    return Candidate(family.name, config, family.kernel_name(config, spec))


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
    def moe_layers(self) -> list[vllm.Layer]:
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
    by_layer: Mapping[vllm.Layer, vllm.Entries]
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
