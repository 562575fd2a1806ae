"""The float64 answer to a GEMM whose operands are at hand in NumPy."""

from typing import Any

import numpy as np

from workbench.model.errors import InputError
from workbench.numerics.quantize import Quantized, as_float64


def reference(a: Any, b: Any, *, bias: Any = None, row_bias: Any = None, residual: Any = None) -> Any:
    """a[M,K] @ b[N,K].T + bias[N] + row_bias[M] + residual[M,N], in float64.

    `a` and `b` are arrays, or what `quantize` gives.
    """
    a, b = (
        x.dequantize() if isinstance(x, Quantized) else as_float64(x, name)
        for name, x in (("a", a), ("b", b))
    )
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise InputError(f"a must be [M,K] and b [N,K], not {list(a.shape)} and {list(b.shape)}")
    out = a @ b.T
    m, n = out.shape
    for name, term, shape in (
        ("bias", bias, (n,)),
        ("row_bias", row_bias, (m,)),
        ("residual", residual, (m, n)),
    ):
        if term is not None:
            if np.shape(term) != shape:
                raise InputError(f"{name} must have the shape {list(shape)}, not {list(np.shape(term))}")
            out += as_float64(term, name).reshape((m, 1) if name == "row_bias" else shape)
    return out
