"""Multiplies packed strips, one register block of the result at a time, and stores each block at any strides.

An element of A is broadcast, and multiplies a vector from each of a few strips of B's columns. A broadcast can read
from anywhere, so A is either packed too, or is read in place through its tables.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from daskmap.kernels.arrays import CACHE_LINE
from daskmap.kernels.codegen.cpu import Processor
from daskmap.kernels.codegen.ir import Function, Integer, IntegerSlot, IRValue, PointerSlot, StackVariable
from daskmap.kernels.codegen.vectors import Lanes, storage_type
from daskmap.kernels.contraction.gett.offsets import ENTRY_BYTES, runs
from daskmap.program.op import DType

_VECTORS = 3
"""The width of a register block. Its sums then take three quarters of the registers."""
_PREFETCH_BYTES = 512
"""How far ahead the strips are prefetched into the first cache."""

Accumulators = list[list[StackVariable]]
"""The sums of a register block, by row and then by vector."""


class RegisterBlock(NamedTuple):
    """The part of the result whose sums stay in registers."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def of(cls, dtype: DType, target: Processor) -> "RegisterBlock":
        return cls(target.registers // (_VECTORS + 1), _VECTORS, target.vector_bytes // dtype.itemsize)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


class Arguments(NamedTuple):
    """The slots of the kernel."""

    packed_rows: PointerSlot
    row_strip_bytes: IntegerSlot
    rows: IntegerSlot
    packed_columns: PointerSlot
    column_strip_bytes: IntegerSlot
    columns: IntegerSlot
    terms: IntegerSlot
    result: PointerSlot
    row_offsets: PointerSlot
    column_offsets: PointerSlot
    """The result's two tables, which are padded to whole strips."""
    factor: PointerSlot
    adds: IntegerSlot
    """Whether to add to what the result holds. Otherwise the result is never read."""
    a: PointerSlot
    a_row_offsets: PointerSlot
    a_term_offsets: PointerSlot
    """A where it lies, and its two tables."""
    lookahead: IntegerSlot
    """The rows so much further on are prefetched while these are multiplied, unless it is 0."""


@cache
def source(dtype: DType, block: RegisterBlock, packs_rows: bool) -> str:
    """Return the LLVM IR of the kernel."""
    return _Generator(dtype, block, packs_rows).generate()


class _Generator:
    """Writes the kernel. A register block is named by its first row and its first column."""

    def __init__(self, dtype: DType, block: RegisterBlock, packs_rows: bool) -> None:
        self._code = Function()
        self._given = self._code.next_slots(Arguments)
        self._dtype = dtype
        self._block = block
        self._packs_rows = packs_rows
        self._lanes = Lanes(self._code, block.lanes)
        self._vector_bytes = block.lanes * dtype.itemsize
        self._spilled = self._code.buffer(f"[{block.rows * block.vectors} x {self._lanes.type(dtype)}]")

    def generate(self) -> str:
        code = self._code
        block = self._block
        with (
            code.blocks(0, self._given.rows, block.rows) as (row, rows),
            code.blocks(0, self._given.columns, block.columns) as (column, columns),
        ):
            needed_vectors = (columns + (block.lanes - 1)).binary("udiv", block.lanes)
            for vectors in code.cases(needed_vectors, range(1, block.vectors + 1)):
                self._prefetch_result(row, column, vectors)
                self._spill(self._accumulate(row, column, vectors))
            self._store(row, rows, column, columns)
        return str(code)

    # Multiplying

    def _accumulate(self, row: IRValue, column: IRValue, vectors: int) -> Accumulators:
        """Sum a register block over all the terms, in their order."""
        code = self._code
        given = self._given
        zero = code.zeros(self._lanes.type(self._dtype))
        sums = [[code.variable(zero) for _ in range(vectors)] for _ in range(self._block.rows)]
        first_strip = column.binary("udiv", self._block.lanes)
        strips = [given.packed_columns + (first_strip + n) * given.column_strip_bytes for n in range(vectors)]
        if self._packs_rows:
            self._sum_packed(sums, row, strips, is_first=column.compare("eq", 0))
        else:
            self._sum_in_place(sums, row, strips)
        return sums

    def _sum_packed(self, sums: Accumulators, row: IRValue, strips: list[IRValue], is_first: IRValue) -> None:
        """Sum with A from its strip. The first block of a row prefetches what is packed next."""
        code = self._code
        given = self._given
        itemsize = self._dtype.itemsize
        rows = self._block.rows
        row_strip = given.packed_rows + row.binary("udiv", rows) * given.row_strip_bytes
        prefetches = is_first.binary("and", given.lookahead.compare("ne", 0))

        def prefetch_square(first_term: IRValue) -> None:
            with code.if_(prefetches):
                for step in range(rows):
                    self._prefetch_a(row + step, first_term + step)

        def add_terms(first_term: IRValue, terms: int) -> None:
            for step in range(terms):
                start = self._step_along(row_strip, first_term, step, rows * itemsize)
                elements = [start + number * itemsize for number in range(rows)]
                self._add_outer_product(sums, elements, strips, first_term, step)

        unrolled_terms = given.terms.binary("and", -rows)
        with code.loop(0, unrolled_terms, rows) as term:
            prefetch_square(term)
            add_terms(term, rows)
        prefetch_square(unrolled_terms)
        with code.loop(unrolled_terms, given.terms) as term:
            add_terms(term, 1)

    def _sum_in_place(self, sums: Accumulators, row: IRValue, strips: list[IRValue]) -> None:
        """Sum with A where it lies. The loop is not unrolled, since LLVM would then spill the sums."""
        given = self._given
        rows = self._block.rows
        table = given.a_row_offsets + row * ENTRY_BYTES
        with self._code.loop(0, given.terms) as term:
            self._prefetch_a(row + term.binary("and", rows - 1), term)
            start = given.a + given.a_term_offsets.load_entry(term)
            # These are volatile so that they stay in the loop. Outside it, they would take too many registers.
            offsets = (self._code.emit("i64", f"load volatile i64, {table + n * ENTRY_BYTES}") for n in range(rows))
            self._add_outer_product(sums, (start + offset for offset in offsets), strips, term, 0)

    def _add_outer_product(
        self, sums: Accumulators, elements: Iterable[IRValue], strips: list[IRValue], term: IRValue, step: int
    ) -> None:
        """Add the products of A's elements at these addresses with B's vectors for term `term + step`."""
        places = [self._step_along(strip, term, step, self._vector_bytes) for strip in strips]
        vectors = [self._lanes.load(place, self._dtype) for place in places]
        for totals, place in zip(sums, elements, strict=True):
            element = self._broadcast(place)
            for total, vector in zip(totals, vectors, strict=True):
                total.set(self._code.intrinsic("fmuladd", total.type, element, vector, total.get()))

    def _step_along(self, strip: IRValue, term: IRValue, step: int, term_bytes: int) -> IRValue:
        """Return the address of term `term + step` in a strip, and prefetch ahead of it once in each cache line."""
        place = strip + term * term_bytes + step * term_bytes
        if step * term_bytes % CACHE_LINE == 0:
            (place + _PREFETCH_BYTES).prefetch(level=1)
        return place

    def _broadcast(self, place: IRValue) -> IRValue:
        return place.load(storage_type(self._dtype)).broadcast(self._block.lanes)

    def _prefetch_a(self, row: IRValue, term: IRValue) -> None:
        """Prefetch an element of the rows that come later.

        Callers walk the diagonal of each square of rows and terms, which meets every cache line whichever way they run.
        """
        given = self._given
        start = given.a + given.a_row_offsets.load_entry(row + given.lookahead)
        (start + given.a_term_offsets.load_entry(term)).prefetch()

    # Storing

    def _row_start(self, row: Integer) -> IRValue:
        return self._given.result + self._given.row_offsets.load_entry(row)

    def _prefetch_result(self, row: IRValue, column: IRValue, vectors: int) -> None:
        """Prefetch a register block's place in the result, which then arrives while the block is summed."""
        lanes = self._block.lanes
        steps = [*range(0, vectors * lanes, CACHE_LINE // self._dtype.itemsize), vectors * lanes - 1]
        offsets = [self._given.column_offsets.load_entry(column + step) for step in steps]
        with self._code.loop(row, row + self._block.rows) as each_row:
            start = self._row_start(each_row)
            for offset in offsets:
                (start + offset).prefetch(level=1)

    def _spill(self, sums: Accumulators) -> None:
        """Move a block to the stack. One loop can then store any block, and LLVM keeps its registers for the sums."""
        for row, totals in enumerate(sums):
            for number, total in enumerate(totals):
                (self._spilled + (row * self._block.vectors + number) * self._vector_bytes).store(total.get())

    def _store(self, row: IRValue, rows: IRValue, column: IRValue, columns: IRValue) -> None:
        """Store a spilled block, one run of columns at a time."""
        code = self._code
        itemsize = self._dtype.itemsize
        factor = self._broadcast(self._given.factor)
        table = self._given.column_offsets + column * ENTRY_BYTES
        for run in runs(self._lanes, table, columns, itemsize):
            offset = table.load_entry(run.entry)
            for adds in code.either(self._given.adds.compare("ne", 0)):
                with code.loop(0, rows) as number:
                    place = self._spilled + (number * self._block.columns + run.entry) * itemsize
                    total = run.lanes.load(place, self._dtype)
                    self._update(run.lanes, self._row_start(row + number) + offset, factor, total, adds)

    def _update(self, lanes: Lanes, place: IRValue, factor: IRValue, total: IRValue, adds: bool) -> None:
        """Store `factor * total`, or add it to what is there."""
        if adds:
            value = self._code.intrinsic("fmuladd", total.type, factor, total, lanes.load(place, self._dtype))
        else:
            value = factor.binary("fmul", total)
        lanes.store(place, value)
