"""Copies many blocks in one call, each with its own shape and strides.

A table has a row for each block: where it starts in the source and in the target, an integer factor, and then three
numbers for each loop, outermost first. Those are its extent and its steps in the two arrays. In a *listed* table, the
steps say where the loop's offsets start in a list. All count elements of flat arrays.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from daskmap.kernels.arrays import address
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import can_generate, load, processor
from daskmap.kernels.codegen.cuda import THREADS, Launch
from daskmap.kernels.symmetry import copy_kernels
from daskmap.kernels.symmetry.copy_kernels import HEAD_COLUMNS, INNER_LOOPS
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.kernels.transfer import to_device
from daskmap.program.expr import BOOL, FLOAT32, is_extended, working_dtype
from daskmap.program.items import Ints, running_total
from daskmap.program.op import Array, DType

_ELEMENTS_PER_GPU_THREAD = 8
_MOST_GPU_BLOCKS_PER_ROW = 1024


class Strided(NamedTuple):
    """Where some blocks lie in a flat array."""

    starts: Ints
    steps: Ints
    """It has a row for each block, and a column for each loop."""

    def select(self, rows: Any) -> "Strided":
        return Strided(self.starts[rows], self.steps[rows])


def copying_dtype(dtype: DType) -> DType:
    """Return the dtype in which blocks of this one are copied and added up."""
    return FLOAT32 if dtype == BOOL else working_dtype(dtype)


class BlockCopies:
    """A table of copies on one device. Within a call, no two blocks may overlap in the target."""

    def __init__(
        self, extents: Ints, source: Strided, target: Strided, factors: Ints, gpu: bool, offsets: Ints | None = None
    ) -> None:
        """With `offsets`, the table is listed, and the list must start with a 0."""
        loops = np.stack([extents, source.steps, target.steps], axis=-1)
        if offsets is None:
            loops = _simplify(loops)
        idle_loops = np.tile([1, 0, 0], (len(loops), max(INNER_LOOPS - loops.shape[1], 0), 1))
        loops = np.concatenate([idle_loops, loops], axis=1)
        self._depth = loops.shape[1]
        self._table = np.column_stack([source.starts, target.starts, factors, loops.reshape(-1, 3 * self._depth)])
        self._offsets = offsets
        self._totals = running_total(extents.prod(axis=1))
        self._gpu = gpu
        self._device_table = to_device(np.ascontiguousarray(self._table, np.int64), gpu)
        self._device_offsets = None if offsets is None else to_device(offsets, gpu)

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + (0 if self._offsets is None else self._offsets.nbytes)

    def __call__(
        self, source: Array, target: Array, scale: Any = 1, adds: bool = False, rows: range | None = None
    ) -> None:
        """Set each block of the target to `scale * factor` times that of the source, or add that to it.

        The arrays are contiguous, and have one `copying_dtype`. The scale is real.
        """
        rows = range(len(self._table)) if rows is None else rows
        if not rows:
            return
        dtype = target.dtype
        if not self._gpu and (is_extended(dtype) or not can_generate()):
            self._copy_with_numpy(source.reshape(-1), target.reshape(-1), scale, adds, rows)
            return
        is_listed = self._offsets is not None
        scale_slot = struct.pack("d", scale) if dtype.kind in "fc" else slots([int(scale)])
        offsets = address(self._device_offsets) if is_listed else 0
        arguments = slots([address(source), address(target), address(self._device_table), offsets, self._depth])
        elements = int(self._totals[rows.stop] - self._totals[rows.start])
        if self._gpu:
            blocks_per_row = elements // (len(rows) * THREADS * _ELEMENTS_PER_GPU_THREAD) + 1
            grid = len(rows), min(blocks_per_row, _MOST_GPU_BLOCKS_PER_ROW)
            launch = Launch(copy_kernels.cuda_source(dtype, adds, is_listed), grid)
            launch(arguments + scale_slot + slots([rows.start]))
            return
        kernel = load(copy_kernels.llvm_source(dtype, adds, is_listed), processor())

        def copy_part(part: slice) -> None:
            kernel(arguments + scale_slot + slots([rows.start + part.start, rows.start + part.stop]))

        parallel_for(copy_part, len(rows), threads_for(elements))

    def _copy_with_numpy(self, source: Array, target: Array, scale: Any, adds: bool, rows: range) -> None:
        """Do what the generated kernels do."""
        for row in self._table[rows.start : rows.stop]:
            read, written, factor = row[:HEAD_COLUMNS]
            for extent, source_step, target_step in row[HEAD_COLUMNS:].reshape(-1, 3):
                read = np.add.outer(read, self._loop_offsets(extent, source_step))
                written = np.add.outer(written, self._loop_offsets(extent, target_step))
            values = source[read] * np.array(scale * factor).astype(source.real.dtype)
            target[written] = target[written] + values if adds else values

    def _loop_offsets(self, extent: int, step: int) -> Ints:
        return np.arange(extent) * step if self._offsets is None else self._offsets[step : step + extent]


def _simplify(loops: Ints) -> Ints:
    """Merge the loops that walk both arrays as one, and put those with the shortest steps innermost."""
    loops = _sort_loops(loops, loops[..., 2])
    for inner in reversed(range(1, loops.shape[1])):
        own, outer = loops[:, inner], loops[:, inner - 1]
        continues = (outer[:, 1:] == own[:, :1] * own[:, 1:]).all(axis=1)
        own[continues, 0] *= outer[continues, 0]
        outer[continues] = own[continues]
        own[continues, 0] = 1
    _, source_steps, target_steps = np.moveaxis(loops, -1, 0)
    shortest = np.where((source_steps > 0) & (source_steps < target_steps), 2 * source_steps + 1, 2 * target_steps)
    return _sort_loops(loops, shortest)


def _sort_loops(loops: Ints, steps: Ints) -> Ints:
    """Return each row's loops by descending steps. Loops of one trip come first, and go if all rows have them."""
    is_idle = loops[..., 0] == 1
    order = np.argsort(np.where(is_idle, np.iinfo(np.int64).min, -steps), axis=1, kind="stable")
    needless = is_idle.sum(axis=1).min(initial=loops.shape[1])
    return np.take_along_axis(loops, order[:, needless:, None], axis=1)
