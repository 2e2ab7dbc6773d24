"""Contracts two tensors on a CPU as one GEMM that packs its blocks straight from their strides, as GETT and TBLIS do.

No operand is transposed as a whole, and the result is scaled, added and stored where it lies. `indices.py` and
`blocking.py` plan. `nest.py` loops over the blocks, and calls the kernels of `offsets.py`, `packing.py` and
`microkernel.py`. Extents and strides are arguments, so the same few kernels serve all shapes.

Threads share the batch, the rows or the columns, and never a sum, so their number does not change a bit of the result.
Each has about 2 MiB of buffers.
"""

import itertools
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from daskmap.kernels.arrays import CACHE_LINE, address, aligned_empty
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import Processor, load, processor
from daskmap.kernels.contraction.accumulation import Accumulation
from daskmap.kernels.contraction.gemm import Labels, StridedOperand
from daskmap.kernels.contraction.gett import microkernel, nest, offsets, packing
from daskmap.kernels.contraction.gett.blocking import choose_blocking, choose_packing
from daskmap.kernels.contraction.gett.indices import (
    A,
    Axes,
    B,
    C,
    Product,
    extent_of,
    has_columns,
    merge,
    plan_products,
    result_labels,
)
from daskmap.kernels.contraction.gett.microkernel import RegisterBlock
from daskmap.kernels.threads import MULTIPLY_ADDS_PER_ELEMENT, parallel_for, threads_for
from daskmap.program.expr import FLOAT32, FLOAT64
from daskmap.program.op import Array, DType

DTYPES = (FLOAT32, FLOAT64)


def contract(a: Array, a_labels: Labels, b: Array, b_labels: Labels, output: Labels) -> tuple[Array, Labels]:
    """Return the contraction of two operands such as `plan_gemm` takes, and the labels of its axes."""
    labels = result_labels(StridedOperand.of(a, a_labels), StridedOperand.of(b, b_labels), output)
    extents = dict(zip(a_labels + b_labels, a.shape + b.shape, strict=True))
    result = aligned_empty([extents[label] for label in labels], a.dtype)
    add_into(Accumulation(result, a.dtype.type(1), overwrites=True), labels, a, a_labels, b, b_labels)
    return result, labels


def add_into(
    accumulation: Accumulation, labels: Labels, a: Array, a_labels: Labels, b: Array, b_labels: Labels
) -> None:
    """Add the contraction of two operands into a total, whose axes have these labels."""
    total = accumulation.total
    a_layout = StridedOperand.of(a, a_labels)
    b_layout = StridedOperand.of(b, b_labels)
    total_layout = StridedOperand.of(total, labels)
    if has_columns(a_layout, b_layout, total_layout):
        a, b = b, a
        a_layout, b_layout = b_layout, a_layout
    factor = np.array(accumulation.factor, total.dtype)
    for prepared in _prepare_all(a_layout, b_layout, total_layout, total.dtype, processor()):
        prepared.run(a, b, total, factor, adds=not accumulation.overwrites)


@dataclass(frozen=True, slots=True)
class _PreparedProduct:
    """A product with its blocks and its compiled kernels. A call adds the addresses, the buffers and the threads."""

    product: Product
    block: RegisterBlock
    blocking: nest.Blocking
    axes: nest.Indices
    kernels: nest.Kernels
    loop_nest: Any

    def run(self, a: Array, b: Array, c: Array, factor: Array, adds: bool) -> None:
        product = self.product
        starts = zip((a, b, c), product.starts, strict=True)
        a_start, b_start, c_start = (address(array) + start * array.itemsize for array, start in starts)
        operands = nest.Operands(a_start, b_start, c_start, address(factor), adds or product.continues_sum)
        common_slots = [*(kernel.address for kernel in self.kernels), *operands, *map(address, self.axes)]

        whole = [range(extent_of(axes)) for axes in (product.batch, product.rows, product.columns)]
        products, rows, columns = map(len, whole)
        multiply_adds = products * rows * columns * extent_of(product.terms)
        threads = threads_for(a.size + b.size + c.size + multiply_adds // MULTIPLY_ADDS_PER_ELEMENT)
        side, unit = self._choose_shared_side(threads)

        def run_share(part: slice) -> None:
            ranges = list(whole)
            ranges[side] = whole[side][part.start * unit : part.stop * unit]
            self._run_share(common_slots, *ranges)

        parallel_for(run_share, -(-len(whole[side]) // unit), threads)

    def _choose_shared_side(self, threads: int) -> tuple[int, int]:
        """Return whether threads share the batch (0), the rows (1) or the columns (2), and in what unit."""
        products = extent_of(self.product.batch)
        is_even = products % threads == 0 or products >= 8 * threads
        if is_even:
            return 0, 1
        # Each thread packs all of the side that is not shared, so that should be the shorter one.
        if extent_of(self.product.rows) >= extent_of(self.product.columns):
            return 1, self.block.rows
        return 2, self.block.columns

    def _run_share(self, common_slots: list[int], products: range, rows: range, columns: range) -> None:
        """Allocate one thread's tables and packed blocks, and compute its share."""
        sizes = [-(-size // CACHE_LINE) * CACHE_LINE for size in self._buffer_sizes()]
        memory = aligned_empty([sum(sizes)], np.dtype(np.uint8))
        *tables, packed_a, packed_b, _ = itertools.accumulate(sizes, initial=address(memory))
        share = nest.Share(
            first_product=products.start,
            product_stop=products.stop,
            first_row=rows.start,
            row_stop=rows.stop,
            first_column=columns.start,
            column_stop=columns.stop,
            terms=extent_of(self.product.terms),
            packed_a=packed_a,
            packed_b=packed_b,
        )
        self.loop_nest(slots([*common_slots, *tables, *self.blocking, *share]))

    def _buffer_sizes(self) -> list[int]:
        """Return the bytes of each table, and then of the packed blocks of A and B."""
        blocking = self.blocking
        entries = nest.Indices(
            a_batch=1,
            a_rows=blocking.rows + blocking.chunk_rows,
            a_terms=blocking.terms,
            b_batch=1,
            b_columns=blocking.columns,
            b_terms=blocking.terms,
            c_batch=1,
            c_rows=blocking.rows,
            c_columns=blocking.columns,
        )
        tables = [(count + nest.PADDING + offsets.SLACK) * offsets.ENTRY_BYTES for count in entries]
        packed_rows = blocking.rows if blocking.keeps_rows else blocking.chunk_rows
        packed_a = packed_rows // self.block.rows * blocking.a_strip_bytes
        packed_b = blocking.columns // self.block.lanes * blocking.b_strip_bytes
        return [*tables, packed_a, packed_b]


@lru_cache(maxsize=1024)
def _prepare_all(
    a: StridedOperand, b: StridedOperand, c: StridedOperand, dtype: DType, target: Processor
) -> list[_PreparedProduct]:
    return [_prepare(product, dtype, target) for product in plan_products(a, b, c)]


def _prepare(product: Product, dtype: DType, target: Processor) -> _PreparedProduct:
    block = RegisterBlock.of(dtype, target)
    a_packing = choose_packing(product.rows, product.terms, A)
    b_packing = choose_packing(product.columns, product.terms, B)
    blocking = choose_blocking(product, block, dtype.itemsize, a_packing, b_packing)

    def describe(axes: Axes, tensor: int) -> Array:
        merged = merge(axes, [tensor])
        return offsets.describe_axes([(axis.extent, axis.strides[tensor] * dtype.itemsize) for axis in merged])

    axes = nest.Indices(
        a_batch=describe(product.batch, A),
        a_rows=describe(product.rows, A),
        a_terms=describe(product.terms, A),
        b_batch=describe(product.batch, B),
        b_columns=describe(product.columns, B),
        b_terms=describe(product.terms, B),
        c_batch=describe(product.batch, C),
        c_rows=describe(product.rows, C),
        c_columns=describe(product.columns, C),
    )
    kernels = nest.Kernels(
        fill_table=load(offsets.source(), target),
        pack_a=load(packing.source(dtype, block.rows, a_packing.contiguity), target),
        pack_b=load(packing.source(dtype, block.lanes, b_packing.contiguity), target),
        multiply=load(microkernel.source(dtype, block, bool(blocking.packs_rows)), target),
    )
    return _PreparedProduct(product, block, blocking, axes, kernels, load(nest.source(block), target))
