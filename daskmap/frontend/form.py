"""A stencil as a front end found it, and how it meets a grid and coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from daskmap.kernels.stencil.domain import Axis, Boundary, Domain
from daskmap.kernels.stencil.update import Update, specialised
from daskmap.program.box import Shape
from daskmap.program.op import DType


class Field(NamedTuple):
    """A coefficient as the formula reads it: in C, c[0][i][j] and c[1][i][j] are two."""

    name: str
    key: tuple[int | None, ...] = ()
    """Its constant subscripts, and None for each of the others."""
    axes: tuple[int, ...] | None = None
    """The axis of the grid that each of the others runs along. None if it is broadcast as in NumPy."""

    def __str__(self) -> str:
        axes = iter(self.axes or ())
        return self.name + "".join(f"[{'ijk'[next(axes)] if each is None else each}]" for each in self.key)


@dataclass(frozen=True, slots=True)
class Form:
    update: Update
    """In float64. Its arrays are the grid and the fields."""
    fields: tuple[Field, ...]
    margins: tuple[tuple[int, int], ...]
    """The cells that a fixed boundary keeps at each end of each axis."""

    def domain(
        self, shape: Shape, dtype: DType, boundaries: Sequence[Boundary], value: float, fields: Sequence[Any]
    ) -> Domain:
        """Those of the fields that are floats become constants. The others keep their order."""
        numbers = iter(range(1, len(fields) + 1))
        given = {n: each if isinstance(each, float) else next(numbers) for n, each in enumerate(fields, 1)}

        def axis(extent: int, boundary: Boundary, margins: tuple[int, int]) -> Axis:
            first, last = margins if boundary is Boundary.FIXED else (0, 0)
            return Axis(extent, boundary, range(first := min(first, extent), max(extent - last, first)))

        return Domain(specialised(self.update, dtype, given), tuple(map(axis, shape, boundaries, self.margins)), value)
