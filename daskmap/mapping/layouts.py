"""Where one mapping puts the boxes of its step, and the tiles of the tensors that the step lays out.

Each index is cut as evenly as its extent allows, and devices that get no box stay idle. If nodes are of unequal size,
each takes as many groups of devices as it can hold, so its share follows its size.
"""

from dataclasses import replace

import numpy as np

from daskmap.mapping.schedule import Schedule, StepMapping
from daskmap.mapping.space.grids import Grids, Sharding, every_device
from daskmap.program.access import axes_with
from daskmap.program.layout import Layout
from daskmap.program.op import Op, Role
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin
from daskmap.topology import Device, Topology


def sharding_of(program: Program, tensor: TensorId, topology: Topology) -> Sharding:
    """Return how a tensor lies under any mapping of the step that lays it out."""
    step, axes = program.layout_steps[tensor]
    op = program.steps[step].op
    variable = program.tensors[tensor]
    is_computed = variable.origin is Origin.COMPUTED
    is_copied = variable.origin is Origin.COPIES or (is_computed and op.combine is None)
    other_roles = (index.role for n, index in enumerate(op.indices) if n not in axes)
    is_shared = any(role not in (Role.WHOLE, Role.TIME) for role in other_roles)
    itemsize = variable.dtype.itemsize
    whole_axes: tuple[int, ...] = ()
    if is_computed and op.combine and not op.combine.ufunc:
        # A function merges matching pieces of all the writes, so they must be scattered alike.
        itemsize = max(write.dtype.itemsize for write in op.writes)
        whole_indices = {n for n, index in enumerate(op.indices) if index.role is Role.WHOLE}
        whole_axes = tuple(axis for axis, index in enumerate(axes) if index in whole_indices)
    rates = topology.rates
    node_seconds = device_seconds = rates.message_seconds
    if topology.scatters_coarsely:
        device_seconds = rates.dispatch_seconds
        node_seconds = rates.dispatch_seconds * max(topology.node_sizes)
    return Sharding(
        axes,
        is_scattered=not (is_copied and is_shared),
        node_grain=node_seconds * rates.inter_node_bandwidth / itemsize,
        device_grain=device_seconds * rates.intra_node_bandwidth / itemsize,
        is_coarse=topology.scatters_coarsely,
        items=op.items,
        whole_axes=whole_axes,
    )


def device_coordinates(op: Op, mapping: StepMapping, topology: Topology) -> dict[Device, list[int]]:
    """Return, for each device that takes part, which part of each index it computes."""
    at_node, at_device, present = Grids.of(op, mapping).locate(topology, every_device(topology))
    coordinates = np.zeros((len(op.indices), *present.shape), np.int64)
    for index, devices in enumerate(mapping.devices):
        coordinates[index] = at_node[index] * devices + at_device[index]
    return {device: coordinates[:, device, 0, 0].tolist() for device in np.flatnonzero(present).tolist()}


def layout_of(program: Program, tensor: TensorId, schedule: Schedule) -> Layout:
    """Return the layout of a tensor that is resident, or that a step lays out."""
    if settled := program.tensors[tensor].layout:
        return settled
    topology = schedule.topology
    step, _ = program.layout_steps[tensor]
    op = program.steps[step].op
    mapping = schedule.mappings[step]
    sharding = sharding_of(program, tensor, topology)
    tiles = Grids.of(op, mapping).held_tiles(topology, every_device(topology), sharding)
    has_tile = tiles.present.ravel()
    for axis in tiles.lo:
        has_tile = has_tile & (tiles.lo[axis] < tiles.hi[axis]).ravel()

    cuts = []
    tile_numbers = np.zeros(has_tile.sum(), np.int64)
    for axis, index in enumerate(sharding.axes):
        starts, position = np.unique(tiles.lo[axis].ravel()[has_tile], return_inverse=True)
        extent = 1 if index is None else op.indices[index].extent
        cuts.append((*starts.tolist(), extent))
        tile_numbers = tile_numbers * len(starts) + position
    holders: list[list[int]] = [[] for _ in range(tile_numbers.max(initial=-1) + 1)]
    for tile, device in zip(tile_numbers.tolist(), np.flatnonzero(has_tile).tolist(), strict=True):
        holders[tile].append(device)
    return Layout(tuple(cuts), tuple(map(tuple, holders)), axes_with(mapping.order, sharding.axes))


def mapping_for_copy(op: Op, mapping: StepMapping, sharding: Sharding) -> StepMapping:
    """Return a mapping for a copy over the indices of `op`, which leaves a tensor where `mapping` would lay it out."""
    nodes = list(mapping.nodes)
    devices = list(mapping.devices)
    ones = (1,) * len(nodes)
    if sharding.is_scattered:
        # A grid has no scattered tiles, but one that cuts the tensor as finely comes close.
        nodes = list(ones)
        devices = list(ones)
        factors = Grids.of(op, mapping).axis_factors(sharding)
        for axis, index in enumerate(sharding.axes):
            if index is not None:
                nodes[index] = int(factors.nodes[axis, 0] * factors.node_scatter[axis, 0])
                parts_in_node = int(factors.devices[axis, 0] * factors.device_scatter[axis, 0])
                length_in_node = max(op.indices[index].extent // nodes[index], 1)
                devices[index] = min(parts_in_node, length_in_node)
    return replace(mapping, nodes=tuple(nodes), devices=tuple(devices), rounds=ones, even=False, reuses=(False,))
