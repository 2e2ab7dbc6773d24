"""Many steps of a stencil on one grid, in passes that each take several: temporal blocking."""

from collections.abc import Sequence
from typing import Any

from daskmap.kernels.arrays import aligned_empty, namespace, permute
from daskmap.kernels.stencil import cpu, cuda
from daskmap.kernels.stencil.domain import Domain
from daskmap.program.box import Box, shape_of, slices_of
from daskmap.program.op import Array


class Sweep:
    """Gives a box of the grid, after one step or more. Neither is empty, and all arrays have the update's dtype."""

    def __init__(
        self, domain: Domain, box: Box, coefficients: int, steps: int, gpu: bool, degree: int | None = None
    ) -> None:
        self._arguments = domain, box, coefficients, steps, gpu, degree
        self._shape, self._result = domain.shape, shape_of(box)
        self._order = (cuda if gpu else cpu).order_for(self._shape)
        self._domain, self._steps, self._gpu = domain.along(self._order), steps, gpu
        self._box = tuple(range(1) if axis is None else box[axis] for axis in self._order)
        self.kernel: Any = (cuda if gpu else cpu).Kernel(self._domain, self._box, coefficients, steps, degree)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads its kernel anew."""
        return Sweep, self._arguments

    def tune(self, grid: Array, coefficients: Sequence[Array]) -> None:
        """On a GPU."""
        target = permute(aligned_empty(self._result, grid.dtype, self._gpu), self._order)
        self.kernel.tune([self._arranged(each) for each in (grid, *coefficients)], self._box, target)

    def _arranged(self, array: Array) -> Array:
        return permute(namespace(self._gpu).broadcast_to(array, self._shape), self._order)

    @property
    def passes(self) -> int:
        return -(-self._steps // self.kernel.degree)

    def __call__(
        self, grid: Array, coefficients: Sequence[Array], out: Array | None = None, spare: Array | None = None
    ) -> Array:
        """Two more grids are held at most, or one and the result. `spare` is one, and lies apart, as `out` does."""
        source, *fields = map(self._arranged, (grid, *coefficients))
        passes, spares = self.passes, {1: spare}
        if self._result == self._shape:
            spares[0] = out = aligned_empty(self._shape, grid.dtype, self._gpu) if out is None else out
        for later in range(passes - 1, -1, -1):
            left = self._steps * later // passes
            steps, box = self._steps * (later + 1) // passes - left, self._domain.around(self._box, left)
            if later:
                if spares.get(later % 2) is None:
                    spares[later % 2] = aligned_empty(self._shape, grid.dtype, self._gpu)
                made = permute(spares[later % 2], self._order)
                self.kernel([source, *fields], steps, box, made[slices_of(box)])
                source = made
            else:
                spares.clear()
                out = aligned_empty(self._result, grid.dtype, self._gpu) if out is None else out
                self.kernel([source, *fields], steps, box, permute(out, self._order))
        return out
