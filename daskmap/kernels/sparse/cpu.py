"""The hierarchical and the coordinate kernel, as LLVM IR. A block of a result's row is summed in registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from daskmap.kernels.arrays import CACHE_LINE, address, aligned_empty
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import load, processor
from daskmap.kernels.codegen.ir import Function, IRValue, vector
from daskmap.kernels.codegen.vectors import storage_type
from daskmap.kernels.sparse.tile import Operand, SparseSignature, SparseTile
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.program.op import Array

_PREFETCH_DISTANCE = 16
"""A row is prefetched this many entries before its use."""
_MAX_CACHED_BYTES = 1 << 22
"""An operand no larger than this needs no prefetching."""
_MIN_READS_PER_ROW = 8
"""An aligned copy of a factor pays if its rows are read this often."""


class _Variant(NamedTuple):
    """All that a kernel's code depends on."""

    signature: SparseSignature
    is_coordinate: bool
    lanes: int
    has_blocks: bool
    """Whether a row of the result takes several blocks of so many lanes."""
    prefetches: tuple[bool, ...]
    """Whether the rows of each operand are prefetched."""


def multiply(tile: SparseTile, operands: list[Operand], out: Array, is_coordinate: bool) -> None:
    """Write the product to `out`, with the coordinate kernel or else the hierarchical one. Arrays have three axes."""
    target = processor()
    table = tile.rows if is_coordinate else tile.ends
    _, outer, inner = out.shape
    lanes = min(inner, target.registers // 4 * target.vector_bytes // out.itemsize)
    variant = _Variant(
        signature=SparseSignature.of(table, operands, out),
        is_coordinate=is_coordinate,
        lanes=lanes,
        has_blocks=outer * inner > lanes,
        prefetches=tuple(map(_needs_prefetch, operands)),
    )
    kernel = load(_source(variant), target)

    first_entry = int(tile.first_entry)
    table_base = tile.first_row if is_coordinate else first_entry
    arguments = [address(table), table_base, outer, inner * out.itemsize]
    operands = [each._replace(array=_align(each.array, tile.entries)) for each in operands]
    for array, positions in (Operand(out), *operands):
        outer_stride = array.strides[1] if array.shape[1] > 1 else 0
        positions_address = 0 if positions is None else address(positions)
        arguments += (address(array), array.strides[0], outer_stride, positions_address)
    threads = threads_for((tile.entries + len(out)) * (outer * inner + 8) // 8)

    def start_of(thread: int) -> tuple[int, int]:
        """Return the group and the entry at which a thread starts. Threads take about equal numbers of entries."""
        if thread == 0:
            group = 0
        elif thread == threads:
            group = len(out)
        else:
            even_cut = tile.ends.dtype.type(first_entry + tile.entries * thread // threads)
            group = int(np.searchsorted(tile.ends, even_cut, "right"))
        entry = int(tile.ends[group - 1]) - first_entry if group else 0
        return group, entry

    def run_share(share: slice) -> None:
        start_group, start_entry = start_of(share.start)
        stop_group, stop_entry = start_of(share.stop)
        if is_coordinate and tile.has_empty:
            out[start_group:stop_group] = 0
        kernel(slots([start_group, stop_group, start_entry, stop_entry, *arguments]))

    parallel_for(run_share, threads, threads)


def _needs_prefetch(operand: Operand) -> bool:
    return operand.positions is not None and operand.array.nbytes > _MAX_CACHED_BYTES


def _align(array: Array, reads: int) -> Array:
    """Return a copy that starts on a cache line if that pays for so many reads of rows, and otherwise the array.

    NumPy's arrays start within a line of the cache, so that each row would touch one more.
    """
    is_aligned = address(array) % CACHE_LINE == 0
    can_align_rows = array.strides[0] % (CACHE_LINE // 2) == 0
    if is_aligned or not can_align_rows or reads < _MIN_READS_PER_ROW * len(array):
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


@lru_cache(maxsize=256)
def _source(variant: _Variant) -> str:
    return str(_Generator(variant).code)


class _ArraySlots(NamedTuple):
    """The result or an operand, as the kernel is given it."""

    start: IRValue
    row_stride: IRValue
    outer_stride: IRValue
    positions: IRValue


class _Generator:
    """Writes the kernel for one thread's share of the groups. It takes its slots in the order of `multiply`."""

    def __init__(self, variant: _Variant) -> None:
        self.code = code = Function()
        self._variant = variant
        self._signature = variant.signature
        self._zeros = code.zeros(vector(variant.lanes, storage_type(variant.signature.dtype)))

        self._start_group = code.next_slot()
        self._stop_group = code.next_slot()
        self._start_entry = code.next_slot()
        self._stop_entry = code.next_slot()
        self._table = code.next_slot("ptr")
        self._table_base = code.next_slot()
        self._outer = code.next_slot()
        self._inner_bytes = code.next_slot()
        self._out = self._take_array()
        self._operands = [self._take_array() for _ in variant.signature.positions]

        if variant.is_coordinate:
            self._walk_entries()
        else:
            self._walk_groups()

    def _take_array(self) -> _ArraySlots:
        return _ArraySlots(*map(self.code.next_slot, ("ptr", "i64", "i64", "ptr")))

    def _look_up(self, number: IRValue) -> IRValue:
        """Return a group's end or an entry's row from the table, counted from the start of the tile."""
        return self._table.load_entry(number, self._signature.table.itemsize) - self._table_base

    def _walk_groups(self) -> None:
        """Write the hierarchical kernel, which stores each row of the result once."""
        code = self.code
        previous_stop = code.variable(self._start_entry)
        with code.loop(self._start_group, self._stop_group) as group:
            start = previous_stop.get()
            stop = self._look_up(group)
            with self._each_block() as (out, operands):
                total = code.variable(self._zeros)
                with code.loop(start, stop) as entry:
                    total.set(self._add_entry(total.get(), entry, operands))
                (out.start + group * out.row_stride).store(total.get())
            previous_stop.set(stop)

    def _walk_entries(self) -> None:
        """Write the coordinate kernel. It stores each running sum, so that no branch depends on the groups' lengths."""
        code = self.code
        with self._each_block() as (out, operands):
            total = code.variable(self._zeros)
            previous_row = code.variable(code.integer(-1))
            with code.loop(self._start_entry, self._stop_entry) as entry:
                row = self._look_up(entry)
                running_sum = total.get()
                is_same_row = row.compare("eq", previous_row.get())
                running_sum = self._zero_unless(is_same_row, running_sum)
                total.set(self._add_entry(running_sum, entry, operands))
                (out.start + row * out.row_stride).store(total.get())
                previous_row.set(row)

    def _zero_unless(self, condition: IRValue, total: IRValue) -> IRValue:
        """Return the total if the condition holds, and otherwise zeros.

        LLVM would turn a `select` into a branch, so this takes a mask, which passes through an empty `asm` to hide it.
        """
        bits = f"i{8 * self._signature.dtype.itemsize}"
        ones_or_zeros = condition.to("sext", bits)
        hidden = self.code.emit(bits, f'call {bits} asm "", "=r,0"({ones_or_zeros})')
        mask = hidden.broadcast(self._variant.lanes)
        return total.to("bitcast", mask.type).binary("and", mask).to("bitcast", total.type)

    @contextmanager
    def _each_block(self) -> Iterator[tuple[_ArraySlots, list[_ArraySlots]]]:
        """Loop over the blocks of a row, and give the result and the operands with their starts moved to the block."""
        if not self._variant.has_blocks:
            yield self._out, self._operands
            return
        code = self.code
        block_bytes = self._variant.lanes * self._signature.dtype.itemsize
        with code.loop(0, self._outer) as outer, code.loop(0, self._inner_bytes, block_bytes) as position:
            # The last block moves back, and writes some elements again.
            column = code.minimum(position, self._inner_bytes - block_bytes)

            def move_to_block(array: _ArraySlots, is_wide: bool) -> _ArraySlots:
                start = array.start + outer * array.outer_stride
                return array._replace(start=start + (column if is_wide else 0))

            out = move_to_block(self._out, is_wide=True)
            yield out, list(map(move_to_block, self._operands, self._signature.are_wide))

    def _add_entry(self, total: IRValue, entry: IRValue, operands: list[_ArraySlots]) -> IRValue:
        """Return the total plus the product of the rows that the entry picks."""
        product = self._load_row(0, operands[0], entry)
        for number in range(1, len(operands)):
            product = product.binary("fmul", self._load_row(number, operands[number], entry))
        # This is not fused: each sum waits for the one before, and an addition alone is done sooner.
        return total.binary("fadd", product)

    def _load_row(self, number: int, array: _ArraySlots, entry: IRValue) -> IRValue:
        """Load a block of the entry's row of the operand with that number."""
        dtype = self._signature.dtype
        index_dtype = self._signature.positions[number]
        lanes = self._variant.lanes
        width = lanes if self._signature.are_wide[number] else 1

        def row_address(entry: IRValue) -> IRValue:
            row = entry if index_dtype is None else array.positions.load_entry(entry, index_dtype.itemsize)
            return array.start + row * array.row_stride

        if self._variant.prefetches[number]:
            later_entry = self.code.minimum(entry + _PREFETCH_DISTANCE, self._stop_entry - 1)
            later_row = row_address(later_entry)
            for line in range(0, width * dtype.itemsize, CACHE_LINE):
                (later_row + line).prefetch(level=1)
        return row_address(entry).load(vector(width, storage_type(dtype))).broadcast(lanes)
