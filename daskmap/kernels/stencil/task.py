"""The kernel of a stencil's Op: one round's steps, on a tile with its halo."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from daskmap.kernels.arrays import on_gpu, permute
from daskmap.kernels.codegen.cpu import is_affordable
from daskmap.kernels.stencil import Sweep, reference
from daskmap.kernels.stencil.domain import Domain
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box, slices_of
from daskmap.program.op import Array
from daskmap.program.spans import Halo

WORTH_A_KERNEL = 1 << 24
"""Operations, of which each call of NumPy counts as `_CALL`. The choice never depends on what is cached."""
_CALL = 4000


@dataclass(frozen=True, slots=True)
class Round:
    domain: Domain
    steps: int
    """Of all rounds. The last round's range of time may reach past them."""
    operands: tuple[Axes, ...]
    """For each tile, which of its axes runs along each axis of the grid."""

    def halo(self, index: int) -> Halo:
        axis = self.domain.axes[index]
        return Halo(index, len(self.domain.axes), self.domain.update.radius[index], axis.extent, axis.wraps)

    def __call__(self, box: Box, *tiles: Array) -> Array:
        *cells, time = box
        made = self._stepped(cells, time, *map(permute, tiles, self.operands))
        return permute(made, axes_with(range(tiles[0].ndim), self.operands[0]))

    def _stepped(self, cells: Sequence[range], time: range, grid: Array, *coefficients: Array) -> Array:
        starts = [int(self.halo(n).reach(each.start, each.stop, len(time))[0]) for n, each in enumerate(cells)]
        own = tuple(range(each.start - start, each.stop - start) for each, start in zip(cells, starts, strict=True))
        axes = tuple(axis.window(*at) for axis, *at in zip(self.domain.axes, starts, grid.shape, strict=True))
        domain, steps = replace(self.domain, axes=axes), min(time.stop, self.steps) - time.start
        if steps < 1:
            return grid[slices_of(own)].copy()
        pays = (math.prod(grid.shape) + _CALL) * steps * (domain.update.operations + 1) >= WORTH_A_KERNEL
        if on_gpu(grid) or (pays and is_affordable()):
            return Sweep(domain, own, len(coefficients), steps, on_gpu(grid))(grid, coefficients)
        return reference.sweep(domain, grid, coefficients, steps, own)
