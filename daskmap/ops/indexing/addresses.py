"""Addresses, which say what element of an indexed tensor each element of a gather or a scatter goes with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from daskmap.kernels.indexing.positions import Lookup
from daskmap.ops.indexing.constants import constant
from daskmap.program.access import Access
from daskmap.program.box import Shape, collapse_axes
from daskmap.program.values import Value, View

POSITION_WORKSPACE = 26
"""The bytes that it takes to check one position, and to count it from the start of a tile."""


@dataclass(frozen=True, slots=True)
class Address:
    """Maps each element of a tensor of this `shape` to an element of an indexed tensor."""

    shape: Shape
    coordinates: Sequence[int | View]
    """For each axis of the indexed tensor, the axis of `shape` that runs along it, or else the positions along it.

    Positions have the rank of `shape`, and broadcast to it.
    """
    named_axes: Mapping[int, int] = field(default_factory=dict)
    """What errors call the axes of the indexed tensor, where that is not their number."""

    @property
    def positions(self) -> dict[int, View]:
        """The positions, by the axis that they address."""
        return {axis: each for axis, each in enumerate(self.coordinates) if isinstance(each, View)}

    @property
    def inputs(self) -> list[Value]:
        return [each.value for each in self.positions.values()]

    @property
    def indices(self) -> tuple[int, ...]:
        """The Op's index along each axis of the indexed tensor. The addressed axes have those after the `shape`'s."""
        numbers = {axis: number for number, axis in enumerate(self.positions, len(self.shape))}
        return tuple(numbers[axis] if isinstance(each, View) else each for axis, each in enumerate(self.coordinates))

    def lookups(self, indexed_shape: Shape) -> tuple[Lookup, ...]:
        """Return what a kernel has to know of each array of positions."""
        return tuple(
            Lookup(self.indices[axis], indexed_shape[axis], broadcast_axes(each), self.named_axes.get(axis, axis))
            for axis, each in self.positions.items()
        )

    @property
    def reads(self) -> list[Access]:
        return [Access.along(broadcast_axes(each)) for each in self.positions.values()]


def broadcast_axes(view: View, indices: Sequence[int] | None = None) -> tuple[int | None, ...]:
    """Return the index along each axis of the view's value, or None where its extent is 1.

    By default the view's axes have the first indices, in order.
    """
    along = range(len(view.shape)) if indices is None else indices
    return view.value_indices([None if extent == 1 else index for index, extent in zip(along, view.shape, strict=True)])


def with_axes_around(view: View, before: int, rank: int) -> View:
    """Return the view with so many new axes before its own, and as many after them as bring it to this rank."""
    own = range(len(view.shape))
    return view.select([*[None] * before, *own, *[None] * (rank - before - len(own))])


def address_of_positions(shape: Shape, positions: Mapping[int, View], place: int) -> Address:
    """Return the address of NumPy's indexing by these positions along some axes of a tensor of this shape.

    The positions broadcast together, and their axes come after `place` of the tensor's other axes.
    """
    try:
        points = np.broadcast_shapes(*(each.shape for each in positions.values()))
    except ValueError:
        shapes = " ".join(str(each.shape) for each in positions.values())
        message = f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
        raise IndexError(message) from None
    kept = [axis for axis in range(len(shape)) if axis not in positions]
    extents = [shape[axis] for axis in kept]
    extents[place:place] = points
    coordinates: dict[int, int | View] = {}
    for number, axis in enumerate(kept):
        coordinates[axis] = number if number < place else number + len(points)
    for axis, each in positions.items():
        coordinates[axis] = with_axes_around(each, place + len(points) - len(each.shape), len(extents))
    return Address(tuple(extents), [coordinates[axis] for axis in range(len(shape))])


def address_along_axis(shape: Shape, positions: View, axis: int) -> Address:
    """Return the address of `take_along_axis`, in a tensor of this shape."""
    if positions.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, and these are {positions.dtype}")
    if len(positions.shape) != len(shape):
        raise ValueError(f"indices need as many axes as the tensor: their shapes are {positions.shape} and {shape}")
    try:
        extents = np.broadcast_shapes(collapse_axes(shape, [axis]), positions.shape)
    except ValueError:
        raise IndexError(
            f"shape mismatch: indices of shape {positions.shape} and a tensor of shape {shape} "
            f"may differ only along axis {axis}"
        ) from None
    coordinates: list[int | View] = []
    for number, extent in enumerate(shape):
        if number == axis:
            coordinates.append(positions)
        elif extent == extents[number]:
            coordinates.append(number)
        else:
            coordinates.append(constant(np.zeros([1] * len(shape), np.int64)))
    return Address(extents, coordinates)
