"""Sliding windows.

The windowed tensor is one Op, which is seldom run. A function of its elements becomes the windows of that function,
and a reduction over the windows becomes one Op that reads their operand. Any other reader joins it in a chain.

A reduction takes one pass for a width of up to 8, two for up to 64, and so on. It subtracts nothing, so a NaN or an
infinity stays within its windows. A slice of the positions, with any stride, makes just those windows.

Padding by one constant that is narrower than the window becomes part of the windows, and is never built. If it leaves
one window for each element, as xarray's does, a chain can also take in the steps before the windows. Otherwise those
join a chain only if it can be cut along other axes.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from daskmap.kernels.windows import CopyWindows, ReduceWindows
from daskmap.program.access import Access, axes_with
from daskmap.program.box import Box, Shape, shape_of
from daskmap.program.expr import BOOL, REDUCTIONS
from daskmap.program.op import DType, Op, Role, Write, make_indices
from daskmap.program.spans import Affine, Window
from daskmap.program.values import OpResult, Value, View, result

_FLOPS_PER_BIT = 8.0
"""Each doubling of a window's size adds the time of this many flops of GEMM to a reduction over it."""
_TEMPORARIES = 3
"""The arrays of about the tile's size that a reduction holds, beside its padded copy."""


@dataclass(frozen=True, slots=True)
class Sliding:
    """Windows that slide over a value. The `index` of each is the value's axis, and no two have the same."""

    value: Value
    windows: tuple[Window, ...]
    positions: Shape
    """For each of the value's axes, the number of windows along it, or else its extent."""
    fill: np.generic
    """What lies beyond the value's ends."""

    @classmethod
    def of(cls, value: Value) -> "Sliding | None":
        """Return the windows that a value consists of, if it does."""
        if not (isinstance(value, OpResult) and isinstance(value.op.kernel, CopyWindows)):
            return None
        return cls.behind(value)

    @classmethod
    def behind(cls, value: OpResult) -> "Sliding":
        """Return the windows that a value consists of, or is a reduction of."""
        assert isinstance(value.op.kernel, CopyWindows | ReduceWindows)
        (operand,) = value.inputs
        return cls(operand, value.op.kernel.windows, value.shape[: len(operand.shape)], *value.op.scalars)

    @property
    def widths(self) -> Shape:
        return tuple(window.width for window in self.windows)

    def windowed(self) -> View:
        """Return the tensor that has the positions' axes, and then an axis for each window."""
        shape = self.positions + self.widths
        roles = [Role.PARALLEL] * len(self.positions) + [Role.WHOLE] * len(self.windows)
        op = Op(
            label="windows",
            indices=make_indices(shape, roles),
            reads=(self._access(),),
            writes=(Write(tuple(range(len(shape))), self.value.dtype),),
            kernel=CopyWindows(self.windows),
            scalars=(self.fill,),
            workspace=(self._padded_bytes(self.value.dtype.itemsize),),
        )
        return result(op, self.value)

    def reduced(self, operator: str, working_dtype: DType, dtype: DType) -> View:
        """Return the elements of each window, joined by an operator in the working dtype."""
        size = math.prod(self.widths)
        if operator == "add" and self.value.dtype == BOOL and dtype.kind in "iu":
            working_dtype = np.min_scalar_type(size)
        op = Op(
            label=f"moving {operator}",
            indices=make_indices(self.positions),
            reads=(self._access(),),
            writes=(Write(tuple(range(len(self.positions))), dtype),),
            kernel=ReduceWindows(operator, self.windows, working_dtype, dtype),
            scalars=(self.fill,),
            flops=_FLOPS_PER_BIT * size.bit_length(),
            counted_flops=size - 1,
            workspace=(self._padded_bytes(self.value.dtype.itemsize + _TEMPORARIES * working_dtype.itemsize),),
        )
        return result(op, self.value)

    def covered(self, positions: Box) -> Box:
        """Return the box of the value that the windows at these positions read."""
        box = list(positions)
        for window in self.windows:
            axis = positions[window.index]
            box[window.index] = window.covered(range(axis[0], axis[-1] + 1))
        return tuple(box)

    def at(self, positions: Box, covered: Value) -> "Sliding":
        """Return just the windows at these positions, given the part of the value that they cover."""
        windows = []
        for window in self.windows:
            axis = positions[window.index]
            before = max(window.before - window.step * axis.start, 0)
            extent = covered.shape[window.index]
            windows.append(replace(window, before=before, extent=extent, step=window.step * axis.step))
        return Sliding(covered, tuple(windows), shape_of(positions), self.fill)

    def _access(self) -> Access:
        by_axis = {window.index: window for window in self.windows}
        return Access(tuple(by_axis.get(axis, Affine(axis)) for axis in range(len(self.positions))))

    def _padded_bytes(self, itemsize: int) -> int:
        """Return the bytes that a padded array takes for each element of the operand."""
        ends = [window.reach(0, self.positions[window.index]) for window in self.windows]
        growth = math.prod((stop - start) / each.extent for (start, stop), each in zip(ends, self.windows, strict=True))
        return math.ceil(itemsize * max(growth, 1))


def reduce_windows(
    method: str, view: View, axes: Collection[int], keepdims: bool, working_dtype: DType, dtype: DType
) -> View | None:
    """Return a reduction along just the windows' own axes, or None if the view and the axes are anything else."""
    sliding = Sliding.of(view.value)
    if sliding is None:
        return None
    rank = len(sliding.positions)
    kept = {stored for n, stored in enumerate(view.axes) if n not in axes}
    long_axes = (stored for stored, extent in enumerate(view.value.shape) if extent != 1)
    if any((stored in kept) != (stored < rank) for stored in long_axes):
        return None
    reduced = sliding.reduced(REDUCTIONS[method], working_dtype, dtype)
    result_axes = (stored for n, stored in enumerate(view.axes) if keepdims or n not in axes)
    return reduced.select(axes_with(result_axes, range(rank)))


def has_windows(value: Value) -> bool:
    """Return whether a value consists of sliding windows, or is a reduction of them."""
    return isinstance(value, OpResult) and isinstance(value.op.kernel, CopyWindows | ReduceWindows)


def crop_windows(value: OpResult, positions: Box, covered: Value) -> Value:
    """Return the part at these positions of a value that `has_windows`, given what they cover of its operand."""
    sliding = Sliding.behind(value).at(positions, covered)
    kernel = value.op.kernel
    if isinstance(kernel, ReduceWindows):
        return sliding.reduced(kernel.operator, kernel.working_dtype, kernel.dtype).value
    return sliding.windowed().value


def alike_windows(views: Collection[View]) -> list[Sliding]:
    """Return the windows of each view if they all have the same ones, along the same axes. Otherwise return none."""
    found = []
    for view in views:
        sliding = Sliding.of(view.value)
        if sliding is None:
            return []
        found.append(sliding)
    kinds = {(each.windows, each.positions, view.axes) for each, view in zip(found, views, strict=True)}
    return found if len(kinds) == 1 else []


def windows_of_result(like: View, sliding: Sliding, operand: View, fill: np.generic) -> View:
    """Return these windows, shown as in `like`, over another operand of the same shape."""
    return View(replace(sliding, value=operand.value, fill=fill).windowed().value, like.axes)
