"""Single operations on tiles, for other kernels to use. They give NumPy's results on a GPU too, where CuPy's do not."""

import numpy as np

from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.formula import evaluate
from daskmap.program.box import Shape
from daskmap.program.expr import Expr, cast, operand
from daskmap.program.op import Array, DType


def convert(array: Array, dtype: DType) -> Array:
    """The array itself, if it has that dtype."""
    if array.dtype == dtype:
        return array
    if not on_gpu(array):
        return array.astype(dtype)
    return evaluate(cast(operand(0, array.dtype), dtype), array.shape, [array])


def combine(ufunc: str, a: Array, b: Array, out: Array | None = None) -> Array:
    """A ufunc of two arrays of one rank and one dtype, whose result has that dtype too. `out` may be one of them."""
    if not on_gpu(a):
        return np.asarray(getattr(np, ufunc)(a, b, out=out))
    expr = Expr(ufunc, a.dtype, (operand(0, a.dtype), operand(1, a.dtype)), (a.dtype, a.dtype))
    shape = tuple(m if n == 1 else n for m, n in zip(a.shape, b.shape, strict=True))
    return evaluate(expr, shape, [a, b], out=out)


def sum_along(array: Array, axes: Shape, dtype: DType) -> Array:
    """The sum, without those axes."""
    if not on_gpu(array):
        return np.asarray(array.sum(axis=axes, dtype=dtype))
    kept = evaluate(Expr("sum", dtype, (operand(0, array.dtype),), axes), array.shape, [array])
    return kept.reshape([extent for axis, extent in enumerate(array.shape) if axis not in axes])
