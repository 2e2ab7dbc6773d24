"""A cluster's workers as devices, grouped into nodes.

A worker's BLAS threads are the larger of Dask's `nthreads` and BLAS's own setting, up to its share of the host's cores.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from distributed.system import MEMORY_LIMIT

from daskmap.runtime.cluster.status import ClusterStatus, WorkerStatus
from daskmap.runtime.cluster.workers.budgets import GPU_SHARE, PAUSE_SHARE, cpu_budget, host_budget
from daskmap.runtime.cluster.workers.links import gpu_rates
from daskmap.runtime.cluster.workers.setup import WorkerInfo
from daskmap.topology import Device, Host, Topology, cpu_rates

_log = logging.getLogger("daskmap")


@dataclass(frozen=True)
class Devices:
    """The workers that runs use. Each tuple has an entry for each device, in the order of the topology."""

    topology: Topology
    workers: tuple[WorkerStatus, ...]
    blas_threads: tuple[int, ...]
    gpu: bool
    memory_limit: int
    """The smallest limit that one of the workers has on its host's memory."""

    @cached_property
    def addresses(self) -> tuple[str, ...]:
        return tuple(worker.address for worker in self.workers)

    @cached_property
    def ids(self) -> tuple[str, ...]:
        return tuple(worker.id for worker in self.workers)

    @cached_property
    def by_address(self) -> dict[str, Device]:
        return {address: device for device, address in enumerate(self.addresses)}

    @property
    def protocol(self) -> str:
        return self.addresses[0].partition("://")[0]

    @property
    def sends_from_gpus(self) -> bool:
        """Whether tiles can travel straight from a GPU's memory, as they can over UCX."""
        return all(address.startswith("ucx") for address in self.addresses)

    def free_memory(self, run_bytes: Mapping[Device, int]) -> int:
        """Return the budget that other data leaves to a run. Of the data now on each device, `run_bytes` are its."""
        capacity = self.topology.device_memory

        def free(device: Device, worker: WorkerStatus) -> int:
            usable = capacity
            if not self.gpu:
                usable = min(capacity, int(PAUSE_SHARE * self.memory_limit) - worker.unmanaged)
            return usable - max(worker.held - run_bytes.get(device, 0), 0)

        least_free = min(itertools.starmap(free, enumerate(self.workers)))
        # With less than an eighth, plans would crawl. Dask then frees memory by spilling the other data.
        return max(least_free, capacity // 8)

    def with_status(self, status: ClusterStatus) -> "Devices":
        """Return the same devices, with the newer status of each worker that has one."""
        fresh = {worker.id: worker for worker in status.workers}
        return replace(self, workers=tuple(fresh.get(worker.id, worker) for worker in self.workers))


def _choose_workers(workers: dict[str, WorkerInfo]) -> dict[str, WorkerInfo]:
    """Return the workers that runs will use: those with a GPU if there are any, or else all."""
    if broken := sum(each.is_dask_cuda and not each.gpu for each in workers.values()):
        _log.warning("daskmap: %d Dask-CUDA workers cannot use a GPU. `daskmap doctor` says why.", broken)
    on_gpus = {address: each for address, each in workers.items() if each.gpu}
    if 0 < len(on_gpus) < len(workers):
        _log.warning("daskmap: using the GPU workers alone: %d of %d", len(on_gpus), len(workers))
    return on_gpus or workers


def _node_sizes(workers: Sequence[WorkerInfo]) -> tuple[int, ...]:
    return tuple(Counter(worker.node for worker in workers).values())


def _sort_addresses(workers: dict[str, WorkerInfo]) -> list[str]:
    """Return the addresses in the order of the devices: the largest nodes first, and then by name."""
    node_sizes = Counter(worker.node for worker in workers.values())

    def sort_key(address: str) -> tuple[int, int, str, int, str]:
        worker = workers[address]
        # Shorter names go first, so that node9 comes before node10.
        return -node_sizes[worker.node], len(worker.node), worker.node, len(worker.name), worker.name

    return sorted(workers, key=sort_key)


def _gpu_topology(workers: Sequence[WorkerInfo], host_memory: int) -> Topology:
    workers_per_gpu = Counter(worker.gpu for worker in workers if worker.gpu)
    shares = [int(GPU_SHARE * gpu.memory) // count for gpu, count in workers_per_gpu.items()]
    limits = [worker.gpu_limit for worker in workers if worker.gpu_limit]
    all_have_ucx = all(worker.ucx_links for worker in workers)
    host = Host(host_budget(host_memory), relays_pieces=not all_have_ucx)
    return Topology(_node_sizes(workers), min(shares + limits), gpu_rates(workers), host)


def devices_of(infos: dict[str, WorkerInfo], statuses: dict[str, WorkerStatus]) -> Devices:
    """Return a cluster's Devices, given what each worker and the scheduler report of it, by its address."""
    chosen = _choose_workers(infos)
    addresses = _sort_addresses(chosen)
    workers = [chosen[address] for address in addresses]

    # Workers that have the same cores of one host share those cores, and its memory unless they have a limit.
    neighbours = Counter((worker.host, worker.cores) for worker in infos.values())
    threads = []
    limits = []
    for worker in workers:
        count = neighbours[worker.host, worker.cores]
        threads.append(max(min(worker.threads, len(worker.cores) // count), 1))
        limits.append(worker.host_memory or MEMORY_LIMIT // count)
    memory_limit = min(limits)

    gpu = any(worker.gpu for worker in workers)
    if gpu:
        topology = _gpu_topology(workers, memory_limit)
    else:
        topology = Topology(_node_sizes(workers), cpu_budget(memory_limit), cpu_rates(min(threads)))
    return Devices(
        topology=topology,
        workers=tuple(statuses[address] for address in addresses),
        blas_threads=tuple(threads),
        gpu=gpu,
        memory_limit=memory_limit,
    )
