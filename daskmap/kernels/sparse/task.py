"""The kernel of a sparse product's Op, whose first index runs over the groups."""

import math
from dataclasses import dataclass

from daskmap.kernels.arrays import arranged, namespace_of, on_gpu
from daskmap.kernels.sparse import multiply
from daskmap.kernels.sparse.choice import Method
from daskmap.kernels.sparse.tile import Operand, Tile
from daskmap.program.access import Axes
from daskmap.program.box import Box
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

    def __call__(self, box: Box, ends: Array, *tiles: Array) -> Array:
        contiguous, rest, operands = namespace_of(ends).ascontiguousarray, iter(tiles), []
        rows = contiguous(next(rest)) if Method.COORDINATE in self.methods else None
        for reading in self.readings:
            array = arranged(next(rest), reading.axes)
            if reading.gathered is None:
                operands.append(Operand(array))
            else:
                count, block = math.prod(array.shape[: reading.gathered]), array.shape[reading.gathered :]
                operands.append(Operand(array.reshape(count, *block), contiguous(next(rest))))
        array, positions = operands[0]
        tile = Tile(
            len(array if positions is None else positions), contiguous(ends), rows, box[0].start, self.has_empty
        )
        return multiply(self.methods[on_gpu(ends)], tile, operands, self.dtype)
