"""Runs on a worker when a client first meets it: readies the worker, and describes it."""

import os
import socket
import sys
from dataclasses import dataclass

import psutil
from distributed import Worker, WorkerPlugin

from daskmap.kernels.arrays import gpu_count, namespace
from daskmap.kernels.codegen.cpu import short_of_memory
from daskmap.kernels.threads import blas
from daskmap.runtime.budgets import has_room_for_llvm
from daskmap.runtime.hardware import Gpu, own_gpu
from daskmap.runtime.housekeeping import Pruner


class NodeLabels(WorkerPlugin):
    """Makes the workers of one host count as separate nodes. It outlives a worker's restart."""

    name = "daskmap-nodes"

    def __init__(self, labels: dict[object, str]) -> None:
        self.labels = labels


@dataclass(frozen=True, slots=True)
class Description:
    name: str
    node: str
    host: str
    cores: tuple[int, ...]
    threads: int
    """As many as the worker was set up to use, by Dask's setting or BLAS's."""
    host_memory: int | None
    is_dask_cuda: bool
    gpu: Gpu | None
    gpu_limit: int | None
    """The least of the limits that Dask-CUDA was given for the GPU's memory."""


def enlist(dask_worker: Worker) -> Description:
    # Were it registered through the scheduler, a worker without daskmap could no longer join the cluster.
    dask_worker.plugins.setdefault(Pruner.name, Pruner(dask_worker))
    description = describe(dask_worker)
    if description.host_memory and not has_room_for_llvm(description.host_memory):
        short_of_memory.set()
    if description.gpu and has_rmm_pool():
        from rmm.allocators.cupy import rmm_cupy_allocator

        # `dask cuda worker --rmm-pool-size` alone leaves CuPy just the memory that the pool has not taken.
        namespace(gpu=True).cuda.set_allocator(rmm_cupy_allocator)
    return description


def describe(worker: Worker) -> Description:
    host = socket.gethostname()
    labels = getattr(worker.plugins.get(NodeLabels.name), "labels", {})
    node = labels.get(worker.name) or os.environ.get("DASKMAP_NODE") or os.environ.get("SLURMD_NODENAME") or host
    process = psutil.Process()
    cores = tuple(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(os.cpu_count() or 1))
    threads = max([worker.state.nthreads, *(library["num_threads"] for library in blas().info())])
    is_dask_cuda = any(preload.name == "dask_cuda.initialize" for preload in worker.preloads)
    gpu = own_gpu() if is_dask_cuda and gpu_count() else None
    memory = worker.memory_manager.memory_limit
    return Description(str(worker.name), node, host, cores, threads, memory, is_dask_cuda, gpu, _gpu_limit(worker))


def has_rmm_pool() -> bool:
    """Or any other of RMM's resources in place of plain `cudaMalloc`."""
    rmm = sys.modules.get("rmm")
    return rmm is not None and type(rmm.mr.get_current_device_resource()) is not rmm.mr.CudaMemoryResource


def _gpu_limit(worker: Worker) -> int | None:
    spills_at = getattr(getattr(worker.data, "device_buffer", None), "n", None)
    pools = (getattr(plugin, "maximum_pool_size", None) for plugin in worker.plugins.values())
    return min((limit for limit in (spills_at, *pools) if isinstance(limit, int) and limit), default=None)
