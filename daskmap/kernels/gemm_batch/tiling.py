"""Chooses a shape of tile for each product, with the whole launch in view: the tiling engine of Li et al.

Unlike in the paper, a tile may be larger than its matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskmap.program.items import Ints, running_total


class TileShape(NamedTuple):
    """The extents of the part of a result that one block or thread makes at a time."""

    rows: int
    columns: int


SHAPES = (
    TileShape(16, 16),
    TileShape(32, 32),
    TileShape(64, 64),
    TileShape(128, 64),
    TileShape(64, 128),
    TileShape(128, 128),
)
"""The shapes of tile, smallest first. Tables and policies refer to one by its position here."""
THREAD_COUNTS = (128, 256)
"""The sizes that a GPU's block may have, in the order in which they are tried."""

Tiles = NDArray[np.int32]
PRODUCT, TOP, LEFT, SHAPE = range(4)
"""The columns of a table of tiles: the number of a tile's product, its first row and column, and its shape."""

_EXTENTS = np.array(SHAPES)
_MAX_PADDING = 1.6
"""A shape suits a product if its tiles cover at most this many times the area that the smallest shape's would."""


@dataclass(frozen=True, slots=True)
class TileSchedule:
    """A table of tiles, cut into groups. A group is the work of one block on a GPU, or of one thread on a CPU."""

    tiles: Tiles
    starts: NDArray[np.int32]
    """Where each group's tiles start, and where the last group's end."""

    @property
    def groups(self) -> int:
        return len(self.starts) - 1


def cover(products: Ints, m: Ints, n: Ints, shapes: Ints) -> Tiles:
    """Return the tiles that cover these products, given each one's extents, which are not 0, and its shape of tile."""
    rows, columns = _EXTENTS.T.take(shapes, axis=1)
    first_tiles = np.zeros((len(products), 4), np.int32)
    first_tiles[:, PRODUCT] = products
    first_tiles[:, SHAPE] = shapes
    if ((m <= rows) & (n <= columns)).all():
        return first_tiles
    tiles_across = -(-n // columns)
    counts = -(-m // rows) * tiles_across
    owners = np.repeat(np.arange(len(counts)), counts)
    number_in_product = np.arange(len(owners)) - running_total(counts)[owners]
    tile_row, tile_column = np.divmod(number_in_product, tiles_across[owners])
    tiles = first_tiles[owners]
    tiles[:, TOP] = tile_row * rows[owners]
    tiles[:, LEFT] = tile_column * columns[owners]
    return tiles


def choose_shapes(m: Ints, n: Ints, allowed: Sequence[int], min_tiles: float) -> tuple[Ints, bool]:
    """Return each product's shape of tile, and whether there were still enough tiles at the last allowed shape.

    Each product starts at the smallest shape, and all grow together while that leaves at least `min_tiles`.
    """

    def count_tiles(shape: int) -> Ints:
        return -(-m // SHAPES[shape].rows) * -(-n // SHAPES[shape].columns)

    chosen = np.zeros(len(m), np.int64)
    counts = count_tiles(0)
    max_area = _MAX_PADDING * counts * _EXTENTS[0].prod()
    for shape in allowed:
        counts_at_shape = count_tiles(shape)
        is_suitable = counts_at_shape * _EXTENTS[shape].prod() <= max_area
        counts = np.where(is_suitable, counts_at_shape, counts)
        if counts.sum() < min_tiles:
            return chosen, False
        chosen = np.where(is_suitable, shape, chosen)
    return chosen, True
