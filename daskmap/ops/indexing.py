"""Indexing by slices, integers, 0-d tensors, None and Ellipsis; and by one list of integers, as slices joined."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmap.errors import check_limit
from daskmap.kernels.moves import Move
from daskmap.ops.joining import concatenate
from daskmap.ops.movement import move
from daskmap.ops.picking import pick
from daskmap.program.box import volume, whole
from daskmap.program.op import Array, Primitive
from daskmap.program.spans import Affine
from daskmap.program.values import Excerpt, Source, Value, View


def getitem(view: View, key: Any) -> View:
    """Return `view[key]`."""
    entries = key if isinstance(key, tuple) else (key,)
    if any(isinstance(entry, View) for entry in entries):
        return _index_by_tensors(view, entries)
    lists = [position for position, entry in enumerate(entries) if _is_integer_list(entry)]
    if len(lists) != 1:
        return _basic_index(view, key)
    # The list may stand only among slices. Beside an integer, NumPy would move its axis.
    if sum(each is not ... and not isinstance(each, slice) for each in entries) > 1:
        return _basic_index(view, key)  # This raises.
    (position,) = lists
    before = entries[:position]
    sliced = _basic_index(view, (*before, slice(None), *entries[position + 1 :]))
    axis = position
    if any(each is ... for each in before):
        axis += len(view.shape) - len(entries)
    return _take(sliced, np.asarray(entries[position]), axis)


def _index_by_tensors(view: View, entries: tuple[Any, ...]) -> View:
    """Return `view[entries]`, where some entries are 0-d tensors and the others are those of a basic index."""
    positions = iter(entry for entry in entries if isinstance(entry, View))
    # Each tensor stands as an integer, and is told apart from the others by counting.
    is_tensor = iter(isinstance(entry, View) for entry in entries if _is_position(entry))
    key = _expand_key(tuple(0 if isinstance(entry, View) else entry for entry in entries), len(view.shape))
    for axis, entry in enumerate(entry for entry in key if entry is not None):
        if isinstance(entry, int) and next(is_tensor):
            view = pick(view, next(positions), axis)
    return _basic_index(view, tuple(key))


def _is_position(entry: Any) -> bool:
    return entry is not None and entry is not ... and not isinstance(entry, slice)


def _is_integer_list(entry: Any) -> bool:
    if not isinstance(entry, list | np.ndarray):
        return False
    array = np.asarray(entry)
    return array.ndim == 1 and array.dtype.kind in "iu"


def _take(view: View, positions: Array, axis: int) -> View:
    """Return the elements at these positions along an axis, by joining a slice for each run of neighbours."""
    extent = view.shape[axis]
    positions = positions.astype(np.int64)
    if outside := positions[(positions < -extent) | (positions >= extent)].tolist():
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {extent}")
    positions %= max(extent, 1)
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    check_limit("runs of neighbours in a list of indices", len(runs), "Multiply by a sparse matrix instead.")
    slices = (slice(run[0], run[-1] + 1) if len(run) else slice(0) for run in runs)
    parts = [_basic_index(view, (*[slice(None)] * axis, each)) for each in slices]
    return concatenate(parts, axis, view.dtype) if len(parts) > 1 else parts[0]


def _basic_index(view: View, key: Any) -> View:
    """Return `view[key]` for a key of integers, slices, None and Ellipsis."""
    selections = [range(extent) for extent in view.value.shape]
    result_axes: list[int | None] = []
    emptied = []
    axes = iter(enumerate(view.axes))
    for entry in _expand_key(key, len(view.shape)):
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
        elif -extent <= entry < extent:
            selected = range(entry % extent, entry % extent + 1)
        else:
            raise IndexError(f"index {entry} is out of bounds for axis {position} with size {extent}")
        if axis is not None:
            if len(selected) <= 1:  # Its step means nothing.
                selected = range(selected.start, selected.start + len(selected))
            selections[axis] = selected
    # An axis that only the view has needs a real one before it can be empty.
    for number, position in enumerate(emptied, len(selections)):
        result_axes[position] = number
    return View(_select(view.value, selections, len(emptied)), tuple(result_axes))


def _expand_key(key: Any, rank: int) -> list[int | slice | None]:
    """Return the key's entries, with whole slices for its Ellipsis or for the axes that it leaves out."""
    entries = [_check_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    if entries.count(...) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    used = sum(entry is not None and entry is not ... for entry in entries)
    if used > rank:
        raise IndexError(f"too many indices: the tensor has {rank} axes, but {used} were indexed")
    at = entries.index(...) if ... in entries else len(entries)
    return [*entries[:at], *[slice(None)] * (rank - used), *entries[at + 1 :]]


def _check_entry(entry: Any) -> Any:
    """Return one entry of a key, with an integer as a plain `int`. Raises if it is of a kind that is not supported."""
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if isinstance(entry, np.ndarray) and not entry.ndim:
        entry = entry[()]
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        return operator.index(entry)
    raise IndexError(
        f"a Tensor takes integers, slices, None and '...' as indices, or one list of integers among slices, "
        f"not this {type(entry).__name__}; for a mask, use where()"
    )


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
