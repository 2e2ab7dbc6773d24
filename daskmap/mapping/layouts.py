"""Where one Mapping puts its boxes and its tiles."""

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
    is_shared = any(n not in axes and index.role not in (Role.WHOLE, Role.TIME) for n, index in enumerate(op.indices))
    itemsize = variable.dtype.itemsize
    whole_axes: tuple[int, ...] = ()
    if is_computed and op.combine and not op.combine.ufunc:
        # A function merges matching pieces of all the writes, so they must be scattered alike.
        itemsize = max(write.dtype.itemsize for write in op.writes)
        whole_axes = tuple(axis for axis, n in enumerate(axes) if n is not None and op.indices[n].role is Role.WHOLE)
    rates = topology.rates
    per_task = rates.task_seconds / itemsize
    return Sharding(
        axes,
        scattered=not (is_copied and is_shared),
        node_grain=per_task * rates.inter_node_bandwidth * max(topology.node_sizes),
        device_grain=per_task * rates.intra_node_bandwidth,
        items=op.items,
        whole_axes=whole_axes,
    )


def places_of(op: Op, mapping: StepMapping, topology: Topology) -> dict[Device, list[int]]:
    """For each device that takes part, which part of each index it computes."""
    at_node, at_device, present = Grids.of(op, mapping).locate(topology, every_device(topology))
    places = np.zeros((len(op.indices), *present.shape), np.int64)
    for index, devices in enumerate(mapping.devices):
        places[index] = at_node[index] * devices + at_device[index]
    return {device: places[:, device, 0, 0].tolist() for device in np.flatnonzero(present).tolist()}


def layout_of(program: Program, tensor: TensorId, schedule: Schedule) -> Layout:
    """Of a tensor that is resident, or that a step lays out."""
    if resident := program.tensors[tensor].layout:
        return resident
    (step, _), topology = program.layout_steps[tensor], schedule.topology
    op, mapping, sharding = program.steps[step].op, schedule.mappings[step], sharding_of(program, tensor, topology)
    boxes = Grids.of(op, mapping).tiles(topology, every_device(topology), sharding)
    present = boxes.present.ravel()
    for axis in boxes.lo:
        present = present & (boxes.lo[axis] < boxes.hi[axis]).ravel()
    cuts, number = [], np.zeros(present.sum(), np.int64)
    for axis, index in enumerate(sharding.axes):
        starts, position = np.unique(boxes.lo[axis].ravel()[present], return_inverse=True)
        cuts.append((*starts.tolist(), 1 if index is None else op.indices[index].extent))
        number = number * len(starts) + position
    holders: list[list[int]] = [[] for _ in range(number.max(initial=-1) + 1)]
    for tile, device in zip(number.tolist(), np.flatnonzero(present).tolist(), strict=True):
        holders[tile].append(device)
    return Layout(tuple(cuts), tuple(map(tuple, holders)), axes_with(mapping.order, sharding.axes))


def mapping_for_copy(op: Op, mapping: StepMapping, sharding: Sharding) -> StepMapping:
    """For a copy over the indices of `op`: the Mapping that leaves a tensor as `sharding` has it under `mapping`."""
    nodes, devices = list(mapping.nodes), list(mapping.devices)
    if sharding.scattered:
        # A grid has no scattered tiles, but one that cuts the tensor as finely comes close.
        nodes, devices = [1] * len(nodes), [1] * len(devices)
        for index, *factors in zip(sharding.axes, *Grids.of(op, mapping).scatter(sharding), strict=True):
            if index is not None:
                own_nodes, across, own_devices, inside = (int(factor[0]) for factor in factors)
                nodes[index] = own_nodes * across
                devices[index] = min(own_devices * inside, max(op.indices[index].extent // nodes[index], 1))
    return StepMapping(tuple(nodes), tuple(devices), (1,) * len(nodes), mapping.order, mapping.packed, False, (False,))
