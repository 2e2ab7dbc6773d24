"""Builds a tile on the GPU from blocks, so that the host never holds all of it.

Files and functions are read so. `random`, `zeros` and `full` are made on the GPU itself.
"""

from collections.abc import Iterable

from daskmap.kernels.arrays import aligned_empty
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import copy
from daskmap.program.box import Box, relative_slices, shape_of
from daskmap.program.op import Array, DType


def assemble_on_gpu(box: Box, dtype: DType, parts: Iterable[tuple[Box, Array]]) -> Array:
    """Return the tile for a box, from parts that cover it. Each part is dropped before the next is asked for."""
    tile = aligned_empty(shape_of(box), dtype, gpu=True)
    for block, elements in parts:
        copy(to_device(elements, gpu=True), tile[(*relative_slices(block, box), ...)])
        del elements
    return tile
