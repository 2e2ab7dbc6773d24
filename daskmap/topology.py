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
_CPU_COPY_BANDWIDTH = 5e8
"""Over loopback sockets or from a fast disk, a CPU worker moves at least this many bytes a second by its own work."""
_CPU_CACHE_BYTES = 2.0**22
DURATIONS = ("latency", "task_seconds", "start_seconds", "dispatch_seconds")
"""The rates that are in seconds. Only these may be 0."""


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
    latency: float = 3e-4
    """The seconds of one message between two devices, however small."""
    task_seconds: float = 2e-5
    """What it costs a device to interpret one task of the graph. The devices do so in parallel."""
    host_bandwidth: float = 10e9
    """The bytes a second into a device, for a tile that the user's code has made in the host's memory."""
    half_precision_speedup: float = 14.0
    """How many times faster a product of float16 or bfloat16 is than one of float64."""
    start_seconds: float = 5e-3
    """The seconds that any run takes to get from the client to the devices and back."""
    dispatch_seconds: float = 3e-4
    """What one Dask task costs the scheduler, which handles them one at a time. A run has one for each device."""
    copy_bandwidth: float = 2.5e12
    """The bytes a second of pieces or files that keep a device's own cores busy. Overlap hides only the time beyond."""
    cache_bytes: float = 2.0**25
    """How large the blocks of a chain may be together, and still stay in a device's cache."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            may_be_zero = name in DURATIONS
            if not 0 <= value < math.inf or (value == 0 and not may_be_zero):
                raise ValueError(f"{name} must be finite and {'at least' if may_be_zero else 'above'} 0, not {value}")

    @property
    def message_seconds(self) -> float:
        """What each further piece of an exchange adds to a device's time.

        Half of a latency is the work of the event loop at one end, which handles one message at a time.
        """
        return self.task_seconds + self.latency / 2

    def idle_seconds_per_byte(self, bandwidth: float) -> float:
        """Return for how long a device only waits, for each byte that it moves at this bandwidth."""
        return max(1 / bandwidth - 1 / self.copy_bandwidth, 0.0)


def convert_scheduler_figures(latency: float, task_seconds: float) -> dict[str, float]:
    """Return the `DURATIONS` for a file of release 0.2.0, in which every kernel and every piece was a Dask task.

    Its `task_seconds` is that of a Dask task. Its `latency` is that of two such tasks in a row, where a run has one.
    Messages and instructions were never measured, and are nominal unless the file's figures are lower still.
    """
    nominal = Rates()
    return {
        "latency": min(latency, nominal.latency),
        "task_seconds": min(task_seconds, nominal.task_seconds),
        "start_seconds": latency / 2,
        "dispatch_seconds": task_seconds,
    }


def cpu_rates(threads: int) -> Rates:
    """Return nominal figures for CPU workers that talk over TCP."""
    return Rates(
        flop_rate=40e9 * threads,
        memory_bandwidth=8e9,
        intra_node_bandwidth=TCP_BANDWIDTH,
        inter_node_bandwidth=TCP_BANDWIDTH,
        client_bandwidth=TCP_BANDWIDTH,
        storage_bandwidth=7e8,
        host_bandwidth=4e9,
        half_precision_speedup=2.0,
        copy_bandwidth=_CPU_COPY_BANDWIDTH,
        cache_bytes=_CPU_CACHE_BYTES * threads,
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
    scatters_coarsely: bool = False
    """Whether shared tiles are scattered as if each piece were a Dask task. Plans of release 0.2.0 count on that."""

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
    """The measured bytes a second between two devices, and the seconds of one message."""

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
    start_seconds: float = Rates.start_seconds
    dispatch_seconds: float = Rates.dispatch_seconds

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
            start_seconds=self.start_seconds,
            dispatch_seconds=self.dispatch_seconds,
        )
        if links := [link for link in (self.within_nodes, self.between_nodes) if link]:
            rates = replace(
                rates,
                intra_node_bandwidth=links[0].bandwidth,
                inter_node_bandwidth=links[-1].bandwidth,
                latency=max(link.latency for link in links),
            )
        if not self.within_nodes:
            # Every byte is charged on its device's link too, so a slow network would count twice.
            rates = replace(rates, intra_node_bandwidth=max(rates.intra_node_bandwidth, _CPU_COPY_BANDWIDTH))
        return Topology(self.node_sizes, self.device_memory, rates)
