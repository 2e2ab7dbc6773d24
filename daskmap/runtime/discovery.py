"""Finds a cluster's devices, and groups them into nodes."""

import itertools
import os
import socket
import sys
import weakref
from collections import Counter
from dataclasses import dataclass

import psutil
from distributed import Client, Worker, WorkerPlugin
from distributed.system import MEMORY_LIMIT

from daskmap.errors import DaskmapError, check_limit
from daskmap.kernels.arrays import namespace
from daskmap.runtime.actions import blas
from daskmap.topology import Rates, Topology, cpu_rates

_HOST_SHARE = 0.6
"""Of a worker's memory limit. Above it, Dask starts to spill."""
_GPU_SHARE = 0.8
"""Of a GPU's memory. Above it, Dask-CUDA starts to spill."""


class NodeLabels(WorkerPlugin):
    """Makes the workers of one host count as separate nodes. It outlives a worker's restart."""

    name = "daskmap-nodes"

    def __init__(self, labels: dict[object, str]) -> None:
        self.labels = labels


@dataclass(frozen=True, slots=True)
class _Description:
    name: str
    node: str
    host: str
    cores: tuple[int, ...]
    threads: int
    """As many as the worker was set up to use, by Dask's setting or BLAS's."""
    memory: int | None
    gpu: bool


@dataclass(frozen=True, slots=True)
class Devices:
    topology: Topology
    addresses: tuple[str, ...]
    blas_threads: tuple[int, ...]
    gpu: bool


def _describe(dask_worker: Worker) -> _Description:
    host = socket.gethostname()
    labels = getattr(dask_worker.plugins.get(NodeLabels.name), "labels", {})
    node = labels.get(dask_worker.name) or os.environ.get("DASKMAP_NODE") or os.environ.get("SLURMD_NODENAME") or host
    process = psutil.Process()
    cores = tuple(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(os.cpu_count() or 1))
    threads = max([dask_worker.state.nthreads, *(library["num_threads"] for library in blas().info())])
    # Importing CuPy or dask_cuda proves nothing: both import without a GPU.
    gpu = "dask_cuda" in sys.modules and namespace(gpu=True).cuda.is_available()
    memory = namespace(gpu).cuda.Device().mem_info[1] if gpu else dask_worker.memory_manager.memory_limit
    return _Description(str(dask_worker.name), node, host, cores, threads, memory, gpu)


_known: weakref.WeakKeyDictionary[Client, tuple[frozenset[str], Devices]] = weakref.WeakKeyDictionary()


def discover(client: Client) -> Devices:
    """The workers are asked again only when the set of them has changed."""
    present = frozenset(client.nthreads())
    if not present:
        raise DaskmapError("the cluster has no workers. Wait for them with client.wait_for_workers(n).")
    if client not in _known or _known[client][0] != present:
        check_limit("devices", len(present))
        _known[client] = present, _arrange(client.run(_describe, workers=list(present)))
    return _known[client][1]


def _arrange(workers: dict[str, _Description]) -> Devices:
    neighbours = Counter((each.host, each.cores) for each in workers.values())
    gpu = any(each.gpu for each in workers.values())
    node_sizes = Counter(each.node for each in workers.values() if each.gpu == gpu)

    def rank(address: str) -> tuple[int, int, str, int, str]:
        each = workers[address]
        return -node_sizes[each.node], len(each.node), each.node, len(each.name), each.name

    addresses = sorted((address for address, each in workers.items() if each.gpu == gpu), key=rank)
    chosen = [workers[address] for address in addresses]
    sizes = tuple(len(list(group)) for _, group in itertools.groupby(each.node for each in chosen))
    threads = tuple(max(min(w.threads, len(w.cores) // neighbours[w.host, w.cores]), 1) for w in chosen)
    memory = min(each.memory or MEMORY_LIMIT // neighbours[each.host, each.cores] for each in chosen)
    if gpu:
        topology = Topology(sizes, int(_GPU_SHARE * memory), Rates())
    else:
        topology = Topology(sizes, int(_HOST_SHARE * memory), cpu_rates(min(threads)))
    return Devices(topology, tuple(addresses), threads, gpu)
