"""Runs on a worker when a client first meets it: readies the worker, and describes it."""

import os
import socket
from dataclasses import dataclass
from typing import Any

import psutil
from distributed import Worker, WorkerPlugin

from daskmap.kernels.arrays import gpu_count
from daskmap.kernels.codegen.cpu import short_of_memory
from daskmap.kernels.recycling import keep_small_blocks
from daskmap.kernels.threads import blas
from daskmap.runtime.cluster import dask_internals
from daskmap.runtime.cluster.serialize import keep_bfloat16_in_messages
from daskmap.runtime.cluster.status import OFF_GPU_METRIC
from daskmap.runtime.cluster.workers.budgets import can_load_llvm
from daskmap.runtime.cluster.workers.hardware import GpuInfo, Links, current_gpu, links_open_to_ucx
from daskmap.runtime.cluster.workers.plugin import DaskmapWorkerPlugin
from daskmap.runtime.cluster.workers.pool import has_rmm_pool, is_dask_cuda, point_cupy_at_pool, usable_pool_bytes


class NodeLabels(WorkerPlugin):
    """Makes the workers of one host count as separate nodes. It outlives a worker's restart."""

    name = "daskmap-nodes"

    def __init__(self, labels: dict[object, str]) -> None:
        self.labels = labels


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """What a worker reports of itself: where it is, and its cores, memory and GPU."""

    name: str
    node: str
    host: str
    cores: tuple[int, ...]
    threads: int
    """How many threads the worker was set up to use, by Dask's setting or by BLAS's."""
    host_memory: int | None
    is_dask_cuda: bool
    gpu: GpuInfo | None
    gpu_limit: int | None
    """The least of the limits that the worker was given for the GPU's memory."""
    ucx_links: Links | None = None
    """The links that it can use, if it is a GPU worker that speaks UCX."""


async def setup_worker(dask_worker: Worker) -> WorkerInfo:
    """Ready the worker for daskmap's tasks, and return its description. Dask passes the worker by this name."""
    dask_internals.check_worker(dask_worker)
    if DaskmapWorkerPlugin.name not in dask_worker.plugins:
        await dask_internals.add_plugin(dask_worker, DaskmapWorkerPlugin())
    if "MALLOC_TRIM_THRESHOLD_" in os.environ:  # A nanny sets it, which stops `malloc` from adapting.
        keep_small_blocks()
    info = describe_worker(dask_worker)
    if info.host_memory and not can_load_llvm(info.host_memory):
        short_of_memory.set()
    if info.gpu:
        keep_bfloat16_in_messages()
        if has_rmm_pool():
            point_cupy_at_pool()
        if hasattr(dask_worker.data, "device_keys"):
            dask_worker.metrics[OFF_GPU_METRIC] = _bytes_off_gpu
    return info


def describe_worker(worker: Worker) -> WorkerInfo:
    """Return the worker's description, without changing anything on it."""
    host = socket.gethostname()
    labels = getattr(worker.plugins.get(NodeLabels.name), "labels", {})
    node = labels.get(worker.name) or os.environ.get("DASKMAP_NODE") or os.environ.get("SLURMD_NODENAME") or host
    threads = max([worker.state.nthreads, *(library["num_threads"] for library in blas().info())])
    gpu = current_gpu() if is_dask_cuda(worker) and gpu_count() else None
    return WorkerInfo(
        name=str(worker.name),
        node=node,
        host=host,
        cores=_usable_cores(),
        threads=threads,
        host_memory=worker.memory_manager.memory_limit,
        is_dask_cuda=is_dask_cuda(worker),
        gpu=gpu,
        gpu_limit=_gpu_limit(worker),
        ucx_links=links_open_to_ucx() if gpu and worker.address.startswith("ucx") else None,
    )


def _usable_cores() -> tuple[int, ...]:
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        return tuple(process.cpu_affinity())
    return tuple(range(os.cpu_count() or 1))


def _gpu_limit(worker: Worker) -> int | None:
    spills_at = getattr(getattr(worker.data, "device_buffer", None), "n", None)
    return min((limit for limit in (spills_at, usable_pool_bytes(worker)) if limit), default=None)


def _bytes_off_gpu(worker: Any) -> int:
    """Return the bytes of results that Dask-CUDA holds on the host or on disk. Dask counts them as on the GPU."""
    data = worker.data

    def is_off_gpu(key: Any) -> bool:
        return key not in data.device and key not in data.others

    tasks = worker.state.tasks.items()
    return sum(task.nbytes or 0 for key, task in tasks if task.state == "memory" and is_off_gpu(key))
