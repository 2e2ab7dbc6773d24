"""The loops over cache blocks, as a generated kernel that calls those that fill tables, pack and multiply.

    for each product of the batch:
        for each block of rows:                 packed, it stays in the last cache
            for each block of terms:
                for each block of columns:      packed, it stays in the second cache
                    pack the columns
                    for each chunk of rows:
                        pack the chunk, if these are the first columns and there are many
                        multiply the chunk by the columns

A is the operand that has the rows, B the one that has the columns, and C the result.
"""

from functools import cache
from typing import NamedTuple

from daskmap.kernels.codegen.ir import Function, Integer, IntegerSlot, IRValue, PointerSlot
from daskmap.kernels.contraction.gett import microkernel, offsets, packing
from daskmap.kernels.contraction.gett.microkernel import RegisterBlock
from daskmap.kernels.contraction.gett.offsets import ENTRY_BYTES

PADDING = 32
"""Each table is padded by this many entries, which covers an edge's strip and what is prefetched beyond it."""


class Kernels(NamedTuple):
    """The kernels that the nest calls."""

    fill_table: PointerSlot
    pack_a: PointerSlot
    pack_b: PointerSlot
    multiply: PointerSlot


class Operands(NamedTuple):
    """What the nest computes: `c = factor * a @ b`, plus what `c` holds if it `adds`."""

    a: PointerSlot
    b: PointerSlot
    c: PointerSlot
    factor: PointerSlot
    adds: IntegerSlot


class Indices(NamedTuple):
    """Something for each kind of index of each tensor. One such tuple describes axes, and another holds tables."""

    a_batch: PointerSlot
    a_rows: PointerSlot
    a_terms: PointerSlot
    b_batch: PointerSlot
    b_columns: PointerSlot
    b_terms: PointerSlot
    c_batch: PointerSlot
    c_rows: PointerSlot
    c_columns: PointerSlot


class Blocking(NamedTuple):
    """The sizes of the blocks, and how they are packed."""

    rows: IntegerSlot
    columns: IntegerSlot
    terms: IntegerSlot
    chunk_rows: IntegerSlot
    packs_rows: IntegerSlot
    """Whether A is packed. Otherwise it is read in place."""
    keeps_rows: IntegerSlot
    """Whether more columns may need the packed rows. Otherwise each chunk takes the place of the one before."""
    a_step: IntegerSlot
    b_step: IntegerSlot
    a_strip_bytes: IntegerSlot
    b_strip_bytes: IntegerSlot


class Share(NamedTuple):
    """The ranges that one call computes, and its buffers."""

    first_product: IntegerSlot
    product_stop: IntegerSlot
    first_row: IntegerSlot
    row_stop: IntegerSlot
    first_column: IntegerSlot
    column_stop: IntegerSlot
    terms: IntegerSlot
    packed_a: PointerSlot
    packed_b: PointerSlot


@cache
def source(block: RegisterBlock) -> str:
    """Return the LLVM IR of the kernel.

    Its slots are `Kernels`, `Operands`, the `Indices` of the axes, those of the tables, `Blocking` and `Share`.
    """
    return _Generator(block).generate()


class _Generator:
    def __init__(self, block: RegisterBlock) -> None:
        self._code = code = Function()
        self._block = block
        self._kernels = code.next_slots(Kernels)
        self._operands = code.next_slots(Operands)
        self._axes = code.next_slots(Indices)
        self._tables = code.next_slots(Indices)
        self._blocking = code.next_slots(Blocking)
        self._share = code.next_slots(Share)

    def generate(self) -> str:
        code = self._code
        share = self._share
        blocking = self._blocking
        with code.loop(share.first_product, share.product_stop) as product:
            operands = self._select_product(product)
            with code.blocks(share.first_row, share.row_stop, blocking.rows) as (row, rows):
                self._locate_rows(row, rows)
                with code.blocks(0, share.terms, blocking.terms) as (term, terms):
                    self._fill("a_terms", term, terms)
                    self._fill("b_terms", term, terms)
                    # Each later block of terms adds to what the first has stored.
                    adds = operands.adds.binary("or", term)
                    self._multiply_rows(operands._replace(adds=adds), rows, terms)
        return str(code)

    def _multiply_rows(self, operands: Operands, rows: IRValue, terms: IRValue) -> None:
        """Multiply a block of A by all the columns."""
        code = self._code
        share = self._share
        with code.blocks(share.first_column, share.column_stop, self._blocking.columns) as (column, columns):
            self._fill("b_columns", column, columns)
            self._fill("c_columns", column, columns)
            self._pack_b(operands.b, columns, terms)
            is_first = column.compare("eq", share.first_column)
            with code.blocks(0, rows, self._blocking.chunk_rows) as (row, chunk_rows):
                with code.if_(is_first.binary("and", self._blocking.packs_rows.compare("ne", 0))):
                    self._pack_a(operands.a, row, chunk_rows, terms)
                self._multiply_chunk(operands, row, chunk_rows, columns, terms, is_first)

    def _select_product(self, product: IRValue) -> Operands:
        """Return the operands of one product of the batch."""
        for name in ("a_batch", "b_batch", "c_batch"):
            self._fill(name, product, 1, padded_count=0)
        return self._operands._replace(
            a=self._operands.a + self._tables.a_batch.load_entry(0),
            b=self._operands.b + self._tables.b_batch.load_entry(0),
            c=self._operands.c + self._tables.c_batch.load_entry(0),
        )

    def _locate_rows(self, row: IRValue, rows: IRValue) -> None:
        """Fill the tables of a block of rows. That of A goes on for one more chunk, which is prefetched."""
        self._fill("c_rows", row, rows)
        wanted = rows + self._blocking.chunk_rows
        present = self._code.minimum(wanted, self._share.row_stop - row)
        self._fill("a_rows", row, present, padded_count=wanted + PADDING)

    def _fill(self, name: str, start: IRValue, count: Integer, padded_count: "Integer | None" = None) -> None:
        """Fill the table that has this name in `Indices`."""
        arguments = offsets.Arguments(
            table=getattr(self._tables, name),
            axes=getattr(self._axes, name),
            start=start,
            count=count,
            padded_count=count + PADDING if padded_count is None else padded_count,
        )
        self._code.call_kernel(self._kernels.fill_table, arguments)

    def _packed_chunk(self, row: IRValue) -> IRValue:
        strip = row.binary("udiv", self._block.rows) * self._blocking.keeps_rows
        return self._share.packed_a + strip * self._blocking.a_strip_bytes

    def _pack_a(self, a: IRValue, row: IRValue, rows: IRValue, terms: IRValue) -> None:
        arguments = packing.Arguments(
            source=a,
            lane_offsets=self._tables.a_rows + row * ENTRY_BYTES,
            strips=_strips(rows, self._block.rows),
            term_offsets=self._tables.a_terms,
            terms=terms,
            step=self._blocking.a_step,
            target=self._packed_chunk(row),
            strip_bytes=self._blocking.a_strip_bytes,
        )
        self._code.call_kernel(self._kernels.pack_a, arguments)

    def _pack_b(self, b: IRValue, columns: IRValue, terms: IRValue) -> None:
        arguments = packing.Arguments(
            source=b,
            lane_offsets=self._tables.b_columns,
            strips=_strips(columns, self._block.lanes),
            term_offsets=self._tables.b_terms,
            terms=terms,
            step=self._blocking.b_step,
            target=self._share.packed_b,
            strip_bytes=self._blocking.b_strip_bytes,
        )
        self._code.call_kernel(self._kernels.pack_b, arguments)

    def _multiply_chunk(
        self, operands: Operands, row: IRValue, rows: IRValue, columns: IRValue, terms: IRValue, is_first: IRValue
    ) -> None:
        arguments = microkernel.Arguments(
            packed_rows=self._packed_chunk(row),
            row_strip_bytes=self._blocking.a_strip_bytes,
            rows=rows,
            packed_columns=self._share.packed_b,
            column_strip_bytes=self._blocking.b_strip_bytes,
            columns=columns,
            terms=terms,
            result=operands.c,
            row_offsets=self._tables.c_rows + row * ENTRY_BYTES,
            column_offsets=self._tables.c_columns,
            factor=operands.factor,
            adds=operands.adds,
            a=operands.a,
            a_row_offsets=self._tables.a_rows + row * ENTRY_BYTES,
            a_term_offsets=self._tables.a_terms,
            lookahead=is_first.select(self._blocking.chunk_rows, 0),
        )
        self._code.call_kernel(self._kernels.multiply, arguments)


def _strips(count: IRValue, width: int) -> IRValue:
    return (count + (width - 1)).binary("udiv", width)
