"""The axes of a grid: which cells change, and what lies beyond the ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from daskmap.kernels.stencil.update import Update
from daskmap.program.box import Box, Shape
from daskmap.program.items import Ints


class Boundary(Enum):
    """What lies beyond the ends of an axis."""

    FIXED = "fixed"
    """Nothing does. The outer cells keep their values."""
    PERIODIC = "periodic"
    """The other end does."""
    CONSTANT = "constant"
    """The Domain's `value` does. A coefficient is mirrored there."""
    REFLECT = "reflect"
    """The mirror image does: b a | a b."""


@dataclass(frozen=True, slots=True)
class GridAxis:
    """One axis of a stencil's grid."""

    extent: int
    boundary: Boundary
    updated: range
    """The cells that change. That is all of them, unless the boundary is fixed."""

    @property
    def wraps(self) -> bool:
        return self.boundary is Boundary.PERIODIC

    def fold(self, positions: Ints) -> Ints:
        """Return the cell of which each position is an image: by wrapping on a periodic axis, or else in a mirror."""
        if self.wraps:
            return positions % self.extent
        positions = positions % (2 * self.extent)
        return np.minimum(positions, 2 * self.extent - 1 - positions)

    def expand(self, cells: range, reach: int) -> range:
        """Add the cells within reach. If that passes an end of a periodic axis, return all of the axis."""
        start = cells.start - reach
        stop = cells.stop + reach
        if self.wraps and (start < 0 or stop > self.extent):
            return range(self.extent)
        return range(max(start, 0), min(stop, self.extent))

    def window(self, start: int, extent: int) -> "GridAxis":
        """Return some of the cells as an axis with the same boundary.

        At an end that is not the grid's own, that boundary gives wrong values, which spread inwards with each step.
        """
        if self.boundary is not Boundary.FIXED:
            return GridAxis(extent, self.boundary, range(extent))
        first_updated = min(max(self.updated.start - start, 0), extent)
        end_updated = min(max(self.updated.stop - start, 0), extent)
        return GridAxis(extent, self.boundary, range(first_updated, end_updated))


_NEW_AXIS = GridAxis(1, Boundary.FIXED, range(1))


@dataclass(frozen=True, slots=True)
class Domain:
    """All that describes a sweep, except its data and its count of steps."""

    update: Update
    axes: tuple[GridAxis, ...]
    value: float
    """The value beyond a constant boundary."""

    @property
    def shape(self) -> Shape:
        return tuple(axis.extent for axis in self.axes)

    def expand(self, box: Box, steps: int) -> Box:
        """Return the cells on which those of the box depend, so many steps before."""
        by_axis = zip(self.axes, box, self.update.radius, strict=True)
        return tuple(axis.expand(cells, steps * radius) for axis, cells, radius in by_axis)

    def transpose(self, order: Sequence[int | None]) -> "Domain":
        """Return the domain of the same arrays with their axes in this order, in which None is a new axis."""
        axes = tuple(_NEW_AXIS if axis is None else self.axes[axis] for axis in order)
        return Domain(self.update.transpose(tuple(order)), axes, self.value)
