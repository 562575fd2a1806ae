"""Works out which GEMM the tensors of a `matmul` call describe, and checks that they fit together."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from workbench.model.datatypes import DATATYPES, WEIGHT_ONLY, OperandFormat, datatype, with_output
from workbench.model.errors import InputError, unknown
from workbench.model.problem import Problem, checked_activation, tensor_specs
from workbench.model.routing import MAX_EXPERTS
from workbench.model.spec import D_OPERANDS, Epilogue, GemmSpec
from workbench.numerics.arrays import Array, NumpyArrays, Operands

Tensors = Mapping[str, Any]
"""`a`, `b` as [K, N], and whichever scales, D operands and `offsets` there are, by name."""

ORDINARY = (torch.Tensor, torch.nn.Parameter)
"""A subclass, such as a fake or a distributed tensor, may have no memory of its own."""
FP8 = {torch.float8_e4m3fn: "ocp", torch.float8_e4m3fnuz: "fnuz"}

PLAIN = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_OUTPUTS = {name: dtype for dtype, name in PLAIN.items()}
_QUANTIZED = {
    "fp8": tuple(FP8),
    "int8": (torch.int8,),
    "int4": (torch.uint8,),
    "fp4": (torch.uint8, torch.float4_e2m1fn_x2),
}
_SCALES = {
    "fp32": (torch.float32,),
    "uint8": (torch.uint8,),
    "bf16": (torch.bfloat16,),
    "fp16": (torch.float16,),
    "e8m0": (torch.uint8, torch.float8_e8m0fnu),
    "e4m3": (torch.uint8, torch.float8_e4m3fn),
}
_NUMPY_NAMES = {torch.bfloat16: "bf16", torch.float8_e4m3fn: "fp8", torch.float8_e4m3fnuz: "fp8_fnuz"}


class CheckedCall(NamedTuple):
    """What a call of `matmul` asks for."""

    spec: GemmSpec
    """Its layout is not filled in. A type that only PyTorch has, such as float64, stands here as fp32."""
    out_dtype: Any
    out_shape: tuple[int, ...]


def checked(tensors: Tensors, out_dtype: Any, activation: str | None, fast_accumulation: bool) -> CheckedCall:
    """Raises an InputError for tensors or options that do not fit together."""
    a, b = tensors["a"], tensors["b"]
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
        if tensor.device != a.device:
            raise InputError(f"{name} is on {tensor.device}, and a on {a.device}")
    weight_only = a.dtype in (torch.bfloat16, torch.float16) and b.dtype in _QUANTIZED["fp4"]
    packing, depth = (2, "K/2") if weight_only else (1, "K")
    if grouped := "offsets" in tensors:
        _check_groups(a, b, tensors["offsets"], packing, depth)
    elif (
        not 2 <= a.dim() == b.dim() <= 3
        or a.shape[-1] != packing * b.shape[-2]
        or a.shape[:-2] != b.shape[:-2]
    ):
        raise InputError(
            f"a must be [M, K] and b [{depth}, N], not {list(a.shape)} and {list(b.shape)}; "
            "in a batched GEMM both have one more axis in front, of the same size"
        )
    dtype = _weight_only_type(tensors) if weight_only else _shared_type(tensors)
    accepted = (
        [_OUTPUTS[name] for name in DATATYPES[dtype].all_outputs] if dtype and not weight_only else [a.dtype]
    )
    output = accepted[0] if out_dtype is None else out_dtype
    if isinstance(output, str):
        output = _OUTPUTS.get(datatype(output, "out_dtype").name)
    if output not in accepted:
        raise unknown("out_dtype", out_dtype, accepted)

    d_operands = tuple([name for name in D_OPERANDS if name in tensors])
    epilogue = Epilogue(d_operands, checked_activation(activation, b.shape[-1]))
    fast = fast_accumulation and dtype == "fp8"
    spec = GemmSpec(dtype or "fp32", PLAIN.get(output, "fp32"), "rcr", epilogue, fast, grouped=grouped)
    expected = tensor_specs(spec, *_sizes(a, b), experts=b.shape[0] if grouped else 1)
    for name in d_operands:
        if tensors[name].shape != expected[name].shape or tensors[name].dtype != output:
            found = f"{tensors[name].dtype} {list(tensors[name].shape)}"
            raise InputError(f"{name} must be {output} {list(expected[name].shape)}, not {found}")
    return CheckedCall(spec, output, expected["out"].shape)


def check_out(out: Any, call: CheckedCall, a: Any) -> None:
    """Leading axes may have been folded by now, so an error names only the sizes that are wrong."""
    if out.dtype != call.out_dtype or out.device != a.device:
        raise InputError(f"out must be {call.out_dtype} on {a.device}, not {out.dtype} on {out.device}")
    if out.shape[:-1] != call.out_shape[:-1]:
        raise InputError(f"out must be {list(call.out_shape)}, not {list(out.shape)}")
    if out.shape != call.out_shape:
        raise InputError(f"out must have {call.out_shape[-1]} columns, not {out.shape[-1]}")


def problem_of(tensors: Tensors, call: CheckedCall) -> Problem | None:
    """None if no kernel takes these tensors: they are empty, not dense, or of a type only PyTorch has."""
    a, b = tensors["a"], tensors["b"]
    if call.out_dtype not in PLAIN or any(
        x.layout != torch.strided or not x.numel() for x in tensors.values()
    ):
        return None
    of_a = "r" if a.is_contiguous() else "c" if a.mT.is_contiguous() else None
    of_b = "c" if b.mT.is_contiguous() else "r" if b.is_contiguous() else None
    extras = [_as_stored(name, tensors, call.spec) for name in tensors if name not in ("a", "b")]
    if not of_a or not of_b or not all(tensor.is_contiguous() for tensor in extras):
        return None
    batch, m, n, k = _sizes(a, b)
    options: dict[str, Any] = call.spec.options | {"layout": f"{of_a}{of_b}r"}
    if call.spec.grouped:
        return Problem(m, n, k, experts=len(b), **options) if 1 < len(b) <= MAX_EXPERTS else None
    return Problem(m, n, k, batch=batch[0] if batch else 1, **options)


def is_cast(a: Any, call: CheckedCall) -> bool:
    """Whether autocast would have `torch.mm` work in another type."""
    where = a.device.type
    autocast = not (call.spec.a.scaling or a.is_meta) and torch.is_autocast_enabled(where)
    return autocast and torch.get_autocast_dtype(where) != a.dtype


def as_operands(problem: Problem, tensors: Tensors, out: Any) -> Operands:
    """Views of the same memory, as a family takes them."""
    spec, rank = problem.spec, out.dim()
    views = {name: _as_stored(name, tensors, spec).detach() for name in tensors} | {"out": out}
    if rank == 3 and not spec.batched:
        views = {name: view[0] for name, view in views.items()}
    if out.is_cpu:
        views = {name: _as_numpy(view) for name, view in views.items()}
    return Operands(problem, views.pop("a"), views.pop("b"), views.pop("out"), views)


def _check_groups(a: Any, b: Any, offsets: Any, packing: int, depth: str) -> None:
    if (a.dim(), b.dim()) != (2, 3) or a.shape[-1] != packing * b.shape[-2]:
        raise InputError(
            f"a must be [M, K] and b [experts, {depth}, N], not {list(a.shape)} and {list(b.shape)}"
        )
    if offsets.shape != b.shape[:1] or offsets.dtype != torch.int32:
        raise InputError(
            f"offsets must be torch.int32 {list(b.shape[:1])}, with the end of each expert's rows, "
            f"not {offsets.dtype} {list(offsets.shape)}"
        )


def _sizes(a: Any, b: Any) -> tuple[tuple[int, ...], int, int, int]:
    """The batch axis, if there is one, and M, N and K."""
    k = a.shape[-1] * (2 if a.dtype in _QUANTIZED["fp4"] else 1)
    return tuple(a.shape[:-2]), a.shape[-2], b.shape[-1], k


def _shared_type(tensors: Tensors) -> str | None:
    """The datatype of an A and a B that are alike. None for a type that only PyTorch has."""
    a, b = tensors["a"], tensors["b"]
    if a.dtype != b.dtype:
        raise InputError(
            f"a is {a.dtype} and b is {b.dtype}; they must be alike,"
            " or b must be bytes of 4-bit weights beside a 16-bit a"
        )
    if "b_zero" in tensors or "b_tensor_scale" in tensors:
        raise InputError(
            "b_zero and b_tensor_scale are for 4-bit weights, as bytes [K/2, N], beside a 16-bit a"
        )
    return _quantized_type(tensors) if "a_scale" in tensors or "b_scale" in tensors else _plain_type(a)


def _weight_only_type(tensors: Tensors) -> str:
    """The datatype of 4-bit weights that has just the scales and zero points that are given."""
    a, b = tensors["a"], tensors["b"]
    (*lead, _, n), k, output = b.shape, a.shape[-1], "fp16" if a.dtype == torch.float16 else "bf16"
    given = {name: x for name, x in tensors.items() if name.startswith(("a_", "b_"))}
    accepted = []
    for name in WEIGHT_ONLY:
        form = with_output(name, output).b
        if output not in DATATYPES[name].outputs or not _can_hold(form, b.dtype, k):
            continue
        wanted = {
            f"b_{part}": (_SCALES[str(form.scale_type) if part == "scale" else stored], (*lead, *shape[::-1]))
            for part, (shape, stored) in form.scale_tensors(n, k).items()
        }
        if _are_as_wanted(given, wanted):
            return name
        accepted.append((name, wanted))
    found = ", ".join(f"{name} {x.dtype} {list(x.shape)}" for name, x in given.items()) or "no scales"
    forms = "; ".join(
        ", ".join(f"{key} {types[-1]} {list(shape)}" for key, (types, shape) in wanted.items())
        + f" for {name}"
        for name, wanted in accepted
    )
    raise InputError(
        f"4-bit weights with K={k} beside {a.dtype} cannot have {found}; accepted: {forms or 'none'}"
    )


def _are_as_wanted(given: Tensors, wanted: Mapping[str, tuple[tuple[Any, ...], tuple[int, ...]]]) -> bool:
    """Whether they have these names, types and shapes. A tensor scale may lack its axis of one."""
    for name, (types, shape) in wanted.items():
        if name not in given or given[name].dtype not in types:
            return False
        if given[name].shape != shape and not (name == "b_tensor_scale" and given[name].shape == shape[:-1]):
            return False
    return len(given) == len(wanted)


def _plain_type(a: Any) -> str | None:
    if any(a.dtype in types for types in _QUANTIZED.values()):
        raise InputError(f"operands of {a.dtype} need a_scale and b_scale")
    return PLAIN.get(a.dtype)


def _quantized_type(tensors: Tensors) -> str:
    """The datatype whose scales have the type and the shapes of those given."""
    if "a_scale" not in tensors or "b_scale" not in tensors:
        raise InputError("a_scale and b_scale must be given together")
    a, a_scale, b_scale = tensors["a"], tensors["a_scale"], tensors["b_scale"]
    batch, m, n, k = _sizes(a, tensors["b"])
    accepted = []
    for dtype in DATATYPES.values():
        if not _can_hold(dtype.a, a.dtype, k):
            continue
        of_a, of_b, types = (
            dtype.a.scale_shape(m, k),
            dtype.b.scale_shape(n, k),
            _SCALES[str(dtype.a.scale_type)],
        )
        shapes = [(of_a, of_b[::-1])] + ([((m, 1), (1, n))] if dtype.a.scaling == "rowwise" else [])
        for of_a, of_b in shapes:
            of_a, of_b = (*batch, *of_a), (*tensors["b"].shape[:-2], *of_b)
            if a_scale.shape == of_a and b_scale.shape == of_b and a_scale.dtype == b_scale.dtype in types:
                return dtype.name
            accepted.append((types[0], of_a, of_b, dtype.name))
    found = f"{a_scale.dtype} {list(a_scale.shape)} and {b_scale.dtype} {list(b_scale.shape)}"
    forms = "; ".join(f"{type_} {list(x)} and {list(y)} for {name}" for type_, x, y, name in accepted)
    raise InputError(f"scales of {found} do not fit {a.dtype} with K={k}; accepted: {forms or 'none'}")


def _can_hold(form: OperandFormat, element: Any, k: int) -> bool:
    """Whether a quantised format can have this torch type and K. MX's FP8 is OCP's."""
    if element not in _QUANTIZED.get(form.element, ()):
        return False
    return form.scaling not in ("mx", "group") or (
        FP8.get(element) != "fnuz" and k % (form.block_k or 1) == 0
    )


def _as_stored(name: str, tensors: Tensors, spec: GemmSpec) -> Any:
    """A view of one tensor, with the shape and the type that `Problem.tensors()` gives."""
    tensor = tensors[name]
    if tensor.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu) or (
        name == "b_scale" and spec.b.scale_type == "e4m3"
    ):
        tensor = tensor.view(torch.uint8)
    if name == "b_tensor_scale":
        return tensor.reshape(*tensors["b"].shape[:-2], 1)
    if name.endswith("_scale") and spec.a.scaling == "rowwise":
        broadcasts = tensor.dim() == tensors[name.removesuffix("_scale")].dim()
        return tensor.squeeze(-1 if name == "a_scale" else -2) if broadcasts else tensor
    return tensor.mT if name in ("b", "b_scale", "b_zero") else tensor


def _as_numpy(tensor: Any) -> Array:
    if tensor.dtype not in _NUMPY_NAMES:
        return tensor.numpy()
    bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
    return NumpyArrays().view(bits.numpy(), _NUMPY_NAMES[tensor.dtype])
