"""The family that a kernel file makes."""

import inspect
import platform
import re
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module, metadata
from pathlib import Path, PurePosixPath
from typing import Any

from workbench.families.base import Artifact, Family, Launch, UnsupportedError
from workbench.families.user.autotuned import autotuners, triton_objects, with_config
from workbench.families.user.describe import Description
from workbench.families.user.loading import Snapshot
from workbench.model.architecture import Architecture
from workbench.model.columns import ADDED, RESERVED
from workbench.model.config import Config, Knob, SearchSpace
from workbench.model.errors import InputError, one_line
from workbench.model.problem import Problem
from workbench.model.spec import FEATURES, GemmSpec
from workbench.numerics.arrays import Operands
from workbench.toolchains.cache import cached_copy

_PACKAGES = {"cpu": ("numpy", "numba"), "gpu": ("torch", "triton", "triton-rocm", "pytorch-triton-rocm")}
_KERNEL_LIBRARIES = ("vllm", "sglang")
"""A kernel file that imports one of these times that library's code, so a new version is measured again."""


class UserFamily(Family):
    summary = "Your own kernel file"
    builds_ahead = False
    hash_salt = "b99cac65f37860b3072e314b"

    def __init__(self, description: Description, space: SearchSpace) -> None:
        super().__init__(description.sources)
        self.name = PurePosixPath(description.main).name
        self.kind = description.kind
        self.layouts = description.layouts
        self.description, self._given_space = description, space
        ours = {theirs: knob for knob, theirs in description.aliases.items()}
        self._space = SearchSpace(
            tuple(
                {ours.get(name, name): values for name, values in product.items()}
                for product in space.products
            )
        )
        # A kernel has a feature only if it names the keyword. `**config` would take it and ignore it.
        knobs = {description.aliases.get(knob, knob) for knob in self._space.knob_names}
        self._named = set(description.keywords) - knobs
        self.features = [name for name in FEATURES if {name, _keyword(name)} & self._named]
        for knob in self._space.knob_names:
            if knob in RESERVED and knob not in ADDED:
                raise InputError(f"SPACE cannot have a knob {knob!r}, which is the name of a result column")
            self.check_knob(description.aliases.get(knob, knob))

    def check_knob(self, name: str) -> None:
        """Refuses a knob of SPACE, by the file's own name for it, that would never reach the kernel."""
        description = self.description
        if not (description.takes_any_keyword or description.autotuned or name in description.keywords):
            raise InputError(f"SPACE has the knob {name!r}, but the kernel takes no such keyword")

    def dtypes(self, arch: Architecture) -> tuple[str, ...]:
        return self.description.dtypes if arch.kind == self.kind else ()

    def knobs(self, arch: Architecture, dtype: str) -> tuple[Knob, ...]:
        return tuple(
            Knob(name, tuple(self._space.values(name)), minimum=None, closed=False)
            for name in self._space.knob_names
        )

    def space(self, arch: Architecture, dtype: str) -> SearchSpace:
        return self._space

    def fuses(self, spec: GemmSpec) -> bool:
        keywords = self.description.keywords
        return (
            self.description.takes_any_keyword
            or "operands" in keywords
            or set(spec.d_operands) <= {*keywords}
        )

    def lacks(self, spec: GemmSpec) -> str | None:
        absent = [_keyword(feature) for feature in spec.features if not self.has_feature(feature, spec)]
        return (
            f"{super().lacks(spec)}: its entry point has no keyword {' or '.join(absent)}" if absent else None
        )

    def roundings(self, config: Config, spec: GemmSpec) -> int:
        return self.description.roundings

    def kernel_name(self, config: Config, spec: GemmSpec) -> str:
        return "_".join(
            [self.name.removesuffix(".py"), *(f"{knob}={value}" for knob, value in config.items())]
        )

    def compiler(self, arch: Architecture) -> str:
        versions = [f"Python {platform.python_version()}"]
        imported = re.findall(r"^\s*(?:from|import) (\w+)", self.sources.text(self.description.main), re.M)
        for package in (*_PACKAGES[self.kind], *(name for name in _KERNEL_LIBRARIES if name in imported)):
            with suppress(metadata.PackageNotFoundError):
                versions.append(f"{package} {metadata.version(package)}")
        return ", ".join(versions)

    def copy_sources(self) -> Path:
        """The folder in the build cache that has this version of its files."""
        return cached_copy("user", [self.sources.hash], self.sources)

    def build(self, config: Config, arch: Architecture, spec: GemmSpec) -> Artifact:
        """Only copies the sources to the cache. A kernel file compiles its kernel when first called."""
        return Artifact(config, arch, spec, self.copy_sources(), {})

    def own_knobs(self, config: Config) -> dict[str, Any]:
        """The config, by the file's own names."""
        return {self.description.aliases.get(knob, knob): value for knob, value in config.items()}

    def feature_keywords(self, problem: Problem) -> dict[str, Any]:
        return {name: getattr(problem, name) for name in problem.spec.features if name in self._named}

    def imported_for(self, problem: Problem, config: Config, folder: Path | None = None) -> Snapshot:
        """The file, imported from its copy. Raises an UnsupportedError if its `reject` refuses the cell."""
        snapshot = _snapshot(
            folder or self.copy_sources(), self.description.main, self.description.import_roots
        )
        snapshot.activate()
        reject = getattr(snapshot.module, "reject", None)
        if reject and (reason := reject(problem, **self.own_knobs(config))):
            raise UnsupportedError(reason if isinstance(reason, str) else "its reject() said no")
        return snapshot

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        snapshot = self.imported_for(operands.problem, artifact.config, artifact.folder)
        module, config = snapshot.module, self.own_knobs(artifact.config)
        # Views of its own, so that reshaping one in place affects no other kernel.
        own = replace(operands, a=operands.a[...], b=operands.b[...], out=operands.out[...])
        tuned, config = (config, {}) if self.description.autotuned else ({}, config)
        config |= self.feature_keywords(own.problem)
        if not hasattr(module, "prepare"):
            call = partial(module.gemm, own.a, own.b, own.out, **own.extras, **config)
        else:
            if "offsets" in self._named and artifact.spec.grouped:
                config["offsets"] = own.extras["offsets"]
            call = module.prepare(own.problem, own, **config)
            if not callable(call) or inspect.isclass(call):
                raise TypeError(f"prepare() must return the call to time, not {type(call).__name__}")
        if tuned:
            (tuner,) = _autotuners(snapshot)
            return partial(_launch, snapshot, with_config(tuner, tuned, call))
        return partial(_launch, snapshot, call)

    def for_compiling(self) -> Family:
        return self._as("TracedFamily")

    def for_timing(self) -> Family:
        return self._as("PrecompiledFamily")

    def for_interpreting(self) -> Family:
        return self._as("InterpretedFamily")

    def _as(self, subclass: str) -> Family:
        """This family as a class of the module `traced`, if the file launches Triton kernels on a GPU."""
        if self.kind != "gpu" or not self.description.launches_triton:
            return self
        return getattr(import_module("workbench.families.user.traced"), subclass)(
            self.description, self._given_space
        )

    def source_text(self, artifact: Artifact) -> str:
        return self.sources.text(self.description.main)

    def located(self, error: BaseException) -> str:
        """The error, after the last line of the user's own files that it passed through."""
        return one_line(f"{self.place_of(error)}{type(error).__name__}: {error}")

    def place_of(self, error: BaseException) -> str:
        own = {PurePosixPath(name).name for name in self.sources.files}
        frames = [
            (Path(each.filename).name, each.lineno) for each in traceback.extract_tb(error.__traceback__)
        ]
        return next((f"{name}:{line}: " for name, line in reversed(frames) if name in own), "")


_snapshot = cache(Snapshot)


@cache
def _autotuners(snapshot: Snapshot) -> list[Any]:
    return autotuners(triton_objects(snapshot.module, snapshot.holds))


def _keyword(feature: str) -> str:
    """The keyword that an entry point names to say that it has a feature."""
    return "offsets" if feature == "experts" else feature


def _launch(snapshot: Snapshot, call: Launch) -> None:
    snapshot.activate()
    call()
