"""Indexing by a 0-d tensor, whose value is known only when the program runs."""

from daskmap.kernels.picking import PickAlong
from daskmap.ops.movement import materialise
from daskmap.program.access import Access, axes_with
from daskmap.program.op import Combine, Op, Role, Write, make_indices
from daskmap.program.values import View, result


def pick(view: View, position: View, axis: int) -> View:
    """Return the elements at a position along an axis, which stays with an extent of 1.

    The Op sums along that axis, to which only the tile with the position adds anything. So the tensor never moves.
    """
    if position.shape or position.dtype.kind not in "iu":
        raise IndexError(
            f"a Tensor that is an index must be a 0-d integer, and this one is {position.dtype} of shape "
            f"{position.shape}; for a mask, use where()"
        )
    extent = view.shape[axis]
    if not extent:
        raise IndexError(f"every index is out of bounds for axis {axis} with size 0")
    if view.axes[axis] is None:
        view = materialise(view)

    # The Op runs over the value's axes; the view's order returns afterwards.
    value = view.value
    value_axes = range(len(value.shape))
    picked = view.axes[axis]
    assert picked is not None
    kept = tuple(n for n in value_axes if n != picked)
    op = Op(
        label="pick",
        indices=make_indices(value.shape, [Role.REDUCED if n == picked else Role.PARALLEL for n in value_axes]),
        reads=(Access.along(value_axes), position.access(())),
        writes=(Write(kept, value.dtype),),
        kernel=PickAlong(picked, extent, named_axis=axis),
        combine=Combine("add"),
    )
    return result(op, value, position.value).select(axes_with(view.axes, kept))
