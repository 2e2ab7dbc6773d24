"""The RMM pool of a GPU worker, sized on the worker itself.

Dask-CUDA reads a fraction as a share of the host's first physical GPU, which is wrong for a MIG slice and on a host
whose GPUs differ.
"""

import sys
from dataclasses import dataclass
from typing import Any

from dask.utils import parse_bytes
from distributed import Worker, WorkerPlugin

from daskmap.errors import DaskmapError
from daskmap.formatting import format_bytes
from daskmap.kernels.arrays import gpu_count, namespace
from daskmap.runtime.cluster.workers.budgets import GPU_SHARE, POOL_SHARE

Size = float | str
"""A share of the GPU up to 1, and otherwise bytes, as in Dask-CUDA's options."""

_CONTEXT_BYTES = 512 << 20
"""The memory of a GPU that each process takes for CUDA, cuBLAS and its kernels."""
_ALIGNMENT = 256


@dataclass(eq=False)
class RmmPool(WorkerPlugin):
    """Gives a Dask-CUDA worker an RMM pool, unless it has one.

    By default the pool takes all that it may at once: one that has grown cannot join its blocks for a large tile.
    """

    initial: Size | None = None
    maximum: Size | None = None
    spills_at: Size | None = None
    """Dask-CUDA's `device_memory_limit`, if the user gave one. Plans stay below it, so the pool can be smaller."""
    sharers: int = 1
    """How many workers share the GPU."""

    name = "daskmap-pool"

    def setup(self, worker: Worker) -> None:
        if not is_dask_cuda(worker) or not gpu_count() or has_rmm_pool():
            return
        import rmm

        free, total = namespace(gpu=True).cuda.Device().mem_info
        initial, self.maximum_pool_size = self.sizes(free, total)
        rmm.reinitialize(pool_allocator=True, initial_pool_size=initial, maximum_pool_size=self.maximum_pool_size)
        point_cupy_at_pool()

    def sizes(self, free: int, total: int) -> tuple[int, int]:
        """Return the pool's initial and largest size, on a GPU with so many bytes free and in all."""
        other_contexts = (self.sharers - 1) * min(_CONTEXT_BYTES, total // 64)
        share = (POOL_SHARE * total - other_contexts) / self.sharers
        share = min(share, free - min(_CONTEXT_BYTES, free // 8))
        if self.spills_at:
            share = min(share, _to_bytes(self.spills_at, total) * POOL_SHARE / GPU_SHARE)
        asked = _to_bytes(self.initial, total) if self.initial else 0
        maximum = _to_bytes(self.maximum, total) if self.maximum else max(share, asked)
        initial = min(asked or share, maximum)
        if initial > free:
            raise DaskmapError(
                f"RMM's pool was to take {format_bytes(initial)}, and the GPU has {format_bytes(free)} free. "
                "Ask for a smaller pool."
            )
        return int(initial) // _ALIGNMENT * _ALIGNMENT, int(maximum) // _ALIGNMENT * _ALIGNMENT


def _to_bytes(size: Size, total: int) -> float:
    try:
        number = float(size)
    except ValueError:
        return parse_bytes(size)
    return number * total if number <= 1 else number


def is_dask_cuda(worker: Worker) -> bool:
    """Return whether Dask-CUDA started this worker."""
    return any(preload.name == "dask_cuda.initialize" for preload in worker.preloads)


def has_rmm_pool() -> bool:
    """Return whether RMM allocates from a pool, or from any other resource than plain `cudaMalloc`."""
    rmm = sys.modules.get("rmm")
    return rmm is not None and type(rmm.mr.get_current_device_resource()) is not rmm.mr.CudaMemoryResource


def point_cupy_at_pool() -> None:
    """Make CuPy allocate through RMM. Otherwise it would have just the memory that the pool has not taken."""
    from rmm.allocators.cupy import rmm_cupy_allocator

    namespace(gpu=True).cuda.set_allocator(rmm_cupy_allocator)


def usable_pool_bytes(worker: Worker) -> int | None:
    """Return what plans may take of the worker's pool, or None if the pool can grow without limit.

    The rest of the pool is slack, since free blocks come in pieces.
    """
    sizes: list[Any] = [getattr(plugin, "maximum_pool_size", None) for plugin in worker.plugins.values()]
    largest = min((size for size in sizes if isinstance(size, int) and size), default=None)
    return largest and int(largest * GPU_SHARE / POOL_SHARE)
