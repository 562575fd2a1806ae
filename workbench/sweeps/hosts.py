"""The machines that a sweep can run on, this one or a cluster's workers, and their devices."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from workbench.engine.dask.cluster_pool import ClusterPool
from workbench.engine.dask.connection import Cluster
from workbench.engine.jobs import Settings
from workbench.engine.pool import local_pool
from workbench.engine.pool.slots import DeviceRequest, DeviceSlot, Pool, machine_id, pack
from workbench.families import registry
from workbench.families.base import Family
from workbench.families.registry import IMPORT_TIMEOUT_S, builtin_family
from workbench.families.user.describe import Description
from workbench.families.user.remote import describe_bundle, make_bundle
from workbench.model.architecture import CPU, Architecture, Device
from workbench.model.errors import InputError, ToolchainError, WorkbenchError, one_line
from workbench.model.reading import BASELINE
from workbench.toolchains import devices as local
from workbench.toolchains.devices import GpuSurvey, architecture_of
from workbench.toolchains.worker import call_in_worker

DeviceChoice = str | int | Iterable[int]

FIRST_WORKER_S = 10.0
"""How long to wait for workers that were started along with the sweep."""
_ANSWER_TIMEOUT_S = 360


@dataclass(frozen=True)
class DeviceSet:
    """The devices that share a sweep's problems."""

    slots: tuple[DeviceSlot, ...]
    """One for each device. A cluster may add more while the sweep runs."""
    remote: tuple[Cluster, DeviceRequest] | None = None
    """The cluster, if there is one, and what a worker that joins it is asked for."""

    def open_pool(self, settings: Settings, warn: Callable[[str], None]) -> Pool:
        if self.remote is None:
            return local_pool.LocalPool(self.slots, settings)
        return ClusterPool(*self.remote, self.slots, settings, warn)

    def __str__(self) -> str:
        counts = Counter(str(slot.device) for slot in self.slots if slot.device)
        names = " and ".join(f"{count} x {name}" if count > 1 else name for name, count in counts.items())
        through = f", through {self.remote[0].address}" if self.remote else ""
        return f"{names or f'{self.slots[0].arch.name}, compile only'}{through}"


class Inventory(NamedTuple):
    machine: str
    cpu: Device
    gpus: GpuSurvey


def _take_inventory(worker: str) -> Inventory:
    return Inventory(machine_id(), local.cpu_device(), local.survey_gpus())


class Hosts:
    """The machines that a sweep can run on: this one alone, or in the subclass a cluster's workers."""

    where = "here"
    cluster: Cluster | None = None

    def __init__(self, devices: DeviceChoice | None = None) -> None:
        self.several = devices is not None
        """Whether a sweep takes every chosen device, or only the first."""
        self.indices = _indices(devices)
        self.notes: list[str] = []

    @cached_property
    def inventories(self) -> Mapping[str, Inventory]:
        return self.call_all(_take_inventory)

    @cached_property
    def gpus(self) -> GpuSurvey:
        """The GPUs that `devices` names, or else all."""
        surveys = [inventory.gpus for inventory in self.inventories.values()]
        visible = [device for survey in surveys for device in survey.devices]
        why_none = "" if visible else surveys[0].why_none
        if self.indices is None:
            return GpuSurvey(tuple(visible), why_none)
        numbers = sorted({device.index for device in visible})
        if absent := self.indices.difference(numbers):
            accepted = why_none or f"accepted: all, or some of {', '.join(map(str, numbers))}"
            raise InputError(f"there is no GPU {min(absent)} {self.where}; {accepted}")
        return GpuSurvey(tuple(device for device in visible if device.index in self.indices))

    @property
    def gpu_architectures(self) -> list[Architecture]:
        return [architecture_of(device) for device in {gpu.arch: gpu for gpu in self.gpus.devices}.values()]

    def call(self, arch: Architecture | None, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the function on one machine, preferring one with a GPU of `arch`, or with None any GPU."""
        return function(*arguments)

    def call_all(self, function: Callable[[str], Any]) -> dict[str, Any]:
        """Calls the function on each machine, with the worker's address, which is "" for this process."""
        return {"": function("")}

    def describe(self, path: Path, arch: str | None) -> Description:
        """A kernel file, which is to be swept for `arch` if that is given."""
        named = local.local_architecture(arch, lambda: self.gpus) if arch else CPU
        is_absent = named != CPU and all(gpu.arch != named.name for gpu in self.gpus.devices)
        return registry.describe_here(path, named if is_absent else None)

    def device_set(
        self, families: Sequence[Family], archs: Sequence[Architecture], compile_only: bool
    ) -> DeviceSet:
        running = families if compile_only else with_baseline(families)
        sent = tuple(map(pack, running) if self.cluster else running)
        request = DeviceRequest(sent, tuple(archs), self.indices, compile_only)
        by_device: dict[str, DeviceSlot] = {}
        for slots in self.call_all(request.local_slots).values():
            by_device |= {slot.device_id: slot for slot in slots if slot.device_id not in by_device}
        if not by_device:
            raise ToolchainError(f"no {archs[0].name} device is left {self.where}")
        slots = sorted(by_device.values(), key=lambda slot: archs.index(slot.arch))
        if compile_only:  # A second compiler would only repeat the rows.
            slots = [slot for slot in slots if slot.setup == slots[0].setup]
        return DeviceSet(tuple(slots), (self.cluster, request) if self.cluster else None)


class ClusterHosts(Hosts):
    where = "on the cluster"
    cluster: Cluster

    def __init__(self, client: object, devices: DeviceChoice | None = None) -> None:
        super().__init__("all" if devices is None else devices)
        self.cluster = Cluster(client)
        deadline = time.monotonic() + FIRST_WORKER_S
        while not (workers := self.cluster.workers()):
            if time.monotonic() > deadline:
                raise InputError(
                    f"the scheduler {self.cluster.address} has no workers; "
                    "start one, or wait for one with client.wait_for_workers(1)"
                )
            time.sleep(0.2)
        self._workers = workers
        self.inventories = self.call_all(_take_inventory)  # Now, to leave out workers that cannot answer.

    def call(self, arch: Architecture | None, function: Callable[..., Any], *arguments: Any) -> Any:
        def lacks_gpu(worker: str) -> bool:
            return not any(
                arch is None or gpu.arch == arch.name for gpu in self.inventories[worker].gpus.devices
            )

        worker = min(self._workers, key=lacks_gpu)
        try:
            return self.cluster.call(worker, function, *arguments).result(_ANSWER_TIMEOUT_S)
        except WorkbenchError as error:
            raise type(error)(f"worker {worker}: {error}") from None

    def call_all(self, function: Callable[[str], Any]) -> dict[str, Any]:
        """A worker that cannot answer is left out from now on, with a note."""
        calls = {worker: self.cluster.call(worker, function, worker) for worker in self._workers}
        answers, errors = {}, []
        for worker, call in calls.items():
            try:
                answers[worker] = call.result(_ANSWER_TIMEOUT_S)
            except WorkbenchError as error:
                errors.append(f"worker {worker}: {error}")
        if errors and not any(answers.values()):
            raise ToolchainError(errors[0])
        self._workers = list(answers)
        self.notes += [f"Not using {error}." for error in errors]
        return answers

    def describe(self, path: Path, arch: str | None) -> Description:
        bundle = call_in_worker("its import", IMPORT_TIMEOUT_S, make_bundle, path)
        return self.call(None, call_in_worker, "its import", IMPORT_TIMEOUT_S, describe_bundle, bundle)


def open_hosts(devices: DeviceChoice | None, client: object) -> Hosts:
    return Hosts(devices) if client is None else ClusterHosts(client, devices)


def _indices(devices: DeviceChoice | None) -> frozenset[int] | None:
    if devices is None or (isinstance(devices, str) and devices.strip().lower() == "all"):
        return None
    items = devices if isinstance(devices, Iterable) and not isinstance(devices, str | bytes) else [devices]
    words = [word for item in items for word in re.split(r"[,\s]+", str(item).strip())]
    if not words or not all(re.fullmatch(r"[0-9]{1,6}", word) for word in words):
        shown = one_line(repr(devices), 60)
        raise InputError(f"devices cannot be {shown}; accepted: all, or GPUs' numbers such as 0,1")
    return frozenset(map(int, words))


class AvailableDevice(NamedTuple):
    device: Device
    """A GPU's `index` is what `devices=` takes."""
    worker: str
    """The address of the first worker that reaches it. Empty on this machine."""


def list_devices(client: object = None) -> list[AvailableDevice]:
    """Each device of this machine or of a cluster, once: the GPUs, then the CPUs."""
    found: dict[tuple[str, str], AvailableDevice] = {}
    for worker, inventory in open_hosts(None, client).inventories.items():
        for device in (*inventory.gpus.devices, inventory.cpu):
            found.setdefault((inventory.machine, device.uid), AvailableDevice(device, worker))
    return sorted(found.values(), key=lambda each: each.device.uid == "cpu")


def with_baseline(families: Sequence[Family]) -> tuple[Family, ...]:
    return (*(family for family in families if family.name != BASELINE), builtin_family(BASELINE))
