"""The second pass, from the inputs to the results: builds each chosen part from slices of its operands' parts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from daskmap.ops.indexing import slice_value
from daskmap.program.box import Box, Shape, progression, shape_of, whole
from daskmap.program.op import DType
from daskmap.program.values import (
    AlgorithmAlternatives,
    ClientSource,
    Loop,
    LoopResult,
    OpResult,
    PathAlternatives,
    Source,
    Value,
)
from daskmap.transforms.pushdown.graph import Node, Selection, adds_empty_axes
from daskmap.transforms.pushdown.parts import Parts
from daskmap.transforms.pushdown.rules import EinsumRule, Rule
from daskmap.transforms.pushdown.wrapping import join_unwrapped


class Rebuilder:
    """Builds the values of the chosen parts."""

    def __init__(self, rules: dict[Node, Rule], parts: Parts) -> None:
        self._rules = rules
        self._parts = parts
        self._values: dict[Selection, Value] = {}
        """The values of the parts, and of the slices that have been taken of them."""
        self._empty_values: dict[tuple[Shape, DType], Value] = {}

    def build(self, node: Node) -> None:
        """Build the parts of a node, once those of its operands are built."""
        for part in dict.fromkeys(self._parts.get(node, {}).values()):
            selection = Selection(node, part)
            self._values[selection] = self._build_whole(node) if selection.is_whole else self._build_part(node, part)

    def value_of(self, selection: Selection) -> Value:
        """Return the value of a selection that the first pass has asked for."""
        if selection not in self._values:
            node, ranges = selection
            if not all(ranges):
                return self._empty(shape_of(ranges), node.value.dtype)
            part = self._parts[node][selection.box]
            relative = list(map(_relative_range, ranges, part))
            self._values[selection] = slice_value(self._values[Selection(node, part)], relative)
        return self._values[selection]

    def _build_part(self, node: Node, part: Box) -> Value:
        rule = self._rules[node]
        operands = {}
        for position, box in rule.reads(part).items():
            operand = node.operands[position]
            operands[position] = join_unwrapped(box, shape_of(operand.ranges), partial(self._slice_of, operand))
        return rule.build(part, operands)

    def _slice_of(self, operand: Selection, box: Box) -> Value:
        return self.value_of(operand.select(box))

    def _build_whole(self, node: Node) -> Value:
        value = node.value
        if node.is_fixed or isinstance(value, Source):
            return value
        if adds_empty_axes(value):
            return self._empty(value.shape, value.dtype)
        operands = tuple(map(self.value_of, node.operands))
        if isinstance(value, OpResult):
            return value if operands == value.inputs else replace(value, inputs=operands)
        if isinstance(value, PathAlternatives):
            return EinsumRule(value).build(whole(value.shape), dict(enumerate(operands)))
        if isinstance(value, AlgorithmAlternatives):
            return value.on(operands)
        assert isinstance(value, LoopResult)
        return replace(value, loop=_loop_on(value.loop, operands))

    def _empty(self, shape: Shape, dtype: DType) -> Value:
        """Return an input that has no elements, and so stands for any value of its shape and dtype."""
        if (shape, dtype) not in self._empty_values:
            self._empty_values[shape, dtype] = ClientSource(shape, dtype, None, np.empty(shape, dtype))
        return self._empty_values[shape, dtype]


def _relative_range(inner: range, outer: range) -> range:
    """Return the positions that `inner`, which may descend, has within `outer`."""
    return progression((inner.start - outer.start) // outer.step, len(inner), inner.step // outer.step)


def _loop_on(loop: Loop, operands: Sequence[Value]) -> Loop:
    """Return the loop on new operands. These are its inputs, or else another of its results, rebuilt already."""
    if len(operands) == 1:
        assert isinstance(operands[0], LoopResult)
        return operands[0].loop
    count = len(loop.first)
    first = operands[:count]
    following = operands[count : 2 * count]
    tests = operands[2 * count :]
    return Loop.of(first, loop.current, following, loop.trips, tests)
