"""Sums, products, extrema and moments along axes."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from daskmap.kernels.formula import Formula
from daskmap.ops.elementwise import astype, elementwise
from daskmap.ops.windows import reduce_windows
from daskmap.program.access import Access, axes_with
from daskmap.program.expr import REDUCTIONS, Expr, operand, summing_dtype, working_dtype
from daskmap.program.op import Combine, DType, Op, Primitive, Role, Write, make_indices
from daskmap.program.values import View, result

Axis = int | tuple[int, ...] | None


def axes_of(rank: int, axis: Axis) -> tuple[int, ...]:
    """Return the axes that an `axis=` argument names, counted from 0. None names them all."""
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


def reduce(method: str, view: View, axis: Axis, keepdims: bool, dtype: DType | None = None) -> View:
    """Return the view reduced by the array method of this name, which is a key of `REDUCTIONS`."""
    axes = axes_of(len(view.shape), axis)
    empty = [n for n in axes if not view.shape[n]] if method in ("max", "min") else []
    if empty:
        raise ValueError(f"{method}: axis {empty[0]} of shape {view.shape} is empty, so it has no {REDUCTIONS[method]}")
    reduce_sample = getattr(np.ones(1, view.dtype), method)
    if method in ("sum", "prod"):
        dtype = reduce_sample(dtype=dtype).dtype
        # Partial sums in half precision would overflow, or round differently at each tiling.
        working = summing_dtype(dtype, _count(view, axis)) if method == "sum" else working_dtype(dtype)
    else:
        dtype = working = reduce_sample().dtype
    if moving := reduce_windows(method, view, axes, keepdims, working_dtype(dtype), dtype):
        return moving

    # The Op runs over the value's axes; the view's order, and its axes of extent 1, return afterwards.
    value_axes = range(len(view.value.shape))
    kept = tuple(n for n in value_axes if n in view.axes and view.axes.index(n) not in axes)
    reduced = tuple(n for n in value_axes if n not in kept)
    roles = [Role.PARALLEL if n in kept else Role.REDUCED for n in value_axes]
    expr = Expr(method, working, (operand(0, view.dtype),), reduced)
    op = Op(
        label=method,
        indices=make_indices(view.value.shape, roles),
        reads=(Access.along(value_axes),),
        writes=(Write(kept, dtype),),
        kernel=Formula(expr, (tuple(value_axes),)),
        combine=Combine(REDUCTIONS[method], (working,)),
        primitive=Primitive.REDUCTION,
        counted_flops=1,
    )
    result_axes = (n for position, n in enumerate(view.axes) if keepdims or position not in axes)
    return result(op, view.value).select(axes_with(result_axes, kept))


def _count(view: View, axis: Axis) -> int:
    """Return how many elements are reduced into each element of the result."""
    return math.prod(view.shape[a] for a in axes_of(len(view.shape), axis))


def mean_dtype(dtype: DType, wanted: DTypeLike | None) -> DType:
    """Return the dtype of NumPy's mean of this dtype, given its `dtype=` argument."""
    return np.ones(1, dtype).mean(dtype=wanted).dtype


def variance_dtype(dtype: DType, wanted: DTypeLike | None) -> DType:
    """Return the dtype of NumPy's variance of this dtype, given its `dtype=` argument."""
    return np.ones(1, dtype).var(dtype=wanted).dtype


def mean(view: View, axis: Axis, keepdims: bool, dtype: DType | None = None) -> View:
    """Return the mean along the axes, as a sum and a division."""
    dtype = mean_dtype(view.dtype, dtype)
    total = reduce("sum", view, axis, keepdims, working_dtype(dtype))
    return astype(elementwise("divide", total, _count(view, axis)), dtype)


def variance(view: View, axis: Axis, keepdims: bool, ddof: float, dtype: DType | None, root: bool) -> View:
    """Return the variance along the axes, or with `root` the standard deviation. It takes two passes, as in NumPy."""
    centre = mean(view, axis, keepdims=True, dtype=working_dtype(mean_dtype(view.dtype, dtype)))
    deviation = elementwise("subtract", view, centre)
    if deviation.dtype.kind == "c":
        deviation = elementwise("absolute", deviation)
    total = reduce("sum", elementwise("square", deviation), axis, keepdims)
    spread = elementwise("divide", total, max(_count(view, axis) - float(ddof), 0.0))
    if root:
        spread = elementwise("sqrt", spread)
    return astype(spread, variance_dtype(view.dtype, dtype))
