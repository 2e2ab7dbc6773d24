"""What a kernel is dispatched for, and the checks that hold each call's arrays to it."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from daskmap.errors import check_limit
from daskmap.kernels.arrays import address
from daskmap.kernels.checks import plain_array
from daskmap.kernels.transfer import to_device
from daskmap.program.box import Shape
from daskmap.program.expr import BOOL, FLOAT32, FLOAT64
from daskmap.program.op import Array, DType

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
REALS = (FLOAT32, FLOAT64, BFLOAT16)
INDICES = (np.dtype(np.int32), np.dtype(np.int64))
_DTYPES = (*REALS, BOOL, np.dtype(np.int8), np.dtype(np.uint16), *INDICES)
_FORMS = ("stride", "offset", "address")


@dataclass(frozen=True, slots=True, init=False)
class Tile:
    """A matrix whose rows are contiguous and start `leading` elements apart. A vector counts as one row."""

    shape: Shape
    dtype: DType
    leading: int

    def __init__(self, shape: Sequence[int], dtype: DTypeLike = "float32", leading: int | None = None) -> None:
        shape, dtype = tuple(map(operator.index, np.atleast_1d(np.array(shape, object)))), np.dtype(dtype)
        if len(shape) not in (1, 2) or min(shape) < 1:
            raise ValueError(f"a tile has one or two axes and at least one element, not shape {shape}")
        if dtype not in _DTYPES:
            raise TypeError(f"a tile's dtype is one of {', '.join(map(str, _DTYPES))}; not {dtype}")
        leading = shape[-1] if leading is None else operator.index(leading)
        if leading < shape[-1]:
            raise ValueError(f"rows of {shape[-1]} elements overlap at a leading dimension of {leading}")
        check_limit("elements in one tile", leading * (1, *shape)[-2])
        for name, value in (("shape", shape), ("dtype", dtype), ("leading", leading)):
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, array: Array) -> "Tile":
        """The tile that this array is, with its leading dimension."""
        array = plain_array(array, "the argument")
        has_rows = array.ndim == 2 and array.shape[0] > 1
        leading = max(array.strides[0] // array.itemsize, array.shape[1]) if has_rows else None
        matrix(tile := cls(array.shape, array.dtype, leading), array, "the argument")
        return tile


def shape_of(tile: Tile) -> Shape:
    return (1, *tile.shape)[-2:]


def strides_of(tile: Tile) -> tuple[int, int]:
    """In bytes, and 0 along an axis of extent 1."""
    rows, columns = shape_of(tile)
    return tile.leading * tile.dtype.itemsize * (rows > 1), tile.dtype.itemsize * (columns > 1)


@dataclass(frozen=True, slots=True)
class Batch:
    """Any number of like tiles, for `brgemm`. The form says what a call passes:

    - "stride": an array of three axes;
    - "offset": a contiguous array, and the positions in it at which the tiles start, as a pair;
    - "address": a list of arrays.
    """

    tile: Tile
    form: Literal["stride", "offset", "address"] = "stride"

    def __post_init__(self) -> None:
        if not isinstance(self.tile, Tile) or len(self.tile.shape) != 2:
            raise TypeError(f"a Batch is made of a Tile with two axes, not of {self.tile!r}")
        if self.form not in _FORMS:
            raise ValueError(f"form must be one of {', '.join(map(repr, _FORMS))}; not {self.form!r}")


def tile_of(argument: object) -> Tile:
    """A Tile itself, or that of a Batch."""
    tile = argument.tile if isinstance(argument, Batch) else argument
    assert isinstance(tile, Tile)
    return tile


class Blocks(NamedTuple):
    """A call's batch."""

    length: int
    start: int
    step: Any
    """Bytes from one tile to the next, or a table of each one's offset."""
    arrays: Sequence[Array]


def _check(tile: Tile, dtype: DType, shape: Shape, strides: Shape, name: str) -> None:
    if dtype != tile.dtype:
        raise TypeError(f"{name} is {dtype}, and the kernel was dispatched for {tile.dtype}")
    if shape != tile.shape:
        raise ValueError(f"{name} has shape {shape}, and the kernel was dispatched for {tile.shape}")
    wanted = (tile.leading * dtype.itemsize, dtype.itemsize)[-len(shape) :]
    if strides != wanted and any(n > 1 and a != b for n, a, b in zip(shape, strides, wanted, strict=True)):
        raise ValueError(
            f"{name} has strides of {strides} bytes, and the kernel needs {wanted}: contiguous rows, at a leading "
            f"dimension of {tile.leading}. Pass a copy, or dispatch for the array's own leading dimension."
        )


def matrix(tile: Tile, array: Array, name: str) -> Array:
    """The array with two axes, if it is such a tile."""
    array = plain_array(array, name)
    _check(tile, array.dtype, array.shape, array.strides, name)
    return array if array.ndim == 2 else array[None]


def blocks(batch: Batch, given: Any, name: str) -> Blocks:
    tile = batch.tile
    if batch.form == "stride":
        given = plain_array(given, name)
        if given.ndim != 3:
            raise ValueError(f"{name} is a batch in stride form, so it has three axes, not shape {given.shape}")
        strides = given.strides[1:] if given.size else strides_of(tile)
        _check(tile, given.dtype, given.shape[1:], strides, f"each tile of {name}")
        return Blocks(given.shape[0], address(given), given.strides[0], [given])
    if not isinstance(given, list | tuple) or (batch.form == "offset" and len(given) != 2):
        wanted = "a list of arrays" if batch.form == "address" else "a pair of an array and offsets"
        raise TypeError(f"{name} is a batch in {batch.form} form, so it must be {wanted}")
    if batch.form == "address":
        arrays = [matrix(tile, each, f"tile {n} of {name}") for n, each in enumerate(given)]
        return Blocks(len(arrays), 0, np.array([address(each) for each in arrays], np.int64), arrays)

    array, offsets = plain_array(given[0], f"the array of {name}"), given[1]
    if array.dtype != tile.dtype:
        raise TypeError(f"{name} is {array.dtype}, and the kernel was dispatched for {tile.dtype}")
    if not array.flags.c_contiguous:
        raise ValueError(f"the array of {name} must be contiguous, so that an offset means one place")
    span = (tile.shape[0] - 1) * tile.leading + tile.shape[1]
    table = positions(offsets, array.size - span + 1, f"the offsets of {name}, for tiles that span {span} elements")
    return Blocks(table.size, address(array), table * array.itemsize, [array])


def positions(given: Any, stop: int, name: str) -> Array:
    """A copy on the host, which no other thread can change after this check."""
    table = np.array(to_device(given, gpu=False))
    if table.ndim != 1 or (table.size and table.dtype.kind not in "iu"):
        raise TypeError(f"{name}: expected a vector of integers, not {table.dtype} of shape {table.shape}")
    if table.size and (table.min() < 0 or table.max() >= stop):
        at = int(((table < 0) | (table >= stop)).argmax())
        raise IndexError(f"{name}: {table[at]}, at position {at}, is outside range({max(stop, 0)})")
    return table.astype(np.int64, copy=False)
