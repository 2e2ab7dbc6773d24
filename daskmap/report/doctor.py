"""Formats the text that `daskmap doctor` prints."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from daskmap.formatting import format_bytes
from daskmap.report.diagnosis import Finding, format_cuda_version
from daskmap.runtime.cluster.admin.diagnostics import ClusterFacts, HostFacts, RouteFacts, Versions, WorkerFacts

_PLACES_SHOWN = 4


def host_lines(host: HostFacts, versions: Versions) -> Iterator[str]:
    """Yield the section on the client's own host: its packages and its hardware."""
    yield "This host"
    yield "  " + ", ".join(f"{name} {version}" for name, version in versions.items())
    yield f"  optional packages: {', '.join(host.installed) or 'none'}"
    yield f"  {_describe_hardware(host)}"


def _describe_hardware(host: HostFacts) -> str:
    if not host.cuda or host.cuda.error:
        gpus = "no working CuPy, so no GPU"
    elif not host.cuda.driver:
        gpus = "no NVIDIA driver"
    else:
        linked = ", directly linked" if host.links.has_peers else ""
        gpus = f"GPUs: {host.cuda.gpus}{linked}; driver for CUDA {format_cuda_version(host.cuda.driver)}"
    return f"{gpus}; RDMA ports: {', '.join(host.links.rdma_ports) or 'none'}"


def _describe_device(worker: WorkerFacts) -> str:
    if gpu := worker.info.gpu:
        return f"{gpu.name}, {format_bytes(gpu.memory)}, {gpu.uuid}"
    limit = worker.info.host_memory
    return f"CPU, {format_bytes(limit) if limit else 'no memory limit'}"


def _describe_transport(route: RouteFacts) -> str:
    if route.error:
        return "no connection"
    lanes = ", ".join(route.lanes)
    return f"{route.protocol} ({lanes})" if lanes else route.protocol


def cluster_lines(cluster: ClusterFacts) -> Iterator[str]:
    """Yield the section on the cluster: each node with its workers, and the transports that tiles take."""
    yield f"Cluster at {cluster.scheduler}"
    node_of = {address: worker.info.node for address, worker in cluster.workers.items()}
    for node in sorted(set(node_of.values())):
        members = sorted(address for address in node_of if node_of[address] == node)
        yield f"  node {node}: {_describe_hardware(cluster.workers[members[0]].host)}"
        for address in members:
            yield f"    {address}  {_describe_device(cluster.workers[address])}"
    route_counts = Counter[tuple[bool, str]]()
    for route in cluster.routes:
        crosses_nodes = node_of[route.source] != node_of[route.target]
        route_counts[crosses_nodes, _describe_transport(route)] += 1
    for (crosses_nodes, transport), count in sorted(route_counts.items()):
        yield f"  tiles {'between' if crosses_nodes else 'within'} nodes: {transport}, on {count} tried"


def finding_lines(findings: Mapping[Finding, Sequence[str]]) -> Iterator[str]:
    """Yield each finding with its places and its remedy. Problems come before notes."""
    for finding in sorted(findings, key=lambda each: not each.is_problem):
        places = findings[finding]
        where = ", ".join(places[:_PLACES_SHOWN])
        if len(places) > _PLACES_SHOWN:
            where += f" and {len(places) - _PLACES_SHOWN} more"
        yield f"{'Problem' if finding.is_problem else 'Note'}: {finding.fault}."
        yield f"  On {where}."
        yield f"  {finding.remedy}"
    if not any(finding.is_problem for finding in findings):
        yield "No problem found."
