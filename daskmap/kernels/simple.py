"""Kernels that NumPy and CuPy do in a call or two: moves, and users' own functions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskmap.kernels.arrays import arranged, moved, namespace_of, on_gpu
from daskmap.program.access import Axes
from daskmap.program.box import Box, Shape, shape_of
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class Operand:
    tile: int
    axes: Axes

    def of(self, tiles: tuple[Array, ...]) -> Array:
        return arranged(tiles[self.tile], self.axes)


@dataclass(frozen=True, slots=True)
class Move:
    """Gives the gathered tile the shape of the box, after transposing it or reversing some axes."""

    flipped: tuple[int, ...] = ()
    axes: Axes | None = None

    def __call__(self, box: Box, tile: Array) -> Array:
        if not all(box):
            return namespace_of(tile).empty(shape_of(box), tile.dtype)
        if self.axes is not None:
            tile = arranged(tile, self.axes)
        if self.flipped:
            tile = namespace_of(tile).flip(tile, self.flipped).copy()
        return tile.reshape(shape_of(box))


@dataclass(frozen=True, slots=True)
class Join:
    axis: int
    operands: tuple[Axes, ...]
    dtype: DType

    def __call__(self, box: Box, *tiles: Array) -> Array:
        parts = list(map(arranged, tiles, self.operands))
        return namespace_of(*tiles).concatenate(parts, self.axis, dtype=self.dtype, casting="unsafe")


@dataclass(frozen=True, slots=True)
class Apply:
    function: Callable[..., Any] = field(compare=False)
    identity: int
    operands: tuple[Operand, ...]
    declared: tuple[tuple[Shape, DType], ...]
    several: bool

    def __call__(self, box: Box, *tiles: Array) -> Any:
        # Copies, since a user's function may write to its arguments, and other tasks read these tiles too.
        returned = self.function(*(operand.of(tiles).copy() for operand in self.operands))
        name = f"apply({getattr(self.function, '__name__', 'f')})"
        if self.several and (not isinstance(returned, tuple | list) or len(returned) != len(self.declared)):
            raise ValueError(f"{name} was declared to return a tuple of {len(self.declared)} arrays")
        gpu = any(map(on_gpu, tiles))
        arrays = [
            checked(moved(value, gpu), shape, dtype, name)
            for value, (shape, dtype) in zip(returned if self.several else [returned], self.declared, strict=True)
        ]
        return arrays[0] if len(arrays) == 1 else tuple(arrays)


def checked(array: Array, shape: Shape, dtype: DType, maker: str, copy: bool = True) -> Array:
    """What a user's function returned, held to what was declared. A function may reuse its buffer, hence the copy."""
    if array.shape != shape:
        raise ValueError(f"{maker} returned shape {array.shape} where {shape} was expected")
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(f"{maker} returned {array.dtype} where {dtype} was declared")
    return array.astype(dtype, copy=copy)
