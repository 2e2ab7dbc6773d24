"""Sorts a contraction's indices into rows, columns, terms and a batch, and orders each kind for the caches.

A is the operand that has the rows, B the one that has the columns, and C the result. Vectors run along the columns,
so B is the operand that has C's contiguous index.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from daskmap.kernels.contraction.gemm import Labels, StridedOperand

A, B, C = range(3)

SPLIT = 16
"""Where two tensors are contiguous along different indices of one kind, the inner index goes so far at a time."""
MAX_THIN_ROWS = 96
"""With so few rows, packing B takes about as long as multiplying. A is the better place for a large operand then."""


class Axis(NamedTuple):
    """An index, with its stride in elements in A, B and C. That is 0 in a tensor that lacks it."""

    extent: int
    strides: tuple[int, ...]


Axes = tuple[Axis, ...]
"""Indices that count as one, innermost first."""


@dataclass(frozen=True, slots=True)
class Product:
    """A batch of matrix products, whose sides have several axes."""

    batch: Axes
    rows: Axes
    columns: Axes
    terms: Axes
    starts: tuple[int, ...] = (0, 0, 0)
    """Where it starts in A, B and C, in elements."""
    continues_sum: bool = False
    """Whether an earlier product has stored other terms of the same sums."""


class _Piece(NamedTuple):
    """Some of the rows, columns or terms."""

    axes: Axes
    starts: tuple[int, ...] = (0, 0, 0)


def extent_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def result_labels(first: StridedOperand, second: StridedOperand, output: Labels) -> Labels:
    """Return the order in memory, outermost first, that suits a new result: the batch, the rows, the columns.

    The last label of `output` stays among the columns, unless that leaves few rows.
    """
    batch = first.outermost_first(set(first.labels) & set(second.labels) & set(output))
    a, b = first, second
    if output and output[-1] in a.free_labels(b):
        a, b = b, a
    rows = a.free_labels(b)
    columns = b.free_labels(a)
    if a.extent(rows) <= MAX_THIN_ROWS and a.extent(rows) < b.extent(columns):
        rows, columns = columns, rows
    return batch + rows + columns


def has_columns(operand: StridedOperand, other: StridedOperand, result: StridedOperand) -> bool:
    """Return whether the operand should be B, since the result's innermost free index is its own."""
    free = result.outermost_first(set(operand.labels) ^ set(other.labels))
    return bool(free) and free[-1] in operand.labels


def plan_products(a: StridedOperand, b: StridedOperand, c: StridedOperand) -> list[Product]:
    """Return the contraction as one product, or as a few where an axis is split and leaves a remainder."""
    tensors = (a, b, c)
    extents = dict(zip(a.labels + b.labels, a.shape + b.shape, strict=True))

    def axes_in(*owners: int) -> Axes:
        """Return the axes that just these tensors have, in the order of the largest of them."""
        largest = max(owners, key=lambda owner: tensors[owner].size)
        axes = []
        for label, extent in extents.items():
            if tuple(n for n, tensor in enumerate(tensors) if label in tensor.labels) == owners:
                strides = tuple(tensor.stride(label) if label in tensor.labels else 0 for tensor in tensors)
                axes.append(Axis(extent, strides))
        axes.sort(key=lambda axis: abs(axis.strides[largest]))
        return merge(axes, owners)

    batch = axes_in(A, B, C)
    rows = _with_contiguous_first(axes_in(A, C), A)
    column_pieces = _interleave(axes_in(B, C), inner=C, outer=B)
    term_pieces = _interleave(axes_in(A, B), inner=A, outer=B)
    products = []
    for columns, (number, terms) in itertools.product(column_pieces, enumerate(term_pieces)):
        starts = tuple(map(sum, zip(columns.starts, terms.starts, strict=True)))
        products.append(Product(batch, rows, columns.axes, terms.axes, starts, continues_sum=number > 0))
    return products


def merge(axes: Sequence[Axis], tensors: Sequence[int]) -> Axes:
    """Drop the axes of extent 1, and join the neighbours that have one stride in each of these tensors."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and all(axis.strides[n] == merged[-1].strides[n] * merged[-1].extent for n in tensors):
            merged[-1] = merged[-1]._replace(extent=merged[-1].extent * axis.extent)
        elif axis.extent > 1:
            merged.append(axis)
    return tuple(merged)


def _with_contiguous_first(axes: Axes, tensor: int) -> Axes:
    return tuple(sorted(axes, key=lambda axis: axis.strides[tensor] != 1))


def _interleave(axes: Axes, inner: int, outer: int) -> list[_Piece]:
    """Order axes so that a block has whole cache lines of two tensors: first the contiguous axis of each.

    If the two differ, a long one of `inner` is split, and the one of `outer` goes between its parts.
    """
    axes = _with_contiguous_first(_with_contiguous_first(axes, outer), inner)
    differ = len(axes) > 1 and axes[0].strides[inner] == 1 and axes[1].strides[outer] == 1
    if not differ or axes[0].extent < 2 * SPLIT:
        return [_Piece(axes)]
    first, second, *others = axes
    passes, remainder = divmod(first.extent, SPLIT)
    between_passes = Axis(passes, tuple(SPLIT * stride for stride in first.strides))
    pieces = [_Piece((Axis(SPLIT, first.strides), second, between_passes, *others))]
    if remainder:
        starts = tuple(passes * stride for stride in between_passes.strides)
        pieces.append(_Piece((Axis(remainder, first.strides), second, *others), starts))
    return pieces
