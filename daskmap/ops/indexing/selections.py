"""Recognises a value that is some known positions along one axis of another, whichever Ops pick them out."""

from typing import NamedTuple

import numpy as np

from daskmap.kernels.indexing.gather import Gather
from daskmap.kernels.moves import Join
from daskmap.ops.indexing.constants import Constant
from daskmap.program.op import Array, Primitive
from daskmap.program.spans import Affine
from daskmap.program.values import Excerpt, OpResult, Value

_MAX_DEPTH = 6
"""Indexing by a list makes a gather of a tree of joins of slices. Nothing deeper is looked for."""


class Selection(NamedTuple):
    """The elements of a value at these positions along an axis."""

    value: Value
    axis: int
    positions: Array


def selection_of(value: Value, depth: int = _MAX_DEPTH) -> Selection | None:
    """Return what a value selects, or None if it is anything else. A selection of a selection counts as one."""
    if isinstance(value, Excerpt):
        value = value.sliced
    if not (depth and isinstance(value, OpResult)):
        return None
    if isinstance(value.op.kernel, Join):
        return _joined(value, value.op.kernel, depth)
    outer = _taken(value, value.op.kernel) if isinstance(value.op.kernel, Gather) else _sliced(value)
    inner = outer and selection_of(outer.value, depth - 1)
    if outer and inner and inner.axis == outer.axis:
        return inner._replace(positions=inner.positions[outer.positions])
    return outer


def _sliced(value: OpResult) -> Selection | None:
    if value.op.primitive is not Primitive.SLICE or len(value.shape) != len(value.inputs[0].shape):
        return None
    (operand,) = value.inputs
    cut = []
    for axis, span in enumerate(value.op.reads[0].spans):
        assert isinstance(span, Affine)
        if not span.is_identity or value.shape[axis] != operand.shape[axis]:
            cut.append((axis, span))
    if len(cut) != 1:
        return None
    ((axis, span),) = cut
    return Selection(operand, axis, span.start + span.step * np.arange(value.shape[axis]))


def _taken(value: OpResult, kernel: Gather) -> Selection | None:
    operand, positions, *others = value.inputs
    if others or not isinstance(positions, Constant) or len(positions.shape) != 1:
        return None
    (lookup,) = kernel.lookups
    (axis,) = lookup.axes
    if axis is None or len(operand.shape) != len(value.shape):
        return None
    for number, index in enumerate(kernel.source):
        wanted = lookup.index if number == axis else number
        if index != wanted and (number == axis or operand.shape[number] != 1 or value.shape[number] != 1):
            return None
    return Selection(operand, axis, positions.array)


def _joined(value: OpResult, kernel: Join, depth: int) -> Selection | None:
    axes = tuple(range(len(value.shape)))
    parts: list[Selection] = []
    for operand, operand_axes in zip(value.inputs, kernel.operands, strict=True):
        is_plain = operand_axes == axes and len(operand.shape) == len(axes) and operand.dtype == value.dtype
        part = selection_of(operand, depth - 1) if is_plain else None
        if not part or part.axis != kernel.axis or (parts and part.value is not parts[0].value):
            return None
        parts.append(part)
    return parts[0]._replace(positions=np.concatenate([part.positions for part in parts]))
