"""Machines to plan for, and a cluster to run on."""

import operator
import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from daskmap.errors import check_limit
from daskmap.topology import Rates, Topology
from daskmap.words import format_bytes

if TYPE_CHECKING:
    from daskmap.runtime.cluster import Client


def parse_size(size: float | str, what: str) -> int:
    from dask.utils import parse_bytes

    try:
        count = parse_bytes(size if isinstance(size, str) else float(size))
    except (ValueError, TypeError, OverflowError):
        count = 0
    if count < 1 or isinstance(size, bool):
        raise ValueError(f"{what} must be a positive number of bytes, or text such as '500 MiB', not {size!r}")
    return count


def _count(value: Any, what: str) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{what} must be a positive integer, not {value!r}")
    return operator.index(value)


def _node_sizes(nodes: int, devices_per_node: int | Sequence[int]) -> tuple[int, ...]:
    check_limit("devices", _count(nodes, "nodes"))
    given = devices_per_node if isinstance(devices_per_node, Iterable) else [devices_per_node] * nodes
    sizes = tuple(_count(size, "devices_per_node") for size in given)
    if len(sizes) != nodes:
        raise ValueError(f"devices_per_node has {len(sizes)} entries, but nodes is {nodes}")
    return sizes


def _with_rates(rates: Rates, given: dict[str, Any]) -> Rates:
    names = [field.name for field in fields(Rates)]
    for name in given.keys() - set(names):
        raise TypeError(f"Machine has no figure {name!r}; it has device_memory, {', '.join(names)}")
    return replace(rates, **{name: float(value) for name, value in given.items()})


def calibrated(found: Topology, gpu: bool) -> Topology:
    """A cluster's topology, with the speeds from the calibration that Dask's configuration names, if any."""
    import dask.config

    if not (path := dask.config.get("daskmap.calibration", None)):
        return found
    from daskmap.report.calibration import load

    if (calibration := load(path)).gpu != gpu:
        theirs, ours = ("CPU", "GPU") if gpu else ("GPU", "CPU")
        raise ValueError(f"daskmap.calibration is {path}, which is of {theirs} workers, but these are {ours} workers")
    return replace(found, rates=calibration.topology.rates)


@dataclass(frozen=True, init=False, repr=False)
class Machine:
    """The nodes and devices to plan for, and their speeds.

    `device_memory` is what a plan may use of each device. The `rates` are, in bytes, flops and seconds:
    `flop_rate`, `memory_bandwidth`, `intra_node_bandwidth`, `inter_node_bandwidth`, `client_bandwidth`,
    `storage_bandwidth`, `latency` and `task_seconds`. They default to nominal figures for a cluster of H100 nodes.
    """

    _topology: Topology

    def __init__(
        self, nodes: int, devices_per_node: int | Sequence[int], device_memory: int | str = "80 GiB", **rates: float
    ) -> None:
        sizes, memory = _node_sizes(nodes, devices_per_node), parse_size(device_memory, "device_memory")
        object.__setattr__(self, "_topology", Topology(sizes, memory, _with_rates(Rates(), rates)))

    @classmethod
    def from_client(cls, client: "Client", **figures: Any) -> "Machine":
        """The cluster's workers as devices. Speeds come from `figures`, else `daskmap.calibration`, or are nominal."""
        from daskmap.runtime.cluster import ClusterBackend

        backend = ClusterBackend(client)
        return cls._of(calibrated(backend.topology, backend.gpu), **figures)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **figures: Any) -> "Machine":
        """What `daskmap calibrate` saved. `figures` replace any of the constructor's arguments, `nodes` too."""
        from daskmap.report.calibration import load

        return cls._of(load(path).topology, **figures)

    @classmethod
    def _of(cls, topology: Topology, **figures: Any) -> "Machine":
        sizes = topology.node_sizes
        if (
            not topology.is_uniform
            and figures.get("nodes", len(sizes)) != len(sizes)
            and "devices_per_node" not in figures
        ):
            raise ValueError(f"the machine has {topology}, so nodes= needs devices_per_node= too")
        own: dict[str, Any] = {"nodes": len(sizes), "devices_per_node": sizes[0] if topology.is_uniform else sizes}
        own |= {"device_memory": topology.device_memory, **asdict(topology.rates)}
        return cls(**own | figures)

    @property
    def nodes(self) -> int:
        return len(self._topology.node_sizes)

    @property
    def devices_per_node(self) -> int | tuple[int, ...]:
        """A tuple if the nodes are unequal."""
        return self._topology.node_sizes[0] if self._topology.is_uniform else self._topology.node_sizes

    @property
    def device_memory(self) -> int:
        return self._topology.device_memory

    def _repr_html_(self) -> str:
        from daskmap.report.html.views import of_machine

        return of_machine(self._topology)

    def __repr__(self) -> str:
        rates = ", ".join(f"{name}={value:.3g}" for name, value in asdict(self._topology.rates).items())
        return (
            f"Machine(nodes={self.nodes}, devices_per_node={self.devices_per_node}, "
            f"device_memory={format_bytes(self.device_memory)!r}, {rates})"
        )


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
    from daskmap.runtime.launch import default_devices, start_cluster

    if devices_per_node is None:
        devices_per_node = max(default_devices() // _count(nodes, "nodes"), 1)
    limit = None if memory_limit is None else parse_size(memory_limit, "memory_limit")
    return start_cluster(_node_sizes(nodes, devices_per_node), limit, cluster_options)
