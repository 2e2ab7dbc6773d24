"""Groups tiles for a GPU, so that one block takes several whose sums are short: the batching engine of Li et al."""

from collections.abc import Callable

import numpy as np

from daskmap.kernels.gemm_batch.tiling import PRODUCT, Tiles, TileSchedule
from daskmap.program.items import Ints, running_total

_ENOUGH_TERMS = 256
"""A block repays its start if the k of its tiles add up to this."""

Heuristic = Callable[[Tiles, Ints, int], TileSchedule]
"""Takes the tiles, each product's k, and the fewest blocks that keep the GPU busy."""


def group_singly(tiles: Tiles, k: Ints, min_blocks: int) -> TileSchedule:
    """Give each tile a block of its own."""
    return _make_schedule(tiles, np.arange(len(tiles)))


def group_by_threshold(tiles: Tiles, k: Ints, min_blocks: int) -> TileSchedule:
    """Give a block tiles until their k sum to a threshold, which is lowered if the blocks would be too few."""
    depths = k[tiles[:, PRODUCT]].clip(1)
    totals = running_total(depths)
    threshold = np.clip(totals[-1] // min_blocks, 1, _ENOUGH_TERMS)
    return _make_schedule(tiles, totals[:-1] // threshold)


def group_in_pairs(tiles: Tiles, k: Ints, min_blocks: int) -> TileSchedule:
    """Pair the tile of the shortest k with that of the longest, and so on inwards: the paper's binary batching."""
    depths = k[tiles[:, PRODUCT]]
    longest_first = np.argsort(-depths, kind="stable")
    spare_tiles = max(len(tiles) - min_blocks, 0)
    short_tiles = int((depths < _ENOUGH_TERMS).sum())
    pairs = min(len(tiles) // 2, spare_tiles, short_tiles)
    blocks = np.concatenate([np.arange(len(tiles) - pairs), np.arange(pairs)[::-1]])
    by_block = np.argsort(blocks, kind="stable")
    return _make_schedule(tiles[longest_first[by_block]], blocks[by_block])


def _make_schedule(tiles: Tiles, blocks: Ints) -> TileSchedule:
    """Return the schedule in which each tile goes to its entry in `blocks`, which must be in order."""
    starts = np.flatnonzero(np.diff(blocks, prepend=-1, append=-1))
    return TileSchedule(tiles, starts.astype(np.int32))
