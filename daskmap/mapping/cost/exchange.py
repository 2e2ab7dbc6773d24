"""What one exchange costs: gathering an operand from its tiles, or merging partial results into theirs.

It takes the time of the busiest node's link, plus that of the busiest device's, plus that of cutting the pieces out
and putting them together, plus the scheduler's for its tasks.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.mapping.cost.probes import Probes, probes_for
from daskmap.mapping.cost.traffic import Exchange, Traffic, Turn, between_devices, between_nodes, senders
from daskmap.mapping.routes import FAN_OUT
from daskmap.mapping.space.grids import Bools, Floats, Grids, Sharding
from daskmap.program.access import Access
from daskmap.program.items import Ints
from daskmap.program.op import Index
from daskmap.topology import Topology


@dataclass(frozen=True, slots=True)
class CostTable:
    seconds: Floats
    memory: Floats
    totals: dict[str, Floats]
    """Terms of the fields of `StepCost`. Kept only where the tables have one entry."""
    host: Floats | float = 0.0
    """The bytes that pass through the memory of a GPU's host meanwhile."""


def exchange_cost(
    exchange: Exchange, home: Grids | None, user: Grids, topology: Topology, exact: bool, with_memory: bool
) -> CostTable:
    """Tables over (home, user) Mappings; over the user's alone if it has laid the tensor out, or nothing has."""
    rates, access, itemsize = topology.rates, exchange.access, exchange.itemsize
    probes = _probes(exchange, home, user, topology, exact)
    devices = between_devices(exchange, home, user, topology, probes)
    if probes.is_sample and home is not None and not (home.packed or user.packed):
        devices = _with_newcomers(devices, access, home, user)
    passes = _passes(exchange, user)
    moves = (devices.busiest > 0) & (passes > 0)
    rounds = user.rounds[sorted(set(access.indices))].prod(axis=0)
    transfer = devices.busiest * (passes * itemsize / rates.intra_node_bandwidth)
    transfer += moves * (passes * rounds * rates.latency)
    across: Any = 0.0
    if len(topology.node_sizes) > 1:
        nodes = between_nodes(exchange, home, user, topology, probes)
        transfer += nodes.busiest * (passes * itemsize / rates.inter_node_bandwidth)
        across = nodes.total

    if not isinstance(exchange.held, Sharding):
        counts = np.array([len(cuts) - 1 for cuts in exchange.held.cuts], np.int64)[:, None, None]
    elif home is None:
        counts = user.tile_counts(exchange.held)[:, None, :]
    else:
        counts = home.tile_counts(exchange.held)[:, :, None]
    pieces, joins = _pieces(access, counts, user)
    # A piece is read and written where it is cut out, and again where it is joined or added to others.
    copied = devices.busiest + joins * (rounds * user.read_size(access))
    transfer = transfer + copied * (2 * passes * itemsize / rates.memory_bandwidth)
    local = devices.all_hold_some * user.device_count * (passes if exchange.turn is Turn.LATER else 1)
    tasks = pieces * (passes * _tasks_per_piece(exchange, user)) - local
    scheduler = moves * np.maximum(tasks, 1) * rates.task_seconds
    memory = in_flight = np.broadcast_to(0.0, moves.shape)
    if with_memory and access.has_halo:
        in_flight = 2 * devices.busiest * itemsize
        memory = _halo_elements(exchange, user, devices.busiest, counts.prod(axis=0) > 1) * itemsize
    elif with_memory:
        # Pieces that arrive, the tile that they are joined into, and copies of the pieces that leave.
        if not _lines_up(exchange, user):
            joins = joins | (counts.prod(axis=0) > 1)
        leaving = devices.busiest
        if rounds.max() > 1:
            leaving = np.minimum(leaving, _most_in_a_round(exchange, counts, user))
        memory = np.ceil(user.read_size(access) * (1.0 * moves + joins) + leaving) * itemsize
        in_flight = np.ceil(np.minimum(user.read_size(access), devices.busiest) * moves + leaving) * itemsize

    totals = {}
    if transfer.size == 1:
        totals = {
            "inter_node_bytes": across * passes * itemsize,
            "intra_node_bytes": (devices.total - across) * passes * itemsize,
            "transfer_seconds": transfer,
            "scheduler_seconds": scheduler,
        }
    rows = 0 if home is None else slice(None)
    host = in_flight[rows] if topology.host and topology.host.relays_pieces else 0.0
    return CostTable((transfer + scheduler)[rows], memory[rows], totals, host)


def _passes(exchange: Exchange, user: Grids) -> Ints:
    return user.repeats - 1 if exchange.turn is Turn.LATER else user.passes(exchange.access)


def _halo_elements(exchange: Exchange, user: Grids, busiest: Floats, is_tiled: Bools) -> Floats:
    """As for any exchange. A later round's own tile and its pieces take the place of the first round's pieces."""
    tile, goes_on = user.read_size(exchange.access), user.repeats > 1
    if exchange.turn is Turn.LATER:
        return np.ceil(busiest * goes_on)
    arriving = np.where(goes_on & (exchange.turn is Turn.FIRST), tile, np.minimum(busiest, tile))
    return np.ceil(arriving + tile * (is_tiled | (user.device_count > 1)) + busiest)


def _lines_up(exchange: Exchange, user: Grids) -> bool:
    """Whether tiles and boxes are cut by one rule from the start, so that equal fractions are equal points."""
    access, held = exchange.access, exchange.held
    is_whole = access.items is not None or access.plain_axes(user.op.extents, exchange.shape) is not None
    if not is_whole or (user.grains[list(access.indices)] > 1).any():
        return False
    first = user.op.items if access.items is None else access.items
    items = [first if span.indices == (0,) else None for span in access.spans]
    if isinstance(held, Sharding):
        return all(held.items_of(axis) == own for axis, own in enumerate(items))
    return all(
        np.array_equal(cuts, Index("", cuts[-1], items=own).cut(np.arange(len(cuts)), len(cuts) - 1))
        for cuts, own in zip(held.cuts, items, strict=True)
    )


def _most_in_a_round(exchange: Exchange, counts: Ints, user: Grids) -> Floats:
    """Elements that one device sends or merges. All who want a panel may want it from one tile, at one time."""
    access, lines_up = exchange.access, _lines_up(exchange, user)
    elements: Any = np.minimum(user.parts[user.spare(access.indices)].prod(axis=0), 2 * FAN_OUT)
    for span, axes in zip(access.spans, access.axes, strict=True):
        indices = list(span.indices)
        boxes = user.parts[indices].prod(axis=0)
        length = (own := user.read_size(Access((span,)))) * boxes
        if isinstance(exchange.held, Sharding):  # A device has one tile, which meets only some of the boxes.
            tiles = counts[axes.start : axes.stop].prod(axis=0)
            if lines_up:
                met = np.ceil(boxes / tiles) + ((boxes % tiles > 0) & (tiles % boxes > 0))
                length = np.minimum(length, own * met)
            if len(axes) == 1 and not exchange.held.items_of(axes.start):
                length = np.minimum(length, np.ceil(exchange.shape[axes.start] / tiles))
        elements = elements * length
    return elements


def _probes(exchange: Exchange, home: Grids | None, user: Grids, topology: Topology, exact: bool) -> Probes:
    sides = [user] if home is None else [home, user]
    mixed = any(side.device_count.min() < side.device_count.max() for side in sides)
    if not isinstance(exchange.held, Sharding) or any(side.packed for side in sides):
        return probes_for(topology, len(topology.node_sizes), max(topology.node_sizes), exact, mixed)
    nodes, seats = max(side.groups.max() for side in sides), max(side.group_size.max() for side in sides)
    return probes_for(topology, int(nodes), int(seats), exact, mixed)


def _with_newcomers(traffic: Traffic, access: Access, home: Grids, user: Grids) -> Traffic:
    """A sample may miss that the user has devices which the home has not. Those lack all that they use."""
    more = (user.groups > home.groups[:, None]) | (user.group_size > home.group_size[:, None])
    smallest = (user.extents // user.parts)[list(access.indices)].prod(axis=0, dtype=float)
    more &= (smallest > 0) & (user.op.items is None and not access.is_partial)
    return Traffic(traffic.total, np.maximum(traffic.busiest, more * smallest), traffic.all_hold_some & ~more)


def node_extra_cost(exchange: Exchange, home: Grids, user: Grids, topology: Topology, has_copies: bool) -> Floats:
    """For Mappings of these node factors: at least how much slower the links between nodes are than at best."""
    probes = _probes(exchange, home, user, topology, exact=False)
    elements = between_nodes(exchange, home, user, topology, probes).busiest
    if not has_copies:
        read = math.prod(user.op.indices[index].extent for index in exchange.access.indices)
        sharers = user.nodes[user.spare(exchange.access.indices)].prod(axis=0)
        elements = np.maximum(elements - read * (sharers - 1.0) / user.groups, 0)
    return elements * np.float64(exchange.itemsize / topology.rates.inter_node_bandwidth)


def likely_extra_cost(exchange: Exchange, home: Grids, user: Grids, topology: Topology, has_copies: bool) -> Floats:
    """A quick guess, for one Mapping of the home, at how much more than its floor each of the user's pays."""
    assert isinstance(exchange.held, Sharding)
    pieces, _ = _pieces(exchange.access, home.tile_counts(exchange.held), user)
    tasks = np.maximum(pieces * _tasks_per_piece(exchange, user) - 2 * user.device_count, 0)
    seconds = tasks * topology.rates.task_seconds
    if exchange.access.is_additive and not (home.packed or user.packed):
        nodes, which = user.by_node
        seconds = seconds + node_extra_cost(exchange, home, nodes, topology, has_copies)[0, which]
    return seconds


def least_seconds(exchange: Exchange, user: Grids, topology: Topology, own_layout: bool) -> tuple[Floats, Bools]:
    """A floor under `exchange_cost` for any layout without copies, and whether anything must then move.

    It is tighter if the layout is known to be the user's own.
    """
    rates, access, held = topology.rates, exchange.access, exchange.held
    read = math.prod(user.op.indices[index].extent for index in access.indices) * exchange.itemsize
    if access.is_partial:
        read = math.prod(exchange.shape) * exchange.itemsize
    if access.has_halo:
        return _least_halo_seconds(exchange, user, topology, own_layout), np.zeros(len(user), bool)
    if not access.is_additive or not read:
        return np.zeros(len(user)), np.zeros(len(user), bool)

    spare = user.spare(access.indices)
    sharers, sharing_nodes = user.parts[spare].prod(axis=0), user.nodes[spare].prod(axis=0)
    # Of the owners that use an element, one at most holds it; and the busiest has no less than the mean.
    per_device, per_node = (sharers - 1) / user.device_count, (sharing_nodes - 1) / user.groups
    tasks: Any = user.device_count
    if own_layout and isinstance(held, Sharding):
        (nodes, across, *_), counts = user.scatter(held), user.tile_counts(held)
        per_device = np.maximum(per_device, (senders(sharers) - 1) / counts.prod(axis=0))
        per_node = np.maximum(per_node, (senders(sharing_nodes) - 1) / (nodes * across).prod(axis=0))
        pieces, _ = _pieces(access, counts, user)
        # Unless each device has a tile, some hold nothing of what they use.
        local = user.device_count * (counts.prod(axis=0) >= user.device_count)
        tasks = np.maximum(pieces * _tasks_per_piece(exchange, user) - local, tasks)
    seconds = per_device * (read / rates.intra_node_bandwidth) + tasks * rates.task_seconds + rates.latency
    if not user.packed:
        seconds += per_node * (read / rates.inter_node_bandwidth)
    return (sharers > 1) * user.passes(access) * seconds, sharers > 1


def _least_halo_seconds(exchange: Exchange, user: Grids, topology: Topology, own_layout: bool) -> Floats:
    rates, access, held = topology.rates, exchange.access, exchange.held
    size, overlap = math.prod(exchange.shape) * float(exchange.itemsize), user.overlap(access, user.parts)
    seconds = (overlap - 1) * size / (user.device_count * rates.intra_node_bandwidth) + rates.latency
    if not user.packed:
        seconds += (user.overlap(access, user.nodes) - 1) * size / (user.groups * rates.inter_node_bandwidth)
    if own_layout and isinstance(held, Sharding):
        pieces, joins = _pieces(access, user.tile_counts(held), user)
        seconds += (pieces - user.device_count) * rates.task_seconds
        seconds += joins * user.read_size(access) * (2 * exchange.itemsize / rates.memory_bandwidth)
    return (overlap > 1) * _passes(exchange, user) * seconds


def _pieces(access: Access, counts: Ints, user: Grids) -> tuple[Floats, Bools]:
    """About how many (piece, device) pairs one pass has, and whether a tile is joined from several pieces."""
    pieces: Any = user.parts[user.spare(access.indices)].prod(axis=0) * 1.0
    joins: Any = False
    for span, axes in zip(access.spans, access.axes, strict=True):
        if span.indices:
            held = counts[axes.start : axes.stop].prod(axis=0)
            used = user.cuts[list(span.indices)].prod(axis=0)
            # Even cuts into p and into q parts have gcd(p, q) - 1 inner points in common.
            extra = span.extra_pieces(held - _gcd(held, used), held, used, user.round_lengths)
            pieces, joins = pieces * (used + extra), joins | (extra > 0)
    return pieces, joins


def _gcd(held: Ints, used: Ints) -> Ints:
    if held.ndim < 2 or held.shape[0] * used.size < 4096:
        return np.gcd(held, used)
    values, which = np.unique(held, return_inverse=True)
    return np.gcd(values[:, None], used)[which.ravel()]


def _tasks_per_piece(exchange: Exchange, user: Grids) -> Any:
    """One to send it, and one more on each device that passes it on."""
    if exchange.merges:
        return 1.0
    spare = user.spare(exchange.access.indices)
    nodes, devices = user.nodes[spare].prod(axis=0), user.devices[spare].prod(axis=0)
    entries = np.where(devices > 1, nodes - 1, np.maximum(nodes - 2, 0) // FAN_OUT)
    return 1 + (entries + nodes * (np.maximum(devices - 2, 0) // FAN_OUT)) / (nodes * devices)
