"""The kernel of a sparse product's Op, whose first index runs over the groups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from daskmap.kernels.arithmetic import sum_along
from daskmap.kernels.arrays import namespace_of, on_gpu, permute
from daskmap.kernels.sparse import multiply
from daskmap.kernels.sparse.choice import Method
from daskmap.kernels.sparse.tile import MAX_TERM_ELEMENTS, Operand, SparseTile
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import as_contiguous, copy, reshape_tile
from daskmap.program.access import Axes
from daskmap.program.box import Box, Shape, shape_of
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class OperandRows:
    """How the tiles of one factor become an Operand."""

    axes: Axes
    """The tile's axes: first those over which its rows run, and then one for each dense axis of the product."""
    row_axes: int | None
    """Over how many axes the rows run, if a tile of positions follows. It is None if each entry has its own row."""

    def take_operand(self, tiles: Iterator[Array]) -> Operand:
        """Take the factor from the tiles, and its positions too if it has any."""
        array = permute(next(tiles), self.axes)
        if self.row_axes is None:
            return Operand(array)
        rows = math.prod(array.shape[: self.row_axes])
        array = reshape_tile(array, (rows, *array.shape[self.row_axes :]))
        return Operand(array, positions=as_contiguous(next(tiles)))


@dataclass(frozen=True, slots=True)
class SparseProduct:
    """Computes the rows of a sparse product for some neighbouring groups.

    Its tiles are the groups' ends; the entries' rows, if either method is the coordinate kernel; and the factors.
    """

    methods: tuple[Method, Method]
    """The method on a CPU, and that on a GPU."""
    readings: tuple[OperandRows, ...]
    dtype: DType
    has_empty: bool
    """Whether any group has no entries."""
    summed: tuple[int, ...]
    """The dense axes that are summed over, counted from 0."""

    def __call__(self, box: Box, ends: Array, *tiles: Array) -> Array:
        remaining = iter(tiles)
        rows = as_contiguous(next(remaining)) if Method.COORDINATE in self.methods else None
        operands = [reading.take_operand(remaining) for reading in self.readings]
        first = operands[0]
        entries = len(first.array if first.positions is None else first.positions)
        tile = SparseTile(entries, as_contiguous(ends), rows, first_row=box[0].start, has_empty=self.has_empty)
        if self.summed:
            row_shape = shape_of(box[1 : first.array.ndim])
            return self._multiply_and_sum(tile, operands, row_shape)
        return multiply(self.methods[on_gpu(ends)], tile, operands, self.dtype)

    def _multiply_and_sum(self, tile: SparseTile, operands: list[Operand], row_shape: Shape) -> Array:
        """Take a few groups at a time, since the terms of all would be many times the size of the result."""
        gpu = on_gpu(tile.ends)
        method = self.methods[gpu]
        kept_shape = [extent for axis, extent in enumerate(row_shape) if axis not in self.summed]
        summed_axes = tuple(1 + axis for axis in self.summed)
        out = namespace_of(tile.ends).zeros((len(tile.ends), *kept_shape), self.dtype)
        operands = [each._replace(array=as_contiguous(each.array, self.dtype)) for each in operands]

        ends = to_device(tile.ends, gpu=False)
        row_elements = max(math.prod(row_shape), 1)
        groups_at_once = max(MAX_TERM_ELEMENTS[gpu] // row_elements, 1)
        start = 0
        for first_group in range(0, len(out), groups_at_once):
            groups = slice(first_group, first_group + groups_at_once)
            stop = int(ends[groups][-1] - ends[-1]) + tile.entries
            part = SparseTile(
                entries=stop - start,
                ends=tile.ends[groups],
                rows=None if tile.rows is None else tile.rows[start:stop],
                first_row=tile.first_row + first_group,
                has_empty=tile.has_empty,
            )
            factors = [each.slice_entries(start, stop) for each in operands]
            terms = multiply(method, part, factors, self.dtype)
            copy(sum_along(terms, summed_axes, self.dtype), out[groups])
            del terms  # Or they would still be held while the next are made.
            start = stop
        return out
