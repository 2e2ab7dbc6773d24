"""Evaluates a formula into an array that is given, alone or as a term of a sum."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from daskmap.kernels.formula import evaluate
from daskmap.kernels.loops.reference import evaluate_at_once
from daskmap.kernels.transpose import copy
from daskmap.program.expr import Expr, operand, scalar
from daskmap.program.op import Array


def add_formula(
    total: Array,
    factor: np.generic | None,
    expr: Expr,
    arrays: Sequence[Array],
    scalars: Sequence[np.generic],
    overwrites: bool,
) -> None:
    """Do `total += factor * formula` in one pass, or assign if it `overwrites`. A factor of None is 1."""
    factor_slot = None if factor is None else len(scalars)
    total_slot = None if overwrites else len(arrays)
    expr = _as_term(expr, factor_slot, total_slot)
    if factor is not None:
        scalars = [*scalars, factor]
    if not overwrites:
        arrays = [*arrays, total]
    is_copy = expr.op == "operand"
    made = arrays[expr.value] if is_copy else evaluate(expr, total.shape, arrays, scalars, out=total)
    if made is not total:
        copy(made, total)


@lru_cache(maxsize=1024)
def _as_term(expr: Expr, factor_slot: int | None, total_slot: int | None) -> Expr:
    dtype = expr.dtype
    if factor_slot is not None:
        expr = Expr("multiply", dtype, (scalar(factor_slot, dtype), expr), (dtype, dtype))
    if total_slot is not None:
        expr = Expr("add", dtype, (operand(total_slot, dtype), expr), (dtype, dtype))
    return expr


def scale_factor(
    factor: np.generic | None, scaling: Expr, number: int, scalars: Sequence[np.generic]
) -> np.generic | None:
    """Return the factor as a formula scales it, in place of its one operand, which has this number. None is 1."""
    if scaling.op == "operand":
        return factor
    value = scaling.dtype.type(1) if factor is None else factor
    return evaluate_at_once(scaling, [value] * (number + 1), scalars)[()]
