"""Many steps of a stencil on one grid, in passes that each take several: temporal blocking.

The *degree* is the number of steps in one pass. For a GPU, `streaming.py` is AN5D's kernel, `pipeline.py` plans one of
its steps, and `model.py` picks its configuration. For a CPU, `skewing.py` cuts the grid into blocks for as many threads
as BLAS is allowed, `sizing.py` fits them to the caches, and `rows.py` updates several rows at once, to share their
loads.
"""

from collections.abc import Sequence
from typing import Any

from daskmap.kernels.arrays import aligned_empty, namespace, permute
from daskmap.kernels.stencil import cpu, cuda
from daskmap.kernels.stencil.domain import Domain
from daskmap.program.box import Box, shape_of, slices_of
from daskmap.program.op import Array


class Sweep:
    """Computes a box of the grid after one step or more, with the generated kernel of a CPU or a GPU.

    Neither the box nor the grid is empty, and all arrays have the update's dtype.
    """

    def __init__(
        self, domain: Domain, box: Box, coefficients: int, steps: int, gpu: bool, degree: int | None = None
    ) -> None:
        self._arguments = (domain, box, coefficients, steps, gpu, degree)
        self._grid_shape = domain.shape
        self._result_shape = shape_of(box)
        self._steps = steps
        self._gpu = gpu
        self._order = cuda.axis_order(domain.shape) if gpu else cpu.axis_order(domain.shape)
        # The domain and the box have their axes in the kernel's order.
        self._domain = domain.transpose(self._order)
        self._box = tuple(range(1) if axis is None else box[axis] for axis in self._order)
        kernel_class = cuda.CudaStencilKernel if gpu else cpu.CpuStencilKernel
        self.kernel: Any = kernel_class(self._domain, self._box, coefficients, steps, degree)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments, so that a copy loads its kernel anew."""
        return Sweep, self._arguments

    @property
    def passes(self) -> int:
        """The number of passes over memory that the steps take."""
        return -(-self._steps // self.kernel.degree)

    def tune(self, grid: Array, coefficients: Sequence[Array]) -> None:
        """Time the model's best configurations on these arrays, and keep the fastest. Only a GPU's kernel is tuned."""
        target = aligned_empty(self._result_shape, grid.dtype, self._gpu)
        arrays = [self._kernel_view(each) for each in (grid, *coefficients)]
        self.kernel.tune(arrays, self._box, permute(target, self._order))

    def __call__(
        self, grid: Array, coefficients: Sequence[Array], out: Array | None = None, spare: Array | None = None
    ) -> Array:
        """Return the box after all the steps, in `out` if that is given.

        At most two more grids are held, or one and the result. The caller may supply one of them as `spare`. Neither
        `out` nor `spare` may overlap another array.
        """
        source = self._kernel_view(grid)
        fields = [self._kernel_view(each) for each in coefficients]
        # Passes write the two buffers in turn. If the result is a whole grid, it serves as one of them.
        buffers = [None, spare]
        if self._result_shape == self._grid_shape:
            if out is None:
                out = aligned_empty(self._grid_shape, grid.dtype, self._gpu)
            buffers[0] = out

        passes = self.passes
        steps_left = self._steps
        for passes_after in range(passes - 1, 0, -1):
            steps_after = self._steps * passes_after // passes
            box = self._domain.expand(self._box, steps_after)
            turn = passes_after % 2
            if buffers[turn] is None:
                buffers[turn] = aligned_empty(self._grid_shape, grid.dtype, self._gpu)
            target = permute(buffers[turn], self._order)
            self.kernel([source, *fields], steps_left - steps_after, box, target[slices_of(box)])
            source = target
            steps_left = steps_after

        # Free the buffer that the last pass does not read, before the result is allocated.
        buffers.clear()
        if out is None:
            out = aligned_empty(self._result_shape, grid.dtype, self._gpu)
        self.kernel([source, *fields], steps_left, self._box, permute(out, self._order))
        return out

    def _kernel_view(self, array: Array) -> Array:
        """Return the array broadcast to the grid's shape, with its axes in the kernel's order."""
        broadcast = namespace(self._gpu).broadcast_to(array, self._grid_shape)
        return permute(broadcast, self._order)
