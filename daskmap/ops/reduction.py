"""Sums, products, extrema and moments along axes."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from daskmap.kernels.formula import Formula
from daskmap.ops.elementwise import astype, elementwise
from daskmap.program.access import Access, axes_with
from daskmap.program.expr import REDUCTIONS, Expr, operand, working_dtype
from daskmap.program.op import Combine, DType, Op, Primitive, Role, Write, make_indices
from daskmap.program.values import View, result

Axis = int | tuple[int, ...] | None


def axes_of(rank: int, axis: Axis) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


def reduce(method: str, view: View, axis: Axis, keepdims: bool, dtype: DType | None = None) -> View:
    axes = axes_of(len(view.shape), axis)
    if method in ("max", "min") and (empty := [a for a in axes if not view.shape[a]]):
        raise ValueError(f"{method}: axis {empty[0]} of shape {view.shape} is empty, so it has no {REDUCTIONS[method]}")
    accumulates = method in ("sum", "prod")
    dtype = getattr(np.ones(1, view.dtype), method)(**({"dtype": dtype} if accumulates else {})).dtype
    # Partial sums in half precision would overflow, or round differently at each tiling.
    working = working_dtype(dtype) if accumulates else dtype

    # The Op runs over the stored axes; the view's order, and its axes of extent 1, return afterwards.
    stored = range(len(view.value.shape))
    kept = tuple(a for a in stored if a in view.axes and view.axes.index(a) not in axes)
    expr = Expr(method, working, (operand(0, view.dtype),), tuple(a for a in stored if a not in kept))
    op = Op(
        label=method,
        indices=make_indices(view.value.shape, [Role.PARALLEL if a in kept else Role.REDUCED for a in stored]),
        reads=(Access.along(stored),),
        writes=(Write(kept, dtype),),
        kernel=Formula(expr, (tuple(stored),)),
        combine=Combine(REDUCTIONS[method], (working,)),
        primitive=Primitive.REDUCTION,
    )
    shown = (a for position, a in enumerate(view.axes) if keepdims or position not in axes)
    return result(op, view.value).select(axes_with(shown, kept))


def _count(view: View, axis: Axis) -> int:
    return math.prod(view.shape[a] for a in axes_of(len(view.shape), axis))


def mean_dtype(dtype: DType, wanted: DTypeLike | None) -> DType:
    return np.ones(1, dtype).mean(dtype=wanted).dtype


def variance_dtype(dtype: DType, wanted: DTypeLike | None) -> DType:
    return np.ones(1, dtype).var(dtype=wanted).dtype


def mean(view: View, axis: Axis, keepdims: bool, dtype: DType | None = None) -> View:
    dtype = mean_dtype(view.dtype, dtype)
    total = reduce("sum", view, axis, keepdims, working_dtype(dtype))
    return astype(elementwise("divide", total, _count(view, axis)), dtype)


def variance(view: View, axis: Axis, keepdims: bool, ddof: float, dtype: DType | None, root: bool) -> View:
    centre = mean(view, axis, True, working_dtype(mean_dtype(view.dtype, dtype)))
    deviation = elementwise("subtract", view, centre)
    if deviation.dtype.kind == "c":
        deviation = elementwise("absolute", deviation)
    total = reduce("sum", elementwise("square", deviation), axis, keepdims)
    spread = elementwise("divide", total, max(_count(view, axis) - float(ddof), 0.0))
    return astype(elementwise("sqrt", spread) if root else spread, variance_dtype(view.dtype, dtype))
