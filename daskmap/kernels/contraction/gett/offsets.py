"""Tables of offsets, which let several axes of a tensor serve as one side of a matrix.

Element (i, j) of the matrix lies at `rows[i] + columns[j]` bytes from the tensor's start. A table covers one block,
so that its size does not grow with the tensor. A run is a sequence of entries whose elements are neighbours in memory.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from daskmap.kernels.codegen.ir import Function, Integer, IntegerSlot, IRValue, PointerSlot
from daskmap.kernels.codegen.vectors import Lanes
from daskmap.program.op import Array

ENTRY_BYTES = 8
SLACK = 16
"""A table has room for this many entries past its last, since it is written and read a vector at a time."""

_INT64 = np.dtype(np.int64)
_FILL_LANES = 8


class Arguments(NamedTuple):
    """The slots of the kernel that fills a table."""

    table: PointerSlot
    axes: PointerSlot
    """An array from `describe_axes`."""
    start: IntegerSlot
    count: IntegerSlot
    """The table gets the offsets of so many indices from `start` on."""
    padded_count: IntegerSlot
    """The last of them is repeated up to this length, so that reads past an edge stay within the tensor."""


def describe_axes(axes: Sequence[tuple[int, int]]) -> Array:
    """Return the number of axes, and then the extent and the stride in bytes of each, innermost first."""
    axes = axes or [(1, 0)]
    return np.array([len(axes), *(number for axis in axes for number in axis)], _INT64)


@cache
def source() -> str:
    """Return the LLVM IR of the kernel that fills a table, one pass of the innermost axis at a time."""
    code = Function()
    given = code.next_slots(Arguments)
    lanes = Lanes(code, _FILL_LANES)
    extent = given.axes.load_entry(1)
    stride = given.axes.load_entry(2)
    lane_offsets = lanes.numbers("i64") * stride.broadcast(lanes.count)

    filled = code.variable(code.integer(0))
    with code.while_less(filled, given.count) as entry:
        index = given.start + entry
        inner_index = index.binary("urem", extent)
        first = inner_index * stride + _outer_offset(code, given.axes, index.binary("udiv", extent))
        length = code.minimum(extent - inner_index, given.count - entry)
        with code.loop(0, length, lanes.count) as step:
            offsets = (first + step * stride).broadcast(lanes.count) + lane_offsets
            (given.table + (entry + step) * ENTRY_BYTES).store(offsets)
        filled.set(entry + length)

    last = given.table.load_entry(given.count - 1)
    with code.loop(given.count, given.padded_count, lanes.count) as entry:
        (given.table + entry * ENTRY_BYTES).store(last.broadcast(lanes.count))
    return str(code)


def _outer_offset(code: Function, axes: IRValue, index: IRValue) -> IRValue:
    """Return the offset of an index that counts through all the axes but the innermost."""
    offset = code.variable(code.integer(0))
    rest = code.variable(index)
    with code.loop(1, axes.load_entry(0)) as axis:
        extent = axes.load_entry(2 * axis + 1)
        stride = axes.load_entry(2 * axis + 2)
        offset.set(offset.get() + rest.get().binary("urem", extent) * stride)
        rest.set(rest.get().binary("udiv", extent))
    return offset.get()


def _run_length(lanes: Lanes, table: IRValue, itemsize: int, step: Integer = 1) -> IRValue:
    """Return the length of the run at the start of a table, up to one vector. Its entries are `step` apart."""
    code = lanes.code
    is_dense = isinstance(step, int) and step == 1
    places = table if is_dense else lanes.strided_pointers(table, code.integer(step * ENTRY_BYTES))
    offsets = lanes.load(places, _INT64)
    neighbours = table.load_entry(0).broadcast(lanes.count) + lanes.numbers("i64") * itemsize
    breaks = code.emit(f"<{lanes.count} x i1>", f"icmp ne {offsets}, {neighbours.name}")
    bits = breaks.to("bitcast", f"i{lanes.count}")
    return code.intrinsic("cttz", bits.type, bits, code.integer(0, "i1")).to("zext", "i64")


class Run(NamedTuple):
    """A run of at most one vector."""

    entry: IRValue
    length: Integer
    lanes: Lanes
    """They are masked if the run is shorter than a vector."""


def runs(
    lanes: Lanes, table: IRValue, count: Integer, itemsize: int, step: Integer = 1, spacing: int = 1
) -> Iterator[Run]:
    """Write a loop over runs that cover the entries `range(0, count, spacing)`. Those of one run are `step` apart.

    It yields twice, since the caller's code is written once for whole vectors and once for shorter runs.
    """
    code = lanes.code
    count = code.integer(count)
    is_dense = isinstance(step, int) and step == 1
    with code.loop(0, step, spacing) as phase:
        position = code.variable(phase)
        with code.while_less(position, count) as entry:
            left = count - entry if is_dense else (count - entry + step - 1).binary("udiv", step)
            readable = lanes if is_dense else lanes.first(left)
            length = code.minimum(_run_length(readable, table + entry * ENTRY_BYTES, itemsize, step), left)
            for is_whole in code.either(length.compare("eq", lanes.count)):
                run = Run(entry, lanes.count, lanes) if is_whole else Run(entry, length, lanes.first(length))
                yield run
                position.set(entry + run.length * step)
