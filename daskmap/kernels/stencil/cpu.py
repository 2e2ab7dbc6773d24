"""One pass of a stencil on a CPU: threads take blocks, and each block's steps go through two ring buffers.

Where it can, the first step reads the grid itself and the last writes the target. Elsewhere NumPy copies each band in
or out: for ghost cells that the grid lacks, for rows that are strided or short, and for coefficients.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from daskmap.kernels.arrays import CACHE_LINE, address, aligned_empty
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import load, processor
from daskmap.kernels.stencil import rows
from daskmap.kernels.stencil.domain import Boundary, Domain
from daskmap.kernels.stencil.rows import MOST_ROWS, Rows, Step
from daskmap.kernels.stencil.sizing import caches, sizes_for
from daskmap.kernels.stencil.skewing import Cut, Run
from daskmap.kernels.threads import in_parallel, threads_for
from daskmap.program.box import Box, Shape, shape_of, volume
from daskmap.program.items import Ints
from daskmap.program.op import Array, DType, Index

_PAGE = 4096
"""Bytes."""
_SHORT = 32
"""Cells in a row that is not worth vectors, if another axis is longer."""

_cut = lru_cache(maxsize=1024)(Cut)


def order_for(shape: Shape) -> tuple[int | None, ...]:
    """The axes as the kernel takes them: two at least, with a long one innermost."""
    if len(shape) == 1:
        return None, 0
    inner = len(shape) - 1 if shape[-1] >= _SHORT else max(reversed(range(len(shape))), key=shape.__getitem__)
    return *(axis for axis in range(len(shape)) if axis != inner), inner


class Kernel:
    def __init__(self, domain: Domain, box: Box, coefficients: int, steps: int, degree: int | None) -> None:
        self.domain, self.threads = domain, threads_for(volume(box) * min(steps, 16) // 4)
        self.sizes = sizes_for(domain, shape_of(box), 2 + coefficients, steps, self.threads, caches(), degree)
        self.degree, (_, self.cells) = self.sizes.degree, rows.register_block(domain.update, processor())
        self.call = load(rows.source(domain.update, coefficients, processor()), processor())

    def __call__(self, arrays: Sequence[Array], steps: int, box: Box, target: Array) -> None:
        """`target` gets that box of the first array, after so many steps."""
        radii, bands = self.domain.update.radius, (self.sizes.band, None, None)
        cuts = [
            [_cut(axis, radius, part, cells.start, steps, band) for part in _parts(cells, count)]
            for axis, radius, cells, count, band in zip(
                self.domain.axes, radii, box, self.sizes.blocks, bands, strict=False
            )
        ]
        blocks, shape = list(itertools.product(*cuts)), [max(cut.ring for cut in each) for each in cuts]
        shape[-1] += rows.padding(self.domain.update)

        def work(share: slice) -> None:
            buffers = _buffers(shape, len(arrays) + 1, target.dtype)
            for block in blocks[share]:
                _Block(self, block, arrays, buffers, target).run()

        in_parallel(work, len(blocks), self.threads)


class _Block:
    def __init__(
        self, kernel: Kernel, cuts: Sequence[Cut], arrays: Sequence[Array], buffers: Sequence[Array], target: Array
    ) -> None:
        self._kernel, (*self._outer, self._inner), self._arrays, self._target = kernel, cuts, arrays, target
        self._tables: list[Ints] = []
        """Kept alive while the kernel has their addresses."""
        inner, size, exact = self._inner, target.itemsize, self._inner.computed
        is_wide = (exact[:, 1] - exact[:, 0] >= kernel.cells).tolist()
        lacks_ghosts = inner.has_ghosts or any(c.has_ghosts and c.axis.boundary is Boundary.CONSTANT for c in cuts)
        self._reads = is_wide[0] and arrays[0].strides[-1] == size and not lacks_ghosts
        self._writes = is_wide[-1] and target.strides[-1] == size

        # The first cell to change starts a vector, and so does each step's part of a row in the buffers.
        first, lanes = int(exact[0, 0]), min(kernel.cells, CACHE_LINE // size)
        margin = -first % lanes + -(-inner.radius // lanes) * lanes
        self._buffers = [buffer[..., margin:] for buffer in buffers]
        starts = exact[:, 0] - (exact[:, 0] - first) % lanes
        columns = np.stack([starts, starts - (starts - exact[:, 1]) // kernel.cells * kernel.cells], axis=1)
        offsets = [self._table(cut.slots() * step) for cut, step in zip(self._outer, buffers[0].strides, strict=False)]
        even, odd, *fields = (Rows(address(buffer), *offsets) for buffer in self._buffers)

        mends, is_mirrored = inner.mends() * size, inner.axis.boundary is Boundary.REFLECT
        step = Step(0, 0, len(mends), self._table(mends), is_mirrored)
        steps = np.array([[*step, *even, *odd], [*step, *odd, *even]]).take(range(len(exact)), axis=0, mode="wrap")
        steps[:, :2] = columns * size
        if self._reads:
            steps[0, :2], steps[0, 5:8] = exact[0] * size, self._rows_of(arrays[0], [cut.sources() for cut in cuts])
        if self._writes:
            own = inner.mends(is_last=True) * size
            steps[-1, :4] = *exact[-1] * size, len(own), self._table(own)
            steps[-1, 8:] = self._rows_of(target, [cut.targets() for cut in cuts])
        self._head = slots([len(steps), self._table(steps), *itertools.chain(*fields)])
        self._last = self._buffers[len(steps) % 2]

    def _table(self, numbers: Ints) -> int:
        self._tables.append(np.append(numbers, [0] * MOST_ROWS))
        return address(self._tables[-1])

    def _rows_of(self, array: Array, indices: Sequence[Ints]) -> Rows:
        *outer, inner = (each * stride for each, stride in zip(indices, array.strides, strict=True))
        return Rows(address(array) + int(inner[0]), *map(self._table, outer))

    def run(self) -> None:
        loads, stores = self._inner.row
        for bands in itertools.product(*map(Cut.bands, self._outer, self._kernel.sizes.tile)):
            for runs in itertools.product(*(band.loads for band in bands), loads):
                self._load(runs)
            self._kernel.call(self._head + slots(n for band in bands for n in (len(band.tiles), address(band.tiles))))
            for runs in itertools.product(*(band.stores for band in bands), stores):
                if not self._writes or _are_frozen(runs):
                    self._target[tuple(run.array for run in runs)] = self._last[tuple(run.buffer for run in runs)]

    def _load(self, runs: Sequence[Run]) -> None:
        there, here = tuple(run.array for run in runs), tuple(run.buffer for run in runs)
        for buffer in self._buffers[: 2 if _are_frozen(runs) else not self._reads]:
            buffer[here] = self._kernel.domain.value if any(run.is_ghost for run in runs) else self._arrays[0][there]
        for array, buffer in zip(self._arrays[1:], self._buffers[2:], strict=True):
            buffer[here] = array[there]


def _are_frozen(runs: Sequence[Run]) -> bool:
    """Whether the kernel never writes these rows."""
    return any(run.is_frozen for run in runs[:-1])


def _parts(cells: range, count: int) -> list[range]:
    index = Index("", len(cells))
    return [part for n in range(count) if (part := cells[index.cut(n, count) : index.cut(n + 1, count)])]


def _buffers(shape: Sequence[int], count: int, dtype: DType) -> list[Array]:
    """Rows and planes lie an odd number of cache lines apart, so that they share the cache's sets evenly."""
    line = CACHE_LINE // dtype.itemsize
    padded = [shape[0], *(extent | 1 for extent in shape[1:-1]), (-(-shape[-1] // line) | 1) * line]
    size = math.prod(padded)
    # A load waits for a recent store to the same place in another page.
    apart = size + (_PAGE // 2 // dtype.itemsize - size) % (_PAGE // dtype.itemsize)
    memory = aligned_empty((count, apart), dtype)
    memory.fill(0)  # Lanes past a row's end are computed too, and stray denormals would slow them.
    return [each[:size].reshape(padded) for each in memory]
