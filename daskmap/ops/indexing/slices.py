"""Indexing by slices, integers and None."""

from collections.abc import Sequence

from daskmap.kernels.moves import Move
from daskmap.ops.movement import move
from daskmap.program.box import volume, whole
from daskmap.program.op import Primitive
from daskmap.program.spans import Affine
from daskmap.program.values import Excerpt, Source, Value, View

BasicEntry = int | slice | None


def basic_index(view: View, entries: Sequence[BasicEntry]) -> View:
    """Return `view[entries]`, given a slice or a valid integer for each axis, and None for each new one."""
    selections = [range(extent) for extent in view.value.shape]
    result_axes: list[int | None] = []
    emptied = []
    axes = iter(enumerate(view.axes))
    for entry in entries:
        if entry is None:
            result_axes.append(None)
            continue
        position, axis = next(axes)
        extent = view.shape[position]
        if isinstance(entry, slice):
            selected = range(extent)[entry]
            if axis is None and not selected:
                emptied.append(len(result_axes))
            result_axes.append(axis)
        else:
            selected = range(entry % extent, entry % extent + 1)
        if axis is not None:
            if len(selected) <= 1:  # Its step means nothing.
                selected = range(selected.start, selected.start + len(selected))
            selections[axis] = selected
    # An axis that only the view has needs a real one before it can be empty.
    for number, position in enumerate(emptied, len(selections)):
        result_axes[position] = number
    return View(_select(view.value, selections, len(emptied)), tuple(result_axes))


def slice_along(view: View, axis: int, part: slice) -> View:
    """Return the view with just this part of one axis."""
    return basic_index(view, [part if each == axis else slice(None) for each in range(len(view.shape))])


def _select(value: Value, selections: Sequence[range], empty_axes: int) -> Value:
    """Return a slice of the value. A small slice of a source can be read without the rest."""
    sliced = slice_value(value, selections, empty_axes)
    if not isinstance(value, Source) or not value.has_excerpts or not all(selections):
        return sliced
    box = tuple(range(min(each[0], each[-1]), max(each[0], each[-1]) + 1) for each in selections)
    # Each crop is loaded on its own, so large ones that overlap would cost more than the whole.
    if 2 * volume(box) > volume(whole(value.shape)):
        return sliced
    shifted = [
        range(selected.start - bounds.start, selected.stop - bounds.start, selected.step)
        for selected, bounds in zip(selections, box, strict=True)
    ]
    return Excerpt(sliced.shape, sliced.dtype, value, sliced, slice_value(value.crop(box), shifted, empty_axes))


def slice_value(value: Value, selections: Sequence[range], empty_axes: int = 0) -> Value:
    """Return the selected range along each axis, followed by so many new axes of extent 0."""
    if not empty_axes and tuple(selections) == whole(value.shape):
        return value
    shape = (*map(len, selections), *[0] * empty_axes)
    spans = (Affine(axis, each.start, each.step) for axis, each in enumerate(selections))
    reversed_axes = tuple(axis for axis, each in enumerate(selections) if each.step < 0)
    return move(Primitive.SLICE, value, shape, spans, Move(reversed_axes)).value
