"""Small products on a GPU, in one launch: the tiling engine, then the batching engine."""

from collections.abc import Callable
from functools import cache

import numpy as np

from daskmap.kernels.arrays import address, namespace
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cuda import Launch
from daskmap.kernels.gemm_batch import persistent
from daskmap.kernels.gemm_batch.arguments import Located, Scaling, operand_slots
from daskmap.kernels.gemm_batch.selection import Choices, selector
from daskmap.kernels.gemm_batch.shapes import Pairs
from daskmap.kernels.gemm_batch.tiling import SHAPE, THREAD_COUNTS, Schedule, cover, grown
from daskmap.kernels.transfer import to_device
from daskmap.program.items import Ints
from daskmap.program.op import Array, DType

_BUSY = 0.4
"""Of the threads that a GPU can hold. On a V100 that is the paper's threshold of 65,536."""


def suits_blas(m: Ints, n: Ints, k: Ints, dtype: DType) -> Array:
    """A product that fills the GPU by itself, or whose sums are too long for one block."""
    return (m * 1.0 * n * k >= 1 << 29) | (k >= 1 << 14)


@cache
def _enough_threads(device: int) -> float:
    properties = namespace(gpu=True).cuda.Device(device).attributes
    return _BUSY * properties["MultiProcessorCount"] * properties["MaxThreadsPerMultiProcessor"]


def schedule(pairs: Pairs, products: Ints, dtype: DType, enough: float, given: Choices | None) -> tuple[Schedule, int]:
    """For a GPU that `enough` threads keep busy. Also gives the threads of each block."""
    m, n, k = pairs.m[products], pairs.n[products], pairs.k[products]
    given = given or selector()(m, n, k)
    # Fewer threads each have more independent sums, and suit a batch that has tiles to spare.
    for threads in [given.threads] if given.threads else THREAD_COUNTS:
        allowed = persistent.shapes_for(dtype, threads)[: given.largest_shape and given.largest_shape + 1]
        shapes, has_enough = grown(m, n, allowed, enough / threads)
        if has_enough:
            break
    if given.shape is not None:
        shapes[:] = given.shape
    # The longest tiles start first, so that the launch ends evenly.
    order = np.argsort(-(k + 16 << shapes), kind="stable")
    tiles = cover(products[order], m[order], n[order], shapes[order])
    return given.heuristic(tiles, pairs.k, max(int(enough) // threads, 1)), threads


class Kernel:
    def __init__(self, pairs: Pairs, products: Ints, dtype: DType, given: Choices | None = None) -> None:
        """For those of the pairs that `products` numbers."""
        enough = _enough_threads(namespace(gpu=True).cuda.Device().id)
        self.schedule, threads = schedule(pairs, products, dtype, enough, given)
        shapes = tuple(range(self.schedule.tiles[:, SHAPE].max() + 1))
        source = persistent.source(dtype, threads, shapes, pairs.transposes)
        self._launch = Launch(source, (self.schedule.groups,), threads)
        tables = self.schedule.starts, self.schedule.tiles, pairs.descriptors(dtype.itemsize)
        self._tables = [to_device(each, gpu=True) for each in tables]
        self._slots = slots(map(address, self._tables))

    def __call__(self, a: Located, b: Located, scaling: Scaling, out: Array) -> None:
        self.bound(a, b, scaling, out)()

    def bound(self, a: Located, b: Located, scaling: Scaling, out: Array) -> Callable[[], None]:
        """The launch for these arrays, which it does not keep alive."""
        return self._launch.bound(self._slots + operand_slots(a, b, scaling, out))
