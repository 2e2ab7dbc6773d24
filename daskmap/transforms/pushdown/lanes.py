"""The rule for sorts, quantiles, searches and Fourier transforms: a slice of their lanes needs only those lanes."""

from dataclasses import replace

from daskmap.kernels.fft.task import TransformTile
from daskmap.kernels.sorting import Argsort, CountBelow, PickRanks, Sort
from daskmap.program.box import Box, shape_of
from daskmap.program.op import Role
from daskmap.program.values import AlgorithmAlternatives, OpResult, Value, results
from daskmap.transforms.pushdown.rules import Operands, Reads, Rule


def lane_rule_for(value: Value) -> Rule | None:
    """Return the rule of a value that one step on whole lanes gives, or could give. Any other has none."""
    step = value.default if isinstance(value, AlgorithmAlternatives) else value
    if not isinstance(step, OpResult):
        return None
    if isinstance(value, AlgorithmAlternatives) and step.inputs != tuple(view.value for view in value.operands):
        return None
    match step.op.kernel:
        case Sort() | Argsort() | CountBelow() | PickRanks(is_sorted=False) | TransformTile(twiddles=None):
            return LaneRule(value, step)
    return None


class LaneRule(Rule):
    """The axes that the step never cuts stay whole, and the others take shorter loops."""

    def __init__(self, value: Value, step: OpResult) -> None:
        self._value = value
        self._step = step
        self._written = step.op.writes[step.position].axes

    def cover(self, box: Box) -> Box:
        loops = self._loops(box)
        return tuple(range(1) if index is None else loops[index] for index in self._written)

    def reads(self, box: Box) -> Reads:
        loops = self._loops(box)
        reads = {}
        for position, access in enumerate(self._step.op.reads):
            reads[position] = tuple(loops[span.indices[0]] if span.indices else range(1) for span in access.spans)
        return reads

    def build(self, box: Box, operands: Operands) -> Value:
        inputs = list(operands.values())
        if isinstance(self._value, AlgorithmAlternatives):
            return replace(self._value, shape=shape_of(box), choice=self._value.choice.on(inputs))
        op = self._step.op
        loops = zip(op.indices, self._loops(box), strict=True)
        indices = tuple(replace(index, extent=len(loop)) for index, loop in loops)
        return results(replace(op, indices=indices), inputs)[self._step.position].value

    def _loops(self, box: Box) -> Box:
        by_index = dict(zip(self._written, box, strict=True))
        indices = enumerate(self._step.op.indices)
        return tuple(by_index[n] if index.role is Role.PARALLEL else range(index.extent) for n, index in indices)
