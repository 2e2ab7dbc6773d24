"""NumPy's reductions that pass over NaN."""

import math
from typing import Any

from numpy.typing import DTypeLike

from daskmap.api.functions import where
from daskmap.api.tensor import Tensor, TensorLike, mapped
from daskmap.ops.reduction import Axis, mean_dtype, variance_dtype
from daskmap.program.expr import is_inexact, working_dtype


def _without_nan(a: Tensor, filling: float) -> Tensor:
    return where(a != a, a.dtype.type(filling), a) if is_inexact(a.dtype) else a


def nansum(a: TensorLike, *arguments: Any, **keywords: Any) -> Tensor:
    return _without_nan(a, 0).sum(*arguments, **keywords)


def nanprod(a: TensorLike, *arguments: Any, **keywords: Any) -> Tensor:
    return _without_nan(a, 1).prod(*arguments, **keywords)


def nanmean(a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    kept = mean_dtype(a.dtype, dtype)
    total = nansum(a, axis, working_dtype(kept), keepdims=keepdims)
    return (total / (a == a).sum(axis, keepdims=keepdims)).astype(kept)


def nanvar(
    a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    centre = nanmean(a, axis, working_dtype(mean_dtype(a.dtype, dtype)), keepdims=True)
    total = where(a == a, abs(a - centre) ** 2, 0).sum(axis, keepdims=keepdims)
    freedom = (a == a).sum(axis, keepdims=keepdims) - ddof
    return where(freedom > 0, total / freedom, math.nan).astype(variance_dtype(a.dtype, dtype))


def nanstd(*arguments: Any, **keywords: Any) -> Tensor:
    return mapped("sqrt", nanvar(*arguments, **keywords))


def nanmax(a: TensorLike, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return _unless_all_nan(_without_nan(a, -math.inf).max(axis, keepdims=keepdims), a, axis, keepdims)


def nanmin(a: TensorLike, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return _unless_all_nan(_without_nan(a, math.inf).min(axis, keepdims=keepdims), a, axis, keepdims)


def _unless_all_nan(found: Tensor, a: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return where((a == a).any(axis, keepdims=keepdims), found, a.dtype.type(math.nan)) if is_inexact(a.dtype) else found
