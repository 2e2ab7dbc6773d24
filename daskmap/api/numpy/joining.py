"""NumPy's functions that join tensors."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from daskmap.api.arguments import Casting, optional_dtype, refuse_out
from daskmap.api.creation import asarray, full
from daskmap.api.dispatch import implements
from daskmap.api.numpy.axes import at_least, expand_dims, ravel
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
    """`numpy.concatenate`."""
    refuse_out(out, "concatenate")
    if not (views := [view_of(ravel(each) if axis is None else each) for each in arrays]):
        raise ValueError("concatenate needs at least one tensor")
    target = np.concatenate([np.empty(0, view.dtype) for view in views], dtype=optional_dtype(dtype), casting=casting)
    return Tensor(joining.concatenate(views, normalize_axis_index(axis or 0, len(views[0].shape)), target.dtype))


@implements(np.stack)
def stack(arrays: Iterable[TensorLike], axis: int = 0, out: None = None, **keywords: Any) -> Tensor:
    """`numpy.stack`."""
    tensors = list(map(asarray, arrays))
    if len(shapes := dict.fromkeys(each.shape for each in tensors)) > 1:
        raise ValueError(f"stack: the tensors must have one shape, and have {', '.join(map(str, shapes))}")
    return concatenate([expand_dims(each, axis) for each in tensors], axis, out, **keywords)


@implements(np.vstack)
def vstack(tup: Iterable[TensorLike], **keywords: Any) -> Tensor:
    return concatenate(at_least(2, tup), 0, **keywords)


@implements(np.hstack)
def hstack(tup: Iterable[TensorLike], **keywords: Any) -> Tensor:
    tensors = at_least(1, tup)
    return concatenate(tensors, int(tensors[0].ndim > 1), **keywords)


@implements(np.pad)
def pad(array: TensorLike, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    if mode != "constant" or not np.isscalar(constant_values):
        raise TypeError("a Tensor is padded only with one constant")
    for axis, widths in enumerate(np.broadcast_to(pad_width, (array.ndim, 2)).tolist()):
        before, after = (
            full((*array.shape[:axis], n, *array.shape[axis + 1 :]), constant_values, array.dtype) for n in widths
        )
        array = concatenate([before, array, after], axis) if any(widths) else array
    return array
