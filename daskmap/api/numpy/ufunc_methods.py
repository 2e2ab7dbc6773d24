"""The methods of NumPy's ufuncs, such as `numpy.add.reduce`. Each takes the ufunc first."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.dispatch import IMPLEMENTATIONS, implements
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
_SCANS: dict[np.ufunc, Any] = {np.add: np.cumsum, np.multiply: np.cumprod}


@implements(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: TensorLike, b: TensorLike, /) -> Tensor:
    """Apply the ufunc to each element of `a` with each element of `b`."""
    right = asarray(b)
    left = asarray(a)[(..., *[None] * right.ndim)]
    return ufunc(left, right)


@implements(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc, array: TensorLike, axis: Axis = 0, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Tensor:
    """Reduce along axes, by default along the first."""
    function = _function_for(ufunc, "reduce", _REDUCTIONS)
    if dtype is None:
        return function(array, axis, keepdims=keepdims)
    return function(asarray(array).astype(dtype), axis, keepdims=keepdims).astype(dtype)


@implements(np.ufunc.accumulate)
def accumulate(ufunc: np.ufunc, array: TensorLike, axis: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Return the running results along an axis, by default along the first."""
    return _function_for(ufunc, "accumulate", _SCANS)(array, axis, dtype)


def _function_for(ufunc: np.ufunc, method: str, functions: dict[np.ufunc, Any]) -> Any:
    """Return the lazy function that does what this method of the ufunc does."""
    if ufunc not in functions:
        names = ", ".join(each.__name__ for each in functions)
        raise TypeError(
            f"{ufunc.__name__}.{method} is not supported on Tensors; only {names} have it. "
            "Use daskmap.apply, or to_dask() or compute() on the Tensor first."
        )
    return IMPLEMENTATIONS[functions[ufunc]]
