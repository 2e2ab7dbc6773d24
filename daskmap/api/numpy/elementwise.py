"""NumPy's functions of single elements that are not ufuncs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmap.api.arguments import refuse_out
from daskmap.api.creation import full
from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.dtypes import finfo, result_type
from daskmap.api.numpy.ufuncs import where
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.program.expr import clip_with, is_inexact


@implements(np.clip)
def clip(
    a: TensorLike,
    a_min: TensorLike = None,
    a_max: TensorLike = None,
    out: None = None,
    *,
    min: TensorLike = None,
    max: TensorLike = None,
) -> Tensor:
    """Limit the elements to an interval, as `numpy.clip` does.

    Parameters
    ----------
    a : Tensor or array_like
        The elements.
    a_min, a_max : Tensor or array_like, optional
        The lower and the upper bound, which broadcast against `a`. Either may be left out.
    out : None
        Only None is taken, since the result is lazy.
    min, max : Tensor or array_like, optional
        Other names for the two bounds.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.clip([-2, 3, 9], 0, 5).compute()
    array([0, 3, 5])
    """
    refuse_out(out, "clip")
    return asarray(clip_with(_apply_bound, a, a_min, a_max, min=min, max=max))


def _apply_bound(function: str, a: TensorLike, bound: Any) -> Tensor:
    """Apply "maximum" with a lower bound, or "minimum" with an upper one."""
    if type(bound) is int:
        dtype = asarray(a).dtype
        if dtype.kind in "iu":
            # As in NumPy, a bound may lie beyond the dtype's range on the side where it has no effect.
            limits = np.iinfo(dtype)
            bound = max(bound, limits.min) if function == "maximum" else min(bound, limits.max)
    return apply_elementwise(function, a, bound)


@implements(np.round, np.around)
def round(a: TensorLike, decimals: int = 0, out: None = None) -> Tensor:
    """Round the elements of `a` to so many `decimals`, and halves to even, as `numpy.round` does. `out` must be None.

    Examples
    --------
    >>> dm.round([0.5, 1.5, 2.26]).compute()
    array([0., 2., 2.])
    """
    refuse_out(out, "round")
    a = asarray(a)
    if a.dtype.kind == "c":
        return round(a.real, decimals) + 1j * round(a.imag, decimals)
    if not is_inexact(a.dtype):
        return a if decimals >= 0 else round(a.astype(float), decimals).astype(a.dtype)
    scale = 10.0 ** abs(decimals)
    if decimals >= 0:
        return apply_elementwise("rint", a * scale) / scale
    return apply_elementwise("rint", a / scale) * scale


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


@implements(np.array_equal)
def array_equal(a1: TensorLike, a2: TensorLike, equal_nan: bool = False) -> Tensor:
    """Test whether two tensors have the same shape and elements. Unlike NumPy's bool, the answer is lazy."""
    left = asarray(a1)
    right = asarray(a2)
    if left.shape != right.shape:
        return full((), False)
    is_equal = left == right
    if equal_nan:
        is_equal = is_equal | ((left != left) & (right != right))
    return is_equal.all()


@implements(np.nan_to_num)
def nan_to_num(
    x: TensorLike, copy: bool = True, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN by `nan`, and infinities by `posinf` and `neginf`, which default to the dtype's extremes."""
    tensor = asarray(x)
    if not copy:
        raise TypeError("nan_to_num cannot change a Tensor in place. Write x = nan_to_num(x).")
    if tensor.dtype.kind == "c":
        real, imaginary = (nan_to_num(part, True, nan, posinf, neginf) for part in (tensor.real, tensor.imag))
        return real + 1j * imaginary
    if not is_inexact(tensor.dtype):
        return tensor.copy()
    limits = finfo(tensor.dtype)
    highest = limits.max if posinf is None else posinf
    lowest = limits.min if neginf is None else neginf
    conditions = [tensor != tensor, tensor == math.inf, tensor == -math.inf]
    return select(conditions, [tensor.dtype.type(each) for each in (nan, highest, lowest)], tensor)


@implements(np.select)
def select(condlist: Sequence[TensorLike], choicelist: Sequence[TensorLike], default: TensorLike = 0) -> Tensor:
    """Take each element from the first choice whose condition holds there, or else from the default."""
    if not len(condlist) or len(condlist) != len(choicelist):
        raise ValueError(f"select: there are {len(condlist)} conditions, and {len(choicelist)} choices")
    dtype = result_type(*(each if np.isscalar(each) else asarray(each) for each in (*choicelist, default)))
    chosen = np.asarray(default, dtype)[()] if np.isscalar(default) else asarray(default).astype(dtype)
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        chosen = where(condition, choice, chosen)
    return asarray(chosen)


@implements(np.angle)
def angle(z: TensorLike, deg: bool = False) -> Tensor:
    """Return the argument of each complex number, in radians or in degrees."""
    tensor = asarray(z)
    radians = apply_elementwise("arctan2", tensor.imag if tensor.dtype.kind == "c" else 0, tensor.real)
    return radians * (180 / math.pi) if deg else radians


@implements(np.sinc)
def sinc(x: TensorLike) -> Tensor:
    """Return `sin(pi * x) / (pi * x)`, which is 1 at 0."""
    angles = math.pi * asarray(x)
    return where(angles == 0, 1, apply_elementwise("sin", angles) / angles)


@implements(np.isposinf)
def isposinf(x: TensorLike) -> Tensor:
    """Test whether each element is positive infinity."""
    return asarray(x) == math.inf


@implements(np.isneginf)
def isneginf(x: TensorLike) -> Tensor:
    """Test whether each element is negative infinity."""
    return asarray(x) == -math.inf


@implements(np.isreal)
def isreal(x: TensorLike) -> Tensor:
    """Test whether each element has an imaginary part of 0."""
    return asarray(x).imag == 0


@implements(np.iscomplex)
def iscomplex(x: TensorLike) -> Tensor:
    """Test whether each element has an imaginary part other than 0."""
    return asarray(x).imag != 0
