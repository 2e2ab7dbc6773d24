"""NumPy's functions that add, drop or reorder axes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from daskmap.api.creation import full
from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops import movement
from daskmap.ops.reduction import Axis, axes_of


def prepend_axes(ndim: int, arrays: Iterable[TensorLike]) -> list[Tensor]:
    """Return the arrays as Tensors of at least `ndim` axes, with leading axes of extent 1 added as needed."""
    return [each[(None,) * (ndim - each.ndim)] for each in map(asarray, arrays)]


@implements(np.transpose)
def transpose(a: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """Reorder the axes of a tensor, as `numpy.transpose` does. It moves no data.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor, which may be sparse.
    axes : sequence of int, optional
        For each axis of the result, the axis of `a` that it is. By default they are reversed.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.transpose(dm.ones((2, 3, 4)), (1, 2, 0)).shape
    (3, 4, 2)
    """
    return asarray(a).transpose(axes)


@implements(np.reshape)
def reshape(a: TensorLike, /, shape: int | Sequence[int], order: str = "C", *, copy: bool | None = None) -> Tensor:
    """Give the elements of a tensor another shape, as `numpy.reshape` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    shape : int or sequence of int
        The new extents. One may be -1, and is then worked out from the others.
    order : {"C", "F"}, default "C"
        Whether the last axis or the first changes fastest as the elements are counted.
    copy : bool, optional
        It has no effect, since Tensors never share changes.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.reshape(np.arange(6), (2, -1), order="F").compute()
    array([[0, 2, 4],
           [1, 3, 5]])
    """
    return asarray(a).reshape(shape, order=order)


@implements(np.roll)
def roll(a: TensorLike, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Tensor:
    """Shift the elements along axes, with those that leave one end entering at the other, as `numpy.roll` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    shift : int or sequence of int
        How many places the elements move, along all the given axes or along each.
    axis : int or sequence of int, optional
        The axes. By default the tensor is rolled as if it were flat.

    Returns
    -------
    Tensor
        It has the shape of `a`.

    Examples
    --------
    >>> dm.roll(np.arange(5), 2).compute()
    array([3, 4, 0, 1, 2])
    """
    return Tensor(movement.roll(view_of(a), shift, axis))


@implements(np.ravel)
def ravel(a: TensorLike, order: str = "C") -> Tensor:
    """Return the elements along one axis."""
    return asarray(a).reshape(-1, order=order)


@implements(np.expand_dims)
def expand_dims(a: TensorLike, axis: int | Sequence[int]) -> Tensor:
    """Add axes of extent 1, as `numpy.expand_dims` does. It moves no data.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int or sequence of int
        The positions of the new axes in the result.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.expand_dims(dm.ones((2, 3)), (0, -1)).shape
    (1, 2, 3, 1)
    """
    tensor = asarray(a)
    ndim = tensor.ndim + np.size(axis)
    new_axes = normalize_axis_tuple(axis, ndim)
    return tensor[tuple(None if each in new_axes else slice(None) for each in range(ndim))]


@implements(np.squeeze)
def squeeze(a: TensorLike, axis: Axis = None) -> Tensor:
    """Drop axes of extent 1, as `numpy.squeeze` does. It moves no data.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int or tuple of int, optional
        The axes to drop. By default, all of extent 1.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.squeeze(dm.ones((1, 3, 1)), 0).shape
    (3, 1)
    """
    a = asarray(a)
    stand_in = np.broadcast_to(0, a.shape)  # NumPy checks the axes, on an array that takes no memory.
    return a.reshape(stand_in.squeeze(axis).shape)


@implements(np.moveaxis)
def moveaxis(a: TensorLike, source: Any, destination: Any) -> Tensor:
    """Move some axes to new positions, as `numpy.moveaxis` does. It moves no data.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    source, destination : int or sequence of int
        Where those axes are, and where they go. The others keep their order.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.moveaxis(dm.ones((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    a = asarray(a)
    return a.transpose(_permutation_of(np.moveaxis, a.ndim, source, destination))


@implements(np.swapaxes)
def swapaxes(a: TensorLike, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    return a.transpose(_permutation_of(np.swapaxes, a.ndim, axis1, axis2))


def _permutation_of(function: Callable[..., Any], ndim: int, *arguments: Any) -> tuple[int, ...]:
    """Return the order that NumPy's function gives the axes, by calling it on an empty array of shape (0, 1, ...)."""
    stand_in = np.broadcast_to(0, range(ndim))
    return function(stand_in, *arguments).shape


@implements(np.flip)
def flip(m: TensorLike, axis: Axis = None) -> Tensor:
    """Reverse the order of the elements along axes, as `numpy.flip` does.

    Parameters
    ----------
    m : Tensor or array_like
        The tensor.
    axis : int or tuple of int, optional
        The axes to reverse. By default, all.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.flip([1, 2, 3]).compute()
    array([3, 2, 1])
    """
    m = asarray(m)
    flipped_axes = axes_of(m.ndim, axis)
    steps = [-1 if each in flipped_axes else 1 for each in range(m.ndim)]
    return m[tuple(slice(None, None, step) for step in steps)]


@implements(np.broadcast_to)
def broadcast_to(array: TensorLike, shape: Any) -> Tensor:
    """Repeat a tensor along new leading axes and along those of extent 1, as `numpy.broadcast_to` does.

    Parameters
    ----------
    array : Tensor or array_like
        The tensor.
    shape : int or sequence of int
        The extents of the result.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.broadcast_to([1, 2], (2, 2)).compute()
    array([[1, 2],
           [1, 2]])
    """
    array = asarray(array)
    stand_in = np.broadcast_to(0, array.shape)
    wanted = np.broadcast_to(stand_in, shape).shape
    (tensor,) = prepend_axes(len(wanted), [array])
    if tensor.shape == wanted:
        return tensor
    # `where` broadcasts the tensor against a condition of the extents that it lacks, and changes no value.
    repeats = [new if new != old else 1 for new, old in zip(wanted, tensor.shape, strict=True)]
    return where(full(repeats, True), tensor, tensor)
