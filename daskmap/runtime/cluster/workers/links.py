"""The nominal speeds of the links between GPU workers, from their protocol and their hardware."""

from collections.abc import Sequence
from dataclasses import replace

from daskmap.runtime.cluster.workers.setup import WorkerInfo
from daskmap.topology import TCP_BANDWIDTH, Rates

_PCIE_BANDWIDTH = 25e9
"""Bytes a second between two GPUs that reach each other without NVLink, or from a GPU through an RDMA card."""


def gpu_rates(workers: Sequence[WorkerInfo]) -> Rates:
    """Return the rates of these workers, in which each kind of link is as slow as its slowest instance.

    Without UCX, every tile goes through the host and a socket.
    """
    nodes: dict[str, list[WorkerInfo]] = {}
    for worker in workers:
        nodes.setdefault(worker.node, []).append(worker)
    within = min(map(_bandwidth_within, nodes.values()))
    if len({worker.host for worker in workers}) == 1:  # The nodes are only labels.
        between = min(_bandwidth_within(workers), Rates().inter_node_bandwidth)
    else:
        between = Rates().inter_node_bandwidth if all(map(_has_rdma, workers)) else TCP_BANDWIDTH
    return replace(Rates(), intra_node_bandwidth=within, inter_node_bandwidth=between)


def _has_rdma(worker: WorkerInfo) -> bool:
    return bool(worker.ucx_links and worker.ucx_links.has_verbs)


def _bandwidth_within(workers: Sequence[WorkerInfo]) -> float:
    """Return the bandwidth among the workers of one node."""
    links = [worker.ucx_links for worker in workers if worker.ucx_links and worker.ucx_links.has_ipc]
    # Two Pods on one machine have different hostnames, and cannot reach each other's GPUs.
    share_a_host = len({worker.host for worker in workers}) == 1
    if share_a_host and len(links) == len(workers):
        share_a_gpu = len({worker.gpu for worker in workers}) == 1
        if share_a_gpu or all(each.has_peers and each.has_nvlink for each in links):
            return Rates().intra_node_bandwidth
        if all(each.has_peers for each in links):
            return _PCIE_BANDWIDTH
    return _PCIE_BANDWIDTH if all(map(_has_rdma, workers)) else TCP_BANDWIDTH
