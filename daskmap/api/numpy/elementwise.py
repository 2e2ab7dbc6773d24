"""NumPy's functions of single elements that are not ufuncs."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.creation import full
from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import broadcast_to
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.ops.reduction import Axis
from daskmap.program.expr import clip_with, is_inexact


@implements(np.clip)
def clip(*arguments: Any, **keywords: Any) -> Tensor:
    """Limit the elements to an interval, of which either end may be left out."""
    return asarray(clip_with(_apply_bound, *arguments, **keywords))


def _apply_bound(function: str, a: TensorLike, bound: Any) -> Tensor:
    """Apply "maximum" with a lower bound, or "minimum" with an upper one."""
    if type(bound) is int:
        dtype = asarray(a).dtype
        if dtype.kind in "iu":
            # As in NumPy, a bound may lie beyond the dtype's range on the side where it has no effect.
            limits = np.iinfo(dtype)
            bound = max(bound, limits.min) if function == "maximum" else min(bound, limits.max)
    return apply_elementwise(function, a, bound)


@implements(np.full_like)
def full_like(
    a: TensorLike,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
) -> Tensor:
    """Return a Tensor of the fill value, by default with the shape and dtype of `a`."""
    shape = a.shape if shape is None else shape
    dtype = a.dtype if dtype is None else dtype
    if np.isscalar(fill_value):
        return full(shape, fill_value, dtype)
    return broadcast_to(asarray(fill_value).astype(dtype), shape)


@implements(np.round, np.around)
def round(a: TensorLike, decimals: int = 0) -> Tensor:
    """Round to so many decimals as NumPy does: scale, round halves to even, and scale back."""
    if a.dtype.kind == "c":
        return round(a.real, decimals) + 1j * round(a.imag, decimals)
    if not is_inexact(a.dtype):
        return a if decimals >= 0 else round(a.astype(float), decimals).astype(a.dtype)
    scale = 10.0 ** abs(decimals)
    if decimals >= 0:
        return apply_elementwise("rint", a * scale) / scale
    return apply_elementwise("rint", a / scale) * scale


@implements(np.count_nonzero)
def count_nonzero(a: TensorLike, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """Count the elements that are not 0, along these axes or along all."""
    return (a != 0).sum(axis, keepdims=keepdims)


@implements(np.isclose)
def isclose(a: TensorLike, b: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Test whether each element of `a` is within `atol + rtol * abs(b)` of that of `b`."""
    left = _to_inexact(a)
    right = _to_inexact(b)
    is_within_tolerance = abs(left - right) <= atol + rtol * abs(right)
    is_close = (is_within_tolerance & apply_elementwise("isfinite", right)) | (left == right)
    if not equal_nan:
        return is_close
    are_both_nan = (left != left) & (right != right)
    return is_close | are_both_nan


def _to_inexact(x: TensorLike) -> Any:
    """Convert a tensor of integers or booleans to floats. Python's numbers stay as they are, to promote weakly."""
    return x if isinstance(x, int | float | complex) else asarray(x) * 1.0


@implements(np.allclose)
def allclose(*arguments: Any, **keywords: Any) -> Tensor:
    """Test whether `isclose` holds everywhere. Unlike NumPy's bool, the answer is lazy."""
    return isclose(*arguments, **keywords).all()


@implements(np.zeros_like)
def zeros_like(a: TensorLike, *arguments: Any, **keywords: Any) -> Tensor:
    """Return zeros, by default with the shape and dtype of `a`."""
    return full_like(a, 0, *arguments, **keywords)


@implements(np.ones_like)
def ones_like(a: TensorLike, *arguments: Any, **keywords: Any) -> Tensor:
    """Return ones, by default with the shape and dtype of `a`."""
    return full_like(a, 1, *arguments, **keywords)


@implements(np.astype)
def astype(x: Tensor, dtype: DTypeLike, copy: bool = True) -> Tensor:
    """Convert the elements to the dtype. A Tensor never changes, so `copy` has no effect."""
    return x.astype(dtype)


@implements(np.copy)
def copy(a: Tensor, order: str = "K", subok: bool = False) -> Tensor:
    """Return the Tensor itself, which never changes and so is its own copy."""
    return a
