"""Runs small products on a CPU. Their tiles form groups of equal work, which threads claim as they come free."""

import ctypes
import time

import numpy as np

from daskmap.kernels.arrays import address
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import load, processor
from daskmap.kernels.gemm_batch import microkernels
from daskmap.kernels.gemm_batch.arguments import Locations, Scaling, operand_slots
from daskmap.kernels.gemm_batch.shapes import Pairs, estimate_work
from daskmap.kernels.gemm_batch.tiling import LEFT, PRODUCT, SHAPES, TOP, TileSchedule, cover
from daskmap.kernels.threads import max_threads, run_in_background
from daskmap.program.items import Ints, equal_cuts, running_total
from daskmap.program.op import Array, DType

_GROUP_WORK = 1 << 16
"""About how many multiply-adds make one group."""
_MAX_GROUPS = 1024
_GROUPS_PER_THREAD = 8
"""The fewest groups that repay waking a thread."""
_SPINS = 1 << 17
"""How many times the calling thread checks whether the others have finished, before it sleeps."""
_SLEEP_SECONDS = 1e-5

_Counters = ctypes.c_int64 * 2
"""How many groups the threads have claimed, and how many they have finished."""
_FINISHED = 1


def is_large(m: Ints, n: Ints, k: Ints, dtype: DType) -> Array:
    """Return, for each product, whether it is large enough to repay BLAS's packing."""
    if dtype.kind == "c":
        return (np.minimum(m, n) >= 16) & (m * 1.0 * n * k >= 1 << 20)
    return (np.minimum(m, n) >= 256) & (k >= 256)


def schedule(pairs: Pairs, products: Ints) -> TileSchedule:
    """Cut the pairs whose numbers are `products` into tiles, and those into groups of equal work."""
    m = pairs.m[products]
    n = pairs.n[products]
    k = pairs.k[products]
    tiles = cover(products, m, n, np.full(len(products), microkernels.TILE_SHAPE))
    if len(tiles) > len(products):  # The tiles are not the whole products, so their extents differ.
        shape = SHAPES[microkernels.TILE_SHAPE]
        product_of_tile = tiles[:, PRODUCT]
        m = np.minimum(pairs.m[product_of_tile] - tiles[:, TOP], shape.rows)
        n = np.minimum(pairs.n[product_of_tile] - tiles[:, LEFT], shape.columns)
        k = pairs.k[product_of_tile]
    totals = running_total(estimate_work(m, n, k))
    groups = min(int(totals[-1] // _GROUP_WORK) + 1, _MAX_GROUPS)
    starts = equal_cuts(totals, np.arange(groups + 1), groups)
    return TileSchedule(tiles, starts.astype(np.int32))


class CpuKernel:
    """Multiplies the pairs whose numbers are `products`, on as many threads as repay waking."""

    def __init__(self, pairs: Pairs, products: Ints, dtype: DType) -> None:
        self.schedule = schedule(pairs, products)
        target = processor()
        self._function = load(microkernels.source(dtype, target), target)
        self._tables = self.schedule.starts, self.schedule.tiles, pairs.descriptors(dtype.itemsize)
        self._groups = self.schedule.groups
        self._slots = slots([self._groups, *map(address, self._tables), *pairs.transposes])

    def __call__(self, a: Locations, b: Locations, scaling: Scaling, out: Array) -> None:
        common_slots = self._slots + operand_slots(a, b, scaling, out)
        counters = _Counters()
        threads = max_threads() if self._groups >= 2 * _GROUPS_PER_THREAD else 1
        if threads > 1:
            helper_slots = slots([0, ctypes.addressof(counters)]) + common_slots
            helpers = min(threads, self._groups // _GROUPS_PER_THREAD) - 1
            # A helper may start after this call has returned, so it holds on to all that its slots point to.
            keep_alive = counters, a, b, scaling, out
            run_in_background(lambda: (self._function(helper_slots), keep_alive), helpers)
        caller_slots = slots([_SPINS, ctypes.addressof(counters)]) + common_slots
        self._function(caller_slots)
        while counters[_FINISHED] < self._groups:
            time.sleep(_SLEEP_SECONDS)
            self._function(caller_slots)
