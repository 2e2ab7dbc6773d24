"""Many products of unequal sizes, as one Op whose index is cut between products, at equal work."""

from typing import Any

import numpy as np

from daskmap.kernels.gemm_batch.shapes import Pairs, work
from daskmap.kernels.gemm_batch.task import Products
from daskmap.ops.contraction import flops_of
from daskmap.ops.movement import flatten
from daskmap.program.access import Access
from daskmap.program.items import Items, running_total
from daskmap.program.op import DType, Index, Op, Primitive, Write
from daskmap.program.spans import ItemSpan
from daskmap.program.values import View, result


def check_scaling(alpha: Any, beta: Any, has_c: bool) -> None:
    for name, value in (("alpha", alpha), ("beta", beta)):
        if not isinstance(value, int | float | complex | np.number):
            raise TypeError(f"{name} must be one number for the whole batch, not {type(value).__name__}")
    if beta != 0 and not has_c:
        raise ValueError(f"beta is {beta}, but there are no Cs for it to scale")


def result_type(dtypes: list[DType], alpha: Any, beta: Any) -> DType:
    """NumPy's, where an `alpha` of 1 and a `beta` of 0 are left out of the formula."""
    return np.result_type(*dtypes, *(x for x, idle in ((alpha, 1), (beta, 0)) if type(x) is not int or x != idle))


def gemm_batch(pairs: Pairs, a: View, b: View, c: View | None, alpha: Any, beta: Any) -> View:
    """Each view holds its matrices end to end, and so does the result."""
    dtype = result_type([view.dtype for view in (a, b, c) if view], alpha, beta)
    alpha, beta = dtype.type(alpha), dtype.type(beta)
    views = [a, b, *([c] if c and beta != 0 else [])]
    totals = running_total(work(pairs.m, pairs.n, pairs.k))
    own, size = Items(pairs.results.offsets, totals), pairs.results.size
    spans = (ItemSpan(0, own, Items(shapes.offsets, totals)) for shapes in (pairs.a, pairs.b))
    op = Op(
        label=f"gemm_batch({len(pairs)})",
        indices=(Index("results", size, items=own),),
        reads=(*(Access((span,)) for span in spans), Access.along([0]))[: len(views)],
        writes=(Write((0,), dtype),),
        kernel=Products(pairs, dtype),
        primitive=Primitive.GEMM_BATCH,
        scalars=(alpha, beta),
        flops=flops_of(dtype) * float(totals[-1]) / max(size, 1),
        # An operand of another dtype is converted, and a product that BLAS makes is held apart until C is added.
        workspace=(*(dtype.itemsize * (view.dtype != dtype) for view in views), dtype.itemsize * (len(views) > 2)),
    )
    return result(op, *map(flatten, views))
