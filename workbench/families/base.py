"""What every kernel family offers. Nothing outside this package names a particular one."""

import ctypes
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench.model.architecture import Architecture, Device
from workbench.model.config import Config, Knob, KnobValue, SearchSpace
from workbench.model.constraints import ShapeConstraint
from workbench.model.datatypes import datatype
from workbench.model.errors import InputError
from workbench.model.handles import FoundById
from workbench.model.problem import Problem
from workbench.model.reading import METHOD_VERSION, Reading
from workbench.model.spec import GemmSpec
from workbench.numerics.arrays import Array, Operands
from workbench.toolchains.cache import BuildStats, Sources, digest
from workbench.toolchains.listing import code_hash
from workbench.toolchains.machine_code import inspect_machine_code

Launch = Callable[[], object]
"""Runs the kernel once; on a GPU, on PyTorch's current stream.

It may have two methods. `prepare()` repeats the one-off work that `bind` did on the weights, for timing
apart. `finish()` turns a reference-only baseline's raw product into the output, untimed, before each check.
A baseline's launch can also say what it times, by `other_job` or `is_whole_job`; see `vendor.py`.
"""


class UnsupportedError(Exception):
    """Raised by `bind` where only the kernel itself can tell that a problem is illegal for it."""


@dataclass(frozen=True)
class Artifact:
    """A built kernel."""

    config: Config
    arch: Architecture
    spec: GemmSpec
    folder: Path | None
    """Its entry in the build cache, if it has one."""
    stats: BuildStats


@dataclass(frozen=True)
class Preparation:
    """One-off repacking of the weights."""

    form: Hashable
    """Names the packed layout. Kernels with the same `form` can share one packed copy."""
    make: Callable[[Operands], Array]
    """Makes the packed copy from `b` and the tensors that go with it, on the current stream."""


@dataclass(frozen=True)
class RebindableLaunch:
    """A launch that holds no tensor. One thread may call it, for any stream."""

    launch: Callable[[Mapping[str, int], int], None]
    """Takes each operand's address by name, and a stream's handle. A preparation's result is `prepared`."""
    preparation: Preparation | None = None


Resizer = Callable[[int, int], RebindableLaunch]
"""Makes a launch from its M, and from any aligned device address, which stands in until the first call."""


class Family(FoundById, ABC):
    """A kind of kernel: its knobs, its rules, how to build it and how to launch it.

    An instance holds its sources by value and is pickled to the workers. In a sweep `build` and `bind`
    run only there. Only they and the other ways to launch may import torch or Triton.
    """

    name: str
    summary: str
    kind = "gpu"
    """Where it runs: cpu, gpu or any."""
    builds_ahead = True
    """False where `build` compiles nothing, so that a compile-only sweep would tell nothing."""
    interpreted = False
    """Whether its kernels run in an interpreter. The compile pool checks them, and nothing is timed."""
    layouts: tuple[str, ...] = ("rcr",)
    adds_d_operands = False
    features: Collection[str] = ()
    """Which of `spec.FEATURES` it has."""
    launch_version = 1
    """Raise this with any change to the host code that can change a launch's grid or arguments.

    Earlier readings then stay in their stores, but a sweep no longer resumes from them. A change to the
    kernel's source or to `build_inputs` has the same effect by itself.
    """
    hash_salt = ""
    """Set where release 0.1 hashed it in, so that `has_source` knows the hashes which that release stored."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources

    @property
    def source_hash(self) -> str:
        """A hash of its kernel files, followed by the versions of its launch and of the timing method."""
        return f"{self.hash_of(self.sources)}-{self.launch_version}.{METHOD_VERSION}"

    @classmethod
    def hash_of(cls, sources: Sources) -> str:
        return digest(sources.hash, cls.hash_salt)

    def has_source(self, source_hash: str) -> bool:
        """Whether a stored `source_hash` is of these kernel files, however they were launched and timed."""
        return without_versions(source_hash) == self.hash_of(self.sources)

    def check_arguments(self, file: str, structure: type[ctypes.Structure]) -> None:
        """Refuses a source that lacks a field of the structure that the launch passes it."""
        words = set(re.findall(r"\w+", self.sources.text(file)))
        if absent := [field[0] for field in structure._fields_ if field[0] not in words]:
            raise self.another_version(file, f"its arguments lack {', '.join(absent)}")

    def another_version(self, file: str, cause: object) -> InputError:
        """The error for a file of a changed copy that this version's Python cannot build or launch."""
        return InputError(
            f"{file} is from another version of the workbench ({cause}). A folder replaces only the kernels' "
            f"source, so make your change in a new copy of kernels/{self.name}; or sweep the folder with the "
            "version that it came from, and compare the two stores"
        )

    def build_inputs(self, config: Config, arch: Architecture, spec: GemmSpec) -> Sequence[str]:
        """What `build` gives the compiler for a legal config: the generated source and the options.

        A reading is reused only while these stay the same. They should also key the build cache.
        """
        return ()

    @abstractmethod
    def dtypes(self, arch: Architecture) -> tuple[str, ...]:
        """The datatypes that it has on `arch`, the default first. Empty where it cannot target `arch`."""

    @abstractmethod
    def knobs(self, arch: Architecture, dtype: str) -> tuple[Knob, ...]:
        """Its knobs, the slowest-varying first."""

    @abstractmethod
    def kernel_name(self, config: Config, spec: GemmSpec) -> str:
        """A label that tells this config from the family's others."""

    @abstractmethod
    def compiler(self, arch: Architecture) -> str:
        """The compiler's name and version. Raises a ToolchainError that says what to install."""

    @abstractmethod
    def build(self, config: Config, arch: Architecture, spec: GemmSpec) -> Artifact:
        """Compiles a legal config, with no GPU. Raises a CompileError."""

    @abstractmethod
    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        """Does all the untimed set-up. The launch keeps alive whatever it needs."""

    def build_ahead(self, config: Config, arch: Architecture, spec: GemmSpec) -> Artifact:
        """`build` in the compile pool, whose processes launch nothing and so may do more."""
        return self.build(config, arch, spec)

    def bind_each(self, artifact: Artifact, copies: Sequence[Operands]) -> Iterator[Launch]:
        """A launch for each copy of the operands. They never run at once, so they may share a workspace."""
        return (self.bind(artifact, operands) for operands in copies)

    def rebindable(self, artifact: Artifact, like: Operands) -> RebindableLaunch | None:
        """A launch for any operands with the sizes and strides of `like`, aligned to 16 bytes.

        A family that has none is bound anew for each call of `matmul`, which takes the host much longer.
        """
        return None

    def resizer(self, artifact: Artifact, like: Operands) -> Resizer | None:
        """A quicker `rebindable`, for one thread and for operands that differ from `like` only in M."""
        return None

    def load(self, artifact: Artifact, device: Array) -> None:
        """Puts a built kernel on a torch device, so that its first launch does not have to."""

    def dtype_named(self, name: str) -> str:
        """The datatype that `name` means to this family."""
        return datatype(name).name

    def space(self, arch: Architecture, dtype: str) -> SearchSpace:
        """The values of the knobs that a sweep does not name."""
        return SearchSpace.of_defaults(self.knobs(arch, dtype))

    def with_new_knobs(self, config: Config, arch: Architecture, dtype: str) -> Config | None:
        """A stored config, in which each knob that is newer takes the value that a sweep gives it.

        None if it still lacks a knob, as a config for another vendor's GPU does.
        """
        knobs = [knob for knob in self.knobs(arch, dtype) if knob.closed]
        names = {knob.name for knob in knobs}
        if config.keys() < names:
            usual = {knob.name: knob.default[0] for knob in knobs if len(knob.default) == 1}
            config = Config(usual | dict(config))
        return config if config.keys() >= names else None

    def for_compiling(self) -> "Family":
        """The family as it is in a sweep that only compiles."""
        return self

    def for_timing(self) -> "Family":
        """The family as it is in a sweep that runs it."""
        return self

    def for_interpreting(self) -> "Family":
        """A GPU family as it is checked on the CPU. It is `interpreted` only if it can be."""
        return self

    def spec(self, problem: Problem) -> GemmSpec:
        return problem.spec

    def reject_spec(self, arch: Architecture, spec: GemmSpec) -> str | None:
        """Why no config of this family can solve problems of this kind."""
        if spec.dtype not in self.dtypes(arch):
            return f"{self.name} has no {spec.dtype} on {arch.name}, only {', '.join(self.dtypes(arch))}"
        if spec.layout not in self.layouts:
            return f"{self.name} has no layout {spec.layout}, only {', '.join(self.layouts)}"
        if spec.d_operands and not self.fuses(spec):
            return f"{self.name} cannot add {', '.join(spec.d_operands)} to {spec.dtype}"
        return self.lacks(spec)

    def fuses(self, spec: GemmSpec) -> bool:
        """Whether its epilogue can add this spec's D operands."""
        return self.adds_d_operands

    def lacks(self, spec: GemmSpec) -> str | None:
        """Says which of the spec's features it does not have, if any."""
        missing = [phrase for feature, phrase in spec.features.items() if not self.has_feature(feature, spec)]
        return f"{self.name} has no {' and no '.join(missing)}" if missing else None

    def has_feature(self, feature: str, spec: GemmSpec) -> bool:
        return feature in self.features

    def reject(self, config: Config, arch: Architecture, spec: GemmSpec) -> str | None:
        """Why this config is illegal whatever the shape."""
        return None

    def moves(self, config: Config, arch: Architecture, spec: GemmSpec) -> Iterator[Mapping[str, KnobValue]]:
        """The changes that refinement tries on a good config. They need not be legal."""
        for knob in self.knobs(arch, spec.dtype):
            if knob.name in config:
                yield from ({knob.name: value} for value in knob.neighbours(config[knob.name]))

    def fitted_to(self, problem: Problem, config: Config, cus: int) -> Iterator[Config]:
        """Legal configs that refinement tries too: this good one, with tiles that suit the problem's size."""
        return iter(())

    def resolve(self, config: Config, arch: Architecture, spec: GemmSpec) -> Config:
        """A legal config with values such as "auto" replaced by what they come to."""
        return config

    def constraints(self, config: Config, arch: Architecture, spec: GemmSpec) -> Sequence[ShapeConstraint]:
        """What a legal config asks of M, N and K."""
        return ()

    def roundings(self, config: Config, spec: GemmSpec) -> int:
        """How many partial sums of an element it rounds to the output type. The check allows for each."""
        return 1

    def disassemble(self, artifact: Artifact) -> str:
        """The kernel's machine code as text. Empty for a family that has none to show."""
        return ""

    def inspect(self, artifact: Artifact) -> BuildStats:
        """The build's stats, with what the machine code adds. Slow, so only compile-only sweeps ask."""
        text = self.disassemble(artifact)
        stats = artifact.stats | ({"code_hash": code_hash(text)} if text else {})
        return inspect_machine_code(text, artifact.arch, artifact.spec, stats)

    def source_text(self, artifact: Artifact) -> str:
        """The source that was compiled for this kernel. A build leaves it in a file named `instance.*`."""
        files = sorted(artifact.folder.glob("instance.*")) if artifact.folder else []
        return "\n".join(path.read_text() for path in files)


def without_versions(source_hash: str) -> str:
    """The part of a `source_hash` that stands for the kernel files."""
    return source_hash.partition("-")[0]


def not_among(knob: str, value: object, accepted: Iterable[object]) -> str | None:
    """The reason to reject a value that is not one of those accepted."""
    accepted = list(accepted)
    return None if value in accepted else f"{knob}={value} is not one of {', '.join(map(str, accepted))}"


@dataclass(frozen=True)
class Batch:
    """The kernels of one problem that a `DrivenFamily` measures in one go."""

    problem: Problem
    artifacts: tuple[Artifact, ...]
    device: Device
    kernel_timeout_s: float
    """The engine gives the whole batch ten times this for each kernel."""


class DrivenFamily(Family):
    """A family whose kernels run only inside an outside benchmark program, which also times them."""

    @abstractmethod
    def measure(self, batch: Batch) -> list[Reading]:
        """One reading for each artifact, in order. Runs in a worker, under the device's lock."""

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        raise UnsupportedError(f"{self.name} kernels run only through their own driver")
