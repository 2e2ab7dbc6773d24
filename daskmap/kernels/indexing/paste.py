"""The kernel of assignments to slices."""

from dataclasses import dataclass

from daskmap.kernels.arrays import aligned_empty, on_gpu, permute
from daskmap.kernels.transpose import copy
from daskmap.program.access import Axes
from daskmap.program.box import Box, clip_range, relative_slices, shape_of
from daskmap.program.op import Array


@dataclass(frozen=True, slots=True)
class Paste:
    """Writes each tile, broadcast, to its region of the result. Later ones lie on top, and they leave no gap."""

    regions: tuple[Box, ...]
    operands: tuple[Axes, ...]
    """For each tile, its axes in the order of the result's, as `permute` takes them."""

    def __call__(self, box: Box, *tiles: Array) -> Array:
        pasted = aligned_empty(shape_of(box), tiles[0].dtype, on_gpu(tiles[0]))
        for tile, region, axes in zip(tiles, self.regions, self.operands, strict=True):
            part = tuple(clip_range(axis, held.start, held.stop) for axis, held in zip(region, box, strict=True))
            if all(part):
                copy(permute(tile, axes), pasted[(*relative_slices(part, box), ...)])
        return pasted
