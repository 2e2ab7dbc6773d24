"""A cluster's workers as devices, grouped into nodes."""

import itertools
import logging
from collections import Counter
from collections.abc import Mapping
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
    topology: Topology
    workers: tuple[WorkerStatus, ...]
    blas_threads: tuple[int, ...]
    gpu: bool
    memory_limit: int

    @cached_property
    def addresses(self) -> tuple[str, ...]:
        return tuple(worker.address for worker in self.workers)

    @cached_property
    def ids(self) -> tuple[str, ...]:
        return tuple(worker.id for worker in self.workers)

    @cached_property
    def at(self) -> dict[str, Device]:
        return {address: device for device, address in enumerate(self.addresses)}

    @property
    def protocol(self) -> str:
        return self.addresses[0].partition("://")[0]

    @property
    def sends_from_gpus(self) -> bool:
        return all(address.startswith("ucx") for address in self.addresses)

    def free_memory(self, own: Mapping[Device, int]) -> int:
        """The budget that other data leaves to a run, which counts its `own` among the data now held."""
        capacity = self.topology.device_memory

        def free(device: Device, worker: WorkerStatus) -> int:
            usable = capacity if self.gpu else min(capacity, int(PAUSE_SHARE * self.memory_limit) - worker.unmanaged)
            return usable - max(worker.held - own.get(device, 0), 0)

        # With less than this, plans would crawl. Dask then makes room by spilling the other data.
        return max(min(itertools.starmap(free, enumerate(self.workers))), capacity // 8)

    def updated(self, survey: ClusterStatus) -> "Devices":
        fresh = {report.id: report for report in survey.workers}
        return replace(self, workers=tuple(fresh.get(worker.id, worker) for worker in self.workers))


def _chosen(workers: dict[str, WorkerInfo]) -> dict[str, WorkerInfo]:
    """The GPU workers, if there are any."""
    if broken := sum(each.is_dask_cuda and not each.gpu for each in workers.values()):
        _log.warning("daskmap: %d Dask-CUDA workers cannot use a GPU. `daskmap doctor` says why.", broken)
    on_gpus = {address: each for address, each in workers.items() if each.gpu}
    if 0 < len(on_gpus) < len(workers):
        _log.warning("daskmap: using the GPU workers alone: %d of %d", len(on_gpus), len(workers))
    return on_gpus or workers


def devices_of(everyone: dict[str, WorkerInfo], reports: dict[str, WorkerStatus]) -> Devices:
    neighbours, workers = Counter((each.host, each.cores) for each in everyone.values()), _chosen(everyone)
    node_sizes = Counter(each.node for each in workers.values())

    def rank(address: str) -> tuple[int, int, str, int, str]:
        each = workers[address]
        return -node_sizes[each.node], len(each.node), each.node, len(each.name), each.name

    addresses = sorted(workers, key=rank)
    chosen = [workers[address] for address in addresses]
    sizes = tuple(len(list(group)) for _, group in itertools.groupby(each.node for each in chosen))
    threads = tuple(max(min(w.threads, len(w.cores) // neighbours[w.host, w.cores]), 1) for w in chosen)
    memory = min(each.host_memory or MEMORY_LIMIT // neighbours[each.host, each.cores] for each in chosen)
    if sharers := Counter(each.gpu for each in chosen if each.gpu):
        shares = [int(GPU_SHARE * gpu.memory) // count for gpu, count in sharers.items()]
        budget = min(shares + [each.gpu_limit for each in chosen if each.gpu_limit])
        host = Host(host_budget(memory), relays_pieces=not all(each.ucx_links for each in chosen))
        topology = Topology(sizes, budget, gpu_rates(chosen), host)
    else:
        topology = Topology(sizes, cpu_budget(memory), cpu_rates(min(threads)))
    return Devices(topology, tuple(reports[address] for address in addresses), threads, bool(sharers), memory)
