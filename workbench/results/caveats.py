"""What a reader has to know before trusting some rows of results."""

from collections import Counter

import numpy as np
import pandas as pd

from workbench.families.registry import FAMILY_NAMES, builtin_family, builtin_version
from workbench.model import columns
from workbench.model.architecture import CPU
from workbench.model.errors import counted
from workbench.model.reading import BASELINE, NOISY, Stage
from workbench.results.grouping import groups

ANOTHER_JOB = "the baseline is another job"


def caveats(rows: pd.DataFrame) -> list[str]:
    return [*other_jobs(rows), *unreliable(rows), *earlier_kernels(rows)]


def was_interpreted(rows: pd.DataFrame) -> pd.Series:
    """Which rows were checked in an interpreter: those of a kernel file, for the CPU, with no device."""
    return (rows["arch"] == CPU.name) & (rows["device"] == "") & ~rows["family"].isin(FAMILY_NAMES)


def other_jobs(rows: pd.DataFrame) -> list[str]:
    """A sentence for each job that the baseline timed in place of some of these rows' problems."""
    if not (jobs := baseline_jobs(rows)):
        return []
    key = [*columns.SETTING, *columns.PROBLEM, "baseline_job"]
    distinct = rows[key].take(groups(rows[name] for name in key)[1])
    total = counted(len(distinct.drop_duplicates(key[:-1])), "problem")
    return [
        f"On {len(own):,} of {total} ({', '.join(own['dtype'].unique())}) {ANOTHER_JOB}: {job}."
        for job, own in distinct[distinct["baseline_job"].isin(jobs)].groupby("baseline_job", sort=False)
    ]


def baseline_name(rows: pd.DataFrame) -> str:
    """What to call the baseline of these rows' speedups, in a title or a sentence."""
    return "the baseline" if baseline_jobs(rows) else "the vendor library"


def job_name(baseline_job: str) -> str:
    """What a row's speedup is over, without PyTorch's long refusal that may follow in brackets."""
    return baseline_job.partition(" (")[0] or "the vendor library"


def baseline_jobs(rows: pd.DataFrame) -> list[str]:
    """What these rows' speedups are over, wherever that is not the same GEMM by the vendor's library."""
    return [job for job in rows["baseline_job"].dropna().unique() if job] if "baseline_job" in rows else []


def unreliable(rows: pd.DataFrame) -> list[str]:
    """A sentence, if some problems' finals were noisy."""
    problem = [*columns.SETTING, *columns.PROBLEM]
    finals = rows[[*problem, "noise"]][(rows["stage"] == Stage.FINAL) & (rows["origin"] != "imported")]
    noise = finals.groupby(problem)["noise"].median().dropna()
    if not (noisy := int((noise > NOISY).sum())):
        return []
    return [
        f"Unreliable: the finals of {noisy:,} of {counted(len(noise), 'problem')} have noise of up to "
        f"{noise.max():.0%}, so their winners may be wrong. Sweep with --fresh when the machine is idle."
    ]


def earlier_kernels(rows: pd.DataFrame) -> list[str]:
    """A sentence for each built-in family of which some rows were made from another source than today's."""
    stale, copied = Counter[str](), Counter[str]()
    keys = rows.reindex(columns=["family", "source_hash", "origin"])
    codes, firsts = groups(keys[name] for name in keys)
    versions = keys.take(firsts).assign(count=np.bincount(codes)).dropna()
    for name, source_hash, origin, count in versions.itertuples(index=False):
        built_here = name in FAMILY_NAMES and name != BASELINE and origin != "imported"
        if built_here and not builtin_family(name).has_source(str(source_hash)):
            from_folder = builtin_version(name, str(source_hash)).has_source(str(source_hash))
            (copied if from_folder else stale)[name] += count
    return [
        f"{counted(count, 'row')} of {name} came from a changed copy of its source."
        for name, count in copied.items()
    ] + [
        f"Earlier kernels in {counted(count, 'row')}: the source of {name} has changed since."
        for name, count in stale.items()
    ]
