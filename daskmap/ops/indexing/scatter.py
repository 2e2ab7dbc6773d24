"""The scatter: merges values into a tensor at arrays of positions.

Its Op is the gather's, the other way round. The addressed axes are parallel, and the positions' are reduced.
"""

import math
from collections.abc import Sequence

import numpy as np

from daskmap.kernels.indexing.positions import POSITION
from daskmap.kernels.indexing.scatter import FindLast, Scatter
from daskmap.ops.elementwise import astype, elementwise
from daskmap.ops.indexing.addresses import POSITION_WORKSPACE, Address, address_of_positions, broadcast_axes
from daskmap.ops.indexing.constants import constant
from daskmap.ops.indexing.gather import FLOPS_PER_POINT, gather
from daskmap.ops.indexing.patches import broadcast
from daskmap.program.access import Access, axes_with
from daskmap.program.box import Shape, row_major_strides
from daskmap.program.expr import summing_dtype, working_dtype
from daskmap.program.op import Combine, DType, Index, Op, Role, Write, make_indices
from daskmap.program.values import View, result

SCATTER_UFUNCS = (
    "add", "multiply", "maximum", "minimum", "fmax", "fmin",
    "logical_or", "logical_and", "logical_xor", "bitwise_or", "bitwise_and", "bitwise_xor",
)  # fmt: skip
"""The ufuncs by which a scatter can merge. The order of their operands does not matter."""

_POINT_WORKSPACE = 48
"""The bytes that it takes to sort one point by its target, and to rank it there."""
_FLOPS_PER_VALUE = 20.0


def reduce_by_group(
    ufunc: str, view: View, groups: View, count: int, axis: int = 0, dtype: DType | None = None
) -> View:
    """Return the view with an axis of `count` groups in place of this one, each the merge of its members by a ufunc.

    `groups` has the group of each position along the axis. An empty group gives the ufunc's neutral element.
    The members are converted to the `dtype` as they are merged.
    """
    if groups.shape != (view.shape[axis],):
        raise ValueError(f"groups of shape {groups.shape} do not suit axis {axis} of shape {view.shape}")
    shape = (*view.shape[:axis], count, *view.shape[axis + 1 :])
    totals = scatter(ufunc, view, address_of_positions(shape, {axis: groups}, axis), shape, dtype)
    if ufunc == "add" and totals.dtype.kind not in "biu":
        return elementwise("add", totals, totals.dtype.type(0))  # An empty sum is -0.0 until now.
    return totals


def count_by_group(groups: View, count: int) -> View:
    """Return how often each of so many groups occurs in a vector."""
    ones = constant(np.ones(1, POSITION))
    return scatter("add", ones, address_of_positions((count,), {0: groups}, 0), (count,))


def scatter(ufunc: str, values: View, address: Address, shape: Shape, dtype: DType | None = None) -> View:
    """Return a tensor of this shape, in which each element is the merge of the values that have its address.

    The values have the address's rank, and broadcast to its shape.
    """
    lookups = address.lookups(shape)
    varying = {index for lookup in lookups for index in lookup.axes if index is not None}
    points = math.prod(address.shape[index] for index in varying)
    size = math.prod(address.shape)
    if size and not all(shape):
        raise IndexError(f"every index is out of bounds for axis {shape.index(0)} with size 0")
    # The kernel's workspace grows with the box, and is declared by the operands. So one of them must be that large.
    if all(each.shape != address.shape for each in address.positions.values()):
        values = broadcast(values, address.shape)
    dtype = values.dtype if dtype is None else dtype
    partial_dtype = _partial_dtype(ufunc, dtype, points)
    row_workspace = values.dtype.itemsize + 2 * partial_dtype.itemsize
    point_workspace = _POINT_WORKSPACE + row_workspace * (values.shape != address.shape)
    has_one_array = len(lookups) == 1 and varying.isdisjoint(address.indices)
    indices = _indices(address, address.shape, shape)
    op = Op(
        label=f"scatter {ufunc}",
        indices=indices,
        reads=(Access.along(broadcast_axes(values)), *address.reads),
        writes=(Write(address.indices, dtype),),
        kernel=Scatter(ufunc, partial_dtype, broadcast_axes(values), lookups, address.indices),
        combine=Combine(ufunc, (partial_dtype,)),
        flops=(FLOPS_PER_POINT * points + _FLOPS_PER_VALUE * size) / _size_of(indices),
        counted_flops=size / _size_of(indices),
        workspace=(
            row_workspace + _POINT_WORKSPACE * (not has_one_array),
            *[POSITION_WORKSPACE + point_workspace] * len(lookups),
        ),
    )
    return result(op, values.value, *address.inputs)


def _partial_dtype(ufunc: str, dtype: DType, terms: int) -> DType:
    """Return the dtype of partial results, each of which may have so many terms."""
    if ufunc == "add":
        return summing_dtype(dtype, terms)
    return working_dtype(dtype) if ufunc == "multiply" else dtype


def _indices(address: Address, extents: Sequence[int], shape: Shape) -> tuple[Index, ...]:
    """Return the indices of a scatter into this shape, whose points and rows have these extents."""
    all_extents = (*extents, *(shape[axis] for axis in address.positions))
    roles = [Role.PARALLEL if index in address.indices else Role.REDUCED for index in range(len(all_extents))]
    return make_indices(all_extents, roles)


def _size_of(indices: Sequence[Index]) -> int:
    return max(math.prod(index.extent for index in indices), 1)


def assign(view: View, address: Address, values: View) -> View:
    """Return the view with the values at their addresses. Of several with one address, the last is kept.

    The values have the address's rank, and broadcast to its shape. A scatter finds the last point that writes to each
    place, and a gather then fetches its value. So the order in which devices merge does not matter.
    """
    if not all(address.shape):
        return view
    if not all(view.shape):
        raise IndexError(f"every index is out of bounds for axis {view.shape.index(0)} with size 0")
    reduced = [axis for axis in range(len(address.shape)) if axis not in address.indices]
    strides = dict(zip(reduced, row_major_strides(tuple(address.shape[axis] for axis in reduced)), strict=True))
    last = _find_last(address, view.shape, strides)

    values = astype(values, view.dtype)
    varying = [axis for axis in reduced if values.shape[axis] > 1]
    if varying:
        sources = {axis: coordinate(last, strides[axis], address.shape[axis], len(reduced)) for axis in varying}
        kept = [axis for axis in range(len(values.shape)) if axis not in reduced or axis in varying]
        coordinates = [sources[axis] if axis in varying else address.indices.index(axis) for axis in kept]
        own_extents = [values.shape[index] if index < len(values.shape) else 1 for index in address.indices]
        shape = np.broadcast_shapes(last.shape, tuple(own_extents))
        placed = gather(values.select(kept), Address(shape, coordinates))
    else:
        placed = values.select(axes_with(address.indices, range(len(values.shape))))
    return elementwise("where", elementwise("greater_equal", last, 0), placed, view)


def coordinate(numbers: View, stride: int, extent: int, rank: int) -> View:
    """Return where the elements with these row-major numbers lie along one of so many axes."""
    return numbers if rank == 1 else elementwise("remainder", elementwise("floor_divide", numbers, stride), extent)


def _find_last(address: Address, shape: Shape, strides: dict[int, int]) -> View:
    """Return the number of the last point that addresses each element, or -1. It broadcasts to the indexed `shape`."""
    lookups = address.lookups(shape)
    points = np.broadcast_shapes(*(each.shape for each in address.positions.values()))
    indices = _indices(address, points, shape)
    largest = max(math.prod(each.shape) for each in address.positions.values())
    point_workspace = (_POINT_WORKSPACE + 4 * POSITION.itemsize) * -(-math.prod(points) // largest)
    op = Op(
        label="scatter last",
        indices=indices,
        reads=tuple(address.reads),
        writes=(Write(address.indices, POSITION),),
        kernel=FindLast(tuple(strides.get(axis, 0) for axis in range(len(points))), lookups, address.indices),
        combine=Combine("maximum"),
        flops=FLOPS_PER_POINT * math.prod(points) / _size_of(indices),
        counted_flops=0,
        workspace=(POSITION_WORKSPACE + point_workspace,) * len(lookups),
    )
    return result(op, *address.inputs)
