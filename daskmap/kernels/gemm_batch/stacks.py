"""`matmul` on stacks of small matrices of one size, where BLAS would spend its time on being called."""

import math
from functools import lru_cache

import numpy as np

from daskmap.kernels.arrays import address, device_of, namespace_of, on_gpu
from daskmap.kernels.codegen.cpu import is_affordable, processor
from daskmap.kernels.gemm_batch import GENERATED, cpu, cuda
from daskmap.kernels.gemm_batch.arguments import Located, Scaling
from daskmap.kernels.gemm_batch.shapes import Pairs, Shapes
from daskmap.kernels.transfer import to_device
from daskmap.program.box import Shape
from daskmap.program.op import Array, DType

_FEWEST_PRODUCTS = 1024
_FEWEST_CALLS = 16
"""Products, and calls of cuBLAS, that repay the descriptors."""
_MOST = 8192
"""Products that one call describes, which keeps the descriptors in the cache."""
_LARGEST = 48**3


def pays(left: Array, right: Array, out: Array) -> bool:
    *loops, m, n = out.shape
    if left.dtype.char not in GENERATED or not all(out.itemsize in each.strides[-2:] for each in (left, right)):
        return False
    if not (min(m, n) > 1 and (volume := m * n * left.shape[-1]) <= _LARGEST):
        return False
    if on_gpu(out):  # cuBLAS takes one loop in a call, and Python walks the others.
        return math.prod(loops) // max(loops, default=1) >= _FEWEST_CALLS
    if math.prod(loops) < _FEWEST_PRODUCTS or not is_affordable():
        return False
    # For AVX-512, OpenBLAS has small kernels of its own that are as fast, unless B is complex or transposed.
    is_plain = out.dtype.kind == "f" and right.strides[-1] == out.itemsize and volume <= 32**3
    return not (is_plain and processor().vector_bytes == 64)


def matmul(left: Array, right: Array, out: Array) -> None:
    """As `pays` allows. `out` is contiguous."""
    loops, xp = out.shape[:-2], namespace_of(out)
    left, right = (xp.broadcast_to(each, loops + each.shape[-2:]) for each in (left, right))
    if math.prod(loops) <= _MOST:
        kernel, places = _plan(left.shape, left.strides, right.shape, right.strides, out.dtype, device_of(out))
        kernel(Located(address(left), places[0], left), Located(address(right), places[1], right), Scaling(), out)
        return
    step = _MOST // math.prod(loops[1:])
    for start in range(0, loops[0], step or 1):
        part = slice(start, start + step) if step else start
        matmul(left[part], right[part], out[part])


@lru_cache(maxsize=4)
def _plan(
    a_shape: Shape, a_strides: Shape, b_shape: Shape, b_strides: Shape, dtype: DType, device: int | None
) -> tuple[cpu.Kernel | cuda.Kernel, list[Array]]:
    count, gpu = math.prod(a_shape[:-2]), device is not None

    def places(strides: Shape) -> Array:
        table = np.tile([0, *strides[-2:]], (count, 1))
        table[:, 0] = np.array(strides[:-2], int) @ np.indices(a_shape[:-2]).reshape(-1, count)
        return to_device(table, gpu)

    a, b = (Shapes.of(np.tile(shape[-2:], (count, 1))) for shape in (a_shape, b_shape))
    return (cuda if gpu else cpu).Kernel(Pairs(a, b), np.arange(count), dtype), [places(a_strides), places(b_strides)]
