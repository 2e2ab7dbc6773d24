"""Rough costs, which say whether a slice gains by moving past a step. They are in bytes of memory traffic.

A slice that moves from a result to its operands saves work, but may have more to copy: all of `x[1:]` in place of the
few elements of `x.sum(1)[1:]`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from daskmap.program.op import Primitive
from daskmap.program.values import Alternatives, OpResult, Source, Value

_COPY_COST = 4
"""The cost of slicing one byte, which is read, written, and perhaps sent to another device."""
_STEP_COST = 1 << 22
"""The cost of planning and starting one more step."""
_LOAD_COST = 10
"""The cost of reading, making or uploading one byte of an input."""
_FLOP_COST = 0.2


@dataclass(frozen=True, slots=True)
class Estimate:
    """What shrinks, and what is copied, in proportion to the part of a value that is wanted."""

    own_work: float
    """The work of its own step."""
    work: float
    """The work of the costliest chain of steps that ends in it, and that a slice can move through."""
    copied_bytes: float
    """The bytes that have to be sliced, in the places where that is cheapest."""
    steps: int
    """The steps of the longest such chain."""

    @classmethod
    def of_whole(cls, value: Value) -> "Estimate":
        """Return the estimate for a value that is there whole anyway."""
        return cls(own_work=0, work=0, copied_bytes=value.nbytes, steps=0)

    @classmethod
    def of(cls, value: Value, operands: Sequence["Estimate"]) -> "Estimate":
        """Return the estimate for a value that a slice can move into."""
        own_work = _work_of(value)
        # A slice that stops behind an elementwise step keeps it from fusing with the next, which costs another pass.
        is_elementwise = isinstance(value, OpResult) and value.op.primitive is Primitive.ELEMENTWISE
        copied_here = value.nbytes * (2 if is_elementwise else 1)
        return cls(
            own_work=own_work,
            work=own_work + max((each.work for each in operands), default=0),
            copied_bytes=min(copied_here, sum(each.copied_bytes for each in operands)),
            steps=1 + max((each.steps for each in operands), default=0),
        )

    @property
    def part_overhead(self) -> float:
        """The fraction of the value that costs as much as the steps of one more part."""
        return _STEP_COST * self.steps / self.work if self.work else 0

    def cost(self, fraction: float) -> float:
        """Return the cost of having so much of the value."""
        return fraction * self.work + (copy_cost(fraction * self.copied_bytes) if fraction < 1 else 0)


def copy_cost(nbytes: float) -> float:
    return _COPY_COST * nbytes


def fraction_of(value: Value, elements: int) -> float:
    return elements / max(math.prod(value.shape), 1)


def _work_of(value: Value) -> float:
    if isinstance(value, Source):
        return _LOAD_COST * value.nbytes
    if isinstance(value, Alternatives):
        return sum(map(_step_work, _steps_of(value)))
    assert isinstance(value, OpResult)
    return _step_work(value)


def _step_work(value: OpResult) -> float:
    return value.nbytes + sum(each.nbytes for each in value.inputs) + _FLOP_COST * value.op.total_flops


def _steps_of(alternatives: Alternatives) -> list[OpResult]:
    """Return the steps of the default path."""
    seen = {view.value for view in alternatives.operands}
    steps = []
    pending = [alternatives.default]
    while pending:
        value = pending.pop()
        if isinstance(value, OpResult) and value not in seen:
            seen.add(value)
            steps.append(value)
            pending += value.inputs
    return steps
