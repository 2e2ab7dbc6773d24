"""The gather: reads a tensor at arrays of positions.

Its Op sums along each addressed axis, to which only the tile with the position adds anything. So the mapper may leave
the tensor where it is and cut that axis, or cut the positions, or cut an axis that they leave alone.

It prefers the last. If it cuts both the addressed axis and the positions, each part of one meets each part of the
other. A slice of the result moves on to the other axes and to the positions.
"""

import math

import numpy as np

from daskmap.kernels.indexing.gather import Gather
from daskmap.ops.indexing.addresses import (
    POSITION_WORKSPACE,
    Address,
    address_along_axis,
    address_of_positions,
    broadcast_axes,
)
from daskmap.ops.indexing.constants import constant
from daskmap.program.access import Access
from daskmap.program.op import Combine, Op, Role, Write, make_indices
from daskmap.program.values import View, result

FLOPS_PER_POINT = 200.0
"""What it costs to check a position and to go there, in flops of a float64 GEMM."""
_POINT_WORKSPACE = 10
"""The bytes for each point that several arrays of positions take, once they are broadcast together."""


def take(view: View, positions: View, axis: int) -> View:
    """Return the elements at these positions along an axis. The axes of the positions take its place."""
    return gather(view, address_of_positions(view.shape, {axis: positions}, axis))


def take_along_axis(view: View, positions: View, axis: int) -> View:
    """Return, from each line along an axis, the elements at the positions that the same line of `positions` has."""
    return gather(view, address_along_axis(view.shape, positions, axis))


def gather(view: View, address: Address) -> View:
    """Return the view's element at each place of the address."""
    shape = address.shape
    if not all(shape):
        return constant(np.empty(shape, view.dtype))
    lookups = address.lookups(view.shape)
    for lookup in lookups:
        if not lookup.extent:
            raise IndexError(f"every index is out of bounds for axis {lookup.named_axis} with size 0")
    extents = (*shape, *(lookup.extent for lookup in lookups))
    source = broadcast_axes(view, address.indices)
    varying = {index for lookup in lookups for index in lookup.axes if index is not None}
    points = math.prod(shape[index] for index in varying)
    is_plain_take = len(lookups) == 1 and varying.isdisjoint(source)
    op = Op(
        label="gather",
        indices=make_indices(extents, [Role.PARALLEL] * len(shape) + [Role.REDUCED] * len(lookups)),
        reads=(Access.along(source), *address.reads),
        writes=(Write(tuple(range(len(shape))), view.dtype),),
        kernel=Gather(source, lookups),
        combine=Combine("add"),
        flops=FLOPS_PER_POINT * points / math.prod(extents),
        counted_flops=0,
        workspace=(0, *[POSITION_WORKSPACE] * len(lookups), 0 if is_plain_take else _POINT_WORKSPACE),
    )
    return result(op, view.value, *address.inputs)
