"""The axes of a grid: which cells change, and what lies beyond the ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from daskmap.kernels.stencil.update import Update
from daskmap.program.box import Box, Shape
from daskmap.program.items import Ints


class Boundary(Enum):
    FIXED = "fixed"
    PERIODIC = "periodic"
    CONSTANT = "constant"
    REFLECT = "reflect"


@dataclass(frozen=True, slots=True)
class Axis:
    extent: int
    boundary: Boundary
    updated: range

    @property
    def wraps(self) -> bool:
        return self.boundary is Boundary.PERIODIC

    def folded(self, positions: Ints) -> Ints:
        """The cell that each position is an image of: by wrapping if the axis is periodic, or else in a mirror."""
        if self.wraps:
            return positions % self.extent
        positions = positions % (2 * self.extent)
        return np.minimum(positions, 2 * self.extent - 1 - positions)

    def around(self, cells: range, reach: int) -> range:
        """With the cells within reach. All of a periodic axis, if that passes one of its ends."""
        start, stop = cells.start - reach, cells.stop + reach
        if self.wraps and (start < 0 or stop > self.extent):
            return range(self.extent)
        return range(max(start, 0), min(stop, self.extent))

    def window(self, start: int, extent: int) -> "Axis":
        """Some of its cells as an axis. Past an end that is not the grid's, that has wrong values, which spread."""
        if self.boundary is not Boundary.FIXED:
            return Axis(extent, self.boundary, range(extent))
        first, last = (min(max(end - start, 0), extent) for end in (self.updated.start, self.updated.stop))
        return Axis(extent, self.boundary, range(first, last))


@dataclass(frozen=True, slots=True)
class Domain:
    """All of a sweep but its data and its count of steps."""

    update: Update
    axes: tuple[Axis, ...]
    value: float
    """Beyond a constant boundary."""

    @property
    def shape(self) -> Shape:
        return tuple(axis.extent for axis in self.axes)

    def around(self, box: Box, steps: int) -> Box:
        """The cells that those of the box depend on, so many steps before."""
        radii = self.update.radius
        return tuple(axis.around(cells, steps * r) for axis, cells, r in zip(self.axes, box, radii, strict=True))

    def along(self, order: Sequence[int | None]) -> "Domain":
        """For the same arrays with these axes, None being a new one."""
        axes = tuple(_SINGLE if axis is None else self.axes[axis] for axis in order)
        return Domain(self.update.along(tuple(order)), axes, self.value)


_SINGLE = Axis(1, Boundary.FIXED, range(1))
