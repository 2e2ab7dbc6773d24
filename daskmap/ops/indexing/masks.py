"""Masks that are tensors, whose count of true elements is part of a shape.

That count is computed at once, for each block of the mask. The blocks' counts then tell which part of the mask each
part of the result comes from, so each is read about once, however large it is.

The devices hold a byte for each element of the mask and 8 for each true one, or pass them through scratch storage.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from daskmap.kernels.indexing.masks import Compress, CountInBlocks, FindTrue
from daskmap.kernels.indexing.positions import POSITION
from daskmap.ops.indexing.constants import constant
from daskmap.ops.indexing.scatter import coordinate
from daskmap.ops.movement import materialise
from daskmap.program.access import Access
from daskmap.program.box import row_major_strides, whole
from daskmap.program.index_spans import Selected
from daskmap.program.items import Items, running_total
from daskmap.program.op import Array, Combine, Op, Role, Write, make_indices
from daskmap.program.spans import Affine, Span
from daskmap.program.values import OpResult, View, result

Fetch = Callable[[View], Array]
"""Computes a small tensor that a shape depends on."""

_BLOCKS_PER_ROOT = 0.5
"""A mask has this many blocks for each unit of the square root of its size. So a block and the counts are small."""
_MAX_BLOCKS = 4096
_FLOPS_PER_ELEMENT = 20.0
_COUNTING_WORKSPACE = 64
"""The bytes that it takes to find where a block starts in a tile."""


@dataclass(frozen=True, slots=True)
class TrueElements:
    """The true elements of a mask."""

    positions: View
    """Where each lies in the mask's row-major order."""
    span: Selected

    @property
    def coordinates(self) -> list[View]:
        """Where each lies along each axis of the mask."""
        shape = self.span.shape
        axes = zip(row_major_strides(shape), shape, strict=True)
        return [coordinate(self.positions, stride, extent, len(shape)) for stride, extent in axes]


def find_true(mask: View, fetch: Fetch) -> TrueElements:
    """Count the true elements of a boolean tensor of one or more axes now, and return them. They stay lazy."""
    mask = materialise(mask)
    size = math.prod(mask.shape)
    wanted_blocks = min(math.ceil(_BLOCKS_PER_ROOT * math.sqrt(size)), _MAX_BLOCKS)
    block_length = -(-size // wanted_blocks) if size else 1
    counts = _count_in_blocks(mask, block_length)
    offsets = running_total(fetch(counts) if size else np.zeros(0, POSITION))
    span = Selected(0, mask.shape, block_length, Items(offsets, offsets))
    total = int(offsets[-1])
    if not total:
        return TrueElements(constant(np.empty(0, POSITION)), span)
    op = Op(
        label="nonzero",
        indices=make_indices((total, *counts.shape), [Role.PARALLEL, Role.WHOLE]),
        reads=(Access((span,)), Access.along([1])),
        writes=(Write((0,), POSITION),),
        kernel=FindTrue(span),
        flops=_FLOPS_PER_ELEMENT * size / total / counts.shape[0],
        counted_flops=0,
        # The kernel finds all the true elements of its blocks, and the two at the ends may hold some beyond its box.
        workspace=(0, POSITION.itemsize * (2 + -(-2 * block_length // counts.shape[0])), POSITION.itemsize),
    )
    return TrueElements(result(op, mask.value, counts.value), span)


def find_known_true(mask: Array) -> TrueElements:
    """Return the true elements of a NumPy mask, as it is now. Counting them takes no run."""

    def count_here(counts: View) -> Array:
        assert isinstance(counts.value, OpResult)
        op = counts.value.op
        return op.kernel(whole(op.extents), mask)

    return find_true(constant(mask.copy()), count_here)


def _count_in_blocks(mask: View, block_length: int) -> View:
    rank = len(mask.shape)
    blocks = -(-math.prod(mask.shape) // block_length)
    op = Op(
        label="count",
        indices=make_indices((*mask.shape, blocks), [Role.REDUCED] * rank + [Role.WHOLE]),
        reads=(mask.access(range(rank)),),
        writes=(Write((rank,), POSITION),),
        kernel=CountInBlocks(mask.shape, block_length),
        combine=Combine("add"),
        flops=_FLOPS_PER_ELEMENT / max(blocks, 1),
        counted_flops=0,
        workspace=(1 + POSITION.itemsize, _COUNTING_WORKSPACE),
    )
    return result(op, mask.value)


def compress(view: View, found: TrueElements, axis: int) -> View:
    """Return the view's elements where a mask of its axes from this one on is true. One axis takes their place."""
    masked = range(axis, axis + found.span.rank)
    shape = (*view.shape[:axis], *found.positions.shape, *view.shape[masked.stop :])
    if not all(shape):
        return constant(np.empty(shape, view.dtype))
    first = view.axes[axis]
    if first is None or view.axes[axis : masked.stop] != tuple(range(first, first + len(masked))):
        view = materialise(view)
    span = replace(found.span, index=axis)
    spans: list[Span] = []
    for number in view.value_indices(range(len(view.shape))):
        if number == axis:
            spans.append(span)
        elif number is None or number < axis:
            spans.append(Affine(number))
        elif number not in masked:
            spans.append(Affine(number - len(masked) + 1))
    op = Op(
        label="compress",
        indices=make_indices(shape),
        reads=(Access(tuple(spans)), Access.along([axis])),
        writes=(Write(tuple(range(len(shape))), view.dtype),),
        kernel=Compress(span, tuple(each.indices[0] if each.indices else None for each in spans)),
        workspace=(0, POSITION.itemsize),
    )
    return result(op, view.value, found.positions.value)
