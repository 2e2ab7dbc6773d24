"""Cuts the classes of a product into cells that fit the cache, and covers the wanted blocks of each with rectangles.

Rows, columns and inner blocks are each dealt into *panels*. A *cell* is a panel of rows times a panel of columns,
summed over one inner panel.
"""

from typing import NamedTuple

import numpy as np

from daskmap.program.items import Ints, running_total
from daskmap.program.symmetry.tables import expand, run_starts

CACHED_ELEMENTS = 1 << 17
"""A matrix of so many elements is still in a core's own cache when it is read again."""
_MOST_ELEMENTS = 1 << 22
_ELEMENTS_PER_REUSE = 1 << 12
"""A matrix whose elements each take part in many multiply-adds may be larger, since the cache then matters less."""


class Panels(NamedTuple):
    """The blocks along one side of all classes, dealt into panels."""

    of_block: Ints
    """The panel of each block."""
    offsets: Ints
    """Where each block starts within its panel."""
    sizes: Ints
    """The length of each block."""
    firsts: Ints
    """The first block of each panel, and the end of the last."""
    lengths: Ints

    @classmethod
    def deal(cls, classes: Ints, sizes: Ints, wanted_lengths: Ints) -> "Panels":
        """Deal blocks that are in order of class. The panels of each class get about its wanted length."""
        starts = running_total(sizes)
        start_in_class = starts[:-1] - starts[np.searchsorted(classes, classes)]
        firsts = run_starts(classes, (start_in_class + sizes // 2) // wanted_lengths[classes])
        of_block, _ = expand(np.diff(firsts))
        return cls(of_block, starts[:-1] - starts[firsts[of_block]], sizes, firsts, np.diff(starts[firsts]))

    def length_of(self, first: Ints, last: Ints) -> Ints:
        """Return the length from the start of one block to the end of another of its panel."""
        return self.offsets[last] + self.sizes[last] - self.offsets[first]


def panel_lengths(sides: Ints, copies: Ints, room: Ints) -> Ints:
    """Return the lengths of the panels of each class, by halving the longer side of any matrix that is too large.

    `sides` has a row each for the rows, the columns and the inner blocks. A cell has so many `copies`, one for each
    element of the batch. `room` limits the three matrices, each of which is known by the side that it lacks.
    """
    lengths = np.maximum(sides, 1)
    classes = np.arange(sides.shape[1])
    while True:
        before = lengths.copy()
        for lacking, own in enumerate(([1, 2], [0, 2], [0, 1])):
            limit = np.clip(_ELEMENTS_PER_REUSE * lengths[lacking], CACHED_ELEMENTS, _MOST_ELEMENTS)
            is_too_large = copies * lengths[own].prod(axis=0) > np.minimum(limit, room[lacking])
            longer = np.take(own, lengths[own].argmax(axis=0))[is_too_large], classes[is_too_large]
            lengths[longer] = -(-lengths[longer] // 2)
        if (lengths == before).all():
            return lengths


def order_by_pattern(classes: Ints, own: Ints, other: Ints) -> tuple[Ints, Ints]:
    """Number the rows, or the columns, of the wanted blocks, so that those of a class with one pattern lie together.

    `own` and `other` name each block's place along this side and along the other. It returns a block of each row, and
    the row of each block.
    """
    order = np.lexsort((other, own, classes))
    bounds = run_starts(classes[order], own[order])
    counts = np.diff(bounds)
    # Rows with equal checksums but other patterns would only make the rectangles smaller.
    checksums = np.add.reduceat(np.sqrt(other[order] + 0.5), bounds[:-1])
    firsts = order[bounds[:-1]]
    by_pattern = np.lexsort((checksums, -counts, classes[firsts]))
    numbers = np.empty(len(order), np.int64)
    numbers[order] = np.repeat(np.argsort(by_pattern), counts)
    return firsts[by_pattern], numbers


class Rectangles(NamedTuple):
    """Rectangles that cover just the wanted blocks. None crosses the edge of a panel."""

    of_block: Ints
    top: Ints
    bottom: Ints
    left: Ints
    right: Ints
    """The first and the last row and column of each."""

    @classmethod
    def cover(cls, rows: Ints, columns: Ints, row_panels: Panels, column_panels: Panels) -> "Rectangles":
        """Join neighbours within each row into strips, and then equal strips of neighbouring rows."""
        count = np.arange(len(rows))
        order = np.lexsort((columns, rows))
        rows, columns = rows[order], columns[order]
        strips = run_starts(rows, column_panels.of_block[columns], columns - count)
        row, left, right = rows[strips[:-1]], columns[strips[:-1]], columns[strips[1:] - 1]

        stacking = np.lexsort((row, right, left))
        row, left, right = row[stacking], left[stacking], right[stacking]
        stacks = run_starts(left, right, row_panels.of_block[row], row - count[: len(row)])
        of_strip = np.empty(len(row), np.int64)
        of_strip[stacking], _ = expand(np.diff(stacks))
        of_block = np.empty(len(rows), np.int64)
        of_block[order] = np.repeat(of_strip, np.diff(strips))
        return cls(of_block, row[stacks[:-1]], row[stacks[1:] - 1], left[stacks[:-1]], right[stacks[:-1]])
