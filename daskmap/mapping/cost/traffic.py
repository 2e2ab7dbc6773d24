"""The elements that an exchange moves, for whole tables of Mappings at once.

It counts what `transfers.routes` would send, without listing it: a device or a node receives each element
that it uses and does not hold, once.
"""

import math
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from daskmap.mapping.cost.probes import Probes
from daskmap.mapping.routes import FAN_OUT
from daskmap.mapping.space.grids import Bools, Boxes, Floats, Grids, Sharding, every_device
from daskmap.program.access import Access
from daskmap.program.box import Shape
from daskmap.program.items import Ints
from daskmap.program.layout import Layout
from daskmap.program.spans import Interval
from daskmap.topology import Topology

_CELLS = 1 << 15
"""Owners are taken a few at a time, so that temporaries stay in the cache."""


class Turn(Enum):
    """Of an exchange that feeds an Op's rounds of time."""

    FIRST = "first"
    LATER = "later"
    """Before each later round, between the tiles that the Op itself writes."""


@dataclass(frozen=True, slots=True)
class Exchange:
    """Between a tensor's tiles and the boxes of an Op that reads it or sums into it."""

    shape: Shape
    itemsize: int
    access: Access
    held: Sharding | Layout
    merges: bool
    turn: Turn | None = None


@dataclass(frozen=True, slots=True)
class Traffic:
    total: Floats
    """Counted only in tables of one entry."""
    busiest: Floats
    """The most that any one owner receives or sends."""
    all_hold_some: Bools
    """Whether each owner that uses anything holds a part of it."""


def between_devices(exchange: Exchange, home: Grids | None, user: Grids, topology: Topology, probes: Probes) -> Traffic:
    """Tables over (home, user) Mappings; over (1, user) if there is no home but the user, or none at all."""
    devices = np.array(probes.devices)[:, None]
    if isinstance(exchange.held, Layout):
        held, copies = _resident(exchange.held, topology, probes.devices, by_node=False)
    else:
        holder = user if home is None else home
        held, copies = (holder.tiles(topology, devices, exchange.held), _copies(exchange.held, holder, holder.parts))
    cells = user.cells(topology, devices, exchange.access.indices)
    return _traffic(exchange, held, copies, cells, _demand(exchange, user, user.parts), home is None, probes)


def between_nodes(exchange: Exchange, home: Grids | None, user: Grids, topology: Topology, probes: Probes) -> Traffic:
    members = topology.members[list(probes.nodes)]

    def coarsened(grids: Grids, additive: bool) -> tuple[Grids, Ints, Any]:
        # What a node holds or uses then depends on the node factors alone, of which there are few.
        if additive and not grids.packed:
            return grids.by_node[0], members[:, :1], grids.by_node[1]
        return grids, members, slice(None)

    user, devices, columns = coarsened(user, exchange.access.is_additive)
    cells = user.cells(topology, devices, exchange.access.indices)
    rows: Any = slice(None)
    if isinstance(exchange.held, Layout):
        held, copies = _resident(exchange.held, topology, probes.nodes, by_node=True)
    else:
        holder, devices, rows = (user, devices, rows) if home is None else coarsened(home, additive=True)
        held, copies = (holder.tiles(topology, devices, exchange.held), _copies(exchange.held, holder, holder.nodes))
    demand = _demand(exchange, user, user.nodes)
    if user.packed and not exchange.access.has_halo:  # Groups that want the same box may well share a node.
        demand = np.minimum(demand, np.maximum(demand * user.group_size / max(topology.node_sizes), 1))
    traffic = _traffic(exchange, held, copies, cells, demand, home is None, probes)
    return Traffic(*(table[rows][:, columns] for table in (traffic.total, traffic.busiest, traffic.all_hold_some)))


def senders(demand: Any) -> Floats:
    """For how many sends an element occupies a link: to each user, or, along a tree, to a few at each level."""
    return np.minimum(demand, FAN_OUT * np.log(np.maximum(demand, FAN_OUT)) / np.log(FAN_OUT))


def _copies(sharding: Sharding, home: Grids, factors: Ints) -> Any:
    return 1.0 if sharding.scattered else factors[home.spare(sharding.axes)].prod(axis=0)


def _demand(exchange: Exchange, user: Grids, factors: Ints) -> Floats:
    """How many owners use an element of the tensor, on average."""
    if exchange.access.is_partial:
        return factors[user.spare(exchange.access.indices)].prod(axis=0, dtype=float)
    if exchange.access.has_halo:  # No two are the same, so a node too receives each of its devices'.
        return user.overlap(exchange.access, user.parts) * factors[user.spare(exchange.access.indices)].prod(axis=0)
    indices = list(exchange.access.indices)
    used = factors.prod(axis=0) * (user.extents[indices] / factors[indices]).prod(axis=0)
    return used / math.prod(exchange.shape)


@lru_cache(maxsize=64)
def _resident(layout: Layout, topology: Topology, owners: tuple[int, ...], by_node: bool) -> tuple[Boxes, float]:
    tiles: dict[int, list[int]] = {}
    for tile, holders in enumerate(layout.holders):
        for owner in {topology.node_of[holder] if by_node else holder for holder in holders}:
            tiles.setdefault(owner, []).append(tile)
    table = np.full((len(owners), max(map(len, tiles.values())), 1), -1)
    for row, owner in enumerate(owners):
        table[row, : len(tiles.get(owner, ())), 0] = tiles.get(owner, ())
    lo, hi, number = {}, {}, np.maximum(table, 0)
    for axis in reversed(range(len(layout.cuts))):
        cuts = np.array(layout.cuts[axis])
        number, position = np.divmod(number, len(cuts) - 1)
        lo[axis], hi[axis] = cuts[position], cuts[position + 1]
    return Boxes(lo, hi, table >= 0), sum(map(len, tiles.values())) / len(layout.holders)


def resident_elements(layout: Layout, topology: Topology) -> Floats:
    """For each device."""
    if not layout.holders:
        return np.zeros(topology.devices)
    held, _ = _resident(layout, topology, tuple(every_device(topology).ravel().tolist()), by_node=False)
    return _sizes(held)[:, 0]


def _sizes(boxes: Boxes) -> Floats:
    lengths = [boxes.hi[axis] - boxes.lo[axis] for axis in boxes.lo]
    return reduce(np.multiply, lengths, boxes.present.astype(float)).sum(axis=1)


def _count(stretch: Interval, lo: Any, hi: Any) -> Floats:
    """Elements of the stretch within [lo, hi)."""
    lo, hi = np.maximum(stretch.start, lo), np.minimum(stretch.stop, hi)
    if stretch.step > 1:
        lo, hi = (np.ceil((end - stretch.start) / stretch.step) for end in (lo, hi))
    hi -= lo
    return np.maximum(hi, 0, out=hi)


def _traffic(
    exchange: Exchange, held: Boxes, copies: Any, cells: Boxes, demand: Floats, paired: bool, probes: Probes
) -> Traffic:
    # Bounds are computed twice as fast in single precision, where that holds every coordinate.
    real = np.float32 if probes.is_sample and max(exchange.shape, default=0) < 2**24 else np.float64
    access = exchange.access

    # The axes of every array below are (owner, held slot, used slot, home mapping, user mapping).
    def holder(array: Any) -> Floats:
        return array.astype(real)[:, :, None, None, :] if paired else array.astype(real)[:, :, None, :, None]

    def user(array: Any) -> Floats:
        return (cells.present * array).astype(real)[:, None, :, None, :]

    lo, hi = ({axis: holder(held.present * ends[axis]) for axis in ends} for ends in (held.lo, held.hi))
    spans = [
        [
            [Interval(user(s.start), user(s.stop), s.step) for s in segment]
            for segment in span.segments(cells.lo, cells.hi)
        ]
        for span in access.spans
    ]

    def used_within(owners: slice, lo: Any, hi: Any) -> Floats:
        def segment_size(segment: list[Interval], axes: range) -> Floats:
            stretches = (Interval(s.start[owners], s.stop[owners], s.step) for s in segment)
            return reduce(np.multiply, (_count(s, lo[a], hi[a]) for s, a in zip(stretches, axes, strict=True)))

        sizes = (
            reduce(np.add, (segment_size(segment, axes) for segment in segments))
            for segments, axes in zip(spans, access.axes, strict=True)
        )
        return _over_slots(reduce(np.multiply, sizes))

    stored = holder(_sizes(held)[:, None])[:, 0, 0]
    if spans:
        used = used_within(slice(None), dict.fromkeys(lo, 0.0), dict.fromkeys(lo, np.inf))
    else:
        used = _over_slots(user(1.0))
    demand = demand if access.has_halo else senders(demand)  # No tree relays pieces that differ.
    sends: Any = (demand / (copies if paired else np.reshape(copies, (-1, 1)))).astype(real)

    shape = np.broadcast_shapes(stored.shape[1:], used.shape[1:])
    total, received, sent = np.zeros((3, *shape), real)
    all_hold_some = np.ones(shape, bool)
    chunk = max(_CELLS // (math.prod(shape) * held.present.shape[1] * cells.present.shape[1]), 1)
    for start in range(0, len(used), chunk):
        owners = slice(start, start + chunk)
        if spans:
            kept = used_within(owners, *({axis: end[axis][owners] for axis in end} for end in (lo, hi)))
        else:
            kept = stored[owners] * used[owners]
        lacking = used[owners] - kept
        if total.size == 1:
            total += lacking.sum(axis=0)
        np.maximum(received, _over_owners(np.maximum, lacking), out=received)
        np.maximum(sent, _over_owners(np.maximum, stored[owners] * sends - kept), out=sent)
        all_hold_some &= _over_owners(np.logical_and, (kept > 0) | (used[owners] == 0))
    return Traffic(total, np.where(received > 0, np.maximum(received, sent), 0), all_hold_some)


def _over_owners(ufunc: np.ufunc, array: Any) -> Any:
    return array[0] if len(array) == 1 else ufunc.reduce(array, axis=0)


def _over_slots(array: Floats) -> Floats:
    return array[:, 0, 0] if array.shape[1:3] == (1, 1) else array.sum(axis=(1, 2))
