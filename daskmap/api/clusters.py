"""Starts a cluster on this host."""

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
    """Start a Dask cluster on loopback, for the length of a `with` block.

    The workers are Dask-CUDA's where it is installed and finds GPUs, which they share if they outnumber them.
    Otherwise they are CPU processes that share out the cores. Either way they are processes, so a script needs the
    `if __name__ == "__main__":` guard.

    Parameters
    ----------
    nodes : int, default 1
        The number of nodes. All are on this host, and the workers are only labelled as if they were apart.
    devices_per_node : int or sequence of int, optional
        The workers in every node, or in each. By default the nodes share one worker for each GPU; without GPUs, one for
        every eight cores, and two at least if there are two cores.
    memory_limit : int or str, optional
        Each worker's limit of host memory, in bytes or as text such as "4 GiB". By default, an equal share.
    **cluster_options
        Passed to `LocalCluster` or `LocalCUDACluster`, such as `protocol="ucx"`.

    Returns
    -------
    context manager
        It yields the cluster's `dask.distributed.Client`, which is the current one within the block.

    Examples
    --------
    >>> with dm.local_cluster(nodes=2, devices_per_node=1):
    ...     dm.ones((100, 100)).sum().compute(spread=True)
    np.float64(10000.0)
    """
    from daskmap.runtime.cluster.admin.launch import default_devices, start_cluster

    if devices_per_node is None:
        devices_per_node = max(default_devices() // positive_count(nodes, "nodes"), 1)
    limit = None if memory_limit is None else parse_size(memory_limit, "memory_limit")
    return start_cluster(node_sizes_of(nodes, devices_per_node), limit, cluster_options)
