"""Choosing what a sweep runs, and where: its families, its architecture and its devices."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from workbench.families import registry
from workbench.families.base import Family
from workbench.families.registry import FamilySource, builtin_family, families_for
from workbench.model.architecture import CPU, Architecture, Device, architectures, canonical_name
from workbench.model.errors import InputError, ToolchainError
from workbench.model.problem import Problem
from workbench.sweeps.hosts import (
    DeviceChoice,
    DeviceSet,
    Hosts,
    open_hosts,
)
from workbench.toolchains import devices as local

_INTERPRETER_IS_SET = "TRITON_INTERPRET is set. "
_INTERPRETED = "The kernels are checked in Triton's interpreter, which is slow, and nothing is timed."


@dataclass(frozen=True)
class Target:
    families: tuple[Family, ...]
    arch: Architecture
    device: Device | None
    """The first, if there are several. None where the kernels can only be compiled, or interpreted."""
    note: str = ""
    """What the user should know about a choice that was made for them."""
    device_set: DeviceSet | None = None
    """Set by `devices=` or a cluster. Otherwise no compiler is needed until `Plan.device_set` is called."""

    @property
    def interpreted(self) -> bool:
        return any(family.interpreted for family in self.families)

    @property
    def devices(self) -> list[Device]:
        """Its devices of `arch`."""
        slots = self.device_set.slots if self.device_set else ()
        return list(filter(None, [slot.device for slot in slots if slot.arch == self.arch] or [self.device]))

    def by_architecture(self) -> list["Target"]:
        """Itself, and a target for each further architecture among its devices."""
        targets = {self.arch: self}
        for slot in self.device_set.slots if self.device_set else ():
            targets.setdefault(slot.arch, replace(self, arch=slot.arch, device=slot.device))
        return list(targets.values())


def choose_target(
    family: FamilySource | Sequence[FamilySource] | None,
    arch: str | None,
    compile_only: bool,
    *,
    devices: DeviceChoice | None = None,
    client: object = None,
    problems: Sequence[Problem] = (),
    dtype: str | None = None,
    may_interpret: bool = False,
) -> Target:
    """The arguments are those of `sweep`. `problems` and `dtype` serve only to choose a default family.

    Without `may_interpret`, as for a gate, a missing GPU is an error, and not a reason for an interpreter.
    """
    hosts = open_hosts(devices, client)
    listed: Sequence[Any] = family if isinstance(family, list | tuple) else [family] * (family is not None)
    families = [
        registry.load_family(source, partial(hosts.describe, arch=arch)) for source in dict.fromkeys(listed)
    ]
    names = [family.name for family in families]
    if twice := [name for name in names if names.count(name) > 1]:
        advice = (
            "sweep them one at a time" if twice[0] in registry.FAMILY_NAMES else "rename one of the files"
        )
        raise InputError(f"two families are called {twice[0]}; {advice}")

    why = None if compile_only else _why_interpret(families, arch, hosts)
    if why == _INTERPRETER_IS_SET and not may_interpret:
        raise ToolchainError(f"{why}Unset it to run {', '.join(names)} on the GPU.")
    if why is not None and may_interpret:
        families = [each.for_interpreting() for each in families]
        workers = hosts.device_set(families, [CPU], compile_only=True) if hosts.cluster else None
        return Target(tuple(families), CPU, None, f"{why}{_INTERPRETED}", workers)

    note = ""
    if arch is not None:
        chosen = local.local_architecture(arch, lambda: hosts.gpus)
    elif families:
        chosen = _architecture_for(
            families, compile_only, hosts, needs_device=not (compile_only or may_interpret)
        )
    else:
        chosen, note = default_architecture(hosts)
    families = families or [_family_for(problems, dtype, chosen, hosts)]
    for each in families:
        if not each.dtypes(chosen):
            targets = ", ".join(candidate.name for candidate in _targets([each]))
            raise InputError(
                f"family {each.name} cannot target {chosen.name}; accepted architectures: {targets}"
            )

    target = Target(tuple(families), chosen, None)
    if not compile_only:
        timed = replace(target, families=tuple(each.for_timing() for each in families))
        target = _with_devices(timed, hosts, mixed=not arch)
    if target.device is None:
        families = [each.for_compiling() for each in families]
        target = replace(target, families=tuple(families))
    if target.device is None and hosts.cluster is not None:
        target = replace(target, device_set=hosts.device_set(families, [chosen], compile_only=True))
    if target.device is None and not compile_only:
        note = f"No {chosen.name} device is {hosts.where}, so the kernels are compiled and not run."
    caveats = [each.arch.caveat for each in target.by_architecture()]
    return replace(target, note=" ".join(filter(None, [note, *caveats, *hosts.notes])))


def _why_interpret(families: Sequence[Family], arch: str | None, hosts: Hosts) -> str | None:
    """Why these GPU families are checked in an interpreter: "" if `arch` says so, None if they are not."""
    if not families or not all(family.for_interpreting().interpreted for family in families):
        return None
    named = None if arch is None else canonical_name(arch)
    if named == CPU.name:
        return ""
    if not (gpus := hosts.gpus.devices):
        return None if named else f"There is no GPU {hosts.where}: {hosts.gpus.why_none}. "
    would_run = named in (None, *(gpu.arch for gpu in gpus))
    return _INTERPRETER_IS_SET if would_run and os.environ.get("TRITON_INTERPRET") == "1" else None


def default_architecture(hosts: Hosts | None = None) -> tuple[Architecture, str]:
    """That of the first GPU for which some family can be built. Otherwise the CPU's, with a note of why."""
    hosts = hosts or Hosts()
    why: str | None = hosts.gpus.why_none
    for arch in hosts.gpu_architectures:
        why = f"no family has {arch.name}"
        if families_for(arch) and not (why := hosts.call(arch, _local_default, arch, {})[1]):
            return arch, ""
    return CPU, f"Running on the CPU: {why}."


def _family_for(problems: Sequence[Problem], dtype: str | None, arch: Architecture, hosts: Hosts) -> Family:
    """The default family: the one that refuses fewest of the problems.

    The refusal of a plain GEMM, one with no option such as `batch`, counts only if the family takes nothing.
    """
    refusals: dict[str, list[str]] = {}
    for family in families_for(arch):
        with suppress(InputError):  # The plan refuses an unknown dtype, and lists those that the family has.
            default = family.dtype_named(dtype) if dtype else family.dtypes(arch)[0]
            specs = {(p if p.dtype and not dtype else p.with_dtype(default)).spec for p in problems}
            reasons = {spec: why for spec in specs if (why := family.reject_spec(arch, spec))}
            takes_nothing = len(reasons) == len(specs)
            refusals[family.name] = sorted(
                why for spec, why in reasons.items() if spec.features or takes_nothing
            )
    name, _ = hosts.call(arch, _local_default, arch, {name: len(own) for name, own in refusals.items()})
    if len(preferred := next(iter(refusals.values()), [])) > len(refusals.get(name, [])):
        hosts.notes.append(f"Using the family {name}, because {preferred[0]}.")
    return builtin_family(name)


def _local_default(arch: Architecture, demerits: Mapping[str, int]) -> tuple[str, str | None]:
    """The name of this machine's default family, and what it lacks here to be built, if anything."""
    family = registry.default_family(arch, demerits)
    return family.name, registry.missing_toolchain(family, arch)


def _with_devices(target: Target, hosts: Hosts, mixed: bool) -> Target:
    """Finds the devices to run on. With `mixed`, those of any architecture that the families can target."""
    families, arch = target.families, target.arch
    if not hosts.several:
        alike = (
            [local.cpu_device()] if arch == CPU else [d for d in hosts.gpus.devices if d.arch == arch.name]
        )
        return replace(target, device=alike[0] if alike else None)
    present = hosts.gpu_architectures
    others = [each for each in present if mixed and each.kind == arch.kind and _can_run(families, each)]
    archs = list(dict.fromkeys([arch, *others]))
    if unused := [each.name for each in present if each not in archs]:
        names = ", ".join(family.name for family in families)
        if hosts.indices is not None and (hosts.cluster is None or arch not in present):
            raise InputError(
                f"devices names a GPU of {unused[0]}, but this sweep runs {names} on {arch.name}"
            )
        if mixed and arch != CPU:
            hosts.notes.append(f"Not using the GPUs of {', '.join(unused)}, which cannot run {names}.")
    if arch != CPU and arch not in present:
        return target
    device_set = hosts.device_set(families, archs, compile_only=False)
    return Target(families, device_set.slots[0].arch, device_set.slots[0].device, device_set=device_set)


def _architecture_for(
    families: Sequence[Family], compile_only: bool, hosts: Hosts, needs_device: bool
) -> Architecture:
    kinds = {family.kind for family in families} - {"any"}
    if not kinds:
        return default_architecture(hosts)[0]
    if kinds == {"cpu"}:
        return CPU
    names, targets = ", ".join(family.name for family in families), _targets(families)
    if not targets:
        raise InputError(f"the families {names} have no architecture in common; sweep them one at a time")
    if compile_only and len(targets) == 1:
        return targets[0]
    for arch in hosts.gpu_architectures:
        if _can_run(families, arch):
            return arch
    why = hosts.gpus.why_none or f"it has {', '.join(arch.name for arch in hosts.gpu_architectures)}"
    accepted = ", ".join(arch.name for arch in targets)
    advice = (
        f"; to go on without one, give an architecture: {accepted}"
        if families[0].for_compiling().builds_ahead and not needs_device
        else ""
    )
    raise ToolchainError(f"no GPU {hosts.where} can run {names} ({why}){advice}")


def _targets(families: Sequence[Family]) -> list[Architecture]:
    return [arch for arch in architectures().values() if _can_run(families, arch)]


def _can_run(families: Sequence[Family], arch: Architecture) -> bool:
    return all(family.dtypes(arch) for family in families)
