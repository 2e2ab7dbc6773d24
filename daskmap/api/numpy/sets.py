"""NumPy's functions on the set of a tensor's elements.

How many elements are distinct is part of a shape. So `unique` sorts at the call to count them, and keeps only counts.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from daskmap.api.creation import full
from daskmap.api.data_shapes import compute_for_shape
from daskmap.api.dispatch import implements, unsupported
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import moveaxis, ravel
from daskmap.api.numpy.joining import concatenate
from daskmap.api.numpy.scans import cumsum
from daskmap.api.numpy.sorting import argsort, lexsort, searchsorted, sort
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops.indexing.masks import TrueElements, compress, find_true
from daskmap.program.expr import is_inexact

_MAX_KEYS = 32
"""The most elements in one slice that `unique` compares along an axis. Each is an operand of the sort."""


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


class _Groups:
    """The groups of equal elements of a vector, or of equal rows of a matrix, in sorted order."""

    def __init__(self, items: Tensor, equal_nan: bool) -> None:
        self._items = items
        self._merges_nans = equal_nan and items.ndim == 1 and is_inexact(items.dtype)

    @cached_property
    def values(self) -> Tensor:
        return self._of_first_members(self._in_order)

    @cached_property
    def first_positions(self) -> Tensor:
        return self._of_first_members(self._order)

    @cached_property
    def inverse(self) -> Tensor:
        """The group of each item."""
        if self._items.ndim == 1 and not is_inexact(self._items.dtype):
            return searchsorted(self.values, self._items)
        groups_in_order = cumsum(self._starts_group, dtype=np.int64) - 1
        return groups_in_order[argsort(self._order)]

    @cached_property
    def counts(self) -> Tensor:
        starts = Tensor(self._starts.positions)
        stops = concatenate([starts[1:], full(min(len(starts), 1), len(self._items), np.int64)])
        return stops - starts

    @cached_property
    def _order(self) -> Tensor:
        return argsort(self._items) if self._items.ndim == 1 else lexsort(list(self._items.T)[::-1])

    @cached_property
    def _in_order(self) -> Tensor:
        return sort(self._items) if self._items.ndim == 1 else self._items[self._order]

    @cached_property
    def _starts_group(self) -> Tensor:
        earlier = self._in_order[:-1]
        differs = self._in_order[1:] != earlier
        if self._merges_nans:
            differs = differs & (earlier == earlier)  # Only NaNs follow a NaN.
        if differs.ndim > 1:
            differs = differs.any(axis=1)
        return concatenate([full(min(len(self._items), 1), True), differs])

    @cached_property
    def _starts(self) -> TrueElements:
        return find_true(view_of(self._starts_group), compute_for_shape)

    def _of_first_members(self, in_order: Tensor) -> Tensor:
        return Tensor(compress(view_of(in_order), self._starts, axis=0))


@implements(np.unique)
def unique(
    ar: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """Find the distinct elements of a tensor, in ascending order, as `numpy.unique` does.

    Their number is part of the shape, so the call sorts the tensor to count them. The results are lazy.

    Parameters
    ----------
    ar : Tensor or array_like
        The tensor.
    return_index, return_inverse, return_counts : bool, default False
        Whether to return too where each first occurs, which of them each element is, and how often each occurs.
    axis : int, optional
        If it is given, whole slices along it are compared. A slice may have up to 32 elements.
    equal_nan : bool, default True
        Whether all NaNs count as one element.
    sorted : bool
        It changes nothing.

    Returns
    -------
    Tensor or tuple of Tensor

    Examples
    --------
    >>> dm.compute(*dm.unique([3, 1, 3, 3], return_counts=True))
    (array([1, 3]), array([1, 3]))
    """
    tensor = Tensor(view_of(ar))
    if axis is None or tensor.ndim == 1:
        normalize_axis_index(axis or 0, 1)
        groups = _Groups(ravel(tensor), equal_nan)
        results = [groups.values]
    else:
        slices = moveaxis(tensor, axis, 0)
        slice_size = math.prod(slices.shape[1:])
        if not 0 < slice_size <= _MAX_KEYS:
            raise unsupported(f"unique along an axis with slices of {slice_size} elements (it takes 1 to {_MAX_KEYS})")
        groups = _Groups(slices.reshape(len(slices), slice_size), equal_nan)
        results = [moveaxis(groups.values.reshape(len(groups.values), *slices.shape[1:]), 0, axis)]
    if return_index:
        results.append(groups.first_positions)
    if return_inverse:
        results.append(groups.inverse.reshape(tensor.shape) if axis is None else groups.inverse)
    if return_counts:
        results.append(groups.counts)
    return tuple(results) if len(results) > 1 else results[0]


@implements(np.unique_values)
def unique_values(x: TensorLike, /) -> Tensor:
    """Return the distinct elements of `x`, as `unique` does. Each NaN counts on its own.

    Examples
    --------
    >>> dm.unique_values([3, 1, 3]).compute()
    array([1, 3])
    """
    return unique(x, equal_nan=False)


@implements(np.unique_counts)
def unique_counts(x: TensorLike, /) -> UniqueCountsResult:
    """Return the distinct `values` of `x` and their `counts`, as `unique` does. Each NaN counts on its own.

    Examples
    --------
    >>> dm.unique_counts([3, 1, 3]).counts.compute()
    array([1, 2])
    """
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


@implements(np.unique_inverse)
def unique_inverse(x: TensorLike, /) -> UniqueInverseResult:
    """Return the distinct `values` of `x`, and the `inverse_indices` that make `x` of them. Each NaN counts on its own.

    Examples
    --------
    >>> dm.unique_inverse([3, 1, 3]).inverse_indices.compute()
    array([1, 0, 1])
    """
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


@implements(np.unique_all)
def unique_all(x: TensorLike, /) -> UniqueAllResult:
    """Return the distinct `values` of `x`, their first `indices`, the `inverse_indices` and the `counts`.

    Each NaN counts on its own.

    Examples
    --------
    >>> dm.unique_all([3, 1, 3]).indices.compute()
    array([1, 0])
    """
    return UniqueAllResult(*unique(x, return_index=True, return_inverse=True, return_counts=True, equal_nan=False))


@implements(np.isin)
def isin(
    element: TensorLike,
    test_elements: TensorLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Tensor:
    """Test whether each element is among some others, as `numpy.isin` does.

    Parameters
    ----------
    element : Tensor or array_like
        The elements to look for.
    test_elements : Tensor or array_like
        The elements to look among, in any shape. They may be more than a device can hold.
    assume_unique, kind : optional
        They change nothing.
    invert : bool, default False
        Whether to give True for the elements that are absent.

    Returns
    -------
    Tensor
        It is boolean, and has the shape of `element`.

    Examples
    --------
    >>> dm.isin([1, 2, 3], [3, 1]).compute()
    array([ True, False,  True])
    """
    tensor = asarray(element)
    in_order = sort(test_elements, axis=None)
    if not in_order.size:
        return full(tensor.shape, bool(invert))
    positions = searchsorted(in_order, tensor)
    candidates = in_order[where(positions < in_order.size, positions, 0)]
    return candidates != tensor if invert else candidates == tensor


@implements(np.union1d)
def union1d(ar1: TensorLike, ar2: TensorLike) -> Tensor:
    """Return the distinct elements that are in either tensor."""
    return unique(concatenate([ar1, ar2], axis=None))
