"""A kernel file that names a kernel in a `.cu` or `.hip` file, which the workbench compiles and launches."""

import ctypes
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

from workbench.families.base import Artifact, Launch, RebindableLaunch, UnsupportedError
from workbench.families.user.describe import Description
from workbench.families.user.family import UserFamily
from workbench.model.architecture import Architecture
from workbench.model.config import Config, KnobValue, SearchSpace
from workbench.model.errors import InputError, one_line
from workbench.model.problem import Problem
from workbench.model.spec import D_OPERANDS, GemmSpec
from workbench.numerics.arrays import Operands
from workbench.toolchains import single_kernel
from workbench.toolchains.cache import BuildStats, CompileError, cached_build
from workbench.toolchains.gpu_driver import Addresses, KernelFunction, enter_context
from workbench.toolchains.single_kernel import CompiledKernel, Parameter

_IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*")
_NOMINAL_SIZE = 4096
_INTEGERS = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}
_WANTED = {"p": "a tensor's name or None", "i": "a whole number", "f": "a number", "s": "a ctypes structure"}


@dataclass(frozen=True)
class LaunchPlan:
    """What the file's `launch` returns."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: Sequence[Any]
    shared_bytes: int = 0

    @classmethod
    def of(cls, given: object) -> "LaunchPlan":
        required = {"grid", "block", "arguments"}
        if not isinstance(given, Mapping) or not required <= given.keys() <= {*required, "shared_bytes"}:
            found = f"the keys {', '.join(given)}" if isinstance(given, Mapping) else type(given).__name__
            raise TypeError(
                f"launch() must return grid, block, arguments and maybe shared_bytes, not {found}"
            )
        grid, block = (_three_sizes(name, given[name]) for name in ("grid", "block"))
        return cls(grid, block, list(given["arguments"]), operator.index(given.get("shared_bytes", 0)))


class NativeFamily(UserFamily):
    """The knobs that ENTRY names are template arguments, and the others are macros."""

    builds_ahead = True

    def __init__(self, description: Description, space: SearchSpace) -> None:
        assert description.native is not None
        self._kernel = description.native
        super().__init__(description, space)

    def check_knob(self, name: str) -> None:
        code = (self.sources.text(file) for file in self.sources.files if not file.endswith(".py"))
        used = set(_IDENTIFIER.findall(" ".join([*code, *self._kernel.entries.values()])))
        if name not in used and name not in self.description.keywords:
            file = PurePosixPath(self._kernel.file).name
            raise InputError(f"SPACE has the knob {name!r}, which neither {file}, ENTRY nor launch() names")

    def dtypes(self, arch: Architecture) -> tuple[str, ...]:
        vendor = single_kernel.VENDORS[PurePosixPath(self._kernel.file).suffix]
        return self.description.dtypes if arch.vendor == vendor else ()

    def fuses(self, spec: GemmSpec) -> bool:
        """Only `launch` can tell, by the tensors among its arguments."""
        return True

    def reject(self, config: Config, arch: Architecture, spec: GemmSpec) -> str | None:
        broken = (knob for knob, value in config.items() if re.search(r"[\\\r\n]", str(value)))
        return next((f"{knob} must be one line of C++, with no backslash" for knob in broken), None)

    def compiler(self, arch: Architecture) -> str:
        return single_kernel.compiler_version(arch)

    def build_inputs(self, config: Config, arch: Architecture, spec: GemmSpec) -> list[str]:
        entry, macros = self._instance(config, spec)
        source = single_kernel.instance_source(self._kernel.file, entry, macros, arch)
        return [source, *single_kernel.default_options(arch), *self._kernel.options]

    def build(self, config: Config, arch: Architecture, spec: GemmSpec) -> Artifact:
        source, *options = self.build_inputs(config, arch, spec)
        beside = PurePosixPath(self.description.main).parent
        placed = [f"-I{beside / each[2:]}" if each.startswith("-I") else each for each in options]

        def make(folder: Path) -> BuildStats:
            entry, macros = self._instance(config, spec)
            try:
                return single_kernel.compile_kernel(source, entry, self.sources, placed, arch, folder)
            except CompileError as error:
                raise CompileError(f"{error}{self._template_advice(macros)}") from None

        self.copy_sources()  # By that copy, results find their file again.
        key = [self.compiler(arch), self.sources.hash, source, *options]
        artifact = Artifact(config, arch, spec, *cached_build(arch.name, key, make))
        return replace(artifact, stats=artifact.stats | self._launch_stats(artifact))

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        return next(self.bind_each(artifact, [operands]))

    def bind_each(self, artifact: Artifact, copies: Sequence[Operands]) -> Iterator[Launch]:
        """The copies share one list of parameters, since the driver reads it during each launch."""
        import torch

        rebindable = self.rebindable(artifact, copies[0])

        def launch(addresses: Mapping[str, int], _alive: Operands) -> None:
            rebindable.launch(addresses, torch.cuda.current_stream().cuda_stream)

        for operands in copies:
            yield partial(launch, {name: x.data_ptr() for name, x in operands.by_name().items()}, operands)

    def rebindable(self, artifact: Artifact, like: Operands) -> RebindableLaunch:
        assert artifact.folder is not None
        kernel = CompiledKernel.load(artifact.folder, artifact.arch)
        plan = self._plan(artifact.config, like.problem)
        parameters, addresses = _parameters(kernel.parameters, plan.arguments, like.problem)
        enter_context()
        function = _loaded(kernel, artifact.arch.vendor, plan.block, plan.shared_bytes, like.a.device)
        start = function.launcher(plan.grid, parameters)

        def launch(operands: Mapping[str, int], stream: int) -> None:
            addresses.move(operands)
            start(stream)

        return RebindableLaunch(launch)

    def disassemble(self, artifact: Artifact) -> str:
        assert artifact.folder is not None
        return single_kernel.disassembly(artifact.folder, artifact.arch)

    def source_text(self, artifact: Artifact) -> str:
        entry, macros = self._instance(artifact.config, artifact.spec)
        settings = ", ".join([entry, *(f"{name}={value}" for name, value in macros.items())])
        return f"{self.sources.text(self._kernel.file)}\n// Compiled as {settings}\n"

    def _instance(self, config: Config, spec: GemmSpec) -> tuple[str, dict[str, str]]:
        """The entry with its template arguments, and the macros. A knob that is None is left undefined."""
        values = {name: _as_cpp(value) for name, value in self.own_knobs(config).items() if value is not None}
        pattern = self._kernel.entries[spec.dtype]
        macros = {name: text for name, text in values.items() if name not in _IDENTIFIER.findall(pattern)}
        return _IDENTIFIER.sub(lambda word: values.get(word[0], word[0]), pattern), macros

    def _template_advice(self, macros: Mapping[str, str]) -> str:
        """A macro that has a template parameter's name breaks the template, with an error that hides why."""
        code = " ".join(self.sources.text(file) for file in self.sources.files if not file.endswith(".py"))
        heads = ",".join(re.findall(r"\btemplate\s*<([^<>]*)>", code))
        declared = re.findall(r"(?:^|,)[\w\s:]+\s(\w+)\s*(?=[,=]|$)", heads)
        if not (clashing := ", ".join(name for name in dict.fromkeys(declared) if name in macros)):
            return ""
        return f"; ENTRY must name the knobs that are template parameters ({clashing}), or they become macros"

    def _plan(self, config: Config, problem: Problem) -> LaunchPlan:
        module, knobs = self.imported_for(problem, config).module, self.own_knobs(config)
        if not self.description.takes_any_keyword:
            knobs = {name: value for name, value in knobs.items() if name in self.description.keywords}
        return LaunchPlan.of(module.launch(problem, **knobs, **self.feature_keywords(problem)))

    def _launch_stats(self, artifact: Artifact) -> BuildStats:
        """The threads and the shared memory of a launch on a large problem. Its arguments are checked too."""
        assert artifact.folder is not None
        spec, kernel = artifact.spec, CompiledKernel.load(artifact.folder, artifact.arch)
        counts: dict[str, Any] = {"batch": 1 + spec.batched, "experts": 1 + spec.grouped}
        problem = Problem(_NOMINAL_SIZE, _NOMINAL_SIZE, _NOMINAL_SIZE, **spec.options, **counts)
        try:
            plan = self._plan(artifact.config, problem)
            _parameters(kernel.parameters, plan.arguments, problem)
        except UnsupportedError:
            return {}
        except Exception as error:
            raise CompileError(self.located(error)) from None
        x, y, z = plan.block
        return {"threads": x * y * z, "shared_bytes": artifact.stats["shared_bytes"] + plan.shared_bytes}


def _as_cpp(value: KnobValue) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _three_sizes(name: str, given: Any) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not 1 <= len(sizes) <= 3 or not all(hasattr(size, "__index__") and 0 < size < 2**31 for size in sizes):
        raise TypeError(f"launch()'s {name} must be up to three whole numbers above 0, not {given!r}")
    return (*map(int, sizes), 1, 1)[:3]


def _names_a_tensor(given: object) -> bool:
    """Of any problem. For a tensor that the present problem lacks, the kernel gets a null pointer."""
    return isinstance(given, str) and (
        given in ("a", "b", "out", "offsets", *D_OPERANDS) or given[:2] in ("a_", "b_")
    )


def _parameters(
    declared: Sequence[Parameter], arguments: Sequence[Any], problem: Problem
) -> tuple[list[Any], Addresses]:
    """The arguments as ctypes values of the kernel's own types, and which of them are tensors' addresses."""
    if len(arguments) != len(declared):
        raise TypeError(f"launch() gives {len(arguments)} arguments, and the kernel takes {len(declared)}")
    tensors, values, addresses = problem.tensors(), list[Any](), Addresses()
    for position, ((kind, nbytes), given) in enumerate(zip(declared, arguments, strict=True), 1):
        if kind == "p" and (given is None or _names_a_tensor(given)):
            values.append(pointer := ctypes.c_uint64(0))
            addresses.pointers += [(given, pointer)] if given in tensors else []
        elif kind == "i" and hasattr(given, "__index__"):
            if not -(2 ** (8 * nbytes - 1)) <= given < 2 ** (8 * nbytes):
                raise UnsupportedError(f"its argument {position}, {given}, does not fit in {nbytes} bytes")
            values.append(_INTEGERS[nbytes](operator.index(given)))
        elif kind == "f" and hasattr(given, "__float__"):
            values.append((ctypes.c_float if nbytes == 4 else ctypes.c_double)(float(given)))
        elif kind == "s" and isinstance(given, ctypes.Structure) and ctypes.sizeof(given) == nbytes:
            values.append(given)
        else:
            detail = {"p": f" ({', '.join(tensors)})", "s": f" of {nbytes} bytes"}.get(kind, "")
            shown = one_line(repr(given), 40)
            raise TypeError(f"launch()'s argument {position} must be {_WANTED[kind]}{detail}, not {shown}")
    if absent := tensors.keys() - {name for name, _ in addresses.pointers}:
        if absent & {"a", "b", "out"}:
            raise TypeError(f"launch()'s arguments lack {', '.join(sorted(absent))}")
        raise UnsupportedError(f"its launch() does not pass {', '.join(sorted(absent))}")
    return values, addresses


@cache
def _loaded(
    kernel: CompiledKernel, vendor: str, block: tuple[int, ...], shared_bytes: int, device: object
) -> KernelFunction:
    function = KernelFunction(vendor, kernel.binary, kernel.symbol, block, shared_bytes)
    if vendor == "nvidia" and shared_bytes:
        function.allow_shared_bytes()
    return function
