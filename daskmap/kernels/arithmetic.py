"""Single operations on tiles, for other kernels to use. They give NumPy's results on a GPU too, where CuPy's do not."""

import math

import numpy as np

from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.formula import evaluate
from daskmap.program.box import Shape
from daskmap.program.expr import Expr, cast, operand, summing_dtype
from daskmap.program.op import Array, DType

_MANY_TERMS = 256
"""From so many terms on, a wider copy of the totals is too small beside the tile to count in a plan."""


def convert(array: Array, dtype: DType) -> Array:
    """Return the array in that dtype. It is not copied if it has the dtype already."""
    if array.dtype == dtype:
        return array
    if not on_gpu(array):
        return array.astype(dtype)
    return evaluate(cast(operand(0, array.dtype), dtype), array.shape, [array])


def combine(ufunc: str, a: Array, b: Array, out: Array | None = None) -> Array:
    """Apply a ufunc to two arrays of one rank and one dtype. It must keep that dtype. `out` may be one of the two."""
    if not on_gpu(a):
        return np.asarray(getattr(np, ufunc)(a, b, out=out))
    dtype = a.dtype
    expr = Expr(ufunc, dtype, (operand(0, dtype), operand(1, dtype)), (dtype, dtype))
    shape = tuple(m if n == 1 else n for m, n in zip(a.shape, b.shape, strict=True))
    return evaluate(expr, shape, [a, b], out=out)


def sum_along(array: Array, axes: Shape, dtype: DType) -> Array:
    """Return the sum along those axes, which the result does not keep."""
    if not on_gpu(array):
        terms = math.prod(array.shape[axis] for axis in axes)
        working = summing_dtype(dtype, terms) if terms >= _MANY_TERMS else dtype
        return np.asarray(array.sum(axis=axes, dtype=working)).astype(dtype, copy=False)
    reduction = Expr("sum", dtype, (operand(0, array.dtype),), axes)
    total = evaluate(reduction, array.shape, [array])
    return total.reshape([extent for axis, extent in enumerate(array.shape) if axis not in axes])
