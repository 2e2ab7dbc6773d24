"""The kernel of a sparse product's Op, whose first index runs over the groups."""

import math
from dataclasses import dataclass

from daskmap.kernels.arithmetic import sum_along
from daskmap.kernels.arrays import namespace_of, on_gpu, permute
from daskmap.kernels.sparse import multiply
from daskmap.kernels.sparse.choice import Method
from daskmap.kernels.sparse.tile import BLOCK, Operand, Tile
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import as_contiguous, copy, reshape_tile
from daskmap.program.access import Axes
from daskmap.program.box import Box, Shape, shape_of
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class Reading:
    axes: Axes
    """The tile's axes, in the order of rows and then those of the result."""
    gathered: int | None
    """Over how many axes the rows run, if a tile of positions follows."""


@dataclass(frozen=True, slots=True)
class SparseProduct:
    """Its tiles are the groups' ends; the entries' rows, for the coordinate kernel; and the operands."""

    methods: tuple[Method, Method]
    """On a CPU and on a GPU."""
    readings: tuple[Reading, ...]
    dtype: DType
    has_empty: bool
    summed: tuple[int, ...]
    """Dense axes, counted from 0."""

    def __call__(self, box: Box, ends: Array, *tiles: Array) -> Array:
        rest, operands = iter(tiles), []
        rows = as_contiguous(next(rest)) if Method.COORDINATE in self.methods else None
        for reading in self.readings:
            array = permute(next(rest), reading.axes)
            if reading.gathered is None:
                operands.append(Operand(array))
            else:
                count, block = math.prod(array.shape[: reading.gathered]), array.shape[reading.gathered :]
                operands.append(Operand(reshape_tile(array, (count, *block)), as_contiguous(next(rest))))
        array, positions = operands[0]
        entries = len(array if positions is None else positions)
        tile = Tile(entries, as_contiguous(ends), rows, box[0].start, self.has_empty)
        if self.summed:
            return self._summed(tile, operands, shape_of(box[1 : array.ndim]))
        return multiply(self.methods[on_gpu(ends)], tile, operands, self.dtype)

    def _summed(self, tile: Tile, operands: list[Operand], block: Shape) -> Array:
        """A few groups at a time, since the terms of all would be many times the size of the result."""
        gpu, xp = on_gpu(tile.ends), namespace_of(tile.ends)
        kept = (extent for n, extent in enumerate(block) if n not in self.summed)
        out, summed = xp.zeros((len(tile.ends), *kept), self.dtype), tuple(1 + n for n in self.summed)
        operands = [each._replace(array=as_contiguous(each.array, self.dtype)) for each in operands]
        ends, step, start = to_device(tile.ends, gpu=False), max(BLOCK[gpu] // max(math.prod(block), 1), 1), 0
        for first in range(0, len(out), step):
            own = slice(first, first + step)
            run = slice(start, start := int(ends[own][-1] - ends[-1]) + tile.entries)
            rows = None if tile.rows is None else tile.rows[run]
            part = Tile(run.stop - run.start, tile.ends[own], rows, tile.first_row + first, tile.has_empty)
            given = [Operand(array[run]) if at is None else Operand(array, at[run]) for array, at in operands]
            copy(sum_along(multiply(self.methods[gpu], part, given, self.dtype), summed, self.dtype), out[own])
        return out
