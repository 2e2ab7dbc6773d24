"""Reads the shapes, addresses and strides of a tuple of matrices.

Python takes longer to ask a NumPy array for those than a small product takes, so a generated kernel reads them.
"""

import ctypes
from functools import cache
from typing import NamedTuple

import numpy as np

from daskmap.kernels.arrays import address
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import load, processor
from daskmap.kernels.codegen.ir import Function, IRValue
from daskmap.program.items import Ints
from daskmap.program.op import Array

_Flags = ctypes.c_bool * 2
_ARE_ALIKE, _ARE_DENSE = range(2)


class Headers(NamedTuple):
    """Two tables with a row for each array. The row of an array that is not a matrix has no meaning."""

    extents: Ints
    """The rows and the columns of each matrix."""
    places: Ints
    """The address, the row stride and the column stride of each matrix."""
    are_alike: bool
    """True only if all the arrays have the rank and the dtype of the first."""
    are_dense: bool
    """Whether the device's kernel can read them in place. A CPU's needs contiguous rows or columns."""


def read_cupy(arrays: tuple[Array, ...]) -> Headers:
    """Return the headers of one or more CuPy arrays."""
    rows = [(*x.shape, x.data.ptr, *x.strides) if x.ndim == 2 else (0,) * 5 for x in arrays]
    table = np.array(rows, np.int64)
    are_alike = len({(x.ndim, x.dtype) for x in arrays}) == 1
    return Headers(table[:, :2], table[:, 2:].copy(), are_alike, are_dense=True)


def read_numpy(arrays: tuple[Array, ...]) -> Headers:
    """Return the headers of NumPy arrays. The kernel follows raw pointers, so it must be given nothing else."""
    count = len(arrays)
    extents = np.empty((count, 2), np.int64)
    places = np.empty((count, 3), np.int64)
    flags = _Flags(True, True)
    if arrays:
        reader = load(_reader_source(), processor())
        inputs = [count, id(arrays), arrays[0].itemsize]
        outputs = [address(extents), address(places), ctypes.addressof(flags)]
        reader(slots(inputs + outputs))
    return Headers(extents, places, flags[_ARE_ALIKE], flags[_ARE_DENSE])


class _ArrayObject(NamedTuple):
    """The first fields of a `PyArrayObject`, in the order of NumPy's stable ABI. They lie eight bytes apart."""

    data: IRValue
    ndim: IRValue
    shape: IRValue
    strides: IRValue
    base: IRValue
    dtype: IRValue


def _load_array_object(items: IRValue, number: IRValue) -> _ArrayObject:
    fields = (items + 8 * number).load("ptr") + object.__basicsize__
    types = "i64", "i32", "ptr", "ptr", "ptr", "i64"
    return _ArrayObject._make((fields + 8 * n).load(type_) for n, type_ in enumerate(types))


def _load_stride(array: _ArrayObject, axis: int, itemsize: IRValue) -> IRValue:
    """Along an extent of 1 the stride is arbitrary, so there it counts as contiguous."""
    is_long = (array.shape + 8 * axis).load("i64").compare("sgt", 1)
    stride = (array.strides + 8 * axis).load("i64")
    return is_long.select(stride, itemsize)


@cache
def _reader_source() -> str:
    """Return the LLVM IR that fills the tables. It walks the tuple as `PyTuple_GET_ITEM` does."""
    code = Function()
    count = code.next_slot()
    items = code.next_slot("ptr") + tuple.__basicsize__
    itemsize = code.next_slot()
    extents = code.next_slot("ptr")
    places = code.next_slot("ptr")
    flags = code.next_slot("ptr")

    def clear_flag_if(flag: int, condition: IRValue) -> None:
        with code.if_(condition):
            (flags + flag).store(code.integer(0, "i8"))

    first = _load_array_object(items, code.integer(0))
    with code.loop(0, count) as number:
        array = _load_array_object(items, number)
        has_other_rank = array.ndim.compare("ne", first.ndim)
        has_other_dtype = array.dtype.compare("ne", first.dtype)
        clear_flag_if(_ARE_ALIKE, has_other_rank.binary("or", has_other_dtype))
        with code.if_(array.ndim.compare("eq", 2)):
            (extents + 16 * number).store(array.shape.load("[2 x i64]"))
            row_stride = _load_stride(array, 0, itemsize)
            column_stride = _load_stride(array, 1, itemsize)
            for n, value in enumerate((array.data, row_stride, column_stride)):
                (places + 24 * number + 8 * n).store(value)
            has_gaps_down = row_stride.compare("ne", itemsize)
            has_gaps_across = column_stride.compare("ne", itemsize)
            clear_flag_if(_ARE_DENSE, has_gaps_down.binary("and", has_gaps_across))
    return str(code)
