"""From what was found on a cluster to what is wrong with it, and the remedy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from daskmap.runtime.cluster.admin.diagnostics import ClusterFacts, HostFacts, RouteFacts, Versions, WorkerFacts
from daskmap.runtime.cluster.workers.ucx import WITHOUT_SPINNING

_INSTALL_EXTRA = "Install daskmap with its extra cuda12 or cuda13."
_USE_UCX = "Start the scheduler with `--protocol ucx`, and give workers and clients its ucx:// address."
_OTHER_UCX = "Put your site's UCX, or conda-forge's, in LD_LIBRARY_PATH; set RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true."
_RDMA_LANES = ("rc", "dc", "ud", "srd")
_OLDEST_DRIVERS = {12: 525, 13: 580}


@dataclass(frozen=True, slots=True)
class Finding:
    fault: str
    remedy: str
    is_problem: bool = True
    """Otherwise it may be just what was meant."""


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def of_host(host: HostFacts) -> list[Finding]:
    findings = []
    if host.cuda and host.cuda.error:
        findings.append(Finding(f"CuPy cannot be imported ({host.cuda.error})", f"Remove it. {_INSTALL_EXTRA}"))
    if host.cuda and host.cuda.is_driver_too_old:
        needed = host.cuda.runtime // 1000
        findings.append(
            Finding(
                f"the driver is too old: it runs CUDA {cuda_version(host.cuda.driver)}, and CuPy needs {needed}",
                f"Upgrade the driver to release {_OLDEST_DRIVERS.get(needed, 'one for that CUDA')} or later"
                + (", or install daskmap's extra cuda12." if host.cuda.driver // 1000 == 12 else "."),
            )
        )
    if host.cuda and host.cuda.gpus:
        for name, cost in (("dask_cuda", "no worker can use the GPUs"), ("numba", "Dask cannot send CuPy arrays")):
            if name not in host.installed:
                findings.append(Finding(f"{name} is missing, so {cost}", _INSTALL_EXTRA))
    return findings


def of_cluster(cluster: ClusterFacts, ours: Versions) -> dict[Finding, list[str]]:
    """Each finding, and where it was made."""
    places = defaultdict(list)
    for place, finding in _located(cluster, ours):
        places[finding].append(place)
    return places


def _located(cluster: ClusterFacts, ours: Versions) -> Iterator[tuple[str, Finding]]:
    def named(address: str) -> str:
        return "the scheduler" if address == cluster.scheduler else address

    if len(cluster.versions) == 1 and not cluster.failures:
        remedy = "Start workers, or wait for their job to leave the queue."
        yield "the scheduler", Finding("no worker has joined", remedy)
    for address, theirs in cluster.versions.items():
        yield from ((named(address), finding) for finding in _of_versions(theirs, ours))
    for address, error in cluster.failures.items():
        yield address, Finding(f"it could not be examined ({error})", "Read its log, and restart it.")

    has_gpus = any(each.description.gpu for each in cluster.workers.values())
    users = defaultdict(list)
    for address, worker in cluster.workers.items():
        meant_ucx = worker.host.wants_ucx or cluster.scheduler.startswith("ucx")
        if meant_ucx and not address.startswith("ucx"):
            yield address, Finding("UCX is set up, but the worker listens on TCP", _USE_UCX)
        yield from ((address, finding) for finding in _of_worker(worker, has_gpus))
        if gpu := worker.description.gpu:
            users[gpu.uuid].append(address)
    for uuid, addresses in users.items():
        if len(addresses) > 1:
            remedy = "Run `dask cuda worker` once on a node, or give each its own CUDA_VISIBLE_DEVICES."
            yield from ((each, Finding(f"{len(addresses)} workers share GPU {uuid}", remedy)) for each in addresses)
    for route in cluster.routes:
        ends = cluster.workers[route.source], cluster.workers[route.target]
        yield from ((f"{route.source} to {route.target}", finding) for finding in _of_route(route, ends))


def _of_versions(theirs: Versions, ours: Versions) -> Iterator[Finding]:
    for name in ours:
        if theirs[name] is None:
            yield Finding(f"{name} is missing", f"Install {name} {ours[name]} there, as on this client.")
        elif theirs[name] != ours[name]:
            yield Finding(f"it has {name} {theirs[name]}, and this client {ours[name]}", "Use one version everywhere.")


def _of_worker(worker: WorkerFacts, has_gpus: bool) -> Iterator[Finding]:
    host, description = worker.host, worker.description
    if description.is_dask_cuda:
        yield from of_host(host)
        if not host.cuda:
            yield Finding("a Dask-CUDA worker has no CuPy", _INSTALL_EXTRA)
        elif not description.gpu and not (host.cuda.is_driver_too_old or host.cuda.error):
            cause = "sees no GPU" if host.cuda.driver else "finds no NVIDIA driver"
            yield Finding(f"a Dask-CUDA worker {cause}", "Check nvidia-smi there, and that the job asks for GPUs.")
        elif description.gpu and not worker.has_pool:
            remedy = "Pass --rmm-pool-size to `dask cuda worker`."
            yield Finding("there is no RMM pool, so each tile that arrives costs a cudaMalloc", remedy, False)
    elif has_gpus:
        yield Finding("a CPU worker among GPU workers gets no work", "Leave it to other Dask programs.", False)
    elif host.cuda and host.cuda.gpus:
        yield Finding("a CPU worker leaves its host's GPUs idle", "Start it with `dask cuda worker`.", False)
    if worker.spins and not description.gpu:
        settings = " ".join(f"{name}={value}" for name, value in WITHOUT_SPINNING.items())
        yield Finding("UCXX spins on a core that kernels need", f"Start every process with {settings}.", False)
    if host.is_unnamed_pod:
        yield Finding("the Pod counts as a node of its own", "Set DASKMAP_NODE from the Pod's spec.nodeName.")


def _of_route(route: RouteFacts, ends: Sequence[WorkerFacts]) -> Iterator[Finding]:
    if route.error:
        yield Finding(f"workers cannot connect ({route.error})", "Open the workers' ports, or set --interface.")
        return
    lanes: tuple[str, ...]
    if ends[0].description.node == ends[1].description.node:
        link, lanes = "direct links between the GPUs", ("cuda_ipc",)
        is_there = all(end.description.gpu and end.host.links.has_peers for end in ends)
    else:
        link, lanes = "RDMA ports", _RDMA_LANES
        is_there = all(end.host.links.rdma_ports for end in ends)
    if is_there and not route.protocol.startswith("ucx"):
        yield Finding(f"tiles take TCP, although there are {link}", _USE_UCX, is_problem=route.protocol != "tls")
    elif is_there and not any(lane.startswith(lanes) for lane in route.lanes):
        if lanes is _RDMA_LANES and not all(end.host.links.has_verbs for end in ends):
            yield Finding("UCX was built without RDMA, as pip's is, so it cannot use the RDMA ports", _OTHER_UCX)
        else:
            remedy = "Unset UCX_TLS and UCX_NET_DEVICES, and drop the workers' --enable and --disable switches."
            yield Finding(f"UCX does not use the {link}", remedy)
