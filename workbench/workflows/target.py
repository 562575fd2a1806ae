"""Which families a request means, on which architecture, and whether a device here can run them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.engine.devices import cpu_device, survey_gpus
from workbench.engine.worker import call_in_worker
from workbench.families.base import Family
from workbench.families.registry import builtin_family, default_family, families_for, missing_toolchain
from workbench.families.user.describe import describe
from workbench.families.user.family import UserFamily
from workbench.formats.sweep_file import parse_space
from workbench.model.architecture import CPU, Architecture, architecture, architectures, canonical_name
from workbench.model.device import Device
from workbench.model.errors import InputError, ToolchainError, WorkbenchError

FamilySource = str | os.PathLike[str] | Family

_IMPORT_TIMEOUT_S = 300


@dataclass(frozen=True)
class Target:
    families: tuple[Family, ...]
    arch: Architecture
    device: Device | None
    """None where the kernels can only be compiled."""
    note: str = ""
    """What the user should know about a choice that was made for them."""


def choose_target(
    family: FamilySource | Sequence[FamilySource] | None, arch: str | None, compile_only: bool
) -> Target:
    given: list[Any] = (
        list(dict.fromkeys(family))
        if isinstance(family, list | tuple)
        else []
        if family is None
        else [family]
    )
    families = [load_family(source) for source in given]
    names = [family.name for family in families]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two families are called {twice[0]}; rename one of the files")

    note = ""
    if arch is not None:
        chosen = named_architecture(arch)
    elif families:
        chosen = _architecture_for(families, compile_only)
    else:
        chosen, note = default_architecture()
    families = families or [default_family(chosen)]
    for each in families:
        if not each.dtypes(chosen):
            targets = ", ".join(candidate.name for candidate in _targets([each]))
            raise InputError(
                f"family {each.name} cannot target {chosen.name}; accepted architectures: {targets}"
            )

    device = None if compile_only else device_with(chosen)
    if device is None and not compile_only:
        note = f"No {chosen.name} device is here, so the kernels are compiled and not run."
    return Target(tuple(families), chosen, device, note)


def load_family(source: FamilySource) -> Family:
    if isinstance(source, Family):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"family cannot be {source!r}; accepted: a family's name, or the path of a .py file")
    path = Path(source).expanduser()
    if path.suffix != ".py":
        return builtin_family(str(source))
    if not path.is_file():
        raise InputError(f"there is no kernel file {path}")
    try:
        description = call_in_worker("its import", _IMPORT_TIMEOUT_S, describe, path.resolve())
        return UserFamily(description, parse_space(description.space))
    except (WorkbenchError, RuntimeError) as error:
        raise InputError(f"{path}: {error}") from None


def default_architecture() -> tuple[Architecture, str]:
    """The first GPU's, if some family can be built for it; else the CPU's, and why."""
    survey = survey_gpus()
    why: str | None = survey.why_none
    for arch in map(architecture_of, survey.devices):
        why = (
            missing_toolchain(default_family(arch), arch)
            if families_for(arch)
            else f"no family has {arch.name}"
        )
        if why is None:
            return arch, ""
    return CPU, f"Running on the CPU: {why}."


def device_with(arch: Architecture) -> Device | None:
    if arch.kind == "cpu":
        return cpu_device()
    return next((device for device in survey_gpus().devices if device.arch == arch.name), None)


def architecture_of(device: Device) -> Architecture:
    """For a GPU that has no file in `architectures/`, only what the device itself reports is known."""
    vendor = "amd" if device.arch.startswith("gfx") else "nvidia"
    reported = Architecture(device.arch, vendor, wave_size=device.wave_size, shared_bytes=device.shared_bytes)
    return architectures().get(device.arch, reported)


def named_architecture(name: str) -> Architecture:
    if canonical_name(name) not in architectures():
        for device in survey_gpus().devices:
            if device.arch == canonical_name(name):
                return architecture_of(device)
    return architecture(name)


def _architecture_for(families: Sequence[Family], compile_only: bool) -> Architecture:
    kinds = {family.kind for family in families} - {"any"}
    if not kinds:
        return default_architecture()[0]
    if kinds == {"cpu"}:
        return CPU
    names, targets = ", ".join(family.name for family in families), _targets(families)
    if not targets:
        raise InputError(f"the families {names} have no architecture in common; sweep them one at a time")
    if compile_only and len(targets) == 1:
        return targets[0]
    survey = survey_gpus()
    for arch in map(architecture_of, survey.devices):
        if all(family.dtypes(arch) for family in families):
            return arch
    why = survey.why_none or f"this machine has {', '.join(device.arch for device in survey.devices)}"
    accepted = ", ".join(arch.name for arch in targets)
    advice = f"; to go on without one, give an architecture: {accepted}" if families[0].builds_ahead else ""
    raise ToolchainError(f"no GPU here can run {names} ({why}){advice}")


def _targets(families: Sequence[Family]) -> list[Architecture]:
    return [arch for arch in architectures().values() if all(family.dtypes(arch) for family in families)]
