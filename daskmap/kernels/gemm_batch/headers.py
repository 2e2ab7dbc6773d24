"""Where listed matrices lie. Python takes longer to ask a NumPy array for that than a small product takes."""

import ctypes
from functools import cache
from typing import NamedTuple

import numpy as np

from daskmap.kernels.arrays import address
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import load, processor
from daskmap.kernels.codegen.ir import Function, Value
from daskmap.program.items import Ints
from daskmap.program.op import Array

_Flags = ctypes.c_bool * 2


class Headers(NamedTuple):
    """An array that is not a matrix has no meaningful row."""

    extents: Ints
    places: Ints
    """The address and the two strides of each."""
    are_alike: bool
    """True only if all have the rank and the dtype of the first."""
    are_dense: bool
    """Whether the device's kernel can read them as they lie. A CPU's needs contiguous rows or columns."""


def of_cupy(arrays: tuple[Array, ...]) -> Headers:
    table = np.array([(*x.shape, x.data.ptr, *x.strides) if x.ndim == 2 else (0,) * 5 for x in arrays], np.int64)
    return Headers(table[:, :2], table[:, 2:].copy(), len({(x.ndim, x.dtype) for x in arrays}) == 1, True)


def of_numpy(arrays: tuple[Array, ...]) -> Headers:
    count, flags = len(arrays), _Flags(True, True)
    extents, places = np.empty((count, 2), np.int64), np.empty((count, 3), np.int64)
    if arrays:
        given = count, id(arrays), arrays[0].itemsize, address(extents), address(places), ctypes.addressof(flags)
        load(_reader(), processor())(slots(given))
    return Headers(extents, places, *flags)


@cache
def _reader() -> str:
    """Walks a tuple as `PyTuple_GET_ITEM` does, and reads each `PyArrayObject` by NumPy's stable ABI."""
    code = Function()
    count, items, itemsize = code.next_slot(), code.next_slot("ptr") + tuple.__basicsize__, code.next_slot()
    all_extents, places, flags = (code.next_slot("ptr") for _ in range(3))

    def fields(number: Value) -> list[Value]:
        array = (items + 8 * number).load("ptr") + object.__basicsize__
        types = "i64", "i32", "ptr", "ptr", "ptr", "i64"
        return [(array + 8 * n).load(type_) for n, type_ in enumerate(types)]

    def clear(flag: int, condition: Value) -> None:
        with code.if_(condition):
            (flags + flag).store(code.integer(0, "i8"))

    _, first_rank, *_, first_dtype = fields(code.integer(0))
    with code.loop(0, count) as number:
        data, rank, extents, strides, _, dtype = fields(number)
        clear(0, rank.compare("ne", first_rank).binary("or", dtype.compare("ne", first_dtype)))
        with code.if_(rank.compare("eq", 2)):
            (all_extents + 16 * number).store(extents.load("[2 x i64]"))
            # Along an extent of 1 the stride is arbitrary.
            down, across = (
                (extents + at).load("i64").compare("sgt", 1).select((strides + at).load("i64"), itemsize)
                for at in (0, 8)
            )
            for n, value in enumerate((data, down, across)):
                (places + 24 * number + 8 * n).store(value)
            clear(1, down.compare("ne", itemsize).binary("and", across.compare("ne", itemsize)))
    return str(code)
