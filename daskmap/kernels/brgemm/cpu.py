"""Generates batch-reduce GEMM as LLVM IR. A block of the result stays in registers through the whole batch.

It avoids the CPU's bfloat16 instructions, which flush denormals. So bfloat16 and VNNI order save memory and not time.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from daskmap.kernels.brgemm.product import OperandLayout, Product
from daskmap.kernels.codegen.cpu import Processor
from daskmap.kernels.codegen.functions import expand
from daskmap.kernels.codegen.functions.basics import UINT32
from daskmap.kernels.codegen.ir import Function, Integer, IRValue, StackVariable
from daskmap.kernels.codegen.vectors import Lanes
from daskmap.kernels.loops.nest import scalars_of
from daskmap.program.expr import FLOAT32, Expr, cast, operand, topological_order
from daskmap.program.op import DType

_UNROLL = 4
"""How many steps of k one pass of the innermost loop takes."""
_IN_FLIGHT = 8
"""How many independent multiply-adds it takes to hide their latency."""
_MAX_BLOCK_ROWS = 12
_MAX_BLOCK_VECTORS = 5
_MAX_UNROLLED_EPILOGUE = 8
"""An epilogue with more operations loops over the block's rows, since unrolled it would take long to compile."""

Accumulators = list[list[StackVariable]]
"""The sums of a register block, by row and then by vector."""


class _Range(NamedTuple):
    """The bounds of a loop that takes `step` rows, vectors or terms at a time."""

    start: int
    stop: int
    step: int

    @property
    def passes(self) -> int:
        return (self.stop - self.start) // self.step


@lru_cache(maxsize=1024)
def source(product: Product, target: Processor) -> str:
    """Return the LLVM IR of the product's kernel."""
    return _Generator(product, target).generate()


def _split_evenly(extent: int, max_size: int) -> list[_Range]:
    """Cut an extent into parts of at most `max_size`, as even as can be. Returns a range for each size of part."""
    parts = -(-extent // max_size)
    size, larger_parts = divmod(extent, parts)
    boundary = larger_parts * (size + 1)
    smaller = _Range(boundary, extent, size)
    return [_Range(0, boundary, size + 1), smaller] if larger_parts else [smaller]


def _choose_register_block(m: int, vectors: int, registers: int) -> tuple[int, int]:
    """Return the most rows and vectors that a block may have, so that the result takes the fewest cycles.

    The model is a core that starts two loads and two multiply-adds in each cycle.
    """

    def cost(block: tuple[int, int]) -> float:
        max_rows, max_vectors = block
        row_ranges = _split_evenly(m, max_rows)
        column_ranges = _split_evenly(vectors, max_vectors)
        total = 0.0
        for down, across in itertools.product(row_ranges, column_ranges):
            multiply_adds = down.step * across.step
            loads = down.step + across.step
            overhead = (down.step + 2 * across.step) / 8
            block_cost = max(multiply_adds, loads, _IN_FLIGHT) + overhead
            total += down.passes * across.passes * block_cost
        return total

    candidates = []
    for width in range(1, _MAX_BLOCK_VECTORS + 1):
        # One register holds an element of A, and `width` of them hold a row of B.
        rows = (registers - 1 - width) // width
        candidates.append((min(rows, _MAX_BLOCK_ROWS), width))
    return min(candidates, key=cost)


def _column_ranges(vectors: int, max_vectors: int, has_edge: bool) -> list[_Range]:
    """Return the loops along a row, in vectors. A block that ends in a partial vector has a loop to itself."""
    ranges = _split_evenly(vectors, max_vectors)
    if has_edge:
        last = ranges.pop()
        edge_start = vectors - last.step
        ranges.append(_Range(last.start, edge_start, last.step))
        ranges.append(_Range(edge_start, vectors, last.step))
    return [each for each in ranges if each.start < each.stop]


def _depth_ranges(k: int) -> list[_Range]:
    """Return the loops over k, which are unrolled."""
    remainder = k % _UNROLL
    ranges = [_Range(0, k - remainder, _UNROLL), _Range(k - remainder, k, remainder)]
    return [each for each in ranges if each.start < each.stop]


def _block_address(layout: OperandLayout, start: IRValue, step: IRValue, number: IRValue) -> IRValue:
    offset = step.load_entry(number) if layout.is_listed else number * step
    return start + offset


class _Generator:
    """Writes the kernel of one product. Arithmetic on a Value emits an instruction, so its order shapes the code."""

    def __init__(self, product: Product, target: Processor) -> None:
        """Read the slots, which `Product` lists."""
        self._code = code = Function()
        self._product = product
        self._registers = target.registers
        (self._store,) = expand(product.store)
        widest = target.vector_bytes // product.dtype.itemsize
        next_power_of_two = 1 << (product.n - 1).bit_length()
        self._lanes = Lanes(code, min(widest, max(next_power_of_two, 2)))
        self._one_lane = Lanes(code, 1)

        self._count = code.next_slot()
        self._a = code.next_slot("ptr")
        self._a_step = code.next_slot("ptr" if product.a.is_listed else "i64")
        self._b = code.next_slot("ptr")
        self._b_step = code.next_slot("ptr" if product.b.is_listed else "i64")
        self._tiles = [code.next_slot("ptr") for _ in product.tiles]
        scalars = scalars_of([product.store])
        self._scalars = {node: code.next_slot(self._one_lane.type(node.dtype)) for node in scalars}

    def generate(self) -> str:
        """Return the kernel, which makes the product a band of rows at a time."""
        product = self._product
        vectors = -(-product.n // self._lanes.count)
        max_rows, max_vectors = _choose_register_block(product.m, vectors, self._registers)
        for start, stop, rows in _split_evenly(product.m, max_rows):
            with self._code.loop(start, stop, rows) as row:
                self._multiply_band(row, rows, vectors, max_vectors)
        return str(self._code)

    def _multiply_band(self, row: IRValue, rows: int, vectors: int, max_vectors: int) -> None:
        """Make `rows` rows of the result, a register block at a time."""
        lanes = self._lanes
        edge = self._product.n % lanes.count
        for start, stop, width in _column_ranges(vectors, max_vectors, has_edge=edge > 0):
            last = lanes.first(edge) if edge and stop == vectors else lanes
            columns = [lanes] * (width - 1) + [last]
            with self._code.loop(start * lanes.count, stop * lanes.count, width * lanes.count) as column:
                block = self._accumulate(row, rows, column, columns)
                self._finish_block(block, row, column, columns)

    def _accumulate(self, row: IRValue, rows: int, column: IRValue, columns: Sequence[Lanes]) -> Accumulators:
        """Sum one register block over k and over the batch. `columns` has the lanes of each of its vectors."""
        code = self._code
        product = self._product
        zero = code.zeros(self._lanes.type(product.dtype))
        block = [[code.variable(zero) for _ in columns] for _ in range(rows)]
        with code.loop(0, self._count) as number:
            a = _block_address(product.a, self._a, self._a_step, number)
            a += row * product.a.row_stride
            b = _block_address(product.b, self._b, self._b_step, number)
            b += column * product.b.column_stride
            for start, stop, unroll in _depth_ranges(product.k):
                with code.loop(start, stop, unroll) as k:
                    stored_row = k.binary("lshr", 1) if product.is_vnni else k
                    b_row = b + stored_row * product.b.row_stride
                    for step in range(unroll):
                        a_column = a + k * product.a.column_stride
                        self._add_outer_product(block, a_column, b_row, step, columns)
        return block

    def _add_outer_product(self, block: Accumulators, a: IRValue, b: IRValue, k: int, columns: Sequence[Lanes]) -> None:
        """Add to the block the product of A's column and B's row that are `k` terms past these addresses."""
        product = self._product
        stored_row = k // 2 if product.is_vnni else k
        a += k * product.a.column_stride
        b += stored_row * product.b.row_stride
        vector_stride = self._lanes.count * product.b.column_stride
        b_row = [self._load_b(lanes, b + n * vector_stride, k) for n, lanes in enumerate(columns)]
        for i, accumulators in enumerate(block):
            a_element = self._load(self._one_lane, a + i * product.a.row_stride, product.a.dtype)
            a_vector = a_element.broadcast(self._lanes.count)
            for total, b_vector in zip(accumulators, b_row, strict=True):
                total.set(self._code.intrinsic("fmuladd", total.type, a_vector, b_vector, total.get()))

    def _load(self, lanes: Lanes, pointer: IRValue, dtype: DType) -> IRValue:
        """Load elements of that dtype, and convert them to the product's."""
        leaf = operand(0, dtype)
        (converted,) = expand(cast(leaf, self._product.dtype))
        return lanes.evaluate(converted, given={leaf: lanes.load(pointer, dtype)})[converted]

    def _load_b(self, lanes: Lanes, pointer: IRValue, k: int) -> IRValue:
        if not self._product.is_vnni:
            return self._load(lanes, pointer, self._product.b.dtype)
        # A word holds an even row's bfloat16 below an odd row's, and a bfloat16 is the upper half of a float32.
        pairs = lanes.load(pointer, UINT32)
        bits = pairs.binary("and", -1 << 16) if k % 2 else pairs.binary("shl", 16)
        return lanes.cast(bits.to("bitcast", lanes.type(FLOAT32)), FLOAT32, self._product.dtype)

    def _finish_block(self, block: Accumulators, row: IRValue, column: IRValue, columns: Sequence[Lanes]) -> None:
        """Apply the epilogue to a block's sums, and store the results."""
        if len(topological_order([self._store])) <= _MAX_UNROLLED_EPILOGUE:
            for i, accumulators in enumerate(block):
                totals = [total.get() for total in accumulators]
                self._finish_row(totals, row + i, column, columns)
            return
        # A loop cannot index registers, so the sums go through the stack.
        width = len(columns)
        vector_type = block[0][0].type
        vector_bytes = self._lanes.count * self._product.dtype.itemsize
        spilled = self._code.buffer(f"[{len(block) * width} x {vector_type}]")
        for n, total in enumerate(itertools.chain.from_iterable(block)):
            (spilled + n * vector_bytes).store(total.get())
        with self._code.loop(0, len(block)) as block_row:
            totals = []
            for n in range(width):
                pointer = spilled + (block_row * width + n) * vector_bytes
                totals.append(pointer.load(vector_type))
            self._finish_row(totals, row + block_row, column, columns)

    def _finish_row(self, totals: Sequence[IRValue], row: IRValue, column: IRValue, columns: Sequence[Lanes]) -> None:
        for n, (total, lanes) in enumerate(zip(totals, columns, strict=True)):
            self._finish_vector(total, lanes, row, column + n * lanes.count)

    def _finish_vector(self, total: IRValue, lanes: Lanes, row: Integer, column: Integer) -> None:
        product = self._product

        def pointer_to(node: Expr) -> IRValue:
            row_stride, column_stride = product.tiles[node.value]
            return self._tiles[node.value] + row * row_stride + column * column_stride

        def read(node: Expr, _: list[IRValue]) -> IRValue:
            _row_stride, column_stride = product.tiles[node.value]
            lanes_read = lanes if column_stride else self._one_lane
            return lanes_read.load(pointer_to(node), node.dtype)

        (formula,) = self._store.args
        values = lanes.evaluate(formula, given=self._scalars | {product.total: total}, read=read)
        lanes.store(pointer_to(self._store), values[formula])
