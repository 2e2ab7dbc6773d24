"""Helpers that hide the few differences between NumPy and CuPy arrays."""

import ctypes
import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from daskmap.kernels.recycling import blocks_in_use
from daskmap.program.access import Axes
from daskmap.program.op import Array, DType

CACHE_LINE = 64
"""The size of a cache line, in bytes."""


def is_sparse(array: Any) -> bool:
    """Return whether it is a sparse array of any library, daskmap included."""
    return hasattr(type(array), "nnz")


def on_gpu(array: object) -> bool:
    """Return whether it is a CuPy array, without importing CuPy."""
    if type(array) is np.ndarray:
        return False
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def device_of(array: Array) -> int | None:
    """Return the number of the GPU that holds the array, or None for a NumPy array."""
    return None if isinstance(array, np.ndarray) else array.device.id


def namespace(gpu: bool) -> Any:
    """Return the module `cupy` for a GPU, and `numpy` otherwise."""
    if not gpu:
        return np
    import cupy

    return cupy


def gpu_count() -> int:
    """Return how many GPUs this process can use. Without CuPy or a driver, that is 0."""
    try:
        return namespace(gpu=True).cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError):  # CuPy imports without a driver, and then raises here.
        return 0


def namespace_of(*arrays: object) -> Any:
    """Return the module `cupy` if any of the arrays is on a GPU, and `numpy` otherwise."""
    return namespace(any(map(on_gpu, arrays)))


def synchronize(gpu: bool) -> None:
    """Wait for queued kernels: Dask may send a result at once, and knows nothing of CUDA streams."""
    if gpu:
        namespace(gpu).cuda.get_current_stream().synchronize()


def aligned_empty(shape: Sequence[int], dtype: DType, gpu: bool = False) -> Array:
    """Return an uninitialised array that starts on a cache line.

    NumPy's own large arrays start 16 bytes into a line, so each wide vector would touch two lines.
    """
    if gpu:
        return namespace(gpu).empty(shape, dtype)
    size = math.prod(shape)
    padding = CACHE_LINE // dtype.itemsize
    memory = blocks_in_use.get().empty(size + padding, dtype)
    start = -address(memory) % CACHE_LINE // dtype.itemsize
    return memory[start : start + size].reshape(shape)


def address(array: Array) -> int:
    """Return the address of the array's first element."""
    if isinstance(array, np.ndarray):
        # This is C's PyArray_DATA, which NumPy's ABI keeps stable. `array.ctypes` takes longer than a small kernel.
        return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value
    return array.data.ptr


def permute(array: Array, axes: Axes) -> Array:
    """Return a view with these axes of the array, where None adds a new axis. Any axis left out must have extent 1."""
    dropping, order, adding = _plan_permutation(axes, array.ndim)
    if dropping:
        array = array[dropping]
    array = array.transpose(order)
    return array[adding] if adding else array


@lru_cache(maxsize=4096)
def _plan_permutation(axes: Axes, ndim: int) -> tuple[tuple[Any, ...], tuple[int, ...], tuple[Any, ...]]:
    """Return the key that drops axes, the order of the others, and the key that adds axes. A needless key is empty."""
    kept = [axis for axis in axes if axis is not None]
    dropping: tuple[Any, ...] = ()
    if len(kept) < ndim:
        dropping = (*(slice(None) if axis in kept else 0 for axis in range(ndim)), ...)
    adding: tuple[Any, ...] = ()
    if len(kept) < len(axes):
        adding = tuple(None if axis is None else slice(None) for axis in axes)
    return dropping, tuple(sorted(kept).index(axis) for axis in kept), adding


def allocation_of(array: Array) -> tuple[int, int]:
    """Return the identity and the bytes of the block of memory that the array keeps alive."""
    if on_gpu(array):
        return array.data.mem.ptr, array.data.mem.size
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array), array.nbytes
