"""Cuts a chain's box into blocks, and decides which of two mirror images is computed."""

import itertools
from collections.abc import Iterator

from daskmap.kernels.chain.wiring import Wiring
from daskmap.program.box import Box, Shape, blocks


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
            count = -(-len(axis) // length)
            cuts = [axis.start + number * len(axis) // count for number in range(count + 1)]
            parts.append(list(itertools.starmap(range, itertools.pairwise(cuts))))
    return parts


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
