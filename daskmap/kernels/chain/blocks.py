"""Cuts a chain's box into blocks, and decides which of two mirror images is computed."""

import itertools
from collections.abc import Iterator, Sequence

from daskmap.kernels.chain.wiring import Wiring
from daskmap.program.access import Axes
from daskmap.program.box import Box, Shape, blocks
from daskmap.program.op import Array

ALIGNMENT = 16
"""A long block is a multiple of this along each index, so that each of its rows starts on a cache line."""
LEAST_ALIGNED_LENGTH = 8 * ALIGNMENT
_WHOLE = slice(None)


def parts_along(wiring: Wiring, box: Box, lengths: Shape) -> list[list[range]]:
    """Return the parts of the box along each sliced index, none longer than its entry in `lengths`.

    They are as even as can be. A mirrored pair is cut by a grid that all boxes share instead.
    """
    pair = wiring.mirror.pair if wiring.mirror else ()
    parts = []
    for index, (axis, length) in enumerate(zip(box, lengths, strict=True)):
        if index in pair:
            parts.append([part for (part,) in blocks((axis,), (length,))])
        else:
            parts.append(_even_parts(axis, length))
    return parts


def _even_parts(axis: range, length: int) -> list[range]:
    """Return the fewest parts that are no longer than this. If it allows, rows of blocks are whole cache lines."""
    count = -(-len(axis) // length)
    even_length = -(-len(axis) // count)
    aligned_length = -(-even_length // ALIGNMENT) * ALIGNMENT
    if LEAST_ALIGNED_LENGTH <= aligned_length <= length:
        return [axis[start : start + aligned_length] for start in range(0, len(axis), aligned_length)]
    cuts = [number * len(axis) // count for number in range(count + 1)]
    return [axis[start:stop] for start, stop in itertools.pairwise(cuts)]


def computed_blocks(wiring: Wiring, parts: list[list[range]]) -> Iterator[tuple[Box, bool]]:
    """Yield each block that is computed, and whether it stands for its mirror image too."""
    for block in itertools.product(*parts):
        if wiring.mirror is None:
            yield block, False
            continue
        row, column = (block[index].start // wiring.block[index] for index in wiring.mirror.pair)
        if row == column or is_computed(row, column):
            yield block, row != column


def is_computed(row: int, column: int) -> bool:
    """Return whether this cell of a symmetric matrix is computed, and not the one across the diagonal.

    They alternate like a chessboard's squares, so that every box has half of its own, which a triangle would not give.
    """
    return (row > column) == ((row + column) % 2 == 0)


def part_of(array: Array, indices: Axes, block: Sequence[range], starts: Sequence[int]) -> Array:
    """Return a block's part of an array that begins at these positions along the sliced indices."""
    key = [
        _WHOLE if index is None else slice(block[index].start - starts[index], block[index].stop - starts[index])
        for index in indices
    ]
    return array[(*key, ...)]
