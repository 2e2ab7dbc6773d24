"""NumPy's functions that gather elements, and that find a mask's true ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from daskmap.api.arguments import refuse_out
from daskmap.api.creation import arange
from daskmap.api.data_shapes import compute_for_shape
from daskmap.api.dispatch import implements
from daskmap.api.inputs import as_shape, asarray
from daskmap.api.numpy.axes import broadcast_to, prepend_axes, ravel
from daskmap.api.numpy.joining import stack
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.transfer import to_device
from daskmap.ops import indexing
from daskmap.ops.indexing.constants import constant
from daskmap.ops.indexing.masks import find_true
from daskmap.ops.indexing.reading import checked_positions
from daskmap.program.box import row_major_strides
from daskmap.program.values import View


def with_axis(a: TensorLike, axis: int | None) -> tuple[Tensor, int]:
    """Return a tensor and one of its axes, counted from 0. If the axis is None, the tensor is flattened."""
    tensor = ravel(a) if axis is None else prepend_axes(1, [a])[0]
    return tensor, normalize_axis_index(axis or 0, tensor.ndim)


def along(axis: int, entry: Any) -> tuple[Any, ...]:
    """Return the key that has this entry for one axis."""
    return (*[slice(None)] * axis, entry)


def as_integers(given: Any, what: str) -> Any:
    """Return a Tensor as a Tensor of integers, and anything else as a NumPy array of them. An error calls it `what`."""
    if not isinstance(given, Tensor):
        given = to_device(given, gpu=False) if on_gpu(given) else np.asarray(given)
    if given.dtype.kind in "iu":
        return given
    if given.size and given.dtype.kind != "b":
        raise TypeError(f"{what} must be integers, and they are {given.dtype}")
    return given.astype(np.int64)


def in_mode(indices: Any, extent: int, mode: str) -> Any:
    """Return integers as the positions along an axis that they stand for, in one of `take`'s modes."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode == "raise" or not extent:
        return indices
    indices = indices.astype(np.int64)
    return indices % extent if mode == "wrap" else np.clip(indices, 0, extent - 1)


def positions_along(indices: Any, extent: int, axis: int) -> View:
    """Return the expression of some positions along an axis. Unless they are a Tensor, they are checked now."""
    if isinstance(indices, Tensor):
        return view_of(indices)
    array = to_device(indices, gpu=False) if on_gpu(indices) else np.asarray(indices)
    if array.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, and these are {array.dtype}")
    return constant(checked_positions(array, extent, axis))


@implements(np.take)
def take(a: TensorLike, indices: Any, axis: int | None = None, out: None = None, mode: str = "raise") -> Tensor:
    """Pick elements along an axis, as `numpy.take` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    indices : Tensor or array_like of int
        The positions, of any shape. Those of a Tensor are checked only when the program runs.
    axis : int, optional
        The axis to pick along. By default the tensor is flattened first.
    out : None
        Only None is taken, since the result is lazy.
    mode : {"raise", "wrap", "clip"}, default "raise"
        Whether a position outside the axis is an error, wraps around, or stands for the nearest end.

    Returns
    -------
    Tensor
        It has the axes of `indices` in place of `axis`.

    Examples
    --------
    >>> dm.take([[1, 2, 3], [4, 5, 6]], [2, 0], axis=1).compute()
    array([[3, 1],
           [6, 4]])
    """
    refuse_out(out, "take")
    tensor, axis = with_axis(a, axis)
    return tensor[along(axis, in_mode(as_integers(indices, "take: indices"), tensor.shape[axis], mode))]


@implements(np.take_along_axis)
def take_along_axis(arr: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """Pick from each line along an axis the positions that the same line of `indices` has, as NumPy does.

    Parameters
    ----------
    arr : Tensor or array_like
        The tensor.
    indices : Tensor or array_like of int
        The positions. They have as many axes as `arr`, and broadcast against it along all but `axis`.
    axis : int or None, default -1
        The axis to pick along. With None the tensor is flattened first.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.take_along_axis([[1, 2, 3], [4, 5, 6]], [[2], [0]], axis=1).compute()
    array([[3],
           [4]])
    """
    tensor, axis = with_axis(arr, axis)
    return Tensor(indexing.take_along_axis(view_of(tensor), positions_along(indices, tensor.shape[axis], axis), axis))


@implements(np.choose)
def choose(a: TensorLike, choices: Sequence[TensorLike], out: None = None, mode: str = "raise") -> Tensor:
    """Take each element from the one of the choices that `a` numbers there."""
    refuse_out(out, "choose")
    if not isinstance(choices, Tensor):
        dtype = np.result_type(*(each if np.isscalar(each) else asarray(each).dtype for each in choices))
        shape = np.broadcast_shapes(*map(np.shape, choices))
        choices = stack([broadcast_to(asarray(each).astype(dtype), shape) for each in choices])  # type: ignore[assignment]
    count = len(choices)
    numbers = in_mode(as_integers(a, "choose: the numbers"), count, mode)
    numbers = without_negatives(numbers, count, "choose: the numbers")
    rank = max(numbers.ndim, np.ndim(choices) - 1)
    stacked = asarray(choices)[(slice(None), *[None] * (rank + 1 - np.ndim(choices)))]
    return take_along_axis(stacked, numbers[(None,) * (rank + 1 - numbers.ndim)], axis=0)[0]


def without_negatives(numbers: Any, count: int, what: str) -> Any:
    """Return positions that may not count from the end. In a Tensor, negative ones are moved out of bounds."""
    if numbers.dtype.kind == "u":
        return numbers
    if isinstance(numbers, Tensor):
        return numbers - (numbers < 0) * np.int64(count)
    if (numbers < 0).any():
        raise ValueError(f"{what} must not be negative")
    return numbers


@implements(np.ix_)
def ix_(*args: TensorLike) -> tuple[Tensor, ...]:
    """Give each vector an axis of its own, so that together they index their cross product."""
    vectors = []
    for axis, vector in enumerate(map(asarray, args)):
        if vector.ndim != 1:
            raise ValueError(f"ix_ takes vectors, and argument {axis} has shape {vector.shape}")
        positions = flatnonzero(vector) if vector.dtype.kind == "b" else as_integers(vector, "ix_: indices")
        vectors.append(positions[tuple(slice(None) if each == axis else None for each in range(len(args)))])
    return tuple(vectors)


@implements(np.compress)
def compress(condition: TensorLike, a: TensorLike, axis: int | None = None, out: None = None) -> Tensor:
    """Keep the positions along an axis at which a vector is true. The vector may be shorter than the axis."""
    refuse_out(out, "compress")
    tensor, axis = with_axis(a, axis)
    mask = (condition if isinstance(condition, Tensor) or on_gpu(condition) else np.asarray(condition)).astype(bool)
    if mask.ndim != 1:
        raise ValueError(f"compress: the condition must be a vector, and has shape {mask.shape}")
    if len(mask) > tensor.shape[axis]:
        return tensor[along(axis, mask.nonzero()[0])]
    return tensor[along(axis, slice(len(mask)))][along(axis, mask)]


@implements(np.extract)
def extract(condition: TensorLike, arr: TensorLike) -> Tensor:
    """Return the elements at which the condition is true. Both are flattened."""
    return compress(np.ravel(condition), arr)


@implements(np.nonzero)
def nonzero(a: TensorLike) -> tuple[Tensor, ...]:
    """Find the elements that are not zero, as `numpy.nonzero` does.

    The shape depends on the values, so this counts them at once. The positions stay lazy.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor, of at least one axis.

    Returns
    -------
    tuple of Tensor
        For each axis, the positions along it. The elements come in row-major order.

    Examples
    --------
    >>> dm.compute(*dm.nonzero([[0, 7], [5, 0]]))
    (array([0, 1]), array([1, 0]))
    """
    tensor = asarray(a)
    if not tensor.ndim:
        raise ValueError("nonzero needs a tensor of at least one axis")
    return tuple(map(Tensor, find_true(view_of(tensor.astype(bool)), compute_for_shape).coordinates))


@implements(np.flatnonzero)
def flatnonzero(a: TensorLike) -> Tensor:
    """Return the row-major positions of the elements that are not zero. It counts them at once."""
    (tensor,) = prepend_axes(1, [a])
    return Tensor(find_true(view_of(tensor.astype(bool)), compute_for_shape).positions)


@implements(np.argwhere)
def argwhere(a: TensorLike) -> Tensor:
    """Return a row of coordinates for each element that is not zero. It counts them at once."""
    tensor = asarray(a)
    return stack(nonzero(tensor), axis=1) if tensor.ndim else argwhere(tensor[None])[:, :0]


@implements(np.unravel_index)
def unravel_index(indices: TensorLike, shape: int | Sequence[int], order: str = "C") -> tuple[Tensor, ...]:
    """Return the coordinates of the elements at these flat positions. One out of bounds raises when it is computed."""
    positions = asarray(indices)
    if positions.dtype.kind not in "iu":
        raise TypeError(f"unravel_index: indices must be integers, and these are {positions.dtype}")
    if order not in ("C", "F"):
        raise ValueError(f'unravel_index: order must be "C" or "F", and is {order!r}')
    if order == "F":
        return unravel_index(positions, as_shape(shape)[::-1])[::-1]
    extents = as_shape(shape)
    if not (extents and all(extents)):
        raise ValueError(f"unravel_index: shape {extents} has no axes, or no elements")
    positions = positions.astype(np.intp)
    first, *others = (positions // stride for stride in row_major_strides(extents))
    # A gather checks the bounds. It would count a negative position from the end.
    checked = arange(extents[0])[where(first < 0, extents[0], first)]
    return checked, *(each % extent for each, extent in zip(others, extents[1:], strict=True))
