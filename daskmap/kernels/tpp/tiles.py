"""Describes the arguments that a kernel is dispatched for, and checks each call's arrays against them."""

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
REAL_DTYPES = (FLOAT32, FLOAT64, BFLOAT16)
INDEX_DTYPES = (np.dtype(np.int32), np.dtype(np.int64))
_DTYPES = (*REAL_DTYPES, BOOL, np.dtype(np.int8), np.dtype(np.uint16), *INDEX_DTYPES)
_FORMS = ("stride", "offset", "address")


@dataclass(frozen=True, slots=True, init=False)
class Tile:
    """The description of a matrix whose rows are contiguous and start `leading` elements apart.

    It holds no data. `dispatch` takes one for each array that a kernel will be called on.

    Parameters
    ----------
    shape : sequence of int
        The rows and the columns, or the length of a vector, which counts as one row. No extent may be 0.
    dtype : dtype, default "float32"
        float32, float64 or bfloat16 for arithmetic. bool, int8, uint16, int32 and int64 hold masks, quantised
        values, lower halves and indices.
    leading : int, optional
        The elements from the start of one row to the start of the next. By default it is the length of a row.

    Examples
    --------
    >>> tile = tpp.Tile((2, 2), "float64", leading=3)
    >>> matrix = np.arange(6.0).reshape(2, 3)
    >>> tpp.dispatch(tpp.square, tile)(matrix[:, 1:])
    array([[ 1.,  4.],
           [16., 25.]])
    """

    shape: Shape
    dtype: DType
    leading: int

    def __init__(self, shape: Sequence[int], dtype: DTypeLike = "float32", leading: int | None = None) -> None:
        extents = np.atleast_1d(np.array(shape, object))
        shape = tuple(map(operator.index, extents))
        dtype = np.dtype(dtype)
        if len(shape) not in (1, 2) or min(shape) < 1:
            raise ValueError(f"a tile has one or two axes and at least one element, not shape {shape}")
        if dtype not in _DTYPES:
            raise TypeError(f"a tile's dtype is one of {', '.join(map(str, _DTYPES))}; not {dtype}")
        leading = shape[-1] if leading is None else operator.index(leading)
        if leading < shape[-1]:
            raise ValueError(f"rows of {shape[-1]} elements overlap at a leading dimension of {leading}")
        rows = shape[0] if len(shape) == 2 else 1
        check_limit("elements in one tile", rows * leading)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "leading", leading)

    @classmethod
    def of(cls, array: Array) -> "Tile":
        """Describe an array, with its own leading dimension.

        Parameters
        ----------
        array : NumPy or CuPy array
            A vector, or a matrix whose rows are contiguous.

        Returns
        -------
        Tile
            The array's shape, dtype and leading dimension.

        Examples
        --------
        >>> tpp.Tile.of(np.ones((4, 10), np.float32)[:, :6])
        Tile(shape=(4, 6), dtype=dtype('float32'), leading=10)
        """
        array = plain_array(array, "the argument")
        has_rows = array.ndim == 2 and array.shape[0] > 1
        leading = max(array.strides[0] // array.itemsize, array.shape[1]) if has_rows else None
        tile = cls(array.shape, array.dtype, leading)
        check_tile(tile, array, "the argument")
        return tile


def shape_of(tile: Tile) -> Shape:
    """Return the rows and the columns of a tile, where a vector has one row."""
    return (1, *tile.shape)[-2:]


def strides_of(tile: Tile) -> tuple[int, int]:
    """Return the row and column strides in bytes. Along an axis of extent 1 the stride is 0, so that it broadcasts."""
    rows, columns = shape_of(tile)
    row_stride = tile.leading * tile.dtype.itemsize if rows > 1 else 0
    column_stride = tile.dtype.itemsize if columns > 1 else 0
    return row_stride, column_stride


@dataclass(frozen=True, slots=True)
class Batch:
    """The description of any number of like tiles, which `brgemm` multiplies with those of another batch.

    Parameters
    ----------
    tile : Tile
        Describes each of the tiles. It must have two axes.
    form : {"stride", "offset", "address"}, default "stride"
        What each call of the kernel passes:

        - "stride": an array of three axes;
        - "offset": a pair of a contiguous array and the element of it at which each tile starts;
        - "address": a list of arrays.

    Examples
    --------
    >>> tile = tpp.Tile((2, 2), "float64")
    >>> kernel = tpp.dispatch(tpp.brgemm, tpp.Batch(tile, "offset"), tpp.Batch(tile, "address"))
    >>> kernel((np.arange(8.0), [0, 4]), [np.eye(2), np.eye(2)])
    array([[ 4.,  6.],
           [ 8., 10.]])
    """

    tile: Tile
    form: Literal["stride", "offset", "address"] = "stride"

    def __post_init__(self) -> None:
        if not isinstance(self.tile, Tile) or len(self.tile.shape) != 2:
            raise TypeError(f"a Batch is made of a Tile with two axes, not of {self.tile!r}")
        if self.form not in _FORMS:
            raise ValueError(f"form must be one of {', '.join(map(repr, _FORMS))}; not {self.form!r}")


def tile_of(argument: object) -> Tile:
    """Return the argument if it is a Tile, or its tile if it is a Batch."""
    tile = argument.tile if isinstance(argument, Batch) else argument
    assert isinstance(tile, Tile)
    return tile


class BatchArgument(NamedTuple):
    """The tiles that one call passes for a Batch, in any form."""

    length: int
    start: int
    """The address from which `step` counts."""
    step: Any
    """The bytes from one tile to the next, or a table of each one's offset in bytes."""
    arrays: Sequence[Array]
    """The arrays that hold the tiles."""


def _check_layout(tile: Tile, dtype: DType, shape: Shape, strides: Shape, name: str) -> None:
    if dtype != tile.dtype:
        raise TypeError(f"{name} is {dtype}, and the kernel was dispatched for {tile.dtype}")
    if shape != tile.shape:
        raise ValueError(f"{name} has shape {shape}, and the kernel was dispatched for {tile.shape}")
    wanted = (tile.leading * dtype.itemsize, dtype.itemsize)[-len(shape) :]
    if strides == wanted:
        return
    # Along an extent of 1 the stride is arbitrary.
    if any(strides[axis] != wanted[axis] for axis, extent in enumerate(shape) if extent > 1):
        raise ValueError(
            f"{name} has strides of {strides} bytes, and the kernel needs {wanted}: contiguous rows, at a leading "
            f"dimension of {tile.leading}. Pass a copy, or dispatch for the array's own leading dimension."
        )


def check_tile(tile: Tile, array: Array, name: str) -> Array:
    """Raise unless the array is as the tile describes. Returns a view of it with two axes."""
    array = plain_array(array, name)
    _check_layout(tile, array.dtype, array.shape, array.strides, name)
    return array if array.ndim == 2 else array[None]


def check_batch(batch: Batch, given: Any, name: str) -> BatchArgument:
    """Raise unless what a call passes is as the batch describes. Returns where its tiles lie."""
    if batch.form == "stride":
        return _check_stride_form(batch.tile, given, name)
    if batch.form == "address":
        return _check_address_form(batch.tile, given, name)
    return _check_offset_form(batch.tile, given, name)


def _check_stride_form(tile: Tile, given: Any, name: str) -> BatchArgument:
    array = plain_array(given, name)
    if array.ndim != 3:
        raise ValueError(f"{name} is a batch in stride form, so it has three axes, not shape {array.shape}")
    strides = array.strides[1:] if array.size else strides_of(tile)
    _check_layout(tile, array.dtype, array.shape[1:], strides, f"each tile of {name}")
    return BatchArgument(array.shape[0], address(array), array.strides[0], [array])


def _check_address_form(tile: Tile, given: Any, name: str) -> BatchArgument:
    if not isinstance(given, list | tuple):
        raise TypeError(f"{name} is a batch in address form, so it must be a list of arrays")
    arrays = [check_tile(tile, each, f"tile {number} of {name}") for number, each in enumerate(given)]
    addresses = np.array([address(each) for each in arrays], np.int64)
    return BatchArgument(len(arrays), 0, addresses, arrays)


def _check_offset_form(tile: Tile, given: Any, name: str) -> BatchArgument:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise TypeError(f"{name} is a batch in offset form, so it must be a pair of an array and offsets")
    array = plain_array(given[0], f"the array of {name}")
    if array.dtype != tile.dtype:
        raise TypeError(f"{name} is {array.dtype}, and the kernel was dispatched for {tile.dtype}")
    if not array.flags.c_contiguous:
        raise ValueError(f"the array of {name} must be contiguous, so that an offset means one place")
    rows, columns = tile.shape
    span = (rows - 1) * tile.leading + columns
    offsets_name = f"the offsets of {name}, for tiles that span {span} elements"
    offsets = check_indices(given[1], array.size - span + 1, offsets_name)
    return BatchArgument(offsets.size, address(array), offsets * array.itemsize, [array])


def check_indices(given: Any, stop: int, name: str) -> Array:
    """Raise unless these are integers in `range(stop)`. Returns a copy on the host, which no thread can then change."""
    table = np.array(to_device(given, gpu=False))
    if table.ndim != 1 or (table.size and table.dtype.kind not in "iu"):
        raise TypeError(f"{name}: expected a vector of integers, not {table.dtype} of shape {table.shape}")
    if table.size and (table.min() < 0 or table.max() >= stop):
        is_outside = (table < 0) | (table >= stop)
        first = int(is_outside.argmax())
        raise IndexError(f"{name}: {table[first]}, at position {first}, is outside range({max(stop, 0)})")
    return table.astype(np.int64, copy=False)
