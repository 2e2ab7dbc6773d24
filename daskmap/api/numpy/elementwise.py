"""NumPy's functions of single elements that are not ufuncs."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.creation import asarray, full
from daskmap.api.dispatch import implements
from daskmap.api.numpy.axes import broadcast_to
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.ops.reduction import Axis
from daskmap.program.expr import clip_with, is_inexact


@implements(np.clip)
def clip(*arguments: Any, **keywords: Any) -> Tensor:
    def bounded(function: str, a: TensorLike, bound: Any) -> TensorLike:
        if type(bound) is int and (tensor := asarray(a)).dtype.kind in "iu":
            # As in NumPy, a bound may lie beyond the dtype's range on the side where it has no effect.
            limits = np.iinfo(tensor.dtype)
            bound = max(bound, limits.min) if function == "maximum" else min(bound, limits.max)
        return apply_elementwise(function, a, bound)

    return asarray(clip_with(bounded, *arguments, **keywords))


@implements(np.full_like)
def full_like(
    a: TensorLike,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
) -> Tensor:
    shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
    if np.isscalar(fill_value):
        return full(shape, fill_value, dtype)
    return broadcast_to(asarray(fill_value).astype(dtype), shape)


@implements(np.round, np.around)
def round(a: TensorLike, decimals: int = 0) -> Tensor:
    if a.dtype.kind == "c":
        return round(a.real, decimals) + 1j * round(a.imag, decimals)
    if not is_inexact(a.dtype):
        return a if decimals >= 0 else round(a.astype(float), decimals).astype(a.dtype)
    scale = 10.0 ** abs(decimals)
    return (
        apply_elementwise("rint", a * scale) / scale if decimals >= 0 else apply_elementwise("rint", a / scale) * scale
    )


@implements(np.count_nonzero)
def count_nonzero(a: TensorLike, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return (a != 0).sum(axis, keepdims=keepdims)


@implements(np.isclose)
def isclose(a: TensorLike, b: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    # Python's numbers stay as they are, to promote weakly.
    operands: Any = (each if isinstance(each, int | float | complex) else asarray(each) * 1.0 for each in (a, b))
    left, right = operands
    is_near = (abs(left - right) <= atol + rtol * abs(right)) & apply_elementwise("isfinite", right) | (left == right)
    return is_near | (left != left) & (right != right) if equal_nan else is_near


@implements(np.allclose)
def allclose(*arguments: Any, **keywords: Any) -> Tensor:
    return isclose(*arguments, **keywords).all()


@implements(np.zeros_like)
def zeros_like(a: TensorLike, *arguments: Any, **keywords: Any) -> Tensor:
    return full_like(a, 0, *arguments, **keywords)


@implements(np.ones_like)
def ones_like(a: TensorLike, *arguments: Any, **keywords: Any) -> Tensor:
    return full_like(a, 1, *arguments, **keywords)


@implements(np.astype)
def astype(x: Tensor, dtype: DTypeLike, copy: bool = True) -> Tensor:
    return x.astype(dtype)


@implements(np.copy)
def copy(a: Tensor, order: str = "K", subok: bool = False) -> Tensor:
    """A Tensor never changes, so it is its own copy."""
    return a
