"""Generates the CPU's kernel for a schedule of tiles, as LLVM IR: one function for each dtype, whatever the sizes.

Threads claim groups of tiles from a shared counter. A tile is cut into panels of B a few vectors wide, and each
panel's result into blocks that fit the registers; a jump table leads to the microkernel for each size of block.
A complex matrix is taken as a real one of twice the width.

Operands are read in place, without packing. A transposed B is transposed back in registers, a panel at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from daskmap.kernels.codegen.cpu import Processor
from daskmap.kernels.codegen.ir import Function, Integer, IRValue, StackVariable
from daskmap.kernels.codegen.vectors import Lanes, transpose_block
from daskmap.kernels.gemm_batch.tiling import SHAPES
from daskmap.program.op import DType

TILE_SHAPE = len(SHAPES) - 1
"""The number of the shape that every tile has on a CPU, which is the largest."""

_PANEL_DEPTH = 128
"""The most rows of B in a panel, which then stays in the L1 cache."""
_MAX_BLOCK_ROWS = 8
"""The address of each row of a block takes a register, and there are few."""
_PREFETCH_BYTES = 32
"""How far each term of a block prefetches into the next tile's matrices. A batch beyond the caches gains twofold."""

# The bytes in a row of each table: `TileSchedule.tiles`, `Pairs.descriptors` and `Locations.places`.
_TILE_BYTES = 4 * 4
_PRODUCT_BYTES = 4 * 8
_PLACE_BYTES = 3 * 8


@dataclass(frozen=True, slots=True)
class _Matrix:
    """The address of a matrix, and its strides in bytes."""

    start: IRValue
    row_stride: IRValue
    column_stride: IRValue

    def at(self, row: Integer, column: Integer) -> "_Matrix":
        """Return the submatrix that starts at that element."""
        start = self.start + self.row_stride * row + self.column_stride * column
        return _Matrix(start, self.row_stride, self.column_stride)


@dataclass(frozen=True, slots=True)
class _Panel:
    """The operands and extents of one pass down some columns of a tile."""

    a: _Matrix
    b: _Matrix
    out: _Matrix
    first_term: IRValue
    """How many terms of each sum the earlier panels have added."""
    depth: IRValue
    columns: IRValue
    vectors: IRValue


@cache
def source(dtype: DType, target: Processor) -> str:
    """Return the kernel's LLVM IR. `_Generator._read_slots` lists its slots, and `cpu.CpuKernel` fills them."""
    return _Generator(dtype, target).generate()


def _first_part_sizes(max_size: int, max_extent: int) -> list[int]:
    """Return, for each extent from 0, the size of the first part when it is cut evenly into parts up to `max_size`."""
    sizes = [0]
    for extent in range(1, max_extent + 1):
        parts = -(-extent // max_size)
        sizes.append(-(-extent // parts))
    return sizes


def _load_fields(row: IRValue, size: int, count: int) -> list[IRValue]:
    """Load the first `count` integers, of `size` bytes each, from a row of a table."""
    return [row.load_entry(n, size) for n in range(count)]


class _Generator:
    """Writes the kernel of one dtype. Arithmetic on a Value emits an instruction, so its order shapes the code."""

    def __init__(self, dtype: DType, target: Processor) -> None:
        self._code = Function()
        self._itemsize = dtype.itemsize
        self._real = np.finfo(dtype).dtype
        self._parts = 2 if dtype.kind == "c" else 1  # The real numbers in an element.
        self._vector_bytes = target.vector_bytes
        self._vector_length = target.vector_bytes // dtype.itemsize
        self._lanes = Lanes(self._code, self._vector_length * self._parts)
        self._vector_type = self._lanes.type(self._real)
        self._max_vectors = target.registers // 8
        self._buffer_row_bytes = self._vector_bytes * self._max_vectors
        # For each width of block in vectors, the most rows whose sums fit the registers beside a row of B.
        self._max_rows: dict[int, int] = {}
        for vectors in range(1, self._max_vectors + 1):
            free_registers = target.registers - 2 - vectors
            registers_per_row = vectors * self._parts
            self._max_rows[vectors] = min(free_registers // registers_per_row, _MAX_BLOCK_ROWS)

    def generate(self) -> str:
        code = self._code
        self._read_slots()
        self._last_tile = self._starts.load_entry(self._groups, size=4) - 1
        # Where the next tile's A, B and result are prefetched from. Any address will do to begin with.
        self._prefetch_cursors = [code.variable(self._out) for _ in range(3)]
        claimed = self._counters
        finished = self._counters + 8

        next_group = code.variable(claimed.atomic_increment())
        with code.while_less(next_group, self._groups) as group:
            start, stop = _load_fields(self._starts + 4 * group, size=4, count=2)
            with code.loop(start, stop) as tile:
                self._multiply_tile(tile)
            finished.atomic_increment()
            next_group.set(claimed.atomic_increment())
        self._wait_for_other_threads(finished)
        return str(code)

    def _read_slots(self) -> None:
        next_slot = self._code.next_slot
        self._spins = next_slot()
        self._counters = next_slot("ptr")
        self._groups = next_slot()
        self._starts = next_slot("ptr")
        self._tiles = next_slot("ptr")
        self._products = next_slot("ptr")
        self._transposes = {name: next_slot() for name in ("a", "b")}
        self._locations = {name: (next_slot("ptr"), next_slot("ptr")) for name in ("a", "b")}
        self._c = next_slot("ptr")
        self._out = next_slot("ptr")
        self._is_scaled = next_slot()
        self._alpha = self._read_scalar()
        self._beta = self._read_scalar()

    def _read_scalar(self) -> list[IRValue]:
        """Return the parts of the next scalar. It has a slot for an imaginary part even if the dtype is real."""
        parts = []
        for _ in range(2):
            part = self._code.next_slot("double")
            parts.append(part if self._real.itemsize == 8 else part.to("fptrunc", "float"))
        return parts[: self._parts]

    def _wait_for_other_threads(self, finished: IRValue) -> None:
        """Spin until all groups are finished, but for no more turns than the caller allows."""
        next_turn = self._code.variable(self._code.integer(0))
        with self._code.while_less(next_turn, self._spins) as turn:
            is_unfinished = finished.atomic_load().compare("slt", self._groups)
            next_turn.set(is_unfinished.select(turn + 1, self._spins))

    def _multiply_tile(self, tile: IRValue) -> None:
        """Make one tile of a result, a panel of B at a time."""
        code = self._code
        shape = SHAPES[TILE_SHAPE]
        length = self._vector_length
        product, top, left = _load_fields(self._tiles + _TILE_BYTES * tile, size=4, count=3)
        m, n, k, offset = _load_fields(self._products + _PRODUCT_BYTES * product, size=8, count=4)
        a = self._locate("a", product).at(top, 0)
        b = self._locate("b", product).at(0, left)
        result = _Matrix(self._out + offset, n * self._itemsize, code.integer(self._itemsize))
        out = result.at(top, left)
        rows = code.minimum(m - top, shape.rows)
        columns = code.minimum(n - left, shape.columns)
        self._aim_prefetches(code.minimum(tile + 1, self._last_tile))
        panel_widths = code.table(_first_part_sizes(self._max_vectors, shape.columns // length))

        # An empty sum still takes one pass, which writes the result.
        terms = k.compare("eq", 0).select(1, k)
        with code.loop(0, terms, _PANEL_DEPTH) as first_term:
            next_column = code.variable(code.integer(0))
            with code.while_less(next_column, columns) as column:
                vectors_left = (columns - column + (length - 1)).binary("udiv", length)
                vectors = panel_widths.load_entry(vectors_left, size=1)
                next_column.set(column + vectors * length)
                depth = code.minimum(k - first_term, _PANEL_DEPTH)
                width = code.minimum(columns - column, vectors * length)
                panel = _Panel(
                    a=a.at(0, first_term),
                    b=self._make_rows_contiguous(b.at(first_term, column), depth, width),
                    out=out.at(0, column),
                    first_term=first_term,
                    depth=depth,
                    columns=width,
                    vectors=vectors,
                )
                self._multiply_panel(panel, rows)

    def _aim_prefetches(self, tile: IRValue) -> None:
        """Have the microkernels prefetch from where that tile's matrices start, a little with each term."""
        product, top = _load_fields(self._tiles + _TILE_BYTES * tile, size=4, count=2)
        _, n, _, offset = _load_fields(self._products + _PRODUCT_BYTES * product, size=8, count=4)
        a = self._locate("a", product).at(top, 0)
        b = self._locate("b", product)
        out_start = self._out + offset + top * n * self._itemsize
        starts = a.start, b.start, out_start
        for cursor, start in zip(self._prefetch_cursors, starts, strict=True):
            cursor.set(start)

    def _locate(self, name: str, product: IRValue) -> _Matrix:
        """Return a product's operand "a" or "b". If it is transposed, its two strides are read the other way round."""
        base, places = self._locations[name]
        swap = 8 * self._transposes[name]
        place = places + _PLACE_BYTES * product
        row_stride_field = place + 8 + swap
        column_stride_field = place + 16 + swap * -1
        offset = place.load("i64")
        row_stride = row_stride_field.load("i64")
        column_stride = column_stride_field.load("i64")
        return _Matrix(base + offset, row_stride, column_stride)

    def _make_rows_contiguous(self, b: _Matrix, depth: IRValue, columns: IRValue) -> _Matrix:
        """Return a panel of B with contiguous rows. One whose columns are contiguous is transposed into a buffer."""
        code = self._code
        start = code.variable(b.start)
        row_stride = code.variable(b.row_stride)
        with code.if_(b.column_stride.compare("ne", self._itemsize)):
            buffer = code.buffer(f"[{_PANEL_DEPTH * self._buffer_row_bytes} x i8]")
            start.set(buffer)
            row_stride.set(code.integer(self._buffer_row_bytes))
            self._transpose_panel(b, depth, columns, buffer)
        return _Matrix(start.get(), row_stride.get(), code.integer(self._itemsize))

    def _transpose_panel(self, b: _Matrix, depth: IRValue, columns: IRValue, buffer: IRValue) -> None:
        """Transpose in registers, a square at a time. A square past the edge reads the last column again."""
        code = self._code
        side = self._vector_length
        with code.loop(0, columns, side) as j:
            sources = [b.start + code.minimum(j + n, columns - 1) * b.column_stride for n in range(side)]
            with code.loop(0, depth, side) as k:
                lanes = self._lanes.first((depth - k) * self._parts)
                square = [lanes.load(column + k * self._itemsize, self._real) for column in sources]
                for n, row in enumerate(transpose_block(square)):
                    (buffer + (k + n) * self._buffer_row_bytes + j * self._itemsize).store(row)

    def _multiply_panel(self, panel: _Panel, rows: IRValue) -> None:
        """Make a panel's share of the sums, a register block at a time."""
        code = self._code
        heights = self._block_heights(panel.vectors)
        edge_columns = panel.columns - (panel.vectors - 1) * self._vector_length
        edge = self._lanes.first(edge_columns * self._parts)
        # Sums that must be scaled, or added to others, pass through a buffer, so that one epilogue serves all blocks.
        is_direct = (self._is_scaled + panel.first_term).compare("eq", 0)
        buffer = code.buffer(f"[{_MAX_BLOCK_ROWS * self._buffer_row_bytes} x i8]")
        row_stride = is_direct.select(panel.out.row_stride, code.integer(self._buffer_row_bytes))
        block_sizes = {
            (vectors - 1) * _MAX_BLOCK_ROWS + height: (height, vectors)
            for vectors, max_rows in self._max_rows.items()
            for height in range(1, max_rows + 1)
        }
        next_row = code.variable(code.integer(0))
        with code.while_less(next_row, rows) as row:
            height = heights.load_entry(rows - row, size=1)
            next_row.set(row + height)
            a = panel.a.at(row, 0)
            out = panel.out.at(row, 0)
            target = _Matrix(is_direct.select(out.start, buffer), row_stride, out.column_stride)
            for key in code.cases((panel.vectors - 1) * _MAX_BLOCK_ROWS + height, block_sizes):
                block_rows, block_vectors = block_sizes[key]
                columns = [self._lanes] * (block_vectors - 1) + [edge]
                sums = self._accumulate_block(a, panel, block_rows, columns)
                self._store_block(sums, target, columns)
            with code.if_(is_direct.binary("xor", 1)):
                self._scale_and_add(target, out, height, panel)

    def _block_heights(self, vectors: IRValue) -> IRValue:
        """Return a table that gives, for each count of rows left, the height of the next block of that width."""
        tallest = SHAPES[TILE_SHAPE].rows
        entries = []
        for max_rows in self._max_rows.values():
            entries += _first_part_sizes(max_rows, tallest)
        return self._code.table(entries) + (vectors - 1) * (tallest + 1)

    def _accumulate_block(
        self, a: _Matrix, panel: _Panel, rows: int, columns: Sequence[Lanes]
    ) -> list[list[StackVariable]]:
        """Write the microkernel for one size of block. Returns its sums, by row and then by vector.

        The real and the imaginary part of a complex row of A each have a row of sums.
        """
        code = self._code
        a_rows = []
        for i in range(rows):
            for part in range(self._parts):
                a_rows.append(a.start + a.row_stride * i + part * self._real.itemsize)
        zero = code.zeros(self._vector_type)
        sums = [[code.variable(zero) for _ in columns] for _ in a_rows]
        with code.loop(0, panel.depth) as k:
            b_start = panel.b.start + panel.b.row_stride * k
            a_offset = a.column_stride * k
            for cursor in self._prefetch_cursors:
                (cursor.get() + k * _PREFETCH_BYTES).prefetch()
            b_row = []
            for n, lanes in enumerate(columns):
                b_row.append(lanes.load(b_start + n * self._vector_bytes, self._real))
            for a_row, totals in zip(a_rows, sums, strict=True):
                a_element = Lanes(code, 1).load(a_row + a_offset, self._real)
                a_vector = a_element.broadcast(self._lanes.count)
                for total, b_vector in zip(totals, b_row, strict=True):
                    total.set(self._multiply_add(a_vector, b_vector, total.get()))
        for cursor in self._prefetch_cursors:
            cursor.set(cursor.get() + panel.depth * _PREFETCH_BYTES)
        return sums

    def _store_block(self, sums: list[list[StackVariable]], target: _Matrix, columns: Sequence[Lanes]) -> None:
        for i in range(len(sums) // self._parts):
            sums_by_part = sums[i * self._parts : (i + 1) * self._parts]
            for n, lanes in enumerate(columns):
                parts = [totals[n].get() for totals in sums_by_part]
                pointer = target.start + target.row_stride * i + n * self._vector_bytes
                lanes.store(pointer, self._join_parts(*parts))

    def _scale_and_add(self, sums: _Matrix, out: _Matrix, rows: IRValue, panel: _Panel) -> None:
        """Store alpha times a block's sums, plus beta times C for the first panel or `out` itself for a later one."""
        code = self._code
        c_address = self._c.to("ptrtoint", "i64")
        with code.loop(0, panel.columns, self._vector_length) as j, code.loop(0, rows) as i:
            lanes = self._lanes.first((panel.columns - j) * self._parts)
            pointer = out.at(i, j).start
            unscaled = lanes.load(sums.at(i, j).start, self._real)
            total = code.variable(self._scale(unscaled, self._alpha))
            with code.if_less(0, panel.first_term):
                total.set(total.get().binary("fadd", lanes.load(pointer, self._real)))
            is_first_panel = panel.first_term.compare("eq", 0)
            has_c = c_address.compare("ne", 0)
            with code.if_(is_first_panel.binary("and", has_c)):
                offset = pointer.to("ptrtoint", "i64") - self._out.to("ptrtoint", "i64")
                c_pointer = self._c + offset
                product = total.get()
                addend = self._scale(lanes.load(c_pointer, self._real), self._beta)
                total.set(product.binary("fadd", addend))
            lanes.store(pointer, total.get())

    def _scale(self, value: IRValue, factor: Sequence[IRValue]) -> IRValue:
        """Multiply a vector by a scalar that is given as its parts."""
        products = [value.binary("fmul", part.broadcast(value.lanes)) for part in factor]
        return self._join_parts(*products)

    def _join_parts(self, real: IRValue, imaginary: IRValue | None = None) -> IRValue:
        """Return `real + i · imaginary`, where each is itself a vector of complex numbers."""
        if imaginary is None:
            return real
        signs = ", ".join(f"{real.element} {1.0 if lane % 2 else -1.0}" for lane in range(real.lanes))
        swapped = imaginary.shuffle([lane ^ 1 for lane in range(real.lanes)])
        return self._multiply_add(swapped, IRValue(self._code, real.type, f"<{signs}>"), real)

    def _multiply_add(self, a: IRValue, b: IRValue, c: IRValue) -> IRValue:
        return self._code.intrinsic("fmuladd", self._vector_type, a, b, c)
