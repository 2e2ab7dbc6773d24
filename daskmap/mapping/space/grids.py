"""Many mappings of one Op as arrays, and the boxes that they give to each device.

The last axis of every array runs over the mappings. The cost model asks about thousands of them and a few
devices; the lowering asks about one mapping and every device.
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
"""A tile that many devices share is scattered over at most this many. Each piece costs each of them a message."""
NEARLY_EVEN_LENGTH = 8
"""A cut that does not divide an extent is still even enough if its parts are at least this long."""


@dataclass(frozen=True, slots=True)
class Boxes:
    """Boxes as arrays of shape (owner, slot, mapping). An owner is a device or a node, and its boxes are disjoint."""

    lo: dict[int, Ints]
    hi: dict[int, Ints]
    present: Bools
    """Whether a slot has a box."""


@dataclass(frozen=True, slots=True)
class Sharding:
    """How any mapping of an Op lays out one of the Op's tensors."""

    axes: Axes
    is_scattered: bool
    """Whether the devices that share a tile each hold a piece of it, rather than a copy."""
    node_grain: float
    """The elements that cross a node's link while each of its devices handles one message."""
    device_grain: float
    """The elements that cross a device's link while it handles one message."""
    is_coarse: bool
    """Whether the messages of all devices are taken to be handled in turn, as in `Topology.scatters_coarsely`."""
    items: Items | None = None
    """The items of the Op's first index. The axis along that index is cut only between them."""
    whole_axes: tuple[int, ...] = ()
    """The axes along which a shared tile may not be scattered."""

    def items_of(self, axis: int) -> Items | None:
        return self.items if self.axes[axis] == 0 else None


class AxisFactors(NamedTuple):
    """The factors that cut each axis of a tensor. Each cuts again the parts that the one before it made."""

    nodes: Ints
    """The node factor of the index along the axis."""
    node_scatter: Ints
    """The pieces into which the nodes that share a tile cut it."""
    devices: Ints
    """The device factor of the index along the axis."""
    device_scatter: Ints
    """The pieces into which the devices of a node that share a tile cut it."""


class _Digit(NamedTuple):
    """An index's coordinate, as a digit of the rank of a group or a device: `rank // stride % factor`."""

    factor: Ints
    stride: Ints
    is_cut: bool
    """Whether any mapping cuts the index. If none does, the digit is always 0."""


@dataclass(frozen=True, eq=False)
class Grids:
    """Many mappings of one Op. The fields are those of `StepMapping`, and each array has a column for each mapping."""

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
        """Return the Grids that have just this mapping."""
        return cls(
            op,
            mapping.order,
            mapping.packed,
            nodes=np.array(mapping.nodes, np.int64)[:, None],
            devices=np.array(mapping.devices, np.int64)[:, None],
            rounds=np.array(mapping.rounds, np.int64)[:, None],
            even=np.array([mapping.even]),
            reuses=np.array(mapping.reuses, bool)[:, None],
        )

    def mapping(self, column: int) -> StepMapping:
        return StepMapping(
            nodes=tuple(self.nodes[:, column].tolist()),
            devices=tuple(self.devices[:, column].tolist()),
            rounds=tuple(self.rounds[:, column].tolist()),
            order=self.order,
            packed=self.packed,
            even=bool(self.even[column]),
            reuses=tuple(self.reuses[:, column].tolist()),
        )

    def take(self, columns: Any) -> "Grids":
        """Return the mappings that these numbers, or this mask, select."""
        arrays: list[Any] = [array[..., columns] for array in self._arrays]
        return Grids(self.op, self.order, self.packed, *arrays)

    def concatenate(self, *others: "Grids") -> "Grids":
        by_field = zip(*(each._arrays for each in (self, *others)), strict=True)
        arrays: Any = map(np.hstack, by_field)
        return Grids(self.op, self.order, self.packed, *arrays)

    def equals(self, one: "Grids") -> Bools:
        """Return, for each mapping, whether it is the one that these other Grids have."""
        pairs = zip(self._arrays, one._arrays, strict=True)
        return np.logical_and.reduce(np.vstack([ours == theirs for ours, theirs in pairs]))

    def __len__(self) -> int:
        return self.nodes.shape[1]

    @property
    def _arrays(self) -> tuple[NDArray[Any], ...]:
        return self.nodes, self.devices, self.rounds, self.even, self.reuses

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """A cache key, which is equal for Grids that give the same boxes."""
        op = self.op
        loops = (op.extents, self.grains.tobytes(), tuple(op.loop_order), op.items, op.time)
        factors = tuple(array.tobytes() for array in (self.nodes, self.devices, self.rounds, self.even))
        return loops, self.order, self.packed, len(self), factors

    @cached_property
    def extents(self) -> Ints:
        return np.array(self.op.extents, np.int64)[:, None]

    @cached_property
    def grains(self) -> Ints:
        return np.array([index.grain for index in self.op.indices], np.int64)[:, None]

    @cached_property
    def units(self) -> Ints:
        """For each index, the most parts into which it can be cut."""
        return np.array([index.units for index in self.op.indices], np.int64)[:, None]

    def longest_parts(self, parts: Ints) -> Floats:
        """Return the length of each index's longest part, if it is cut into so many."""
        lengths = np.minimum(np.ceil(self.units / parts) * self.grains, self.extents)
        if items := self.op.items:
            lengths[0] = items.longest(parts[0])
        return lengths

    @cached_property
    def parts(self) -> Ints:
        """For each index, among how many devices it is cut."""
        return self.nodes * self.devices

    @cached_property
    def cuts(self) -> Ints:
        """For each index, into how many parts the devices and their rounds together cut it."""
        return self.parts * self.rounds

    @cached_property
    def groups(self) -> Ints:
        """The number of groups of devices. Unless they are packed, each group has a node to itself."""
        return self.nodes.prod(axis=0)

    @cached_property
    def group_size(self) -> Ints:
        return self.devices.prod(axis=0)

    @cached_property
    def device_count(self) -> Ints:
        return self.groups * self.group_size

    @cached_property
    def kernel_count(self) -> Ints:
        return self.device_count * self.rounds.prod(axis=0)

    @cached_property
    def node_grids(self) -> tuple["Grids", Ints]:
        """The distinct grids of node factors, and which of them each mapping has."""
        first, which = distinct_columns(np.vstack([self.nodes, self.even]))
        ones = np.ones((len(self.nodes), len(first)), np.int64)
        return replace(self.take(first), devices=ones), which

    @cached_property
    def base_grids(self) -> tuple["Grids", Any]:
        """Those that differ in where their boxes and tiles lie, and the columns of those that give all the mappings."""
        first, which = distinct_columns(np.vstack([self.nodes, self.devices, self.even, self.time_rounds]))
        return (self, slice(None)) if len(first) == len(self) else (self.take(first), which)

    @cached_property
    def round_lengths(self) -> Floats:
        """For each index, the longest part that one round takes."""
        return self.longest_parts(self.cuts)

    @property
    def round_cuts(self) -> RoundCuts:
        return RoundCuts(self.cuts, self.round_lengths, self.extents, self.grains)

    @cached_property
    def time_rounds(self) -> Ints:
        """The number of rounds along the index of time, or 1 if the Op has none."""
        return np.ones(len(self), np.int64) if self.op.time is None else self.rounds[self.op.time]

    def overlap(self, access: Access, factors: Ints) -> Floats:
        """Return in how many of a round's footprints an element lies on average, for an access with halos."""
        by_span = (span.overlap(factors, self.round_lengths) for span in access.spans)
        return math.prod(by_span, start=np.ones(len(self)))

    def tile_size(self, indices: Sequence[int]) -> Floats:
        """Return the elements in the largest box that one round takes from these indices."""
        return self.round_lengths[list(indices)].prod(axis=0)

    def read_size(self, access: Access) -> Floats:
        """Return the elements in the largest tile that one round reads."""
        return access.largest(self.round_lengths, self.cuts)

    def other_indices(self, indices: Iterable[int | None]) -> list[int]:
        """Return the indices that are not among these, slowest first.

        Devices that differ only in the indices that a tensor lacks use the same box of that tensor.
        """
        given = set(indices)
        return [index for index in self.order if index not in given]

    def passes(self, access: Access) -> Ints:
        """Return how often a device gathers each element. A round keeps only what the round before it read."""
        passes, outer_rounds = np.ones((2, len(self)), np.int64)
        for index in self.op.loop_order:
            if index in access.indices:
                passes = np.where(self.rounds[index] > 1, outer_rounds, passes)
            else:
                outer_rounds = outer_rounds * self.rounds[index]
        return passes

    def strides(self, factors: Ints) -> Ints:
        """Return, for each index, by how much the ranks of neighbours along it differ in a grid of these factors."""
        strides = np.ones_like(factors)
        for outer, inner in zip(self.order[-2::-1], self.order[:0:-1], strict=True):
            strides[outer] = strides[inner] * factors[inner]
        return strides

    @cached_property
    def _node_digits(self) -> list[_Digit]:
        return self._digits(self.nodes)

    @cached_property
    def _device_digits(self) -> list[_Digit]:
        return self._digits(self.devices)

    def _digits(self, factors: Ints) -> list[_Digit]:
        return list(map(_Digit, factors, self.strides(factors), factors.max(axis=1) > 1))

    def locate(self, topology: Topology, devices: Ints) -> tuple[list[Any], list[Any], Bools]:
        """Return these devices' coordinates in the node grid and in the device grid, and whether they take part.

        `devices` has shape (owner, slot), and -1 in its empty slots.
        """
        node = topology.node_array[devices]
        rank_in_node = (devices - topology.devices_by_node[node, 0])[..., None]
        if self.packed:
            group_sizes, which = np.unique(self.group_size, return_inverse=True)
            groups_per_node = np.array(topology.node_sizes)[:, None] // group_sizes
            first_group = np.cumsum(groups_per_node, axis=0) - groups_per_node
            group_in_node, rank_in_group = np.divmod(rank_in_node, self.group_size)
            group = first_group[node][..., which] + group_in_node
            present = group_in_node < groups_per_node[node][..., which]
        else:
            group = node[..., None]
            rank_in_group = rank_in_node
            present = rank_in_group < self.group_size
        present = present & (group < self.groups) & (devices >= 0)[..., None]
        at_node = _coordinates(group, self._node_digits)
        at_device = _coordinates(rank_in_group, self._device_digits)
        return at_node, at_device, present

    def computed_boxes(self, topology: Topology, devices: Ints, indices: Iterable[int]) -> Boxes:
        """Return the boxes that these devices compute, along these indices and in one round of time."""
        at_node, at_device, present = self.locate(topology, devices)
        cuts = {}
        for index in indices:
            position = at_node[index] * self.devices[index] + at_device[index]
            cuts[index] = (self.op.indices[index], self.parts[index], position)
        time = self.op.time
        if time is not None:
            cuts[time] = (self.op.indices[time], self.time_rounds, 0)
        return _make_boxes(cuts, present)

    @cached_property
    def _axis_factors(self) -> dict[Sharding, AxisFactors]:
        return {}

    def axis_factors(self, sharding: Sharding) -> AxisFactors:
        """Return how the mappings cut each axis of a tensor that they lay out."""
        if sharding not in self._axis_factors:
            self._axis_factors[sharding] = self._cut_axes(sharding)
        return self._axis_factors[sharding]

    def _cut_axes(self, sharding: Sharding) -> AxisFactors:
        # An axis that has no index takes a further row of ones.
        rows = [len(self.nodes) if index is None else index for index in sharding.axes]
        ones = np.ones((1, len(self)), np.int64)
        nodes = np.vstack([self.nodes, ones])[rows]
        devices = np.vstack([self.devices, ones])[rows]
        if not sharding.is_scattered or not rows:
            return AxisFactors(nodes, np.ones_like(nodes), devices, np.ones_like(nodes))
        shared_along = self.other_indices(sharding.axes)

        lengths = np.vstack([self.extents, [[1]]])[rows] // nodes
        lengths[list(sharding.whole_axes)] = 1
        sharing_nodes = self.nodes[shared_along].prod(axis=0)
        node_grain = sharding.node_grain * (self.groups if sharding.is_coarse else 1)
        pieces = self._best_piece_count(lengths, node_grain, MAX_SCATTER)
        node_scatter = _scatter_one_axis(lengths, np.minimum(sharing_nodes, pieces))

        lengths = lengths // (node_scatter * devices)
        sharing_devices = self.devices[shared_along].prod(axis=0)
        most = MAX_SCATTER // node_scatter.prod(axis=0)
        device_grain = sharding.device_grain * (self.device_count if sharding.is_coarse else 1)
        pieces = self._best_piece_count(lengths, device_grain, most)
        device_scatter = _scatter_one_axis(lengths, np.minimum(sharing_devices, pieces))
        return AxisFactors(nodes, node_scatter, devices, device_scatter)

    def _best_piece_count(self, lengths: Ints, grain: Floats | float, most: Any) -> Ints:
        """Return into how many pieces to scatter a shared tile of these lengths.

        With p pieces, the messages take time as p · grain, and the busiest link as size / p. This balances the two.
        """
        size = lengths.prod(axis=0, dtype=float)
        balanced = np.sqrt(FAN_OUT * size / np.maximum(grain, 1e-9))
        power_of_two = 1 << np.rint(np.log2(np.clip(balanced, 1, MAX_SCATTER))).astype(np.int64)
        return np.where(self.even | (grain == 0), most, np.minimum(power_of_two, most))

    def tile_counts(self, sharding: Sharding) -> Ints:
        """Return the number of tiles along each axis of a tensor that the mappings lay out."""
        nodes, node_scatter, devices, device_scatter = self.axis_factors(sharding)
        return nodes * node_scatter * devices * device_scatter

    def held_tiles(self, topology: Topology, devices: Ints, sharding: Sharding) -> Boxes:
        """Return the tiles that these devices hold, by axis of the tensor."""
        at_node, at_device, present = self.locate(topology, devices)
        factors = self.axis_factors(sharding)
        # These are ranks among those that share a tile. The first few get its pieces.
        node_rank: Any = 0
        device_rank: Any = 0
        if sharding.is_scattered:
            for other in self.other_indices(sharding.axes):
                node_rank = node_rank * self.nodes[other] + at_node[other]
                device_rank = device_rank * self.devices[other] + at_device[other]
            present = present & (node_rank < factors.node_scatter.prod(axis=0))
            present = present & (device_rank < factors.device_scatter.prod(axis=0))
        has_node_scatter = factors.node_scatter.max(axis=1) > 1
        has_device_scatter = factors.device_scatter.max(axis=1) > 1
        tile_counts = self.tile_counts(sharding)

        cuts = {}
        for axis, index in enumerate(sharding.axes):
            node = 0 if index is None else at_node[index]
            device = 0 if index is None else at_device[index]
            extent = 1 if index is None else self.op.indices[index].extent
            node_piece = node_rank % factors.node_scatter[axis] if has_node_scatter[axis] else 0
            device_piece = device_rank % factors.device_scatter[axis] if has_device_scatter[axis] else 0
            position = node * factors.node_scatter[axis] + node_piece
            position = position * factors.devices[axis] + device
            position = position * factors.device_scatter[axis] + device_piece
            cuts[axis] = (Index("", extent, items=sharding.items_of(axis)), tile_counts[axis], position)
        return _make_boxes(cuts, present)


def distinct_columns(table: Ints) -> tuple[Ints, Ints]:
    """Return where each distinct column first stands, in order, and which of those each column equals."""
    firsts: dict[tuple[int, ...], int] = {}
    columns = enumerate(zip(*table.tolist(), strict=True))
    return np.unique([firsts.setdefault(column, n) for n, column in columns], return_inverse=True)


def every_device(topology: Topology) -> Ints:
    """Return all devices as an array of shape (owner, slot), in which each device is an owner."""
    return np.arange(topology.devices)[:, None]


def _coordinates(rank: Ints, digits: list[_Digit]) -> list[Any]:
    return [rank // stride % factor if is_cut else 0 for factor, stride, is_cut in digits]


def _scatter_one_axis(lengths: Ints, pieces: Ints) -> Ints:
    """Return factors that cut one axis into so many pieces.

    That axis is the first that divides well, which keeps the pieces contiguous, or else the longest.
    """
    divides_exactly = (lengths % pieces == 0) & (lengths > 0)
    divides_well = (lengths >= NEARLY_EVEN_LENGTH * pieces) | divides_exactly
    axis = np.where(divides_well.any(axis=0), divides_well.argmax(axis=0), lengths.argmax(axis=0))
    return np.where(np.arange(len(lengths))[:, None] == axis, np.clip(lengths, 1, pieces), 1)


def _make_boxes(cuts: dict[int, tuple[Index, Ints, Ints]], present: Bools) -> Boxes:
    """`cuts` has, for each side of the boxes: an index, its number of parts, and the part that each slot takes."""
    lo = {}
    hi = {}
    slots = present.shape[1]
    box_number = np.zeros(present.shape, np.int64)
    for side, (index, parts, position) in cuts.items():
        lo[side] = np.broadcast_to(index.cut(position, parts), present.shape)
        hi[side] = np.broadcast_to(index.cut(position + 1, parts), present.shape)
        if slots > 1:
            box_number = box_number * parts + position
    # A box that several devices of a node have counts once for that node.
    for slot in range(1, slots):
        is_duplicate = present[:, :slot] & (box_number[:, :slot] == box_number[:, slot, None])
        present[:, slot] &= ~is_duplicate.any(axis=1)
    return Boxes(lo, hi, present)
