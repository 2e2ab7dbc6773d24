"""The positions of the largest and the smallest elements.

A search of all axes flattens nothing, so a transposed tensor is searched where it lies.
"""

import numpy as np

from daskmap.kernels.arg_reduction import FindExtreme, KeepExtreme, require_numbers
from daskmap.kernels.indexing.positions import POSITION
from daskmap.ops.indexing.constants import constant
from daskmap.ops.indexing.patches import broadcast
from daskmap.ops.reduction import axes_of
from daskmap.program.access import Access, axes_with
from daskmap.program.op import Combine, Op, Role, Write, make_indices
from daskmap.program.values import View, result, results

_FLOPS = 4.0
"""One comparison takes as long as this many flops of GEMM."""


def arg_reduce(method: str, view: View, axis: int | None, keepdims: bool) -> View:
    """Return the positions of the "max" or the "min" along an axis. With None, they count through the view's rows."""
    axes = axes_of(len(view.shape), axis)
    if empty := [n for n in axes if not view.shape[n]]:
        raise ValueError(f"arg{method}: axis {empty[0]} of shape {view.shape} is empty, so it has no {method}imum")

    # The Op runs over the value's axes, so a transposed view moves no data.
    value = view.value
    value_axes = range(len(value.shape))
    others = [stored for n, stored in enumerate(view.axes) if n not in axes]
    kept = tuple(n for n in value_axes if n in others)
    dropped = [n for n in value_axes if n not in view.axes]
    searched = (*dropped, *(stored for n, stored in enumerate(view.axes) if n in axes and stored is not None))
    result_axes = [stored for n, stored in enumerate(view.axes) if keepdims or n not in axes]
    if not searched:  # Each line has one element, along an axis that only the view has.
        shape = tuple(1 if stored is None else value.shape[stored] for stored in result_axes)
        return broadcast(constant(np.zeros([1] * len(shape), POSITION)), shape)
    # A tile that is not contiguous is copied. Several axes are searched in turn, so the last leaves larger results.
    found_bytes = value.dtype.itemsize + 3 * POSITION.itemsize
    tile_bytes = value.dtype.itemsize + (-(-found_bytes // value.shape[searched[-1]]) if len(searched) > 1 else 0)
    op = Op(
        label=f"arg{method}",
        indices=make_indices(value.shape, [Role.PARALLEL if n in kept else Role.REDUCED for n in value_axes]),
        reads=(Access.along(value_axes),),
        writes=(Write(kept, value.dtype), Write(kept, POSITION)),
        kernel=FindExtreme(method, searched, tuple(value.shape[n] for n in searched)),
        combine=Combine(KeepExtreme(method)),
        flops=_FLOPS,
        counted_flops=1,
        workspace=(tile_bytes, 0, found_bytes),
    )
    _, positions = results(op, [value])
    return positions.select(axes_with(result_axes, kept))


def among_numbers(positions: View, has_number: View) -> View:
    """Return the positions. Computing them raises a ValueError unless `has_number`, of their shape, is all true."""
    indices = range(len(positions.shape))
    written = positions.value_indices(indices)
    op = Op(
        label="check for numbers",
        indices=make_indices(positions.shape),
        reads=(positions.access(indices), has_number.access(indices)),
        writes=(Write(written, POSITION),),
        kernel=require_numbers,
    )
    return View(result(op, positions.value, has_number.value).value, positions.axes)
