"""The rules for factorisations: a slice of a factor moves into whichever algorithm the mapper picks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from daskmap.kernels.linalg.tsqr import Expand, ExpandAgain, JoinBlocks
from daskmap.ops.indexing import slice_value
from daskmap.program.box import Box, shape_of, whole
from daskmap.program.values import AlgorithmAlternatives, OpResult, Value, result
from daskmap.transforms.pushdown.rules import Operands, Reads, Rule

Push = Callable[[Value, Sequence[Value]], Value]
"""Pushes the slices of an expression down, and leaves some values as they are."""

_COLUMN = 1
"""The index along the columns of the weights, in each step that expands them."""


def factor_rule_for(value: Value, push: Push) -> Rule | None:
    """Return the rule of a factor, or of the last steps of a tall factor. Any other value has none."""
    if isinstance(value, AlgorithmAlternatives) and value.choice.is_estimated:
        return FactorRule(value, push)
    if isinstance(value, OpResult) and isinstance(value.op.kernel, Expand | ExpandAgain | JoinBlocks):
        return ColumnRule(value)
    return None


@dataclass(frozen=True, eq=False, repr=False)
class _PartOfFactor(AlgorithmAlternatives):
    """A box of one result. All the results still take the same algorithm, and share its other steps."""

    box: Box
    push: Push
    _paths: dict[int, Value] = field(default_factory=dict, init=False)

    def path(self, number: int) -> Value:
        if number not in self._paths:
            results = self.choice.results(number)
            sliced = slice_value(results[self.position], self.box)
            others = (each for each in results if each is not results[self.position])
            fixed = [*(view.value for view in self.operands), *others]
            self._paths[number] = self.push(sliced, fixed) if number else sliced
        return self._paths[number]


class FactorRule(Rule):
    """The operands stay whole."""

    def __init__(self, value: AlgorithmAlternatives, push: Push) -> None:
        self._value = value
        self._push = push

    def reads(self, box: Box) -> Reads:
        return {position: whole(view.value.shape) for position, view in enumerate(self._value.operands)}

    def build(self, box: Box, operands: Operands) -> Value:
        value = self._value.on(list(operands.values()))
        return _PartOfFactor(shape_of(box), value.dtype, value.choice, value.position, box, self._push)


class ColumnRule(Rule):
    """Some columns of an expansion need only those columns of its weights."""

    def __init__(self, value: OpResult) -> None:
        self._value = value
        self._axis = value.op.writes[0].axes.index(_COLUMN)

    def cover(self, box: Box) -> Box:
        return tuple(part if axis == self._axis else range(self._value.shape[axis]) for axis, part in enumerate(box))

    def reads(self, box: Box) -> Reads:
        reads = {}
        for position, (access, operand) in enumerate(zip(self._value.op.reads, self._value.inputs, strict=True)):
            axes = zip(access.spans, whole(operand.shape), strict=True)
            reads[position] = tuple(box[self._axis] if span.indices == (_COLUMN,) else axis for span, axis in axes)
        return reads

    def build(self, box: Box, operands: Operands) -> Value:
        op = self._value.op
        indices = list(op.indices)
        indices[_COLUMN] = replace(indices[_COLUMN], extent=len(box[self._axis]))
        return result(replace(op, indices=tuple(indices)), *operands.values()).value
