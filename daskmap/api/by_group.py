"""Turns a loop over groups into one pass.

`np.stack([x[months == m].mean(0) for m in range(12)])` has the same steps for each group, and so does what xarray makes
of a `groupby`. As written, each group would be planned and read on its own. So when such results are joined, their
expressions are walked side by side, and each step is built once for all groups. An elementwise step then runs over all
their *members*, and a reduction along the members becomes a reduction by group.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from daskmap.io.generated import ConstantFill, GeneratedSource
from daskmap.kernels.formula import Formula
from daskmap.kernels.indexing.positions import POSITION
from daskmap.ops.elementwise import astype, elementwise_op
from daskmap.ops.indexing.addresses import broadcast_axes
from daskmap.ops.indexing.constants import constant
from daskmap.ops.indexing.gather import take
from daskmap.ops.indexing.lists import JoinedGroups, take_known
from daskmap.ops.indexing.scatter import reduce_by_group
from daskmap.ops.indexing.selections import Selection, selection_of
from daskmap.ops.movement import materialise
from daskmap.ops.reduction import reduce
from daskmap.program.access import Axes, axes_with
from daskmap.program.expr import REDUCTIONS, Expr, operand, scalar, substitute, working_dtype
from daskmap.program.op import Array, DType, Primitive
from daskmap.program.values import OpResult, Value, View, result

_LEAST_GROUPS = 4
_MAX_DEPTH = 40
"""The longest run of steps that is followed from a group's result back to its members."""


class _Batch(NamedTuple):
    """One tensor in place of a value for each group."""

    view: View
    member_axis: int | None = None
    """The axis along which it has the members of all groups. If None, it has a further first axis, of the groups."""


class _NotAlike(Exception):
    """The expressions are not the same steps on groups that have no member in common."""


def join_groups(views: Sequence[View], axis: int, dtype: DType) -> View | None:
    """Return the concatenation of the views if each is the same function of one group, and otherwise None."""
    if len(views) < _LEAST_GROUPS or len({view.axes for view in views}) > 1:
        return None
    axes = views[0].axes
    groups = _Groups(len(views))
    try:
        batch = groups.batch(tuple(view.value for view in views))
    except _NotAlike:
        return None
    if not groups.are_reduced:
        return None
    if batch.member_axis is None and views[0].shape[axis] == 1:
        own_axes = (None if each is None else each + 1 for each in axes)
        joined = batch.view.select([0 if number == axis else each for number, each in enumerate(own_axes)])
    elif batch.member_axis is not None and batch.member_axis == axes[axis]:
        joined = take_known(batch.view, groups.members_in_turn(), batch.member_axis).select(axes)
    else:
        return None
    if any(view.shape[n] != extent for view in views for n, extent in enumerate(joined.shape) if n != axis):
        return None
    value = materialise(astype(joined, dtype)).value
    return View.of(JoinedGroups.of(value, views, axis)) if isinstance(value, OpResult) else None


class _Groups:
    """Builds batches. The first selections that it meets say what the groups are, and all others must agree."""

    def __init__(self, count: int) -> None:
        self.are_reduced = False
        """Whether any step has reduced along the members."""
        self._count = count
        self._batches: dict[tuple[Value, ...], _Batch] = {}
        self._positions: Sequence[Array] = ()
        """For each group, the positions of its members."""
        self._members = np.empty(0, POSITION)
        """The positions of all members, in order."""
        self._labels = np.empty(0, POSITION)
        """The group of each of those."""

    def members_in_turn(self) -> Array:
        """Return where a batch has the members of the first group, then those of the second, and so on."""
        return np.searchsorted(self._members, np.concatenate(self._positions))

    def batch(self, values: tuple[Value, ...], depth: int = _MAX_DEPTH) -> _Batch:
        """Return the batch of these values, one for each group. Raises _NotAlike if there is none."""
        if values not in self._batches:
            self._batches[values] = self._new_batch(values, depth)
        return self._batches[values]

    def _new_batch(self, values: tuple[Value, ...], depth: int) -> _Batch:
        if selection_of(values[0]):
            return self._selected([selection_of(value) for value in values])
        steps = [value for value in values if isinstance(value, OpResult)]
        kinds = {(step.op.primitive, step.dtype, len(step.shape), len(step.inputs)) for step in steps}
        if not depth or len(steps) < len(values) or len(kinds) > 1:
            raise _NotAlike
        if steps[0].op.primitive is Primitive.ELEMENTWISE:
            return self._elementwise(steps, depth)
        if steps[0].op.primitive is Primitive.REDUCTION:
            return self._reduction(steps, depth)
        raise _NotAlike

    def _selected(self, found: Sequence[Selection | None]) -> _Batch:
        selections = [each for each in found if each and len(each.positions)]
        if len(selections) < len(found) or len({(each.value, each.axis) for each in selections}) > 1:
            raise _NotAlike
        positions = [each.positions for each in selections]
        if not self._positions:
            self._set_groups(positions)
        elif not all(map(np.array_equal, positions, self._positions)):
            raise _NotAlike
        value, axis, _ = selections[0]
        return _Batch(take_known(View.of(value), self._members, axis), axis)

    def _set_groups(self, positions: Sequence[Array]) -> None:
        in_turn = np.concatenate(positions)
        self._members, order = np.unique(in_turn, return_index=True)
        if len(self._members) < len(in_turn):
            raise _NotAlike
        self._positions = positions
        self._labels = np.repeat(np.arange(self._count, dtype=POSITION), list(map(len, positions)))[order]

    def _elementwise(self, steps: Sequence[OpResult], depth: int) -> _Batch:
        formulas = [cast(Formula, step.op.kernel) for step in steps]
        if len({formula.expr for formula in formulas}) > 1:
            raise _NotAlike
        rank = len(steps[0].shape)
        # Each leaf of the formula is a number for each group, a tensor that all groups share, or a batch.
        numbers: dict[Expr, Array] = {}
        shared: dict[Expr, View] = {}
        batches: dict[Expr, _Batch] = {}
        for number, each in enumerate(steps[0].op.scalars):
            numbers[scalar(number, each.dtype)] = np.array([step.op.scalars[number] for step in steps])
        for number, values in enumerate(zip(*(step.inputs for step in steps), strict=True)):
            leaf = operand(number, values[0].dtype)
            indices = [formula.operands[number] for formula in formulas]
            if all(map(_is_uniform, values)):
                numbers[leaf] = np.array([value.function.value for value in values])
            elif len(set(values)) == 1:
                shared[leaf] = View(values[0], axes_with(range(rank), _common_indices(values, indices, None)))
            else:
                view, member_axis = self.batch(values, depth - 1)
                common = _common_indices(values, indices, member_axis)
                if member_axis is None:
                    batches[leaf] = _Batch(view.select(axes_with(range(-1, rank), (-1, *common))))
                else:
                    batches[leaf] = _Batch(view.select(axes_with(range(rank), common)), common[member_axis])

        member_axis, *others = {each.member_axis for each in batches.values()} - {None} or {None}
        if others or not batches:
            raise _NotAlike
        scalars = {}
        for leaf, array in numbers.items():
            if array.tobytes() == array[:1].tobytes() * len(array):
                scalars[leaf] = array[0]
            else:
                batches[leaf] = _Batch(constant(array).select([0, *[None] * rank]))
        views = {leaf: self._as_operand(each, member_axis) for leaf, each in batches.items()}
        for leaf, view in shared.items():
            if member_axis is not None and view.shape[member_axis] > 1:
                raise _NotAlike
            views[leaf] = view.select([None, *range(rank)]) if member_axis is None else view
        batch = _Batch(_evaluate(steps[0].op.label, formulas[0].expr, views, scalars), member_axis)
        self._check_shapes(steps, batch)
        return batch

    def _as_operand(self, batch: _Batch, member_axis: int | None) -> View:
        """Return the batch for a step that has this axis of members, if any. Each member gets its group's value."""
        if batch.member_axis == member_axis:
            return batch.view
        assert member_axis is not None
        _, *own_axes = range(len(batch.view.shape))
        if batch.view.shape[own_axes[member_axis]] > 1:
            raise _NotAlike
        own_axes[member_axis] = 0
        return take(batch.view.select(own_axes), constant(self._labels), member_axis)

    def _check_shapes(self, values: Sequence[Value], batch: _Batch) -> None:
        shape = list(batch.view.shape[batch.member_axis is None :])
        for value, positions in zip(values, self._positions, strict=True):
            if batch.member_axis is not None:
                shape[batch.member_axis] = len(positions)
            if value.shape != tuple(shape):
                raise _NotAlike

    def _reduction(self, steps: Sequence[OpResult], depth: int) -> _Batch:
        exprs = (cast(Formula, step.op.kernel).expr for step in steps)
        (method, axes), *others = {(expr.op, expr.value) for expr in exprs}
        if others:
            raise _NotAlike
        view, member_axis = self.batch(tuple(step.inputs[0] for step in steps), depth - 1)
        dtype = steps[0].dtype
        if member_axis is None:
            return _Batch(reduce(method, view, tuple(axis + 1 for axis in axes), False, dtype))
        other_axes = tuple(axis for axis in axes if axis != member_axis)
        kept_axis = member_axis - sum(axis < member_axis for axis in other_axes)
        if member_axis not in axes:
            return _Batch(reduce(method, view, axes, False, dtype), kept_axis)
        self.are_reduced = True
        if other_axes:
            view = reduce(method, view, other_axes, False, working_dtype(dtype))
        labels = constant(self._labels)
        totals = reduce_by_group(REDUCTIONS[method], view, labels, self._count, kept_axis, dtype)
        return _Batch(totals.select([kept_axis, *(axis for axis in range(len(view.shape)) if axis != kept_axis)]))


def _is_uniform(value: Value) -> bool:
    return isinstance(value, GeneratedSource) and isinstance(value.function, ConstantFill)


def _common_indices(values: Sequence[Value], indices: Sequence[Axes], member_axis: int | None) -> Axes:
    """Return a step's index along each axis of an operand. A group of one member may differ on axes of extent 1."""
    is_long = [extent != 1 or axis == member_axis for axis, extent in enumerate(values[0].shape)]
    common, *others = {tuple(index if is_long[axis] else None for axis, index in enumerate(each)) for each in indices}
    if others or (member_axis is not None and common[member_axis] is None):
        raise _NotAlike
    return common


def _evaluate(label: str, expr: Expr, views: dict[Expr, View], scalars: dict[Expr, np.generic]) -> View:
    """Return a formula with these in place of its leaves. The views have one rank, and broadcast together."""
    leaves = {leaf: operand(number, leaf.dtype) for number, leaf in enumerate(views)}
    leaves |= {leaf: scalar(number, leaf.dtype) for number, leaf in enumerate(scalars)}
    (renumbered,) = substitute([expr], leaves)
    shape = np.broadcast_shapes(*(view.shape for view in views.values()))
    kernel = Formula(renumbered, tuple(map(broadcast_axes, views.values())))
    op = elementwise_op(label, shape, kernel, tuple(scalars.values()))
    return result(op, *(view.value for view in views.values()))
