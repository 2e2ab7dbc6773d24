"""NumPy's functions that sort, and those that search what is sorted."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from daskmap.api.creation import zeros
from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import flip, ravel
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops import sorting


@implements(np.sort)
def sort(
    a: TensorLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Tensor:
    """Sort a tensor along an axis, as `numpy.sort` does. NaNs count as larger than any number.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor. The axis may be longer than a device can hold.
    axis : int or None, default -1
        The axis to sort along. With None the tensor is flattened first.
    kind, stable : optional
        NumPy's choices are taken, and change nothing.
    order : None
        Only None is taken, since a Tensor has no fields.
    descending : bool, default False
        Whether the largest elements come first.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.sort([3.0, np.nan, 1.0, 2.0]).compute()
    array([ 1.,  2.,  3., nan])
    """
    _check_method(kind, order, stable)
    tensor, axis = _along_one_axis(asarray(a), axis)
    in_order = Tensor(sorting.sort(view_of(tensor), axis))
    return flip(in_order, axis) if descending else in_order


@implements(np.argsort)
def argsort(
    a: TensorLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Tensor:
    """Return the positions that sort a tensor along an axis, as `numpy.argsort` does. Equal elements keep their order.

    They do so also when `descending`. For `longdouble`, the axis must fit one device.

    Parameters
    ----------
    a, axis, kind, order, stable, descending
        As for `sort`.

    Returns
    -------
    Tensor
        It is of int64.

    Examples
    --------
    >>> dm.argsort([5, 7, 5, 6], descending=True).compute()
    array([1, 3, 0, 2])
    """
    _check_method(kind, order, stable)
    given = asarray(a)
    tensor, axis = _along_one_axis(given, axis if given.ndim or axis not in (0, -1) else None)
    if not descending:
        return Tensor(sorting.argsort([view_of(tensor)], axis))
    # Reversing twice leaves equal elements in their first order.
    from_the_end = argsort(flip(tensor, axis), axis)
    return tensor.shape[axis] - 1 - flip(from_the_end, axis)


@implements(np.lexsort)
def lexsort(keys: Sequence[TensorLike] | TensorLike, axis: int = -1) -> Tensor:
    """Return the positions that sort by the last of the keys, and among ties by those before it."""
    views = [view_of(key) for key in keys][::-1]
    if not views:
        raise TypeError("lexsort needs at least one key")
    shapes = dict.fromkeys(view.shape for view in views)
    if len(shapes) > 1:
        raise ValueError(f"lexsort: the keys must have one shape, and have {', '.join(map(str, shapes))}")
    if not views[0].shape:
        return zeros((), np.int64)
    return Tensor(sorting.argsort(views, normalize_axis_index(axis, len(views[0].shape))))


@implements(np.partition)
def partition(a: TensorLike, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None) -> Tensor:
    """Put the `kth` elements in their sorted places, with no larger one before them. This sorts all of them."""
    _check_partition(asarray(a), kth, axis, kind)
    return sort(a, axis, order=order)


@implements(np.argpartition)
def argpartition(
    a: TensorLike, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None
) -> Tensor:
    """Return the positions that partition the tensor. They are those that sort it."""
    _check_partition(asarray(a), kth, axis, kind)
    return argsort(a, axis, order=order)


@implements(np.searchsorted)
def searchsorted(a: TensorLike, v: TensorLike, side: str = "left", sorter: TensorLike | None = None) -> Tensor:
    """Find where elements belong in a sorted vector, as `numpy.searchsorted` does.

    Parameters
    ----------
    a : Tensor or array_like
        The vector, in ascending order. It may be longer than a device can hold.
    v : Tensor or array_like
        The elements to place, in any shape.
    side : {"left", "right"}, default "left"
        Whether an element goes before or after those that equal it.
    sorter : Tensor or array_like, optional
        The positions that sort `a`, if it is not in order itself.

    Returns
    -------
    Tensor
        It is of int64, and has the shape of `v`.

    Examples
    --------
    >>> dm.searchsorted([10, 20, 20, 30], [20, 35], side="right").compute()
    array([3, 4])
    """
    vector = asarray(a)
    if vector.ndim != 1:
        raise ValueError(f"searchsorted takes a sorted vector, not a tensor of shape {vector.shape}")
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    if sorter is not None:
        positions = asarray(sorter)
        if positions.dtype.kind not in "iu":
            raise TypeError(f"sorter must hold integers, not {positions.dtype}")
        if positions.shape != vector.shape:
            raise ValueError(f"sorter has shape {positions.shape}, but the vector has shape {vector.shape}")
        vector = vector[positions]
    elements = view_of(v)
    if not (vector.size and all(elements.shape)):
        return zeros(elements.shape, np.int64)
    return Tensor(sorting.searchsorted(view_of(vector), elements, side))


@implements(np.digitize)
def digitize(x: TensorLike, bins: TensorLike, right: bool = False) -> Tensor:
    """Return the bin of each element. The edges ascend or descend; those of a Tensor are not checked for that."""
    edges = asarray(bins)
    is_lazy = isinstance(bins, Tensor)
    np.digitize(np.zeros(1, asarray(x).dtype), np.zeros([1] * edges.ndim, edges.dtype) if is_lazy else bins)
    side = "left" if right else "right"
    ascending = searchsorted(edges, x, side)
    if edges.size < 2:
        return ascending
    descending = edges.size - searchsorted(edges[::-1], x, side)
    if is_lazy:
        return where(edges[0] > edges[-1], descending, ascending)
    return descending if bins[0] > bins[-1] else ascending


def _check_method(kind: str | None, order: None, stable: bool | None) -> None:
    """Let NumPy refuse the choices that it does not know."""
    np.sort(np.empty(0), kind=kind, order=order, stable=stable)  # type: ignore[arg-type]


def _along_one_axis(tensor: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Return the tensor, flattened if the axis is None, and the axis counted from 0."""
    if axis is None:
        return ravel(tensor), 0
    return tensor, normalize_axis_index(axis, tensor.ndim)


def _check_partition(tensor: Tensor, kth: Any, axis: int | None, kind: str) -> None:
    if kind != "introselect":
        raise ValueError(f"kind must be 'introselect', not {kind!r}")
    length = tensor.size if axis is None else tensor.shape[normalize_axis_index(axis, tensor.ndim)]
    for rank in map(operator.index, np.ravel(kth)):
        if tensor.size and not -length <= rank < length:
            raise ValueError(f"kth={rank} is out of bounds for an axis of size {length}")
