"""Many products of unequal sizes, as one Op whose index is cut between products, at equal work."""

from typing import Any

import numpy as np

from daskmap.kernels.gemm_batch.shapes import Pairs, estimate_work
from daskmap.kernels.gemm_batch.task import Products
from daskmap.ops.contraction import counted_flops_of, flops_of
from daskmap.ops.movement import flatten
from daskmap.program.access import Access
from daskmap.program.items import Items, running_total
from daskmap.program.op import DType, Index, Op, Primitive, Write
from daskmap.program.spans import ItemSpan
from daskmap.program.values import View, result


def check_scaling(alpha: Any, beta: Any, has_c: bool) -> None:
    """Raise unless `alpha` and `beta` are single numbers, and `beta` is 0 where there are no Cs."""
    for name, value in (("alpha", alpha), ("beta", beta)):
        if not isinstance(value, int | float | complex | np.number):
            raise TypeError(f"{name} must be one number for the whole batch, not {type(value).__name__}")
    if beta != 0 and not has_c:
        raise ValueError(f"beta is {beta}, but there are no Cs for it to scale")


def result_type(dtypes: list[DType], alpha: Any, beta: Any) -> DType:
    """Return NumPy's dtype for `alpha * A @ B + beta * C`. An `alpha` of 1 and a `beta` of 0 take no part in it."""
    scalars = []
    if type(alpha) is not int or alpha != 1:
        scalars.append(alpha)
    if type(beta) is not int or beta != 0:
        scalars.append(beta)
    return np.result_type(*dtypes, *scalars)


def gemm_batch(pairs: Pairs, a: View, b: View, c: View | None, alpha: Any, beta: Any) -> View:
    """Return `alpha * A @ B + beta * C` for each pair. The views and the result hold their matrices end to end."""
    dtype = result_type([view.dtype for view in (a, b, c) if view], alpha, beta)
    alpha = dtype.type(alpha)
    beta = dtype.type(beta)
    totals = running_total(estimate_work(pairs.m, pairs.n, pairs.k))
    result_items = Items(pairs.results.offsets, totals)
    size = pairs.results.size

    views = [a, b]
    spans = (ItemSpan(0, result_items, Items(shapes.offsets, totals)) for shapes in (pairs.a, pairs.b))
    reads = [Access((span,)) for span in spans]
    result_workspace = 0
    if c and beta != 0:
        views.append(c)
        reads.append(Access.along([0]))
        result_workspace = dtype.itemsize  # A product that BLAS makes is held apart until C is added.
    conversions = (dtype.itemsize if view.dtype != dtype else 0 for view in views)
    op = Op(
        label=f"gemm_batch({len(pairs)})",
        indices=(Index("results", size, items=result_items),),
        reads=tuple(reads),
        writes=(Write((0,), dtype),),
        kernel=Products(pairs, dtype),
        primitive=Primitive.GEMM_BATCH,
        scalars=(alpha, beta),
        flops=flops_of(dtype) * float(totals[-1]) / max(size, 1),
        counted_flops=counted_flops_of(dtype) * float(totals[-1]) / max(size, 1),
        workspace=(*conversions, result_workspace),
    )
    return result(op, *map(flatten, views))
