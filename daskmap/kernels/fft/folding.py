"""Kernels between one long axis and the rows of a matrix."""

from dataclasses import dataclass

from daskmap.kernels.arrays import aligned_empty, on_gpu
from daskmap.kernels.formula import fill
from daskmap.kernels.transpose import copy, reshape_tile
from daskmap.program.box import Box, shape_of
from daskmap.program.op import Array
from daskmap.program.row_spans import RowsAround


@dataclass(frozen=True, slots=True)
class Fold:
    """Makes rows of an axis. Zeros fill what the axis is too short for."""

    axis: int

    def __call__(self, box: Box, tile: Array) -> Array:
        shape = shape_of(box)
        given = tile.shape[self.axis]
        wanted = shape[self.axis] * shape[self.axis + 1]
        if given == wanted:
            return reshape_tile(tile, shape)
        leading_axes = (slice(None),) * self.axis
        padded = aligned_empty((*shape[: self.axis], wanted, *shape[self.axis + 2 :]), tile.dtype, on_gpu(tile))
        copy(tile, padded[(*leading_axes, slice(given))])
        fill(padded[(*leading_axes, slice(given, None))], 0)
        return padded.reshape(shape)


@dataclass(frozen=True, slots=True)
class Unfold:
    """Of whole rows that lie end to end, gives the elements that the box has."""

    rows: RowsAround

    def __call__(self, box: Box, tile: Array) -> Array:
        wanted = box[self.rows.index]
        start = wanted.start - self.rows.reach(wanted).start
        return tile[(*[slice(None)] * self.rows.index, slice(start, start + len(wanted)))]
