"""The expression graph as the pushdown sees it: equal values are one node, and slices are edges."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from daskmap.program.box import Box, compose, progression, whole
from daskmap.program.op import Primitive
from daskmap.program.spans import Affine
from daskmap.program.values import (
    AlgorithmAlternatives,
    Excerpt,
    Loop,
    LoopResult,
    OpResult,
    PathAlternatives,
    Source,
    Value,
)
from daskmap.program.walk import post_order


@dataclass(eq=False, slots=True)
class Node:
    """A value that is not a slice, with what it reads of other nodes."""

    value: Value
    operands: tuple["Selection", ...] = ()
    is_fixed: bool = False
    """Whether the program must have this very value. Nothing behind it is rewritten."""


class Selection(NamedTuple):
    """A range along each axis of a node's value. A range may descend."""

    node: Node
    ranges: Box

    @classmethod
    def all_of(cls, node: Node) -> "Selection":
        return cls(node, whole(node.value.shape))

    @property
    def is_whole(self) -> bool:
        return self.ranges == whole(self.node.value.shape)

    @property
    def box(self) -> Box:
        """The same positions, ascending."""
        return tuple(axis if axis.step > 0 else progression(axis[-1], len(axis), -axis.step) for axis in self.ranges)

    def select(self, ranges: Box) -> "Selection":
        """Return a slice of this slice."""
        return Selection(self.node, compose(self.ranges, ranges))


def is_slice(value: Value) -> bool:
    return isinstance(value, OpResult) and value.op.primitive is Primitive.SLICE


def adds_empty_axes(value: Value) -> bool:
    """Return whether it is a slice with more axes than its operand, as `x[None][:0]` is. It has no elements."""
    return isinstance(value, OpResult) and is_slice(value) and len(value.shape) > len(value.inputs[0].shape)


class Graph:
    """Gives each value its Selection. It takes values to be equal where the Builder does."""

    def __init__(self, assumed: Sequence[Value]) -> None:
        """The `assumed` values are inputs of the program, however they are really made."""
        self.nodes: list[Node] = []
        """Each comes after its operands."""
        self._selections: dict[Value, Selection] = {}
        self._known: dict[object, Node] = {}
        self._first_results: dict[Loop, LoopResult] = {}
        self._assumed = set(assumed)
        self._assumed_sources = {value.identity for value in assumed if isinstance(value, Source)}
        self._assumed_slices: dict[Selection, Selection] = {}
        self._fixed_loops: set[Loop] = set()
        for value in assumed:
            self.add(value)
        # A rewritten loop has the placeholders of its original, so one program cannot have both.
        self._fixed_loops = set(self._first_results)
        for node in self.nodes:
            node.is_fixed |= self._is_of_fixed_loop(node.value)

    def add(self, root: Value) -> Selection:
        """Add a value and all that it depends on."""
        for value, operands in post_order(root, self._operands, self._selections):
            selection = self._select(value, tuple(self._selections[each] for each in operands))
            if value in self._assumed:
                self._assume(value, selection)
            self._selections[value] = self._assumed_slices.get(selection, selection)
        return self._selections[root]

    def _operands(self, value: Value) -> tuple[Value, ...]:
        match value:
            case OpResult():
                return value.inputs
            case PathAlternatives() | AlgorithmAlternatives():
                return tuple(view.value for view in value.operands)
            case Excerpt():
                return (value.sliced if value.source.identity in self._assumed_sources else value.cropped,)
            case LoopResult():
                # One result stands for the whole loop, and the others read that one.
                first = self._first_results.setdefault(value.loop, value)
                return value.loop.inputs if value is first else (first,)
        return ()

    def _select(self, value: Value, operands: tuple[Selection, ...]) -> Selection:
        if isinstance(value, Excerpt):
            return operands[0]
        if isinstance(value, OpResult) and is_slice(value) and not adds_empty_axes(value):
            return operands[0].select(_ranges_of(value))
        key = _key_of(value, operands)
        node = self._known.get(key)
        if node is None:
            node = self._known[key] = Node(value, operands, self._is_of_fixed_loop(value))
            self.nodes.append(node)
        return Selection.all_of(node)

    def _is_of_fixed_loop(self, value: Value) -> bool:
        return isinstance(value, LoopResult) and value.loop in self._fixed_loops

    def _assume(self, value: Value, selection: Selection) -> None:
        if selection.is_whole:
            selection.node.value = value
            selection.node.is_fixed = True
        elif selection not in self._assumed_slices:
            self.nodes.append(Node(value, is_fixed=True))
            self._assumed_slices[selection] = Selection.all_of(self.nodes[-1])


def _ranges_of(value: OpResult) -> Box:
    """Return the ranges that a slice takes of its operand."""
    ranges = []
    for span, extent in zip(value.op.reads[0].spans, value.shape, strict=True):
        assert isinstance(span, Affine)
        ranges.append(progression(span.start, extent, span.step))
    return tuple(ranges)


def _key_of(value: Value, operands: tuple[Selection, ...]) -> object:
    """Return a key that is equal for values that are sure to hold the same elements."""
    match value:
        case Source():
            return value.identity
        case OpResult(op=op):
            # Bits tell apart what == does not: 1 from 1.0 and True, and 0.0 from -0.0.
            scalars = tuple((type(scalar), scalar.tobytes()) for scalar in op.scalars)
            return op, op.kernel, scalars, id(op.function), operands, value.position
        case PathAlternatives():
            return value.key, value.dtype, tuple(view.axes for view in value.operands), operands
        case AlgorithmAlternatives():
            return value.key, operands, value.position
    return value
