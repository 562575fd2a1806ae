"""A launch's tensors as they lie in memory. Those that break what the compiler was told are refused."""

from dataclasses import replace

from workbench.families.base import UnsupportedError
from workbench.families.triton import arithmetic
from workbench.families.triton.plan import ALIGNMENT, SCALE_ROWS, contiguous_dims
from workbench.model.architecture import Architecture
from workbench.model.problem import Problem, Signature
from workbench.numerics.operands import Array, Operands
from workbench.toolchains.triton_driver import Matrix

_TORCH_NAMES = {
    "fp32": "torch.float32",
    "fp16": "torch.float16",
    "bf16": "torch.bfloat16",
    "fp8": "torch.float8_e4m3fn",
    "fp8_fnuz": "torch.float8_e4m3fnuz",
    "int8": "torch.int8",
    "fp4": "torch.uint8",
    "e8m0": "torch.uint8",
}


def matrices(arch: Architecture, signature: Signature, operands: Operands) -> dict[str, Matrix]:
    """`a`, `b`, `out`, and the scales and D operands that the signature has."""
    problem, packing = operands.problem, arithmetic.packing(signature)
    if problem.K % packing:
        raise UnsupportedError(f"K={problem.K} does not fill its last byte")
    sizes = {"M": problem.M, "N": problem.N, "K": problem.K // packing}
    element = "fp8_fnuz" if arithmetic.is_fnuz(arch, signature) else signature.datatype.element
    a_inner, b_inner, _ = contiguous_dims(signature.layout)

    def matrix(label: str, tensor: Array, type_name: str, dims: str, inner: str) -> Matrix:
        shape = tuple(sizes[dim] for dim in dims)
        _expect(label, tensor, type_name, shape)
        order = 1 if inner == dims[1] else -1
        (rows, columns), (stride, step) = shape[::order], tensor.stride()[::order]
        if columns > 1 and step != 1:
            raise UnsupportedError(
                f"{label} is not contiguous along {inner}, as layout {signature.layout} says"
            )
        # torch gives an axis of size 1 any stride.
        found = Matrix(tensor.data_ptr(), rows, columns, stride if rows > 1 else columns)
        if inner in signature.aligned and (found.address | found.stride | columns) % ALIGNMENT:
            raise UnsupportedError(f"this build needs {label}'s address, stride and {inner} to divide by 16")
        return found

    found = {
        "a": matrix("A", operands.a, element, "MK", a_inner),
        "b": matrix("B", operands.b, element, "NK", b_inner),
        "out": matrix("C", operands.out, signature.out_dtype, "MN", "N"),
    }
    if "residual" in signature.d_operands:
        found["residual"] = matrix(
            "residual", operands.extras.get("residual"), signature.out_dtype, "MN", "N"
        )
    for name, (type_name, shape) in _dense_operands(problem, signature).items():
        _expect(name, operands.extras.get(name), type_name, shape)
        tensor = operands.extras[name]
        if not tensor.is_contiguous():
            raise UnsupportedError(f"{name} is not contiguous")
        if type_name == "e8m0" and SCALE_ROWS in signature.aligned and tensor.data_ptr() % ALIGNMENT:
            raise UnsupportedError(f"this build needs {name}'s address to divide by 16")
        found[name] = Matrix(tensor.data_ptr(), 1, tensor.numel(), tensor.numel())
    return {name: replace(each, operand=name) for name, each in found.items()}


def _dense_operands(problem: Problem, signature: Signature) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The type and shape of each operand for which the kernel takes no stride."""
    kind, scale_k = signature.datatype, arithmetic.scale_k(signature)
    dense: dict[str, tuple[str, tuple[int, ...]]] = {
        name: (signature.out_dtype, (size,))
        for name, size in (("bias", problem.N), ("row_bias", problem.M))
        if name in signature.d_operands
    }
    for name, lines in (("a", problem.M), ("b", problem.N)) if kind.scaling else ():
        shape = (-(-lines // kind.block_lines(name)), -(-problem.K // scale_k)) if scale_k else (lines,)
        dense[f"{name}_scale"] = ("e8m0" if kind.scaling == "mx" else "fp32", shape)
    return dense


def _expect(label: str, tensor: Array, type_name: str, shape: tuple[int, ...]) -> None:
    dtype = _TORCH_NAMES[type_name]
    if tensor is None:
        raise UnsupportedError(f"{label} is missing: it has to be {dtype} {shape}")
    if tuple(tensor.shape) != shape or str(tensor.dtype) != dtype:
        raise UnsupportedError(f"{label} is {tensor.dtype} {tuple(tensor.shape)}, not {dtype} {shape}")
