"""Nodes, devices and the links between them, as plain data."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from daskmap.errors import check_limit
from daskmap.formatting import format_count

Device = int
"""Devices are numbered node by node, from 0."""

TCP_BANDWIDTH = 1e9
"""The nominal bytes a second through Dask's TCP or TLS, whose sockets run in one thread."""


@dataclass(frozen=True)
class Rates:
    """What work costs, in bytes, flops and seconds. The defaults are nominal figures for H100 nodes."""

    flop_rate: float = 50e12
    """The flops a second of a float64 GEMM on one device."""
    memory_bandwidth: float = 2.5e12
    intra_node_bandwidth: float = 300e9
    """The bytes a second into one device, and out of it at the same time."""
    inter_node_bandwidth: float = 100e9
    """The bytes a second into one node, and out of it at the same time. Its devices share it."""
    client_bandwidth: float = 1e9
    storage_bandwidth: float = 2e9
    """The bytes a second between one device and the files that it reads or writes, decoding included."""
    latency: float = 1e-2
    """The seconds of one exchange of tiles, however small. They are mostly round trips to the scheduler."""
    task_seconds: float = 3e-4
    """What a task costs Dask's scheduler, which handles them one at a time."""
    host_bandwidth: float = 10e9
    """The bytes a second into a device, for a tile that the user's code has made in the host's memory."""
    half_precision_speedup: float = 14.0
    """How many times faster a product of float16 or bfloat16 is than one of float64."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            may_be_zero = name in ("latency", "task_seconds")
            if not 0 <= value < math.inf or (value == 0 and not may_be_zero):
                raise ValueError(f"{name} must be finite and {'at least' if may_be_zero else 'above'} 0, not {value}")


def cpu_rates(threads: int) -> Rates:
    """Return nominal figures for CPU workers that talk over TCP."""
    return Rates(
        flop_rate=40e9 * threads,
        memory_bandwidth=8e9,
        intra_node_bandwidth=TCP_BANDWIDTH,
        inter_node_bandwidth=TCP_BANDWIDTH,
        client_bandwidth=TCP_BANDWIDTH,
        storage_bandwidth=7e8,
        task_seconds=7e-4,
        host_bandwidth=4e9,
        half_precision_speedup=2.0,
    )


@dataclass(frozen=True, slots=True)
class Host:
    """What lies between a GPU and all that cannot read its memory: files, the client, and perhaps the other GPUs."""

    memory: int
    """The bytes that the tiles of one device may take on the host."""
    relays_pieces: bool
    """Whether tiles pass through it between devices too, as they do without UCX."""


@dataclass(frozen=True)
class Topology:
    """A machine as the mapper sees it: nodes of devices that are all alike."""

    node_sizes: tuple[int, ...]
    """The number of devices in each node."""
    device_memory: int
    rates: Rates
    host: Host | None = None
    """The host of each device. Only a cluster of GPU workers has one."""

    def __post_init__(self) -> None:
        if min(self.node_sizes, default=0) < 1:
            raise ValueError("a machine needs a node, and each node a device")
        check_limit("devices", self.devices)

    @cached_property
    def devices(self) -> int:
        return sum(self.node_sizes)

    @cached_property
    def is_uniform(self) -> bool:
        """Whether all nodes have the same number of devices."""
        return len(set(self.node_sizes)) == 1

    @cached_property
    def node_of(self) -> tuple[int, ...]:
        """The node of each device."""
        return tuple(node for node, size in enumerate(self.node_sizes) for _ in range(size))

    @cached_property
    def node_array(self) -> NDArray[np.int64]:
        """The same as `node_of`, as an array."""
        return np.array(self.node_of)

    @cached_property
    def devices_by_node(self) -> NDArray[np.int64]:
        """The devices of each node, as rows padded with -1."""
        sizes = np.array(self.node_sizes)[:, None]
        first_devices = np.cumsum(sizes, axis=0) - sizes
        ranks = np.arange(sizes.max())
        return np.where(ranks < sizes, first_devices + ranks, -1)

    def count_groups(self, size: int, packed: bool) -> int:
        """Return how many groups of `size` devices fit: as many as each node holds if `packed`, or else one a node."""
        if packed:
            return sum(node_size // size for node_size in self.node_sizes)
        return len(self.node_sizes) if size <= min(self.node_sizes) else 0

    def __str__(self) -> str:
        nodes = len(self.node_sizes)
        if not self.is_uniform:
            return f"{nodes} nodes of {min(self.node_sizes)} to {max(self.node_sizes)} devices"
        return f"{format_count(nodes, 'node')} × {format_count(self.node_sizes[0], 'device')}"


@dataclass(frozen=True, slots=True)
class Link:
    """The measured bytes a second and seconds of latency between two devices."""

    bandwidth: float
    latency: float


@dataclass(frozen=True)
class Calibration:
    """What was measured on one cluster, in the units of `Rates`. It has no link of a kind that the cluster lacked."""

    node_sizes: tuple[int, ...]
    device_memory: int
    gpu: bool
    protocol: str
    flop_rate: float
    memory_bandwidth: float
    within_nodes: Link | None
    between_nodes: Link | None
    client_bandwidth: float
    task_seconds: float

    def __post_init__(self) -> None:
        if self.topology.device_memory < 1:
            raise ValueError(f"device_memory must be above 0, not {self.device_memory}")

    @cached_property
    def topology(self) -> Topology:
        """The measured machine. A kind of link that it lacked is taken to be like the other; the rest is nominal."""
        rates = replace(
            Rates() if self.gpu else cpu_rates(1),
            flop_rate=self.flop_rate,
            memory_bandwidth=self.memory_bandwidth,
            client_bandwidth=self.client_bandwidth,
            task_seconds=self.task_seconds,
        )
        if links := [link for link in (self.within_nodes, self.between_nodes) if link]:
            rates = replace(
                rates,
                intra_node_bandwidth=links[0].bandwidth,
                inter_node_bandwidth=links[-1].bandwidth,
                latency=max(link.latency for link in links),
            )
        return Topology(self.node_sizes, self.device_memory, rates)
