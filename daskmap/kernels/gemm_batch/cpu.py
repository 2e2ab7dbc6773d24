"""Small products on a CPU: tiles in groups of equal work, which threads claim as they come free."""

import ctypes
import time

import numpy as np

from daskmap.kernels.arrays import address
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import load, processor
from daskmap.kernels.gemm_batch import microkernels
from daskmap.kernels.gemm_batch.arguments import Located, Scaling, operand_slots
from daskmap.kernels.gemm_batch.shapes import Pairs, work
from daskmap.kernels.gemm_batch.tiling import LEFT, PRODUCT, SHAPES, TOP, Schedule, cover
from daskmap.kernels.threads import ask_for_help, most_threads
from daskmap.program.items import Ints, equal_cuts, running_total
from daskmap.program.op import Array, DType

_GROUP_WORK = 1 << 16
_MOST_GROUPS = 1024
_GROUPS_A_THREAD = 8
"""That repay waking it."""
_PATIENCE = 1 << 17
"""How often the caller looks whether the others have finished, before it sleeps."""

_Counters = ctypes.c_int64 * 2


def suits_blas(m: Ints, n: Ints, k: Ints, dtype: DType) -> Array:
    """A product that repays BLAS's packing."""
    if dtype.kind == "c":
        return (np.minimum(m, n) >= 16) & (m * 1.0 * n * k >= 1 << 20)
    return (np.minimum(m, n) >= 256) & (k >= 256)


def schedule(pairs: Pairs, products: Ints) -> Schedule:
    m, n, k = pairs.m[products], pairs.n[products], pairs.k[products]
    tiles = cover(products, m, n, np.full(len(products), microkernels.TILE))
    if len(tiles) > len(products):
        own, (rows, columns) = tiles[:, PRODUCT], SHAPES[microkernels.TILE]
        m, n = np.minimum(pairs.m[own] - tiles[:, TOP], rows), np.minimum(pairs.n[own] - tiles[:, LEFT], columns)
        k = pairs.k[own]
    totals = running_total(work(m, n, k))
    groups = min(int(totals[-1] // _GROUP_WORK) + 1, _MOST_GROUPS)
    return Schedule(tiles, equal_cuts(totals, np.arange(groups + 1), groups).astype(np.int32))


class Kernel:
    def __init__(self, pairs: Pairs, products: Ints, dtype: DType) -> None:
        """For those of the pairs that `products` numbers."""
        self.schedule = schedule(pairs, products)
        self._function = load(microkernels.source(dtype, target := processor()), target)
        self._tables = self.schedule.starts, self.schedule.tiles, pairs.descriptors(dtype.itemsize)
        self._groups = self.schedule.groups
        self._slots = slots([self._groups, *map(address, self._tables), *pairs.transposes])

    def __call__(self, a: Located, b: Located, scaling: Scaling, out: Array) -> None:
        given, counters = self._slots + operand_slots(a, b, scaling, out), _Counters()
        if self._groups >= 2 * _GROUPS_A_THREAD and (threads := most_threads()) > 1:
            theirs, alive = slots([0, ctypes.addressof(counters)]) + given, (counters, a, b, scaling, out)
            ask_for_help(lambda: (self._function(theirs), alive), min(threads, self._groups // _GROUPS_A_THREAD) - 1)
        self._function(ours := slots([_PATIENCE, ctypes.addressof(counters)]) + given)
        while counters[1] < self._groups:
            time.sleep(1e-5)
            self._function(ours)
