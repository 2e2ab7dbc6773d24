"""One pass of a stencil on a CPU. NumPy copies each band in and out, and the generated kernel takes its steps."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from daskmap.kernels.arrays import address, aligned_empty
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import load, processor
from daskmap.kernels.stencil import rows
from daskmap.kernels.stencil.domain import Boundary, Domain
from daskmap.kernels.stencil.sizing import caches, sizes_for
from daskmap.kernels.stencil.skewing import Band, Cut, Run
from daskmap.kernels.threads import in_parallel, threads_for
from daskmap.program.box import Box, Shape, shape_of, volume
from daskmap.program.op import Array, Index

_LINE = 64
"""Bytes."""
_PAGE = 4096
_SHORT = 32
"""Cells in a row that is not worth vectors, if another axis is longer."""


def order_for(shape: Shape) -> tuple[int | None, ...]:
    """The axes as the kernel takes them: two at least, with a long one innermost."""
    if len(shape) == 1:
        return None, 0
    inner = len(shape) - 1 if shape[-1] >= _SHORT else max(reversed(range(len(shape))), key=shape.__getitem__)
    return *(axis for axis in range(len(shape)) if axis != inner), inner


class Kernel:
    def __init__(self, domain: Domain, box: Box, coefficients: int, steps: int, degree: int | None) -> None:
        self._domain, self._threads = domain, threads_for(volume(box) * min(steps, 16) // 4)
        self._sizes = sizes_for(domain, shape_of(box), 2 + coefficients, steps, self._threads, caches(), degree)
        self.degree = self._sizes.degree
        self._lanes = processor().vector_bytes // domain.update.dtype.itemsize
        self._call = load(rows.source(domain.update, coefficients, processor()), processor())

    def __call__(self, arrays: Sequence[Array], steps: int, box: Box, target: Array) -> None:
        """`target` gets that box of the first array, after so many steps."""
        domain, sizes = self._domain, self._sizes
        lengths = [sizes.band, *(1 << 62 for _ in sizes.tile[1:])]
        cuts = [
            [_cut(axis, radius, part, steps) for part in _parts(cells, count)]
            for axis, radius, cells, count in zip(domain.axes, domain.update.radius, box, sizes.blocks, strict=True)
        ]
        blocks = list(itertools.product(*cuts))
        shape = [max(cut.ring_for(n) for cut in each) for each, n in zip(cuts, [*lengths, 1 << 62], strict=True)]
        shape[-1] += 3 * self._lanes + 2 * domain.update.radius[-1]

        def work(share: slice) -> None:
            buffers = _buffers(shape, len(arrays) + 1, target.dtype)
            for block in blocks[share]:
                self._block(block, lengths, arrays, buffers, steps, box, target)

        in_parallel(work, len(blocks), self._threads)

    def _block(
        self,
        cuts: Sequence[Cut],
        lengths: Sequence[int],
        arrays: Sequence[Array],
        buffers: Sequence[Array],
        steps: int,
        box: Box,
        target: Array,
    ) -> None:
        *outer, inner = cuts
        size, (margin, columns) = target.itemsize, inner.columns(self._lanes)
        columns, mends = columns * size, (inner.mends() + margin) * size
        offsets = [c.slots(c.ring_for(n)) * s for c, n, s in zip(outer, lengths, buffers[0].strides, strict=False)]
        is_mirrored = self._domain.axes[-1].boundary is Boundary.REFLECT
        head = slots([*map(address, buffers), steps])
        tail = slots([address(columns), len(mends), address(mends), is_mirrored])
        loads, stores = inner.whole(box[-1].start)
        buffers = [buffer[..., margin:] for buffer in buffers]
        along = zip(outer, lengths, self._sizes.tile, box, strict=False)
        for bands in itertools.product(*(_bands(cut, n, tile, cells.start) for cut, n, tile, cells in along)):
            for runs in itertools.product(*(band.loads for band in bands), loads):
                self._load(runs, arrays, buffers)
            tables = ((len(b.tiles), address(b.tiles), address(o)) for b, o in zip(bands, offsets, strict=True))
            self._call(head + slots(itertools.chain(*tables)) + tail)
            for runs in itertools.product(*(band.stores for band in bands), stores):
                target[tuple(run.array for run in runs)] = buffers[steps % 2][tuple(run.buffer for run in runs)]

    def _load(self, runs: Sequence[Run], arrays: Sequence[Array], buffers: Sequence[Array]) -> None:
        there, here = tuple(run.array for run in runs), tuple(run.buffer for run in runs)
        cells = self._domain.value if any(run.is_ghost for run in runs) else arrays[0][there]
        buffers[0][here] = cells
        if any(run.is_frozen for run in runs[:-1]):  # The kernel never writes these rows.
            buffers[1][here] = cells
        for array, buffer in zip(arrays[1:], buffers[2:], strict=True):
            buffer[here] = array[there]


_cut = lru_cache(maxsize=1024)(Cut)


@lru_cache(maxsize=1024)
def _bands(cut: Cut, length: int, tile: int, origin: int) -> list[Band]:
    return cut.bands(length, tile, origin)


def _parts(cells: range, count: int) -> list[range]:
    index = Index("", len(cells))
    return [part for n in range(count) if (part := cells[index.cut(n, count) : index.cut(n + 1, count)])]


def _buffers(shape: Sequence[int], count: int, dtype: np.dtype[Any]) -> list[Array]:
    """Rows and planes lie an odd number of cache lines apart, so that they share the cache's sets evenly."""
    line = _LINE // dtype.itemsize
    padded = [shape[0], *(extent | 1 for extent in shape[1:-1]), (-(-shape[-1] // line) | 1) * line]
    size = math.prod(padded)
    # A load waits for a recent store to the same place in another page.
    apart = size + (_PAGE // 2 // dtype.itemsize - size) % (_PAGE // dtype.itemsize)
    memory = aligned_empty((count, apart), dtype)
    memory.fill(0)  # Lanes past a row's end are computed too, and stray denormals would slow them.
    return [each[:size].reshape(padded) for each in memory]
