"""Evaluates a formula into an array that is given, alone or as a term of a sum."""

from collections.abc import Sequence

import numpy as np

from daskmap.kernels.formula import evaluate
from daskmap.kernels.loops.reference import evaluate_at_once
from daskmap.kernels.transpose import copy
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


def factor_of(scaling: Expr, number: int, scalars: Sequence[np.generic]) -> np.generic:
    """Return the factor by which a formula scales its one operand, which has this number."""
    one = scaling.dtype.type(1)
    return one if scaling.op == "operand" else evaluate_at_once(scaling, [one] * (number + 1), scalars)[()]
