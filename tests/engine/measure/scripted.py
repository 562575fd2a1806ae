"""A family whose kernels are right and take as long as their knob `us` says, and the timer that agrees."""

import numpy as np

from workbench.engine.measure.timer import HostTimer
from workbench.engine.measure.timing_worker import KernelEntry
from workbench.families.base import Artifact
from workbench.model.architecture import CPU
from workbench.model.config import Config


class Scripted(HostTimer):
    """Both the family and the timer. `slowdown(samples so far)` multiplies each sample."""

    name = "scripted"

    def __init__(self, slowdown=lambda sample: 1):
        super().__init__()
        self.slowdown, self.log = slowdown, []
        """Each sample's kernel, its launches and the rest before it."""

    def entries(self, latencies_us, spec, arch=CPU):
        artifacts = (Artifact(Config(us=us), arch, spec, None, {}) for us in latencies_us)
        return tuple(KernelEntry(index, self, artifact) for index, artifact in enumerate(artifacts))

    def roundings(self, config, spec):
        return 1

    def bind(self, artifact, operands):
        def launch():
            self.last_us = artifact.config["us"]
            np.matmul(operands.a, operands.b.T, out=operands.out)

        return launch

    def bind_each(self, artifact, copies):
        return (self.bind(artifact, operands) for operands in copies)

    def sample(self, replay, rest_us, count=1):
        replay.run()
        self.log += [(self.last_us, replay.launches, rest_us)] * count
        return [self.last_us * self.slowdown(len(self.log) - i) for i in range(count)]
