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

_MOST_OPERANDS = 16
"""The mapper's work grows with the operands of a step, so more are joined in a tree."""


def concatenate(views: Sequence[View], axis: int, dtype: DType) -> View:
    first = views[0].shape
    for number, view in enumerate(views):
        if len(view.shape) != len(first) or any(view.shape[n] != first[n] for n in range(len(first)) if n != axis):
            raise ValueError(
                f"concatenate: tensor {number} has shape {view.shape}, and tensor 0 {first}. "
                f"They may differ only along axis {axis}."
            )
    while len(views) > _MOST_OPERANDS:
        views = [_joined(views[n : n + _MOST_OPERANDS], axis, dtype) for n in range(0, len(views), _MOST_OPERANDS)]
    return _joined(views, axis, dtype)


def _joined(given: Sequence[View], axis: int, dtype: DType) -> View:
    # Without a real axis to clip, every device would fetch an operand, whether its box meets it or not.
    views = [materialise(view) if view.axes[axis] is None else view for view in given]
    *starts, total = itertools.accumulate((view.shape[axis] for view in views), initial=0)
    shape = (*views[0].shape[:axis], total, *views[0].shape[axis + 1 :])

    def access(view: View, start: int) -> Access:
        along = view.stored(range(len(shape)))
        return Access(tuple(Clipped(axis, start, view.shape[axis]) if n == axis else Affine(n) for n in along))

    write, kernel = Write(tuple(range(len(shape))), dtype), Join(axis, tuple(view.axes for view in views), dtype)
    op = Op(
        "concatenate",
        make_indices(shape),
        tuple(map(access, views, starts)),
        (write,),
        kernel,
        primitive=Primitive.CONCATENATE,
    )
    return result(op, *(view.value for view in views))


def end_to_end(views: Sequence[View]) -> View:
    """The elements of each, in one axis that is cut only between them."""
    dtype = np.result_type(*(view.dtype for view in views))
    values = [flatten(view) for view in [view for view in views if all(view.shape)] or views[:1]]
    offsets = running_total(np.array([value.shape[0] for value in values]))
    own = Items(offsets, offsets)
    spans = (ItemSpan(0, own, Items(np.array([0, *v.shape]), np.arange(2)), n) for n, v in enumerate(values))
    reads, kernel = tuple(Access((span,)) for span in spans), Join(0, ((0,),) * len(values), dtype)
    indices = make_indices([int(offsets[-1])], items=own)
    op = Op("pack", indices, reads, (Write((0,), dtype),), kernel, primitive=Primitive.CONCATENATE)
    return result(op, *values)
