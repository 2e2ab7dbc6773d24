"""What the operations share that need whole *lanes*: all the elements along some axes, at one place of the others.

A slice of such an operation's result computes only the lanes that it meets.
"""

import math
from collections.abc import Collection, Sequence

from daskmap.ops.movement import materialise
from daskmap.program.box import Shape
from daskmap.program.op import Index, Role, make_indices
from daskmap.program.values import View

MAX_SHORT_LANE = 256
"""A lane of so many elements is never cut, so its operation has one algorithm."""


def lane_indices(shape: Shape, axes: Collection[int], further: Sequence[int] = ()) -> tuple[Index, ...]:
    """Return an index for each axis, of which those along the lanes are whole, and whole ones of `further` extents."""
    roles = [Role.WHOLE if axis in axes else Role.PARALLEL for axis in range(len(shape))]
    return make_indices([*shape, *further], [*roles, *[Role.WHOLE] * len(further)])


def count_lanes(shape: Shape, axes: Collection[int]) -> int:
    return math.prod(extent for axis, extent in enumerate(shape) if axis not in axes)


def with_stored_axes(view: View, axes: Sequence[int]) -> tuple[View, tuple[int, ...]]:
    """Return the same elements in a view whose value has these axes too, and the numbers that they have there."""
    if any(view.axes[axis] is None for axis in axes):
        view = materialise(view)
    return view, tuple(stored for axis in axes if (stored := view.axes[axis]) is not None)


def viewed_like(stored: View, model: View) -> View:
    """Return a result, which has the axes of the model's value, with the axes of the model itself."""
    return stored.select(model.axes)
