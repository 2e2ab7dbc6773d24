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
"""Nominal bytes a second through Dask's TCP or TLS, whose sockets run in one thread."""


@dataclass(frozen=True)
class Rates:
    """What work costs, in bytes, flops and seconds. The defaults are nominal figures for H100 nodes."""

    flop_rate: float = 50e12
    """Float64 GEMM on one device."""
    memory_bandwidth: float = 2.5e12
    intra_node_bandwidth: float = 300e9
    """Into one device, and out of it at the same time."""
    inter_node_bandwidth: float = 100e9
    """Into one node, and out of it at the same time. Its devices share it."""
    client_bandwidth: float = 1e9
    storage_bandwidth: float = 2e9
    """Between one device and the files that it reads or writes, decoding included."""
    latency: float = 1e-2
    """Of one exchange of tiles, however small: mostly round trips to the scheduler."""
    task_seconds: float = 3e-4
    """What a task costs Dask's scheduler, which handles them one at a time."""
    host_bandwidth: float = 10e9
    """Into a device, for a tile that the user's code has made in the host's memory."""
    half_precision_speedup: float = 14.0
    """Of a product of float16 or bfloat16, over one of float64."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            may_be_zero = name in ("latency", "task_seconds")
            if not 0 <= value < math.inf or (value == 0 and not may_be_zero):
                raise ValueError(f"{name} must be finite and {'at least' if may_be_zero else 'above'} 0, not {value}")


def cpu_rates(threads: int) -> Rates:
    """Nominal figures for CPU workers that talk over TCP."""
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
    """That the tiles of one device may take there."""
    relays_pieces: bool
    """Whether tiles pass through it between devices too, as they do without UCX."""


@dataclass(frozen=True)
class Topology:
    node_sizes: tuple[int, ...]
    """Devices in each node."""
    device_memory: int
    rates: Rates
    host: Host | None = None
    """Known for a cluster of GPU workers."""

    def __post_init__(self) -> None:
        if min(self.node_sizes, default=0) < 1:
            raise ValueError("a machine needs a node, and each node a device")
        check_limit("devices", self.devices)

    @cached_property
    def devices(self) -> int:
        return sum(self.node_sizes)

    @cached_property
    def is_uniform(self) -> bool:
        return len(set(self.node_sizes)) == 1

    @cached_property
    def node_of(self) -> tuple[int, ...]:
        return tuple(node for node, size in enumerate(self.node_sizes) for _ in range(size))

    @cached_property
    def node_array(self) -> NDArray[np.int64]:
        return np.array(self.node_of)

    @cached_property
    def members(self) -> NDArray[np.int64]:
        """The devices of each node, as rows padded with -1."""
        sizes = np.array(self.node_sizes)[:, None]
        seats = np.arange(sizes.max())
        return np.where(seats < sizes, np.cumsum(sizes, axis=0) - sizes + seats, -1)

    def groups_of(self, size: int, packed: bool) -> int:
        """How many groups of so many devices it has room for: as many as fit in each node, or else one a node."""
        sizes = self.node_sizes
        return sum(each // size for each in sizes) if packed else len(sizes) * (min(sizes) >= size)

    def __str__(self) -> str:
        nodes, size = len(self.node_sizes), self.node_sizes[0]
        if not self.is_uniform:
            return f"{nodes} nodes of {min(self.node_sizes)} to {max(self.node_sizes)} devices"
        return f"{format_count(nodes, 'node')} × {format_count(size, 'device')}"


@dataclass(frozen=True, slots=True)
class Link:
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
        """A kind of link that was not measured is taken to be like the other; the rest is nominal."""
        measured = ("flop_rate", "memory_bandwidth", "client_bandwidth", "task_seconds")
        rates = replace(Rates() if self.gpu else cpu_rates(1), **{name: getattr(self, name) for name in measured})
        if links := [link for link in (self.within_nodes, self.between_nodes) if link]:
            rates = replace(
                rates,
                intra_node_bandwidth=links[0].bandwidth,
                inter_node_bandwidth=links[-1].bandwidth,
                latency=max(link.latency for link in links),
            )
        return Topology(self.node_sizes, self.device_memory, rates)
