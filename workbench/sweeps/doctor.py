"""What this machine, or a cluster, can do."""

import platform
from collections.abc import Mapping
from typing import Any

from workbench import __version__
from workbench.engine.dask.connection import connected
from workbench.families.base import Family
from workbench.families.registry import FAMILY_NAMES, builtin_family, default_family, missing_toolchain
from workbench.model import paths
from workbench.model.architecture import CPU, Architecture, Device, architectures
from workbench.model.cards import measured_card
from workbench.model.datatypes import DATATYPES
from workbench.model.problem import Problem
from workbench.model.spec import ACTIVATIONS
from workbench.sweeps.hosts import ClusterHosts
from workbench.sweeps.target import default_architecture
from workbench.toolchains.devices import architecture_of, cpu_device, survey_gpus


def diagnose() -> dict[str, dict[str, str]]:
    """Findings by heading."""
    survey = survey_gpus()
    gpus = {f"gpu {device.index}": _describe_gpu(device) for device in survey.devices}
    arch, _ = default_architecture()
    return {
        "Devices": {"cpu": cpu_device().name.removeprefix("CPU: ")}
        | (gpus or {"gpu": f"none: {survey.why_none}"}),
        "Families": {name: _describe(builtin_family(name)) for name in FAMILY_NAMES},
        "Set-up": {
            "version": f"{__version__} on Python {platform.python_version()}",
            "default": f"family {default_family(arch).name} on {arch.name}",
            "store": str(paths.default_store()),
            "cache": str(paths.cache_dir()),
            "config": str(paths.config_dir()),
        },
    }


def diagnose_cluster(client: object) -> dict[str, dict[str, str]]:
    """Each worker's own findings, under its address."""
    with connected(client) as connection:
        host = ClusterHosts(connection)
        findings = dict(host.call_all(_diagnose_worker).values())
    return findings | ({"Left out": {"note": " ".join(host.notes)}} if host.notes else {})


def _diagnose_worker(worker: str) -> tuple[str, dict[str, str]]:
    findings = diagnose()
    del findings["Set-up"]["store"]  # Only the driver writes one.
    found = findings["Devices"] | {f"family {name}": text for name, text in findings["Families"].items()}
    return f"Worker {worker}", found | findings["Set-up"]


def as_text(findings: Mapping[str, Mapping[str, str]]) -> str:
    lines = []
    for heading, entries in findings.items():
        width = max(map(len, entries))
        lines += [heading, *(f"  {name:<{width}}  {text}" for name, text in entries.items())]
    return "\n".join(lines)


def _describe_gpu(device: Device) -> str:
    arch = architecture_of(device)
    sentences = [f"{device}, {device.memory_bytes / 2**30:.0f} GiB, driver {device.driver}.", arch.caveat]
    where = device.name, device.cu_count
    if not arch.card(*where) and not measured_card(device.arch, *where):
        sentences.append("Its peaks are not known; doctor --check measures them.")
    return " ".join(filter(None, sentences))


def _describe(family: Family) -> str:
    present = [arch for arch in (*map(architecture_of, survey_gpus().devices), CPU) if family.dtypes(arch)]
    targets = present or [arch for arch in architectures().values() if family.dtypes(arch)]
    if missing := missing_toolchain(family, targets[0]):
        return f"lists its kernels, but cannot build them. {missing}"
    details = f"({family.compiler(targets[0])}){_options(family, targets[0])}"
    if present:
        return f"runs {', '.join(family.dtypes(present[0]))} on {present[0].name} {details}"
    names = ", ".join(arch.name for arch in targets if not missing_toolchain(family, arch))
    return f"compiles for {names} {details}; no such GPU is here"


def _options(family: Family, arch: Architecture) -> str:
    """Names the options of `Problem`, such as `batch`, that the family has in some datatype."""
    every: dict[str, Any] = {"activation": next(iter(ACTIVATIONS)), "accumulate": True}
    outputs = {dtype: DATATYPES[dtype].all_outputs[-1] for dtype in family.dtypes(arch)}
    kinds: list[dict[str, Any]] = [every | {count: 2} for count in ("batch", "experts")]
    specs = [
        Problem(2, 2, 2, dtype, out_dtype=out, **options).spec
        for options in kinds
        for dtype, out in outputs.items()
    ]
    found = dict.fromkeys(name for spec in specs for name in spec.features if family.has_feature(name, spec))
    return f"; takes {', '.join(found)}" if found else ""
