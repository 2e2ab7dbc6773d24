"""Where the largest and the smallest elements are."""

import math
import operator

import numpy as np

from daskmap.api.arguments import refuse_out
from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.reductions import replace_nan
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops.arg_reduction import among_numbers, arg_reduce
from daskmap.program.expr import is_inexact


@implements(np.argmax)
def argmax(a: TensorLike, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Tensor:
    """Return the position of the largest element along an axis, as `numpy.argmax` does.

    The first NaN wins, or else the first of equal elements.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int, optional
        The axis to search. By default, the position is that in the flattened tensor.
    out : None
        Only None is taken, since the result is lazy.
    keepdims : bool, default False
        Whether the searched axes stay, with an extent of 1.

    Returns
    -------
    Tensor of int64

    Examples
    --------
    >>> dm.argmax([[1, 5, 5], [4, 3, 3]], axis=1).compute()
    array([1, 0])
    """
    refuse_out(out, "argmax")
    return _find("max", asarray(a), axis, keepdims)


@implements(np.argmin)
def argmin(a: TensorLike, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Tensor:
    """Return the position of the smallest element along an axis, as `numpy.argmin` does.

    The first NaN wins, or else the first of equal elements.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int, optional
        The axis to search. By default, the position is that in the flattened tensor.
    out : None
        Only None is taken, since the result is lazy.
    keepdims : bool, default False
        Whether the searched axes stay, with an extent of 1.

    Returns
    -------
    Tensor of int64

    Examples
    --------
    >>> dm.argmin([[1, 5, 5], [4, 3, 3]], axis=1).compute()
    array([0, 1])
    """
    refuse_out(out, "argmin")
    return _find("min", asarray(a), axis, keepdims)


@implements(np.nanargmax)
def nanargmax(a: TensorLike, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Tensor:
    """Return the position of the largest element that is not NaN. Computing it raises if there is none."""
    refuse_out(out, "nanargmax")
    return _find_among_numbers("max", asarray(a), axis, keepdims, worst=-math.inf)


@implements(np.nanargmin)
def nanargmin(a: TensorLike, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Tensor:
    """Return the position of the smallest element that is not NaN. Computing it raises if there is none."""
    refuse_out(out, "nanargmin")
    return _find_among_numbers("min", asarray(a), axis, keepdims, worst=math.inf)


def _find(method: str, tensor: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if not tensor.ndim:  # NumPy takes it for a vector of one element.
        return _find(method, tensor[None], axis, keepdims=False)
    return Tensor(arg_reduce(method, view_of(tensor), None if axis is None else operator.index(axis), keepdims))


def _find_among_numbers(method: str, tensor: Tensor, axis: int | None, keepdims: bool, worst: float) -> Tensor:
    positions = _find(method, replace_nan(tensor, worst), axis, keepdims)
    if not is_inexact(tensor.dtype):
        return positions
    has_number = (tensor == tensor).any(axis if tensor.ndim else None, keepdims=keepdims)
    return Tensor(among_numbers(view_of(positions), view_of(has_number)))
