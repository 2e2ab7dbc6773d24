"""NumPy's functions that join tensors."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from daskmap.api.arguments import Casting, optional_dtype, refuse_out
from daskmap.api.by_group import join_groups
from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import expand_dims, prepend_axes, ravel
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops import joining


@implements(np.concatenate)
def concatenate(
    arrays: Iterable[TensorLike],
    /,
    axis: int | None = 0,
    out: None = None,
    *,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
) -> Tensor:
    """Join tensors along one of their axes, as `numpy.concatenate` does.

    Parameters
    ----------
    arrays : iterable of Tensor or array_like
        The tensors, whose other extents must agree.
    axis : int or None, default 0
        The axis to join along. With None they are flattened first.
    out : None
        Only None is taken, since the result is lazy.
    dtype : dtype, optional
        The type of the result. By default, the common type of the tensors.
    casting : {"no", "equiv", "safe", "same_kind", "unsafe"}, default "same_kind"
        Which conversions to that type are allowed.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.concatenate([dm.ones(2), dm.zeros(3)]).compute()
    array([1., 1., 0., 0., 0.])
    """
    refuse_out(out, "concatenate")
    views = [view_of(ravel(each) if axis is None else each) for each in arrays]
    if not views:
        raise ValueError("concatenate needs at least one tensor")
    # A trial on empty arrays lets NumPy settle the dtype, or refuse.
    empties = [np.empty(0, view.dtype) for view in views]
    trial = np.concatenate(empties, dtype=optional_dtype(dtype), casting=casting)
    joined_axis = normalize_axis_index(axis or 0, len(views[0].shape))
    in_one_pass = join_groups(views, joined_axis, trial.dtype)
    return Tensor(in_one_pass or joining.concatenate(views, joined_axis, trial.dtype))


@implements(np.stack)
def stack(arrays: Iterable[TensorLike], axis: int = 0, out: None = None, **keywords: Any) -> Tensor:
    """Join tensors along a new axis, as `numpy.stack` does.

    Parameters
    ----------
    arrays : iterable of Tensor or array_like
        The tensors, which must have one shape.
    axis : int, default 0
        The position of the new axis in the result.
    out : None
        Only None is taken, since the result is lazy.
    **keywords
        `dtype` and `casting`, as for `concatenate`.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.stack([dm.ones(2), dm.zeros(2)], axis=1).compute()
    array([[1., 0.],
           [1., 0.]])
    """
    tensors = list(map(asarray, arrays))
    shapes = dict.fromkeys(each.shape for each in tensors)
    if len(shapes) > 1:
        raise ValueError(f"stack: the tensors must have one shape, and have {', '.join(map(str, shapes))}")
    return concatenate([expand_dims(each, axis) for each in tensors], axis, out, **keywords)


@implements(np.vstack)
def vstack(tup: Iterable[TensorLike], **keywords: Any) -> Tensor:
    """Join tensors along their first axis. A vector counts as one row."""
    return concatenate(prepend_axes(2, tup), 0, **keywords)


@implements(np.hstack)
def hstack(tup: Iterable[TensorLike], **keywords: Any) -> Tensor:
    """Join tensors along their second axis, or vectors end to end."""
    tensors = prepend_axes(1, tup)
    axis = 1 if tensors[0].ndim > 1 else 0
    return concatenate(tensors, axis, **keywords)
