"""Runs kernels in Triton's interpreter: cases as JSON on stdin, and for each a verdict on stdout.

It is a program of its own because Triton chooses between interpreting and compiling when it is imported.
Everything but the last step is the product's: source, descriptors, arguments, workspace and grid.
"""

import json
import mmap
import os
import sys
import tempfile
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from workbench.families.expansion import expand
from workbench.families.triton import launch
from workbench.families.triton.family import TritonFamily
from workbench.families.triton.instance import ENTRY, Instance
from workbench.formats.sweep_file import parse_space
from workbench.model.architecture import architecture
from workbench.model.problem import Problem
from workbench.numerics.operands import Operands
from workbench.toolchains.triton_compiler import load_kernel
from workbench.toolchains.triton_driver import Matrix

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MARGIN = 16
MAP_NORESERVE = 0x4000
RESIDENT_WORKGROUPS = 3


def repair_interpreter():
    """It multiplies bf16's bits as integers, truncates to bf16, and indexes as NumPy 2.4 forbids."""
    builder = interpreter.InterpreterBuilder
    dot, cast, patch = builder.create_dot, builder.cast_impl, interpreter._patch_lang_tensor

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return interpreter.TensorHandle(value.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)

    def rounding_cast(self, value, to):
        if to.scalar != tl.bfloat16:
            return cast(self, value, to)
        return interpreter.TensorHandle(value.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)

    def patch_tensor(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    builder.cast_impl = rounding_cast
    interpreter._patch_lang_tensor = patch_tensor
    # Its copy back to the device is needless on the CPU, and would touch every page of a sparse matrix.
    interpreter.GridExecutor._restore_args_dev = lambda *arguments: None


def surrounded(rows, columns, dtype, row_major):
    """A matrix inside a larger one of NaNs, which a stray read picks up and a stray write spoils."""
    outer, inner = (rows, columns) if row_major else (columns, rows)
    whole = torch.full((outer + 2 * MARGIN, inner + 2 * MARGIN), torch.nan, dtype=dtype)
    view = whole[MARGIN:-MARGIN, MARGIN:-MARGIN]
    return whole, view if row_major else view.T


def far_apart(rows, columns, dtype, row_major):
    """A matrix whose last rows are over 2^31 elements from its first. Only their own pages get memory."""
    outer, inner = (rows, columns) if row_major else (columns, rows)
    stride = 2**31 // (outer - 8) // 16 * 16
    pages = mmap.mmap(-1, outer * stride * dtype.itemsize, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    view = torch.frombuffer(pages, dtype=dtype).as_strided((outer, inner), (stride, 1))
    return view, view if row_major else view.T


def run(case, folder):
    family, arch = TritonFamily(), architecture(case["arch"])
    problem = Problem(*case["shape"], case["dtype"], case["layout"])
    signature, dtype = family.signature(problem), DTYPES[problem.dtype]
    ((config, reason),) = expand(family, parse_space(case["config"]), arch, signature)
    if reason:
        return reason
    instance = Instance.of(config, arch, signature)
    source = folder / "instance.py"
    source.write_text(instance.source(family.sources.text("gemm.py").replace(*case.get("fault", ("", "")))))
    kernel = load_kernel(source, ENTRY)

    matrix = far_apart if case.get("far_apart") else surrounded
    _, a = matrix(problem.M, problem.K, dtype, problem.layout[0] == "r")
    _, b = matrix(problem.N, problem.K, dtype, problem.layout[1] == "c")
    whole, out = matrix(problem.M, problem.N, dtype, True)
    tensors = {tensor.data_ptr(): tensor for tensor in (a, b, out)}
    arguments = instance.arguments(problem, *launch.matrices(instance, Operands(problem, a, b, out)))
    for name, value in arguments.items():
        if isinstance(value, Matrix):
            arguments[name] = tensors[value.address]
            if tile := instance.tiles().get(name):
                shape, strides = [value.rows, value.columns], [value.stride, 1]
                arguments[name] = TensorDescriptor(arguments[name], shape, strides, list(tile))
    arguments |= {"partials": None, "arrivals": None} | launch.workspace(instance, problem, "cpu")

    for seed in range(2):  # Other inputs the second time, so that stale split-K state shows.
        torch.manual_seed(seed)
        a.copy_(torch.randn(a.shape))
        b.copy_(torch.randn(b.shape))
        out.fill_(torch.nan)
        grid = (launch.workgroups(instance, problem, RESIDENT_WORKGROUPS),)
        kernel[grid](*(arguments[name] for name in instance.types()))
        expected = a.double() @ b.double().T
        one_rounding = torch.finfo(dtype).eps / 2 * expected.abs()
        summation = 4 * torch.finfo(torch.float32).eps * (a.double().abs() @ b.double().abs().T)
        if wrong := int((~((out.double() - expected).abs() <= one_rounding + summation)).sum()):
            return f"{wrong} wrong elements in launch {seed}"
        if int((~whole.isnan()).sum()) != out.numel():
            return "wrote outside C"
    return "ok"


if __name__ == "__main__":
    repair_interpreter()
    verdicts = {}
    for name, case in json.load(sys.stdin).items():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                verdicts[name] = run(case, Path(scratch))
            except interpreter.InterpreterError as error:
                verdicts[name] = repr(error)
    json.dump(verdicts, sys.stdout)
