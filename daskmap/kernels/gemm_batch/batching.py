"""The batching engine of Li et al.: one block takes several tiles whose sums are short."""

from collections.abc import Callable

import numpy as np

from daskmap.kernels.gemm_batch.tiling import PRODUCT, Schedule, Tiles
from daskmap.program.items import Ints, running_total

DEPTH = 256
"""Terms of a block's sums, together, that repay starting it."""

Heuristic = Callable[[Tiles, Ints, int], Schedule]
"""Takes the tiles, each product's k, and the fewest blocks that keep the GPU busy."""


def singly(tiles: Tiles, k: Ints, fewest: int) -> Schedule:
    return _grouped(tiles, np.arange(len(tiles)))


def by_threshold(tiles: Tiles, k: Ints, fewest: int) -> Schedule:
    """A block takes tiles until their k sum to the threshold, which is lower if blocks would be too few."""
    totals = running_total(k[tiles[:, PRODUCT]].clip(1))
    return _grouped(tiles, totals[:-1] // np.clip(totals[-1] // fewest, 1, DEPTH))


def in_pairs(tiles: Tiles, k: Ints, fewest: int) -> Schedule:
    """The paper's binary batching: the shortest k goes with the longest, and so on inwards."""
    depths = k[tiles[:, PRODUCT]]
    order = np.argsort(-depths, kind="stable")
    pairs = min(len(tiles) // 2, max(len(tiles) - fewest, 0), int((depths < DEPTH).sum()))
    blocks = np.concatenate([np.arange(len(tiles) - pairs), np.arange(pairs)[::-1]])
    by_block = np.argsort(blocks, kind="stable")
    return _grouped(tiles[order[by_block]], blocks[by_block])


def _grouped(tiles: Tiles, blocks: Ints) -> Schedule:
    return Schedule(tiles, np.flatnonzero(np.diff(blocks, prepend=-1, append=-1)).astype(np.int32))
