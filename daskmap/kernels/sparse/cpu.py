"""The hierarchical and the coordinate kernel, as LLVM IR. A block of a result's row is summed in registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from daskmap.kernels.arrays import CACHE_LINE, address, aligned_empty
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import load, processor
from daskmap.kernels.codegen.ir import Function, Value, vector
from daskmap.kernels.codegen.vectors import stored
from daskmap.kernels.sparse.tile import Form, Operand, Tile
from daskmap.kernels.threads import in_parallel, threads_for
from daskmap.program.op import Array

_AHEAD = 16
"""Entries before its use at which a row is prefetched."""
_REUSES = 8
"""Of each row of a factor, that repay a copy."""
_CACHED = 1 << 22
"""Bytes of an operand that needs no prefetching."""


class _Variant(NamedTuple):
    form: Form
    is_coordinate: bool
    lanes: int
    has_blocks: bool
    """Whether a row of the result takes several blocks of so many lanes."""
    prefetches: tuple[bool, ...]


def multiply(tile: Tile, operands: list[Operand], out: Array, is_coordinate: bool) -> None:
    target, table = processor(), tile.rows if is_coordinate else tile.ends
    lanes = min(out.shape[2], target.registers // 4 * target.vector_bytes // out.itemsize)
    prefetches = tuple(each.positions is not None and each.array.nbytes > _CACHED for each in operands)
    variant = _Variant(Form.of(table, operands, out), is_coordinate, lanes, out[0].size > lanes, prefetches)
    kernel, base = load(_source(variant), target), int(tile.first_entry)

    numbers = [address(table), tile.first_row if is_coordinate else base, out.shape[1], out.shape[2] * out.itemsize]
    operands = [each._replace(array=_aligned(each.array, tile.entries)) for each in operands]
    for array, positions in (Operand(out), *operands):
        outer = array.strides[1] * (array.shape[1] > 1)
        numbers += address(array), array.strides[0], outer, 0 if positions is None else address(positions)

    def cut(share: int) -> tuple[int, int]:
        """The group and the entry at which a thread starts."""
        wanted = tile.ends.dtype.type(base + tile.entries * share // threads)
        group = 0 if not share else len(out) if share == threads else int(np.searchsorted(tile.ends, wanted, "right"))
        return group, int(tile.ends[group - 1]) - base if group else 0

    def work(share: slice) -> None:
        (first, start), (last, stop) = cut(share.start), cut(share.stop)
        if is_coordinate and tile.has_empty:
            out[first:last] = 0
        kernel(slots([first, last, start, stop, *numbers]))

    threads = threads_for((tile.entries + len(out)) * (out[0].size + 8) // 8)
    in_parallel(work, threads, threads)


def _aligned(array: Array, reads: int) -> Array:
    """NumPy's arrays start within a line of the cache, so that each row would touch one more."""
    if not address(array) % CACHE_LINE or array.strides[0] % (CACHE_LINE // 2) or reads < _REUSES * len(array):
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


@lru_cache(maxsize=256)
def _source(variant: _Variant) -> str:
    return str(_Generator(variant).code)


class _Array(NamedTuple):
    start: Value
    row_stride: Value
    outer_stride: Value
    positions: Value


class _Generator:
    def __init__(self, variant: _Variant) -> None:
        self.code = code = Function()
        self._variant, self._form = variant, variant.form
        self._zeros = code.zeros(vector(variant.lanes, stored(variant.form.dtype)))
        self._first, self._last, self._start, self._stop = (code.next_slot() for _ in range(4))
        self._table, self._base, self._outer, self._inner = map(code.next_slot, ("ptr", "i64", "i64", "i64"))
        self._out, *self._operands = (
            _Array(*map(code.next_slot, ("ptr", "i64", "i64", "ptr"))) for _ in range(1 + len(variant.prefetches))
        )
        (self._by_entries if variant.is_coordinate else self._by_groups)()

    def _by_groups(self) -> None:
        """Each row of the result is written once."""
        code, before = self.code, self.code.variable(self._start)
        with code.loop(self._first, self._last) as group:
            start, stop = before.get(), self._table.entry(group, self._form.table.itemsize) - self._base
            with self._blocks() as (out, operands):
                total = code.variable(self._zeros)
                with code.loop(start, stop) as entry:
                    total.set(self._added(total.get(), entry, operands))
                (out.start + group * out.row_stride).store(total.get())
            before.set(stop)

    def _by_entries(self) -> None:
        """Each running sum is written, so that no branch depends on the lengths of the groups."""
        code = self.code
        with self._blocks() as (out, operands):
            total, before = code.variable(self._zeros), code.variable(code.integer(-1))
            with code.loop(self._start, self._stop) as entry:
                row = self._table.entry(entry, self._form.table.itemsize) - self._base
                total.set(self._added(self._kept(total.get(), row.compare("eq", before.get())), entry, operands))
                (out.start + row * out.row_stride).store(total.get())
                before.set(row)

    def _kept(self, total: Value, goes_on: Value) -> Value:
        """Or else zeros. LLVM would turn a `select` into a branch."""
        bits, lanes = f"i{8 * self._form.dtype.itemsize}", self._variant.lanes
        mask = self.code.emit(bits, f'call {bits} asm "", "=r,0"({goes_on.to("sext", bits)})').spread(lanes)
        return total.to("bitcast", mask.type).binary("and", mask).to("bitcast", total.type)

    @contextmanager
    def _blocks(self) -> Iterator[tuple[_Array, list[_Array]]]:
        """The arrays, from each block of a row on. The last block moves back, and writes some elements again."""
        if not self._variant.has_blocks:
            yield self._out, self._operands
            return
        size = self._variant.lanes * self._form.dtype.itemsize
        with self.code.loop(0, self._outer) as outer, self.code.loop(0, self._inner, size) as column:
            at = self.code.least(column, self._inner - size)
            out, *operands = (
                each._replace(start=each.start + outer * each.outer_stride + (at if is_wide else 0))
                for each, is_wide in zip((self._out, *self._operands), (True, *self._form.are_wide), strict=True)
            )
            yield out, operands

    def _added(self, total: Value, entry: Value, operands: list[_Array]) -> Value:
        """Not fused: each sum waits for the one before, and an addition alone is done sooner."""
        rows = (self._read(number, each, entry) for number, each in enumerate(operands))
        return total.binary("fadd", reduce(lambda a, b: a.binary("fmul", b), rows))

    def _read(self, number: int, array: _Array, entry: Value) -> Value:
        dtype, index, lanes = self._form.dtype, self._form.positions[number], self._variant.lanes
        width = lanes if self._form.are_wide[number] else 1

        def place(entry: Value) -> Value:
            row = entry if index is None else array.positions.entry(entry, index.itemsize)
            return array.start + row * array.row_stride

        if self._variant.prefetches[number]:
            ahead = place(self.code.least(entry + _AHEAD, self._stop - 1))
            for line in range(0, width * dtype.itemsize, CACHE_LINE):
                (ahead + line).prefetch(level=1)
        return place(entry).load(vector(width, stored(dtype))).spread(lanes)
