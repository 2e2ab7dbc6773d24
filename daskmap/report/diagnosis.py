"""Turns the facts found on a host or a cluster into faults, each with its remedy."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from daskmap.runtime.cluster.admin.diagnostics import ClusterFacts, HostFacts, RouteFacts, Versions, WorkerFacts
from daskmap.runtime.cluster.workers.ucx import NO_SPIN_ENVIRONMENT

_INSTALL_EXTRA = "Install daskmap with its extra cuda12 or cuda13."
_USE_UCX = "Start the scheduler with `--protocol ucx`, and give workers and clients its ucx:// address."
_OTHER_UCX = "Put your site's UCX, or conda-forge's, in LD_LIBRARY_PATH; set RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true."
_RDMA_LANES = ("rc", "dc", "ud", "srd")
_OLDEST_DRIVERS = {12: 525, 13: 580}
"""The oldest release of NVIDIA's driver that runs each major version of CUDA."""


@dataclass(frozen=True, slots=True)
class Finding:
    """Something that is wrong, or may be, and what to do about it."""

    fault: str
    remedy: str
    is_problem: bool = True
    """If not, it is only a note: it may be just what was meant."""


def format_cuda_version(number: int) -> str:
    """Return a version as CUDA's API numbers it, such as 12040, in the form "12.4"."""
    return f"{number // 1000}.{number % 1000 // 10}"


def diagnose_host(host: HostFacts) -> Iterator[Finding]:
    """Yield what keeps a host from using its GPUs."""
    cuda = host.cuda
    if not cuda:
        return
    if cuda.error:
        yield Finding(f"CuPy cannot be imported ({cuda.error})", f"Remove it. {_INSTALL_EXTRA}")
    if cuda.is_driver_too_old:
        yield _old_driver_finding(cuda.driver, cuda.runtime)
    if cuda.gpus and "dask_cuda" not in host.installed:
        yield Finding("dask_cuda is missing, so no worker can use the GPUs", _INSTALL_EXTRA)
    if cuda.gpus and "numba" not in host.installed:
        yield Finding("numba is missing, so Dask cannot send CuPy arrays", _INSTALL_EXTRA)


def _old_driver_finding(driver: int, runtime: int) -> Finding:
    needed = runtime // 1000
    release = _OLDEST_DRIVERS.get(needed, "one for that CUDA")
    alternative = ", or install daskmap's extra cuda12" if driver // 1000 == 12 else ""
    return Finding(
        f"the driver is too old: it runs CUDA {format_cuda_version(driver)}, and CuPy needs {needed}",
        f"Upgrade the driver to release {release} or later{alternative}.",
    )


def diagnose_cluster(cluster: ClusterFacts, ours: Versions) -> dict[Finding, list[str]]:
    """Return each finding on the cluster, with the places where it was made. `ours` are the client's versions."""
    findings = itertools.chain(
        _diagnose_processes(cluster, ours),
        _diagnose_workers(cluster),
        _find_shared_gpus(cluster),
        _diagnose_routes(cluster),
    )
    places = defaultdict(list)
    for place, finding in findings:
        places[finding].append(place)
    return places


def _diagnose_processes(cluster: ClusterFacts, ours: Versions) -> Iterator[tuple[str, Finding]]:
    """Yield findings on whether there are workers, whether they answer, and which versions they run."""
    if len(cluster.versions) == 1 and not cluster.failures:
        remedy = "Start workers, or wait for their job to leave the queue."
        yield "the scheduler", Finding("no worker has joined", remedy)
    for address, theirs in cluster.versions.items():
        place = "the scheduler" if address == cluster.scheduler else address
        for finding in _compare_versions(theirs, ours):
            yield place, finding
    for address, error in cluster.failures.items():
        yield address, Finding(f"it could not be examined ({error})", "Read its log, and restart it.")


def _diagnose_workers(cluster: ClusterFacts) -> Iterator[tuple[str, Finding]]:
    has_gpus = any(each.info.gpu for each in cluster.workers.values())
    for address, worker in cluster.workers.items():
        expects_ucx = worker.host.wants_ucx or cluster.scheduler.startswith("ucx")
        if expects_ucx and not address.startswith("ucx"):
            yield address, Finding("UCX is set up, but the worker listens on TCP", _USE_UCX)
        for finding in _diagnose_worker(worker, cluster_has_gpus=has_gpus):
            yield address, finding


def _find_shared_gpus(cluster: ClusterFacts) -> Iterator[tuple[str, Finding]]:
    workers_by_gpu = defaultdict(list)
    for address, worker in cluster.workers.items():
        if gpu := worker.info.gpu:
            workers_by_gpu[gpu.uuid].append(address)
    remedy = "Run `dask cuda worker` once on a node, or give each its own CUDA_VISIBLE_DEVICES."
    for uuid, addresses in workers_by_gpu.items():
        if len(addresses) > 1:
            for address in addresses:
                yield address, Finding(f"{len(addresses)} workers share GPU {uuid}", remedy)


def _diagnose_routes(cluster: ClusterFacts) -> Iterator[tuple[str, Finding]]:
    for route in cluster.routes:
        ends = cluster.workers[route.source], cluster.workers[route.target]
        for finding in _diagnose_route(route, ends):
            yield f"{route.source} to {route.target}", finding


def _compare_versions(theirs: Versions, ours: Versions) -> Iterator[Finding]:
    for name in ours:
        if theirs[name] is None:
            yield Finding(f"{name} is missing", f"Install {name} {ours[name]} there, as on this client.")
        elif theirs[name] != ours[name]:
            yield Finding(f"it has {name} {theirs[name]}, and this client {ours[name]}", "Use one version everywhere.")


def _diagnose_worker(worker: WorkerFacts, cluster_has_gpus: bool) -> Iterator[Finding]:
    host = worker.host
    info = worker.info
    if info.is_dask_cuda:
        yield from diagnose_host(host)
        if not host.cuda:
            yield Finding("a Dask-CUDA worker has no CuPy", _INSTALL_EXTRA)
        elif not info.gpu and not (host.cuda.is_driver_too_old or host.cuda.error):
            cause = "sees no GPU" if host.cuda.driver else "finds no NVIDIA driver"
            yield Finding(f"a Dask-CUDA worker {cause}", "Check nvidia-smi there, and that the job asks for GPUs.")
        elif info.gpu and not worker.has_pool:
            fault = "there is no RMM pool, so each tile that arrives costs a cudaMalloc"
            remedy = "Pass --rmm-pool-size to `dask cuda worker`."
            yield Finding(fault, remedy, is_problem=False)
    elif cluster_has_gpus:
        remedy = "Leave it to other Dask programs."
        yield Finding("a CPU worker among GPU workers gets no work", remedy, is_problem=False)
    elif host.cuda and host.cuda.gpus:
        remedy = "Start it with `dask cuda worker`."
        yield Finding("a CPU worker leaves its host's GPUs idle", remedy, is_problem=False)
    if worker.spins and not info.gpu:
        settings = " ".join(f"{name}={value}" for name, value in NO_SPIN_ENVIRONMENT.items())
        remedy = f"Start every process with {settings}."
        yield Finding("UCXX spins on a core that kernels need", remedy, is_problem=False)
    if host.is_unnamed_pod:
        yield Finding("the Pod counts as a node of its own", "Set DASKMAP_NODE from the Pod's spec.nodeName.")


def _diagnose_route(route: RouteFacts, ends: Sequence[WorkerFacts]) -> Iterator[Finding]:
    """Yield a finding if two workers cannot connect, or do not use the fast link that they have."""
    if route.error:
        yield Finding(f"workers cannot connect ({route.error})", "Open the workers' ports, or set --interface.")
        return
    crosses_nodes = ends[0].info.node != ends[1].info.node
    fast_lanes: tuple[str, ...]
    if crosses_nodes:
        link = "RDMA ports"
        fast_lanes = _RDMA_LANES
        has_link = all(end.host.links.rdma_ports for end in ends)
    else:
        link = "direct links between the GPUs"
        fast_lanes = ("cuda_ipc",)
        has_link = all(end.info.gpu and end.host.links.has_peers for end in ends)
    if not has_link:
        return
    if not route.protocol.startswith("ucx"):
        yield Finding(f"tiles take TCP, although there are {link}", _USE_UCX, is_problem=route.protocol != "tls")
    elif not any(lane.startswith(fast_lanes) for lane in route.lanes):
        if crosses_nodes and not all(end.host.links.has_verbs for end in ends):
            yield Finding("UCX was built without RDMA, as pip's is, so it cannot use the RDMA ports", _OTHER_UCX)
        else:
            remedy = "Unset UCX_TLS and UCX_NET_DEVICES, and drop the workers' --enable and --disable switches."
            yield Finding(f"UCX does not use the {link}", remedy)
