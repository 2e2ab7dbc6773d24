"""The few places where NumPy and CuPy arrays differ."""

import sys
from typing import Any

import numpy as np

from daskmap.program.access import Axes
from daskmap.program.op import Array


def on_gpu(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def namespace(gpu: bool) -> Any:
    if not gpu:
        return np
    import cupy

    return cupy


def has_gpu() -> bool:
    try:
        return namespace(gpu=True).cuda.is_available()
    except (ImportError, RuntimeError):  # CuPy imports without a driver, and may then raise here.
        return False


def namespace_of(*arrays: object) -> Any:
    return namespace(any(map(on_gpu, arrays)))


def moved(array: Array, gpu: bool) -> Array:
    """The array, in the GPU's memory or the host's."""
    if on_gpu(array) and not gpu:
        return array.get(order="A")
    return namespace(gpu).asarray(array)


def finish_work(gpu: bool) -> None:
    """Wait for queued kernels: Dask may send a result at once, and knows nothing of CUDA streams."""
    if gpu:
        namespace(gpu).cuda.get_current_stream().synchronize()


def arranged(array: Array, axes: Axes) -> Array:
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
