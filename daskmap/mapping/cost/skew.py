"""How unevenly the rounds of an exchange load the links.

If rounds cut an axis along which the tensor's tiles lie on different devices, each round's panel comes from only some
of those, and the links of the others stand idle meanwhile.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from daskmap.mapping.cost.traffic import Exchange
from daskmap.mapping.space.grids import Grids, Sharding
from daskmap.program.items import Ints
from daskmap.program.layout import Layout
from daskmap.topology import Topology


def round_skew(exchange: Exchange, holder: Grids | None, grids: Grids, topology: Topology) -> tuple[Any, Any]:
    """Return how many times longer the links of devices take than if all rounds loaded them evenly, and those of nodes.

    Both are at least 1.
    """
    access = exchange.access
    axes = access.plain_axes(grids.op.extents, exchange.shape)
    if axes is None or not (grids.rounds[list(access.indices)] > 1).any():
        return 1.0, 1.0
    devices_along, nodes_along = _owners_along_axes(exchange, holder, grids, topology)
    device_skew: Any = 1.0
    node_skew: Any = 1.0
    for axis, index in enumerate(axes):
        if index is not None:
            rounds = grids.rounds[index]
            device_skew = device_skew * np.clip(devices_along[axis] / grids.parts[index], 1, rounds)
            # A node's devices work on different panels at once, which may come from different nodes.
            node_skew = node_skew * np.clip(nodes_along[axis] / grids.parts[index], 1, rounds)
    return device_skew, node_skew


def _owners_along_axes(exchange: Exchange, holder: Grids | None, grids: Grids, topology: Topology) -> tuple[Ints, Ints]:
    """Return among how many devices each axis is cut, and among how many nodes.

    Both are by (axis, mapping of the holder, mapping of the step).
    """
    if not isinstance(exchange.held, Sharding):
        devices, nodes = _resident_owners(exchange.held, topology)
        return devices[:, None, None], nodes[:, None, None]
    layout_grids = grids if holder is None else holder
    factors = layout_grids.axis_factors(exchange.held)
    devices = layout_grids.tile_counts(exchange.held)
    nodes = factors.nodes * factors.node_scatter
    missing_axis = 1 if holder is None else 2
    return np.expand_dims(devices, missing_axis), np.expand_dims(nodes, missing_axis)


@lru_cache(maxsize=64)
def _resident_owners(layout: Layout, topology: Topology) -> tuple[Ints, Ints]:
    """Return, for each axis, how many slabs of tiles differ in their devices, and how many in their nodes."""
    tile_counts = [len(cuts) - 1 for cuts in layout.cuts]
    devices = np.reshape([holders[0] for holders in layout.holders], tile_counts)

    def count_slabs(owners: Ints) -> Ints:
        return np.array([np.unique(owners, axis=axis).shape[axis] for axis in range(owners.ndim)])

    return count_slabs(devices), count_slabs(topology.node_array[devices])
