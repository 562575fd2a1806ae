"""Checking a GPU kernel on the CPU, in an interpreter. This runs in a worker of the compile pool."""

from dataclasses import replace

from workbench.engine.jobs import Kernel
from workbench.engine.measure.arena import Arena
from workbench.families.base import UnsupportedError
from workbench.families.user.traced import InterpretedFamily, problem_in
from workbench.model.architecture import CPU
from workbench.model.reading import Reading, Status
from workbench.numerics.arrays import TorchArrays
from workbench.toolchains.cache import CompilerCrashError, is_machine_fault
from workbench.toolchains.devices import cpu_device


def check_interpreted(kernel: Kernel, seed: int) -> Reading:
    """One launch, on poisoned outputs between guard bands, held to the same tolerance as on a GPU."""
    family, problem = kernel.family, problem_in(kernel.spec)
    assert isinstance(family, InterpretedFamily)
    artifact = family.build(kernel.config, CPU, kernel.spec)
    without_caches = replace(cpu_device(), l2_bytes=0, last_level_bytes=None)  # So there is one copy.
    arena = Arena(problem, without_caches, TorchArrays("cpu"), "ocp", seed)
    arena.poison()
    try:
        family.bind(artifact, arena.sets[0])()
    except UnsupportedError:
        raise
    except (Exception, SystemExit) as error:
        if is_machine_fault(error):
            raise CompilerCrashError(family.located(error)) from None
        return Reading(Status.FAILED, family.located(error))
    checked = arena.verify_all(family.roundings(kernel.config, kernel.spec))
    status = Status.CHECKED if checked.status is Status.OK else checked.status
    return Reading(status, checked.reason, error=checked.error)
