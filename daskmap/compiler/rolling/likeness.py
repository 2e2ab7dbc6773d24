"""Tells which expressions are alike: equal but for their integer indices, their scalars and their NumPy operands."""

from collections.abc import Hashable, Sequence
from typing import TypeGuard

from daskmap.io.sources import ArraySource
from daskmap.program.op import Primitive
from daskmap.program.spans import Affine
from daskmap.program.values import Alternatives, Excerpt, OpResult, Source, Value
from daskmap.program.walk import post_order


def written_operands(value: Value) -> Sequence[Value]:
    """Return a value's operands as they were written: a slice has all of its source, and an einsum its first path."""
    if isinstance(value, OpResult):
        return value.inputs
    if isinstance(value, Excerpt):
        return (value.sliced,)
    if isinstance(value, Alternatives):
        return (value.default,)
    return ()


def is_numpy_array(value: Value) -> TypeGuard[ArraySource]:
    return isinstance(value, ArraySource) and not value.is_on_gpu


def spans_of(sliced: OpResult) -> list[Affine]:
    """Return the spans of a slice."""
    return [span for span in sliced.op.reads[0].spans if isinstance(span, Affine)]


class Likeness:
    """Gives equal numbers to values that are alike."""

    def __init__(self) -> None:
        self._numbers: dict[Value, int] = {}
        self._by_key: dict[Hashable, int] = {}
        self._merging: set[int] = set()

    def depends_on_a_merge(self, value: Value) -> bool:
        """Return whether a sum or another reduction is among all that the value is made of."""
        return self.number_of(value) in self._merging

    def number_of(self, root: Value) -> int:
        for value, operands in post_order(root, written_operands, self._numbers):
            numbers = [self._numbers[each] for each in operands]
            number = self._numbers[value] = self._by_key.setdefault((_key_of(value), *numbers), len(self._by_key))
            if (isinstance(value, OpResult) and value.op.combine) or self._merging.intersection(numbers):
                self._merging.add(number)
        return self._numbers[root]


def _key_of(value: Value) -> Hashable:
    """Return all that must be equal for two values to be alike, if their operands are."""
    if is_numpy_array(value):
        return "array", value.shape, value.dtype
    if isinstance(value, Source):
        return "source", value.identity
    if not isinstance(value, OpResult):
        return "its operand" if written_operands(value) else value
    op = value.op
    if op.primitive is Primitive.SLICE:
        axes = zip(spans_of(value), value.shape, strict=False)
        return value.shape, tuple(None if extent == 1 else span for span, extent in axes)
    scalars = () if op.primitive is Primitive.ELEMENTWISE else tuple(scalar.tobytes() for scalar in op.scalars)
    return op, op.kernel, scalars, id(op.function), value.position
