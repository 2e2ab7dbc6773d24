"""One pass of a stencil on a CPU: threads take blocks, and each block's steps go through two ring buffers.

Where it can, the first step reads the grid itself and the last writes the target. Elsewhere NumPy copies each band in
or out: for ghost cells that the grid lacks, for rows that are strided or short, and for coefficients.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from daskmap.kernels.arrays import CACHE_LINE, address, aligned_empty
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import load, processor
from daskmap.kernels.stencil import rows
from daskmap.kernels.stencil.domain import Boundary, Domain
from daskmap.kernels.stencil.rows import MAX_ROWS, Rows, StepRecord
from daskmap.kernels.stencil.sizing import caches, sizes_for
from daskmap.kernels.stencil.skewing import AxisCut, CellRun
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.program.box import Box, Shape, shape_of, volume
from daskmap.program.items import Ints
from daskmap.program.op import Array, DType, Index

_PAGE_BYTES = 4096
_SHORT_ROW = 32
"""A row of fewer cells is not worth vectors, if another axis is longer."""

# The columns of a block's table of steps. Each of its rows is a StepRecord, the Rows to read, and the Rows to write.
_EXTENT = slice(0, 2)
_FIXUPS = slice(2, 4)
_SOURCE = slice(5, 8)
_TARGET = slice(8, 11)

_cached_cut = lru_cache(maxsize=1024)(AxisCut)


def axis_order(shape: Shape) -> tuple[int | None, ...]:
    """Return the axes as the kernel takes them: two at least, with a long one innermost. None is a new axis."""
    if len(shape) == 1:
        return None, 0
    axes = range(len(shape))
    inner = axes[-1] if shape[-1] >= _SHORT_ROW else max(reversed(axes), key=shape.__getitem__)
    outer = [axis for axis in axes if axis != inner]
    return *outer, inner


class CpuStencilKernel:
    """The compiled kernel of one sweep, with the sizes of its blocks, bands and tiles."""

    def __init__(self, domain: Domain, box: Box, coefficients: int, steps: int, degree: int | None) -> None:
        self.domain = domain
        # Each step on a cell counts as a quarter of an element's work, for 16 steps at most.
        self.threads = threads_for(volume(box) * min(steps, 16) // 4)
        arrays = 2 + coefficients
        self.sizes = sizes_for(domain, shape_of(box), arrays, steps, self.threads, caches(), degree)
        self.degree = self.sizes.degree
        target = processor()
        self.block_width = rows.register_block(domain.update, target).width
        """The cells in each row of a register block."""
        self.function = load(rows.source(domain.update, coefficients, target), target)

    def __call__(self, arrays: Sequence[Array], steps: int, box: Box, target: Array) -> None:
        """Write to `target` that box of the first array, after so many steps. The other arrays are coefficients."""
        cuts_by_axis = [self._cut_axis(axis, cells, steps) for axis, cells in enumerate(box)]
        blocks = list(itertools.product(*cuts_by_axis))
        buffer_shape = [max(cut.ring_length for cut in cuts) for cuts in cuts_by_axis]
        buffer_shape[-1] += rows.padding(self.domain.update)

        def run_blocks(share: slice) -> None:
            buffers = _allocate_buffers(buffer_shape, len(arrays) + 1, target.dtype)
            for cuts in blocks[share]:
                _Block(self, cuts, arrays, buffers, target).run()

        parallel_for(run_blocks, len(blocks), self.threads)

    def _cut_axis(self, number: int, cells: range, steps: int) -> list[AxisCut]:
        """Divide the cells of one axis among the blocks. Only the first axis streams in bands."""
        axis = self.domain.axes[number]
        radius = self.domain.update.radius[number]
        band = self.sizes.band if number == 0 else None
        parts = _split(cells, self.sizes.blocks[number])
        return [_cached_cut(axis, radius, part, cells.start, steps, band) for part in parts]


class _Block:
    """One thread's job in one pass: the tables that describe it to the kernel, and the copies around each call.

    Its buffers are the grid's two rings, which the steps write in turn, and then a ring for each coefficient.
    """

    def __init__(
        self,
        kernel: CpuStencilKernel,
        cuts: Sequence[AxisCut],
        arrays: Sequence[Array],
        buffers: Sequence[Array],
        target: Array,
    ) -> None:
        self._kernel = kernel
        self._cuts = cuts
        self._outer = cuts[:-1]
        self._inner = cuts[-1]
        self._arrays = arrays
        self._target = target
        self._tables: list[Ints] = []
        """They are kept alive while the kernel has their addresses."""

        itemsize = target.itemsize
        computed = self._inner.computed
        is_wide = (computed[:, 1] - computed[:, 0] >= kernel.block_width).tolist()
        needs_ghosts = self._inner.has_ghosts or any(cut.has_constant_ghosts for cut in self._outer)
        self._reads_grid = is_wide[0] and arrays[0].strides[-1] == itemsize and not needs_ghosts
        self._writes_target = is_wide[-1] and target.strides[-1] == itemsize

        margin, columns = self._align_columns()
        self._buffers = [buffer[..., margin:] for buffer in buffers]
        outer_strides = zip(self._outer, buffers[0].strides, strict=False)
        offsets = [self._add_table(cut.ring_indices() * stride) for cut, stride in outer_strides]
        even, odd, *fields = (Rows(address(buffer), *offsets) for buffer in self._buffers)

        steps = self._step_table(columns, even, odd)
        self._common_slots = slots([len(steps), self._add_table(steps), *itertools.chain(*fields)])
        """The slots that are the same for every band."""
        self._final_buffer = self._buffers[len(steps) % 2]

    def _align_columns(self) -> tuple[int, Ints]:
        """Return the cells to skip before each row of a buffer, and each step's columns in whole register blocks.

        The first cell to change then starts a vector, and so does each step's part of a row.
        """
        width = self._kernel.block_width
        lanes = min(width, CACHE_LINE // self._target.itemsize)
        starts, stops = self._inner.computed.T
        first = int(starts[0])
        margin = -first % lanes + _round_up(self._inner.radius, lanes)
        aligned_starts = starts - (starts - first) % lanes
        aligned_stops = aligned_starts + _round_up(stops - aligned_starts, width)
        return margin, np.stack([aligned_starts, aligned_stops], axis=1)

    def _step_table(self, columns: Ints, even: Rows, odd: Rows) -> Ints:
        """Return a row for each step. The steps go from one ring to the other, except perhaps the first and last."""
        inner = self._inner
        itemsize = self._target.itemsize
        fixups = inner.fixups() * itemsize
        fixup_table = self._add_table(fixups)
        is_mirrored = inner.axis.boundary is Boundary.REFLECT
        record = StepRecord(start=0, stop=0, fixup_count=len(fixups), fixups=fixup_table, is_mirrored=is_mirrored)
        two_steps = np.array([[*record, *even, *odd], [*record, *odd, *even]])
        steps = two_steps.take(range(len(columns)), axis=0, mode="wrap")
        steps[:, _EXTENT] = columns * itemsize
        if self._reads_grid:
            steps[0, _EXTENT] = inner.computed[0] * itemsize
            grid_indices = [cut.grid_indices() for cut in self._cuts]
            steps[0, _SOURCE] = self._rows_of(self._arrays[0], grid_indices)
        if self._writes_target:
            last_fixups = inner.fixups(is_last=True) * itemsize
            steps[-1, _EXTENT] = inner.computed[-1] * itemsize
            steps[-1, _FIXUPS] = (len(last_fixups), self._add_table(last_fixups))
            target_indices = [cut.target_indices() for cut in self._cuts]
            steps[-1, _TARGET] = self._rows_of(self._target, target_indices)
        return steps

    def _add_table(self, numbers: Ints) -> int:
        """Keep a copy of the numbers, and return its address. It is padded, since prefetches look some rows ahead."""
        table = np.append(numbers, [0] * MAX_ROWS)
        self._tables.append(table)
        return address(table)

    def _rows_of(self, array: Array, indices: Sequence[Ints]) -> Rows:
        """Describe the rows of an array to the kernel, given the index of each position along each axis."""
        *outer, inner = (each * stride for each, stride in zip(indices, array.strides, strict=True))
        return Rows(address(array) + int(inner[0]), *map(self._add_table, outer))

    def run(self) -> None:
        """Take each band through all the steps: copy it in, call the kernel, and copy out what is finished."""
        row_loads, row_stores = self._inner.row_runs
        bands_by_axis = map(AxisCut.bands, self._outer, self._kernel.sizes.tile)
        for bands in itertools.product(*bands_by_axis):
            for runs in itertools.product(*(band.loads for band in bands), row_loads):
                self._copy_in(runs)
            tile_tables: list[int] = []
            for band in bands:
                tile_tables += (len(band.tiles), address(band.tiles))
            self._kernel.function(self._common_slots + slots(tile_tables))
            for runs in itertools.product(*(band.stores for band in bands), row_stores):
                if not self._writes_target or _has_frozen_rows(runs):
                    self._copy_out(runs)

    def _copy_in(self, runs: Sequence[CellRun]) -> None:
        in_array = tuple(run.array for run in runs)
        in_buffer = tuple(run.buffer for run in runs)
        if _has_frozen_rows(runs):
            rings = self._buffers[:2]  # Every step reads these rows, and none writes them.
        elif self._reads_grid:
            rings = []
        else:
            rings = self._buffers[:1]
        for ring in rings:
            is_ghost = any(run.is_ghost for run in runs)
            ring[in_buffer] = self._kernel.domain.value if is_ghost else self._arrays[0][in_array]
        for coefficient, ring in zip(self._arrays[1:], self._buffers[2:], strict=True):
            ring[in_buffer] = coefficient[in_array]

    def _copy_out(self, runs: Sequence[CellRun]) -> None:
        in_array = tuple(run.array for run in runs)
        in_buffer = tuple(run.buffer for run in runs)
        self._target[in_array] = self._final_buffer[in_buffer]


def _has_frozen_rows(runs: Sequence[CellRun]) -> bool:
    """Return whether the kernel never writes the rows of this box."""
    return any(run.is_frozen for run in runs[:-1])


def _round_up(count: Any, multiple: int) -> Any:
    return -(-count // multiple) * multiple


def _split(cells: range, count: int) -> list[range]:
    """Cut the cells into so many even parts, and drop the empty ones."""
    index = Index("", len(cells))
    parts = [cells[index.cut(n, count) : index.cut(n + 1, count)] for n in range(count)]
    return [part for part in parts if part]


def _allocate_buffers(shape: Sequence[int], count: int, dtype: DType) -> list[Array]:
    """Return so many zeroed arrays of at least this shape, laid out to suit the caches."""
    # Rows and planes lie an odd number of cache lines apart, so that they share the cache's sets evenly.
    line = CACHE_LINE // dtype.itemsize
    lines_in_row = (_round_up(shape[-1], line) // line) | 1
    middle = [extent | 1 for extent in shape[1:-1]]
    padded = [shape[0], *middle, lines_in_row * line]
    size = math.prod(padded)
    # A load waits for a recent store to the same place in another page, so the buffers start half a page apart.
    page = _PAGE_BYTES // dtype.itemsize
    spacing = size + (page // 2 - size) % page
    memory = aligned_empty((count, spacing), dtype)
    memory.fill(0)  # Lanes past a row's end are computed too, and stray denormals would slow them.
    return [each[:size].reshape(padded) for each in memory]
