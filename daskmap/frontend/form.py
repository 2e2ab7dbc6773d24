"""A stencil as a front end found it, and how it is bound to a grid and coefficients."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from daskmap.kernels.stencil.domain import Boundary, Domain, GridAxis
from daskmap.kernels.stencil.update import Update, specialise
from daskmap.program.box import Shape
from daskmap.program.op import DType


class Field(NamedTuple):
    """A coefficient as the formula reads it. In C, c[0][i][j] and c[1][i][j] are two fields."""

    name: str
    key: tuple[int | None, ...] = ()
    """Its constant subscripts, with None in place of each loop index."""
    axes: tuple[int, ...] | None = None
    """The grid's axis for each of those loop indices. It is None if the field is broadcast as in NumPy."""

    def __str__(self) -> str:
        indices = ("ijk"[axis] for axis in self.axes or ())
        subscripts = [next(indices) if each is None else each for each in self.key]
        return self.name + "".join(f"[{each}]" for each in subscripts)


@dataclass(frozen=True, slots=True)
class Form:
    """A stencil that is not yet bound to a grid's shape, dtype and boundaries."""

    update: Update
    """The formula, in float64. Its arrays are the grid and then the fields."""
    fields: tuple[Field, ...]
    margins: tuple[tuple[int, int], ...]
    """The cells that a fixed boundary keeps at each end of each axis."""

    def make_domain(
        self, shape: Shape, dtype: DType, boundaries: Sequence[Boundary], value: float, fields: Sequence[Any]
    ) -> Domain:
        """Bind the stencil to a grid, and to a value for each field.

        The fields that are floats become constants. The others are numbered anew, in the same order.
        """
        new_numbers = itertools.count(1)
        coefficients: dict[int, float | int] = {}
        for number, field in enumerate(fields, 1):
            coefficients[number] = field if isinstance(field, float) else next(new_numbers)
        update = specialise(self.update, dtype, coefficients)
        axes = tuple(map(_make_axis, shape, boundaries, self.margins))
        return Domain(update, axes, value)


def _make_axis(extent: int, boundary: Boundary, margins: tuple[int, int]) -> GridAxis:
    before, after = margins if boundary is Boundary.FIXED else (0, 0)
    first_updated = min(before, extent)
    end_updated = max(extent - after, first_updated)
    return GridAxis(extent, boundary, range(first_updated, end_updated))
