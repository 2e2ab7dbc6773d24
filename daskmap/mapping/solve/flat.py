"""The baseline that is blind to nodes: how it sees a machine, and where its devices really are."""

import math
from collections.abc import Sequence
from dataclasses import replace

from daskmap.mapping.schedule import StepMapping
from daskmap.topology import Topology

_UNLIMITED_BANDWIDTH = 1e30
"""This stands in for infinity, which `Rates` refuses."""


def flatten_topology(topology: Topology) -> Topology:
    """Make each device a node of its own, with an equal share of the real nodes' links."""
    nodes = len(topology.node_sizes)
    share = topology.rates.inter_node_bandwidth * nodes / topology.devices
    rates = replace(topology.rates, inter_node_bandwidth=share if nodes > 1 else _UNLIMITED_BANDWIDTH)
    return replace(topology, node_sizes=(1,) * topology.devices, rates=rates)


def map_onto_nodes(mappings: Sequence[StepMapping], topology: Topology) -> tuple[StepMapping, ...]:
    """Move mappings from the flattened machine to the real one, whose devices are numbered node by node.

    Where that makes two-level grids of them all, they are stated so, and their tiles are scattered as any plan's.
    """
    two_level = [_split_into_levels(mapping, topology.node_sizes[0]) for mapping in mappings]
    if topology.is_uniform and None not in two_level:
        return tuple(filter(None, two_level))
    return tuple(replace(mapping, packed=True) for mapping in mappings)


def _split_into_levels(mapping: StepMapping, node_size: int) -> StepMapping | None:
    """Turn the fastest factors of a flat mapping into device factors, or return None if its grid straddles nodes."""
    nodes = list(mapping.nodes)
    devices = list(mapping.devices)
    remaining = node_size
    for index in reversed(mapping.order):
        devices[index] = remaining if nodes[index] % remaining == 0 else nodes[index]
        if devices[index] > remaining:
            return None
        nodes[index] //= devices[index]
        remaining //= devices[index]
    if math.prod(nodes) > 1 and math.prod(devices) != node_size:
        return None
    return replace(mapping, nodes=tuple(nodes), devices=tuple(devices))
