"""Keeps the chunks of a stored tensor thin enough for steps that never cut some of its axes, as a sort does not."""

import math
from collections.abc import Iterator, Sequence

from daskmap.program.access import Access
from daskmap.program.op import Op, Role
from daskmap.program.program import Program, TensorId
from daskmap.program.row_spans import RowsAround

_SLAB_FRACTION = 1 / 16
"""The share of the budget that one row of chunks may take. Such a step holds several arrays of that size."""


def fit_to_lanes(program: Program, tensor: TensorId, chunks: Sequence[int], budget: int) -> list[int]:
    """Return the chunks, shortened until a step that needs some axes whole can hold all the chunks along those."""
    variable = program.tensors[tensor]
    most_elements = _SLAB_FRACTION * budget / variable.dtype.itemsize
    fitted = list(chunks)
    for whole_axes in _whole_axes(program, tensor):
        lane = math.prod(variable.shape[axis] for axis in whole_axes)
        others = [axis for axis in range(len(fitted)) if axis not in whole_axes]
        while whole_axes and math.prod(fitted[axis] for axis in others) > max(most_elements / max(lane, 1), 1):
            longest = max(others, key=fitted.__getitem__)
            fitted[longest] = -(-fitted[longest] // 2)
    return fitted


def _whole_axes(program: Program, tensor: TensorId) -> Iterator[list[int]]:
    """Yield, for each step that writes or reads the tensor, the axes that it never cuts."""
    for step in program.steps:
        for touched, access in zip(step.tensors, step.op.accesses, strict=True):
            if touched == tensor:
                yield _whole_axes_of(step.op, access)


def _whole_axes_of(op: Op, access: Access) -> list[int]:
    whole_axes: list[int] = []
    for span, axes in zip(access.spans, access.axes, strict=True):
        if any(op.indices[index].role is Role.WHOLE for index in span.indices):
            whole_axes += axes
        elif isinstance(span, RowsAround):
            whole_axes.append(axes[-1])
    return whole_axes
