"""Copies between the host and a GPU, in slabs through one pinned buffer.

A GPU can only copy from and to pinned memory. CuPy would pin a block for the whole array, rounded up to a power of
two, and keep it for good. Here the buffer has two slabs, so that the host works on one while the other is on the bus.
"""

import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from daskmap.kernels.arrays import namespace, on_gpu
from daskmap.kernels.threads import parallel_for, slice_along, threads_for
from daskmap.program.box import Slices, blocks, grow_block, slices_of, whole
from daskmap.program.op import Array

SLAB_BYTES = 16 << 20
PINNED_BYTES = 2 * SLAB_BYTES
"""This process pins no other memory."""
_BYTES_PER_ELEMENT_OF_WORK = 16
"""In choosing a number of threads, copying this many bytes counts as computing one element."""

_lock = threading.Lock()


def to_device(array: Array, gpu: bool) -> Array:
    """Return the array in the GPU's memory or the host's. A copy is complete on return, so any stream may read it."""
    if on_gpu(array) == gpu or (gpu and hasattr(array, "__cuda_array_interface__")):
        return namespace(gpu).asarray(array)
    if gpu:
        array = np.asarray(array)
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return to_device(array.T, gpu).T
    target = namespace(gpu).empty(array.shape, array.dtype.type)
    if target.size:
        transfer = _upload if gpu else _download
        with _lock:
            transfer(array, target)
    return target


@cache
def _pinned_buffer() -> Array:
    """Return the pinned buffer, with a row for each of its two slabs."""
    memory = namespace(gpu=True).cuda.alloc_pinned_memory(PINNED_BYTES)
    return np.frombuffer(memory, np.uint8, PINNED_BYTES).reshape(2, SLAB_BYTES)


def _slabs(array: Array) -> Iterator[Slices]:
    """Cut an array into parts of at most `SLAB_BYTES`, each of which is contiguous if the array is in C order."""
    if array.nbytes <= SLAB_BYTES:
        return iter([()])
    shape = grow_block((1,) * array.ndim, array.shape, SLAB_BYTES // array.itemsize)
    return map(slices_of, blocks(whole(array.shape), shape))


def _staging_buffer(number: int, like: Array) -> Array:
    """Return pinned memory for the slab of that number. The two halves of the buffer take turns."""
    return _pinned_buffer()[number % 2, : like.nbytes].view(like.dtype).reshape(like.shape)


def _upload(source: Array, target: Array) -> None:
    stream = namespace(gpu=True).cuda.get_current_stream()
    events: list[Any] = []
    try:
        for number, slab in enumerate(_slabs(target)):
            if number >= 2:
                # The slab before last used this half of the buffer, and must have left it.
                events[number - 2].synchronize()
            part = target[(*slab, ...)]
            staged = _staging_buffer(number, part)
            _copy_on_host(source[(*slab, ...)], staged)
            part.set(staged, stream)
            events.append(stream.record())
    finally:
        stream.synchronize()


def _download(source: Array, target: Array) -> None:
    # The latest slab in pinned memory, and its place in the target. It moves there while the next is on the bus.
    arrived: tuple[Array, Array] | None = None
    with source.device:
        stream = namespace(gpu=True).cuda.get_current_stream()
        for number, slab in enumerate(_slabs(target)):
            part = source[(*slab, ...)]
            staged = part.get(stream, out=_staging_buffer(number, part), blocking=False)
            try:
                if arrived:
                    _copy_on_host(*arrived)
            finally:
                stream.synchronize()
            arrived = staged, target[(*slab, ...)]
    assert arrived
    _copy_on_host(*arrived)


def _copy_on_host(source: Array, target: Array) -> None:
    """Copy on several threads, since one thread copies more slowly than the bus does."""
    threads = threads_for(target.nbytes // _BYTES_PER_ELEMENT_OF_WORK)
    if threads == 1:
        target[...] = source
        return
    axis = next(axis for axis, extent in enumerate(target.shape) if extent > 1)

    def copy_part(part: slice) -> None:
        np.copyto(*slice_along([target, source], axis, part))

    parallel_for(copy_part, target.shape[axis], threads)
