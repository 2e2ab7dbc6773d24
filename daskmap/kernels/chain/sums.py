"""Evaluates a formula with no array of its own: into a total, or as the weighted sum of its elements."""

from collections.abc import Sequence

import numpy as np

from daskmap.kernels.arrays import permute
from daskmap.kernels.contraction import Contract
from daskmap.kernels.formula import Formula, evaluate
from daskmap.kernels.loops.reference import evaluate_at_once
from daskmap.kernels.transpose import copy
from daskmap.program.access import axes_with
from daskmap.program.box import Box, shape_of
from daskmap.program.expr import Expr, operand
from daskmap.program.op import Array


def add_formula(
    total: Array, expr: Expr, arrays: Sequence[Array], scalars: Sequence[np.generic], overwrites: bool
) -> None:
    """Add a formula of these arrays to the total in one pass, or assign it if it `overwrites`."""
    if not overwrites:
        dtype = expr.dtype
        expr = Expr("add", dtype, (operand(len(arrays), dtype), expr), (dtype, dtype))
        arrays = [*arrays, total]
    is_copy = expr.op == "operand"
    made = arrays[expr.value] if is_copy else evaluate(expr, total.shape, arrays, scalars, out=total)
    if made is not total:
        copy(made, total)


def sum_weighted(
    product: Contract,
    read: int,
    weights: Array,
    formula: Formula,
    box: Box,
    tiles: Sequence[Array],
    scalars: Sequence[np.generic],
) -> Array:
    """Return a product in one pass. Its operand number `read` is the formula on this box, and has all of its labels."""
    labels = product.operands[read]
    arrays = [*formula.broadcast(len(box), tiles), permute(weights, axes_with(labels, product.operands[1 - read]))]
    dtype = product.dtype
    term = Expr("multiply", dtype, (formula.expr, operand(len(tiles), dtype)), (dtype, dtype))
    summed = tuple(axis for axis, label in enumerate(labels) if label not in product.output)
    total = evaluate(Expr("sum", dtype, (term,), summed), shape_of(box), arrays, scalars)
    return permute(total, axes_with(product.output, labels))


def factor_of(scaling: Expr, number: int, scalars: Sequence[np.generic]) -> np.generic:
    """Return the factor by which a formula scales its one operand, which has this number."""
    one = scaling.dtype.type(1)
    return one if scaling.op == "operand" else evaluate_at_once(scaling, [one] * (number + 1), scalars)[()]
