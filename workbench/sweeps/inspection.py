"""The source and the machine code of a kernel in some results."""

import html
import json
import warnings
from dataclasses import dataclass, field
from difflib import get_close_matches

import pandas as pd

from workbench.families.base import Family
from workbench.families.registry import FAMILY_NAMES
from workbench.model.architecture import Architecture
from workbench.model.config import Config
from workbench.model.errors import InputError, WorkbenchError, unknown
from workbench.model.problem import problem_of
from workbench.model.reading import Status
from workbench.model.spec import GemmSpec
from workbench.policies.kernel_files import cached_family, swept_family
from workbench.results.labels import shape_labels
from workbench.results.results import Results
from workbench.sweeps.cell_details import (
    is_interpreted,
)
from workbench.toolchains.cache import BuildStats, CompileError, CompilerCrashError
from workbench.toolchains.devices import local_architecture
from workbench.toolchains.worker import call_in_worker

_BUILD_TIMEOUT_S = 1200
_CODE = (".py", ".cu", ".cuh", ".hip", ".h", ".hpp")


@dataclass(frozen=True)
class KernelCode:
    """A built kernel. `note` says how it differs from the kernel in the results, or is empty."""

    kernel: str
    arch: str
    figures: BuildStats
    source: str = field(repr=False)
    disassembly: str = field(repr=False)
    note: str = ""

    def _repr_html_(self) -> str:
        figures = ", ".join(f"{name} {value}" for name, value in self.figures.items() if value != "")
        listings = "".join(
            f"<details><summary>{title}, {len(text.splitlines()):,} lines</summary>"
            f'<pre style="max-height:30em;overflow:auto">{html.escape(text)}</pre></details>'
            for title, text in (("Source", self.source), ("Disassembly", self.disassembly))
        )
        title = html.escape(f"{self.kernel} for {self.arch}")
        about = "<br>".join(map(html.escape, filter(None, (self.note, figures))))
        return f"<p><b>{title}</b><br>{about}</p>{listings}"


def inspect_kernel(
    results: Results, kernel: str, *, arch: str | None = None, shape: str | None = None
) -> KernelCode:
    """The generated source, disassembly and build stats of the kernel of this name in `results`.

    It comes from the build cache, or is compiled again. If the family's source or its compiler has changed
    since the results were made, today's is built, and a warning and the `note` say so.

    Args:
        arch, shape: Choose one where the name has several builds. A shape is "4096x4096x4096", or a label
            such as "64x64x128 (batch 8, gelu)". The error for an ambiguous name lists the labels.
    """
    rows = results.df if arch is None else results.df[results.df["arch"] == local_architecture(arch).name]
    if shape is not None:
        labels = shape_labels(rows)
        matches = (labels == str(shape)) | (_full_labels(rows) == str(shape))
        rows = rows[matches if matches.any() else labels.str.startswith(f"{shape} (")]
        if rows.empty:
            raise unknown("shape", shape, labels.unique()[:10])
    names = rows["kernel"].unique().tolist()
    rows = rows[rows["kernel"] == kernel]
    if rows.empty:
        raise unknown("kernel", kernel, [*get_close_matches(str(kernel), names, cutoff=0), "..."])
    if rows["arch"].nunique() > 1:
        raise InputError(
            f"{kernel} is there for several architectures; give arch: {', '.join(rows['arch'].unique())}"
        )
    built = rows[rows["status"] != Status.SKIPPED]
    code = _code_of(built if len(built) else rows.head(1))
    if code.note:
        warnings.warn(code.note, stacklevel=2)
    return code


def _full_labels(rows: pd.DataFrame) -> pd.Series:
    """`shape_labels`, followed by what those leave out: the datatype, the layout and the D operands."""
    more = rows["dtype"] + " " + rows["layout"] + (" " + rows["d_operands"]).str.rstrip()
    return shape_labels(rows) + " " + more + rows["fast_accumulation"].map({True: " fast", False: ""})


def _builder_of(cell: pd.Series) -> Family | None:
    """The family that can compile this cell's kernel here: built in, or of Triton, CUDA or HIP kernels."""
    if cell["origin"] == "imported" or is_interpreted(cell):
        return None
    name = cell["family"]
    family = swept_family(name, cell["source_hash"])
    if family is None or (name in FAMILY_NAMES and cell["config"] == Config().key):
        return None
    return compiling if (compiling := family.for_compiling()).builds_ahead else None


def _code_of(rows: pd.DataFrame) -> KernelCode:
    """Builds the kernel that all these rows share."""
    row = rows.loc[rows["last_run"].idxmax()]
    kernel, config = row["kernel"], Config(json.loads(row["config"]))
    if (family := _builder_of(row)) is None:
        raise InputError(f"{kernel} is not built by the workbench, so it has no code to show")
    arch = local_architecture(row["arch"])
    specs = [family.spec(problem_of(each)) for each in rows.to_dict("records")]
    if len(shapes := dict(zip(specs, shape_labels(rows), strict=True))) > 1:
        if len(set(shapes.values())) < len(shapes):
            shapes = dict(zip(specs, _full_labels(rows), strict=True))
        choices = ", ".join(shapes.values())
        raise InputError(f"{kernel} is built differently for different problems; give shape: {choices}")
    notes = []
    if not family.has_source(row["source_hash"]):
        if reason := _why_gone(family, config, arch, specs[0]):
            raise InputError(f"{kernel} is an earlier kernel that today's source cannot build: {reason}")
        notes.append(
            f"These results are of an earlier kernel. This is built from today's {family.name} source."
        )
    if (compiler := family.compiler(arch)) != row["compiler"]:
        notes.append(f"This is built by {compiler}, and the kernel in the results by {row['compiler']}.")
    try:
        stats, source, disassembly = call_in_worker(
            "the compiler", _BUILD_TIMEOUT_S, _read, family, config, arch, specs[0]
        )
    except (CompileError, CompilerCrashError) as error:
        raise WorkbenchError(f"{kernel} does not compile: {error}") from None
    return KernelCode(kernel, arch.name, stats, source, disassembly, " ".join(notes))


def _why_gone(family: Family, config: Config, arch: Architecture, spec: GemmSpec) -> str | None:
    """Why a config of the family's earlier source is not legal today, or None if it is."""
    if reason := family.reject_spec(arch, spec):
        return reason
    if changed := set(config) ^ {knob.name for knob in family.knobs(arch, spec.dtype)}:
        return f"the knobs differ in {', '.join(sorted(changed))}"
    return family.reject(config, arch, spec)


def _read(family: Family, config: Config, arch: Architecture, spec: GemmSpec) -> tuple[BuildStats, str, str]:
    artifact = family.build(config, arch, spec)
    return family.inspect(artifact), family.source_text(artifact), family.disassemble(artifact)


def listings(results: Results, cell: pd.Series) -> tuple[dict[str, str], str]:
    """A cell's source and machine code by title, and its `KernelCode.note`.

    Of kernel files, only those with Triton, CUDA or HIP kernels have machine code.
    """
    if cell["origin"] != "imported" and cell["family"] not in FAMILY_NAMES:
        if (family := cached_family(cell["family"], cell["source_hash"])) is None:
            raise InputError(f"this version of {cell['family']} is no longer in the build cache")
        sources = {name: family.sources.text(name) for name in family.sources.files if name.endswith(_CODE)}
        if _builder_of(cell) is None:
            return sources, ""
        try:
            code = _code_of(results.df.loc[[cell.name]])
        except WorkbenchError as error:
            return sources, f"There is no machine code: {error}"
        return sources | {"Disassembly": code.disassembly}, code.note
    code = _code_of(results.df.loc[[cell.name]])
    return {"Source": code.source, "Disassembly": code.disassembly}, code.note
