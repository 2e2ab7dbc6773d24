"""The kernels of scans: the totals of blocks, and the scan of a tile that goes on from what came before it."""

from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.formula import evaluate
from daskmap.kernels.loops import empty_like
from daskmap.kernels.operators import FILL, along, join_into, reduction_of
from daskmap.kernels.scan import cpu
from daskmap.kernels.transpose import copy
from daskmap.program.box import Box, collapse_axes
from daskmap.program.expr import Expr, operand
from daskmap.program.op import Array, DType

_SLAB_ELEMENTS = 1 << 14
"""NumPy scans about so many elements at a time, so that totals of a wider dtype take little memory."""


@dataclass(frozen=True, slots=True)
class Scan:
    """Scans a tile along an axis.

    A tile that does not start its axis comes with the running total up to some earlier position, and with the
    elements from there up to its own first. Either may be empty.
    """

    operator: str
    axis: int
    dtype: DType
    total_dtype: DType
    """The dtype of the running totals."""

    def __call__(self, box: Box, tile: Array, prefix: Array | None = None, lead: Array | None = None) -> Array:
        out = empty_like([tile], tile.shape, self.dtype)
        if not out.size:
            return out
        carry = self._carry(prefix, lead)
        if cpu.is_worth_generating(tile, self.total_dtype):
            cpu.scan(self.operator, tile, self.axis, carry, out, self.total_dtype)
        elif on_gpu(tile) or self.operator == FILL:
            self._scan_in_pairs(tile, carry, out)
        else:
            self._scan_with_numpy(tile, carry, out)
        return out

    def _carry(self, prefix: Array | None, lead: Array | None) -> Array | None:
        """Return the total of all that comes before the tile, if anything does."""
        if prefix is None or lead is None:
            return None
        if not lead.size:
            return prefix if prefix.size else None
        carry = total_along(self.operator, lead, self.axis, self.total_dtype)
        if prefix.size:
            join_into(carry, self.operator, [prefix, carry])
        return carry

    def _scan_in_pairs(self, tile: Array, carry: Array | None, out: Array) -> None:
        copy(tile, out)
        if carry is not None:
            first = along(out, self.axis, 0, 1)
            join_into(first, self.operator, [carry, first], self.total_dtype)
        _scan_in_place(self.operator, out, self.axis)

    def _scan_with_numpy(self, tile: Array, carry: Array | None, out: Array) -> None:
        ufunc = getattr(np, self.operator)
        extent = tile.shape[self.axis]
        length = max(_SLAB_ELEMENTS * extent // tile.size, 1)
        for start in range(0, extent, length):
            slab = along(tile, self.axis, start, start + length).astype(self.total_dtype)
            if carry is not None:
                first = along(slab, self.axis, 0, 1)
                ufunc(carry, first, out=first)
            if length > 1:
                ufunc.accumulate(slab, self.axis, self.total_dtype, out=slab)
            along(out, self.axis, start, start + length)[...] = slab
            carry = along(slab, self.axis, -1)


def _scan_in_place(operator: str, array: Array, axis: int) -> None:
    """Join neighbours, scan those pairs, and then finish the elements between them (Brent and Kung, 1982)."""
    extent = array.shape[axis]
    if extent < 2:
        return
    pairs = along(array, axis, 1, None, 2)
    join_into(pairs, operator, [along(array, axis, 0, extent - 1, 2), pairs])
    _scan_in_place(operator, pairs, axis)
    between = along(array, axis, 2, None, 2)
    join_into(between, operator, [along(array, axis, 1, extent - 1, 2), between])


@dataclass(frozen=True, slots=True)
class BlockTotals:
    """Gives the total of each block of so many elements along an axis."""

    operator: str
    axis: int
    length: int
    dtype: DType

    def __call__(self, box: Box, tile: Array) -> Array:
        axis = self.axis
        split = tile.reshape(*tile.shape[:axis], len(box[axis]), self.length, *tile.shape[axis + 1 :])
        totals = total_along(self.operator, split, axis + 1, self.dtype)
        return totals[(*(slice(None),) * (axis + 1), 0)]


def total_along(operator: str, array: Array, axis: int, dtype: DType) -> Array:
    """Return a new array with the elements joined along an axis, which is kept with an extent of 1."""
    if reduction := reduction_of(operator):
        formula = Expr(reduction, dtype, (operand(0, array.dtype),), (axis,))
        return convert(evaluate(formula, array.shape, [array]), dtype)
    running = Scan(operator, axis, dtype, dtype)((), array)
    total = empty_like([array], collapse_axes(array.shape, [axis]), dtype)
    copy(along(running, axis, -1), total)
    return total
