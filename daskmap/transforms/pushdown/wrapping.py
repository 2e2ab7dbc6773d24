"""Boxes that pass the ends of a tensor and wrap around, as those do that rolls and periodic stencils read."""

import itertools
from collections.abc import Callable

from daskmap.ops.joining import concatenate
from daskmap.program.box import Box, Shape, clip_range
from daskmap.program.values import Value, View
from daskmap.transforms.pushdown.rules import shift_range


def unwrap(box: Box, shape: Shape) -> list[Box]:
    """Return the boxes within the tensor that make up this one, in row-major order."""
    return list(itertools.product(*map(_unwrap_range, box, shape)))


def join_unwrapped(box: Box, shape: Shape, value_of: Callable[[Box], Value]) -> Value:
    """Return the value of a box that may wrap, given the values of boxes that do not."""
    values = list(map(value_of, unwrap(box, shape)))
    for axis in reversed(range(len(box))):
        count = len(_unwrap_range(box[axis], shape[axis]))
        if count > 1:
            views = list(map(View.of, values))
            rows = (views[start : start + count] for start in range(0, len(views), count))
            values = [concatenate(row, axis, values[0].dtype).value for row in rows]
    return values[0]


def _unwrap_range(axis: range, extent: int) -> list[range]:
    if not axis or (axis[0] >= 0 and axis[-1] < extent):
        return [axis]
    periods = (shift_range(clip_range(axis, start, start + extent), -start) for start in (-extent, 0, extent))
    return [each for each in periods if each]
