"""Medians, quantiles and percentiles. All are exact: they interpolate between two order statistics."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from daskmap.api.arguments import refuse_out
from daskmap.api.creation import full
from daskmap.api.dispatch import implements, unsupported
from daskmap.api.inputs import asarray
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops.reduction import Axis, axes_of
from daskmap.ops.sorting import order_statistics
from daskmap.program.expr import is_bfloat16, is_inexact, working_dtype
from daskmap.program.op import DType

Numbers = Any
"""A number or an array, or a Tensor where it depends on the data. NumPy's functions take all three."""


def _plotting_position(alpha: float, beta: float, count: Numbers, q: Numbers) -> Numbers:
    """Return the rank by one of Hyndman and Fan's continuous definitions."""
    return count * q + (alpha + q * (1 - alpha - beta)) - 1


def _midpoint(count: Numbers, q: Numbers) -> Numbers:
    rank = (count - 1) * q
    return (np.floor(rank) + np.ceil(rank)) / 2


def _averaged_inverted_cdf(count: Numbers, q: Numbers) -> Numbers:
    rank = count * q - 1
    return (np.ceil(rank) + np.floor(rank) + 1) / 2


_FRACTIONAL_RANKS: dict[str, Callable[[Numbers, Numbers], Numbers]] = {
    "linear": lambda count, q: (count - 1) * q,
    "midpoint": _midpoint,
    "averaged_inverted_cdf": _averaged_inverted_cdf,
    "interpolated_inverted_cdf": partial(_plotting_position, 0, 1),
    "hazen": partial(_plotting_position, 1 / 2, 1 / 2),
    "weibull": partial(_plotting_position, 0, 0),
    "median_unbiased": partial(_plotting_position, 1 / 3, 1 / 3),
    "normal_unbiased": partial(_plotting_position, 3 / 8, 3 / 8),
}
"""For each method that interpolates, where quantile `q` lies among so many sorted elements, counted from 0."""
_WHOLE_RANKS: dict[str, Callable[[Numbers, Numbers], Numbers]] = {
    "lower": lambda count, q: np.floor((count - 1) * q),
    "higher": lambda count, q: np.ceil((count - 1) * q),
    "nearest": lambda count, q: np.rint((count - 1) * q),
    "inverted_cdf": lambda count, q: np.ceil(count * q - 1),
    "closest_observation": lambda count, q: np.rint(count * q) - 1,
}
"""The same, for each method that picks one element."""


@dataclass(frozen=True)
class _Lanes:
    """The elements of a tensor along some axes. What it gives has the other axes, and a last one for the quantiles."""

    tensor: Tensor
    axes: tuple[int, ...]
    skips_nans: bool

    @property
    def length(self) -> int:
        return math.prod(self.tensor.shape[axis] for axis in self.axes)

    @property
    def outer_shape(self) -> tuple[int, ...]:
        return tuple(extent for axis, extent in enumerate(self.tensor.shape) if axis not in self.axes)

    @property
    def count(self) -> Numbers:
        """How many elements of each lane take part."""
        if self.skips_nans and is_inexact(self.tensor.dtype):
            return (self.tensor == self.tensor).sum(self.axes)[..., None]
        return self.length

    def at_ranks(self, *all_ranks: Numbers) -> list[Tensor]:
        """Return the elements at these whole ranks, or at the nearest that exist. A NaN that takes part spreads."""
        last = np.maximum(self.count - 1, 0)
        clipped = [np.minimum(np.maximum(ranks, 0), last) for ranks in all_ranks]
        if self.skips_nans or not is_inexact(self.tensor.dtype):
            return self._pick(clipped)
        *picked, largest = self._pick([*clipped, last])
        return [where(largest != largest, largest, each) for each in picked]

    def _pick(self, all_ranks: list[Numbers]) -> list[Tensor]:
        tensors = (asarray(ranks.astype(np.int64)) for ranks in all_ranks)
        views = [view_of(each[(None,) * (len(self.outer_shape) + 1 - each.ndim)]) for each in tensors]
        return list(map(Tensor, order_statistics(view_of(self.tensor), self.axes, views)))

    def as_result(self, values: Tensor, q_shape: tuple[int, ...], keepdims: bool) -> Tensor:
        """Return the values with NumPy's axes, of which those of the quantiles come first."""
        kept_shape = tuple(1 if axis in self.axes else extent for axis, extent in enumerate(self.tensor.shape))
        quantiles_first = values.transpose(-1, *range(values.ndim - 1))
        return quantiles_first.reshape((*q_shape, *(kept_shape if keepdims else self.outer_shape)))


@implements(np.median)
def median(
    a: TensorLike, axis: Axis = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Tensor:
    """Compute the exact median along axes, as `numpy.median` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor. The axes may be longer than a device can hold.
    axis : int or tuple of int, optional
        The axes to reduce, by default all.
    out : None
        Only None is taken, since the result is lazy.
    overwrite_input : bool
        It changes nothing.
    keepdims : bool, default False
        Whether the reduced axes stay, with extent 1.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.median([[1, 9, 4, 2], [7, 7, 0, 8]], axis=1).compute()
    array([3., 7.])
    """
    refuse_out(out, "median")
    return _median(_lanes_of(a, axis, skips_nans=False), keepdims)


@implements(np.nanmedian)
def nanmedian(
    a: TensorLike, axis: Axis = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Tensor:
    """Compute the median of the elements that are not NaN."""
    refuse_out(out, "nanmedian")
    return _median(_lanes_of(a, axis, skips_nans=True), keepdims)


@implements(np.quantile)
def quantile(
    a: TensorLike,
    q: TensorLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> Tensor:
    """Compute exact quantiles along axes, as `numpy.quantile` does.

    Parameters
    ----------
    a, axis, out, overwrite_input, keepdims
        As for `median`.
    q : float, array_like or Tensor
        The probabilities, from 0 to 1. Those of a Tensor are not checked, and give the nearest end if they lie outside.
    method : str, default "linear"
        Any of NumPy's thirteen ways to estimate a quantile.
    weights : None
        Only None is taken.

    Returns
    -------
    Tensor
        The axes of `q` come first.

    Examples
    --------
    >>> dm.quantile([40.0, 10.0, 30.0, 20.0], [0.25, 1.0]).compute()
    array([17.5, 40. ])
    """
    return _quantile(np.quantile, _lanes_of(a, axis, skips_nans=False), q, out, method, keepdims, weights)


def _implement_like_quantile(function: Callable[..., Any], skips_nans: bool) -> None:
    def variant(
        a: TensorLike,
        q: TensorLike,
        axis: Axis = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: None = None,
    ) -> Tensor:
        return _quantile(function, _lanes_of(a, axis, skips_nans), q, out, method, keepdims, weights)

    variant.__name__ = variant.__qualname__ = function.__name__
    variant.__doc__ = f"Compute `numpy.{function.__name__}` exactly. The parameters are those of `quantile`."
    implements(function)(variant)


_implement_like_quantile(np.nanquantile, skips_nans=True)
_implement_like_quantile(np.percentile, skips_nans=False)
_implement_like_quantile(np.nanpercentile, skips_nans=True)


def _lanes_of(a: TensorLike, axis: Axis, skips_nans: bool) -> _Lanes:
    tensor = Tensor(view_of(a))
    return _Lanes(tensor, axes_of(tensor.ndim, axis), skips_nans)


def _median(lanes: _Lanes, keepdims: bool) -> Tensor:
    dtype = lanes.tensor.dtype if is_inexact(lanes.tensor.dtype) else np.dtype(np.float64)
    if not lanes.tensor.size:
        return lanes.as_result(full((*lanes.outer_shape, 1), np.nan, dtype), (), keepdims)
    count = lanes.count
    low, high = (each.astype(working_dtype(dtype)) for each in lanes.at_ranks((count - 1) // 2, count // 2))
    middle = where(low == high, low, (low + high) / 2)
    return lanes.as_result(middle.astype(dtype), (), keepdims)


def _quantile(
    function: Callable[..., Any], lanes: _Lanes, q: TensorLike, out: None, method: str, keepdims: bool, weights: None
) -> Tensor:
    """Return what this function of NumPy's does."""
    refuse_out(out, function.__name__)
    if weights is not None:
        raise unsupported(f"{function.__name__} with weights=")
    dtype = _result_dtype(function, lanes.tensor.dtype, q, method)
    given = q if isinstance(q, Tensor) else np.asarray(q)
    if not (lanes.tensor.size and given.size):
        nothing = full((*lanes.outer_shape, given.size), np.nan, dtype if is_inexact(dtype) else np.float64)
        return lanes.as_result(nothing, given.shape, keepdims)

    is_in_percent = function in (np.percentile, np.nanpercentile)
    probabilities = given.reshape(-1).astype(np.float64) / (100 if is_in_percent else 1)
    rank = (_WHOLE_RANKS | _FRACTIONAL_RANKS)[method](lanes.count, probabilities)
    if method in _WHOLE_RANKS or (method == "linear" and given.dtype.kind in "biu" and not is_in_percent):
        (values,) = lanes.at_ranks(rank)
    else:
        below = np.floor(rank)
        low, high = lanes.at_ranks(below, below + 1)
        values = _interpolate(low, high, rank - below, working_dtype(dtype))
    return lanes.as_result(values.astype(dtype), given.shape, keepdims)


def _result_dtype(function: Callable[..., Any], dtype: DType, q: TensorLike, method: str) -> DType:
    """Let NumPy settle the dtype on one element, or refuse the arguments."""
    sample_q = np.zeros([1] * q.ndim, q.dtype) if isinstance(q, Tensor) else q
    sample = np.ones(1, working_dtype(dtype) if is_bfloat16(dtype) else dtype)
    result_dtype = function(sample, sample_q, method=method).dtype
    return dtype if result_dtype == sample.dtype else result_dtype


def _interpolate(low: Tensor, high: Tensor, fraction: Numbers, dtype: DType) -> Tensor:
    """Return the point at this fraction of the way. It is measured from the nearer end, so it is exact at both."""
    start = low.astype(dtype)
    stop = high.astype(dtype)
    weight = asarray(fraction.astype(dtype))
    is_late = weight >= 0.5
    return where(is_late, stop, start) + (stop - start) * where(is_late, weight - 1, weight)
