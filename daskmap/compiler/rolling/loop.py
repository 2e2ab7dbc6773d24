"""Builds the loop that adds up alike terms."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from daskmap.compiler.rolling.columns import Column, operand_columns
from daskmap.compiler.rolling.likeness import is_numpy_array, spans_of
from daskmap.io.sources import ArraySource
from daskmap.kernels.formula import Formula
from daskmap.ops.elementwise import elementwise, elementwise_op
from daskmap.ops.indexing import getitem
from daskmap.ops.movement import materialise
from daskmap.program.box import progression
from daskmap.program.expr import operand, substitute, topological_order
from daskmap.program.op import Op, Primitive
from daskmap.program.values import Loop, LoopResult, OpResult, Source, Value, View, result
from daskmap.program.walk import post_order


class Link(NamedTuple):
    """One addition of a sum."""

    op: Op
    total_read: int
    """Which of the Op's two reads is the total so far."""
    term: Value

    def add(self, total: Value, term: Value) -> Value:
        inputs = (term, total) if self.total_read else (total, term)
        return result(self.op, *inputs).value


def roll(links: Sequence[Link], first_total: Value) -> Value:
    """Return the total after these links, whose terms are alike."""
    total = Source(first_total.shape, first_total.dtype, "total")
    first_trip = _source_of(np.zeros((), np.int64))
    trip = Source((), first_trip.dtype, "trip")
    term = _Body(View.of(trip)).value_of(tuple(link.term for link in links))
    following = [links[0].add(total, term), elementwise("add", View.of(trip), 1).value]
    loop = Loop.of([first_total, first_trip], [total, trip], following, trips=len(links), tests=())
    return LoopResult(total.shape, total.dtype, loop, position=0)


def _source_of(array: Any) -> Source:
    return ArraySource(array.shape, array.dtype, None, array)


class _Body:
    """Gives each column the value that equals its entry number `trip`."""

    def __init__(self, trip: View) -> None:
        self._trip = trip
        self._values: dict[Column, Value] = {}
        self._entries: dict[Hashable, View] = {}

    def value_of(self, root: Column) -> Value:
        for column, operands in post_order(root, operand_columns, self._values):
            self._values[column] = self._build(column, [self._values[each] for each in operands])
        return self._values[root]

    def _build(self, column: Column, operands: list[Value]) -> Value:
        first = column[0]
        if is_numpy_array(first):
            return self._pick_array(cast(Sequence[ArraySource], column))
        if not operands:
            return first
        if not isinstance(first, OpResult):
            return operands[0]
        results = cast(Sequence[OpResult], column)
        if first.op.primitive is Primitive.SLICE:
            return self._slice(results, operands[0])
        if first.op.primitive is Primitive.ELEMENTWISE:
            return self._formula(results, operands)
        return replace(first, inputs=tuple(operands))

    def _entry_of(self, table: Sequence[Any]) -> View:
        """Return the present trip's entry of a table of numbers. Equal tables are one input."""
        array = np.array(table)
        key = (array.dtype, array.tobytes())
        if key not in self._entries:
            self._entries[key] = getitem(View.of(_source_of(array)), self._trip)
        return self._entries[key]

    def _pick_array(self, sources: Sequence[ArraySource]) -> Value:
        distinct = {source.identity: source.array for source in sources}
        if len(distinct) == 1:
            return sources[0]
        positions = {identity: position for position, identity in enumerate(distinct)}
        stacked = _source_of(np.stack(list(distinct.values()), dtype=sources[0].dtype))
        position = self._entry_of([positions[source.identity] for source in sources])
        return materialise(getitem(View.of(stacked), position)).value

    def _slice(self, slices: Sequence[OpResult], sliced: Value) -> Value:
        first = slices[0]
        starts_by_axis = list(zip(*([span.start for span in spans_of(each)] for each in slices), strict=True))
        if not all(first.shape) or all(len(set(starts)) == 1 for starts in starts_by_axis):
            return replace(first, inputs=(sliced,))
        key: list[Any] = []
        for span, starts, extent in zip(spans_of(first), starts_by_axis, first.shape, strict=True):
            if len(set(starts)) > 1:
                key += [self._entry_of(starts), None]
            else:
                positions = progression(span.start, extent, span.step)
                key.append(slice(positions.start, None if positions.stop < 0 else positions.stop, positions.step))
        return materialise(getitem(View.of(sliced), tuple(key))).value

    def _formula(self, results: Sequence[OpResult], operands: list[Value]) -> Value:
        """Return the formula with an operand for each scalar that differs among the terms."""
        op = results[0].op
        formula = cast(Formula, op.kernel)
        inputs = list(operands)
        replacements = {}
        for node in topological_order([formula.expr]):
            scalars = [node.dtype.type(each.op.scalars[node.value]) for each in results] if node.op == "scalar" else []
            if len({each.tobytes() for each in scalars}) > 1:
                replacements[node] = operand(len(inputs), node.dtype)
                inputs.append(materialise(self._entry_of(scalars)).value)
        if replacements:
            (expr,) = substitute([formula.expr], replacements)
            formula = Formula(expr, (*formula.operands, *[()] * len(replacements)))
            op = elementwise_op(op.label, op.extents, formula, op.scalars)
        return result(op, *inputs).value
