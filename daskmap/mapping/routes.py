"""The routes along which pieces of a tensor travel between its tiles and the devices that use them.

Gathering an operand follows a route from its root. Merging partial results follows it towards the root.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from daskmap.program.box import Box
from daskmap.program.layout import Layout
from daskmap.topology import Device, Topology

FAN_OUT = 4
"""The most nodes, and the most devices of its own node, to which one device sends one piece."""


@dataclass(frozen=True, slots=True)
class Route:
    """One piece of one tile, and a tree that takes it to each device that wants it and lacks it."""

    tile: int
    box: Box
    hops: tuple[tuple[Device, Device], ...]
    """Pairs of a parent and a child, parents first. The roots hold the tile. A piece enters each node once."""


def find_routes(layout: Layout, box: Box, devices: Sequence[Device], topology: Topology) -> Iterator[Route]:
    """Yield a Route for each piece of a box that all of `devices` use."""
    by_node: dict[int, list[Device]] = {}
    for device in devices:
        by_node.setdefault(topology.node_of[device], []).append(device)
    pieces = list(layout.pieces(box))
    for number, (tile, piece) in enumerate(pieces):
        holders = layout.holders[tile]
        # One device of each node is its gateway: it holds the piece, or receives it from another node.
        gateways = {topology.node_of[holder]: holder for holder in holders}
        # Each piece takes another way, so that relays and gateways fall evenly on all devices.
        remote = [members[number % len(members)] for node, members in by_node.items() if node not in gateways]
        root = holders[(number + devices[0]) % len(holders)]
        hops = _tree_hops(root, _rotate(remote, number * len(remote) // len(pieces)))
        gateways |= {topology.node_of[device]: device for device in remote}
        for node, members in by_node.items():
            local = [device for device in members if device != gateways[node] and device not in holders]
            hops += _tree_hops(gateways[node], _rotate(local, number))
        yield Route(tile, piece, tuple(hops))


def _rotate(devices: list[Device], by: int) -> list[Device]:
    by %= max(len(devices), 1)
    return devices[by:] + devices[:by]


def _tree_hops(root: Device, others: list[Device]) -> list[tuple[Device, Device]]:
    devices = [root, *others]
    return [(devices[position // FAN_OUT], child) for position, child in enumerate(others)]
