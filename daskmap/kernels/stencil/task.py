"""The kernel of a stencil's Op: one round's steps, on a tile with its halo."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from daskmap.kernels.arrays import on_gpu, permute
from daskmap.kernels.codegen.cpu import can_generate
from daskmap.kernels.stencil import Sweep, reference
from daskmap.kernels.stencil.domain import Domain
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box, Shape, slices_of
from daskmap.program.op import Array
from daskmap.program.spans import Halo

MIN_KERNEL_OPERATIONS = 1 << 24
"""The operations from which a CPU generates a kernel in place of NumPy. The choice never depends on what is cached."""
_NUMPY_CALL_COST = 4000
"""The operations that each call of NumPy counts as."""


@dataclass(frozen=True, slots=True)
class Round:
    """Takes a box of the grid through the steps between two exchanges of halos."""

    domain: Domain
    steps: int
    """The steps of all rounds. The last round's range of time may reach past them."""
    operands: tuple[Axes, ...]
    """For each tile, which of its axes runs along each axis of the grid."""

    def halo(self, index: int) -> Halo:
        """Return what a round reads along that axis of the grid."""
        axis = self.domain.axes[index]
        radius = self.domain.update.radius[index]
        return Halo(index, time=len(self.domain.axes), radius=radius, extent=axis.extent, wraps=axis.wraps)

    def __call__(self, box: Box, *tiles: Array) -> Array:
        *cells, time = box
        grid, *coefficients = map(permute, tiles, self.operands)
        result = self._advance(cells, time, grid, coefficients)
        # The result has its axes in the order of the grid's tile.
        return permute(result, axes_with(range(tiles[0].ndim), self.operands[0]))

    def _advance(self, cells: Sequence[range], time: range, grid: Array, coefficients: Sequence[Array]) -> Array:
        """Return the cells at the end of that range of time. The arrays hold them with their halo."""
        domain, box = self._localise(cells, len(time), grid.shape)
        steps = min(time.stop, self.steps) - time.start
        if steps < 1:
            return grid[slices_of(box)].copy()
        numpy_calls = steps * (domain.update.operations + 1)
        numpy_cost = numpy_calls * (math.prod(grid.shape) + _NUMPY_CALL_COST)
        gpu = on_gpu(grid)
        if gpu or (numpy_cost >= MIN_KERNEL_OPERATIONS and can_generate()):
            sweep = Sweep(domain, box, len(coefficients), steps, gpu)
            return sweep(grid, coefficients)
        return reference.sweep(domain, grid, coefficients, steps, box)

    def _localise(self, cells: Sequence[range], steps: int, tile_shape: Shape) -> tuple[Domain, Box]:
        """Return a domain whose grid is the tile with its halo, and where the cells lie in that."""
        axes = []
        box = []
        for index, part in enumerate(cells):
            first_read, _ = self.halo(index).reach(part.start, part.stop, steps)
            origin = int(first_read)
            axes.append(self.domain.axes[index].window(origin, tile_shape[index]))
            box.append(range(part.start - origin, part.stop - origin))
        return replace(self.domain, axes=tuple(axes)), tuple(box)
