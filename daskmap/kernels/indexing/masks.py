"""The kernels that count a mask's true elements, find them, and read a tile there."""

from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arrays import namespace_of, permute
from daskmap.kernels.indexing.gather import take_rows
from daskmap.kernels.indexing.positions import POSITION
from daskmap.kernels.transfer import to_device
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box, Shape, row_major_strides
from daskmap.program.index_spans import Selected
from daskmap.program.op import Array


@dataclass(frozen=True, slots=True)
class CountInBlocks:
    """Counts a mask's true elements in each block of its row-major order. The Op's last index is the block."""

    shape: Shape
    block_length: int

    def __call__(self, box: Box, mask: Array) -> Array:
        xp = namespace_of(mask)
        *held, blocks = box
        edges = xp.arange(blocks.start, blocks.stop + 1) * self.block_length
        # So many of the tile's elements come before each edge. Only whole rows do, past an axis on which it is outside.
        before = xp.zeros(len(edges), POSITION)
        is_inside = xp.ones(len(edges), bool)
        for axis, stride, tile_stride in zip(
            held, row_major_strides(self.shape), row_major_strides(mask.shape), strict=True
        ):
            offsets = edges // stride - axis.start
            edges = edges % stride
            before += is_inside * xp.minimum(xp.maximum(offsets, 0), len(axis)) * tile_stride
            is_inside &= (offsets >= 0) & (offsets < len(axis))
        totals = xp.searchsorted(xp.flatnonzero(mask), before)
        return totals[1:] - totals[:-1]


@dataclass(frozen=True, slots=True)
class FindTrue:
    """Gives the row-major positions of a mask's true elements. Its second tile has the counts of this run."""

    span: Selected

    def __call__(self, box: Box, mask: Array, counts: Array) -> Array:
        wanted = box[0]
        offsets = self.span.counts.offsets
        if not np.array_equal(to_device(counts, gpu=False), np.diff(offsets)):
            raise ValueError(
                "a mask has other true elements than when they were counted for a Tensor's shape. "
                "Persist the mask before you index by it, or leave its inputs unchanged until the result is computed."
            )
        start, _ = self.span.run(wanted.start, wanted.stop)
        skipped = wanted.start - int(offsets[start // self.span.block_length])
        return namespace_of(mask).flatnonzero(mask)[skipped : skipped + len(wanted)] + int(start)


@dataclass(frozen=True, slots=True)
class Compress:
    """Gives a tile's elements at the positions that `FindTrue` has found."""

    span: Selected
    source: Axes
    """The Op's index along each axis of the first tile."""

    def __call__(self, box: Box, tile: Array, positions: Array) -> Array:
        index = self.span.index
        start, _ = self.span.run(box[index].start, box[index].stop)
        order = (index, *(each for each in range(len(box)) if each != index))
        rows = take_rows(permute(tile, axes_with(order, self.source)), positions - int(start))
        return permute(rows, axes_with(range(len(box)), order))
