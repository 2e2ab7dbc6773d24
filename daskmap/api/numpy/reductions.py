"""NumPy's reductions, and those that pass over NaN."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.creation import asarray
from daskmap.api.dispatch import implements
from daskmap.api.numpy.ufuncs import where
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.ops.reduction import Axis, mean_dtype, variance_dtype
from daskmap.program.expr import is_inexact, working_dtype


def _public_reduction(name: str, *aliases: Callable[..., Any]) -> Callable[..., Tensor]:
    """Return the function that daskmap exports under this name, which calls the Tensor's method."""

    @implements(getattr(np, name), *aliases)
    def function(a: TensorLike, *arguments: Any, **keywords: Any) -> Tensor:
        return getattr(asarray(a), name)(*arguments, **keywords)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`numpy.{name}`."
    return function


sum = _public_reduction("sum")
prod = _public_reduction("prod")
mean = _public_reduction("mean")
var = _public_reduction("var")
std = _public_reduction("std")
max = _public_reduction("max", np.amax)
min = _public_reduction("min", np.amin)
any = _public_reduction("any")
all = _public_reduction("all")


def _without_nan(a: Tensor, filling: float) -> Tensor:
    return where(a != a, a.dtype.type(filling), a) if is_inexact(a.dtype) else a


@implements(np.nansum)
def nansum(a: TensorLike, *arguments: Any, **keywords: Any) -> Tensor:
    return _without_nan(a, 0).sum(*arguments, **keywords)


@implements(np.nanprod)
def nanprod(a: TensorLike, *arguments: Any, **keywords: Any) -> Tensor:
    return _without_nan(a, 1).prod(*arguments, **keywords)


@implements(np.nanmean)
def nanmean(a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    kept = mean_dtype(a.dtype, dtype)
    total = nansum(a, axis, working_dtype(kept), keepdims=keepdims)
    return (total / (a == a).sum(axis, keepdims=keepdims)).astype(kept)


@implements(np.nanvar)
def nanvar(
    a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    centre = nanmean(a, axis, working_dtype(mean_dtype(a.dtype, dtype)), keepdims=True)
    total = where(a == a, abs(a - centre) ** 2, 0).sum(axis, keepdims=keepdims)
    freedom = (a == a).sum(axis, keepdims=keepdims) - ddof
    return where(freedom > 0, total / freedom, math.nan).astype(variance_dtype(a.dtype, dtype))


@implements(np.nanstd)
def nanstd(*arguments: Any, **keywords: Any) -> Tensor:
    return apply_elementwise("sqrt", nanvar(*arguments, **keywords))


@implements(np.nanmax)
def nanmax(a: TensorLike, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return _unless_all_nan(_without_nan(a, -math.inf).max(axis, keepdims=keepdims), a, axis, keepdims)


@implements(np.nanmin)
def nanmin(a: TensorLike, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return _unless_all_nan(_without_nan(a, math.inf).min(axis, keepdims=keepdims), a, axis, keepdims)


def _unless_all_nan(found: Tensor, a: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return where((a == a).any(axis, keepdims=keepdims), found, a.dtype.type(math.nan)) if is_inexact(a.dtype) else found
