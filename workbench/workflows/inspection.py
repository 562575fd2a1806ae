"""A kernel's generated source and machine code."""

import html
from dataclasses import dataclass, field
from difflib import get_close_matches
from json import loads

from workbench.engine.worker import call_in_worker
from workbench.families.base import Family
from workbench.families.registry import FAMILY_NAMES, builtin_family
from workbench.model.architecture import Architecture
from workbench.model.config import Config
from workbench.model.errors import InputError, WorkbenchError, unknown
from workbench.model.problem import Signature
from workbench.model.reading import Status
from workbench.results.digest import shape_labels
from workbench.results.frames import problem_of
from workbench.results.results import Results
from workbench.toolchains.cache import CompileError, CompilerCrashError, Figures
from workbench.workflows.target import named_architecture

_BUILD_TIMEOUT_S = 1200


@dataclass(frozen=True)
class KernelCode:
    kernel: str
    arch: str
    figures: Figures
    source: str = field(repr=False)
    disassembly: str = field(repr=False)

    def _repr_html_(self) -> str:
        figures = ", ".join(f"{name} {value}" for name, value in self.figures.items() if value != "")
        listings = "".join(
            f"<details><summary>{title}, {len(text.splitlines()):,} lines</summary>"
            f'<pre style="max-height:30em;overflow:auto">{html.escape(text)}</pre></details>'
            for title, text in (("Source", self.source), ("Disassembly", self.disassembly))
        )
        title = html.escape(f"{self.kernel} for {self.arch}")
        return f"<p><b>{title}</b><br>{html.escape(figures)}</p>{listings}"


def inspect_kernel(
    results: Results, kernel: str, *, arch: str | None = None, shape: str | None = None
) -> KernelCode:
    """The generated source, disassembly and figures of the kernel of this name in `results`.

    It comes from the build cache, or is compiled again. Where the name has several builds, `arch` and
    `shape`, as in "4096x4096x4096", choose one.
    """
    rows = results.df if arch is None else results.df[results.df["arch"] == named_architecture(arch).name]
    if shape is not None:
        if (labels := shape_labels(rows)).ne(str(shape)).all():
            raise unknown("shape", shape, labels.unique()[:10])
        rows = rows[labels == str(shape)]
    names = rows["kernel"].unique().tolist()
    rows = rows[rows["kernel"] == kernel]
    if rows.empty:
        raise unknown("kernel", kernel, [*get_close_matches(str(kernel), names, cutoff=0), "..."])
    if rows["arch"].nunique() > 1:
        raise InputError(
            f"{kernel} is there for several architectures; give arch: {', '.join(rows['arch'].unique())}"
        )
    built = rows[rows["status"] != Status.SKIPPED]
    row = (built if len(built) else rows).iloc[0]
    config = Config(loads(row["config"]))
    if row["family"] not in FAMILY_NAMES or not config:
        raise InputError(f"{kernel} is not built by the workbench, so it has no code to show")
    family, target = builtin_family(row["family"]), named_architecture(row["arch"])
    if (family.source_hash, family.compiler(target)) != (row["source_hash"], row["compiler"]):
        raise InputError(f"{kernel} was built from another source or by another compiler; sweep it again")
    shapes = {
        family.signature(problem_of(each)): problem_of(each) for each in built.to_dict("records") or [row]
    }
    if len(shapes) > 1:
        choices = ", ".join(map(str, shapes.values()))
        raise InputError(f"{kernel} is built differently for different problems; give shape: {choices}")
    try:
        parts = call_in_worker(
            "the compiler", _BUILD_TIMEOUT_S, _read, family, config, target, next(iter(shapes))
        )
    except (CompileError, CompilerCrashError) as error:
        raise WorkbenchError(f"{kernel} does not compile: {error}") from None
    return KernelCode(kernel, target.name, *parts)


def _read(
    family: Family, config: Config, arch: Architecture, signature: Signature
) -> tuple[Figures, str, str]:
    artifact = family.build(config, arch, signature)
    return family.inspect(artifact), family.source_text(artifact), family.disassemble(artifact)
