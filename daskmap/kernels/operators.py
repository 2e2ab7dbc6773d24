"""The associative operators that scans and moving windows repeat, as formulas that run on a CPU and on a GPU alike.

An operator is named by its ufunc, or is `FILL`.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from daskmap.kernels.formula import evaluate
from daskmap.program.expr import BOOL, COMPARISONS, REDUCTIONS, Expr, cast, operand
from daskmap.program.op import Array, DType

FILL = "fill"
"""Gives its second argument, or its first where that is NaN. It is the one operator that does not commute."""

_REDUCTION_OF = {ufunc: reduction for reduction, ufunc in REDUCTIONS.items()}


def call(ufunc: str, *arguments: Expr) -> Expr:
    """Return the formula of a ufunc, or of `where`, whose arguments need no conversion."""
    dtype = BOOL if ufunc in COMPARISONS else arguments[-1].dtype
    return Expr(ufunc, dtype, arguments, tuple(each.dtype for each in arguments))


def join(operator: str, first: Expr, second: Expr) -> Expr:
    """Return the formula of the operator on two terms of one dtype."""
    if operator == FILL:
        return call("where", call("equal", second, second), second, first)
    return call(operator, first, second)


def join_into(out: Array, operator: str, terms: Sequence[Array], dtype: DType | None = None) -> None:
    """Set `out` to the terms joined from left to right in `dtype`, in one pass. It may be one of them."""
    dtypes = tuple(term.dtype for term in terms)
    formula = _joined(operator, dtypes, out.dtype if dtype is None else dtype, out.dtype)
    if out.size:
        result = evaluate(formula, out.shape, terms, out=out)
        if result is not out:
            out[...] = result


@cache
def _joined(operator: str, dtypes: tuple[DType, ...], working: DType, result: DType) -> Expr:
    total, *others = (cast(operand(number, dtype), working) for number, dtype in enumerate(dtypes))
    for term in others:
        total = join(operator, total, term)
    return cast(total, result)


def reduction_of(operator: str) -> str | None:
    """Return the name of the reduction that repeats the operator, if formulas have one."""
    return _REDUCTION_OF.get(operator)


def along(array: Array, axis: int, start: int | None, stop: int | None = None, step: int | None = None) -> Array:
    """Return a slice of the array along one axis."""
    return array[(*(slice(None),) * axis, slice(start, stop, step))]


def outermost_first(array: Array) -> list[int]:
    """Return the array's axes in the order in which they lie in memory."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def as_three_axes(array: Array, order: Sequence[int], axis: int) -> Array:
    """Return an array whose axes lie in this order as (the axes before `axis`, that axis, the axes after it)."""
    stored = array.transpose(order)
    outer = int(np.prod(stored.shape[: order.index(axis)]))
    return stored.reshape(outer, array.shape[axis], -1)
