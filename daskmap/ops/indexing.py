"""Indexing by slices, integers, None and Ellipsis; and by one list of integers, as slices joined."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmap.errors import check_limit
from daskmap.kernels.moves import Move
from daskmap.ops.joining import concatenate
from daskmap.ops.movement import move
from daskmap.program.box import volume, whole
from daskmap.program.op import Array, Primitive
from daskmap.program.spans import Affine
from daskmap.program.values import Excerpt, Source, Value, View


def getitem(view: View, key: Any) -> View:
    entries = key if isinstance(key, tuple) else (key,)
    lists = [n for n, each in enumerate(entries) if isinstance(each, list | np.ndarray) and _is_list(np.asarray(each))]
    # Beside an integer, NumPy would move the list's axis.
    if len(lists) != 1 or sum(each is not ... and not isinstance(each, slice) for each in entries) > 1:
        return _basic(view, key)
    (at,) = lists
    rest = _basic(view, (*entries[:at], slice(None), *entries[at + 1 :]))
    is_late = any(each is ... for each in entries[:at])
    return _taken(rest, np.asarray(entries[at]), len(view.shape) - len(entries) + at if is_late else at)


def _is_list(array: Array) -> bool:
    return array.ndim == 1 and array.dtype.kind in "iu"


def _taken(view: View, positions: Array, axis: int) -> View:
    extent, positions = view.shape[axis], positions.astype(np.int64)
    if outside := positions[(positions < -extent) | (positions >= extent)].tolist():
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {extent}")
    positions %= max(extent, 1)
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    check_limit("runs of neighbours in a list of indices", len(runs), "Multiply by a sparse matrix instead.")
    slices = (slice(run[0], run[-1] + 1) if len(run) else slice(0) for run in runs)
    parts = [_basic(view, (*[slice(None)] * axis, each)) for each in slices]
    return concatenate(parts, axis, view.dtype) if parts[1:] else parts[0]


def _basic(view: View, key: Any) -> View:
    selections = [range(extent) for extent in view.value.shape]
    shown: list[int | None] = []
    emptied = []
    axes = iter(enumerate(view.axes))
    for entry in _entries(key, len(view.shape)):
        if entry is None:
            shown.append(None)
            continue
        position, axis = next(axes)
        extent = view.shape[position]
        if isinstance(entry, slice):
            selected = range(extent)[entry]
            if axis is None and not selected:
                emptied.append(len(shown))
            shown.append(axis)
        elif -extent <= entry < extent:
            selected = range(entry % extent, entry % extent + 1)
        else:
            raise IndexError(f"index {entry} is out of bounds for axis {position} with size {extent}")
        if axis is not None:
            selections[axis] = selected if len(selected) > 1 else range(selected.start, selected.start + len(selected))
    # An axis that only the view has needs a real one before it can be empty.
    for number, position in enumerate(emptied, len(selections)):
        shown[position] = number
    return View(_select(view.value, selections, len(emptied)), tuple(shown))


def _entries(key: Any, rank: int) -> list[int | slice | None]:
    entries = [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    if entries.count(...) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    used = sum(entry is not None and entry is not ... for entry in entries)
    if used > rank:
        raise IndexError(f"too many indices: the tensor has {rank} axes, but {used} were indexed")
    at = entries.index(...) if ... in entries else len(entries)
    return [*entries[:at], *[slice(None)] * (rank - used), *entries[at + 1 :]]


def _entry(entry: Any) -> Any:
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
    sliced = _sliced(value, selections, empty_axes)
    if not isinstance(value, Source) or not all(selections):
        return sliced
    box = tuple(range(min(each[0], each[-1]), max(each[0], each[-1]) + 1) for each in selections)
    # Each crop is loaded on its own, so large ones that overlap would cost more than the whole.
    if 2 * volume(box) > volume(whole(value.shape)) or not (crop := value.cropped(box)):
        return sliced
    shifted = [range(s.start - at.start, s.stop - at.start, s.step) for s, at in zip(selections, box, strict=True)]
    return Excerpt(sliced.shape, sliced.dtype, value, sliced, _sliced(crop, shifted, empty_axes))


def _sliced(value: Value, selections: Sequence[range], empty_axes: int) -> Value:
    if not empty_axes and all(s == range(extent) for s, extent in zip(selections, value.shape, strict=True)):
        return value
    shape = (*map(len, selections), *[0] * empty_axes)
    spans = (Affine(n, s.start, s.step) for n, s in enumerate(selections))
    return move(
        Primitive.SLICE, value, shape, spans, Move(tuple(n for n, s in enumerate(selections) if s.step < 0))
    ).value
