"""The CPU's kernel, as LLVM IR. It walks tiles that tables describe, and updates their rows in vectors.

Boundaries, skews, extents and buffers are all data, so a formula is compiled once. Its slots are:

- the count of steps, and a table that has for each a `StepRecord`, the `Rows` to read and the `Rows` to write;
- a `Rows` for each coefficient;
- for each outer axis, the count of tiles, and a table of the first position and the last plus one, by tile and step.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any, NamedTuple

from daskmap.kernels.arrays import CACHE_LINE
from daskmap.kernels.codegen.cpu import Processor, processor
from daskmap.kernels.codegen.ir import Function, IRValue
from daskmap.kernels.codegen.vectors import Lanes, storage_type
from daskmap.kernels.stencil.taps import GRID, order_by_loads, shift
from daskmap.kernels.stencil.update import Update
from daskmap.program.box import Shape
from daskmap.program.expr import Expr, topological_order

MAX_ROWS = 4
"""The most rows in a register block."""
_MAX_VECTORS = 4
"""The most vectors in each row of a register block."""

_RowKey = tuple[int, Shape]
"""A row that a register block reads: the number of its array, and its offset along the outer axes."""


class Rows(NamedTuple):
    """Where the rows of an array lie. Its fields are integers for the caller, and Values for the generator.

    A row starts at the base, plus an offset in bytes from a table for each outer axis. A plane has one such axis.
    """

    base: Any
    first_offsets: Any
    second_offsets: Any = 0


class StepRecord(NamedTuple):
    """What one time step does to each row. Its fields are integers for the caller, and Values for the generator."""

    start: Any
    stop: Any
    """The bytes of each row to update, which hold one register block at least."""
    fixup_count: Any
    """How many cells of a row are not to be updated, and so get their true value afterwards."""
    fixups: Any
    """A table with the offset of each such cell, and the offset of its true value."""
    is_mirrored: Any
    """Whether the true values lie in the new row. Otherwise they lie in the old one."""


class RegisterBlock(NamedTuple):
    """The cells that are updated together, in vector registers."""

    height: int
    """The number of rows."""
    width: int
    """The number of cells in each row."""


def register_block(update: Update, target: Processor) -> RegisterBlock:
    """Choose the register block. The more loads neighbouring rows can share, the more rows it has."""
    taps = set(update.taps)
    taps_of_next_row = {(array, (*at[:-2], at[-2] + 1, at[-1])) for array, at in taps}
    shared_loads = len(taps_of_next_row & taps) / max(len(taps), 1)
    if shared_loads > 3 / 4:
        height = MAX_ROWS
    elif shared_loads > 1 / 3:
        height = 2
    else:
        height = 1
    vectors = min(target.registers // (2 * height), _MAX_VECTORS)
    return RegisterBlock(height, vectors * target.vector_bytes // update.dtype.itemsize)


def padding(update: Update) -> int:
    """Return the cells that a buffer's row has to spare, for aligning it and for blocks that reach past its ends."""
    return 3 * register_block(update, processor()).width + 2 * update.radius[-1]


@lru_cache(maxsize=256)
def source(update: Update, coefficients: int, target: Processor) -> str:
    """Return the LLVM IR of the kernel."""
    return str(_Generator(update, coefficients, target).code)


def _load_record(table: IRValue, number: IRValue, length: int) -> Iterator[IRValue]:
    """Yield the words of one record in a table of records of that length. Each is loaded only when it is taken."""
    for field in range(length):
        yield table.load_entry(number * length + field)


def _take_rows(words: Iterator[IRValue]) -> Rows:
    """Take the next words as the pointers of a Rows."""
    return Rows(*(next(words).to("inttoptr", "ptr") for _ in Rows._fields))


def _row_address(rows: Rows, corner: Sequence[IRValue], offset: Shape) -> IRValue:
    """Return where the row starts that lies at that offset from the corner, along the outer axes."""
    start = rows.base
    for table, position, by in zip(rows[1:], corner, offset, strict=False):
        start += table.load_entry(position + by)
    return start


class _Generator:
    """Writes the loops over tiles, steps, planes, rows and columns, from the outermost in."""

    def __init__(self, update: Update, coefficients: int, target: Processor) -> None:
        self.code = code = Function()
        self._update = update
        self._block = register_block(update, target)
        step_count = code.next_slot()
        step_table = code.next_slot("ptr")
        fields = [_take_rows(iter(code.next_slot, None)) for _ in range(coefficients)]
        outer_axes = [(code.next_slot(), code.next_slot("ptr")) for _ in range(update.rank - 1)]

        with ExitStack() as loops:
            tiles = [loops.enter_context(code.loop(0, tile_count)) for tile_count, _ in outer_axes]
            step = loops.enter_context(code.loop(0, step_count))
            words = _load_record(step_table, step, len(StepRecord._fields) + 2 * len(Rows._fields))
            self._step = StepRecord(*(next(words) for _ in StepRecord._fields))
            self._sources = [_take_rows(words), *fields]
            self._target = _take_rows(words)

            bounds = []
            for tile, (_, tile_table) in zip(tiles, outer_axes, strict=True):
                start, stop = _load_record(tile_table, tile * step_count + step, 2)
                bounds.append((start, stop))
            # The rows of a grid with three axes lie in planes. With two axes, this list is empty.
            plane = [loops.enter_context(code.loop(start, stop)) for start, stop in bounds[:-1]]
            self._update_plane(plane, *bounds[-1])

    def _update_plane(self, plane: Sequence[IRValue], first_row: IRValue, end_row: IRValue) -> None:
        """Update the rows a register block's height at a time, and then the rest singly."""
        row = self.code.variable(first_row)
        for height in dict.fromkeys((self._block.height, 1)):
            with self.code.while_less(row, end_row - (height - 1)) as top:
                self._update_rows([*plane, top], height)
                row.set(top + height)

    def _update_rows(self, corner: Sequence[IRValue], height: int) -> None:
        """Update so many rows, the first of which has the position `corner` along the outer axes."""
        same_plane = (0,) * (self._update.rank - 2)
        offsets = [(*same_plane, row) for row in range(height)]
        formulas = [shift(self._update.primitive, (*offset, 0)) for offset in offsets]
        taps = [node.value for node in topological_order(formulas) if node.op == "operand"]
        rows_read = sorted({(tap.array, tap.offset[:-1]) for tap in taps})

        sources = {(array, at): _row_address(self._sources[array], corner, at) for array, at in rows_read}
        targets = [_row_address(self._target, corner, offset) for offset in offsets]
        prefetched = self._rows_to_prefetch(corner, offsets, rows_read)
        self._update_columns(formulas, sources, targets, prefetched)
        self._apply_fixups(corner, offsets, targets)

    def _rows_to_prefetch(
        self, corner: Sequence[IRValue], offsets: Sequence[Shape], rows_read: Collection[_RowKey]
    ) -> list[IRValue]:
        """Return the next rows to write, and the next of the grid that no update has read yet.

        The tables of offsets have entries to spare for these.
        """
        height = len(offsets)
        next_written = [(*offset[:-1], offset[-1] + height) for offset in offsets]
        *plane, last_row = max((at for array, at in rows_read if array == GRID), default=offsets[0])
        next_read = [(*plane, last_row + 1 + n) for n in range(height)]
        addresses = [_row_address(self._target, corner, at) for at in next_written]
        addresses += [_row_address(self._sources[GRID], corner, at) for at in next_read]
        return addresses

    def _update_columns(
        self,
        formulas: Sequence[Expr],
        sources: Mapping[_RowKey, IRValue],
        targets: Sequence[IRValue],
        prefetched: Sequence[IRValue],
    ) -> None:
        """Walk along the rows a register block at a time, and store each formula in its target row."""
        code = self.code
        step = self._step
        lanes = Lanes(code, self._block.width)
        block_bytes = self._block.width * self._update.dtype.itemsize

        def load_tap(node: Expr, _: list[IRValue]) -> IRValue:
            array, offset = node.value
            row = sources[array, offset[:-1]]
            return lanes.load(row + column + offset[-1] * node.dtype.itemsize, node.dtype)

        with code.loop(step.start, step.stop, block_bytes) as position:
            # The last block moves back, and updates some cells again.
            column = code.minimum(position, step.stop - block_bytes)
            for row, line in itertools.product(prefetched, range(0, block_bytes, CACHE_LINE)):
                (row + column + line).prefetch(level=1)
            values = lanes.evaluate(*order_by_loads(formulas), given={}, read=load_tap)
            for formula, target in zip(formulas, targets, strict=True):
                lanes.store(target + column, values[formula])

    def _apply_fixups(self, corner: Sequence[IRValue], offsets: Sequence[Shape], targets: Sequence[IRValue]) -> None:
        """Give their true values to the cells at the ends of the rows that were not to be updated."""
        step = self._step
        is_mirrored = step.is_mirrored.compare("ne", 0)
        origins = []
        for target, offset in zip(targets, offsets, strict=True):
            old_row = _row_address(self._sources[GRID], corner, offset)
            origins.append(is_mirrored.select(target, old_row))
        with self.code.loop(0, step.fixup_count) as number:
            cell_offset, value_offset = _load_record(step.fixups.to("inttoptr", "ptr"), number, 2)
            for target, origin in zip(targets, origins, strict=True):
                cell = target + cell_offset
                cell.store((origin + value_offset).load(storage_type(self._update.dtype)))
