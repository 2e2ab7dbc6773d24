"""The CPU's kernel, as LLVM IR. It walks tiles that tables describe, and updates their rows in vectors.

Boundaries, skews, extents and buffers are all data, so a formula is compiled once. Its slots are:

- the count of steps, and a table with a `Step` for each;
- a `Rows` for each coefficient;
- for each outer axis, the count of tiles, and a table of the first position and the last plus one, by tile and step.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any, NamedTuple

from daskmap.kernels.arrays import CACHE_LINE
from daskmap.kernels.codegen.cpu import Processor, processor
from daskmap.kernels.codegen.ir import Function, Value
from daskmap.kernels.codegen.vectors import Lanes, stored
from daskmap.kernels.stencil.taps import GRID, as_read, shifted
from daskmap.kernels.stencil.update import Update
from daskmap.program.box import Shape
from daskmap.program.expr import Expr, topological_order

MOST_ROWS = 4


class Rows(NamedTuple):
    """A row starts at the base, plus an offset in bytes from a table for each outer axis. A plane has one such axis."""

    base: Any
    first: Any
    second: Any = 0


class Step(NamedTuple):
    start: Any
    stop: Any
    """The bytes of each row to update, which hold one register block at least."""
    mended: Any
    mends: Any
    """How many cells of a row then get their true value; and a table of each one's offset, and that of the value."""
    is_mirrored: Any
    """Whether the values lie in the new row. Otherwise they lie in the old one."""
    # A `Rows` to read follows, and one to write.


def register_block(update: Update, target: Processor) -> tuple[int, int]:
    """The rows that are updated together, and the cells of each. The more loads rows can share, the more of them."""
    taps = set(update.taps)
    shared = sum((array, (*at[:-2], at[-2] + 1, at[-1])) in taps for array, at in taps) / max(len(taps), 1)
    height = MOST_ROWS if shared > 3 / 4 else 2 if shared > 1 / 3 else 1
    return height, min(target.registers // (2 * height), 4) * target.vector_bytes // update.dtype.itemsize


def padding(update: Update) -> int:
    """Cells that a row of a buffer has to spare, for aligning it and for blocks that reach past its ends."""
    return 3 * register_block(update, processor())[1] + 2 * update.radius[-1]


@lru_cache(maxsize=256)
def source(update: Update, coefficients: int, target: Processor) -> str:
    return str(_Generator(update, coefficients, target).code)


def _record(table: Value, number: Value, length: int) -> Iterator[Value]:
    return (table.entry(number * length + field) for field in range(length))


def _rows(words: Iterator[Value]) -> Rows:
    return Rows(*(next(words).to("inttoptr", "ptr") for _ in Rows._fields))


class _Generator:
    def __init__(self, update: Update, coefficients: int, target: Processor) -> None:
        self.code = code = Function()
        self._update, (height, self._cells) = update, register_block(update, target)
        steps, table = code.next_slot(), code.next_slot("ptr")
        fields = [_rows(iter(code.next_slot, None)) for _ in range(coefficients)]
        outer = [(code.next_slot(), code.next_slot("ptr")) for _ in range(update.rank - 1)]

        with ExitStack() as loops:
            tiles = [(loops.enter_context(code.loop(0, count)), ranges) for count, ranges in outer]
            step = loops.enter_context(code.loop(0, steps))
            words = _record(table, step, len(Step._fields) + 2 * len(Rows._fields))
            self._step = Step(*(next(words) for _ in Step._fields))
            self._arrays, self._new = [_rows(words), *fields], _rows(words)
            *planes, (first, last) = (tuple(_record(ranges, tile * steps + step, 2)) for tile, ranges in tiles)
            plane = [loops.enter_context(code.loop(*each)) for each in planes]
            row = code.variable(first)
            for count in dict.fromkeys((height, 1)):
                with code.while_less(row, last - (count - 1)) as top:
                    self._update_rows([*plane, top], count)
                    row.set(top + count)

    def _update_rows(self, corner: Sequence[Value], count: int) -> None:
        code, update, step = self.code, self._update, self._step
        shifts = [(*[0] * (update.rank - 2), n) for n in range(count)]
        roots = [shifted(update.primitive, (*shift, 0)) for shift in shifts]

        def place(rows: Rows, offset: Shape) -> Value:
            return sum((t.entry(at + by) for t, at, by in zip(rows[1:], corner, offset, strict=False)), rows.base)

        lines = {
            (node.value.array, node.value.offset[:-1]) for node in topological_order(roots) if node.op == "operand"
        }
        starts = {(array, offset): place(self._arrays[array], offset) for array, offset in sorted(lines)}
        targets = [place(self._new, shift) for shift in shifts]

        # The next rows to write, and the next of those that no update has read yet. Tables have entries to spare.
        *plane, row = max((offset for array, offset in lines if array == GRID), default=shifts[0])
        ahead = [place(self._new, (*shift[:-1], shift[-1] + count)) for shift in shifts]
        ahead += [place(self._arrays[GRID], (*plane, row + n + 1)) for n in range(count)]

        def read(node: Expr, _: list[Value]) -> Value:
            array, offset = node.value
            return lanes.load(starts[array, offset[:-1]] + at + offset[-1] * node.dtype.itemsize, node.dtype)

        lanes, size = Lanes(code, self._cells), self._cells * update.dtype.itemsize
        with code.loop(step.start, step.stop, size) as column:
            at = code.least(column, step.stop - size)  # The last block moves back, and updates some cells again.
            for start, line in itertools.product(ahead, range(0, size, CACHE_LINE)):
                (start + at + line).prefetch(level=1)
            values = lanes.evaluate(*as_read(roots), given={}, read=read)
            for root, target in zip(roots, targets, strict=True):
                lanes.store(target + at, values[root])

        olds, is_mirrored = (place(self._arrays[GRID], shift) for shift in shifts), step.is_mirrored.compare("ne", 0)
        origins = list(map(is_mirrored.select, targets, olds))
        with code.loop(0, step.mended) as number:
            cell, value = _record(step.mends.to("inttoptr", "ptr"), number, 2)
            for target, origin in zip(targets, origins, strict=True):
                (target + cell).store((origin + value).load(stored(update.dtype)))
