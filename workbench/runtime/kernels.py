"""From a policy and a problem to a built kernel on one device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch

from workbench.families.base import Artifact, DrivenFamily, Family
from workbench.families.registry import (
    FAMILY_NAMES,
    FamilySource,
    builtin_version,
    default_family,
    load_family,
)
from workbench.families.user.family import UserFamily
from workbench.model.architecture import CPU, Architecture, Device
from workbench.model.config import Config
from workbench.model.constraints import datatype_violation
from workbench.model.errors import ToolchainError, one_line
from workbench.model.problem import Problem
from workbench.model.reading import MODES
from workbench.model.spec import GemmSpec
from workbench.policies.candidate import CHECKED, VENDOR, Candidate, shape_of
from workbench.policies.fitted import FittedPolicy, outdated_notes
from workbench.policies.kernel_files import cached_family, caveats
from workbench.policies.loading import BUNDLED, PolicySource, bundled_policy, read_unbound
from workbench.policies.policy import Policy, Scope, picked_kernels, warn
from workbench.policies.policy_set import fitted_in, kinds_text, policy_for_kind
from workbench.policies.rules.catalogue import Catalogue, family_rejection
from workbench.policies.rules.rules import RulePolicy, TileRule, bind
from workbench.runtime.first_use import first_use_failure
from workbench.toolchains.cache import CompileError
from workbench.toolchains.devices import architecture_of, cpu_device, describe_gpu, rocm_of

_KEPT = 256
"""How many policies and families are cached."""
warn_once = cache(warn)


@dataclass(frozen=True)
class Built:
    family: Family
    artifact: Artifact


_built: dict[tuple[Family, Config, str, GemmSpec], Built | None] = {}


def picked_kernel(
    source: PolicySource | None, family: FamilySource | None, problem: Problem, where: Any
) -> Built | None:
    """Builds the policy's pick. None means PyTorch, with a warning unless the policy itself chose that."""
    policy = policy_on(source, family, problem.spec, where)  # type: ignore[arg-type]
    if policy is None:
        return None
    if (kernel := picked_kernels(policy, [problem])[0]) == VENDOR:
        if isinstance(policy, FittedPolicy) and policy.scope.covers(problem):
            for sentence in caveats(policy.selector.rank(shape_of(problem))[0]):
                warn_once(f"{sentence}. PyTorch does the other shapes")
        return None
    if (code := family_of(policy, kernel.family, family)) is None:
        return None
    device, arch = describe(where)
    built = build_if_legal(code, kernel.config, problem, arch)
    if built is None or not isinstance(code, UserFamily) or _was_checked(policy, kernel, code, arch):
        return built
    if reason := first_use_failure(code, built.artifact.config, problem, device, arch):
        warn_once(f"{kernel.name} {reason}, so PyTorch does that")
        return None
    return built


def _was_checked(policy: Policy, kernel: Candidate, code: UserFamily, arch: Architecture) -> bool:
    """Whether a fit has checked this version of a kernel file for the shapes that it is picked for."""
    if not isinstance(policy, FittedPolicy) or policy.scope.arch != arch.name:
        return False
    swept = [source.source_hash for source in policy.sources if source.family == code.name]
    if kernel.rules_from == CHECKED:
        return code.has_source(swept[-1])
    return kernel.only is not None and all(map(code.has_source, swept))


def legal_config(family: Family, config: Config, problem: Problem, arch: Architecture) -> Config | None:
    """The config with today's knobs, if the family's present rules allow it on this problem."""
    spec = family.spec(problem)
    if datatype_violation(problem) or family.reject_spec(arch, spec):
        return None
    if (complete := family.with_new_knobs(config, arch, spec.dtype)) is None:
        warn_once(f"{family.name} has other knobs on {arch.name} than {config.key}, so PyTorch does its part")
        return None
    return None if family_rejection(family, complete, problem, arch) else complete


def is_built(family: Family, config: Config, arch: Architecture, spec: GemmSpec) -> bool:
    return (family, config, arch.name, spec) in _built


def build_if_legal(family: Family, config: Config, problem: Problem, arch: Architecture) -> Built | None:
    """Builds a kernel if the family's present rules allow it, whatever the policy file recorded."""
    if (complete := legal_config(family, config, problem, arch)) is None:
        return None
    config, spec = complete, family.spec(problem)
    if (key := (family, config, arch.name, spec)) not in _built:
        try:
            _built[key] = Built(family, family.build(config, arch, spec))
        except (ToolchainError, CompileError) as error:
            name = family.kernel_name(config, spec)
            warn(f"{name} cannot be built, so PyTorch does its part: {one_line(error, 300)}")
            _built[key] = None
    return _built[key]


@cache
def describe(where: Any) -> tuple[Device, Architecture]:
    if where.type == "cpu":
        return cpu_device(), CPU
    device = describe_gpu(torch.cuda.get_device_properties(where), where.index, rocm_of(torch.version))
    return device, architecture_of(device)


@lru_cache(_KEPT)
def policy_on(source: Any, family: FamilySource | None, spec: GemmSpec, where: Any) -> Policy | None:
    """Loads a policy for one kind of GEMM on one device, and warns if it does not suit them."""
    device, arch = describe(where)
    scope = Scope(device.name, arch.name, device.cu_count, MODES[0], spec)
    policy = (
        bundled_policy(spec, arch.name, device.name) if source in (None, BUNDLED) else read_unbound(source)
    )
    if policy is None:
        warn_once(f"no bundled policy covers {scope.what} on {scope.where}, so PyTorch does it; fit one")
    elif fitted_in(policy):
        if (own := policy_for_kind(policy, spec)) is None:
            warn_once(f"{policy.name} covers {kinds_text(policy)}, not {scope.what}, so PyTorch does that")
        elif foreign := own.scope.foreign(scope):
            warn_once(f"{policy.name} {foreign}")
        for note in outdated_notes(own) if own else ():
            warn_once(note)
        return own
    elif isinstance(policy, RulePolicy):
        families = policy.catalogue.families
        if family is not None:
            families = {_family(family).name: _family(family)}
        elif not families and isinstance(policy.rule, TileRule) and arch is not CPU:
            families = bind(policy, None, arch.name, spec.dtype).catalogue.families
        if not families:
            families = {(default := default_family(arch)).name: default}
        policy = policy.over(Catalogue(scope, families))
    return policy


def family_of(policy: Policy, name: str, given: FamilySource | None) -> Family | None:
    """The family that builds and launches a pick. None, with a warning, if this process cannot."""
    code = _find_family(policy, name, given)
    if code is None or isinstance(code, DrivenFamily):
        warn_once(f"{name} cannot be launched from here, so PyTorch does its part of {policy.name}")
        return None
    return code


def _find_family(policy: Policy, name: str, given: FamilySource | None) -> Family | None:
    """The family that builds a pick. Of a kernel file, that is the version that was swept last.

    A built-in family serves even if its source has changed since the fit.
    """
    if isinstance(policy, RulePolicy):
        return policy.catalogue.families.get(name)
    assert isinstance(policy, FittedPolicy)
    source = next(source for source in reversed(policy.sources) if source.family == name)
    if given is not None and (family := _family(given)).name == name:
        if name not in FAMILY_NAMES and not family.has_source(source.source_hash):
            warn_once(
                f"{name} has changed since {policy.name} was fitted, so each new shape is checked first"
            )
        return family
    if name in FAMILY_NAMES and source.origin != "imported":
        swept = _builtin_version(name, source.source_hash)  # A folder's, if that is what was swept.
        return _family(name) if swept.sources == _family(name).sources else swept
    return _cached_family(name, source.source_hash)


_family: Callable[[Any], Family] = lru_cache(_KEPT)(load_family)
_builtin_version = lru_cache(_KEPT)(builtin_version)
_cached_family = lru_cache(_KEPT)(cached_family)
