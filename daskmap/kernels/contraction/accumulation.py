"""Adds a product to a total. A kernel that can does so as it stores, and for the others it takes a pass."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from daskmap.kernels import transpose
from daskmap.kernels.formula import evaluate
from daskmap.program.expr import Expr, operand, scalar
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class Accumulation:
    """Stands for `total += factor * product`, or for `total[...] = factor * product` if it `overwrites`."""

    total: Array
    factor: np.generic
    overwrites: bool

    def add(self, product: Array) -> None:
        """Add a finished product, which has the total's axes, in one pass."""
        # The new axis lets a total without axes be treated like any other.
        total = self.total[None]
        product = product[None]
        is_scaled = bool(self.factor != 1)
        if self.overwrites and not is_scaled:
            transpose.copy(product, total)
            return
        formula = _formula(total.dtype, is_scaled, self.overwrites)
        arrays = [product] if self.overwrites else [product, total]
        result = evaluate(formula, total.shape, arrays, [self.factor], out=total)
        if result is not total:  # A small result is made apart.
            total[...] = result


@cache
def _formula(dtype: DType, is_scaled: bool, overwrites: bool) -> Expr:
    """Return the new total, as a formula of the product, the old total and the factor."""
    term = operand(0, dtype)
    if is_scaled:
        term = Expr("multiply", dtype, (scalar(0, dtype), term), (dtype, dtype))
    if overwrites:
        return term
    return Expr("add", dtype, (operand(1, dtype), term), (dtype, dtype))
