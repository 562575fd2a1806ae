"""Compiling a Triton kernel for any target with no GPU, into a binary that launches without Triton."""

import contextlib
import importlib.metadata
import importlib.util
import io
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

from workbench.model.architecture import Architecture
from workbench.model.errors import ToolchainError, one_line
from workbench.model.instructions import matrix_instructions
from workbench.toolchains.cache import BuildStats, CompileError, cached_build
from workbench.toolchains.command import diagnosis
from workbench.toolchains.machine_code import disassemble_cubin
from workbench.toolchains.nvrtc import ptxas_stats

BINARY = "kernel.bin"
ASSEMBLY = "kernel.s"
TENSOR_MAP_BYTES = 128
POINTER_BYTES = 8

_INTERFACE = "launch.json"
_BINDER = "dynamic_func"
"""Triton's name for the function that it generates to bind a launch's arguments."""


class LaunchArgumentsError(TypeError):
    """A launch has too few or too many arguments for its kernel, or gives one twice."""


@dataclass(frozen=True)
class KernelInterface:
    """What a launch has to know about a compiled kernel."""

    entry: str
    threads: int
    shared_bytes: int
    tensor_memory_columns: int
    types: dict[str, str]
    """Triton's type for each argument, in order."""
    boxes: dict[str, list[int]]
    """For each descriptor, the shape of the block that one TMA copy moves."""
    swizzles: dict[str, int]
    spare_pointers: int
    """Triton appends pointers to scratch memory, which these kernels do not use."""

    def save(self, folder: Path) -> None:
        (folder / _INTERFACE).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "KernelInterface":
        return cls(**json.loads((folder / _INTERFACE).read_bytes()))


def read_interface(kernel: Any, types: Mapping[str, str], arch: Architecture) -> KernelInterface:
    """Refuses a kernel whose parameters are not those that a launch will pass, whatever Triton's version."""
    metadata = kernel.metadata
    expected = [size for name in types.values() for size in parameter_bytes(name)]
    found = (
        _amd_parameters(kernel.asm["amdgcn"]) if arch.vendor == "amd" else _ptx_parameters(kernel.asm["ptx"])
    )
    spare = len(found) - len(expected)
    descriptors = [name for name, type_name in types.items() if type_name.startswith("tensordesc")]
    layouts = getattr(metadata, "tensordesc_meta", None) or []
    scratch = any(getattr(metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile"))
    if found != expected + [POINTER_BYTES] * spare or len(layouts) != len(descriptors) or scratch:
        raise CompileError(
            "this Triton passes kernel parameters in an unknown way; Triton 3.6 is known to work"
        )
    assert arch.wave_size is not None
    return KernelInterface(
        entry=metadata.name,
        threads=metadata.num_warps * arch.wave_size,
        shared_bytes=metadata.shared,
        tensor_memory_columns=getattr(metadata, "tmem_size", None) or 0,
        types=dict(types),
        boxes={name: list(layout["block_size"]) for name, layout in zip(descriptors, layouts, strict=True)},
        swizzles={name: layout["swizzle"] for name, layout in zip(descriptors, layouts, strict=True)},
        spare_pointers=spare,
    )


def parameter_bytes(type_name: str) -> list[int]:
    """A descriptor becomes a tensor map, then a size and a stride for each axis."""
    if type_name.startswith("tensordesc"):
        rank = type_name.count(",") + 1
        return [TENSOR_MAP_BYTES, *[4] * rank, *[8] * rank]
    return [POINTER_BYTES if type_name.startswith("*") else int(type_name[1:]) // 8]


def _ptx_parameters(ptx: str) -> list[int]:
    declared = ptx.partition(".visible .entry")[2].partition(")")[0]
    found = re.findall(r"\.param [^,]*?\.[busf](\d+) [^,\[]*(?:\[(\d+)\])?", declared)
    return [int(bits) // 8 * int(length or 1) for bits, length in found]


def _amd_parameters(assembly: str) -> list[int]:
    """Without the hidden parameters, which the runtime fills in itself."""
    found = re.findall(r"\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", assembly)
    return [int(size) for size, kind in found if not kind.startswith("hidden")]


_OLDEST = (3, 6)
_FIRST_WITH_ASYNC_COPIES = (3, 8)
_DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")
_CHANGES_THE_CODE = re.compile(
    r"TRITON_(PTXAS.*|HIP_.*|DEBUG|DEFAULT_FP_FUSION|ENABLE_ASAN)|AMDGCN_(USE|SCALARIZE).*"
    r"|DISABLE_(LLVM_OPT|MMA_V\d|PTXAS_OPT)|PTXAS_OPTIONS"
)
_PLAIN_SETTINGS = {
    "TRITON_DISABLE_LINE_INFO": "1",
    "TRITON_INTERPRET": "0",
    "TRITON_KERNEL_OVERRIDE": "0",
    "TRITON_OVERRIDE_ARCH": "",
}
_GFX125_PRELOADED_BYTES = 96
"""With more, LLVM fills all 32 user SGPRs, and its own assembler then refuses the kernel."""
_AMD_STATS = {"registers": "vgpr_count", "spill_bytes": "private_segment_fixed_size"}


def compiler_version() -> str:
    """Triton's version, with any environment variable that changes what it emits."""
    settings = [
        f"{name}={os.environ[name]}" for name in sorted(filter(_CHANGES_THE_CODE.fullmatch, os.environ))
    ]
    return " ".join([f"Triton {_installed_version()}", *settings])


def uses_matrix_instructions(arch: Architecture, dtype: str) -> bool:
    """Whether `tl.dot` becomes any. Triton leaves Turing's unused, and 3.6 gfx1250's dense WMMAs."""
    if "gfx125" in arch.instructions and not dtype.startswith("mx"):
        return _installed_release() > _OLDEST
    return "mma_turing" not in arch.instructions and bool(matrix_instructions(arch, dtype))


def copies_directly_to_lds(arch: Architecture) -> bool:
    """Whether an AMD kernel's loads bypass the registers, so that each stage needs a buffer in LDS."""
    able = "cdna4" in arch.instructions or "gfx125" in arch.instructions
    return able and _installed_release() >= _FIRST_WITH_ASYNC_COPIES


def require_target(arch: Architecture) -> None:
    """Raises a ToolchainError if the installed Triton cannot compile any kernel for `arch`."""
    own_ptxas = "TRITON_PTXAS_BLACKWELL_PATH" in os.environ
    if arch.name == "sm_110" and _release(_installed_version()) == _OLDEST and not own_ptxas:
        raise ToolchainError(
            "Triton 3.6's ptxas has no sm_110: pip install 'triton>=3.7', "
            "or set TRITON_PTXAS_BLACKWELL_PATH to the ptxas of CUDA 13"
        )


def _installed_release() -> tuple[int, ...]:
    """With no Triton, kernels can still be listed. The rules are then those of the oldest."""
    try:
        return _release(_installed_version())
    except ToolchainError:
        return _OLDEST


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@cache
def _installed_version() -> str:
    advice = "pip install 'triton>=3.6', or a PyTorch build for your GPU, which brings its own"
    spec = importlib.util.find_spec("triton")
    for name in _DISTRIBUTIONS if spec and spec.origin else ():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(name)
            if _release(version) < _OLDEST:
                raise ToolchainError(f"Triton {version} is too old: {advice}")
            return version
    raise ToolchainError(f"Triton is missing: {advice}")


def compile_kernel(
    source: Path,
    entry: str,
    types: Mapping[str, str],
    aligned: Collection[str],
    options: Mapping[str, Any],
    arch: Architecture,
) -> BuildStats:
    """Leaves the binary and its `KernelInterface` beside `source`.

    The `aligned` arguments are multiples of 16. Those with no type are None, and no parameter of the binary.
    """
    log = io.StringIO()
    with _fresh_settings(), contextlib.redirect_stdout(log):
        triton = _warmed_up()
        started = time.perf_counter()
        try:
            function = load_kernel(source, entry)
            types = _in_argument_order(function, types)
            with _preloading_within_limits(types, arch):
                kernel = triton.compile(
                    _specialised(triton, function, types, aligned),
                    target=target_of(arch),
                    options=dict(options),
                )
        except OSError:
            raise
        except Exception as error:  # The front end, MLIR and ptxas each raise their own kind.
            raise CompileError(cause(error)) from None
    stats: BuildStats = {"compile_s": round(time.perf_counter() - started, 3)}
    read_interface(kernel, types, arch).save(source.parent)
    return stats | _saved(kernel, source.parent, arch, log.getvalue())


@contextlib.contextmanager
def compiling_launches(arch: Architecture, to_run: bool) -> Iterator[dict[Path, BuildStats]]:
    """Inside it, launching a Triton kernel compiles it and runs nothing. Triton's driver must be of `arch`.

    It gives each kernel's entry in the build cache, with its stats. With `to_run`, the kernels also go into
    Triton's own cache, where a process that really launches them finds them.
    """
    built: dict[Path, BuildStats] = {}
    with contextlib.nullcontext() if to_run else _fresh_settings():
        triton = _warmed_up()
        jit = triton.runtime.jit
        compile_and_launch, compile_source = jit.JITFunction.run, triton.compiler.compile

        def only_compile(function: Any, *arguments: Any, **options: Any) -> Any:
            try:
                return compile_and_launch(function, *arguments, **options | {"warmup": True})
            except TypeError as error:
                if not str(error).startswith(_BINDER):
                    raise
                raise LaunchArgumentsError(str(error).replace(_BINDER, function.__name__)) from None

        def compile_once(source: Any, target: Any, options: Mapping[str, Any]) -> Any:
            compile_it = partial(compile_source, source, target=target, options=options)
            key = [compiler_version(), source.hash(), repr(sorted(options.items())), str(to_run)]
            folder, built[folder] = cached_build(arch.name, key, partial(_compiled_afresh, compile_it, arch))
            _give_to_triton(triton, folder)
            return compile_it()

        with (
            mock.patch.object(jit.JITFunction, "run", only_compile),
            mock.patch.object(triton.compiler, "compile", compile_once),
            mock.patch.object(triton.runtime.Autotuner, "check_disk_cache", _without_disk_cache),
        ):
            yield built


def _without_disk_cache(tuner: Any, key: Any, configs: Any, benchmark: Callable[[], None]) -> bool:
    """An autotuner with `cache_results` must not keep the times of launches that ran nothing."""
    benchmark()
    return False


def _compiled_afresh(compile_it: Callable[[], Any], arch: Architecture, folder: Path) -> BuildStats:
    """Also keeps the files of Triton's own cache entry, in a subfolder that is named by its key."""
    log, started = io.StringIO(), time.perf_counter()
    with _fresh_settings(only_the_cache=True), contextlib.redirect_stdout(log):
        kernel = compile_it()
        stats = _saved(kernel, folder, arch, log.getvalue())
        (folder / kernel.hash).mkdir()
        for name, path in kernel.metadata_group.items():
            shutil.copyfile(path, folder / kernel.hash / name)
    return stats | {"compile_s": round(time.perf_counter() - started, 3)}


def _give_to_triton(triton: Any, folder: Path) -> None:
    """Puts what `_compiled_afresh` kept into Triton's cache, unless that has it."""
    (metadata,) = folder.glob("*/*.json")
    manager = triton.runtime.cache.get_cache_manager(metadata.parent.name)
    if not manager.get_group(metadata.name):
        files = {path.name: manager.put(path.read_bytes(), path.name) for path in metadata.parent.iterdir()}
        manager.put_group(metadata.name, files)


def target_of(arch: Architecture) -> Any:
    from triton.backends.compiler import GPUTarget

    backend = ("hip", arch.name) if arch.vendor == "amd" else ("cuda", int(arch.name.removeprefix("sm_")))
    return GPUTarget(*backend, arch.wave_size)


def _saved(kernel: Any, folder: Path, arch: Architecture, log: str) -> BuildStats:
    """Writes a compiled kernel's binary and assembly, and gives its stats. `log` has ptxas's report."""
    assert arch.wave_size is not None
    (folder / BINARY).write_bytes(kernel.kernel)
    (folder / ASSEMBLY).write_text(assembly := kernel.asm["amdgcn" if arch.vendor == "amd" else "ptx"])
    stats = {"shared_bytes": kernel.metadata.shared, "threads": kernel.metadata.num_warps * arch.wave_size}
    if arch.vendor == "nvidia":
        return stats | ptxas_stats(log)
    found = {name: re.search(rf"\.{key}:\s+(\d+)", assembly) for name, key in _AMD_STATS.items()}
    return stats | {name: int(match[1]) for name, match in found.items() if match}


def _in_argument_order(function: Any, types: Mapping[str, str]) -> dict[str, str]:
    if missing := [name for name in types if name not in function.arg_names]:
        raise CompileError(f"the kernel has no argument {', '.join(missing)}")
    return {name: types[name] for name in function.arg_names if name in types}


def _specialised(triton: Any, function: Any, types: Mapping[str, str], aligned: Collection[str]) -> Any:
    names = function.arg_names
    hints = {(names.index(name),): [["tt.divisibility", 16]] for name in types if name in aligned}
    absent = {name: None for name in names if name not in types}
    signature = {name: types.get(name, "constexpr") for name in names}
    return triton.compiler.ASTSource(function, signature, absent, hints)


def _preloading_within_limits(types: Mapping[str, str], arch: Architecture) -> Any:
    """Stops Triton from preloading the arguments into SGPRs, where gfx125x has too few for them."""
    nbytes = sum(size for name in types.values() for size in parameter_bytes(name))
    if "gfx125" not in arch.instructions or nbytes <= _GFX125_PRELOADED_BYTES:
        return contextlib.nullcontext()
    return mock.patch("triton._C.libtriton.amd.set_all_fn_arg_inreg", create=True)


def disassembly(folder: Path, arch: Architecture) -> str:
    """For AMD, Triton's own assembly is the machine code. PTX is not, so a cubin is disassembled."""
    return (folder / ASSEMBLY).read_text() if arch.vendor == "amd" else disassemble_cubin(folder / BINARY)


def load_kernel(source: Path, entry: str) -> Any:
    # Not imported, which would leave bytecode in the cache entry.
    names: dict[str, Any] = {"__name__": source.stem}
    exec(compile(source.read_bytes(), source, "exec"), names)
    return names[entry]


@cache
def _warmed_up() -> Any:
    """Imports Triton and lets it hash its own installation, which is no part of a kernel's compile time."""
    import triton

    with contextlib.suppress(AttributeError):
        triton.runtime.cache.triton_key()
    return triton


@contextlib.contextmanager
def _fresh_settings(only_the_cache: bool = False) -> Iterator[None]:
    """Points Triton at an empty cache: a hit would falsify the compile time, and skip ptxas's report.

    With `only_the_cache`, the user's other settings stay. They are part of the key of Triton's own cache.
    """
    with tempfile.TemporaryDirectory(prefix="triton-") as scratch:
        settings = {
            "TRITON_CACHE_DIR": scratch,
            "TRITON_DUMP_PTXAS_LOG": "1",
            "TRITON_STORE_BINARY_ONLY": "0",
        }
        settings |= {} if only_the_cache else _PLAIN_SETTINGS
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings:
                os.environ.pop(name, None)
            os.environ.update(before)


def cause(error: BaseException) -> str:
    """The innermost error, in one line. Triton wraps it once for each function that it passed through."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    fatal = [line for line in text.splitlines() if re.match(r"ptxas.*(fatal|error)", line)]
    return one_line(f"{type(error).__name__}: {fatal[0] if fatal else diagnosis(text)}")
