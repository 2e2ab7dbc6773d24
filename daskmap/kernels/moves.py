"""Kernels that only move elements."""

from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arrays import aligned_empty, namespace_of, on_gpu, permute
from daskmap.kernels.transpose import contiguous_copy, copy, reshape_tile
from daskmap.program.access import Axes
from daskmap.program.box import Box, shape_of
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class Move:
    """Gives the gathered tile the shape of the box, after transposing it or reversing some axes."""

    flipped: tuple[int, ...] = ()
    """The axes to reverse, numbered as they are after the transpose."""
    axes: Axes | None = None
    """The transpose, as `permute` takes it."""

    def __call__(self, box: Box, tile: Array) -> Array:
        if not all(box):
            return namespace_of(tile).empty(shape_of(box), tile.dtype)
        if self.axes is not None:
            tile = permute(tile, self.axes)
        if self.flipped:
            steps = [-1 if axis in self.flipped else 1 for axis in range(tile.ndim)]
            tile = contiguous_copy(tile[tuple(slice(None, None, step) for step in steps)])
        return reshape_tile(tile, shape_of(box))


@dataclass(frozen=True, slots=True)
class Join:
    """Concatenates tiles along an axis, and converts them to one dtype."""

    axis: int
    operands: tuple[Axes, ...]
    """For each tile, its axes in the order of the result's, as `permute` takes them."""
    dtype: DType

    def __call__(self, box: Box, *tiles: Array) -> Array:
        parts = list(map(permute, tiles, self.operands))
        if not on_gpu(parts[0]):
            return np.concatenate(parts, self.axis, dtype=self.dtype, casting="unsafe")
        joined = aligned_empty(shape_of(box), self.dtype, gpu=True)
        leading_axes = (slice(None),) * self.axis
        start = 0
        for part in parts:
            stop = start + part.shape[self.axis]
            copy(part, joined[(*leading_axes, slice(start, stop))])
            start = stop
        return joined
