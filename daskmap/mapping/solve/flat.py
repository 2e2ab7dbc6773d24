"""The baseline that is blind to nodes: how it sees a machine, and where its devices really are."""

import math
from collections.abc import Sequence
from dataclasses import replace

from daskmap.mapping.schedule import StepMapping
from daskmap.topology import Topology


def flatten_topology(topology: Topology) -> Topology:
    """Each device a node of its own, with an equal share of the real nodes' links."""
    rates, nodes = topology.rates, len(topology.node_sizes)
    share = rates.inter_node_bandwidth * nodes / topology.devices if nodes > 1 else 1e30
    return replace(topology, node_sizes=(1,) * topology.devices, rates=replace(rates, inter_node_bandwidth=share))


def map_onto_nodes(mappings: Sequence[StepMapping], topology: Topology) -> tuple[StepMapping, ...]:
    """Mappings for the flattened machine, on the real one, whose devices are numbered node by node.

    Where that makes two-level grids of them all, they are stated so, and their tiles are scattered as any plan's.
    """
    split = [_two_level(mapping, topology.node_sizes[0]) for mapping in mappings]
    if topology.is_uniform and None not in split:
        return tuple(filter(None, split))
    return tuple(replace(mapping, packed=True) for mapping in mappings)


def _two_level(mapping: StepMapping, node_size: int) -> StepMapping | None:
    nodes, devices, room = list(mapping.nodes), list(mapping.devices), node_size
    for index in reversed(mapping.order):
        devices[index] = room if nodes[index] % room == 0 else nodes[index]
        if devices[index] > room:
            return None
        nodes[index] //= devices[index]
        room //= devices[index]
    if math.prod(nodes) > 1 and math.prod(devices) != node_size:
        return None
    return replace(mapping, nodes=tuple(nodes), devices=tuple(devices))
