"""Many Mappings of one Op as arrays, and the boxes that they give to each device.

The last axis of every array runs over the Mappings. The cost model asks about thousands of them and a few
devices; the lowering asks about one Mapping and every device.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskmap.mapping.routes import FAN_OUT
from daskmap.mapping.schedule import StepMapping
from daskmap.program.access import Access, Axes
from daskmap.program.items import Ints, Items
from daskmap.program.op import Index, Op
from daskmap.program.spans import RoundCuts
from daskmap.topology import Topology

Floats = NDArray[np.floating[Any]]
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
class Sharding:
    """How the Mapping of an Op lays out one of its tensors."""

    axes: Axes
    scattered: bool
    """Whether the devices that share a tile each hold a piece of it, rather than a copy."""
    node_grain: float
    """Elements that cross a node's link while the scheduler gives a task to each of the node's devices."""
    device_grain: float
    """Elements that cross a device's link while the scheduler handles one task."""
    items: Items | None = None
    """Between which the axis along the Op's first index is cut."""
    whole_axes: tuple[int, ...] = ()
    """Axes along which a shared tile may not be scattered."""

    def items_of(self, axis: int) -> Items | None:
        return self.items if self.axes[axis] == 0 else None


class Scatter(NamedTuple):
    """The parts into which each axis of a tensor is cut. Each cuts again the parts of the one before."""

    nodes: Ints
    across: Ints
    """Among the nodes that share a tile."""
    devices: Ints
    inside: Ints
    """Among the devices of a node that share a tile."""


@dataclass(frozen=True, eq=False)
class Grids:
    """The fields are those of `StepMapping`. Each array has a column for each Mapping."""

    op: Op
    order: tuple[int, ...]
    packed: bool
    nodes: Ints
    devices: Ints
    rounds: Ints
    even: Bools
    reuses: Bools

    @classmethod
    def of(cls, op: Op, mapping: StepMapping) -> "Grids":
        factors = (np.array(f, np.int64)[:, None] for f in (mapping.nodes, mapping.devices, mapping.rounds))
        arrays: list[Any] = [*factors, np.array([mapping.even]), np.array(mapping.reuses, bool)[:, None]]
        return cls(op, mapping.order, mapping.packed, *arrays)

    def mapping(self, row: int) -> StepMapping:
        nodes, devices, rounds, reuses = (
            tuple(array[:, row].tolist()) for array in (self.nodes, self.devices, self.rounds, self.reuses)
        )
        return StepMapping(nodes, devices, rounds, self.order, self.packed, bool(self.even[row]), reuses)

    def take(self, rows: Any) -> "Grids":
        arrays: list[Any] = [array[..., rows] for array in self._arrays]
        return Grids(self.op, self.order, self.packed, *arrays)

    def joined(self, *others: "Grids") -> "Grids":
        arrays: Any = map(np.hstack, zip(*(each._arrays for each in (self, *others)), strict=True))
        return Grids(self.op, self.order, self.packed, *arrays)

    def __len__(self) -> int:
        return self.nodes.shape[1]

    @property
    def _arrays(self) -> tuple[NDArray[Any], ...]:
        return self.nodes, self.devices, self.rounds, self.even, self.reuses

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for Grids that give the same boxes."""
        shape = self.op.extents, self.grains.tobytes(), tuple(self.op.loop_order), self.order, self.packed, len(self)
        return *shape, self.op.items, self.op.time, *(array.tobytes() for array in self._arrays[:4])

    @cached_property
    def extents(self) -> Ints:
        return np.array(self.op.extents, np.int64)[:, None]

    @cached_property
    def grains(self) -> Ints:
        return np.array([index.grain for index in self.op.indices], np.int64)[:, None]

    @cached_property
    def units(self) -> Ints:
        return np.array([index.units for index in self.op.indices], np.int64)[:, None]

    def longest(self, parts: Ints) -> Floats:
        """For each index, if it is cut into so many parts."""
        lengths = np.minimum(np.ceil(self.units / parts) * self.grains, self.extents)
        if items := self.op.items:
            lengths[0] = items.longest(parts[0])
        return lengths

    @cached_property
    def parts(self) -> Ints:
        return self.nodes * self.devices

    @cached_property
    def cuts(self) -> Ints:
        return self.parts * self.rounds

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
        first, which = distinct_columns(np.vstack([self.nodes, self.even]))
        return replace(self.take(first), devices=np.ones((len(self.nodes), len(first)), np.int64)), which

    @cached_property
    def round_lengths(self) -> Floats:
        return self.longest(self.cuts)

    @property
    def round_cuts(self) -> RoundCuts:
        return RoundCuts(self.cuts, self.round_lengths, self.extents, self.grains)

    @cached_property
    def repeats(self) -> Ints:
        """The rounds of time."""
        return np.ones(len(self), np.int64) if self.op.time is None else self.rounds[self.op.time]

    def overlap(self, access: Access, factors: Ints) -> Floats:
        """In how many footprints of a round an element lies on average, if these factors cut an access with halos."""
        shares = (span.overlap(factors, self.round_lengths) for span in access.spans)
        return math.prod(shares, start=np.ones(len(self)))

    def tile_size(self, indices: Sequence[int]) -> Floats:
        """Elements in the largest box that one round takes from these indices."""
        return self.round_lengths[list(indices)].prod(axis=0)

    def read_size(self, access: Access) -> Floats:
        """Elements in the largest tile that one round reads."""
        return access.largest(self.round_lengths, self.cuts)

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

    @cached_property
    def _digits(self) -> list[list[tuple[Ints, Ints, bool]]]:
        """For nodes, then devices: each index's factors and strides, and whether any Mapping cuts it."""
        return [
            list(zip(factors, self.strides(factors), list(factors.max(axis=1) > 1), strict=True))
            for factors in (self.nodes, self.devices)
        ]

    def locate(self, topology: Topology, devices: Ints) -> tuple[list[Any], list[Any], Bools]:
        """For an (owner, slot) array of devices: their node and device coordinates, and whether they take part."""
        node = topology.node_array[devices]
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
        at_node, at_device = (
            [rank // stride % factor if is_cut else 0 for factor, stride, is_cut in digits]
            for rank, digits in zip((group, seat), self._digits, strict=True)
        )
        return at_node, at_device, present

    def cells(self, topology: Topology, devices: Ints, indices: Iterable[int]) -> Boxes:
        """The boxes that these devices compute, along these indices and in one round of time."""
        at_node, at_device, present = self.locate(topology, devices)
        cuts = {i: (self.op.indices[i], self.parts[i], at_node[i] * self.devices[i] + at_device[i]) for i in indices}
        if (time := self.op.time) is not None:
            cuts[time] = self.op.indices[time], self.repeats, 0
        return _boxes(cuts, present)

    @cached_property
    def _scatters(self) -> dict[Sharding, Scatter]:
        return {}

    def scatter(self, sharding: Sharding) -> Scatter:
        if sharding not in self._scatters:
            self._scatters[sharding] = Scatter(*self._scatter(sharding))
        return self._scatters[sharding]

    def _scatter(self, sharding: Sharding) -> tuple[Ints, Ints, Ints, Ints]:
        rows = [len(self.nodes) if index is None else index for index in sharding.axes]
        one = np.ones((1, len(self)), np.int64)
        nodes, devices = (np.vstack([factors, one])[rows] for factors in (self.nodes, self.devices))
        if not sharding.scattered or not rows:
            return nodes, np.ones_like(nodes), devices, np.ones_like(nodes)
        spare, lengths = self.spare(sharding.axes), np.vstack([self.extents, [[1]]])[rows] // nodes
        lengths[list(sharding.whole_axes)] = 1
        most = self._pieces_worth(lengths, sharding.node_grain * self.groups, MAX_SCATTER)
        across = _fan(lengths, np.minimum(self.nodes[spare].prod(axis=0), most))
        lengths = lengths // (across * devices)
        most = self._pieces_worth(
            lengths, sharding.device_grain * self.device_count, MAX_SCATTER // across.prod(axis=0)
        )
        inside = _fan(lengths, np.minimum(self.devices[spare].prod(axis=0), most))
        return nodes, across, devices, inside

    def _pieces_worth(self, lengths: Ints, grain: Floats, most: Any) -> Ints:
        """With p pieces, tasks take time as p · grain and the busiest link as size / p: balance the two."""
        balance = np.sqrt(FAN_OUT * lengths.prod(axis=0, dtype=float) / np.maximum(grain, 1e-9))
        pieces = 1 << np.rint(np.log2(np.clip(balance, 1, MAX_SCATTER))).astype(np.int64)
        return np.where(self.even | (grain == 0), most, np.minimum(pieces, most))

    def tile_counts(self, sharding: Sharding) -> Ints:
        """For each axis of the tensor."""
        nodes, across, devices, inside = self.scatter(sharding)
        return nodes * across * devices * inside

    def tiles(self, topology: Topology, devices: Ints, sharding: Sharding) -> Boxes:
        """The tiles that these devices hold, by axis of the tensor."""
        at_node, at_device, present = self.locate(topology, devices)
        nodes, across, own, inside = self.scatter(sharding)
        node_rank: Any = 0
        device_rank: Any = 0
        if sharding.scattered:
            for spare in self.spare(sharding.axes):
                node_rank = node_rank * self.nodes[spare] + at_node[spare]
                device_rank = device_rank * self.devices[spare] + at_device[spare]
            present = present & (node_rank < across.prod(axis=0)) & (device_rank < inside.prod(axis=0))
        cuts, fanned = {}, [fans.max(axis=1) > 1 for fans in (across, inside)]
        for axis, index in enumerate(sharding.axes):
            node, device = (0, 0) if index is None else (at_node[index], at_device[index])
            extent = 1 if index is None else self.op.indices[index].extent
            position = node * across[axis] + (node_rank % across[axis] if fanned[0][axis] else 0)
            position = (position * own[axis] + device) * inside[axis]
            position = position + (device_rank % inside[axis] if fanned[1][axis] else 0)
            parts = nodes[axis] * across[axis] * own[axis] * inside[axis]
            cuts[axis] = Index("", extent, items=sharding.items_of(axis)), parts, position
        return _boxes(cuts, present)


def distinct_columns(table: Ints) -> tuple[Ints, Ints]:
    """Where each first stands, in order; and which of them each column is."""
    firsts: dict[tuple[int, ...], int] = {}
    columns = enumerate(zip(*table.tolist(), strict=True))
    return np.unique([firsts.setdefault(column, n) for n, column in columns], return_inverse=True)


def _fan(lengths: Ints, sharers: Ints) -> Ints:
    """Cut one axis among the sharers: the first that divides well, which keeps pieces contiguous, or the longest."""
    suits = (lengths >= 8 * sharers) | ((lengths % sharers == 0) & (lengths > 0))
    axis = np.where(suits.any(axis=0), suits.argmax(axis=0), lengths.argmax(axis=0))
    return np.where(np.arange(len(lengths))[:, None] == axis, np.clip(lengths, 1, sharers), 1)


def _boxes(cuts: dict[int, tuple[Index, Ints, Ints]], present: Bools) -> Boxes:
    lo, hi = {}, {}
    number = np.zeros(present.shape, np.int64)
    for key, (index, parts, position) in cuts.items():
        lo[key], hi[key] = (np.broadcast_to(index.cut(at, parts), present.shape) for at in (position, position + 1))
        if present.shape[1] > 1:
            number = number * parts + position
    for slot in range(1, present.shape[1]):  # A node counts once a box that several of its devices have.
        repeats = present[:, :slot] & (number[:, :slot] == number[:, slot, None])
        present[:, slot] &= ~repeats.any(axis=1)
    return Boxes(lo, hi, present)


def every_device(topology: Topology) -> Ints:
    return np.arange(topology.devices)[:, None]
