"""NumPy's functions that scatter: sums by group, and those that assign at arrays of positions.

Where NumPy's function changes its argument, the lazy one rebinds that Tensor.
"""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from daskmap.api.data_shapes import compute_for_shape, has_data
from daskmap.api.dispatch import implements, unsupported
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import ravel
from daskmap.api.numpy.indexing.gathering import (
    along,
    as_integers,
    in_mode,
    positions_along,
    with_axis,
    without_negatives,
)
from daskmap.api.numpy.indexing.repeating import resize
from daskmap.api.numpy.joining import stack
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops.indexing import reduce_by_group
from daskmap.ops.indexing.addresses import address_along_axis
from daskmap.ops.indexing.assigning import aligned, apply_at
from daskmap.ops.indexing.constants import constant
from daskmap.ops.indexing.scatter import SCATTER_UFUNCS, assign, count_by_group

_UFUNCS_WITH_AT = (*SCATTER_UFUNCS, "subtract")


@implements(np.bincount)
def bincount(x: TensorLike, /, weights: TensorLike = None, minlength: int = 0) -> Tensor:
    """Count how often each integer occurs, or add up its weights, as `numpy.bincount` does.

    The length depends on the largest integer, so that is computed at once. Under `jit`, in a loop and on symbols,
    the length is `minlength`, and an integer that is too large for it raises `IndexError` when the program runs.

    Parameters
    ----------
    x : Tensor or array_like of int
        A vector of integers, none of them negative.
    weights : Tensor or array_like, optional
        A real number for each of them.
    minlength : int, default 0
        The least length of the result.

    Returns
    -------
    Tensor
        Its dtype is int64, or float64 if there are weights.

    Examples
    --------
    >>> dm.bincount(dm.asarray([0, 2, 2]), weights=[0.5, 1, 2]).compute()
    array([0.5, 0. , 3. ])
    """
    numbers = as_integers(x, "bincount: the elements")
    if numbers.ndim != 1:
        raise ValueError(f"bincount takes a vector, not shape {numbers.shape}")
    length = operator.index(minlength)
    if length < 0:
        raise ValueError(f"bincount: minlength must not be negative, and is {length}")
    if weights is not None:
        weights = asarray(weights)
        if weights.shape != numbers.shape:
            raise ValueError(f"bincount: the weights have shape {weights.shape}, and the vector {numbers.shape}")
        if weights.dtype.kind == "c":
            raise TypeError("bincount: the weights must be real")
    if numbers.size and not (length and isinstance(numbers, Tensor) and not has_data(view_of(numbers))):
        length = max(length, _largest(numbers) + 1)
    groups = positions_along(without_negatives(numbers, length, "bincount: the elements"), length, 0)
    if weights is None:
        return Tensor(count_by_group(groups, length))
    return Tensor(reduce_by_group("add", view_of(weights.astype(np.float64)), groups, length))


def _largest(numbers: Any) -> int:
    """Return the largest of some integers, which is computed if they are a Tensor. Raises if one is negative."""
    extremes = [numbers.min(), numbers.max()]
    least, largest = compute_for_shape(view_of(stack(extremes))) if isinstance(numbers, Tensor) else extremes
    if least < 0:
        raise ValueError(f"bincount: the elements must not be negative, and one is {least}")
    return int(largest)


@implements(np.ufunc.at)
def at(ufunc: np.ufunc, a: Tensor, indices: Any, b: TensorLike = None) -> None:
    """Apply a ufunc to `a[indices]` and `b`, once for each time that an element is indexed.

    The values for one element are merged first, those of a float32 sum in float64, and then applied to it. So fractions
    that are added to integers are cut off once, from the total, where NumPy cuts after each term. The ufunc is
    `subtract`, or one of `SCATTER_UFUNCS`.
    """
    name = f"{ufunc.__name__}.at"
    if ufunc.__name__ not in _UFUNCS_WITH_AT:
        raise unsupported(name)
    if b is None:
        raise ValueError(f"{name} needs a second operand")
    _check_is_tensor(a, name)
    entries = indices if isinstance(indices, tuple) else (indices,)
    key = tuple(view_of(each) if isinstance(each, Tensor) else each for each in entries)
    operand = view_of(b) if isinstance(b, Tensor) else constant(np.array(b, _weak_dtype(b, a)))
    a[...] = Tensor(apply_at(ufunc.__name__, view_of(a), key, operand, compute_for_shape))


def _weak_dtype(operand: Any, tensor: Tensor) -> Any:
    """Return the dtype that a Python number takes beside the tensor, and None for any other operand."""
    return np.result_type(tensor.dtype, operand) if type(operand) in (int, float, complex) else None


def _check_is_tensor(target: Any, caller: str) -> None:
    if not isinstance(target, Tensor):
        raise TypeError(
            f"{caller} would change a {type(target).__name__} by a lazy Tensor. "
            "Compute the Tensor first, or wrap the target with daskmap.asarray."
        )


@implements(np.ufunc.reduceat)
def reduceat(ufunc: np.ufunc, array: TensorLike, indices: Any, axis: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Reduce the slice from each index up to the next. Where the next is no greater, take just the one element."""
    name = f"{ufunc.__name__}.reduceat"
    if ufunc.__name__ not in SCATTER_UFUNCS:
        raise unsupported(name)
    if isinstance(indices, Tensor):
        raise unsupported(f"{name} with a Tensor of indices")
    tensor = asarray(array)
    axis = normalize_axis_index(axis, tensor.ndim)
    extent = tensor.shape[axis]
    starts = as_integers(indices, f"{name}: indices").astype(np.int64)
    if starts.ndim != 1:
        raise ValueError(f"{name}: indices must be a vector, and have shape {starts.shape}")
    if outside := starts[(starts < 0) | (starts >= extent)].tolist():
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {extent}")
    lengths = np.maximum(np.diff(starts, append=extent), 1)
    groups = np.repeat(np.arange(len(starts)), lengths)
    shifts = starts - (lengths.cumsum() - lengths)
    members = tensor[along(axis, np.arange(len(groups)) + shifts[groups])]
    members = members.astype(ufunc.reduceat(np.ones(1, tensor.dtype), [0], dtype=dtype).dtype)
    return Tensor(reduce_by_group(ufunc.__name__, view_of(members), constant(groups), len(starts), axis))


@implements(np.put_along_axis)
def put_along_axis(arr: Tensor, indices: TensorLike, values: TensorLike, axis: int | None) -> None:
    """Assign to the elements that `take_along_axis` would pick."""
    _check_is_tensor(arr, "put_along_axis")
    tensor, axis = with_axis(arr, axis)
    address = address_along_axis(tensor.shape, positions_along(indices, tensor.shape[axis], axis), axis)
    given = view_of(values) if isinstance(values, Tensor) else constant(np.array(values, arr.dtype))
    arr[...] = Tensor(assign(view_of(tensor), address, aligned(given, address.shape))).reshape(arr.shape)


@implements(np.put)
def put(a: Tensor, ind: Any, v: TensorLike, mode: str = "raise") -> None:
    """Assign to the elements at these row-major positions. The values repeat if they are too few."""
    _check_is_tensor(a, "put")
    positions = in_mode(as_integers(ind, "put: indices"), a.size, mode).reshape(-1)
    values = ravel(v)
    if values.size:
        flat = ravel(a).copy()
        flat[positions] = values if values.size == 1 else resize(values, positions.shape)
        a[...] = flat.reshape(a.shape)


@implements(np.putmask)
def putmask(a: Tensor, /, mask: TensorLike, values: TensorLike) -> None:
    """Assign wherever the mask is true. The values, repeated if they are too few, are laid out like the tensor."""
    _check_is_tensor(a, "putmask")
    given = ravel(values).astype(a.dtype)
    if given.size:
        a[...] = np.where(asarray(mask).reshape(a.shape), given[0] if given.size == 1 else resize(given, a.shape), a)
