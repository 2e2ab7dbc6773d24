"""Transforms a tile on a CPU, one block at a time.

A transform along an outer axis takes its points from far apart. If that distance is a power of two, as it mostly is,
they all fall into the same few sets of the cache. So each block is copied to a small buffer with padded rows,
transformed there in place, and copied to the result. The tile then crosses the memory bus once in each pass.
"""

import math
from collections.abc import Iterator

import numpy as np

from daskmap.kernels.arrays import CACHE_LINE, aligned_empty
from daskmap.kernels.fft.transform import Transform
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.kernels.transpose import copy
from daskmap.program.box import Shape, blocks, grow_block, shape_of, slices_of, whole
from daskmap.program.op import Array, DType

_BLOCK_BYTES = 1 << 19
_MAX_PASS_BYTES = 1 << 20
"""Several axes are transformed in one pass if all their points take no more than this."""
_MIN_ROW_BYTES = 2 * CACHE_LINE
_CRITICAL_STRIDE = 8 * CACHE_LINE
"""Rows whose length is a multiple of this are padded."""


def transform_tile(transform: Transform, tile: Array, may_overwrite: bool) -> Array:
    """Return the transform of a tile that is not empty."""
    itemsize = transform.result_dtype(tile.dtype).itemsize
    if math.prod(transform.result_shape(tile.shape)) * itemsize <= _BLOCK_BYTES:
        return _call_scipy(transform, tile.astype(transform.operand_dtype(tile.dtype), order="C"))
    result = tile
    is_writable = may_overwrite and tile.strides[-1] == tile.itemsize
    for each in _passes(transform, itemsize):
        shape = each.result_shape(result.shape)
        dtype = each.result_dtype(result.dtype)
        is_in_place = is_writable and (shape, dtype) == (result.shape, result.dtype)
        target = result if is_in_place else aligned_empty(shape, dtype)
        _transform_in_blocks(each, result, target)
        result = target
        is_writable = True
    return result


def _passes(transform: Transform, itemsize: int) -> Iterator[Transform]:
    """Divide the transform into those of as many axes as fit in the cache together."""
    axes: list[int] = []
    for axis in transform.axis_order():
        if axes and transform.along([*axes, axis]).points * itemsize > _MAX_PASS_BYTES:
            yield transform.along(axes)
            axes = []
        axes.append(axis)
    yield transform.along(axes)


def _transform_in_blocks(transform: Transform, source: Array, target: Array) -> None:
    """Write the transform of the source to the target, which may be the same array."""
    least = [extent if axis in transform.axes else 1 for axis, extent in enumerate(target.shape)]
    least[-1] = max(least[-1], min(_MIN_ROW_BYTES // target.itemsize, target.shape[-1]))
    grown = grow_block(tuple(least), target.shape, _BLOCK_BYTES // target.itemsize)
    # Along a transformed axis, a block has all of the source, which may be longer or shorter than the target.
    limits = [extent if axis in transform.axes else grown[axis] for axis, extent in enumerate(source.shape)]
    block_shape = tuple(map(min, limits, source.shape))
    boxes = list(blocks(whole(source.shape), block_shape))
    threads = threads_for(target.size)
    threads_per_block = max(threads // len(boxes), 1)

    def transform_blocks(part: slice) -> None:
        buffer = _padded_buffer(block_shape, transform.operand_dtype(source.dtype))
        for box in boxes[part]:
            key = tuple(slice(None) if axis in transform.axes else each for axis, each in enumerate(slices_of(box)))
            block = buffer[slices_of(whole(shape_of(box)))]
            copy(source[key], block)
            copy(_call_scipy(transform, block, threads_per_block), target[key])

    parallel_for(transform_blocks, len(boxes), threads)


def _padded_buffer(shape: Shape, dtype: DType) -> Array:
    *outer, row = shape
    padding = CACHE_LINE // dtype.itemsize if row * dtype.itemsize % _CRITICAL_STRIDE == 0 else 0
    return aligned_empty((*outer, row + padding), dtype)[..., :row]


def _call_scipy(transform: Transform, block: np.ndarray, threads: int = 1) -> Array:
    """Return the transform of a block, which it may overwrite."""
    import scipy.fft

    function = getattr(scipy.fft, transform.kind.value)
    return function(block, transform.lengths, transform.axes, transform.norm, overwrite_x=True, workers=threads)
