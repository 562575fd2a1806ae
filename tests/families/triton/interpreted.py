"""Runs kernels in Triton's interpreter: cases as JSON on stdin, and for each a verdict on stdout.

It is a program of its own because Triton chooses between interpreting and compiling when it is imported.
Everything but the last step is the product's: source, descriptors, arguments, workspace and grid.
"""

import json
import mmap
import sys
import tempfile
import types
from pathlib import Path

import workbench.toolchains.triton_interpreter  # noqa: F401

# isort: split

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.families.code_points import assert_decoded, every_code_point, in_torch
from workbench.families.spaces import expand, parse_space
from workbench.families.triton import launch
from workbench.families.triton.family import TritonFamily
from workbench.families.triton.instance import ENTRY, MATRICES, Instance
from workbench.families.triton.launch import device_tensors
from workbench.model.architecture import architecture
from workbench.model.problem import Problem
from workbench.numerics.arrays import Operands, TorchArrays
from workbench.numerics.decode import decode_rows
from workbench.numerics.inputs import as_operands, draw_inputs
from workbench.numerics.reference import activate, add_d_operands
from workbench.toolchains.cache import Sources
from workbench.toolchains.gpu_driver import DeviceTensor
from workbench.toolchains.triton_compiler import load_kernel

ARRAYS = TorchArrays("cpu")
MARGIN = 16
MAP_NORESERVE = 0x4000
RESIDENT_WORKGROUPS = 3


def rewriting_once(rewrite):
    """Most cases differ only in their constants, so they can share each function's rewritten code."""
    rewritten = {}

    def cached(rewriter):
        function = rewriter.fn
        if function.__code__ not in rewritten:
            rewritten[function.__code__] = rewrite(rewriter)
        first, names = rewritten[function.__code__], function.__globals__
        names.setdefault("interpreter_semantic", interpreter.interpreter_semantic)
        copy = types.FunctionType(first.__code__, names, argdefs=first.__defaults__)
        copy.__annotations__ = first.__annotations__
        return copy

    return cached


def speed_up_interpreter():
    # It patches the language anew for each call of a function, which takes most of its time. Once will do.
    patch_all, scopes = interpreter._patch_lang, {}
    interpreter._LangPatchScope.restore = lambda self: None
    interpreter._patch_lang = lambda fn: (
        scopes.get(fn.__module__) or scopes.setdefault(fn.__module__, patch_all(fn))
    )
    interpreter.FunctionRewriter.rewrite_ast = rewriting_once(interpreter.FunctionRewriter.rewrite_ast)
    # Its copy back to the device is needless on the CPU, and would touch every page of a sparse matrix.
    interpreter.GridExecutor._restore_args_dev = lambda *arguments: None


def empty_asm(asm, constraints, args, *_, **__):
    """The interpreter has no inline assembly. The kernels' is empty, and only orders the machine code."""
    assert asm == ""
    return args[0]


tl.inline_asm_elementwise = empty_asm


def nans(shape, dtype):
    """Bytes of all ones: NaN in every float but FNUZ and FP4, and in E8M0."""
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 0xFF, dtype=torch.uint8).view(dtype)


def surrounded(shape, dtype):
    """A matrix, or a batch of them, among NaNs that a stray read picks up and a stray write spoils."""
    whole = nans((*shape[:-2], shape[-2] + 2 * MARGIN, shape[-1] + 2 * MARGIN), dtype)
    return whole, whole[..., MARGIN:-MARGIN, MARGIN:-MARGIN]


def far_apart(shape, dtype):
    """A tensor whose last rows, or last GEMMs, start over 2^31 elements in. Only touched pages get memory."""
    stride = (2**31 // max(shape[0] - 8, 2) + 15) // 16 * 16
    pages = mmap.mmap(-1, shape[0] * stride * dtype.itemsize, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    view = torch.frombuffer(pages, dtype=dtype).as_strided(shape, (stride, *shape[2:], 1))
    return view, view


def placed(name, drawn, matrix):
    """Room for an input that is stored like `drawn`, with NaNs around it."""
    if name in MATRICES:
        return matrix(drawn.shape, drawn.dtype)[1]
    return nans((drawn.numel() + 2 * MARGIN,), drawn.dtype)[MARGIN:-MARGIN].view(drawn.shape)


def kernel_arguments(instance, operands):
    arguments = instance.arguments(operands.problem, device_tensors(instance.arch, instance.spec, operands))
    for name, value in arguments.items():
        if isinstance(value, DeviceTensor):
            arguments[name] = operands.by_name()[value.operand]
            if instance.types()[name].startswith(("*u8", "tensordesc<u8")):
                arguments[name] = arguments[name].view(torch.uint8)
            if box := instance.boxes().get(name):
                arguments[name] = TensorDescriptor(arguments[name], [*value.shape], [*value.strides], box)
    return (
        arguments | {"partials": None, "arrivals": None} | launch.workspace(instance, operands.problem, "cpu")
    )


def count_wrong(operands: Operands, previous):
    """Elements that are further from float64 than one rounding and fp32 arithmetic explain."""
    if operands.problem.spec.grouped:
        groups = list(operands.each_group())
        end, before = groups[-1][0].stop if groups else 0, torch.zeros_like(operands.out) + previous
        rest = (
            operands.out[end:] != before[end:] if operands.problem.accumulate else ~operands.out[end:].isnan()
        )
        return int(rest.sum()) + sum(count_wrong(dense, before[rows]) for rows, dense in groups)
    a, b = (decode_rows(operands, name, slice(None), slice(None), ARRAYS) for name in "ab")
    if operands.problem.spec.b.element == "int4":  # The kernel rounds each scaled weight to A's type.
        b = b.to(operands.a.dtype).double()
    tensors, activation = operands.with_batch_axis(), operands.problem.spec.epilogue.definition
    sums = add_d_operands(a @ b.mT, tensors, ARRAYS)
    expected = activate(sums, activation, ARRAYS) + previous
    sizes = {name: tensors[name].abs() for name in operands.problem.d_operands}
    magnitude = add_d_operands(a.abs() @ b.abs().mT, sizes, ARRAYS)
    if activation and activation.gated:
        (gate, up), (of_gate, of_up) = sums.abs().chunk(2, -1), magnitude.chunk(2, -1)
        magnitude = of_gate * up + gate * of_up
    limits = torch.finfo(operands.out.dtype)
    one_rounding = limits.eps / 2 * expected.abs().clamp(min=limits.smallest_normal)
    summation = 4 * torch.finfo(torch.float32).eps * (magnitude + bool(activation))
    close = (operands.out.double() - expected).abs() <= one_rounding + summation
    return int((~torch.where(expected.isnan(), operands.out.isnan(), close)).sum())


def use_every_magnitude(stored):
    """With K = 1 and B = 1, the activation gets A: -8 to 8 in fine steps, huge values and a NaN."""
    column = stored["a"][:, 0]
    column[:] = torch.linspace(-8, 8, len(column))
    column[:5] = torch.tensor([-1e30, -100, torch.nan, 100, 1e30])
    stored["b"][...] = 1


def use_every_code(stored):
    """Each row of A repeats one byte, and B picks out its first element. MX scales reach both ends."""
    stored["a"].view(torch.uint8)[...] = torch.arange(256, dtype=torch.uint8)[:, None]
    stored["b"].view(torch.uint8)[...] = 0
    stored["b"].view(torch.uint8)[:, 0] = 0x32
    if stored["a_scale"].dtype == torch.uint8:
        stored["a_scale"][...], stored["b_scale"][...] = 127, 127
        stored["a_scale"][0x33], stored["a_scale"][0x34] = 255, 0


def run(case, folder):
    family, arch = TritonFamily(), architecture(case["arch"])
    problem = Problem(*case["shape"], case["dtype"], case["layout"], **case.get("options", {}))
    spec = family.spec(problem)
    ((config, reason),) = expand(family, parse_space(case["config"]), arch, spec)
    if reason:
        return reason
    instance = Instance(config, arch, spec)
    old, new = (text.encode() for text in case.get("fault", ("", "")))
    source = folder / "instance.py"
    sources = Sources({name: text.replace(old, new) for name, text in family.sources.files.items()})
    source.write_text(instance.source(sources))
    kernel = load_kernel(source, ENTRY)

    matrix = far_apart if case.get("far_apart") else surrounded
    drawn = draw_inputs(problem, ARRAYS, arch.fp8)
    previous, c = drawn.pop("out", None), problem.tensors()["out"]
    stored = {name: placed(name, x, matrix) for name, x in drawn.items()}
    whole, out = matrix(c.shape, ARRAYS.type(c.dtype))
    operands = as_operands(problem, stored, out)
    arguments = kernel_arguments(instance, operands)

    # Split-K runs again on other inputs, so that stale state shows.
    for shift in range(2 if instance.plan.split_k > 1 else 1):
        for name, x in drawn.items():
            stored[name].view(torch.uint8).copy_(x.view(torch.uint8).roll(shift * x.itemsize))
        if "offsets" in stored:  # The second launch has them in reverse, which is no routing at all.
            ends = torch.tensor(case.get("offsets", drawn["offsets"].tolist()))
            stored["offsets"][:] = ends.flip(0) if shift else ends
        if case.get("every_code"):
            use_every_code(stored)
        if case.get("every_weight"):
            for name, x in (
                in_torch(every_code_point(problem.dtype, problem.out_dtype), "cpu").by_name().items()
            ):
                operands.by_name()[name].copy_(x)
        if case.get("every_magnitude"):
            use_every_magnitude(stored)
        out[...] = previous if problem.accumulate else torch.nan
        kernel[(launch.workgroups(instance, problem, RESIDENT_WORKGROUPS),)](**arguments)
        if case.get("every_weight"):
            assert_decoded(every_code_point(problem.dtype, problem.out_dtype), out)
        elif wrong := count_wrong(operands, previous if problem.accumulate else 0):
            return f"{wrong} wrong elements in launch {shift}"
        if int((~whole.isnan()).sum()) != int((~out.isnan()).sum()):
            return "wrote outside C"
    return "ok"


if __name__ == "__main__":
    speed_up_interpreter()
    np.seterr(all="ignore")
    verdicts = {}
    for name, case in json.load(sys.stdin).items():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                verdicts[name] = run(case, Path(scratch))
            except (interpreter.InterpreterError, AssertionError) as error:
                verdicts[name] = repr(error)
    json.dump(verdicts, sys.stdout)
