"""Gathers what `daskmap doctor` reports, also from a cluster that could not run a program."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import Any

import dask.config
from distributed import Client, Worker
from distributed.versions import get_versions

from daskmap.kernels.contraction import cutensor
from daskmap.release import VERSION
from daskmap.runtime.cluster.rpc import run_at, version_at
from daskmap.runtime.cluster.workers import hardware, ucx
from daskmap.runtime.cluster.workers.pool import has_rmm_pool
from daskmap.runtime.cluster.workers.setup import WorkerInfo, describe_worker

_OPTIONAL = ("cupy", "dask_cuda", "distributed_ucxx", "numba", "rmm")
_UCX_SWITCHES = ("tcp", "nvlink", "infiniband")

Versions = Mapping[str, str | None]


@dataclass(frozen=True, slots=True)
class HostFacts:
    cuda: hardware.Cuda | None
    links: hardware.Links
    installed: tuple[str, ...]
    """Of the optional packages."""
    wants_ucx: bool
    """Whether Dask's configuration turns on any of its transports."""
    is_unnamed_pod: bool


@dataclass(frozen=True, slots=True)
class WorkerFacts:
    description: WorkerInfo
    host: HostFacts
    has_pool: bool
    spins: bool
    """Whether UCXX keeps a core busy."""


@dataclass(frozen=True, slots=True)
class RouteFacts:
    """The connection that tiles take from one worker to another."""

    source: str
    target: str
    protocol: str
    lanes: tuple[str, ...] = ()
    error: str | None = None


@dataclass(frozen=True, slots=True)
class ClusterFacts:
    scheduler: str
    versions: Mapping[str, Versions]
    """By address, the scheduler's too."""
    workers: Mapping[str, WorkerFacts]
    """Those that have the client's daskmap, and answered."""
    failures: Mapping[str, str]
    routes: tuple[RouteFacts, ...]


def own_versions() -> Versions:
    return _versions(VERSION, get_versions())


def _versions(daskmap: str | None, dasks_report: Any) -> Versions:
    packages = dasks_report["packages"]
    python = ".".join(packages["python"].split(".")[:2])
    return {"daskmap": daskmap, "distributed": packages["distributed"], "python": python}


def this_host() -> HostFacts:
    installed = tuple(filter(hardware.is_installed, _OPTIONAL))
    if "cupy" in installed and cutensor.is_installed():
        installed += ("cutensor",)
    wants_ucx = any(
        (dask.config.get(section, None) or {}).get(switch)
        for section in ("distributed-ucxx", "distributed.comm.ucx")
        for switch in _UCX_SWITCHES
    )
    is_unnamed_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("DASKMAP_NODE")
    return HostFacts(hardware.cuda(), hardware.links(), installed, wants_ucx, is_unnamed_pod)


def _facts(dask_worker: Worker) -> WorkerFacts:
    description = describe_worker(dask_worker)
    spins = dask_worker.address.startswith("ucx") and not ucx.WITHOUT_SPINNING.items() <= os.environ.items()
    return WorkerFacts(description, this_host(), bool(description.gpu) and has_rmm_pool(), spins)


async def _route(target: str, seconds: float, dask_worker: Worker) -> RouteFacts:
    """Takes a connection from the pool that the worker fetches tiles with."""
    source, protocol = dask_worker.address, target.partition("://")[0]
    try:
        async with asyncio.timeout(seconds):
            comm = await dask_worker.rpc.connect(target)
            try:
                await comm.write({"op": "identity"})
                await comm.read()
                return RouteFacts(source, target, protocol, ucx.lanes_of(comm) if protocol.startswith("ucx") else ())
            finally:
                dask_worker.rpc.reuse(target, comm)
    except OSError as error:
        return RouteFacts(source, target, protocol, error=str(error) or f"no answer in {seconds:g} s")


def _pairs(workers: Mapping[str, WorkerFacts]) -> list[list[tuple[str, str]]]:
    """One inside each node, and a ring through the nodes, among the workers that programs would use."""
    gpu = any(each.description.gpu for each in workers.values())
    nodes = defaultdict(list)
    for address, each in sorted(workers.items()):
        if bool(each.description.gpu) == gpu:
            nodes[each.description.node].append(address)
    firsts = [addresses[0] for addresses in nodes.values()]
    ring = list(zip(firsts, firsts[1:] + firsts[:1], strict=True)) if len(firsts) > 1 else []
    return [[(addresses[0], addresses[1]) for addresses in nodes.values() if len(addresses) > 1], ring]


def examine(client: Client, seconds: float) -> ClusterFacts:
    """Each worker has `seconds` for each answer."""
    return client.sync(_examine, client, seconds)


async def _examine(client: Any, seconds: float) -> ClusterFacts:
    scheduler = client.scheduler
    failures: dict[str, str] = {}

    async def versions_at(address: str) -> Versions:
        worker = None if address == scheduler.address else address
        return _versions(await version_at(client, worker), await run_at(client, worker, get_versions))

    async def answers(questions: Mapping[str, Awaitable[Any]]) -> dict[str, Any]:
        timed = (asyncio.wait_for(question, 2 * seconds) for question in questions.values())
        given = dict(zip(questions, await asyncio.gather(*timed, return_exceptions=True), strict=True))
        for address in [address for address, answer in given.items() if isinstance(answer, BaseException)]:
            error = given.pop(address)
            failures[address] = f"no answer in {2 * seconds:g} s" if isinstance(error, TimeoutError) else repr(error)
        return given

    addresses = await asyncio.wait_for(scheduler.ncores(), seconds)
    versions = await answers({each: versions_at(each) for each in (scheduler.address, *addresses)})
    alike = [each for each in addresses if versions.get(each, {}).get("daskmap") == VERSION]
    workers = await answers({each: run_at(client, each, _facts) for each in alike})
    routes = [await answers({a: run_at(client, a, _route, b, seconds) for a, b in each}) for each in _pairs(workers)]
    return ClusterFacts(scheduler.address, versions, workers, failures, (*routes[0].values(), *routes[1].values()))
