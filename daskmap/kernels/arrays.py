"""The few places where NumPy and CuPy arrays differ."""

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmap.program.access import Axes
from daskmap.program.op import Array, DType

CACHE_LINE = 64
"""Bytes."""


def is_sparse(array: Any) -> bool:
    """Return whether it is a sparse array of any library, daskmap included."""
    return hasattr(type(array), "nnz")


def on_gpu(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def device_of(array: Array) -> int | None:
    """The number of its GPU."""
    return None if isinstance(array, np.ndarray) else array.device.id


def namespace(gpu: bool) -> Any:
    if not gpu:
        return np
    import cupy

    return cupy


def gpu_count() -> int:
    try:
        return namespace(gpu=True).cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError):  # CuPy imports without a driver, and then raises here.
        return 0


def namespace_of(*arrays: object) -> Any:
    return namespace(any(map(on_gpu, arrays)))


def finish_work(gpu: bool) -> None:
    """Wait for queued kernels: Dask may send a result at once, and knows nothing of CUDA streams."""
    if gpu:
        namespace(gpu).cuda.get_current_stream().synchronize()


def aligned_empty(shape: Sequence[int], dtype: DType, gpu: bool = False) -> Array:
    """NumPy's large arrays start 16 bytes into a cache line, so that each wide vector would touch two."""
    if gpu:
        return namespace(gpu).empty(shape, dtype)
    size, spare = math.prod(shape), CACHE_LINE // dtype.itemsize
    memory = np.empty(size + spare, dtype)
    return memory[-address(memory) % CACHE_LINE // dtype.itemsize :][:size].reshape(shape)


def address(array: Array) -> int:
    if isinstance(array, np.ndarray):
        # As C's PyArray_DATA does, by NumPy's stable ABI. `array.ctypes` takes longer than a small kernel.
        return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value
    return array.data.ptr


def permute(array: Array, axes: Axes) -> Array:
    """A view with these axes of the array, None giving a new one. The axes left out have extent 1."""
    kept = [axis for axis in axes if axis is not None]
    if len(kept) < array.ndim:
        array = array[(*(slice(None) if axis in kept else 0 for axis in range(array.ndim)), ...)]
    array = array.transpose([sorted(kept).index(axis) for axis in kept])
    if len(kept) < len(axes):
        array = array[tuple(None if axis is None else slice(None) for axis in axes)]
    return array


def owner(array: Array) -> tuple[int, int]:
    """The identity and the size of the block of memory that the array keeps alive."""
    if on_gpu(array):
        return array.data.mem.ptr, array.data.mem.size
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array), array.nbytes
