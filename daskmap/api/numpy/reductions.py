"""NumPy's reductions, and their forms that skip NaN."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import broadcast_to
from daskmap.api.numpy.ufuncs import where
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops.reduction import Axis, axes_of, mean_dtype, variance_dtype
from daskmap.program.access import axes_with
from daskmap.program.box import Shape
from daskmap.program.expr import is_inexact, working_dtype


@implements(np.sum)
def sum(
    a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
) -> Tensor:
    """Sum the elements along axes, as `numpy.sum` does. Half precision adds up in float32.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor, which may be sparse.
    axis : int or tuple of int, optional
        The axes to reduce. By default, all.
    dtype : dtype, optional
        The type of the result. By default that of `a`, but booleans and small integers widen to 64 bits.
    out : None
        Only None is taken, since the result is lazy.
    keepdims : bool, default False
        Whether the reduced axes stay, with an extent of 1.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.sum([[1, 2], [3, 4]], axis=1, keepdims=True).compute()
    array([[3],
           [7]])
    """
    return asarray(a).sum(axis, dtype, out, keepdims)


@implements(np.prod)
def prod(
    a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
) -> Tensor:
    """Multiply the elements along axes, as `numpy.prod` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int or tuple of int, optional
        The axes to reduce. By default, all.
    dtype : dtype, optional
        The type of the result. By default that of `a`, but booleans and small integers widen to 64 bits.
    out : None
        Only None is taken, since the result is lazy.
    keepdims : bool, default False
        Whether the reduced axes stay, with an extent of 1.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.prod([[1, 2], [3, 4]], axis=0).compute()
    array([3, 8])
    """
    return asarray(a).prod(axis, dtype, out, keepdims)


@implements(np.mean)
def mean(
    a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
) -> Tensor:
    """Average the elements along axes, as `numpy.mean` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor, which may be sparse.
    axis : int or tuple of int, optional
        The axes to reduce. By default, all.
    dtype : dtype, optional
        The type of the result. By default that of `a`, but float64 for booleans and integers.
    out : None
        Only None is taken, since the result is lazy.
    keepdims : bool, default False
        Whether the reduced axes stay, with an extent of 1.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> x = dm.asarray([[1, 3], [10, 20]])
    >>> (x - dm.mean(x, axis=1, keepdims=True)).compute()
    array([[-1.,  1.],
           [-5.,  5.]])
    """
    return asarray(a).mean(axis, dtype, out, keepdims)


@implements(np.var)
def var(
    a: TensorLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Return the variance along axes, as `numpy.var` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int or tuple of int, optional
        The axes to reduce. By default, all.
    dtype : dtype, optional
        The type of the result. By default the real type of `a`, but float64 for booleans and integers.
    out : None
        Only None is taken, since the result is lazy.
    ddof : float, default 0
        The sum of squares is divided by the number of elements less this.
    keepdims : bool, default False
        Whether the reduced axes stay, with an extent of 1.
    correction : float, optional
        The array API's name for `ddof`.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.var([[1, 3], [10, 20]], axis=1).compute()
    array([ 1., 25.])
    """
    return asarray(a).var(axis, dtype, out, _either(ddof, correction), keepdims)


@implements(np.std)
def std(
    a: TensorLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Return the standard deviation along axes, as `numpy.std` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int or tuple of int, optional
        The axes to reduce. By default, all.
    dtype : dtype, optional
        The type of the result. By default the real type of `a`, but float64 for booleans and integers.
    out : None
        Only None is taken, since the result is lazy.
    ddof : float, default 0
        The sum of squares is divided by the number of elements less this.
    keepdims : bool, default False
        Whether the reduced axes stay, with an extent of 1.
    correction : float, optional
        The array API's name for `ddof`.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.std([[1, 3], [10, 20]], axis=1).compute()
    array([1., 5.])
    """
    return asarray(a).std(axis, dtype, out, _either(ddof, correction), keepdims)


@implements(np.max, np.amax)
def max(a: TensorLike, axis: Axis = None, out: None = None, keepdims: bool = False) -> Tensor:
    """Return the largest element along axes, or NaN if there is one, as `numpy.max` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int or tuple of int, optional
        The axes to reduce. By default, all.
    out : None
        Only None is taken, since the result is lazy.
    keepdims : bool, default False
        Whether the reduced axes stay, with an extent of 1.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.max([[1, 5], [3, 4]], axis=1).compute()
    array([5, 4])
    """
    return asarray(a).max(axis, out, keepdims)


@implements(np.min, np.amin)
def min(a: TensorLike, axis: Axis = None, out: None = None, keepdims: bool = False) -> Tensor:
    """Return the smallest element along axes, or NaN if there is one, as `numpy.min` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int or tuple of int, optional
        The axes to reduce. By default, all.
    out : None
        Only None is taken, since the result is lazy.
    keepdims : bool, default False
        Whether the reduced axes stay, with an extent of 1.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.min([[1, 5], [3, 4]], axis=1).compute()
    array([1, 3])
    """
    return asarray(a).min(axis, out, keepdims)


@implements(np.any)
def any(a: TensorLike, axis: Axis = None, out: None = None, keepdims: bool = False) -> Tensor:
    """Test whether any element along axes is true, as `numpy.any` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int or tuple of int, optional
        The axes to reduce. By default, all.
    out : None
        Only None is taken, since the result is lazy.
    keepdims : bool, default False
        Whether the reduced axes stay, with an extent of 1.

    Returns
    -------
    Tensor of bool

    Examples
    --------
    >>> dm.any([[0, 0], [0, 7]], axis=1).compute()
    array([False,  True])
    """
    return asarray(a).any(axis, out, keepdims)


@implements(np.all)
def all(a: TensorLike, axis: Axis = None, out: None = None, keepdims: bool = False) -> Tensor:
    """Test whether every element along axes is true, as `numpy.all` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int or tuple of int, optional
        The axes to reduce. By default, all.
    out : None
        Only None is taken, since the result is lazy.
    keepdims : bool, default False
        Whether the reduced axes stay, with an extent of 1.

    Returns
    -------
    Tensor of bool

    Examples
    --------
    >>> dm.all([[1, 2], [0, 7]], axis=1).compute()
    array([ True, False])
    """
    return asarray(a).all(axis, out, keepdims)


@implements(np.ptp)
def ptp(a: TensorLike, axis: Axis = None, out: None = None, keepdims: bool = False) -> Tensor:
    """Return the largest element less the smallest."""
    return max(a, axis, out, keepdims) - min(a, axis, out, keepdims)


@implements(np.average)
def average(
    a: TensorLike,
    axis: Axis = None,
    weights: TensorLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the weighted mean, and if `returned` the sum of the weights too. Weights that sum to 0 give NaN or inf."""
    tensor = asarray(a)
    axes = axes_of(tensor.ndim, axis)
    if weights is None:
        result = tensor.mean(axis, keepdims=keepdims)
        total_weight = asarray(result.dtype.type(math.prod(tensor.shape[n] for n in axes)))
    else:
        aligned = _align_weights(asarray(weights), tensor.shape, axis)
        dtype = np.result_type(tensor.dtype, aligned.dtype, mean_dtype(tensor.dtype, None))
        total_weight = aligned.sum(axis, dtype, keepdims=keepdims)
        result = (tensor.astype(dtype) * aligned.astype(dtype)).sum(axis, keepdims=keepdims) / total_weight
    return (result, broadcast_to(total_weight, result.shape)) if returned else result


def _align_weights(weights: Tensor, shape: Shape, axis: Axis) -> Tensor:
    """Return weights with an axis for each of the tensor's. They are given for all its axes, or the reduced ones."""
    if weights.shape == shape:
        return weights
    if axis is None:
        raise TypeError(f"average: weights of shape {weights.shape} for shape {shape} need `axis`")
    axes = axes_of(len(shape), axis)
    if weights.shape != tuple(shape[n] for n in axes):
        raise ValueError(f"average: weights of shape {weights.shape} do not fit axes {axes} of shape {shape}")
    return Tensor(view_of(weights).select(axes_with(range(len(shape)), axes)))


@implements(np.nansum)
def nansum(
    a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
) -> Tensor:
    """Sum the elements that are not NaN."""
    return replace_nan(a, 0).sum(axis, dtype, out, keepdims)


@implements(np.nanprod)
def nanprod(
    a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
) -> Tensor:
    """Multiply the elements that are not NaN."""
    return replace_nan(a, 1).prod(axis, dtype, out, keepdims)


@implements(np.nanmean)
def nanmean(
    a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
) -> Tensor:
    """Average the elements that are not NaN."""
    a = asarray(a)
    target = mean_dtype(a.dtype, dtype)
    total = nansum(a, axis, working_dtype(target), out, keepdims)
    count = _is_not_nan(a).sum(axis, keepdims=keepdims)
    return (total / count).astype(target)


@implements(np.nanvar)
def nanvar(
    a: TensorLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Return the variance of the elements that are not NaN. It is NaN where they are no more than `ddof`."""
    a = asarray(a)
    centre = nanmean(a, axis, working_dtype(mean_dtype(a.dtype, dtype)), out, keepdims=True)
    squares = where(_is_not_nan(a), abs(a - centre) ** 2, 0)
    total = squares.sum(axis, keepdims=keepdims)
    degrees_of_freedom = _is_not_nan(a).sum(axis, keepdims=keepdims) - _either(ddof, correction)
    variance = where(degrees_of_freedom > 0, total / degrees_of_freedom, math.nan)
    return variance.astype(variance_dtype(a.dtype, dtype))


@implements(np.nanstd)
def nanstd(*arguments: Any, **keywords: Any) -> Tensor:
    """Return the standard deviation of the elements that are not NaN."""
    return apply_elementwise("sqrt", nanvar(*arguments, **keywords))


@implements(np.nanmax)
def nanmax(a: TensorLike, axis: Axis = None, out: None = None, keepdims: bool = False) -> Tensor:
    """Return the largest of the elements that are not NaN."""
    largest = replace_nan(a, -math.inf).max(axis, out, keepdims)
    return _restore_nan(largest, asarray(a), axis, keepdims)


@implements(np.nanmin)
def nanmin(a: TensorLike, axis: Axis = None, out: None = None, keepdims: bool = False) -> Tensor:
    """Return the smallest of the elements that are not NaN."""
    smallest = replace_nan(a, math.inf).min(axis, out, keepdims)
    return _restore_nan(smallest, asarray(a), axis, keepdims)


def _either(ddof: float, correction: float | None) -> float:
    if correction is not None and ddof:
        raise ValueError("ddof and correction mean the same, so give only one of them")
    return ddof if correction is None else correction


def _is_not_nan(a: Tensor) -> Tensor:
    return a == a


def replace_nan(x: TensorLike, replacement: float) -> Tensor:
    """Return the tensor with this number in place of each NaN."""
    a = asarray(x)
    return where(a != a, a.dtype.type(replacement), a) if is_inexact(a.dtype) else a


def _restore_nan(reduced: Tensor, a: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    """Put NaN into a reduction of `a` wherever all the elements that it reduced were NaN."""
    if not is_inexact(a.dtype):
        return reduced
    has_number = _is_not_nan(a).any(axis, keepdims=keepdims)
    return where(has_number, reduced, a.dtype.type(math.nan))
