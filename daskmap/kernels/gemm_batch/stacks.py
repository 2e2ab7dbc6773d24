"""Runs `matmul` on stacks of small matrices of one size, where BLAS would spend its time on being called."""

import math
from functools import lru_cache

import numpy as np

from daskmap.kernels.arrays import address, device_of, namespace_of, on_gpu
from daskmap.kernels.codegen.cpu import can_generate, processor
from daskmap.kernels.gemm_batch import KERNEL_DTYPES, BatchKernel, make_kernel
from daskmap.kernels.gemm_batch.arguments import Locations, Scaling
from daskmap.kernels.gemm_batch.shapes import Pairs, Shapes
from daskmap.kernels.transfer import to_device
from daskmap.program.box import Shape
from daskmap.program.op import Array, DType

MIN_PRODUCTS = 1024
"""On a CPU, this many products repay making their descriptors."""
_MIN_CUBLAS_CALLS = 16
"""On a GPU, saving this many calls of cuBLAS repays making the descriptors."""
_MAX_PRODUCTS = 8192
"""The most products that one call describes, which keeps the descriptors in the cache."""
_MAX_VOLUME = 48**3
"""The largest m · n · k of a product that counts as small."""
_MAX_OPENBLAS_VOLUME = 32**3
_AVX512_BYTES = 64


def is_preferred(left: Array, right: Array, out: Array) -> bool:
    """Return whether `matmul` can multiply these stacks, and does so faster than BLAS or cuBLAS."""
    *loops, m, n = out.shape
    if left.dtype.char not in KERNEL_DTYPES:
        return False
    has_contiguous_sides = all(out.itemsize in each.strides[-2:] for each in (left, right))
    volume = m * n * left.shape[-1]
    if not has_contiguous_sides or min(m, n) <= 1 or volume > _MAX_VOLUME:
        return False
    if on_gpu(out):  # cuBLAS takes one loop in a call, and Python walks the others.
        return math.prod(loops) // max(loops, default=1) >= _MIN_CUBLAS_CALLS
    if math.prod(loops) < MIN_PRODUCTS or not can_generate():
        return False
    # For AVX-512, OpenBLAS has small kernels of its own that are as fast, unless B is complex or transposed.
    is_plain = out.dtype.kind == "f" and right.strides[-1] == out.itemsize
    return not (is_plain and volume <= _MAX_OPENBLAS_VOLUME and processor().vector_bytes == _AVX512_BYTES)


def matmul(left: Array, right: Array, out: Array) -> None:
    """Set `out`, which is contiguous, to `left @ right`. The stacks must be such as `is_preferred` accepts."""
    loops = out.shape[:-2]
    xp = namespace_of(out)
    left = xp.broadcast_to(left, loops + left.shape[-2:])
    right = xp.broadcast_to(right, loops + right.shape[-2:])
    if math.prod(loops) <= _MAX_PRODUCTS:
        device = device_of(out)
        kernel, a_places, b_places = _plan(left.shape, left.strides, right.shape, right.strides, out.dtype, device)
        a = Locations(address(left), a_places, left)
        b = Locations(address(right), b_places, right)
        kernel(a, b, Scaling(), out)
        return
    # Take the outermost loop in parts. Where even one step of it is too much, index it away and cut the next.
    step = _MAX_PRODUCTS // math.prod(loops[1:])
    for start in range(0, loops[0], step or 1):
        part = slice(start, start + step) if step else start
        matmul(left[part], right[part], out[part])


@lru_cache(maxsize=4)
def _plan(
    a_shape: Shape, a_strides: Shape, b_shape: Shape, b_strides: Shape, dtype: DType, device: int | None
) -> tuple[BatchKernel, Array, Array]:
    """Return a kernel for two stacks with the same loops, and the `Locations.places` of each."""
    loops = a_shape[:-2]
    count = math.prod(loops)
    gpu = device is not None

    def places_of(strides: Shape) -> Array:
        table = np.tile([0, *strides[-2:]], (count, 1))
        table[:, 0] = np.array(strides[:-2], int) @ np.indices(loops).reshape(-1, count)
        return to_device(table, gpu)

    a = Shapes.of(np.tile(a_shape[-2:], (count, 1)))
    b = Shapes.of(np.tile(b_shape[-2:], (count, 1)))
    kernel = make_kernel(Pairs(a, b), np.arange(count), dtype, gpu)
    return kernel, places_of(a_strides), places_of(b_strides)
