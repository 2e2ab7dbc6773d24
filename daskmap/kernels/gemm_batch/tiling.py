"""The tiling engine of Li et al.: a shape of tile for each product, chosen for the launch as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskmap.program.items import Ints, running_total


class TileShape(NamedTuple):
    rows: int
    columns: int


SHAPES = tuple(map(TileShape, (16, 32, 64, 128, 64, 128), (16, 32, 64, 64, 128, 128)))
THREAD_COUNTS = (128, 256)
PRODUCT, TOP, LEFT, SHAPE = range(4)
"""The columns of a table of tiles."""

Tiles = NDArray[np.int32]

_EXTENTS = np.array(SHAPES)
_SLACK = 1.6
"""A shape suits a product if it covers at most this much more than the smallest shape would."""


@dataclass(frozen=True, slots=True)
class Schedule:
    tiles: Tiles
    starts: Tiles
    """Where each group's tiles start, and the last group's end. A group is the work of one block, or one thread."""

    @property
    def groups(self) -> int:
        return len(self.starts) - 1


def cover(products: Ints, m: Ints, n: Ints, shapes: Ints) -> Tiles:
    """The tiles of these products, which have these extents, none 0, and these shapes of tile."""
    rows, columns = _EXTENTS.T.take(shapes, axis=1)
    firsts = np.zeros((len(products), 4), np.int32)
    firsts[:, PRODUCT], firsts[:, SHAPE] = products, shapes
    if ((m <= rows) & (n <= columns)).all():
        return firsts
    across = -(-n // columns)
    counts = -(-m // rows) * across
    own = np.repeat(np.arange(len(counts)), counts)
    down, along = np.divmod(np.arange(len(own)) - running_total(counts)[own], across[own])
    tiles = firsts[own]
    tiles[:, TOP], tiles[:, LEFT] = down * rows[own], along * columns[own]
    return tiles


def grown(m: Ints, n: Ints, shapes: Sequence[int], fewest_tiles: float) -> tuple[Ints, bool]:
    """Each product starts at the smallest shape, and all grow together while there are tiles enough.

    Gives each product's shape, and whether they grew to the end.
    """

    def tiles(shape: int) -> Ints:
        return -(-m // SHAPES[shape].rows) * -(-n // SHAPES[shape].columns)

    chosen, counts = np.zeros(len(m), np.int64), tiles(0)
    most_area = _SLACK * counts * _EXTENTS[0].prod()
    for shape in shapes:
        suits = tiles(shape) * _EXTENTS[shape].prod() <= most_area
        fewer = np.where(suits, tiles(shape), counts)
        if fewer.sum() < fewest_tiles:
            return chosen, False
        chosen, counts = np.where(suits, shape, chosen), fewer
    return chosen, True
