"""Makes a tile of a stored tensor from whole blocks, though its box may end within one."""

import math
from collections.abc import Callable

import numpy as np

from daskmap.kernels.arrays import aligned_empty, namespace
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.kernels.transpose import copy
from daskmap.program.box import Box, relative_slices, shape_of
from daskmap.program.op import Array, DType
from daskmap.program.symmetry.structure import BlockStructure

_MOST_COPIED_ELEMENTS = 1 << 22
"""A smaller tile is made in one piece with the blocks at its edges, and then cut out."""

AddBlocks = Callable[[Array, range, range], None]
"""Adds some stored blocks to an array. The last argument is the part of the last axis that this holds."""


def blocks_touched(structure: BlockStructure, flat: range) -> range:
    """Return the stored blocks that have any of this part of the last axis."""
    offsets = structure.blocks.offsets
    return range(int(np.searchsorted(offsets, flat.start, side="right")) - 1, int(np.searchsorted(offsets, flat.stop)))


def make_tile(structure: BlockStructure, box: Box, dtype: DType, gpu: bool, add_blocks: AddBlocks) -> Array:
    """Return the tile of a box, which starts with a range for each axis of the stored tensor."""
    *phases, flat = box[: len(structure.phased_axes) + 1]
    offsets = structure.blocks.offsets
    shape = shape_of((*phases, flat))

    def elements_of(blocks: range) -> range:
        return range(int(offsets[blocks.start]), int(offsets[blocks.stop]))

    def make(blocks: range, held: range) -> Array:
        array = aligned_empty((*shape[:-1], len(held)), dtype, gpu)
        flat_array = array.reshape(-1)
        parallel_for(lambda part: flat_array[part].fill(0), array.size, 1 if gpu else threads_for(array.size))
        if blocks:
            add_blocks(array, blocks, held)
        return array

    if not flat:
        return namespace(gpu).empty(shape, dtype)
    touched = blocks_touched(structure, flat)
    if elements_of(touched) == flat:
        return make(touched, flat)
    if math.prod(shape) <= _MOST_COPIED_ELEMENTS or len(touched) <= 2:
        tile = aligned_empty(shape, dtype, gpu)
        apart = [touched]
    else:
        tile = make(touched[1:-1], flat)
        apart = [touched[:1], touched[-1:]]
    for blocks in apart:
        held = elements_of(blocks)
        shared = range(max(held.start, flat.start), min(held.stop, flat.stop))
        (read,), (written,) = (relative_slices((shared,), (each,)) for each in (held, flat))
        copy(make(blocks, held)[..., read], tile[..., written])
    return tile
