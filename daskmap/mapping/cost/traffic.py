"""Counts the elements that an exchange moves, for whole tables of mappings at once.

It counts what would be sent along the routes of `mapping.routes`, without listing them: a device or a node receives
each element that it uses and does not hold, once. An *owner* is a device or a node, whichever is being counted.

Throughout, `grids` has the mappings of the step that makes the exchange, and `holder` those of the earlier step that
laid the tensor out. The `holder` is None if the step lays the tensor out itself, or if the tensor is resident.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from daskmap.mapping.cost.probes import Probes
from daskmap.mapping.routes import FAN_OUT
from daskmap.mapping.space.grids import Bools, Boxes, Floats, Grids, Sharding, every_device
from daskmap.program.access import Access, project
from daskmap.program.box import Box, Shape
from daskmap.program.items import Ints
from daskmap.program.layout import Layout
from daskmap.program.program import Variable
from daskmap.program.spans import Interval
from daskmap.topology import Topology

_BATCH_ENTRIES = 1 << 15
"""Owners are taken in batches of about this many table entries, so that temporaries stay in the cache."""
_FLOAT32_EXACT_INTEGERS = 2**24
_ALL = slice(None)


class TimeRounds(Enum):
    """Which of an Op's rounds of time an exchange feeds."""

    FIRST = "first"
    LATER = "later"
    """The exchange takes place before each later round, between the tiles that the Op itself writes."""


@dataclass(frozen=True, slots=True)
class Exchange:
    """A movement of data between a tensor's tiles and the boxes of an Op that reads the tensor or sums into it."""

    shape: Shape
    itemsize: int
    access: Access
    held: Sharding | Layout
    """How the tiles lie: as the mapping of some step puts them, or in the known layout of a resident tensor."""
    is_merge: bool
    """Whether it merges partial results into the tiles. Otherwise it gathers an operand from them."""
    feeds: TimeRounds | None = None
    boxes: Layout | None = None
    """The boxes of the step, if it follows tiles. Its mapping then plays no part."""


@dataclass(frozen=True, slots=True)
class Traffic:
    """The elements that one pass of an exchange moves, with a row for each mapping of the holder, or else one row."""

    total: Floats
    """The elements that all owners receive. They are counted only in tables of one entry."""
    busiest: Floats
    """The most elements that any one owner receives or sends."""
    all_hold_some: Bools
    """Whether each owner that uses anything holds a part of it."""

    def take(self, rows: Any, columns: Any) -> "Traffic":
        tables: Any = (table[rows][:, columns] for table in (self.total, self.busiest, self.all_hold_some))
        return Traffic(*tables)


def device_traffic(
    exchange: Exchange, holder: Grids | None, grids: Grids, topology: Topology, probes: Probes
) -> Traffic:
    """Return the elements that enter and leave the probed devices."""
    devices = np.array(probes.devices)[:, None]
    if isinstance(exchange.held, Layout):
        held, copies = _resident_tiles(exchange.held, topology, probes.devices, by_node=False)
    else:
        layout_grids = grids if holder is None else holder
        held = layout_grids.held_tiles(topology, devices, exchange.held)
        copies = _copies(exchange.held, layout_grids, layout_grids.parts)
    computed = grids.computed_boxes(topology, devices, exchange.access.indices)
    demand = _demand(exchange, grids, grids.parts)
    return _count_traffic(exchange, held, copies, computed, demand, probes.is_sample, has_holder=holder is not None)


def node_traffic(exchange: Exchange, holder: Grids | None, grids: Grids, topology: Topology, probes: Probes) -> Traffic:
    """Return the elements that enter and leave the probed nodes."""
    members = topology.devices_by_node[list(probes.nodes)]

    def coarsen(fine: Grids, is_additive: bool) -> tuple[Grids, Ints, Any]:
        """Return the grids to count with, the devices that stand for each node, and which grid each mapping has."""
        if is_additive and not fine.packed:
            # What a node holds or uses then depends on the node factors alone, of which there are few.
            node_grids, which = fine.node_grids
            return node_grids, members[:, :1], which
        return fine, members, _ALL

    grids, devices, columns = coarsen(grids, exchange.access.is_additive)
    computed = grids.computed_boxes(topology, devices, exchange.access.indices)
    rows: Any = _ALL
    if isinstance(exchange.held, Layout):
        held, copies = _resident_tiles(exchange.held, topology, probes.nodes, by_node=True)
    else:
        layout_grids = grids
        if holder is not None:
            layout_grids, devices, rows = coarsen(holder, is_additive=True)
        held = layout_grids.held_tiles(topology, devices, exchange.held)
        copies = _copies(exchange.held, layout_grids, layout_grids.nodes)
    demand = _demand(exchange, grids, grids.nodes)
    if grids.packed and not exchange.access.has_halo:
        # Groups that want the same box may well share a node.
        filled_nodes = demand * grids.group_size / max(topology.node_sizes)
        demand = np.minimum(demand, np.maximum(filled_nodes, 1))
    coarse = _count_traffic(exchange, held, copies, computed, demand, probes.is_sample, has_holder=holder is not None)
    return coarse.take(rows, columns)


def elements_in_rounds(
    exchange: Exchange, holder: Grids | None, grids: Grids, topology: Topology, by_node: bool
) -> Floats:
    """Return the elements that all devices, or all nodes, receive under one mapping, counted round by round.

    That is more than their whole boxes need, if each round reads something beyond its own part.
    """
    members = topology.devices_by_node if by_node else every_device(topology)
    if isinstance(exchange.held, Layout):
        held, _ = _resident_tiles(exchange.held, topology, tuple(range(len(members))), by_node)
    else:
        held = (grids if holder is None else holder).held_tiles(topology, members, exchange.held)
    computed = grids.computed_boxes(topology, members, exchange.access.indices)
    for span in exchange.access.spans:
        if not span.is_additive:
            for index in span.indices:
                computed = _cut_into_rounds(computed, grids, index)
    return _count_traffic(exchange, held, 1.0, computed, np.ones(1), is_sample=False, has_holder=True).total


def _cut_into_rounds(boxes: Boxes, grids: Grids, number: int) -> Boxes:
    """Return the boxes of one mapping with a slot for each round along an index."""
    index = grids.op.indices[number]
    rounds = int(grids.rounds[number, 0])
    parts = int(grids.parts[number, 0])
    places = np.searchsorted(index.cut(np.arange(1, parts), parts), boxes.lo[number], side="right")

    def repeat(array: Any) -> Any:
        return np.repeat(np.broadcast_to(array, boxes.present.shape), rounds, axis=1)

    positions = repeat(places) * rounds + np.tile(np.arange(rounds), boxes.present.shape[1])[:, None]
    lo = {each: repeat(ends) for each, ends in boxes.lo.items()} | {number: index.cut(positions, parts * rounds)}
    hi = {each: repeat(ends) for each, ends in boxes.hi.items()} | {number: index.cut(positions + 1, parts * rounds)}
    return Boxes(lo, hi, repeat(boxes.present))


def listed_traffic(exchange: Exchange, holder: Grids, topology: Topology, by_node: bool) -> Traffic:
    """Return the elements that enter and leave the devices, or the nodes, of a step whose boxes are listed."""
    assert exchange.boxes and isinstance(exchange.held, Sharding)
    members = topology.devices_by_node if by_node else every_device(topology)
    held = holder.held_tiles(topology, members, exchange.held)
    copies = _copies(exchange.held, holder, holder.nodes if by_node else holder.parts)
    computed, demand = _listed_boxes(exchange.boxes, exchange.access, topology, by_node)
    return _count_traffic(exchange, held, copies, computed, demand, is_sample=False, has_holder=True)


@lru_cache(maxsize=64)
def _listed_boxes(boxes: Layout, access: Access, topology: Topology, by_node: bool) -> tuple[Boxes, Floats]:
    """Return each owner's boxes that read distinct parts of a tensor, and the most owners that share a part."""
    indices = access.indices
    by_owner: list[dict[Box, Box]] = [{} for _ in (topology.node_sizes if by_node else topology.node_of)]
    for box, (device,) in zip(boxes.tiles(), boxes.holders, strict=True):
        by_owner[topology.node_of[device] if by_node else device][access.box_read(box)] = project(box, indices)
    shape = (len(by_owner), max(map(len, by_owner)), 1)
    listed = Boxes(
        lo={index: np.zeros(shape, np.int64) for index in indices},
        hi={index: np.zeros(shape, np.int64) for index in indices},
        present=np.zeros(shape, bool),
    )
    for owner, owned in enumerate(by_owner):
        for slot, box in enumerate(owned.values()):
            listed.present[owner, slot] = True
            for index, part in zip(indices, box, strict=True):
                listed.lo[index][owner, slot] = part.start
                listed.hi[index][owner, slot] = part.stop
    sharers = Counter(box for owned in by_owner for box in owned)
    return listed, np.full(1, float(max(sharers.values())))


def serial_sends(receivers: Any) -> Floats:
    """Return for how many sends an element occupies a link: one for each receiver, or a few for each tree level."""
    along_a_tree = FAN_OUT * np.log(np.maximum(receivers, FAN_OUT)) / np.log(FAN_OUT)
    return np.minimum(receivers, along_a_tree)


def bytes_by_device(variable: Variable, topology: Topology) -> Floats:
    """Return what each device holds of a tensor whose layout is settled. For any other tensor that is 0."""
    layout = variable.layout
    if not layout or not layout.holders:
        return np.zeros(topology.devices)
    held, _ = _resident_tiles(layout, topology, tuple(range(topology.devices)), by_node=False)
    return _elements_by_owner(held)[:, 0] * variable.dtype.itemsize


def _copies(sharding: Sharding, grids: Grids, factors: Ints) -> Any:
    """Return how many owners hold each element of the tensor."""
    return 1.0 if sharding.is_scattered else factors[grids.other_indices(sharding.axes)].prod(axis=0)


def _demand(exchange: Exchange, grids: Grids, factors: Ints) -> Floats:
    """Return how many owners use an element of the tensor, on average."""
    access = exchange.access
    if access.is_partial:
        return factors[grids.other_indices(access.indices)].prod(axis=0, dtype=float)
    if access.has_halo:
        # No two footprints with halos are the same, so a node receives that of each of its devices.
        sharers = factors[grids.other_indices(access.indices)].prod(axis=0)
        return grids.overlap(access, grids.parts) * sharers
    indices = list(access.indices)
    owners = factors.prod(axis=0)
    elements_per_owner = (grids.extents[indices] / factors[indices]).prod(axis=0)
    return owners * elements_per_owner / math.prod(exchange.shape)


@lru_cache(maxsize=64)
def _resident_tiles(layout: Layout, topology: Topology, owners: tuple[int, ...], by_node: bool) -> tuple[Boxes, float]:
    """Return the tiles that these owners hold, and how many owners hold a tile on average."""
    tiles_by_owner: dict[int, list[int]] = {}
    for tile, holders in enumerate(layout.holders):
        for owner in {topology.node_of[device] if by_node else device for device in holders}:
            tiles_by_owner.setdefault(owner, []).append(tile)
    tile_counts = [len(tiles) for tiles in tiles_by_owner.values()]
    table = np.full((len(owners), max(tile_counts), 1), -1)
    for row, owner in enumerate(owners):
        tiles = tiles_by_owner.get(owner, [])
        table[row, : len(tiles), 0] = tiles

    lo = {}
    hi = {}
    number = np.maximum(table, 0)
    for axis in reversed(range(len(layout.cuts))):
        cuts = np.array(layout.cuts[axis])
        number, position = np.divmod(number, len(cuts) - 1)
        lo[axis] = cuts[position]
        hi[axis] = cuts[position + 1]
    return Boxes(lo, hi, present=table >= 0), sum(tile_counts) / len(layout.holders)


def _elements_by_owner(boxes: Boxes) -> Floats:
    lengths = [boxes.hi[axis] - boxes.lo[axis] for axis in boxes.lo]
    return reduce(np.multiply, lengths, boxes.present.astype(float)).sum(axis=1)


class _Intersector:
    """Intersects the tiles that owners hold with the footprints of the boxes that they compute.

    Its arrays have the axes (owner, held slot, computed slot, mapping of the holder, mapping of the step).
    Its results have no slots.
    """

    def __init__(self, access: Access, held: Boxes, computed: Boxes, dtype: type, has_holder: bool) -> None:
        def on_held_axes(array: Any) -> Floats:
            array = array.astype(dtype)
            return array[:, :, None, :, None] if has_holder else array[:, :, None, None, :]

        def on_computed_axes(array: Any) -> Floats:
            return (computed.present * array).astype(dtype)[:, None, :, None, :]

        def place(interval: Interval) -> Interval:
            start, stop, step = interval
            return Interval(on_computed_axes(start), on_computed_axes(stop), step)

        self._lo = {axis: on_held_axes(held.present * lo) for axis, lo in held.lo.items()}
        self._hi = {axis: on_held_axes(held.present * hi) for axis, hi in held.hi.items()}
        self._spans: list[tuple[range, list[list[Interval]]]] = []
        """For each span of the access, its axes and its segments."""
        for span, axes in zip(access.spans, access.axes, strict=True):
            segments = span.segments(computed.lo, computed.hi)
            self._spans.append((axes, [list(map(place, segment)) for segment in segments]))

        self.held = on_held_axes(_elements_by_owner(held)[:, None])[:, 0, 0]
        """The elements that each owner holds."""
        if self._spans:
            used = self._used_within(_ALL, dict.fromkeys(held.lo, 0.0), dict.fromkeys(held.lo, np.inf))
        else:
            used = _sum_over_slots(on_computed_axes(1.0))
        self.used = used
        """The elements that each owner uses."""

    def held_and_used(self, owners: slice) -> Floats:
        """Return the elements that each of these owners both holds and uses."""
        if not self._spans:
            return self.held[owners] * self.used[owners]
        lo = {axis: ends[owners] for axis, ends in self._lo.items()}
        hi = {axis: ends[owners] for axis, ends in self._hi.items()}
        return self._used_within(owners, lo, hi)

    def _used_within(self, owners: slice, lo: Mapping[int, Any], hi: Mapping[int, Any]) -> Floats:
        def in_segment(segment: list[Interval], axes: range) -> Floats:
            along_axes = zip(segment, axes, strict=True)
            counts = (_count_within(interval, owners, lo[axis], hi[axis]) for interval, axis in along_axes)
            return reduce(np.multiply, counts)

        def in_span(axes: range, segments: list[list[Interval]]) -> Floats:
            return reduce(np.add, (in_segment(segment, axes) for segment in segments))

        by_span = (in_span(axes, segments) for axes, segments in self._spans)
        return _sum_over_slots(reduce(np.multiply, by_span))


def _count_within(interval: Interval, owners: slice, lo: Any, hi: Any) -> Floats:
    """Return how many elements of these owners' intervals lie within [lo, hi)."""
    start = interval.start[owners]
    lo = np.maximum(start, lo)
    hi = np.minimum(interval.stop[owners], hi)
    if interval.step > 1:
        lo = np.ceil((lo - start) / interval.step)
        hi = np.ceil((hi - start) / interval.step)
    hi -= lo
    return np.maximum(hi, 0, out=hi)


def _count_traffic(
    exchange: Exchange, held: Boxes, copies: Any, computed: Boxes, demand: Floats, is_sample: bool, has_holder: bool
) -> Traffic:
    """Return the traffic among owners of whom `copies` hold each element, and `demand` use it."""
    # Bounds are computed twice as fast in single precision, where that holds every coordinate.
    is_single = is_sample and max(exchange.shape, default=0) < _FLOAT32_EXACT_INTEGERS
    dtype = np.float32 if is_single else np.float64
    elements = _Intersector(exchange.access, held, computed, dtype, has_holder)

    sends = demand if exchange.access.has_halo else serial_sends(demand)  # No tree relays pieces that differ.
    if has_holder:
        copies = np.reshape(copies, (-1, 1))
    sends_per_copy: Any = (sends / copies).astype(dtype)

    shape = np.broadcast_shapes(elements.held.shape[1:], elements.used.shape[1:])
    total, most_received, most_sent = np.zeros((3, *shape), dtype)
    all_hold_some = np.ones(shape, bool)
    entries_per_owner = math.prod(shape) * held.present.shape[1] * computed.present.shape[1]
    batch = max(_BATCH_ENTRIES // entries_per_owner, 1)
    for start in range(0, len(elements.used), batch):
        owners = slice(start, start + batch)
        used = elements.used[owners]
        local = elements.held_and_used(owners)
        received = used - local
        sent = elements.held[owners] * sends_per_copy - local
        if total.size == 1:
            total += received.sum(axis=0)
        np.maximum(most_received, _reduce_over_owners(np.maximum, received), out=most_received)
        np.maximum(most_sent, _reduce_over_owners(np.maximum, sent), out=most_sent)
        all_hold_some &= _reduce_over_owners(np.logical_and, (local > 0) | (used == 0))
    busiest = np.where(most_received > 0, np.maximum(most_received, most_sent), 0)
    return Traffic(total, busiest, all_hold_some)


def _reduce_over_owners(ufunc: np.ufunc, array: Any) -> Any:
    return array[0] if len(array) == 1 else ufunc.reduce(array, axis=0)


def _sum_over_slots(array: Floats) -> Floats:
    return array[:, 0, 0] if array.shape[1:3] == (1, 1) else array.sum(axis=(1, 2))
