"""Chooses the nodes and devices at which the traffic of an exchange is counted: all of them, or a sample."""

from dataclasses import dataclass
from functools import lru_cache

from daskmap.topology import Topology

_MAX_UNSAMPLED_DEVICES = 16
_SAMPLE_FRACTIONS = (0.09, 0.21, 0.43, 0.7, 1.0)
_SMALL_MAPPING_DEVICES = 8
_SMALL_MAPPING_NODES = 6
"""A sample for mappings of mixed sizes has every device, and every node, that the mappings up to these sizes use."""


@dataclass(frozen=True, slots=True)
class Probes:
    """The nodes and devices at which traffic is counted."""

    nodes: tuple[int, ...]
    devices: tuple[int, ...]
    is_sample: bool
    """Whether some are left out. The busiest of all may then be missed, so costs come out as lower bounds."""


def samples_every_device(topology: Topology) -> bool:
    """Return whether the machine is so small that costs on a sample are exact."""
    return topology.devices <= _MAX_UNSAMPLED_DEVICES


@lru_cache(maxsize=1024)
def choose_probes(topology: Topology, nodes: int, devices_per_node: int, exact: bool, has_mixed_sizes: bool) -> Probes:
    """Return the probes for an exchange among the first so many devices of the first so many nodes.

    Mappings of mixed sizes need a sample that is dense at the start, where the small ones lie.
    """
    members = topology.devices_by_node[:nodes, :devices_per_node]
    devices = members[members >= 0]
    if exact or len(devices) <= _MAX_UNSAMPLED_DEVICES:
        return Probes(tuple(range(nodes)), tuple(devices.tolist()), is_sample=False)

    sizes = [min(size, devices_per_node) for size in topology.node_sizes]
    sampled_nodes = _sample(nodes)
    # Each place is a node and a rank within it: several in the first node, and a different one in each sampled node.
    places = [(0, rank) for rank in (*_sample(sizes[0])[::2], sizes[0] - 1)]
    places += [(node, (3 * n + 1) % sizes[node]) for n, node in enumerate(sampled_nodes)]
    if has_mixed_sizes:
        for node in range(min(nodes, _SMALL_MAPPING_DEVICES)):
            ranks = min(sizes[node], _SMALL_MAPPING_DEVICES // (node + 1))
            places += [(node, rank) for rank in range(ranks)]
        sampled_nodes = sorted({*sampled_nodes, *range(min(nodes, _SMALL_MAPPING_NODES))})
    sampled_devices = sorted({int(members[place]) for place in places})
    return Probes(tuple(sampled_nodes), tuple(sampled_devices), is_sample=True)


def _sample(count: int) -> list[int]:
    """Return a few of `range(count)`, spaced so that in any grid some of them differ in each coordinate."""
    spaced = (int((count - 1) * fraction) for fraction in _SAMPLE_FRACTIONS)
    return sorted({*range(min(count, 3)), *spaced})
