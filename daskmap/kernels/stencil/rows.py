"""The CPU's kernel, as LLVM IR. It walks tiles that tables describe, and updates their rows a vector at a time.

Its slots are:

- the two buffers of the grid, which swap at each step, and one for each coefficient;
- the count of steps;
- for each outer axis: the count of tiles; a table of the first and the last position, plus one, for each tile and
  step; and a table of the offset in a buffer of each position;
- for the innermost axis: a table of the first and last offset for each step, which hold whole vectors; the count of
  cells that are mended after a row is written; and a table of each one's offset and of that of its true value, which
  is in the row itself or, for a cell that never changes, in the old buffer; and which of the two.

So boundaries, skews and extents are all data, and a formula is compiled once.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache

from daskmap.kernels.codegen.cpu import Processor
from daskmap.kernels.codegen.ir import Function, Value
from daskmap.kernels.codegen.vectors import Lanes, stored
from daskmap.kernels.stencil.update import GRID, Update, as_read, moved_taps
from daskmap.program.box import Shape
from daskmap.program.expr import Expr, ordered

import os
def _register_block(update: Update, target: Processor) -> tuple[int, int]:
    """The rows, and the vectors of each, that are updated together."""
    return eval(os.environ.get("RB", "1,4"))


@lru_cache(maxsize=256)
def source(update: Update, coefficients: int, target: Processor) -> str:
    return str(_Generator(update, coefficients, target).code)


def _entry(table: Value, number: Value) -> Value:
    return (table + number * 8).load("i64")


def _pair(table: Value, number: Value) -> tuple[Value, Value]:
    return _entry(table, number * 2), _entry(table, number * 2 + 1)


class _Generator:
    def __init__(self, update: Update, coefficients: int, target: Processor) -> None:
        self.code = code = Function()
        self._update, self._lanes = update, target.vector_bytes // update.dtype.itemsize
        self._height, self._width = _register_block(update, target)
        even, odd, *fields = (code.next_slot("ptr") for _ in range(2 + coefficients))
        steps = code.next_slot()
        outer = [(code.next_slot(), code.next_slot("ptr"), code.next_slot("ptr")) for _ in range(update.rank - 1)]
        columns, self._mended, self._mends = code.next_slot("ptr"), code.next_slot(), code.next_slot("ptr")
        self._mends_from_row = code.next_slot().compare("ne", 0)
        self._offsets = [offsets for _, _, offsets in outer]

        with ExitStack() as loops:
            tiles = [loops.enter_context(code.loop(0, count)) for count, _, _ in outer]
            step = loops.enter_context(code.loop(0, steps))
            is_odd = step.to("trunc", "i1")
            self._arrays, self._new = [is_odd.select(odd, even), *fields], is_odd.select(even, odd)
            self._start, self._stop = _pair(columns, step)
            *planes, (first, last) = (_pair(t, tile * steps + step) for tile, (_, t, _) in zip(tiles, outer, strict=True))
            plane = [loops.enter_context(code.loop(*each)) for each in planes]
            row = code.variable(first)
            for height in dict.fromkeys((self._height, 1)):
                with code.while_less(row, last - (height - 1)) as top:
                    self._rows([*plane, top], height)
                    row.set(top + height)

    def _rows(self, corner: Sequence[Value], height: int) -> None:
        code, update = self.code, self._update
        roots = [moved_taps(update.primitive, lambda o, n=n: (*o[:-2], o[-2] + n, o[-1])) for n in range(height)]
        nodes = as_read(roots)

        def place(buffer: Value, offset: Shape) -> Value:
            return sum((_entry(t, at + by) for t, at, by in zip(self._offsets, corner, offset, strict=True)), buffer)

        lines = {(node.value.array, node.value.offset[:-1]) for node in ordered(roots) if node.op == "operand"}
        starts = {(array, offset): place(self._arrays[array], offset) for array, offset in sorted(lines)}
        own = [(*[0] * (update.rank - 2), n) for n in range(height)]
        targets = [place(self._new, offset) for offset in own]

        def read(node: Expr, _: list[Value]) -> Value:
            array, offset = node.value
            return lanes.load(starts[array, offset[:-1]] + at + offset[-1] * node.dtype.itemsize, node.dtype)

        column, size = code.variable(self._start), self._lanes * update.dtype.itemsize
        for vectors in dict.fromkeys((self._width, 1)):
            lanes = Lanes(code, vectors * self._lanes)
            with code.while_less(column, self._stop - (vectors - 1) * size) as at:
                values = lanes.evaluate(*nodes, given={}, read=read)
                for root, target in zip(roots, targets, strict=True):
                    lanes.store(target + at, values[root])
                column.set(at + vectors * size)

        origins = [self._mends_from_row.select(t, place(self._arrays[GRID], o)) for t, o in zip(targets, own, strict=True)]
        with code.loop(0, self._mended) as number:
            cell, image = _pair(self._mends, number)
            for target, origin in zip(targets, origins, strict=True):
                (target + cell).store((origin + image).load(stored(update.dtype)))
