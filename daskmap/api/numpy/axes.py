"""NumPy's functions that add, drop, reorder or index axes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from daskmap.api.creation import asarray, full
from daskmap.api.dispatch import implements
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops import movement
from daskmap.ops.reduction import Axis, axes_of


def at_least(rank: int, arrays: Iterable[TensorLike]) -> list[Tensor]:
    return [each[(None,) * (rank - each.ndim)] for each in map(asarray, arrays)]


@implements(np.transpose)
def transpose(a: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """`numpy.transpose`. It moves no data."""
    return asarray(a).transpose(axes)


@implements(np.reshape)
def reshape(a: TensorLike, /, shape: int | Sequence[int], order: str = "C") -> Tensor:
    """`numpy.reshape`."""
    return asarray(a).reshape(shape, order=order)


@implements(np.roll)
def roll(a: TensorLike, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Tensor:
    """`numpy.roll`."""
    return Tensor(movement.roll(view_of(a), shift, axis))


@implements(np.take)
def take(a: TensorLike, indices: Any, axis: int | None = None) -> Tensor:
    tensor = ravel(a) if axis is None else a
    return tensor[(*[slice(None)] * normalize_axis_index(axis or 0, tensor.ndim), indices)]


@implements(np.ravel)
def ravel(a: TensorLike, order: str = "C") -> Tensor:
    return asarray(a).reshape(-1, order=order)


@implements(np.expand_dims)
def expand_dims(a: TensorLike, axis: int | Sequence[int]) -> Tensor:
    rank = (tensor := asarray(a)).ndim + np.size(axis)
    new = normalize_axis_tuple(axis, rank)
    return tensor[tuple(None if n in new else slice(None) for n in range(rank))]


@implements(np.squeeze)
def squeeze(a: TensorLike, axis: Axis = None) -> Tensor:
    return a.reshape(np.broadcast_to(0, a.shape).squeeze(axis).shape)


@implements(np.moveaxis)
def moveaxis(a: TensorLike, source: Any, destination: Any) -> Tensor:
    return a.transpose(_numbered(np.moveaxis, a.ndim, source, destination))


@implements(np.swapaxes)
def swapaxes(a: TensorLike, axis1: int, axis2: int) -> Tensor:
    return a.transpose(_numbered(np.swapaxes, a.ndim, axis1, axis2))


def _numbered(rearranged: Callable[..., Any], rank: int, *arguments: Any) -> tuple[int, ...]:
    """Where NumPy's function puts the axes. It is shown an empty array whose extents are their numbers."""
    return rearranged(np.broadcast_to(0, range(rank)), *arguments).shape


@implements(np.flip)
def flip(m: TensorLike, axis: Axis = None) -> Tensor:
    axes = axes_of(m.ndim, axis)
    return m[tuple(slice(None, None, -1 if n in axes else 1) for n in range(m.ndim))]


@implements(np.broadcast_to)
def broadcast_to(array: TensorLike, shape: Any) -> Tensor:
    wanted = np.broadcast_to(np.broadcast_to(0, array.shape), shape).shape
    (tensor,) = at_least(len(wanted), [array])
    missing = [extent if extent != own else 1 for extent, own in zip(wanted, tensor.shape, strict=True)]
    return tensor if tensor.shape == wanted else where(full(missing, True), tensor, tensor)
