"""Starts a cluster on this host."""

import contextlib
import importlib.util
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from daskmap.kernels.arrays import namespace
from daskmap.runtime.discovery import NodeLabels


def gpu_count() -> int:
    """GPUs that Dask-CUDA workers could use."""
    if not all(importlib.util.find_spec(name) for name in ("cupy", "dask_cuda")):
        return 0
    cuda = namespace(gpu=True).cuda
    return cuda.runtime.getDeviceCount() if cuda.is_available() else 0


def default_devices() -> int:
    return gpu_count() or min(CPU_COUNT, max(2, CPU_COUNT // 8))


@contextlib.contextmanager
def start_cluster(node_sizes: Sequence[int], memory_limit: int | None, options: dict[str, Any]) -> Iterator[Client]:
    workers = sum(node_sizes)
    settings = {
        "n_workers": workers,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.ERROR,
    }
    if gpus := gpu_count():
        from dask_cuda import LocalCUDACluster as Cluster

        if workers > gpus:
            raise ValueError(f"{workers} devices were asked for, but this host has {gpus} GPUs")
        settings["memory_limit"] = memory_limit or "auto"
    else:
        from distributed.system import MEMORY_LIMIT

        Cluster = LocalCluster
        settings["memory_limit"] = memory_limit or MEMORY_LIMIT // workers
        settings["threads_per_worker"] = max(CPU_COUNT // workers, 1)
    with Cluster(**settings | options) as cluster, Client(cluster, direct_to_workers=True) as client:
        nodes = [f"node{node}" for node, size in enumerate(node_sizes) for _ in range(size)]
        names = [worker.name for worker in cluster.workers.values()]
        client.register_plugin(
            NodeLabels(dict(zip(sorted(names, key=lambda n: (len(str(n)), str(n))), nodes, strict=True)))
        )
        yield client
