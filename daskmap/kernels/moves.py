"""Kernels that only move elements."""

from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arrays import aligned_empty, namespace_of, on_gpu, permute
from daskmap.kernels.transpose import contiguous, copy, reshape_tile
from daskmap.program.access import Axes
from daskmap.program.box import Box, shape_of
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class Move:
    """Gives the gathered tile the shape of the box, after transposing it or reversing some axes."""

    flipped: tuple[int, ...] = ()
    axes: Axes | None = None

    def __call__(self, box: Box, tile: Array) -> Array:
        if not all(box):
            return namespace_of(tile).empty(shape_of(box), tile.dtype)
        if self.axes is not None:
            tile = permute(tile, self.axes)
        if self.flipped:
            tile = contiguous(tile[tuple(slice(None, None, -1 if a in self.flipped else 1) for a in range(tile.ndim))])
        return reshape_tile(tile, shape_of(box))


@dataclass(frozen=True, slots=True)
class Join:
    axis: int
    operands: tuple[Axes, ...]
    dtype: DType

    def __call__(self, box: Box, *tiles: Array) -> Array:
        parts = list(map(permute, tiles, self.operands))
        if not on_gpu(parts[0]):
            return np.concatenate(parts, self.axis, dtype=self.dtype, casting="unsafe")
        joined, start = aligned_empty(shape_of(box), self.dtype, gpu=True), 0
        for part in parts:
            stop = start + part.shape[self.axis]
            copy(part, joined[(*[slice(None)] * self.axis, slice(start, stop))])
            start = stop
        return joined
