"""The text that `daskmap doctor` prints."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from daskmap.formatting import format_bytes
from daskmap.report.diagnosis import Finding, cuda_version
from daskmap.runtime.cluster.admin.diagnostics import ClusterFacts, HostFacts, RouteFacts, Versions, WorkerFacts

_PLACES_SHOWN = 4


def host_lines(host: HostFacts, versions: Versions) -> Iterator[str]:
    yield "This host"
    yield "  " + ", ".join(f"{name} {version}" for name, version in versions.items())
    yield f"  optional packages: {', '.join(host.installed) or 'none'}"
    yield f"  {_hardware(host)}"


def _hardware(host: HostFacts) -> str:
    if not host.cuda or host.cuda.error:
        gpus = "no working CuPy, so no GPU"
    elif not host.cuda.driver:
        gpus = "no NVIDIA driver"
    else:
        gpus = f"GPUs: {host.cuda.gpus}{', directly linked' * host.links.has_peers}"
        gpus += f"; driver for CUDA {cuda_version(host.cuda.driver)}"
    return f"{gpus}; RDMA ports: {', '.join(host.links.rdma_ports) or 'none'}"


def _device(worker: WorkerFacts) -> str:
    if gpu := worker.description.gpu:
        return f"{gpu.name}, {format_bytes(gpu.memory)}, {gpu.uuid}"
    limit = worker.description.host_memory
    return f"CPU, {format_bytes(limit) if limit else 'no memory limit'}"


def _transport(route: RouteFacts) -> str:
    return "no connection" if route.error else f"{route.protocol} ({', '.join(route.lanes)})".removesuffix(" ()")


def cluster_lines(cluster: ClusterFacts) -> Iterator[str]:
    yield f"Cluster at {cluster.scheduler}"
    node_of = {address: worker.description.node for address, worker in cluster.workers.items()}
    for node in sorted(set(node_of.values())):
        members = sorted(address for address in node_of if node_of[address] == node)
        yield f"  node {node}: {_hardware(cluster.workers[members[0]].host)}"
        yield from (f"    {address}  {_device(cluster.workers[address])}" for address in members)
    taken = Counter((node_of[each.source] != node_of[each.target], _transport(each)) for each in cluster.routes)
    for (crosses, transport), count in sorted(taken.items()):
        yield f"  tiles {'between' if crosses else 'within'} nodes: {transport}, on {count} tried"


def finding_lines(findings: Mapping[Finding, Sequence[str]]) -> Iterator[str]:
    for finding in sorted(findings, key=lambda each: not each.is_problem):
        places, more = findings[finding][:_PLACES_SHOWN], len(findings[finding]) - _PLACES_SHOWN
        yield f"{'Problem' if finding.is_problem else 'Note'}: {finding.fault}."
        yield f"  On {', '.join(places)}{f' and {more} more' * (more > 0)}."
        yield f"  {finding.remedy}"
    if not any(finding.is_problem for finding in findings):
        yield "No problem found."
