"""Builds a tile from pieces of other tiles. Slicing, gathering and merging partial results are all this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from daskmap.kernels.arithmetic import combine, convert
from daskmap.kernels.arrays import namespace
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import copy, reshape_tile
from daskmap.program.box import Shape, Slices
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class Piece:
    argument: int
    slices: Slices = ()


@dataclass(frozen=True, slots=True)
class Part:
    """Pieces that merge, in this order, into `tile[place].reshape(shape)[within]`, or are the whole tile."""

    pieces: tuple[Piece, ...]
    place: Slices = ()
    shape: Shape = ()
    within: Slices = ()


@dataclass(frozen=True, slots=True)
class Assembly:
    shape: Shape
    dtype: DType
    parts: tuple[Part, ...]
    ufunc: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __call__(self, arguments: Sequence[Array], gpu: bool) -> Array:
        xp = namespace(gpu)

        def values(part: Part) -> list[Array]:
            return [to_device(arguments[piece.argument][(*piece.slices, ...)], gpu) for piece in part.pieces]

        def merged(first: Array, *rest: Array) -> Array:
            total = None
            for value in rest:
                first = total = combine(self.ufunc or "", first, value, out=total)
            return first

        if len(self.parts) == 1:
            return convert(reshape_tile(merged(*values(self.parts[0])), self.shape), self.dtype)
        pieces = [merged(*values(part)) for part in self.parts]
        if pieces and all(part.shape == self.shape for part in self.parts):
            # Copies are fastest between arrays whose axes lie in the same order in memory.
            tile = xp.empty_like(pieces[0], self.dtype, shape=self.shape)
        else:
            tile = xp.empty(self.shape, self.dtype)
        for part, piece in zip(self.parts, pieces, strict=True):
            # This reshape only splits axes, so it is a view.
            copy(piece, tile[part.place].reshape(part.shape)[(*part.within, ...)])
        return tile
