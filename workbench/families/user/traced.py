"""Running a kernel file's Triton kernels with no GPU: to compile them, or in Triton's interpreter.

To compile them, the file's own host code runs on tensors that have shapes and no data.
"""

from dataclasses import dataclass, field
from pathlib import Path

from workbench.families.base import Artifact, Launch, UnsupportedError
from workbench.families.user.autotuned import autotuners, triton_objects
from workbench.families.user.family import UserFamily
from workbench.families.user.pretence import USUAL_CARD, pretending_a_gpu
from workbench.model.architecture import CPU, Architecture, architecture
from workbench.model.config import Config
from workbench.model.errors import ToolchainError, WorkbenchError, one_line
from workbench.model.problem import Problem
from workbench.model.spec import GemmSpec
from workbench.numerics.arrays import Operands, TorchArrays
from workbench.numerics.inputs import as_operands
from workbench.toolchains import triton_compiler
from workbench.toolchains.cache import BuildStats, CompileError, CompilerCrashError


@dataclass(frozen=True)
class _SizedSpec(GemmSpec):
    """Host code can pass any size as a constant, so each problem gets its own build."""

    problem: Problem | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class _Traced(Artifact):
    """Its `folder` has the file's sources."""

    kernels: tuple[Path, ...] = ()
    """The cache entry of each kernel that it launches."""


def problem_in(spec: GemmSpec) -> Problem:
    """The problem that one of this module's families made `spec` for."""
    assert isinstance(spec, _SizedSpec)
    assert spec.problem is not None
    return spec.problem


class _WithoutGpu(UserFamily):
    """Its subclasses import the file and hide the GPUs from their process, which must be a worker."""

    builds_ahead = True

    def spec(self, problem: Problem) -> GemmSpec:
        return _SizedSpec(**vars(problem.spec), problem=problem)

    def compiler(self, arch: Architecture) -> str:
        if ", torch " not in (versions := super().compiler(arch)):
            raise ToolchainError(f"{self.name} is called with torch tensors: pip install torch")
        return versions


class TracedFamily(_WithoutGpu):
    """A kernel file in a sweep that only compiles."""

    to_run = False

    def compiler(self, arch: Architecture) -> str:
        if not self.to_run:
            triton_compiler.require_target(arch)
        return super().compiler(arch)

    def build(self, config: Config, arch: Architecture, spec: GemmSpec) -> Artifact:
        return self._trace(super().build(config, arch, spec))

    def _trace(self, copied: Artifact) -> Artifact:
        config, arch, spec, problem = copied.config, copied.arch, copied.spec, problem_in(copied.spec)
        with triton_compiler.compiling_launches(arch, self.to_run) as built, pretending_a_gpu(arch, "meta"):
            arrays, tensors = TorchArrays("meta"), problem.tensors(arch.fp8)
            stored = {name: arrays.empty(each.stored_shape, each.dtype) for name, each in tensors.items()}
            try:
                self.bind(copied, as_operands(problem, stored, stored["out"]))()
            except (WorkbenchError, CompilerCrashError):
                raise
            except (Exception, SystemExit) as error:
                self._failed(error)
        if not built and not self.to_run:
            raise CompileError("it launched no Triton kernel")
        return _Traced(config, arch, spec, copied.folder, _together(list(built.values())), tuple(built))

    def disassemble(self, artifact: Artifact) -> str:
        """Of every kernel that it launches, in turn."""
        assert isinstance(artifact, _Traced)
        return "\n".join(triton_compiler.disassembly(folder, artifact.arch) for folder in artifact.kernels)

    def _failed(self, error: BaseException) -> None:
        if isinstance(error, UnsupportedError):
            raise error
        raise CompileError(self._located(error)) from None

    def _located(self, error: BaseException) -> str:
        """The error, after the user's own file and line if those can be told."""
        place = self.place_of(error)
        while error.__cause__ is not None and hasattr(error.__cause__, "node"):
            error = error.__cause__
        source, node = getattr(error, "src", None), getattr(error, "node", None)
        if source and (line := getattr(node, "lineno", None)):
            place = self._line_of(source, line) or place
        return one_line(place + triton_compiler.cause(error))

    def _line_of(self, function: str, line: int) -> str:
        """Triton counts a kernel's lines from its `def`, and does not name its file."""
        header = function.lstrip().partition("\n")[0]
        for name in (name for name in self.sources.files if name.endswith(".py")):
            lines = [each.strip() for each in self.sources.text(name).splitlines()]
            if header.strip() in lines:
                return f"{Path(name).name}:{lines.index(header.strip()) + line}: "
        return ""


class PrecompiledFamily(TracedFamily):
    """A kernel file in a sweep on a GPU. The compile pool fills Triton's cache for the timing worker."""

    to_run = True

    def build(self, config: Config, arch: Architecture, spec: GemmSpec) -> Artifact:
        return UserFamily.build(self, config, arch, spec)

    def build_ahead(self, config: Config, arch: Architecture, spec: GemmSpec) -> Artifact:
        return self._trace(self.build(config, arch, spec))

    def _failed(self, error: BaseException) -> None:
        """Host code may need real data or a real GPU, so any fault but the compiler's is left to the run."""
        from triton.compiler import CompilationError

        if isinstance(error, CompilationError | triton_compiler.LaunchArgumentsError):
            super()._failed(error)


class InterpretedFamily(_WithoutGpu):
    """A GPU kernel file on the CPU, in Triton's interpreter."""

    interpreted = True

    def dtypes(self, arch: Architecture) -> tuple[str, ...]:
        return self.description.dtypes if arch == CPU else ()

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        import workbench.toolchains.triton_interpreter  # noqa: F401

        def launch() -> None:
            with pretending_a_gpu(architecture(USUAL_CARD), "cpu"):
                snapshot = self.imported_for(operands.problem, artifact.config, artifact.folder)
                if not self.description.autotuned:  # With no times to choose by, each takes its first config.
                    for tuner in autotuners(triton_objects(snapshot.module, snapshot.holds)):
                        tuner.configs = tuner.configs[:1]
                UserFamily.bind(self, artifact, operands)()

        return launch

    def located(self, error: BaseException) -> str:
        """The interpreter wraps an error once for each function that it passed through."""
        place = self.place_of(error)
        while error.__cause__ is not None:
            error = error.__cause__
            place = self.place_of(error) or place
        return one_line(f"{place}{type(error).__name__}: {error}")


def _together(stats: list[BuildStats]) -> BuildStats:
    """The stats of several kernels: the sum of their compile times, and the largest of each other figure."""
    largest = {name: max(each.get(name, 0) for each in stats) for one in stats for name in one}
    return largest | ({"compile_s": round(sum(each["compile_s"] for each in stats), 3)} if stats else {})
