"""The kernel that reads a tile at arrays of positions."""

import math
from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arrays import aligned_empty, on_gpu, permute
from daskmap.kernels.formula import evaluate, fill
from daskmap.kernels.indexing.positions import Lookup, Points, locate, neutral_element
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box
from daskmap.program.expr import BOOL, Expr, operand
from daskmap.program.op import Array

_LEAST_TAKES_FOR_A_COPY = 4
_MAX_COPIED_BYTES = 1 << 19
"""A table with gaps is copied together if each row is taken so often, and it is too small to count in a plan."""


@dataclass(frozen=True, slots=True)
class Gather:
    """Gives the elements at some positions. For a position that its tile lacks, it gives a zero that adds nothing."""

    source: Axes
    """The Op's index along each axis of the first tile. The other tiles hold the positions of the `lookups`."""
    lookups: tuple[Lookup, ...]

    def __call__(self, box: Box, tile: Array, *positions: Array) -> Array:
        points = locate(box, self.lookups, positions, self.source)
        addressed = tuple(points.coordinates)
        tile = permute(tile, axes_with((*addressed, *points.free), self.source))
        if len(addressed) == 1:
            gathered = take_rows(tile, *points.coordinates.values())
        else:
            gathered = tile[tuple(points.coordinates.values())]
        if points.is_inside is not None:
            _clear_outside(gathered, points)
        result_indices = range(len(box) - len(self.lookups))
        return permute(gathered, axes_with(result_indices, (*points.indices, *points.free)))


def take_rows(tile: Array, positions: Array) -> Array:
    """Return `tile[positions]`, for positions that are valid. It takes one pass, in the tile's own order."""
    if on_gpu(tile):
        return tile[positions]
    order = sorted(range(tile.ndim), key=lambda axis: -tile.strides[axis])
    stored = tile.transpose(order)
    if not stored.flags.c_contiguous:
        if positions.size < _LEAST_TAKES_FOR_A_COPY * len(tile) or tile.nbytes > _MAX_COPIED_BYTES:
            return tile[positions]  # `take` would copy all of the tile first.
        stored = np.ascontiguousarray(stored)
    axis = order.index(0)
    before, after = stored.shape[:axis], stored.shape[axis + 1 :]
    flat_positions = positions.reshape(-1)
    source = stored.reshape(math.prod(before), len(tile), math.prod(after))
    target = aligned_empty((len(source), positions.size, source.shape[2]), tile.dtype)

    # In its default mode, `take` writes to a buffer and then copies that.
    def take_some_positions(part: slice) -> None:
        source.take(flat_positions[part], axis=1, out=target[:, part], mode="clip")

    def take_from_some_slabs(part: slice) -> None:
        source[part].take(flat_positions, axis=1, out=target[part], mode="clip")

    if len(source) == 1:
        parallel_for(take_some_positions, positions.size, threads_for(target.size))
    else:
        parallel_for(take_from_some_slabs, len(source), threads_for(target.size))
    taken = target.reshape(*before, positions.size, *after).transpose(np.argsort(order))
    return taken.reshape(*positions.shape, *tile.shape[1:])


def _clear_outside(gathered: Array, points: Points) -> None:
    assert points.is_inside is not None
    dtype = gathered.dtype
    zero = neutral_element("add", dtype)
    if not on_gpu(gathered):
        gathered[np.broadcast_to(~points.is_inside, points.shape)] = zero
        return
    is_inside = points.is_inside[(..., *[None] * len(points.free))]
    zeros = aligned_empty((1,) * gathered.ndim, dtype, gpu=True)
    fill(zeros, zero)
    choice = Expr("where", dtype, (operand(0, BOOL), operand(1, dtype), operand(2, dtype)), (BOOL, dtype, dtype))
    evaluate(choice, gathered.shape, [is_inside, gathered, zeros], out=gathered)
