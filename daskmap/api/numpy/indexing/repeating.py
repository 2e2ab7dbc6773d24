"""NumPy's functions that repeat elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmap.api.creation import zeros
from daskmap.api.data_shapes import compute_for_shape
from daskmap.api.dispatch import implements
from daskmap.api.inputs import as_shape
from daskmap.api.numpy.axes import prepend_axes, ravel
from daskmap.api.numpy.indexing.gathering import along, as_integers, with_axis
from daskmap.api.numpy.joining import stack
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops.indexing.patches import broadcast
from daskmap.ops.indexing.scatter import count_by_group


@implements(np.repeat)
def repeat(a: TensorLike, repeats: Any, axis: int | None = None) -> Tensor:
    """Repeat each element along an axis, as `numpy.repeat` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    repeats : int, Tensor or array_like of int
        How often all the elements come, or each one. The sum of a Tensor is computed at once, as the shape needs it.
    axis : int, optional
        The axis to repeat along. By default the tensor is flattened first.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.repeat([1, 2, 3], [2, 0, 1]).compute()
    array([1, 1, 3])
    """
    tensor, axis = with_axis(a, axis)
    extent = tensor.shape[axis]
    counts = as_integers(repeats, "repeat: the counts").astype(np.int64)
    if counts.shape not in ((), (1,), (extent,)):
        raise ValueError(f"repeat: counts of shape {counts.shape} do not suit axis {axis} of shape {tensor.shape}")
    if not counts.size:
        return tensor
    summary = [counts.min(), counts.sum()]
    least, total = map(int, compute_for_shape(view_of(stack(summary))) if isinstance(counts, Tensor) else summary)
    if least < 0:
        raise ValueError(f"repeat: the counts must not be negative, and one is {least}")
    if counts.size == 1:
        return _repeat_new_axis(tensor, axis, total, is_inner=True)
    if not isinstance(counts, Tensor):
        return tensor[along(axis, np.repeat(np.arange(extent), counts))]
    # A place of the result takes the element that comes after all those whose copies have ended there.
    ends = Tensor(count_by_group(view_of(np.cumsum(counts)), total + 1))
    return tensor[along(axis, np.cumsum(ends[:total]))]


def _repeat_new_axis(tensor: Tensor, axis: int, count: int, is_inner: bool) -> Tensor:
    """Repeat each position of an axis so often if `is_inner`, and otherwise the whole axis."""
    new_axis = axis + is_inner
    shape = tensor.shape
    repeated = broadcast(view_of(tensor[along(new_axis, None)]), (*shape[:new_axis], count, *shape[new_axis:]))
    return Tensor(repeated).reshape(*shape[:axis], shape[axis] * count, *shape[axis + 1 :])


@implements(np.tile)
def tile(A: TensorLike, reps: int | Sequence[int]) -> Tensor:
    """Lay copies of a tensor side by side, as `numpy.tile` does.

    Parameters
    ----------
    A : Tensor or array_like
        The tensor. It gets leading axes if it has fewer than `reps` has entries.
    reps : int or sequence of int
        The number of copies along each of the last axes.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.tile([1, 2], (2, 2)).compute()
    array([[1, 2, 1, 2],
           [1, 2, 1, 2]])
    """
    counts = as_integers(reps, "tile: the counts").reshape(-1).tolist()
    if min(counts, default=0) < 0:
        raise ValueError(f"tile: the counts must not be negative, and are {tuple(counts)}")
    (tensor,) = prepend_axes(len(counts), [A])
    for axis, count in enumerate(counts, tensor.ndim - len(counts)):
        tensor = _repeat_new_axis(tensor, axis, count, is_inner=False)
    return tensor


@implements(np.resize)
def resize(a: TensorLike, new_shape: int | Sequence[int]) -> Tensor:
    """Fill a shape with the elements in row-major order, starting again whenever they run out."""
    shape = as_shape(new_shape)
    flat = ravel(a)
    if not flat.size:
        return zeros(shape, flat.dtype)
    size = math.prod(shape)
    return tile(flat, -(-size // flat.size))[:size].reshape(shape)
