"""The CPU's kernel for a schedule of tiles, as LLVM IR: one function for each dtype, whatever the sizes.

Threads claim groups of tiles from a shared counter. A tile is cut into panels of B a few vectors wide, and each
panel's result into blocks that fit the registers; a jump table leads to the microkernel for each size of block.
A complex matrix is taken as a real one of twice the width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from daskmap.kernels.codegen.cpu import Processor
from daskmap.kernels.codegen.ir import Function, Integer, Value
from daskmap.kernels.codegen.vectors import Lanes, transposed
from daskmap.kernels.gemm_batch.tiling import SHAPES
from daskmap.program.op import DType

TILE = len(SHAPES) - 1
"""The shape of every tile."""

_DEPTH = 128
"""Of a panel, which then stays in the first cache."""
_MOST_ROWS = 8
"""Of a block. The address of each takes a register."""
_PREFETCHED = 32
"""Bytes of each of the next tile's matrices, for each term of a block. A batch beyond the caches runs twice as fast."""


@dataclass(frozen=True, slots=True)
class _Matrix:
    start: Value
    down: Value
    across: Value
    """Strides, in bytes."""

    def from_(self, row: Integer, column: Integer) -> "_Matrix":
        return _Matrix(self.start + self.down * row + self.across * column, self.down, self.across)


@dataclass(frozen=True, slots=True)
class _Panel:
    """The operands of one pass down some columns of a tile."""

    a: _Matrix
    b: _Matrix
    out: _Matrix
    depth: Value
    columns: Value
    vectors: Value


@cache
def source(dtype: DType, target: Processor) -> str:
    """Its slots are in `_Generator.__init__`, and `cpu.Kernel` fills them."""
    return str(_Generator(dtype, target).code)


def _first_parts(most: int, longest: int) -> list[int]:
    """For each extent, the first of its most even parts."""
    return [extent and -(-extent // -(-extent // most)) for extent in range(longest + 1)]


class _Generator:
    def __init__(self, dtype: DType, target: Processor) -> None:
        self.code = code = Function()
        self._size, self._real, self._parts = dtype.itemsize, np.finfo(dtype).dtype, 1 + (dtype.kind == "c")
        self._bytes, self._side = target.vector_bytes, target.vector_bytes // dtype.itemsize
        self._lanes = Lanes(code, self._side * self._parts)
        self._vector = self._lanes.type(self._real)
        self._most_rows = {
            vectors: min((target.registers - 2 - vectors) // (vectors * self._parts), _MOST_ROWS)
            for vectors in range(1, target.registers // 8 + 1)
        }
        self._row_bytes = self._bytes * len(self._most_rows)

        patience, counters = code.next_slot(), code.next_slot("ptr")
        groups, starts, self._tiles, self._products = code.next_slot(), *(code.next_slot("ptr") for _ in range(3))
        self._transposes = code.next_slot(), code.next_slot()
        self._operands = [(code.next_slot("ptr"), code.next_slot("ptr")) for _ in "ab"]
        self._c, self._out, self._is_scaled = code.next_slot("ptr"), code.next_slot("ptr"), code.next_slot()
        self._alpha, self._beta = ([self._next_real() for _ in range(2)][: self._parts] for _ in range(2))

        self._last_tile = starts.entry(groups, size=4) - 1
        self._ahead = [code.variable(self._out) for _ in "abc"]
        claimed, finished = counters, counters + 8
        with code.while_less(group := code.variable(claimed.count()), groups) as number:
            with code.loop(*_fields(starts + 4 * number, 4, 2)) as tile:
                self._tile(tile)
            finished.count()
            group.set(claimed.count())
        with code.while_less(turn := code.variable(code.integer(0)), patience) as number:
            turn.set(finished.counted().compare("slt", groups).select(number + 1, patience))

    def _next_real(self) -> Value:
        value = self.code.next_slot("double")
        return value if self._real.itemsize == 8 else value.to("fptrunc", "float")

    def _tile(self, number: Value) -> None:
        code, shape = self.code, SHAPES[TILE]
        product, top, left = _fields(self._tiles + 16 * number, 4, 3)
        m, n, k, offset = _fields(self._products + 32 * product, 8, 4)
        a, b = self._operand(0, product).from_(top, 0), self._operand(1, product).from_(0, left)
        out = _Matrix(self._out + offset, n * self._size, code.integer(self._size)).from_(top, left)
        rows, columns = code.least(m - top, shape.rows), code.least(n - left, shape.columns)
        self._look_ahead(code.least(number + 1, self._last_tile))
        widths = code.table(_first_parts(len(self._most_rows), shape.columns // self._side))

        with (
            code.loop(0, k.compare("eq", 0).select(1, k), _DEPTH) as done,
            code.while_less(next_column := code.variable(code.integer(0)), columns) as column,
        ):
            vectors = widths.entry((columns - column + (self._side - 1)).binary("udiv", self._side), size=1)
            next_column.set(column + vectors * self._side)
            sizes = code.least(k - done, _DEPTH), code.least(columns - column, vectors * self._side), vectors
            operands = a.from_(0, done), self._with_whole_rows(b.from_(done, column), *sizes[:2]), out.from_(0, column)
            self._panel(_Panel(*operands, *sizes), rows, done)

    def _look_ahead(self, number: Value) -> None:
        """The microkernels prefetch from where this tile's matrices start, a little with each term."""
        product, top = _fields(self._tiles + 16 * number, 4, 2)
        _, n, _, offset = _fields(self._products + 32 * product, 8, 4)
        a, b = self._operand(0, product).from_(top, 0), self._operand(1, product)
        starts = a.start, b.start, self._out + offset + top * n * self._size
        for ahead, start in zip(self._ahead, starts, strict=True):
            ahead.set(start)

    def _operand(self, which: int, product: Value) -> _Matrix:
        (base, places), turn = self._operands[which], 8 * self._transposes[which]
        place = places + 24 * product
        fields = place, place + 8 + turn, place + 16 + turn * -1
        offset, down, across = (each.load("i64") for each in fields)
        return _Matrix(base + offset, down, across)

    def _with_whole_rows(self, b: _Matrix, depth: Value, columns: Value) -> _Matrix:
        """A panel whose columns are contiguous is transposed into a buffer."""
        code, side = self.code, self._side
        start, down = code.variable(b.start), code.variable(b.down)
        with code.if_(b.across.compare("ne", self._size)):
            start.set(buffer := code.buffer(f"[{_DEPTH * self._row_bytes} x i8]"))
            down.set(code.integer(self._row_bytes))
            with code.loop(0, columns, side) as j:
                sources = [b.start + code.least(j + n, columns - 1) * b.across for n in range(side)]
                with code.loop(0, depth, side) as k:
                    lanes = self._lanes.first((depth - k) * self._parts)
                    block = transposed([lanes.load(each + k * self._size, self._real) for each in sources])
                    for n, row in enumerate(block):
                        (buffer + (k + n) * self._row_bytes + j * self._size).store(row)
        return _Matrix(start.get(), down.get(), code.integer(self._size))

    def _panel(self, panel: _Panel, rows: Value, done: Value) -> None:
        code, tallest = self.code, SHAPES[TILE].rows
        heights = code.table([n for most in self._most_rows.values() for n in _first_parts(most, tallest)])
        heights += (panel.vectors - 1) * (tallest + 1)
        edge = self._lanes.first((panel.columns - (panel.vectors - 1) * self._side) * self._parts)
        # Sums that must be scaled, or added to others, pass through a buffer, so that one epilogue serves all blocks.
        is_direct = (self._is_scaled + done).compare("eq", 0)
        buffer = code.buffer(f"[{_MOST_ROWS * self._row_bytes} x i8]")
        stride = is_direct.select(panel.out.down, code.integer(self._row_bytes))
        sizes = {
            (vectors - 1) * _MOST_ROWS + height: (height, vectors)
            for vectors, most in self._most_rows.items()
            for height in range(1, most + 1)
        }
        with code.while_less(next_row := code.variable(code.integer(0)), rows) as row:
            next_row.set(row + (height := heights.entry(rows - row, size=1)))
            a, out = panel.a.from_(row, 0), panel.out.from_(row, 0)
            target = _Matrix(is_direct.select(out.start, buffer), stride, out.across)
            for key in code.cases((panel.vectors - 1) * _MOST_ROWS + height, sizes):
                self._microkernel(a, panel, target, sizes[key][0], [self._lanes] * (sizes[key][1] - 1) + [edge])
            with code.if_(is_direct.binary("xor", 1)):
                self._epilogue(target, out, height, panel.columns, done)

    def _microkernel(self, a: _Matrix, panel: _Panel, target: _Matrix, rows: int, columns: Sequence[Lanes]) -> None:
        code, zero = self.code, self.code.zeros(self._vector)
        # For complex numbers, A's real and imaginary parts each have their own sums.
        factors = [
            a.start + a.down * i + part * self._real.itemsize for i in range(rows) for part in range(self._parts)
        ]
        sums = [[code.variable(zero) for _ in columns] for _ in factors]
        with code.loop(0, panel.depth) as k:
            b_row, along = panel.b.start + panel.b.down * k, a.across * k
            for ahead in self._ahead:
                (ahead.get() + k * _PREFETCHED).prefetch()
            b = [lanes.load(b_row + n * self._bytes, self._real) for n, lanes in enumerate(columns)]
            for place, totals in zip(factors, sums, strict=True):
                factor = Lanes(code, 1).load(place + along, self._real).spread(self._lanes.count)
                for total, other in zip(totals, b, strict=True):
                    total.set(self._multiply_add(factor, other, total.get()))
        for ahead in self._ahead:
            ahead.set(ahead.get() + panel.depth * _PREFETCHED)
        for i in range(rows):
            for n, lanes in enumerate(columns):
                parts = [totals[n].get() for totals in sums[i * self._parts : (i + 1) * self._parts]]
                lanes.store(target.start + target.down * i + n * self._bytes, self._joined(*parts))

    def _epilogue(self, sums: _Matrix, out: _Matrix, rows: Value, columns: Value, done: Value) -> None:
        code = self.code
        has_c = self._c.to("ptrtoint", "i64")
        with code.loop(0, columns, self._side) as j, code.loop(0, rows) as i:
            lanes, place = self._lanes.first((columns - j) * self._parts), out.from_(i, j).start
            total = code.variable(self._scaled(lanes.load(sums.from_(i, j).start, self._real), self._alpha))
            with code.if_less(0, done):
                total.set(total.get().binary("fadd", lanes.load(place, self._real)))
            with code.if_(done.compare("eq", 0).binary("and", has_c.compare("ne", 0))):
                c = self._c + (place.to("ptrtoint", "i64") - self._out.to("ptrtoint", "i64"))
                total.set(total.get().binary("fadd", self._scaled(lanes.load(c, self._real), self._beta)))
            lanes.store(place, total.get())

    def _scaled(self, value: Value, factor: Sequence[Value]) -> Value:
        return self._joined(*(value.binary("fmul", part.spread(value.lanes)) for part in factor))

    def _joined(self, real: Value, imaginary: Value | None = None) -> Value:
        """`real + i · imaginary`, where each holds complex numbers."""
        if imaginary is None:
            return real
        signs = ", ".join(f"{real.element} {1.0 if lane % 2 else -1.0}" for lane in range(real.lanes))
        swapped = imaginary.shuffled([lane ^ 1 for lane in range(real.lanes)])
        return self._multiply_add(swapped, Value(self.code, real.type, f"<{signs}>"), real)

    def _multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.code.intrinsic("fmuladd", self._vector, a, b, c)


def _fields(row: Value, size: int, count: int) -> list[Value]:
    """The first integers of a descriptor."""
    return [row.entry(n, size) for n in range(count)]
