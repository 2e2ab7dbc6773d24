"""A cluster to run on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from daskmap.api.arguments import node_sizes_of, parse_size, positive_count

if TYPE_CHECKING:
    from daskmap.runtime.cluster.backend import Client


def local_cluster(
    nodes: int = 1,
    devices_per_node: int | Sequence[int] | None = None,
    memory_limit: int | str | None = None,
    **cluster_options: Any,
) -> AbstractContextManager["Client"]:
    """A Dask cluster on loopback, as a context manager that yields its client.

    The workers are Dask-CUDA's where it is installed and finds GPUs, which they share if they outnumber them;
    otherwise they are CPU processes that share out the cores. `nodes` above 1 labels them as separate nodes.
    `memory_limit` is each worker's limit of host memory. Other options, such as `protocol="ucx"`, go to
    `LocalCluster` or `LocalCUDACluster`.
    """
    from daskmap.runtime.cluster.admin.launch import default_devices, start_cluster

    if devices_per_node is None:
        devices_per_node = max(default_devices() // positive_count(nodes, "nodes"), 1)
    limit = None if memory_limit is None else parse_size(memory_limit, "memory_limit")
    return start_cluster(node_sizes_of(nodes, devices_per_node), limit, cluster_options)
