"""Tensors laid end to end."""

import itertools
from collections.abc import Sequence

import numpy as np

from daskmap.kernels.moves import Join
from daskmap.ops.movement import flatten, materialise
from daskmap.program.access import Access
from daskmap.program.items import Items, running_total
from daskmap.program.op import DType, Op, Primitive, Write, make_indices
from daskmap.program.spans import Affine, Clipped, ItemSpan
from daskmap.program.values import View, result

_MAX_OPERANDS = 16
"""The mapper's work grows with the operands of a step, so more are joined in a tree."""


def concatenate(views: Sequence[View], axis: int, dtype: DType) -> View:
    """Return the views joined along an axis, in this dtype."""
    first = views[0].shape
    other_axes = [n for n in range(len(first)) if n != axis]
    for number, view in enumerate(views):
        shape = view.shape
        if len(shape) != len(first) or any(shape[n] != first[n] for n in other_axes):
            raise ValueError(
                f"concatenate: tensor {number} has shape {shape}, and tensor 0 {first}. "
                f"They may differ only along axis {axis}."
            )
    while len(views) > _MAX_OPERANDS:
        starts = range(0, len(views), _MAX_OPERANDS)
        views = [_join(views[start : start + _MAX_OPERANDS], axis, dtype) for start in starts]
    return _join(views, axis, dtype)


def _join(given: Sequence[View], axis: int, dtype: DType) -> View:
    """Concatenate the views in one Op."""
    # Without a real axis to clip, every device would fetch an operand, whether its box meets it or not.
    views = [materialise(view) if view.axes[axis] is None else view for view in given]
    *starts, total = itertools.accumulate((view.shape[axis] for view in views), initial=0)
    shape = (*views[0].shape[:axis], total, *views[0].shape[axis + 1 :])

    def access(view: View, start: int) -> Access:
        clipped = Clipped(axis, start, view.shape[axis])
        indices = view.value_indices(range(len(shape)))
        return Access(tuple(clipped if index == axis else Affine(index) for index in indices))

    op = Op(
        label="concatenate",
        indices=make_indices(shape),
        reads=tuple(map(access, views, starts)),
        writes=(Write(tuple(range(len(shape))), dtype),),
        kernel=Join(axis, tuple(view.axes for view in views), dtype),
        primitive=Primitive.CONCATENATE,
    )
    return result(op, *(view.value for view in views))


def pack(views: Sequence[View]) -> View:
    """Return the elements of all the views along one axis, which is cut only between views."""
    dtype = np.result_type(*(view.dtype for view in views))
    not_empty = [view for view in views if all(view.shape)]
    values = [flatten(view) for view in not_empty or views[:1]]
    offsets = running_total(np.array([value.shape[0] for value in values]))
    items = Items(offsets, offsets)
    reads = []
    for number, value in enumerate(values):
        one_item = Items(np.array([0, *value.shape]), np.arange(2))
        reads.append(Access((ItemSpan(0, items, one_item, first=number),)))
    op = Op(
        label="pack",
        indices=make_indices([int(offsets[-1])], items=items),
        reads=tuple(reads),
        writes=(Write((0,), dtype),),
        kernel=Join(0, ((0,),) * len(values), dtype),
        primitive=Primitive.CONCATENATE,
    )
    return result(op, *values)
