"""Calls the routines of SciPy's BLAS and LAPACK on arrays where they lie.

SciPy's Python wrappers copy any array with gaps, and most hold the GIL, which would stall a worker's messages.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from daskmap.kernels.arrays import address
from daskmap.kernels.threads import max_threads
from daskmap.program.op import Array, DType

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Library(NamedTuple):
    capsules: dict[str, Any]
    threads: Any
    """threadpoolctl's controller of it."""


@cache
def _library() -> _Library:
    from scipy.linalg import cython_blas, cython_lapack

    capsules = cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__
    return _Library(capsules, ThreadpoolController().select(user_api="blas"))


@cache
def _routine(name: str) -> Any:
    capsule = _library().capsules[name]
    return ctypes.CFUNCTYPE(None)(_capsule_pointer(capsule, _capsule_name(capsule)))


def call(name: str, dtype: DType, *arguments: str | int | Array) -> None:
    """Call a routine, such as "gemm", in this dtype. Its arguments are letters, integers and arrays."""
    threads = max_threads()
    routine = _routine(_PREFIXES[dtype.char] + name)
    # SciPy's wheel has a BLAS of its own, which may have been loaded after the worker's limit was set.
    with _library().threads.limit(limits=threads):
        routine(*map(_by_reference, arguments))


def _by_reference(argument: str | int | Array) -> Any:
    if isinstance(argument, str):
        return argument.encode()
    if isinstance(argument, np.ndarray):
        return ctypes.c_void_p(address(argument))
    return ctypes.byref(ctypes.c_int(argument))


def is_column_major(matrix: Array) -> bool:
    """Return whether a routine can take the matrix as it lies."""
    rows, columns = matrix.shape
    has_dense_columns = rows == 1 or matrix.strides[0] == matrix.itemsize
    return has_dense_columns and (columns == 1 or matrix.strides[1] >= rows * matrix.itemsize)


def with_leading_dimension(matrix: Array) -> tuple[Array, int]:
    """Return the two arguments that describe a column-major matrix."""
    rows, columns = matrix.shape
    return matrix, matrix.strides[1] // matrix.itemsize if columns > 1 else rows


def as_column_major(matrix: Array) -> tuple[Array, bool]:
    """Return a column-major matrix, and whether the given one is its transpose. It is copied only if it must be."""
    if is_column_major(matrix):
        return matrix, False
    if is_column_major(matrix.T):
        return matrix.T, True
    return np.asfortranarray(matrix), False
