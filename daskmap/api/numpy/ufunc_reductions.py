"""The method `reduce` of the ufuncs that have a reduction, such as `numpy.add.reduce`."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.dispatch import IMPLEMENTATIONS, implements, unsupported
from daskmap.api.inputs import asarray
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.ops.reduction import Axis

_REDUCTIONS: dict[np.ufunc, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_and: np.all,
    np.logical_or: np.any,
}


@implements(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    array: TensorLike,
    axis: Axis = 0,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: TensorLike = None,
) -> Tensor:
    """Reduce along the axes, by default the first, with the dtype that NumPy gives."""
    if ufunc not in _REDUCTIONS:
        raise unsupported(f"{ufunc.__name__}.reduce")
    tensor = asarray(array)
    target = ufunc.reduce(np.ones(1, tensor.dtype), dtype=dtype).dtype
    if dtype is not None:
        tensor = tensor.astype(target)
    start = ufunc.identity if initial is None else initial
    if where is not None:
        if start is None:
            raise ValueError(f"{ufunc.__name__}.reduce has no identity, so where= needs initial= too")
        filler = start if ufunc.identity is None else ufunc.identity
        tensor = IMPLEMENTATIONS[np.where](where, tensor, tensor.dtype.type(filler))
    if not tensor.size and start is not None:
        shape = np.empty(tensor.shape, bool).any(axis, keepdims=keepdims).shape
        return IMPLEMENTATIONS[np.full_like](tensor, start, dtype=target, shape=shape)
    if not tensor.ndim and axis in (0, -1):  # NumPy allows these on a scalar.
        axis = None
    total = IMPLEMENTATIONS[_REDUCTIONS[ufunc]](tensor, axis=axis, keepdims=keepdims).astype(target)
    return total if initial is None else ufunc(total, target.type(initial))
