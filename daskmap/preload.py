"""`dask cuda worker --preload daskmap.preload` gives each worker an RMM pool that suits its own GPU.

Dask's setting `daskmap.rmm-pool-size` is the size with which it starts, as a share of the GPU or in bytes.

Dask-CUDA's own `--rmm-pool-size 0.8` works too, but its fraction refers to the host's first GPU.
"""

from typing import Any

import dask.config

from daskmap.runtime.cluster.workers.pool import RmmPool

__all__ = ["dask_setup"]


def dask_setup(worker: Any) -> None:
    """Give the worker its pool. Dask calls this as each worker starts."""
    pool = RmmPool(initial=dask.config.get("daskmap.rmm-pool-size", None))
    worker.plugins[RmmPool.name] = pool
    pool.setup(worker)
