"""Starts a cluster on this host."""

import contextlib
import copy
import itertools
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, WorkerPlugin
from distributed.system import MEMORY_LIMIT

from daskmap.formatting import format_count
from daskmap.kernels.arrays import gpu_count, namespace
from daskmap.runtime.cluster.admin.connection import need_ucxx
from daskmap.runtime.cluster.workers import hardware
from daskmap.runtime.cluster.workers.budgets import GPU_SHARE
from daskmap.runtime.cluster.workers.pool import RmmPool
from daskmap.runtime.cluster.workers.setup import NodeLabels
from daskmap.runtime.cluster.workers.ucx import WITHOUT_SPINNING

_LOOPBACK = "127.0.0.1"

_Started = tuple[LocalCluster, list[WorkerPlugin]]
"""A cluster, and the plugins that its workers need."""

_log = logging.getLogger("daskmap")


def _usable_gpus() -> int:
    if not hardware.is_installed("dask_cuda") or not gpu_count():
        return 0
    # CUDA shows a process only one of the MIG slices that are named.
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return max(gpu_count(), sum(name.strip().startswith("MIG-") for name in named))


def default_devices() -> int:
    return _usable_gpus() or min(CPU_COUNT, max(2, CPU_COUNT // 8))


@contextlib.contextmanager
def start_cluster(node_sizes: Sequence[int], memory_limit: int | None, options: dict[str, Any]) -> Iterator[Client]:
    workers = sum(node_sizes)
    settings = {
        "host": None if options.get("interface") else _LOOPBACK,
        "dashboard_address": f"{_LOOPBACK}:0",
        "silence_logs": logging.ERROR,
        "memory_limit": memory_limit or MEMORY_LIMIT // workers,
    } | options
    if _is_ucx(settings):
        need_ucxx()
        _log.warning("daskmap: UCX listens on every interface, unencrypted. Whoever reaches its ports can run code.")
    start = _on_gpus if _usable_gpus() else _on_cpus
    with start(workers, settings) as (cluster, plugins), Client(cluster, direct_to_workers=True) as client:
        nodes = [f"node{node}" for node, size in enumerate(node_sizes) for _ in range(size)]
        names = sorted((worker.name for worker in cluster.workers.values()), key=lambda n: (len(str(n)), str(n)))
        for plugin in (NodeLabels(dict(zip(names, nodes, strict=True))), *plugins):
            client.register_plugin(plugin)
        yield client


def _is_ucx(settings: dict[str, Any]) -> bool:
    return str(settings.get("protocol")).startswith("ucx")


@contextlib.contextmanager
def _on_cpus(workers: int, settings: dict[str, Any]) -> Iterator[_Started]:
    if _is_ucx(settings) and not WITHOUT_SPINNING.keys() & os.environ.keys():
        os.environ.update(WITHOUT_SPINNING)  # UCXX takes these from nowhere else.
    defaults = {"n_workers": workers, "threads_per_worker": max(CPU_COUNT // workers, 1)}
    with LocalCluster(**defaults | settings) as cluster:
        yield cluster, []


@contextlib.contextmanager
def _on_gpus(workers: int, settings: dict[str, Any]) -> Iterator[_Started]:
    from dask_cuda import LocalCUDACluster

    named = settings.get("CUDA_VISIBLE_DEVICES")
    gpus = min(workers, len(named.split(",") if isinstance(named, str) else named) if named else _usable_gpus())
    sharers = -(-workers // gpus)
    defaults: dict[str, Any] = {"n_workers": gpus}
    if sharers > 1:
        _log.warning("daskmap: %d workers share %s", workers, format_count(gpus, "GPU"))
        defaults["device_memory_limit"] = GPU_SHARE / sharers
    plugins: list[WorkerPlugin] = []
    if hardware.is_installed("rmm"):
        settings, plugins = _with_pool(settings, sharers)
    if _is_ucx(settings):
        defaults |= ucx_settings(hardware.links(), sharers > 1, is_on_loopback=settings["host"] == _LOOPBACK)
    with LocalCUDACluster(**defaults | settings) as cluster:
        # It starts at most one worker on each GPU.
        firsts = itertools.cycle(list(cluster.worker_spec.values()))
        cluster.worker_spec |= {f"sharer-{n}": copy.deepcopy(next(firsts)) for n in range(gpus, workers)}
        cluster.sync(cluster._correct_state)
        yield cluster, plugins


def _with_pool(settings: dict[str, Any], sharers: int) -> tuple[dict[str, Any], list[WorkerPlugin]]:
    """Dask-CUDA's settings, and the plugin that makes each worker's pool. Dask-CUDA makes any other kind of pool."""
    settings = {"rmm_allocator_external_lib_list": ["cupy"]} | settings
    if settings.get("rmm_async") or ("rmm_pool_size" in settings and not settings["rmm_pool_size"]):
        return settings, []
    spills_at = None if (limit := settings.get("device_memory_limit")) in ("auto", "default") else limit
    pool = RmmPool(settings.pop("rmm_pool_size", None), settings.pop("rmm_maximum_pool_size", None), spills_at, sharers)
    if not any(map(settings.get, ("rmm_managed_memory", "rmm_log_directory", "rmm_track_allocations"))):
        return settings, [pool]
    runtime = namespace(gpu=True).cuda.runtime
    smallest = min(runtime.getDeviceProperties(gpu)["totalGlobalMem"] for gpu in range(gpu_count()))
    is_managed = settings.get("rmm_managed_memory")  # Such a pool may outgrow the GPU.
    initial, maximum = pool.sizes(sys.maxsize if is_managed else smallest, smallest)
    maximum_pool_size = None if is_managed and not pool.maximum else maximum
    return settings | {"rmm_pool_size": initial, "rmm_maximum_pool_size": maximum_pool_size}, []


def ucx_settings(links: hardware.Links, shares_gpus: bool, is_on_loopback: bool) -> dict[str, bool]:
    """Dask-CUDA's switch for NVLink turns on CUDA IPC, which also serves PCIe peers and the sharers of one GPU."""
    return {
        "enable_tcp_over_ucx": True,
        "enable_nvlink": links.has_peers or shares_gpus,
        "enable_infiniband": links.has_verbs,
        "enable_rdmacm": links.has_rdmacm and not is_on_loopback,  # It connects by an RDMA port's own address.
    }
