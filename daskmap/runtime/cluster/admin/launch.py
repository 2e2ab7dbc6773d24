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
from daskmap.runtime.cluster.admin.connection import require_ucxx
from daskmap.runtime.cluster.workers import hardware
from daskmap.runtime.cluster.workers.budgets import GPU_SHARE
from daskmap.runtime.cluster.workers.pool import RmmPool
from daskmap.runtime.cluster.workers.setup import NodeLabels
from daskmap.runtime.cluster.workers.ucx import NO_SPIN_ENVIRONMENT

_LOOPBACK = "127.0.0.1"
_SPECIAL_POOL_OPTIONS = ("rmm_managed_memory", "rmm_log_directory", "rmm_track_allocations")

_Started = tuple[LocalCluster, list[WorkerPlugin]]
"""A cluster, and the plugins that its workers need."""

_log = logging.getLogger("daskmap")


def _usable_gpus() -> int:
    """Return how many GPUs Dask-CUDA could start workers on."""
    if not hardware.is_installed("dask_cuda") or not gpu_count():
        return 0
    # CUDA shows a process only one of the MIG slices that are named.
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return max(gpu_count(), sum(name.strip().startswith("MIG-") for name in named))


def default_devices() -> int:
    """Return how many workers to start by default: one for each GPU, or else one for every eight cores.

    Without GPUs it is at least two, if there are two cores.
    """
    return _usable_gpus() or min(CPU_COUNT, max(2, CPU_COUNT // 8))


@contextlib.contextmanager
def start_cluster(node_sizes: Sequence[int], memory_limit: int | None, options: dict[str, Any]) -> Iterator[Client]:
    """Start a worker for each device of these nodes, and yield a client. `options` go to Dask or Dask-CUDA."""
    workers = sum(node_sizes)
    settings = {
        "host": None if options.get("interface") else _LOOPBACK,
        "dashboard_address": f"{_LOOPBACK}:0",
        "silence_logs": logging.ERROR,
        "memory_limit": memory_limit or MEMORY_LIMIT // workers,
    } | options
    if _is_ucx(settings):
        require_ucxx()
        _log.warning("daskmap: UCX listens on every interface, unencrypted. Whoever reaches its ports can run code.")
    start = _start_on_gpus if _usable_gpus() else _start_on_cpus
    with start(workers, settings) as (cluster, plugins), Client(cluster, direct_to_workers=True) as client:
        for plugin in (_label_nodes(cluster, node_sizes), *plugins):
            client.register_plugin(plugin)
        yield client


def _label_nodes(cluster: LocalCluster, node_sizes: Sequence[int]) -> NodeLabels:
    """Return the plugin that deals the workers out to nodes of these sizes, in the order of their names."""
    nodes = [f"node{node}" for node, size in enumerate(node_sizes) for _ in range(size)]
    names = [worker.name for worker in cluster.workers.values()]
    names.sort(key=lambda name: (len(str(name)), str(name)))
    return NodeLabels(dict(zip(names, nodes, strict=True)))


def _is_ucx(settings: dict[str, Any]) -> bool:
    return str(settings.get("protocol")).startswith("ucx")


@contextlib.contextmanager
def _start_on_cpus(workers: int, settings: dict[str, Any]) -> Iterator[_Started]:
    if _is_ucx(settings) and not NO_SPIN_ENVIRONMENT.keys() & os.environ.keys():
        os.environ.update(NO_SPIN_ENVIRONMENT)  # UCXX takes these from nowhere else.
    defaults = {"n_workers": workers, "threads_per_worker": max(CPU_COUNT // workers, 1)}
    with LocalCluster(**defaults | settings) as cluster:
        yield cluster, []


@contextlib.contextmanager
def _start_on_gpus(workers: int, settings: dict[str, Any]) -> Iterator[_Started]:
    from dask_cuda import LocalCUDACluster

    gpus = min(workers, _count_gpus(settings))
    sharers = -(-workers // gpus)
    defaults: dict[str, Any] = {"n_workers": gpus}
    if sharers > 1:
        _log.warning("daskmap: %d workers share %s", workers, format_count(gpus, "GPU"))
        defaults["device_memory_limit"] = GPU_SHARE / sharers
    plugins: list[WorkerPlugin] = []
    if hardware.is_installed("rmm"):
        settings, plugins = _with_pool(settings, sharers)
    if _is_ucx(settings):
        is_on_loopback = settings["host"] == _LOOPBACK
        defaults |= ucx_settings(hardware.links(), shares_gpus=sharers > 1, is_on_loopback=is_on_loopback)
    with LocalCUDACluster(**defaults | settings) as cluster:
        # Dask-CUDA starts at most one worker on each GPU, so the others are copies of those.
        firsts = itertools.cycle(list(cluster.worker_spec.values()))
        cluster.worker_spec |= {f"sharer-{n}": copy.deepcopy(next(firsts)) for n in range(gpus, workers)}
        cluster.sync(cluster._correct_state)
        yield cluster, plugins


def _count_gpus(settings: dict[str, Any]) -> int:
    """Return how many GPUs the settings name, or else how many there are."""
    named = settings.get("CUDA_VISIBLE_DEVICES")
    if not named:
        return _usable_gpus()
    return len(named.split(",") if isinstance(named, str) else named)


def _with_pool(settings: dict[str, Any], sharers: int) -> tuple[dict[str, Any], list[WorkerPlugin]]:
    """Return Dask-CUDA's settings, and the plugin that makes each worker's pool.

    The plugin makes only plain pools. For any other kind, the settings tell Dask-CUDA to make it.
    """
    settings = {"rmm_allocator_external_lib_list": ["cupy"]} | settings
    is_pool_off = "rmm_pool_size" in settings and not settings["rmm_pool_size"]
    if is_pool_off or settings.get("rmm_async"):
        return settings, []
    limit = settings.get("device_memory_limit")
    pool = RmmPool(
        initial=settings.pop("rmm_pool_size", None),
        maximum=settings.pop("rmm_maximum_pool_size", None),
        spills_at=None if limit in ("auto", "default") else limit,
        sharers=sharers,
    )
    if not any(map(settings.get, _SPECIAL_POOL_OPTIONS)):
        return settings, [pool]
    runtime = namespace(gpu=True).cuda.runtime
    smallest = min(runtime.getDeviceProperties(gpu)["totalGlobalMem"] for gpu in range(gpu_count()))
    is_managed = settings.get("rmm_managed_memory")  # Such a pool may outgrow the GPU.
    initial, maximum = pool.sizes(sys.maxsize if is_managed else smallest, smallest)
    maximum_pool_size = None if is_managed and not pool.maximum else maximum
    return settings | {"rmm_pool_size": initial, "rmm_maximum_pool_size": maximum_pool_size}, []


def ucx_settings(links: hardware.Links, shares_gpus: bool, is_on_loopback: bool) -> dict[str, bool]:
    """Return Dask-CUDA's switches for the transports that these links allow.

    Its switch for NVLink turns on CUDA IPC, which also serves PCIe peers and workers that share a GPU. InfiniBand
    needs an active InfiniBand or RoCE port whose device the process may open, and a UCX that is built for it. RDMACM
    also needs the `rdma_cm` device, a UCX with `rdmacm`, and an `interface=` or `host=`. Options override all these.
    """
    return {
        "enable_tcp_over_ucx": True,
        "enable_nvlink": links.has_peers or shares_gpus,
        "enable_infiniband": links.has_verbs,
        "enable_rdmacm": links.has_rdmacm and not is_on_loopback,  # It connects by an RDMA port's own address.
    }
