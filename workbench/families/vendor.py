"""The baseline: what a PyTorch user runs on a GPU (cuBLAS or hipBLASLt), and NumPy's BLAS on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from workbench.families import scaled_mm
from workbench.families.base import Artifact, Family, Launch, UnsupportedError
from workbench.families.grouped_mm import EachExpert, bind_grouped_mm
from workbench.model.architecture import Architecture
from workbench.model.config import Config, Knob
from workbench.model.datatypes import DATATYPES
from workbench.model.errors import one_line
from workbench.model.reading import BASELINE, REFERENCE_KERNEL, reference_job
from workbench.model.spec import D_OPERANDS, FEATURES, LAYOUTS, GemmSpec
from workbench.numerics.arrays import Array, Arrays, NumpyArrays, Operands, TorchArrays, chunks
from workbench.numerics.decode import decoded_as, parts_of
from workbench.numerics.reference import activate, add_d_operands
from workbench.toolchains import blas
from workbench.toolchains.cache import Sources
from workbench.toolchains.devices import torch_blas

_ALL = slice(None)


class VendorFamily(Family):
    name = BASELINE
    summary = "The baseline: cuBLAS or hipBLASLt through PyTorch, or NumPy's BLAS"
    kind = "any"
    builds_ahead = False
    layouts = LAYOUTS
    adds_d_operands = True
    features: tuple[str, ...] = FEATURES
    hash_salt = "c61bf879c03bd0339ab9232a"

    def __init__(self) -> None:
        super().__init__(Sources({}))

    def dtypes(self, arch: Architecture) -> tuple[str, ...]:
        return tuple(dict.fromkeys(["fp32" if arch.kind == "cpu" else "bf16", *DATATYPES]))

    def knobs(self, arch: Architecture, dtype: str) -> tuple[Knob, ...]:
        return ()

    def kernel_name(self, config: Config, spec: GemmSpec) -> str:
        return REFERENCE_KERNEL if spec.reference_only else self.name

    def compiler(self, arch: Architecture) -> str:
        """The libraries that do the work, and the environment variables that steer them."""
        if arch.kind == "cpu":
            return ", ".join([blas.numpy_blas(), *blas.switches("cpu")])
        return str(torch_blas() or "")

    def roundings(self, config: Config, spec: GemmSpec) -> int:
        """PyTorch's defaults let the library add split-K partial sums in the output type."""
        through_bf16 = (spec.a.block_k or (spec.grouped and spec.b.scaling)) and spec.out_dtype == "fp16"
        return 32 if through_bf16 else 4 + len(spec.d_operands)

    def build(self, config: Config, arch: Architecture, spec: GemmSpec) -> Artifact:
        return Artifact(config, arch, spec, None, {})

    def bind(self, artifact: Artifact, operands: Operands) -> Launch:
        if artifact.arch.kind == "cpu":
            return bind_numpy(operands)
        return bind_torch(operands, artifact.arch.name)


@dataclass(frozen=True)
class ProductOnly:
    """A launch that times only the product. `finish` does the rest, untimed, so that it can be checked."""

    timed: Callable[[], object]
    product: Array
    operands: Operands
    arrays: Arrays
    other_job: str = ""
    """What `timed` is, in words, if it is not the datatype's usual `reference_job`."""

    def __call__(self) -> None:
        self.timed()

    def finish(self) -> None:
        problem = self.operands.problem
        product = self.product.reshape(problem.batch, problem.M, problem.N)
        for rows in chunks(problem.M, problem.batch * problem.N):
            _epilogue(self.arrays.cast(product[:, rows], "fp32"), self.operands, self.arrays, rows)
        product[...] = 0  # The next check must not pass on this launch's work.


@dataclass(frozen=True)
class WholeJob:
    """A launch that does the problem itself, in a datatype whose baseline is usually a reference only."""

    timed: Launch
    is_whole_job = True

    def __call__(self) -> None:
        self.timed()


@dataclass(frozen=True)
class PaddedRows(WholeJob):
    """The same on an A with extra rows. Its users read only their own rows, as `finish` does."""

    result: Array
    out: Array

    def finish(self) -> None:
        self.out.copy_(self.result)
        self.result.zero_()  # The next check must not pass on this launch's work.


def _epilogue(product: Array, operands: Operands, arrays: Arrays, rows: slice = _ALL) -> None:
    """Writes these rows of C, given the same rows of the fp32 product with a batch axis."""
    spec, tensors = operands.problem.spec, operands.with_batch_axis()
    if spec.a.scaling == "rowwise":
        product *= tensors["a_scale"][:, rows, None] * tensors["b_scale"][:, None]
    values = activate(add_d_operands(product, tensors, arrays, rows=rows), spec.epilogue.definition, arrays)
    if spec.epilogue.accumulate:
        values += arrays.cast(tensors["out"][:, rows], "fp32")
    tensors["out"][:, rows] = values


def bind_numpy(operands: Operands) -> Launch:
    spec, arrays = operands.problem.spec, NumpyArrays()
    if spec.grouped:
        return EachExpert(operands, bind_numpy)
    if spec.datatype.reference_only:
        a, b = (
            arrays.cast(x, "fp32")
            if spec.a.scaling == "rowwise"
            else _decoded(operands, name, "fp32", arrays)
            for name, x in (("a", operands.a), ("b", operands.b))
        )
        product = arrays.empty(_product_shape(operands), "fp32")
        return ProductOnly(partial(np.matmul, a, b.swapaxes(-1, -2), out=product), product, operands, arrays)
    a, b = operands.a, operands.b.swapaxes(-1, -2)
    if spec.dtype == "fp32" and not any(vars(spec.epilogue).values()):
        return partial(np.matmul, a, b, out=operands.out)

    extras, out, activation = operands.extras, operands.out, spec.epilogue.definition
    scales = [extras["a_scale"][..., None], extras["b_scale"][..., None, :]] if spec.a.scaling else []
    terms = list(_broadcast_d_operands(operands).values())

    def through_fp32() -> None:  # A BLAS has no narrower types, so the conversions are part of its time.
        x = np.asarray(a, np.float32) @ np.asarray(b, np.float32)
        for scale in scales:
            x *= scale
        for term in terms:
            x += term
        x = activate(x, activation, arrays)
        if spec.epilogue.accumulate:
            x += out
        out[...] = x

    return through_fp32


def bind_torch(operands: Operands, arch: str = "") -> Launch:
    import torch

    blas.restore_torch_switches()
    spec, arrays = operands.problem.spec, TorchArrays(str(operands.out.device))
    if spec.grouped:
        return bind_grouped_mm(operands, _refusable)
    if spec.dtype == "int8":
        product = arrays.empty(_product_shape(operands), "int32")
        timed = partial(_each_gemm, torch._int_mm, operands.a, operands.b.mT, out=product)
        return ProductOnly(_refusable(timed), product, operands, arrays)
    if scaled_mm.may_have(arch, spec):
        try:
            return _block_scaled(operands)
        except UnsupportedError as refusal:
            job = f"{reference_job(spec.dtype)} (with block scales, {refusal})"
            return _dequantised(operands, arrays, job)
    if spec.datatype.reference_only:
        return _dequantised(operands, arrays)
    launch = _unfused(operands, partial(_gemm, operands))
    return launch if spec.out_dtype == spec.dtype else _refusable(launch)


def _dequantised(operands: Operands, arrays: Arrays, job: str = "") -> Launch:
    import torch

    spec = operands.problem.spec
    wide = spec.out_dtype if spec.datatype.weight_only else "bf16"
    a = _decoded(operands, "a", wide, arrays) if spec.a.scaling else operands.a
    b, product = _decoded(operands, "b", wide, arrays), arrays.empty(_product_shape(operands), wide)
    timed = partial(torch.bmm if operands.problem.batch > 1 else torch.mm, a, b.mT, out=product)
    return ProductOnly(timed, product, operands, arrays, job)


def _block_scaled(operands: Operands) -> Launch:
    """`torch._scaled_mm` on scales that were laid out for it beforehand. Raises if PyTorch refuses."""
    import torch

    problem, out, tensors = operands.problem, operands.out, operands.with_batch_axis()
    gemms = zip(*(tensors[name] for name in ("a", "b", "a_scale", "b_scale")), strict=True)
    calls = [
        partial(torch._scaled_mm, *scaled_mm.arguments(problem.spec, *each), out_dtype=out.dtype)
        for each in gemms
    ]
    rows = len(calls[0].args[0])
    padded = out.new_empty((*out.shape[:-2], rows, problem.N)) if rows > problem.M else None

    def gemm(bias: Array, out: Array) -> None:
        products = (out if padded is None else padded).view(problem.batch, rows, problem.N)
        for i, call in enumerate(calls):
            call(bias=None if bias is None else bias.view(-1, problem.N)[i], out=products[i])

    trial = out.new_empty((problem.batch, rows, problem.N))
    _refusable(partial(gemm, operands.extras.get("bias"), trial))()
    result = None if padded is None else padded[..., : problem.M, :]
    launch = _unfused(operands, lambda bias: partial(gemm, bias), result)
    reaches_out = result is None or problem.accumulate or problem.spec.epilogue.gated
    return WholeJob(launch) if reaches_out else PaddedRows(launch, result, out)


def _unfused(
    operands: Operands, gemm_adding: Callable[[Array], Callable[..., object]], product: Array = None
) -> Launch:
    """The library's GEMM with the one addend that it takes, then one PyTorch operator for each other step.

    `product` is where the GEMM leaves its result, if it cannot write just anywhere.
    """
    import torch

    spec, out, extras = operands.problem.spec, operands.out, operands.extras
    activation, accumulate = spec.epilogue.definition, spec.epilogue.accumulate
    terms = _broadcast_d_operands(operands)
    fused = None
    if accumulate and not activation and not spec.a.scaling:
        fused, accumulate = out, False
    elif "bias" in terms and spec.a.scaling:
        del terms["bias"]
        fused = extras["bias"]
    elif "bias" in terms and "out_dtype" not in spec.features:  # With out_dtype, only C is a safe addend.
        broadcast = terms.pop("bias")
        # cuBLASLt fuses a bias only if it is a vector.
        fused = broadcast if spec.batched else extras["bias"]
    gemm, in_place = gemm_adding(fused), not accumulate and not spec.epilogue.gated

    def launch() -> None:
        # As in a model, the allocator reuses a temporary, so it stays in the cache.
        x = product if product is not None else out if in_place else out.new_empty(_product_shape(operands))
        gemm(out=x)
        for term in terms.values():
            x += term
        if activation and activation.gated:
            gate, up = x.chunk(2, dim=-1)
            gate = getattr(torch.nn.functional, activation.function)(gate)
            x = torch.mul(gate, up, out=None if accumulate else out)
        elif activation:
            getattr(torch.ops.aten, f"{activation.function}_")(x)
        if accumulate:
            out.add_(x)

    return launch


def _gemm(operands: Operands, addend: Array) -> Callable[..., object]:
    """The call that writes the product, plus `addend` unless that is None, to its keyword `out`."""
    import torch

    spec, a, b, extras = operands.problem.spec, operands.a, operands.b.mT, operands.extras
    if spec.dtype == "fp8":
        scales = extras["a_scale"].unsqueeze(-1), extras["b_scale"].unsqueeze(-2)
        call = partial(torch._scaled_mm, out_dtype=operands.out.dtype, use_fast_accum=spec.fast_accumulation)
        return partial(_each_gemm, call, a, b, *scales, **({} if addend is None else {"bias": addend}))
    wider = {} if spec.out_dtype == spec.dtype else {"out_dtype": operands.out.dtype}
    if addend is None:
        return partial(torch.bmm if spec.batched else torch.mm, a, b, **wider)
    return partial(torch.baddbmm if spec.batched else torch.addmm, addend, a, b, **wider)


def _each_gemm(call: Callable[..., object], *tensors: Array, **named: Array) -> None:
    """PyTorch's 8-bit operators take no batch, so their users loop over it."""
    if tensors[0].dim() == 2:
        call(*tensors, **named)
        return
    for i in range(len(tensors[0])):
        call(*(x[i] for x in tensors), **{name: x[i] for name, x in named.items()})


def _refusable(call: Launch) -> Launch:
    """Turns a refusal into a skip. PyTorch's mixed-type calls take only some shapes and layouts."""

    def launch() -> object:
        import torch

        try:
            return call()
        except (RuntimeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            raise UnsupportedError(f"PyTorch refuses it: {one_line(error, 200)}") from None

    return launch


def _broadcast_d_operands(operands: Operands) -> dict[str, Array]:
    """Views of the D operands that can be added to the product."""
    return {
        name: operands.extras[name][(..., *(_ALL if dim in D_OPERANDS[name] else None for dim in "MN"))]
        for name in operands.problem.d_operands
    }


def _product_shape(operands: Operands) -> tuple[int, ...]:
    """The shape of A x B, which is that of C unless a gated activation halves it."""
    return (*operands.out.shape[:-1], operands.problem.N)


def _decoded(operands: Operands, name: str, type_name: str, arrays: Arrays) -> Array:
    """Operand `a` or `b` with its scales applied."""
    form, parts = getattr(operands.problem.spec, name), parts_of(operands.with_batch_axis(), name, _ALL)
    decoded = decoded_as(type_name, form, parts, arrays)
    return decoded if operands.problem.batch > 1 else decoded[0]
