"""Checks of the arrays and dtypes that users give."""

from typing import Any

import numpy as np

from daskmap.kernels.arrays import namespace, on_gpu
from daskmap.program.expr import is_bfloat16
from daskmap.program.op import Array, DType


def check_current(device: int | None) -> None:
    """Refuse a GPU other than the current one. Generated kernels run there, and would fault on another's memory."""
    if device is None:
        return
    current = namespace(gpu=True).cuda.runtime.getDevice()
    if device != current:
        raise ValueError(f"an array is on GPU {device}, and the current one is {current}")


def plain_array(given: Any, name: str, remedy: str = "") -> Array:
    """Check that an argument of an eager kernel is an array. A subclass, such as a memory map, becomes a plain view."""
    if type(given) is np.ndarray or on_gpu(given):
        return given
    if not isinstance(given, np.ndarray) or isinstance(given, np.ma.MaskedArray):
        raise TypeError(f"{name} must be a NumPy or CuPy array, not {type(given).__name__}{remedy}")
    return np.asarray(given)


def check_writable(out: Array) -> None:
    """Refuse a read-only `out` argument. CuPy has no read-only arrays."""
    if not on_gpu(out) and not out.flags.writeable:
        raise ValueError("out is read-only")


def is_numeric(given: Any) -> bool:
    """Return whether daskmap computes with a dtype. It does not with those of pandas, which NumPy does not know."""
    if not isinstance(given, np.dtype | type | str):
        return False
    dtype = np.dtype(given)
    return dtype.kind in "biufc" or is_bfloat16(dtype)


def numeric_dtype(given: Any, what: str) -> DType:
    """Check that daskmap computes with a dtype, and return it in native byte order. `what` names its array."""
    dtype = np.dtype(given)
    if not is_numeric(dtype):
        raise TypeError(f"{what} has dtype {dtype}; daskmap takes bool, integers, floats and complex numbers")
    return np.dtype(dtype.type)
