"""Many Mappings of one Op as arrays, and the boxes that they give to each device.

The last axis of every array runs over the Mappings. The cost model asks about thousands of them and a few
devices; the lowering asks about one Mapping and every device.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskmap.mapping.schedule import Mapping
from daskmap.program.access import Access, Axes
from daskmap.program.box import Box, Layout
from daskmap.program.op import Op
from daskmap.topology import Device, Topology

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

MAX_SCATTER = 16
"""A tile that many devices share is scattered over at most this many. Each piece costs each of them a task."""


@dataclass(frozen=True, slots=True)
class Boxes:
    """Arrays of shape (owner, slot, mapping). An owner is a device or a node; its boxes are disjoint."""

    lo: dict[int, Ints]
    hi: dict[int, Ints]
    present: Bools


@dataclass(frozen=True, slots=True)
class Holding:
    """How the Mapping of an Op lays out one of its tensors."""

    axes: Axes
    scattered: bool
    """Whether the devices that share a tile each hold a piece of it, rather than a copy."""


@dataclass(frozen=True, eq=False)
class Grids:
    op: Op
    order: tuple[int, ...]
    packed: bool
    nodes: Ints
    devices: Ints
    rounds: Ints
    reuses: Bools

    @classmethod
    def of(cls, op: Op, mapping: Mapping) -> "Grids":
        factors = (np.array(f, np.int64)[:, None] for f in (mapping.nodes, mapping.devices, mapping.rounds))
        nodes, devices, rounds = factors
        return cls(
            op, mapping.order, mapping.packed, nodes, devices, rounds, np.array(mapping.reuses, bool)[:, None]
        )

    def mapping(self, row: int) -> Mapping:
        nodes, devices, rounds, reuses = (tuple(array[:, row].tolist()) for array in self._arrays)
        return Mapping(nodes, devices, rounds, self.order, self.packed, reuses)

    def take(self, rows: Any) -> "Grids":
        return Grids(self.op, self.order, self.packed, *(array[:, rows] for array in self._arrays))  # type: ignore[arg-type]

    def joined(self, *others: "Grids") -> "Grids":
        arrays = zip(*(each._arrays for each in (self, *others)), strict=True)
        return Grids(self.op, self.order, self.packed, *map(np.hstack, arrays))  # type: ignore[arg-type]

    def __len__(self) -> int:
        return self.nodes.shape[1]

    @property
    def _arrays(self) -> tuple[NDArray[Any], ...]:
        return self.nodes, self.devices, self.rounds, self.reuses

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for Grids that give the same boxes."""
        shape = self.op.indices, self.order, self.packed, len(self)
        return *shape, *(array.tobytes() for array in self._arrays[:3])

    @cached_property
    def extents(self) -> Ints:
        return np.array(self.op.extents, np.int64)[:, None]

    @cached_property
    def parts(self) -> Ints:
        return self.nodes * self.devices

    @cached_property
    def groups(self) -> Ints:
        return self.nodes.prod(axis=0)

    @cached_property
    def group_size(self) -> Ints:
        return self.devices.prod(axis=0)

    @cached_property
    def device_count(self) -> Ints:
        return self.groups * self.group_size

    @cached_property
    def by_node(self) -> tuple["Grids", Ints]:
        """The distinct node grids, and which of them each Mapping has."""
        _, first, which = np.unique(self.nodes, axis=1, return_index=True, return_inverse=True)
        coarse = self.take(first if len(first) else [0])
        return replace(coarse, devices=np.ones_like(coarse.devices)), which.reshape(-1)

    @cached_property
    def _round_lengths(self) -> Floats:
        return np.ceil(self.extents / (self.parts * self.rounds))

    def tile_size(self, indices: Sequence[int]) -> Floats:
        """Elements in the largest box that one round takes from these indices."""
        return self._round_lengths[list(indices)].prod(axis=0)

    def spare(self, indices: Iterable[int | None]) -> list[int]:
        """The indices that are not among these, slowest first."""
        used = set(indices)
        return [index for index in self.order if index not in used]

    def passes(self, access: Access) -> Ints:
        """How often a device gathers each element: a round keeps only what the round before it read."""
        passes, outer = np.ones((2, len(self)), np.int64)
        for index in self.op.loop_order:
            if index in access.indices:
                passes = np.where(self.rounds[index] > 1, outer, passes)
            else:
                outer = outer * self.rounds[index]
        return passes

    def strides(self, factors: Ints) -> Ints:
        strides = np.ones_like(factors)
        for outer, inner in zip(self.order[-2::-1], self.order[:0:-1], strict=True):
            strides[outer] = strides[inner] * factors[inner]
        return strides

    def _locate(self, topology: Topology, devices: Ints) -> tuple[Ints, Ints, Bools]:
        """For an (owner, slot) array of devices: their node and device coordinates, and whether they take part."""
        node = np.array(topology.node_of)[devices]
        seat = (devices - topology.members[node, 0])[..., None]
        if self.packed:
            sizes, which = np.unique(self.group_size, return_inverse=True)
            room = np.array(topology.node_sizes)[:, None] // sizes
            local, seat = np.divmod(seat, self.group_size)
            group = (np.cumsum(room, axis=0) - room)[node][..., which] + local
            present = local < room[node][..., which]
        else:
            group, present = node[..., None], seat < self.group_size
        present = present & (group < self.groups) & (devices >= 0)[..., None]
        at_node = group // self.strides(self.nodes)[:, None, None] % self.nodes[:, None, None]
        at_device = seat // self.strides(self.devices)[:, None, None] % self.devices[:, None, None]
        return at_node, at_device, present

    def cells(self, topology: Topology, devices: Ints, indices: Iterable[int]) -> Boxes:
        """The boxes that these devices compute, along these indices."""
        at_node, at_device, present = self._locate(topology, devices)
        cuts = {
            i: (self.op.indices[i].extent, self.parts[i], at_node[i] * self.devices[i] + at_device[i])
            for i in indices
        }
        return _boxes(cuts, present)

    def scatter(self, holding: Holding) -> tuple[Ints, Ints, Ints, Ints]:
        """For each axis of the tensor: parts from the node factors, from scattering among the nodes that
        share a tile, from the device factors, and from scattering inside a node. Each divides the one before.
        """
        rows = [len(self.nodes) if index is None else index for index in holding.axes]
        one = np.ones((1, len(self)), np.int64)
        nodes, devices = (np.vstack([factors, one])[rows] for factors in (self.nodes, self.devices))
        if not holding.scattered or not rows:
            return nodes, np.ones_like(nodes), devices, np.ones_like(nodes)
        spare, lengths = self.spare(holding.axes), np.vstack([self.extents, [[1]]])[rows] // nodes
        across = _fan(lengths, np.minimum(self.nodes[spare].prod(axis=0), MAX_SCATTER))
        room = MAX_SCATTER // across.prod(axis=0)
        inside = _fan(lengths // (across * devices), np.minimum(self.devices[spare].prod(axis=0), room))
        return nodes, across, devices, inside

    def tile_counts(self, holding: Holding) -> Ints:
        """For each axis of the tensor."""
        nodes, across, devices, inside = self.scatter(holding)
        return nodes * across * devices * inside

    def tiles(self, topology: Topology, devices: Ints, holding: Holding) -> Boxes:
        """The tiles that these devices hold, by axis of the tensor."""
        at_node, at_device, present = self._locate(topology, devices)
        nodes, across, own, inside = self.scatter(holding)
        node_rank: Any = 0
        device_rank: Any = 0
        if holding.scattered:
            for index in self.spare(holding.axes):
                node_rank = node_rank * self.nodes[index] + at_node[index]
                device_rank = device_rank * self.devices[index] + at_device[index]
            present = present & (node_rank < across.prod(axis=0)) & (device_rank < inside.prod(axis=0))
        cuts = {}
        for axis, index in enumerate(holding.axes):
            node, device, extent = (
                (0, 0, 1)
                if index is None
                else (at_node[index], at_device[index], self.op.indices[index].extent)
            )
            position = node * across[axis] + node_rank % across[axis]
            position = (position * own[axis] + device) * inside[axis] + device_rank % inside[axis]
            cuts[axis] = extent, nodes[axis] * across[axis] * own[axis] * inside[axis], position
        return _boxes(cuts, present)


def _fan(lengths: Ints, sharers: Ints) -> Ints:
    """Cut one axis among the sharers: the first that divides well, which keeps pieces contiguous, or the longest."""
    suits = (lengths >= 8 * sharers) | ((lengths % sharers == 0) & (lengths > 0))
    axis = np.where(suits.any(axis=0), suits.argmax(axis=0), lengths.argmax(axis=0))
    return np.where(np.arange(len(lengths))[:, None] == axis, np.clip(lengths, 1, sharers), 1)


def _boxes(cuts: dict[int, tuple[int, Ints, Ints]], present: Bools) -> Boxes:
    lo, hi = {}, {}
    number = np.zeros(present.shape, np.int64)
    for key, (extent, parts, position) in cuts.items():
        position = np.broadcast_to(position, present.shape)
        lo[key], hi[key] = position * extent // parts, (position + 1) * extent // parts
        number = number * parts + position
    for slot in range(1, present.shape[1]):  # A node counts once a box that several of its devices have.
        repeats = present[:, :slot] & (number[:, :slot] == number[:, slot, None])
        present[:, slot] &= ~repeats.any(axis=1)
    return Boxes(lo, hi, present)


def every_device(topology: Topology) -> Ints:
    return np.arange(topology.devices)[:, None]


def cells_of(op: Op, mapping: Mapping, topology: Topology) -> dict[Device, Box]:
    """The box of the index space that each device computes."""
    boxes = Grids.of(op, mapping).cells(topology, every_device(topology), range(len(op.indices)))
    ends = [(boxes.lo[index].ravel().tolist(), boxes.hi[index].ravel().tolist()) for index in boxes.lo]
    return {d: tuple(range(lo[d], hi[d]) for lo, hi in ends) for d in np.flatnonzero(boxes.present).tolist()}


def layout_of(op: Op, mapping: Mapping, topology: Topology, holding: Holding) -> Layout:
    boxes = Grids.of(op, mapping).tiles(topology, every_device(topology), holding)
    present = boxes.present.ravel()
    for axis in boxes.lo:
        present = present & (boxes.lo[axis] < boxes.hi[axis]).ravel()
    cuts, number = [], np.zeros(present.sum(), np.int64)
    for axis, index in enumerate(holding.axes):
        starts, position = np.unique(boxes.lo[axis].ravel()[present], return_inverse=True)
        cuts.append((*starts.tolist(), 1 if index is None else op.indices[index].extent))
        number = number * len(starts) + position
    holders: list[list[int]] = [[] for _ in range(number.max(initial=-1) + 1)]
    for tile, device in zip(number.tolist(), np.flatnonzero(present).tolist(), strict=True):
        holders[tile].append(device)
    return Layout(tuple(cuts), tuple(map(tuple, holders)), axis_order(mapping.order, holding.axes))


def axis_order(order: Sequence[int], axes: Axes) -> Axes:
    """An Op's order of indices, in terms of the axes of one of its tensors."""
    return tuple(axes.index(index) if index in axes else None for index in order)
