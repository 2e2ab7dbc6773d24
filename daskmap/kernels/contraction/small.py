"""Contracts two small tiles on a CPU. All is decided once for their shapes and strides, and a call only calls NumPy."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from daskmap.kernels.contraction import routes, symmetric
from daskmap.kernels.contraction.gemm import Labels, Matricization, StridedOperand, plan_gemm
from daskmap.kernels.gemm_batch.stacks import MIN_PRODUCTS
from daskmap.program.access import Axes
from daskmap.program.box import Shape
from daskmap.program.op import Array

MAX_ELEMENTS = 1 << 18
"""The most elements of each operand and of the result. No generated kernel pays at this size."""
_MAX_WASTEFUL_COPY = 1 << 15
"""Up to so many elements, it is faster to copy a matrix only to multiply a vector than to call `numpy.einsum`."""


@dataclass(frozen=True, slots=True)
class _Side:
    """Turns a tile into the stack of matrices on one side of `matmul`."""

    axes: Shape
    needs_copy: bool
    shape: Shape
    is_transposed: bool

    def matricize(self, tile: Array) -> Array:
        tile = tile.transpose(self.axes)
        stack = (np.ascontiguousarray(tile) if self.needs_copy else tile).reshape(self.shape)
        return stack.mT if self.is_transposed else stack


@dataclass(frozen=True, slots=True)
class SmallGemm:
    """A contraction as one call of `matmul`, between views or copies of the tiles."""

    left: _Side
    right: _Side
    is_swapped: bool
    shape: Shape
    """The shape of the product, with the result's axes of extent 1 at its end."""
    unsummed: Shape
    """The axes of that shape along which it is still to be summed."""
    axes: Shape
    """The axes of the sum, in the order of the result's."""
    hides_symmetry: bool
    """Whether, if the tiles are one, its copies or loops would keep NumPy from seeing a matrix and its transpose."""

    def __call__(self, a: Array, b: Array) -> Array:
        if self.is_swapped:
            a, b = b, a
        out = np.matmul(self.left.matricize(a), self.right.matricize(b), order="C").reshape(self.shape)
        if self.unsummed:
            out = np.asarray(out.sum(self.unsummed, out.dtype))
        return out.transpose(self.axes)


@lru_cache(maxsize=4096)
def plan_small_gemm(
    operands: tuple[Axes, ...], output: Labels, shapes: tuple[Shape, Shape], strides: tuple[Shape, Shape], itemsize: int
) -> SmallGemm | None:
    """Return the plan for two tiles, whose strides are in bytes, or None if another routine suits them better."""
    a, a_axes = _without_unit_axes(operands[0], shapes[0], strides[0], itemsize)
    b, b_axes = _without_unit_axes(operands[1], shapes[1], strides[1], itemsize)
    has_diagonal = any(len(set(each.labels)) < len(each.labels) for each in (a, b))
    summed = set(a.labels) - set(output)
    if has_diagonal or not summed or summed != set(b.labels) - set(output):
        return None
    present = tuple(label for label in output if label in a.labels + b.labels)
    gemm = plan_gemm(a, b, present)
    is_large = max(a.size, b.size, math.prod(gemm.shape)) > MAX_ELEMENTS
    is_wasteful = gemm.has_wasteful_copy and gemm.copied_elements > _MAX_WASTEFUL_COPY
    if is_large or is_wasteful or math.prod(gemm.stacked_shape[:-2]) >= MIN_PRODUCTS:
        return None

    left_axes, right_axes = (b_axes, a_axes) if gemm.is_swapped else (a_axes, b_axes)
    unit_labels = tuple(label for label in output if label not in present)
    kept = tuple(label for label in gemm.labels if label in output) + unit_labels
    return SmallGemm(
        left=_side(gemm.left, left_axes, is_transposed=gemm.left.is_depth_first),
        right=_side(gemm.right, right_axes, is_transposed=not gemm.right.is_depth_first),
        is_swapped=gemm.is_swapped,
        shape=gemm.shape + (1,) * len(unit_labels),
        unsummed=tuple(axis for axis, label in enumerate(gemm.labels) if label not in output),
        axes=tuple(map(kept.index, output)),
        hides_symmetry=_hides_symmetry(a, b, present),
    )


def _hides_symmetry(a: StridedOperand, b: StridedOperand, output: Labels) -> bool:
    twins = symmetric.twin_labels(a, b)
    if not twins or not symmetric.is_symmetric(a.labels, twins):
        return False
    problem = routes.describe(a, b, output)
    return not problem.is_plain and routes.gains_by_halving(problem)


def _without_unit_axes(labels: Axes, shape: Shape, strides: Shape, itemsize: int) -> tuple[StridedOperand, Shape]:
    """Return a tile as `plan_gemm` takes it, and an order of the tile's axes that has those of extent 1 last."""
    kept = {axis: label for axis, label in enumerate(labels) if label is not None and shape[axis] > 1}
    extents = tuple(shape[axis] for axis in kept)
    steps = tuple(strides[axis] // itemsize for axis in kept)
    dropped = (axis for axis in range(len(shape)) if axis not in kept)
    return StridedOperand(tuple(kept.values()), extents, steps), (*kept, *dropped)


def _side(how: Matricization, tile_axes: Shape, is_transposed: bool) -> _Side:
    axes = tuple(tile_axes[axis] for axis in how.axes) + tile_axes[len(how.axes) :]
    return _Side(axes, how.needs_copy, how.shape, is_transposed)
