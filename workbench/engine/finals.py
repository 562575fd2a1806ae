"""Who is timed again. The best of many noisy readings flatters itself, so screening only qualifies."""

from collections import defaultdict

from workbench.engine.cells import Job, Kernel
from workbench.engine.protocol import FINALIST_WITHIN, FINALISTS


def finalists(job: Job) -> list[Kernel]:
    """Each family's leaders, the baseline among them; nobody if they have all met in one final already."""
    by_family: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in sorted(job.screened_us, key=lambda kernel: (job.screened_us[kernel], kernel.config.key)):
        by_family[kernel.family.name].append(kernel)
    leaders = [
        kernel
        for ranked in by_family.values()
        for kernel in ranked[:FINALISTS]
        if job.screened_us[kernel] <= FINALIST_WITHIN * job.screened_us[ranked[0]]
    ]
    finals = {job.final_of.get(kernel) for kernel in leaders}
    return [] if len(finals) == 1 and None not in finals else leaders
