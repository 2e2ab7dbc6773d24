"""Multiplies each stored block by the number of times that it counts in a sum of all elements."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from daskmap.kernels.arrays import aligned_empty, on_gpu
from daskmap.kernels.symmetry.copies import BlockCopies, Strided
from daskmap.kernels.symmetry.schedules import cached
from daskmap.kernels.symmetry.tiles import blocks_touched
from daskmap.kernels.transpose import as_contiguous
from daskmap.program.box import Box, shape_of
from daskmap.program.items import Ints
from daskmap.program.op import Array, DType
from daskmap.program.symmetry.structure import BlockStructure


@dataclass(frozen=True)
class Weigh:
    structure: BlockStructure
    dtype: DType
    """The `copying_dtype` of the result."""

    def __call__(self, box: Box, tile: Array) -> Array:
        gpu = on_gpu(tile)
        weighted = aligned_empty(tile.shape, self.dtype, gpu)
        if tile.size:
            cached(_list_copies, self.structure, box, gpu=gpu)(as_contiguous(tile, self.dtype), weighted)
        return weighted


@lru_cache(maxsize=64)
def block_weights(structure: BlockStructure) -> Ints:
    """Return, for each stored block, the sum of the signs of the blocks that it stands for."""
    blocks = structure.blocks
    signs = np.array([each.sign for each in structure.group])[blocks.permutations]
    return np.bincount(blocks.homes, signs, len(blocks.stored)).astype(np.int64)


def _list_copies(structure: BlockStructure, box: Box, gpu: bool) -> BlockCopies:
    blocks = blocks_touched(structure, box[-1])
    flat = box[-1]
    bounds = structure.blocks.offsets[blocks.start : blocks.stop + 1].clip(flat.start, flat.stop) - flat.start
    extents = np.column_stack([np.full(len(blocks), math.prod(shape_of(box[:-1]))), np.diff(bounds)])
    places = Strided(bounds[:-1], np.tile([len(flat), 1], (len(blocks), 1)))
    return BlockCopies(extents, places, places, block_weights(structure)[blocks.start : blocks.stop], gpu)
