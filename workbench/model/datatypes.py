"""The datatypes of a GEMM's inputs. Each is one row of `DATATYPES`, with a format for A and one for B."""

from dataclasses import dataclass, replace

from workbench.model.errors import unknown

MX_BLOCK = 32
"""How many elements of K share a scale in the MX formats."""
FP8_BLOCK = 128
"""The same for `fp8_block`, whose B also shares a scale among this many rows."""
NVFP4_BLOCK = 16
INT4_GROUPS = (128, 64, 32)
INT4_ZERO = 8
"""The code that stands for 0 in int4 weights that have no zero points."""

BITS = {
    "fp32": 32,
    "int32": 32,
    "fp16": 16,
    "bf16": 16,
    "fp8": 8,
    "fp8_fnuz": 8,
    "int8": 8,
    "uint8": 8,
    "fp4": 4,
    "int4": 4,
}


@dataclass(frozen=True)
class OperandFormat:
    """How A or B is stored. Both are described with their rows along K: A as [M, K], and B as [N, K]."""

    element: str
    """The number format of one element: fp32, fp16, bf16, fp8, int8, fp4 or int4 (a code from 0 to 15)."""
    scale_type: str | None = None
    """fp32, bf16, fp16, or a byte: e4m3, or e8m0 for a power of two. None if the operand has no scales."""
    block_rows: int = 1
    """How many rows share a scale."""
    block_k: int | None = None
    """How many elements of K share a scale. None if a whole row does."""
    zero_points: bool = False
    """Whether each scale has a byte beside it, with the code that stands for 0."""
    tensor_scale: bool = False
    """Whether one more scale, in fp32, multiplies the whole matrix."""

    @property
    def scaling(self) -> str | None:
        """rowwise, block, mx, or group for int4 and NVFP4 weights. None if the operand has no scales."""
        if self.scale_type is None:
            return None
        if self.scale_type == "fp32":
            return "block" if self.block_k else "rowwise"
        return "mx" if self.scale_type == "e8m0" else "group"

    @property
    def k_multiple(self) -> int:
        """What K has to be a multiple of. A block of fp32 scales may be partial, and no other."""
        return self.block_k if self.block_k and self.scaling != "block" else 1

    @property
    def bits(self) -> int:
        return BITS[self.element]

    @property
    def packing(self) -> int:
        """How many elements one stored value holds: two of 4 bits, the even one in the low nibble."""
        return max(1, 8 // self.bits)

    def nbytes(self, elements: int) -> int:
        return (elements * self.bits + 7) // 8

    def stored_type(self, fp8: str | None = "ocp") -> str:
        """The type of its array, on a device that reads 8-bit floats as `fp8`. MX is OCP on every device."""
        if self.element == "fp8" and fp8 == "fnuz" and self.scaling != "mx":
            return "fp8_fnuz"
        return "uint8" if self.packing > 1 else self.element

    def scale_shape(self, rows: int, k: int) -> tuple[int, ...]:
        down = -(-rows // self.block_rows)
        return (down,) if self.block_k is None else (down, -(-k // self.block_k))

    def scale_tensors(self, rows: int, k: int) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and array type of each tensor that goes with the elements, by its name's suffix."""
        if self.scale_type is None:
            return {}
        shape = self.scale_shape(rows, k)
        found = {"scale": (shape, self.scale_type if self.scale_type in BITS else "uint8")}
        if self.zero_points:
            found["zero"] = (shape, "uint8")
        if self.tensor_scale:
            found["tensor_scale"] = ((1,), "fp32")
        return found


@dataclass(frozen=True)
class DataType:
    name: str
    a: OperandFormat
    b: OperandFormat
    outputs: tuple[str, ...]
    """Its usual output types, the default first."""
    opt_in_outputs: tuple[str, ...] = ()
    """Output types that a problem has only by naming them, and that a family may lack."""
    reference_only: bool = False
    """Whether PyTorch lacks it for operands in our layout, so that no policy picks PyTorch for its speed."""

    @property
    def all_outputs(self) -> tuple[str, ...]:
        return (*self.outputs, *self.opt_in_outputs)

    @property
    def weight_only(self) -> bool:
        """Whether only B is quantised. A, and scales of 16 bits, then have the output's type."""
        return self.a.scale_type is None and self.b.scale_type is not None

    def in_fp16(self) -> "DataType":
        """A weight-only datatype as it is with an fp16 output."""
        scale_type = "fp16" if self.b.scale_type == "bf16" else self.b.scale_type
        return replace(self, a=OperandFormat("fp16"), b=replace(self.b, scale_type=scale_type))


def _alike(element: str, scale_type: str | None = None, block_k: int | None = None) -> list[OperandFormat]:
    return [OperandFormat(element, scale_type, block_k=block_k)] * 2


def _weights(element: str, scale_type: str, block_k: int, **more: bool) -> list[OperandFormat]:
    return [OperandFormat("bf16"), OperandFormat(element, scale_type, block_k=block_k, **more)]


_16_BITS = ("bf16", "fp16")
_FP8_BLOCKS = [OperandFormat("fp8", "fp32", rows, FP8_BLOCK) for rows in (1, FP8_BLOCK)]

DATATYPES = {
    name: DataType(name, a, b, outputs, opt_in_outputs, reference_only)
    for name, (a, b), outputs, opt_in_outputs, reference_only in (
        ("fp32", _alike("fp32"), ("fp32",), (), False),
        ("fp16", _alike("fp16"), ("fp16",), ("fp32",), False),
        ("bf16", _alike("bf16"), ("bf16",), ("fp32",), False),
        ("fp8", _alike("fp8", "fp32"), ("bf16", "fp16"), (), False),
        ("int8", _alike("int8", "fp32"), ("bf16", "fp16"), (), True),
        ("fp8_block", _FP8_BLOCKS, ("bf16", "fp16"), (), True),
        ("mxfp8", _alike("fp8", "e8m0", MX_BLOCK), ("fp16",), ("bf16",), True),
        ("mxfp4", _alike("fp4", "e8m0", MX_BLOCK), ("fp16",), ("bf16",), True),
        ("w4a16_int4", _weights("int4", "bf16", 128), _16_BITS, (), True),
        ("w4a16_int4_g64", _weights("int4", "bf16", 64), _16_BITS, (), True),
        ("w4a16_int4_g32", _weights("int4", "bf16", 32), _16_BITS, (), True),
        ("w4a16_int4_zp", _weights("int4", "bf16", 128, zero_points=True), _16_BITS, (), True),
        ("w4a16_int4_g64_zp", _weights("int4", "bf16", 64, zero_points=True), _16_BITS, (), True),
        ("w4a16_int4_g32_zp", _weights("int4", "bf16", 32, zero_points=True), _16_BITS, (), True),
        ("w4a16_mxfp4", _weights("fp4", "e8m0", MX_BLOCK), ("bf16",), (), True),  # fp16 lacks its range.
        ("w4a16_nvfp4", _weights("fp4", "e4m3", NVFP4_BLOCK, tensor_scale=True), _16_BITS, (), True),
    )
}
WEIGHT_ONLY = tuple(name for name, each in DATATYPES.items() if each.weight_only)
_IN_FP16 = {name: DATATYPES[name].in_fp16() for name in WEIGHT_ONLY}

_SPELLINGS = {
    "float32": "fp32", "float": "fp32", "f32": "fp32",
    "float16": "fp16", "half": "fp16", "f16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8", "float8_e4m3fnuz": "fp8",
}  # fmt: skip


def datatype(name: object, field: str = "dtype") -> DataType:
    """The datatype called `name`, in our spelling or in NumPy's or PyTorch's."""
    text = str(name).strip().lower().removeprefix("torch.")
    found = DATATYPES.get(_SPELLINGS.get(text, text))
    if found is None:
        raise unknown(field, name, DATATYPES)
    return found


def with_output(dtype: str, out_dtype: str) -> DataType:
    """The datatype with the formats that A and B have for this output type."""
    return _IN_FP16[dtype] if out_dtype == "fp16" and dtype in _IN_FP16 else DATATYPES[dtype]


def int4_datatype(group: object, zero_points: bool) -> DataType:
    """The datatype of int4 weights with a scale for each `group` elements of K."""
    forms = [each for each in DATATYPES.values() if each.b.element == "int4"]
    by_group = {each.b.block_k: each for each in forms if each.b.zero_points == zero_points}
    if not isinstance(group, int) or group not in by_group:
        raise unknown("group size of int4 weights", group, by_group)
    return by_group[group]
