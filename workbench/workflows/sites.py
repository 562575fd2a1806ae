"""Where a sweep runs: on this machine, or on a cluster's workers. Whatever depends on that is asked there."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from workbench.engine.cluster.connection import Cluster
from workbench.engine.devices import GpuSurvey
from workbench.engine.seats import Inventory, take_inventory
from workbench.engine.worker import call_in_worker
from workbench.families.user.describe import Description, describe
from workbench.families.user.travel import describe_parcel, make_parcel
from workbench.model.architecture import Architecture
from workbench.model.device import Device
from workbench.model.errors import InputError, ToolchainError, WorkbenchError, one_line

DeviceChoice = str | int | Iterable[int]

FIRST_WORKER_S = 10.0
"""How long to wait for workers that were started along with the sweep."""
_IMPORT_TIMEOUT_S = 300
_ANSWER_TIMEOUT_S = 360


class Site:
    """This machine."""

    where = "here"
    cluster: Cluster | None = None

    def __init__(self, devices: DeviceChoice | None = None) -> None:
        self.several = devices is not None
        """Whether a sweep takes every chosen device, or only the first."""
        self.indices = _indices(devices)
        self.notes: list[str] = []

    @cached_property
    def inventories(self) -> Mapping[str, Inventory]:
        """By worker. This process is called ""."""
        return self.ask_all(take_inventory)

    @cached_property
    def gpus(self) -> GpuSurvey:
        """The chosen ones."""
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

    def ask(self, arch: Architecture | None, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the function on a machine that has a device of `arch`; with None, any GPU."""
        return function(*arguments)

    def ask_all(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """By worker, which the function gets as its last argument."""
        return {"": function(*arguments, "")}

    def describe(self, path: Path) -> Description:
        return call_in_worker("its import", _IMPORT_TIMEOUT_S, describe, path)


class ClusterSite(Site):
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
        self.inventories = self.ask_all(take_inventory)  # Now, to leave out the workers that cannot answer.

    def ask(self, arch: Architecture | None, function: Callable[..., Any], *arguments: Any) -> Any:
        def lacks_it(worker: str) -> bool:
            devices = self.inventories[worker].gpus.devices
            return not any(arch is None or device.arch == arch.name for device in devices)

        worker = min(self._workers, key=lacks_it)
        try:
            return self.cluster.call(worker, function, *arguments).result(_ANSWER_TIMEOUT_S)
        except WorkbenchError as error:
            raise type(error)(f"worker {worker}: {error}") from None

    def ask_all(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """A worker that cannot answer is left out from now on, with a note."""
        calls = {worker: self.cluster.call(worker, function, *arguments, worker) for worker in self._workers}
        answers, troubles = {}, []
        for worker, call in calls.items():
            try:
                answers[worker] = call.result(_ANSWER_TIMEOUT_S)
            except WorkbenchError as error:
                troubles.append(f"worker {worker}: {error}")
        if troubles and not any(answers.values()):
            raise ToolchainError(troubles[0])
        self._workers = list(answers)
        self.notes += [f"Not using {trouble}." for trouble in troubles]
        return answers

    def describe(self, path: Path) -> Description:
        parcel = call_in_worker("its import", _IMPORT_TIMEOUT_S, make_parcel, path)
        return self.ask(None, call_in_worker, "its import", _IMPORT_TIMEOUT_S, describe_parcel, parcel)


def open_site(devices: DeviceChoice | None, client: object) -> Site:
    return Site(devices) if client is None else ClusterSite(client, devices)


@dataclass(frozen=True)
class Offer:
    device: Device
    """A GPU's `index` is what `devices=` takes."""
    worker: str
    """The address of the first worker that reaches it. Empty on this machine."""


def list_devices(client: object = None) -> list[Offer]:
    """Each device of this machine or of a cluster, once: the GPUs, then the CPUs."""
    offers: dict[tuple[str, str], Offer] = {}
    for inventory in open_site(None, client).inventories.values():
        for device in (*inventory.gpus.devices, inventory.cpu):
            offers.setdefault((inventory.machine, device.uid), Offer(device, inventory.worker))
    return sorted(offers.values(), key=lambda offer: offer.device.uid == "cpu")


def _indices(devices: DeviceChoice | None) -> frozenset[int] | None:
    if devices is None or (isinstance(devices, str) and devices.strip().lower() == "all"):
        return None
    items = devices if isinstance(devices, Iterable) and not isinstance(devices, str | bytes) else [devices]
    words = [word for item in items for word in re.split(r"[,\s]+", str(item).strip())]
    if not words or not all(re.fullmatch(r"[0-9]{1,6}", word) for word in words):
        shown = one_line(repr(devices), 60)
        raise InputError(f"devices cannot be {shown}; accepted: all, or GPUs' numbers such as 0,1")
    return frozenset(map(int, words))
