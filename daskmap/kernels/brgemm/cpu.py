"""Batch-reduce GEMM as LLVM IR. A block of the result stays in registers through the whole batch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache

from daskmap.kernels.brgemm.product import Factor, Product
from daskmap.kernels.codegen.cpu import Processor
from daskmap.kernels.codegen.functions import expanded
from daskmap.kernels.codegen.functions.basics import UINT32
from daskmap.kernels.codegen.ir import Function, Integer, Value, Variable
from daskmap.kernels.codegen.vectors import Lanes
from daskmap.kernels.loops.nest import scalars_of
from daskmap.program.expr import FLOAT32, Expr, cast, operand, topological_order
from daskmap.program.op import DType

_UNROLL = 4
_IN_FLIGHT = 8
"""Independent multiply-adds that hide their latency."""
_MOST_ROWS = 12
_SHORT_EPILOGUE = 8
"""Operations. A longer one is a loop over the block's rows, since unrolled it would take long to compile."""
_BLOCKS_AHEAD = 3

Block = list[list[Variable]]
"""Accumulators, by row and vector."""


@lru_cache(maxsize=1024)
def source(product: Product, target: Processor) -> str:
    return str(_Generator(product, target).code)


def _even_runs(extent: int, most: int) -> Iterator[tuple[int, int, int]]:
    """Parts of at most that size and as even as can be: the start, the end and the size of each run of equal ones."""
    parts = -(-extent // most)
    size, larger = divmod(extent, parts)
    if larger:
        yield 0, larger * (size + 1), size + 1
    yield larger * (size + 1), extent, size


def _register_block(m: int, vectors: int, registers: int) -> tuple[int, int]:
    """The most rows and vectors of a block, for the fewest cycles where two loads and two multiply-adds take one."""

    def cost(block: tuple[int, int]) -> float:
        return sum(
            (bottom - top) // rows * ((right - left) // width)
            * (max(rows * width, rows + width, _IN_FLIGHT) + (rows + 2 * width) / 8)
            for top, bottom, rows in _even_runs(m, block[0])
            for left, right, width in _even_runs(vectors, block[1])
        )  # fmt: skip

    return min(((min((registers - 1 - width) // width, _MOST_ROWS), width) for width in range(1, 6)), key=cost)


class _Generator:
    def __init__(self, product: Product, target: Processor) -> None:
        self.code = code = Function()
        self._product, (self._store,) = product, expanded(product.store)
        widest = target.vector_bytes // product.dtype.itemsize
        self._lanes = Lanes(code, min(widest, max(1 << (product.n - 1).bit_length(), 2)))

        self._count = code.next_slot()
        self._a, self._a_step, self._b, self._b_step = (
            code.next_slot(kind) for f in (product.a, product.b) for kind in ("ptr", "ptr" if f.is_listed else "i64")
        )
        self._tiles = [code.next_slot("ptr") for _ in product.tiles]
        self._scalars = {n: code.next_slot(Lanes(code, 1).type(n.dtype)) for n in scalars_of([product.store])}
        self._sizes: list[Integer] = [product.m, product.k, product.a.row_stride, product.a.column_stride]
        with ExitStack() as stack:
            if product.is_stack:
                self._sizes = [code.next_slot() for _ in self._sizes]
                table, length = code.next_slot("ptr"), code.next_slot()
                offsets = table + 24 * stack.enter_context(code.loop(0, length))
                starts = enumerate([self._a, self._b, *self._tiles])
                self._a, self._b, *self._tiles = (start + offsets.entry(n) for n, start in starts)
            self._blocks(target.registers)

    def _blocks(self, registers: int) -> None:
        code, product, lanes = self.code, self._product, self._lanes
        vectors = -(-product.n // lanes.count)
        most_rows, most_vectors = _register_block(product.m, vectors, registers)
        runs = list(_even_runs(vectors, most_vectors))
        edge = product.n % lanes.count
        if edge and (last := runs.pop()):
            runs += [(last[0], vectors - last[2], last[2]), (vectors - last[2], vectors, last[2])]
        m = self._sizes[0]
        bands = [(0, m, min(most_rows, product.m))] if product.is_stack else _even_runs(product.m, most_rows)
        for top, bottom, rows in bands:
            with code.loop(top, bottom, rows) as row:
                if product.is_stack:  # The last block moves back, and makes some rows again.
                    row = code.least(row, m - rows)
                for left, right, width in (run for run in runs if run[0] < run[1]):
                    columns = [lanes] * (width - 1) + [lanes.first(edge) if edge and right == vectors else lanes]
                    with code.loop(left * lanes.count, right * lanes.count, width * lanes.count) as column:
                        self._finish(self._accumulate(row, rows, column, columns), row, column, columns)

    def _accumulate(self, row: Value, rows: int, column: Value, columns: Sequence[Lanes]) -> Block:
        code, product, (_, depth, row_stride, depth_stride) = self.code, self._product, self._sizes
        zero = code.zeros(self._lanes.type(product.dtype))
        block = [[code.variable(zero) for _ in columns] for _ in range(rows)]
        runs = [(0, depth, 1)]
        if isinstance(depth, int):
            rest = depth % _UNROLL
            runs = [run for run in ((0, depth - rest, _UNROLL), (depth - rest, depth, rest)) if run[0] < run[1]]
        with code.loop(0, self._count) as number:
            a = _block_of(product.a, self._a, self._a_step, number) + row * row_stride
            b = _block_of(product.b, self._b, self._b_step, number) + column * product.b.column_stride
            for start, stop, step in runs:
                with code.loop(start, stop, step) as k:
                    b_row = b + (k.binary("lshr", 1) if product.is_vnni else k) * product.b.row_stride
                    for further in range(step):
                        self._outer_product(block, a + k * depth_stride, b_row, further, columns)
        return block

    def _outer_product(self, block: Block, a: Value, b: Value, k: int, columns: Sequence[Lanes]) -> None:
        product, single, (_, _, row_stride, depth_stride) = self._product, Lanes(self.code, 1), self._sizes
        a, b = a + k * depth_stride, b + (k // 2 if product.is_vnni else k) * product.b.row_stride
        if product.is_stack:  # A processor's own prefetcher cannot follow a stream for each k.
            ahead = a + _BLOCKS_AHEAD * len(block) * row_stride
            ahead.prefetch()
        step = self._lanes.count * product.b.column_stride
        b_row = [self._load_b(lanes, b + n * step, k) for n, lanes in enumerate(columns)]
        for n, accumulators in enumerate(block):
            factor = self._load(single, a + n * row_stride, product.a.dtype).spread(self._lanes.count)
            for each, other in zip(accumulators, b_row, strict=True):
                each.set(self.code.intrinsic("fmuladd", each.type, factor, other, each.get()))

    def _load(self, lanes: Lanes, place: Value, dtype: DType) -> Value:
        (widened,) = expanded(cast(leaf := operand(0, dtype), self._product.dtype))
        return lanes.evaluate(widened, given={leaf: lanes.load(place, dtype)})[widened]

    def _load_b(self, lanes: Lanes, place: Value, k: int) -> Value:
        if not self._product.is_vnni:
            return self._load(lanes, place, self._product.b.dtype)
        pairs = lanes.load(place, UINT32)
        bits = pairs.binary("and", -1 << 16) if k % 2 else pairs.binary("shl", 16)
        return lanes.cast(bits.to("bitcast", lanes.type(FLOAT32)), FLOAT32, self._product.dtype)

    def _finish(self, block: Block, row: Value, column: Value, columns: Sequence[Lanes]) -> None:
        if len(topological_order([self._store])) <= _SHORT_EPILOGUE:
            for n, accumulators in enumerate(block):
                self._finish_row([each.get() for each in accumulators], row + n, column, columns)
            return
        kind, size = block[0][0].type, self._lanes.count * self._product.dtype.itemsize
        spilt = self.code.buffer(f"[{len(block) * len(columns)} x {kind}]")
        for n, accumulator in enumerate(each for accumulators in block for each in accumulators):
            (spilt + n * size).store(accumulator.get())
        with self.code.loop(0, len(block)) as i:
            totals = [(spilt + (i * len(columns) + n) * size).load(kind) for n in range(len(columns))]
            self._finish_row(totals, row + i, column, columns)

    def _finish_row(self, totals: Sequence[Value], row: Value, column: Value, columns: Sequence[Lanes]) -> None:
        for n, (total, lanes) in enumerate(zip(totals, columns, strict=True)):
            self._epilogue(total, lanes, row, column + n * lanes.count)

    def _epilogue(self, total: Value, lanes: Lanes, row: Integer, column: Integer) -> None:
        product = self._product

        def place(node: Expr) -> Value:
            row_stride, column_stride = product.tiles[node.value]
            return self._tiles[node.value] + row * row_stride + column * column_stride

        def read(node: Expr, _: list[Value]) -> Value:
            return (lanes if product.tiles[node.value][1] else Lanes(self.code, 1)).load(place(node), node.dtype)

        (formula,) = self._store.args
        values = lanes.evaluate(formula, given=self._scalars | {product.total: total}, read=read)
        lanes.store(place(self._store), values[formula])


def _block_of(factor: Factor, start: Value, step: Value, number: Value) -> Value:
    return start + (step.entry(number) if factor.is_listed else number * step)
