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

    @property
    def only_assigns(self) -> bool:
        """Whether the total is simply to hold the product."""
        return self.overwrites and bool(self.factor == 1)

    def add(self, *arrays: Array) -> None:
        """Add the elementwise product of these arrays, which broadcast to the total, in one pass."""
        # The new axis lets a total without axes be treated like any other.
        total = self.total[None]
        operands = [array[None] for array in arrays]
        if self.only_assigns and len(operands) == 1:
            transpose.copy(operands[0], total)
            return
        formula = _formula(total.dtype, len(operands), bool(self.factor != 1), self.overwrites)
        if not self.overwrites:
            operands.append(total)
        result = evaluate(formula, total.shape, operands, [self.factor], out=total)
        if result is not total:  # A small result is made apart.
            total[...] = result


@cache
def _formula(dtype: DType, arrays: int, is_scaled: bool, overwrites: bool) -> Expr:
    """Return the new total, as a formula of so many arrays, the old total and the factor."""

    def apply(ufunc: str, a: Expr, b: Expr) -> Expr:
        return Expr(ufunc, dtype, (a, b), (dtype, dtype))

    term = operand(0, dtype)
    for number in range(1, arrays):
        term = apply("multiply", term, operand(number, dtype))
    if is_scaled:
        term = apply("multiply", scalar(0, dtype), term)
    return term if overwrites else apply("add", operand(arrays, dtype), term)
