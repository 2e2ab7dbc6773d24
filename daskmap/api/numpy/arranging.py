"""NumPy's functions that split, broadcast and turn tensors, each built from indexing, transposes and joins."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from daskmap.api.dispatch import implements
from daskmap.api.inputs import as_shape, asarray
from daskmap.api.numpy.axes import broadcast_to, flip, moveaxis, prepend_axes
from daskmap.api.numpy.joining import concatenate
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.ops import broadcasting


def broadcast_shapes(*shapes: int | Sequence[int]) -> tuple[int, ...]:
    """Return the shape to which the `shapes` broadcast, as `numpy.broadcast_shapes` does.

    Examples
    --------
    >>> dm.broadcast_shapes((4, 1), (3,))
    (4, 3)
    """
    return broadcasting.broadcast_shapes("broadcast_shapes", [as_shape(each) for each in shapes])


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: TensorLike, subok: bool = False) -> tuple[Tensor, ...]:
    """Return the tensors `args`, each broadcast to their common shape. `subok` has no effect.

    Examples
    --------
    >>> [each.shape for each in dm.broadcast_arrays(dm.ones((4, 1)), dm.ones(3))]
    [(4, 3), (4, 3)]
    """
    tensors = [asarray(each) for each in args]
    shape = broadcasting.broadcast_shapes("broadcast_arrays", [each.shape for each in tensors])
    return tuple(broadcast_to(each, shape) for each in tensors)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: TensorLike, /) -> Tensor:
    """Transpose each matrix of `x`, by swapping its last two axes. It moves no data.

    Examples
    --------
    >>> dm.matrix_transpose(dm.ones((5, 2, 3))).shape
    (5, 3, 2)
    """
    tensor = asarray(x)
    if tensor.ndim < 2:
        raise ValueError(f"matrix_transpose needs two axes, and the tensor has shape {tensor.shape}")
    return tensor.mT


@implements(np.unstack)
def unstack(x: TensorLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Return the slices of `x` along an `axis`, each without that axis. It is the inverse of `stack`.

    Examples
    --------
    >>> left, right = dm.unstack([[1, 2], [3, 4]], axis=1)
    >>> right.compute()
    array([2, 4])
    """
    return tuple(moveaxis(asarray(x), axis, 0))


@implements(np.array_split)
def array_split(ary: TensorLike, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut an axis at these positions, or into so many parts, of which the first may be longer by 1."""
    tensor = asarray(ary)
    earlier_axes = [slice(None)] * normalize_axis_index(axis, tensor.ndim)
    extent = tensor.shape[axis]
    if np.ndim(indices_or_sections):
        cuts = [0, *np.asarray(indices_or_sections).tolist(), extent]
    else:
        count = _count_of_parts(indices_or_sections)
        length, longer_count = divmod(extent, count)
        cuts = [part * length + min(part, longer_count) for part in range(count + 1)]
    return [tensor[(*earlier_axes, slice(start, stop))] for start, stop in itertools.pairwise(cuts)]


@implements(np.split)
def split(ary: TensorLike, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut an axis at these positions, or into so many equal parts."""
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ValueError(f"split: {np.shape(ary)[axis]} elements make no {len(parts)} equal parts. Use array_split.")
    return parts


def _count_of_parts(given: Any) -> int:
    count = operator.index(given)
    if count < 1:
        raise ValueError(f"the number of parts must be positive, not {count}")
    return count


@implements(np.atleast_1d)
def atleast_1d(*arys: TensorLike) -> Any:
    """Return each tensor with at least one axis."""
    return _one_or_all(prepend_axes(1, arys))


@implements(np.atleast_2d)
def atleast_2d(*arys: TensorLike) -> Any:
    """Return each tensor with at least two axes. A vector becomes a row."""
    return _one_or_all(prepend_axes(2, arys))


@implements(np.atleast_3d)
def atleast_3d(*arys: TensorLike) -> Any:
    """Return each tensor with at least three axes. A matrix gets a last one."""
    return _one_or_all(_with_depth(arys))


def _with_depth(arrays: Iterable[TensorLike]) -> list[Tensor]:
    return [each[..., None] if each.ndim == 2 else each for each in prepend_axes(2, arrays)]


def _one_or_all(tensors: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


@implements(np.dstack)
def dstack(tup: Iterable[TensorLike]) -> Tensor:
    """Join tensors along their third axis, which matrices are given first."""
    return concatenate(_with_depth(tup), 2)


@implements(np.column_stack)
def column_stack(tup: Iterable[TensorLike]) -> Tensor:
    """Join tensors along their second axis. A vector counts as one column."""
    return concatenate([each[:, None] if each.ndim == 1 else each for each in prepend_axes(1, tup)], 1)


@implements(np.append)
def append(arr: TensorLike, values: TensorLike, axis: int | None = None) -> Tensor:
    """Join two tensors along an axis, or else flattened."""
    return concatenate([arr, values], axis)


@implements(np.flipud)
def flipud(m: TensorLike) -> Tensor:
    """Reverse the order of the rows."""
    return flip(asarray(m), 0)


@implements(np.fliplr)
def fliplr(m: TensorLike) -> Tensor:
    """Reverse the order of the columns."""
    return flip(asarray(m), 1)
