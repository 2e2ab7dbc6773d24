"""Runs small products on a GPU in one launch, which the tiling engine and then the batching engine schedule."""

from collections.abc import Callable
from functools import cache

import numpy as np

from daskmap.kernels.arrays import address, namespace
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cuda import Launch
from daskmap.kernels.gemm_batch import persistent
from daskmap.kernels.gemm_batch.arguments import Locations, Scaling, operand_slots
from daskmap.kernels.gemm_batch.selection import Policy, load_selector
from daskmap.kernels.gemm_batch.shapes import Pairs
from daskmap.kernels.gemm_batch.tiling import SHAPE, THREAD_COUNTS, TileSchedule, choose_shapes, cover
from daskmap.kernels.transfer import to_device
from daskmap.program.items import Ints
from daskmap.program.op import Array, DType

_BUSY_OCCUPANCY = 0.4
"""A GPU is busy with this share of the threads that it can hold. On a V100 that is the paper's threshold of 65,536."""
_TILE_OVERHEAD = 16
"""What a tile costs besides its sums, counted in terms of k."""


def is_large(m: Ints, n: Ints, k: Ints, dtype: DType) -> Array:
    """Return, for each product, whether it fills the GPU by itself or has sums that are too long for one block."""
    return (m * 1.0 * n * k >= 1 << 29) | (k >= 1 << 14)


@cache
def _enough_threads(device: int) -> float:
    """Return how many threads keep that GPU busy."""
    properties = namespace(gpu=True).cuda.Device(device).attributes
    return _BUSY_OCCUPANCY * properties["MultiProcessorCount"] * properties["MaxThreadsPerMultiProcessor"]


def schedule(
    pairs: Pairs, products: Ints, dtype: DType, enough_threads: float, policy: Policy | None
) -> tuple[TileSchedule, int]:
    """Return a schedule of the pairs whose numbers are `products`, and the threads of each block.

    It is for a GPU that `enough_threads` keep busy. Without a policy, the selector picks one.
    """
    m = pairs.m[products]
    n = pairs.n[products]
    k = pairs.k[products]
    policy = policy or load_selector()(m, n, k)
    # Fewer threads each have more independent sums, and suit a batch that has tiles to spare.
    for threads in [policy.threads] if policy.threads else THREAD_COUNTS:
        allowed = persistent.shapes_for(dtype, threads)
        if policy.largest_shape is not None:
            allowed = allowed[: policy.largest_shape + 1]
        shapes, has_enough_tiles = choose_shapes(m, n, allowed, min_tiles=enough_threads / threads)
        if has_enough_tiles:
            break
    if policy.shape is not None:
        shapes[:] = policy.shape
    # The longest tiles start first, so that the launch ends evenly. Each shape counts as twice the one before it.
    durations = (k + _TILE_OVERHEAD) << shapes
    order = np.argsort(-durations, kind="stable")
    tiles = cover(products[order], m[order], n[order], shapes[order])
    min_blocks = max(int(enough_threads) // threads, 1)
    return policy.heuristic(tiles, pairs.k, min_blocks), threads


class CudaKernel:
    """Multiplies the pairs whose numbers are `products`, in one launch on the current GPU."""

    def __init__(self, pairs: Pairs, products: Ints, dtype: DType, policy: Policy | None = None) -> None:
        device = namespace(gpu=True).cuda.Device().id
        self.schedule, threads = schedule(pairs, products, dtype, _enough_threads(device), policy)
        shapes = tuple(range(self.schedule.tiles[:, SHAPE].max() + 1))
        source = persistent.source(dtype, threads, shapes, pairs.transposes)
        self._launch = Launch(source, (self.schedule.groups,), threads)
        tables = self.schedule.starts, self.schedule.tiles, pairs.descriptors(dtype.itemsize)
        self._tables = [to_device(table, gpu=True) for table in tables]
        self._slots = slots(map(address, self._tables))

    def __call__(self, a: Locations, b: Locations, scaling: Scaling, out: Array) -> None:
        self.bind(a, b, scaling, out)()

    def bind(self, a: Locations, b: Locations, scaling: Scaling, out: Array) -> Callable[[], None]:
        """Return a function that launches the kernel on these arrays. It does not keep them alive."""
        return self._launch.bind(self._slots + operand_slots(a, b, scaling, out))
