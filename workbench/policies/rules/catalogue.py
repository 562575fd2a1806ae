"""Finding a legal kernel that has the knobs which a rule asks for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from workbench.families.base import Family
from workbench.families.spaces import check_knobs, default_preset, expand, load_space, presets
from workbench.families.user.family import UserFamily
from workbench.model.architecture import Architecture, architecture_or_relative
from workbench.model.config import Config, SearchSpace
from workbench.model.constraints import datatype_violation
from workbench.model.errors import InputError, unknown
from workbench.model.problem import Problem
from workbench.model.spec import GemmSpec
from workbench.policies.candidate import TILE_KNOBS, VENDOR, Candidate, Shape, shape_of
from workbench.policies.kernel_files import aliases_of, rejections
from workbench.policies.policy import Decision, Scope
from workbench.policies.rules import vllm
from workbench.policies.rules.tile_rules import DISPATCHER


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
