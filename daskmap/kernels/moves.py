"""Kernels that only move elements, which NumPy and CuPy do in a call or two."""

from dataclasses import dataclass

from daskmap.kernels.arrays import arranged, namespace_of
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
            tile = arranged(tile, self.axes)
        if self.flipped:
            tile = namespace_of(tile).flip(tile, self.flipped).copy()
        return tile.reshape(shape_of(box))


@dataclass(frozen=True, slots=True)
class Join:
    axis: int
    operands: tuple[Axes, ...]
    dtype: DType

    def __call__(self, box: Box, *tiles: Array) -> Array:
        parts = list(map(arranged, tiles, self.operands))
        return namespace_of(*tiles).concatenate(parts, self.axis, dtype=self.dtype, casting="unsafe")
