"""Generated loops that go down the rows of a tile and keep some state for each column: scans and arg-reductions.

Each element is read once, in the order of memory. NumPy would walk down one column after another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from daskmap.kernels.arrays import address, on_gpu
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import Processor, can_generate, load, processor
from daskmap.kernels.codegen.functions import expand
from daskmap.kernels.codegen.ir import Function, IntegerSlot, IRValue, PointerSlot
from daskmap.kernels.codegen.vectors import Lanes
from daskmap.kernels.formula import MIN_GENERATED_SIZE
from daskmap.kernels.operators import along, as_three_axes, join, outermost_first
from daskmap.kernels.repetition import expected_calls
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.kernels.transpose import copy
from daskmap.program.expr import Expr, cast, is_extended, is_half, operand, part_dtype, scalar
from daskmap.program.op import Array, DType

ROW = scalar(0, np.dtype("int64"))
"""In a formula, the number of the present row."""

_PANEL_COLUMNS = 2048
"""So many columns go down the rows together, and their state stays in the cache."""
_MIN_LANE_BYTES = 4


@dataclass(frozen=True, slots=True)
class Recurrence:
    """What each row does. In its formulas, operand 0 is the row's element, and the state's parts follow."""

    dtype: DType
    updates: tuple[Expr, ...]
    """The next value of each part of the state."""
    output: Expr | None = None
    """What is written in the element's place, if anything."""


class _Slots(NamedTuple):
    """The kernel's arguments. Strides are in elements, and the addresses of the state's parts come after these."""

    source: PointerSlot
    target: PointerSlot
    matrices: IntegerSlot
    first_row: IntegerSlot
    rows: IntegerSlot
    columns: IntegerSlot
    row_stride: IntegerSlot


def is_worth_generating(tile: Array, dtype: DType) -> bool:
    """Return whether a generated loop pays for this tile, with a state of this dtype, and this process can run one."""
    if on_gpu(tile) or tile.size * expected_calls() < MIN_GENERATED_SIZE:
        return False
    if any(is_extended(each) or is_half(each) for each in (tile.dtype, dtype)):
        return False
    return can_generate() and processor().has_fma


def scan(operator: str, tile: Array, axis: int, carry: Array | None, out: Array, total_dtype: DType) -> None:
    """Scan a tile into `out`, which is contiguous in some order of its axes. The `carry` comes before the tile."""
    order = outermost_first(out)
    if not tile.transpose(order).flags.c_contiguous:
        copy(tile, out)
        tile = out
    source = as_three_axes(tile, order, axis)
    target = as_three_axes(out, order, axis)
    first = along(tile, axis, 0, 1) if carry is None else carry
    totals = as_three_axes(first, order, axis).astype(total_dtype, order="C")
    if carry is None:
        target[:, :1] = totals
    total = join(operator, operand(1, total_dtype), cast(operand(0, tile.dtype), total_dtype))
    recurrence = Recurrence(tile.dtype, (total,), cast(total, out.dtype))
    run(recurrence, source, [totals], first_row=int(carry is None), target=target)


def run(
    recurrence: Recurrence, source: Array, state: Sequence[Array], first_row: int, target: Array | None = None
) -> None:
    """Update the state by each row of each matrix of `source`. All arrays have three axes, and are contiguous."""
    matrices, rows, columns = source.shape
    kernel = _kernel(recurrence, columns == 1, processor())
    arrays = [source, source if target is None else target, *state]

    def run_part(part: slice) -> None:
        key = (part,) if matrices >= threads else (..., part)
        part_source, part_target, *part_state = (array[key] for array in arrays)
        part_matrices, _, part_columns = part_source.shape
        addresses = address(part_source), address(part_target)
        arguments = _Slots(*addresses, part_matrices, first_row, rows, part_columns, row_stride=columns)
        kernel(slots([*arguments, *map(address, part_state)]))

    threads = threads_for(source.size)
    parallel_for(run_part, matrices if matrices >= threads else columns, threads)


@lru_cache(maxsize=256)
def _kernel(recurrence: Recurrence, is_one_column: bool, target: Processor) -> Any:
    return load(_Generator(recurrence, target).generate(is_one_column), target)


class _Generator:
    """Writes the kernel of one recurrence."""

    def __init__(self, recurrence: Recurrence, target: Processor) -> None:
        self._code = code = Function()
        self._slots = code.next_slots(_Slots)
        self._state = [code.next_slot("ptr") for _ in recurrence.updates]
        self._element = operand(0, recurrence.dtype)
        self._parts = [operand(number, update.dtype) for number, update in enumerate(recurrence.updates, 1)]
        self._updates = expand(*recurrence.updates)
        self._outputs = () if recurrence.output is None else expand(recurrence.output)
        itemsizes = [part_dtype(node.dtype).itemsize for node in (self._element, *self._parts)]
        self._lane_count = target.vector_bytes // max(_MIN_LANE_BYTES, *itemsizes)

    def generate(self, is_one_column: bool) -> str:
        with self._code.loop(0, self._slots.matrices) as matrix:
            if is_one_column:
                self._write_column(matrix)
            else:
                self._write_panels(matrix)
        return str(self._code)

    def _write_column(self, matrix: IRValue) -> None:
        """A single column keeps its state in registers."""
        lane = Lanes(self._code, 1)
        places = self._state_places(matrix)
        variables = [self._code.variable(value) for value in self._load_state(lane, places)]
        with self._code.loop(self._slots.first_row, self._slots.rows) as row:
            position = matrix * self._slots.rows + row
            updated = self._step(lane, row, position, [variable.get() for variable in variables])
            for variable, value in zip(variables, updated, strict=True):
                variable.set(value)
        for place, variable in zip(places, variables, strict=True):
            lane.store(place, variable.get())

    def _write_panels(self, matrix: IRValue) -> None:
        code = self._code
        given = self._slots
        lanes = Lanes(code, self._lane_count)
        with (
            code.blocks(0, given.columns, _PANEL_COLUMNS) as (start, width),
            code.loop(given.first_row, given.rows) as row,
        ):
            edge = start + width.binary("and", -lanes.count)
            with code.loop(start, edge, lanes.count) as column:
                self._write_vector(lanes, matrix, row, column)
            with code.if_less(edge, start + width):
                self._write_vector(lanes.first(start + width - edge), matrix, row, edge)

    def _write_vector(self, lanes: Lanes, matrix: IRValue, row: IRValue, column: IRValue) -> None:
        given = self._slots
        places = self._state_places(matrix * given.row_stride + column)
        position = (matrix * given.rows + row) * given.row_stride + column
        updated = self._step(lanes, row, position, self._load_state(lanes, places))
        for place, value in zip(places, updated, strict=True):
            lanes.store(place, value)

    def _state_places(self, position: IRValue) -> list[IRValue]:
        return [start + position * part.dtype.itemsize for start, part in zip(self._state, self._parts, strict=True)]

    def _load_state(self, lanes: Lanes, places: Sequence[IRValue]) -> list[IRValue]:
        return [lanes.load(place, part.dtype) for place, part in zip(places, self._parts, strict=True)]

    def _step(self, lanes: Lanes, row: IRValue, position: IRValue, state: Sequence[IRValue]) -> list[IRValue]:
        """Read the elements at a position, write their outputs, and return the next state."""
        dtype = self._element.dtype
        elements = lanes.load(self._slots.source + position * dtype.itemsize, dtype)
        given = {ROW: row, self._element: elements, **dict(zip(self._parts, state, strict=True))}
        values = lanes.evaluate(*self._updates, *self._outputs, given=given)
        for output in self._outputs:
            lanes.store(self._slots.target + position * output.dtype.itemsize, values[output])
        return [values[update] for update in self._updates]
