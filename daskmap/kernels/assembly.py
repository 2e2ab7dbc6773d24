"""Builds a tile from pieces of other tiles. Slicing, gathering and merging partial results all work this way."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.kernels.arithmetic import combine, convert
from daskmap.kernels.arrays import aligned_empty
from daskmap.kernels.loops import empty_like
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import copy, reshape_tile
from daskmap.program.box import Box, Shape, Slices
from daskmap.program.op import Array, DType


class OverwritingKernel(ABC):
    """A kernel that is faster if it may overwrite its first operand, as it may if that tile was joined just for it."""

    __slots__ = ()

    @abstractmethod
    def overwrite(self, box: Box, tile: Array, *others: Array) -> Any:
        """Return what calling the kernel does, perhaps in the first tile's own memory."""


@dataclass(frozen=True, slots=True)
class Piece:
    """A slice of one of an Assembly's arguments."""

    argument: int
    slices: Slices = ()

    def cut(self, arguments: Sequence[Array], gpu: bool) -> Array:
        """Return the slice on the device. It is a view, if the argument is there already."""
        view = arguments[self.argument][(*self.slices, ...)]
        return view if not gpu and type(view) is np.ndarray else to_device(view, gpu)


@dataclass(frozen=True, slots=True)
class Part:
    """Pieces that merge, in this order, into `tile[place].reshape(shape)[within]`.

    If an Assembly has only one part, that is the whole tile, and only its pieces matter.
    """

    pieces: tuple[Piece, ...]
    place: Slices = ()
    shape: Shape = ()
    within: Slices = ()


@dataclass(frozen=True, slots=True)
class Assembly:
    """The recipe for one tile. Calling it with the arrays that its pieces refer to builds the tile."""

    shape: Shape
    dtype: DType
    parts: tuple[Part, ...]
    ufunc: str | None = None
    """The ufunc that merges the pieces of a part, if any part has several."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __call__(self, arguments: Sequence[Array], gpu: bool) -> Array:
        if len(self.parts) == 1:
            pieces = self.parts[0].pieces
            tile = pieces[0].cut(arguments, gpu) if len(pieces) == 1 else self._merge(self.parts[0], arguments, gpu)
            if tile.shape != self.shape:
                tile = reshape_tile(tile, self.shape)
            return tile if tile.dtype == self.dtype else convert(tile, self.dtype)
        arrays = [self._merge(part, arguments, gpu) for part in self.parts]
        if arrays and all(part.shape == self.shape for part in self.parts):
            # Copies are fastest between arrays whose axes lie in the same order in memory.
            tile = empty_like(arrays[:1], self.shape, self.dtype)
        else:
            tile = aligned_empty(self.shape, self.dtype, gpu)
        for part, array in zip(self.parts, arrays, strict=True):
            # This reshape only splits axes, so it is a view.
            place = tile[part.place].reshape(part.shape)
            copy(array, place[(*part.within, ...)])
        return tile

    def _merge(self, part: Part, arguments: Sequence[Array], gpu: bool) -> Array:
        """Bring a part's pieces to the device, and merge them without changing any of them."""
        total = part.pieces[0].cut(arguments, gpu)
        out = None  # The first merge allocates its result, and the later ones overwrite that.
        for piece in part.pieces[1:]:
            total = combine(self.ufunc or "", total, piece.cut(arguments, gpu), out=out)
            out = total
        return total
