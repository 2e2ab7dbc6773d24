"""Gathers what `daskmap doctor` reports, also from a cluster that could not run a program.

It opens connections between workers, inside each node and from node to node, and asks UCX which transports they use.
"""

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
    """What one process has of CUDA, of fast links and of optional packages."""

    cuda: hardware.Cuda | None
    links: hardware.Links
    installed: tuple[str, ...]
    """The optional packages that are installed."""
    wants_ucx: bool
    """Whether Dask's configuration turns on any of UCX's transports."""
    is_unnamed_pod: bool
    """Whether it runs in Kubernetes without `DASKMAP_NODE`, and so cannot tell which node it is on."""


@dataclass(frozen=True, slots=True)
class WorkerFacts:
    """What one worker reports of itself and of its host."""

    info: WorkerInfo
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
    """What the scheduler and the workers answered."""

    scheduler: str
    versions: Mapping[str, Versions]
    """The versions at each address, including the scheduler's."""
    workers: Mapping[str, WorkerFacts]
    """The workers that have the client's version of daskmap, and answered."""
    failures: Mapping[str, str]
    """For each address that did not answer, the reason."""
    routes: tuple[RouteFacts, ...]


def local_versions() -> Versions:
    """Return this process's versions of daskmap, distributed and Python."""
    return _versions(VERSION, get_versions())


def _versions(daskmap: str | None, dasks_report: Any) -> Versions:
    packages = dasks_report["packages"]
    python = ".".join(packages["python"].split(".")[:2])
    return {"daskmap": daskmap, "distributed": packages["distributed"], "python": python}


def this_host() -> HostFacts:
    """Return the facts about this process's host."""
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


def _worker_facts(dask_worker: Worker) -> WorkerFacts:
    description = describe_worker(dask_worker)
    is_spinning_off = ucx.NO_SPIN_ENVIRONMENT.items() <= os.environ.items()
    return WorkerFacts(
        info=description,
        host=this_host(),
        has_pool=bool(description.gpu) and has_rmm_pool(),
        spins=dask_worker.address.startswith("ucx") and not is_spinning_off,
    )


async def _probe_route(target: str, seconds: float, dask_worker: Worker) -> RouteFacts:
    """Exchange a message with the target, over a connection from the pool that this worker fetches tiles with."""
    source = dask_worker.address
    protocol = target.partition("://")[0]
    try:
        async with asyncio.timeout(seconds):
            comm = await dask_worker.rpc.connect(target)
            try:
                await comm.write({"op": "identity"})
                await comm.read()
                lanes = ucx.lanes_of(comm) if protocol.startswith("ucx") else ()
                return RouteFacts(source, target, protocol, lanes)
            finally:
                dask_worker.rpc.reuse(target, comm)
    except OSError as error:
        return RouteFacts(source, target, protocol, error=str(error) or f"no answer in {seconds:g} s")


def _pairs_to_probe(workers: Mapping[str, WorkerFacts]) -> list[list[tuple[str, str]]]:
    """Return two lists of pairs of the workers that programs would use: one pair in each node, and a ring of nodes."""
    gpu = any(each.info.gpu for each in workers.values())
    nodes = defaultdict(list)
    for address, each in sorted(workers.items()):
        if bool(each.info.gpu) == gpu:
            nodes[each.info.node].append(address)
    firsts = [addresses[0] for addresses in nodes.values()]
    ring = list(zip(firsts, firsts[1:] + firsts[:1], strict=True)) if len(firsts) > 1 else []
    within_nodes = [(addresses[0], addresses[1]) for addresses in nodes.values() if len(addresses) > 1]
    return [within_nodes, ring]


def gather_cluster_facts(client: Client, seconds: float) -> ClusterFacts:
    """Question the scheduler and the workers, and try the routes between them. Each answer may take `seconds`."""
    return client.sync(_examine, client, seconds)


async def _examine(client: Any, seconds: float) -> ClusterFacts:
    scheduler = client.scheduler
    failures: dict[str, str] = {}

    async def versions_at(address: str) -> Versions:
        worker = None if address == scheduler.address else address
        daskmap = await version_at(client, worker)
        return _versions(daskmap, await run_at(client, worker, get_versions))

    async def ask_all(questions: Mapping[str, Awaitable[Any]]) -> dict[str, Any]:
        """Return the answers by address, and record those that fail."""
        timed = (asyncio.wait_for(question, 2 * seconds) for question in questions.values())
        outcomes = await asyncio.gather(*timed, return_exceptions=True)
        given = {}
        for address, outcome in zip(questions, outcomes, strict=True):
            if isinstance(outcome, TimeoutError):
                failures[address] = f"no answer in {2 * seconds:g} s"
            elif isinstance(outcome, BaseException):
                failures[address] = repr(outcome)
            else:
                given[address] = outcome
        return given

    addresses = await asyncio.wait_for(scheduler.ncores(), seconds)
    versions = await ask_all({each: versions_at(each) for each in (scheduler.address, *addresses)})
    same_version = [each for each in addresses if versions.get(each, {}).get("daskmap") == VERSION]
    workers = await ask_all({each: run_at(client, each, _worker_facts) for each in same_version})
    routes: list[RouteFacts] = []
    for pairs in _pairs_to_probe(workers):
        probes = {source: run_at(client, source, _probe_route, target, seconds) for source, target in pairs}
        routes += (await ask_all(probes)).values()
    return ClusterFacts(scheduler.address, versions, workers, failures, tuple(routes))
