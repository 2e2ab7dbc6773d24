"""The expressions of symmetric tensors.

A sum or a product builds its Ops only when its stored tensor is asked for. Until then it may still become part of a
sum with more symmetry, which computes fewer of its blocks.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from daskmap.ops.symmetry.identities import Atom, Identity, identity_of, is_too_long
from daskmap.ops.symmetry.steps import StoredTerm, sum_terms
from daskmap.program.access import Axes
from daskmap.program.box import Shape
from daskmap.program.op import DType
from daskmap.program.symmetry.groups import least_image
from daskmap.program.symmetry.structure import BlockStructure
from daskmap.program.symmetry.terms import Factor, Term
from daskmap.program.values import Source, Value

_DEEPEST_SUM = 48
"""Sums are nested no deeper than this before one is built."""
_MOST_STRETCH = 1 << 10
"""Coefficients are multiplied together only while that scales by no more than this."""
_MOST_TERMS = 96
_LARGE_ELEMENTS = 1 << 24
"""A part of a sum that has several readers is stored, unless it is larger than this."""
_MOST_REPEATED_WORK = 2
"""A sum computes a part's blocks itself only if that is at most so many times the part's own work."""


class Operand(NamedTuple):
    """A symmetric tensor, with an index along each of its axes."""

    node: "Node"
    indices: Shape


class Addend(NamedTuple):
    """A coefficient times one operand, or times the product of two. The indices are as a `Term` has them."""

    coefficient: float
    operands: tuple[Operand, ...]
    label: str = ""
    """A product's subscripts."""

    @property
    def only_node(self) -> "Node | None":
        """Its operand, unless it is a product."""
        return self.operands[0].node if len(self.operands) == 1 else None


class Node:
    """A symmetric tensor without axes of extent 1. Its elements are a stored tensor, or a sum of addends."""

    def __init__(
        self,
        structure: BlockStructure,
        dtype: DType,
        elements: Value | Sequence[Addend],
        identity: Identity | None = None,
        cause: str = "",
    ) -> None:
        self.structure = structure
        self.dtype = dtype
        self.cause = cause
        """The operation that made it, for errors."""
        self._value = elements if isinstance(elements, Value) else None
        self._addends = () if isinstance(elements, Value) else tuple(elements)
        self._key: Hashable = (key_of(elements), structure) if isinstance(elements, Value) else object()
        self.identity = identity if identity and not is_too_long(identity) else identity_of(self._key, structure.group)
        self._readers = 0
        """How many addends have it as their one operand."""
        self._depth = 0
        self._stretch = 1.0
        """The most by which the coefficients of its unbuilt parts together scale anything, up or down."""
        for addend in self._addends:
            self._read_operands_of(addend)

    def _read_operands_of(self, addend: Addend) -> None:
        """Count as a reader of the operands, and build those whose addends may not become part of another sum."""
        magnitude = abs(addend.coefficient) or 1
        stretch = max(magnitude, 1 / magnitude)
        for node, _ in addend.operands:
            node._readers += 1
            if len(addend.operands) > 1 or node._depth >= _DEEPEST_SUM or stretch * node._stretch > _MOST_STRETCH:
                node.stored()
            self._depth = max(self._depth, node._depth + 1)
            self._stretch = max(self._stretch, stretch * node._stretch)

    @property
    def may_lend_coefficients(self) -> bool:
        """Whether they may be applied after a product. That would undo a scaling which is there to avoid overflow."""
        return self._stretch <= _MOST_STRETCH

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.structure, self.dtype, self.stored())

    @cached_property
    def atom(self) -> Atom:
        """An atom that stands for all of it."""
        return Atom(self._key, self.structure.group)

    @property
    def value(self) -> Value | None:
        """Its stored tensor, if that has been built."""
        return self._value

    def stored(self) -> Value:
        """Return its stored tensor."""
        if self._value is None:
            self._value = add_up(self._addends, self.structure, self.dtype, self.cause)
            self._addends = ()
            self._depth = 0
            self._stretch = 1.0
        return self._value

    def held_values(self) -> list[Value]:
        """Return the stored tensors that it needs, without building any."""
        seen = {self}
        pending = [self]
        while pending:
            nodes = {node for addend in pending.pop()._addends for node, _ in addend.operands} - seen
            seen |= nodes
            pending += nodes
        return [node._value for node in seen if node._value is not None]

    def as_multiple(self) -> Addend | None:
        """Return its one addend, if it is just a multiple of another tensor of its dtype."""
        node = self._addends[0].only_node if len(self._addends) == 1 else None
        return self._addends[0] if node and node.dtype == self.dtype else None

    def dissolves_into(self, structure: BlockStructure, dtype: DType, uses: int, copies: int) -> bool:
        """Return whether a sum with this structure should take its addends, and not its stored tensor.

        It has so many `uses` in the sum, of which so many `copies` are distinct.
        """
        if not self._addends or dtype != self.dtype or structure.rank != self.structure.rank:
            return False
        if self.as_multiple():
            return True
        size = self.structure.stored_size
        share_reached = min(self.structure.allowed_size / max(structure.allowed_size, 1), 1)
        repeats_little = copies * share_reached * structure.stored_size <= _MOST_REPEATED_WORK * size
        return repeats_little and (self._readers <= 1 or (size > _LARGE_ELEMENTS and uses >= self._readers))


def key_of(value: Value) -> Hashable:
    """Return a key that is equal for values that are sure to have equal elements."""
    return value.identity if isinstance(value, Source) else value


def add_up(addends: Sequence[Addend], structure: BlockStructure, dtype: DType, cause: str) -> Value:
    """Return the blocks that this structure stores of a sum. The sum itself need not have its symmetry."""
    pending = list(addends)
    kept: set[Node] = set()
    # The deepest node comes first, so all the uses of a node are known when its turn comes.
    while uses := Counter(node for each in pending if (node := each.only_node) and node not in kept):
        node = max(uses, key=lambda each: each._depth)
        pending = _merge_uses(pending, node)
        copies = sum(each.only_node is node for each in pending)
        has_room = len(pending) + copies * len(node._addends) <= _MOST_TERMS
        if has_room and node.dissolves_into(structure, dtype, uses[node], copies):
            if (multiple := node.as_multiple()) and (inner := multiple.only_node):
                inner._readers = max(inner._readers, node._readers)  # The multiple's other readers need it too.
            pending = [part for each in pending for part in (_expand(each) if each.only_node is node else [each])]
        else:
            node.stored()
            kept.add(node)
    terms = []
    for coefficient, operands, label in pending:
        term = Term(structure, tuple(Factor(node.structure, indices) for node, indices in operands))
        terms.append(StoredTerm(coefficient, term, tuple(node.stored() for node, _ in operands), label))
    return sum_terms(terms, dtype, cause)


def _merge_uses(addends: Sequence[Addend], node: Node) -> list[Addend]:
    """Return the addends, with those uses of a node as one that its permutations make equal."""
    merged: dict[Hashable, Addend] = {}
    for position, addend in enumerate(addends):
        if addend.only_node is not node:
            merged[position] = addend
            continue
        indices, sign = least_image(node.structure.group, addend.operands[0].indices)
        earlier = merged[indices].coefficient if indices in merged else 0
        merged[indices] = Addend(earlier + sign * addend.coefficient, (Operand(node, indices),))
    return list(merged.values())


def _expand(addend: Addend) -> Iterator[Addend]:
    """Yield the addends of an addend's one operand, with its coefficient and its indices."""
    ((outer, axes),) = addend.operands
    for coefficient, operands, label in outer._addends:
        relabelled = tuple(
            Operand(node, tuple(axes[index] if index < len(axes) else index for index in indices))
            for node, indices in operands
        )
        yield Addend(addend.coefficient * coefficient, relabelled, label)


@dataclass(frozen=True, eq=False)
class Symmetric:
    """A node with its axes permuted, and axes of extent 1 added, as a `View` has a value."""

    node: Node
    axes: Axes

    @classmethod
    def of(cls, node: Node) -> "Symmetric":
        return cls(node, tuple(range(node.structure.rank)))

    @property
    def shape(self) -> Shape:
        extents = self.node.structure.extents
        return tuple(1 if axis is None else extents[axis] for axis in self.axes)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def select(self, axes: Sequence[int | None]) -> "Symmetric":
        """Return a view with these of its axes, in this order. None adds an axis of extent 1."""
        return Symmetric(self.node, tuple(None if axis is None else self.axes[axis] for axis in axes))

    def operand(self, indices: Sequence[int | None]) -> Operand:
        """Return its node, given an index for each axis of the view."""
        by_axis: dict[Any, Any] = dict(zip(self.axes, indices, strict=True))
        return Operand(self.node, tuple(by_axis[axis] for axis in range(self.node.structure.rank)))


def number_long_axes(shape: Shape) -> Axes:
    """Return a number for each axis whose extent is not 1, counted from 0, and None for the others."""
    numbers = iter(range(len(shape)))
    return tuple(None if extent == 1 else next(numbers) for extent in shape)
