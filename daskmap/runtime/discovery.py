"""Finds a cluster's devices, and groups them into nodes."""

import asyncio
import itertools
import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Client
from distributed.system import MEMORY_LIMIT

from daskmap.errors import DaskmapError, check_limit
from daskmap.runtime.budgets import GPU_SHARE, PAUSE_SHARE, cpu_budget
from daskmap.runtime.contact import answer, ask, check_version
from daskmap.runtime.enlistment import Description, enlist
from daskmap.runtime.steward import WorkerReport
from daskmap.runtime.waiting import Interrupted, watched
from daskmap.topology import Device, Rates, Topology, cpu_rates

_PAUSE = 0.1
_ARRIVAL_SECONDS = 1.0
"""The workers of one job arrive about together, so a wait for them ends when none has come for this long."""
_PLANNING_SECONDS = 60
"""For which a worker that was waited for is kept. An adaptive cluster would retire it while the run is planned."""

_log = logging.getLogger("daskmap")


@dataclass(frozen=True)
class Devices:
    topology: Topology
    workers: tuple[WorkerReport, ...]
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

    def room(self, own: Mapping[Device, int]) -> int:
        """The budget that other data leaves to a run, which counts its `own` among the data now held."""
        capacity = self.topology.device_memory

        def free(device: Device, worker: WorkerReport) -> int:
            usable = capacity if self.gpu else min(capacity, int(PAUSE_SHARE * self.memory_limit) - worker.unmanaged)
            return usable - max(worker.held - own.get(device, 0), 0)

        # With less than this, plans would crawl. Dask then makes room by spilling the other data.
        return max(min(itertools.starmap(free, enumerate(self.workers))), capacity // 8)

    def updated(self, reports: list[Any]) -> "Devices":
        fresh = {report.id: report for report in map(WorkerReport._make, reports)}
        return replace(self, workers=tuple(fresh.get(worker.id, worker) for worker in self.workers))


_known: weakref.WeakKeyDictionary[Client, tuple[frozenset[str], Devices]] = weakref.WeakKeyDictionary()


def discover(client: Client) -> Devices:
    """The workers are asked again only when the set of them has changed."""
    while True:
        reports = {report.address: report for report in map(WorkerReport._make, _present(client))}
        ids = frozenset(report.id for report in reports.values())
        if (known := _known.get(client)) and known[0] == ids:
            return known[1].updated(list(reports.values()))
        check_limit("devices", len(ids))
        if descriptions := _descriptions(client, list(reports)):
            _known[client] = ids, (devices := _arrange(descriptions, reports))
            return devices


def _present(client: Client) -> list[Any]:
    reports, is_restarting = ask(client, "survey")
    while is_restarting:
        time.sleep(_PAUSE)
        reports, is_restarting = ask(client, "survey")
    return reports or _awaited(client)


def _awaited(client: Client) -> list[Any]:
    seconds = parse_timedelta(dask.config.get("daskmap.worker-timeout", "10 minutes"))
    _log.warning("daskmap: the cluster has no workers yet; waiting for up to %g s", seconds)
    demand = client.submit(int, pure=False)  # An adaptive cluster starts workers only for tasks.
    reports: list[Any] = []
    until = time.monotonic() + seconds
    try:
        while time.monotonic() < until:
            time.sleep(_PAUSE)
            before, reports = reports, ask(client, "survey")[0]
            if len(reports) > len(before):
                until = time.monotonic() + _ARRIVAL_SECONDS
    finally:
        release = threading.Timer(_PLANNING_SECONDS if reports else 0, demand.release)
        release.daemon = True
        release.start()
    if not reports:
        raise DaskmapError(
            f"no worker joined the cluster in {seconds:g} s. To wait longer, set daskmap.worker-timeout."
        )
    return reports


def _descriptions(client: Client, addresses: list[str]) -> dict[str, Description] | None:
    """None if a worker has left meanwhile."""

    async def all_are_there() -> None:
        if not set(addresses) <= {address for address, *_ in (await answer(client, "survey"))[0]}:
            raise Interrupted

    async def enlisted() -> Any:
        await asyncio.gather(*(check_version(client, address) for address in addresses))
        return await client.run(enlist, workers=addresses)

    try:
        return watched(client, enlisted, all_are_there)
    except Interrupted:
        return None
    except OSError:
        time.sleep(5 * _PAUSE)  # The scheduler may not have noticed yet.
        if set(addresses) <= {address for address, *_ in ask(client, "survey")[0]}:
            raise
        return None


def _chosen(workers: dict[str, Description]) -> dict[str, Description]:
    """The GPU workers, if there are any."""
    if broken := sum(each.is_dask_cuda and not each.gpu for each in workers.values()):
        _log.warning("daskmap: %d Dask-CUDA workers cannot use a GPU. `daskmap doctor` says why.", broken)
    on_gpus = {address: each for address, each in workers.items() if each.gpu}
    if 0 < len(on_gpus) < len(workers):
        _log.warning("daskmap: using the GPU workers alone: %d of %d", len(on_gpus), len(workers))
    return on_gpus or workers


def _arrange(everyone: dict[str, Description], reports: dict[str, WorkerReport]) -> Devices:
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
        topology = Topology(sizes, min(shares + [each.gpu_limit for each in chosen if each.gpu_limit]), Rates())
    else:
        topology = Topology(sizes, cpu_budget(memory), cpu_rates(min(threads)))
    return Devices(topology, tuple(reports[address] for address in addresses), threads, bool(sharers), memory)
