"""A space's kernels by name, with no problem at hand."""

from collections.abc import Iterator

from workbench.families.expansion import expand, sample_evenly
from workbench.model.errors import InputError
from workbench.model.problem import Problem
from workbench.workflows.spaces import Spaces
from workbench.workflows.target import Target

_ALIGNED_SIZE = 4096


def list_kernels(
    target: Target,
    spaces: Spaces,
    dtype: str,
    layout: str | None,
    max_instances: int | None,
    seed: int,
) -> Iterator[tuple[str, str | None]]:
    """Each combination's name, and why it is illegal or None. An illegal one is named by its knobs."""
    problem = Problem(_ALIGNED_SIZE, _ALIGNED_SIZE, _ALIGNED_SIZE, dtype, layout or "rcr")
    for family in target.families:
        signature = family.signature(problem)
        if reason := family.reject_signature(target.arch, signature):
            raise InputError(reason)
        legal = []
        for config, reason in expand(family, spaces.by_family.get(family.name), target.arch, signature):
            if reason is None:
                legal.append(config)
            else:
                yield " ".join(f"{knob}={value}" for knob, value in config.items()), reason
        for config in sample_evenly(legal, max_instances, seed):
            yield family.kernel_name(config, signature), None
