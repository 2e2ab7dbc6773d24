"""Indexing one axis by positions that are known when the expression is built.

Such positions may leave most of the axis out. The parts that they lie in are then sliced first, since a slice computes
and reads only what it needs.

If they would take more than `_MAX_SLICES` slices, the shortest gaps between them are read too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.ops.indexing.constants import constant
from daskmap.ops.indexing.gather import take
from daskmap.ops.indexing.selections import selection_of
from daskmap.ops.indexing.slices import slice_along
from daskmap.ops.joining import concatenate
from daskmap.ops.movement import materialise
from daskmap.program.op import Array
from daskmap.program.substitution import Substitution
from daskmap.program.values import Excerpt, OpResult, Origin, Source, Value, View

_FEW_RUNS = 4
"""Up to so many runs of neighbours are slices, laid end to end."""
_MAX_SLICES = 256
_LEAST_GAP_BYTES = 1 << 20
"""Leaving out this much of a tensor repays one more slice."""
_RELEASED_RUNS = 256
"""Release 0.2.0 took up to so many runs, and made a slice of each."""


@dataclass(frozen=True, eq=False, repr=False)
class _Taken(OpResult):
    """The result of a list that release 0.2.0 took. Its saved plans have other steps for it."""

    view: View
    positions: Array
    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class JoinedGroups(OpResult):
    """A concatenation that is computed in one pass over groups. The saved plans of release 0.2.0 have it as written."""

    views: tuple[View, ...]
    axis: int

    @classmethod
    def of(cls, value: OpResult, views: Sequence[View], axis: int) -> "JoinedGroups":
        return cls(value.shape, value.dtype, value.op, value.inputs, value.position, tuple(views), axis)


def take_known(view: View, positions: Array, axis: int) -> View:
    """Return the elements at these positions along an axis. They are a vector, counted from 0 and within bounds."""
    steps = np.diff(positions)
    runs = int(np.count_nonzero(steps != 1)) + 1
    if restored := _restored(view, positions, axis):
        return _with_released_form(restored, runs, view, positions, axis)
    if runs <= _FEW_RUNS:
        return _join_runs(view, positions, axis)
    if runs > _RELEASED_RUNS and steps[0] and (steps == steps[0]).all():
        stop = int(positions[-1] + steps[0])
        return slice_along(view, axis, slice(int(positions[0]), stop if stop >= 0 else None, int(steps[0])))
    narrowed, renumbered = narrow(view, positions, axis)
    is_all_in_order = len(positions) == narrowed.shape[axis] and (np.diff(renumbered) == 1).all()
    taken = narrowed if is_all_in_order else take(narrowed, constant(renumbered), axis)
    return _with_released_form(taken, runs, view, positions, axis)


def _with_released_form(taken: View, runs: int, view: View, positions: Array, axis: int) -> View:
    """Return what was taken, as a value that remembers its list if release 0.2.0 took so many runs."""
    if runs > _RELEASED_RUNS or not isinstance(taken.value, OpResult):
        return taken
    value = materialise(taken).value
    assert isinstance(value, OpResult)
    return View.of(_Taken(value.shape, value.dtype, value.op, value.inputs, value.position, view, positions, axis))


def _restored(view: View, positions: Array, axis: int) -> View | None:
    """If the view is the members of groups in turn, and the positions put them back, return what they came from."""
    selection = selection_of(view.value) if isinstance(view.value, JoinedGroups) else None
    if not selection or selection.axis != view.axes[axis]:
        return None
    if not np.array_equal(selection.positions[positions], np.arange(selection.value.shape[selection.axis])):
        return None
    return View(selection.value, view.axes)


def narrow(view: View, positions: Array, axis: int) -> tuple[View, Array]:
    """Return the view without the long gaps between the positions along an axis, and the positions within that.

    Both stay as they are unless that leaves out half of the axis.
    """
    extent = view.shape[axis]
    is_resident = isinstance(view.value, Source) and view.value.origin is Origin.RESIDENT
    if is_resident:
        return view, positions
    least_gap = _least_gap(view, axis)
    if least_gap >= extent or _are_dense(positions, extent, least_gap):
        return view, positions
    wanted = np.unique(positions)
    gaps = np.diff(wanted) - 1
    long_gaps = np.flatnonzero(gaps >= least_gap)
    skipped = np.sort(long_gaps[np.argsort(-gaps[long_gaps], kind="stable")[: _MAX_SLICES - 1]])
    starts = wanted[np.append(0, skipped + 1)]
    stops = wanted[np.append(skipped, -1)] + 1
    lengths = stops - starts
    if 2 * lengths.sum() > extent:
        return view, positions
    shifts = starts - (lengths.cumsum() - lengths)
    renumbered = positions - shifts[np.searchsorted(starts, positions, "right") - 1]
    return _join_slices(view, starts.tolist(), stops.tolist(), axis), renumbered


def _least_gap(view: View, axis: int) -> int:
    """Return the length of the shortest gap that is worth leaving out. In a file, a chunk is."""
    value = view.value
    length = -(-_LEAST_GAP_BYTES * view.shape[axis] // max(value.nbytes, 1))
    storage = value.storage if isinstance(value, Source) else None
    stored_axis = view.axes[axis]
    if storage and storage.is_file and stored_axis is not None and max(storage.chunks) > 1:
        return storage.chunks[stored_axis]
    return length


def _are_dense(positions: Array, extent: int, least_gap: int) -> bool:
    """Return whether the longest gaps are sure to be too short, without sorting the positions of a long shuffle."""
    cell = max(least_gap // 2, extent // (4 * _MAX_SLICES), 1)
    return bool(np.bincount(positions.reshape(-1) // cell, minlength=extent // cell)[: extent // cell].all())


def _join_runs(view: View, positions: Array, axis: int) -> View:
    if not len(positions):
        return slice_along(view, axis, slice(0))
    ends = np.flatnonzero(np.diff(positions) != 1)
    starts = positions[np.append(0, ends + 1)]
    stops = positions[np.append(ends, -1)] + 1
    return _join_slices(view, starts.tolist(), stops.tolist(), axis)


def _join_slices(view: View, starts: Sequence[int], stops: Sequence[int], axis: int) -> View:
    parts = [slice_along(view, axis, part) for part in map(slice, starts, stops)]
    return concatenate(parts, axis, view.dtype) if len(parts) > 1 else parts[0]


class ListsAsSlices(Substitution):
    """Rebuilds expressions with a slice for each run of a list, as the plans that release 0.2.0 saved have them."""

    def __init__(self) -> None:
        super().__init__(lambda source: source)

    def _rebuild(self, value: Value, operands: Sequence[Value]) -> Value:
        if isinstance(value, _Taken):
            view = View(self.apply(value.view.value), value.view.axes)
            return _join_runs(view, value.positions, value.axis).value
        if isinstance(value, JoinedGroups):
            views = [View(self.apply(view.value), view.axes) for view in value.views]
            return concatenate(views, value.axis, value.dtype).value
        return value if isinstance(value, Excerpt) else super()._rebuild(value, operands)
