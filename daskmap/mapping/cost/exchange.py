"""What one exchange costs: gathering an operand from its tiles, or merging partial results into theirs.

It takes the time of the busiest node's link, plus that of the busiest device's, plus that of cutting the pieces out and
putting them together. Each round waits a latency for each level of its trees, and one more if its pieces need credit.
The device with most messages handles them one after another.

As in `traffic`, `grids` has the mappings of the step that makes the exchange, and `holder` those of the earlier step
that laid the tensor out, if there is one.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from daskmap.mapping.cost.pieces import is_irregular, sample_pieces
from daskmap.mapping.cost.probes import Probes, choose_probes
from daskmap.mapping.cost.skew import round_skew
from daskmap.mapping.cost.tables import Background, CostTable
from daskmap.mapping.cost.traffic import (
    Exchange,
    TimeRounds,
    Traffic,
    device_traffic,
    elements_in_rounds,
    node_traffic,
    serial_sends,
)
from daskmap.mapping.routes import FAN_OUT
from daskmap.mapping.space.grids import Bools, Floats, Grids, Sharding
from daskmap.program.access import Access
from daskmap.program.items import Ints, Items
from daskmap.program.op import Index
from daskmap.topology import Topology

SMALL_PIECE_DIVISOR = 2 * FAN_OUT
"""A piece needs no credit if it takes at most the allowance for prefetching, divided by this."""
_LARGE_GCD_TABLE = 4096
"""From this many entries, it pays to compute a table of gcds for the distinct rows alone."""


class _Pieces(NamedTuple):
    """About how many pieces one pass of an exchange has, those that stay on their device included."""

    received: Floats
    """Those that the busiest device uses."""
    sent: Floats
    """Those that the holder of the busiest tile hands out."""
    is_joined: Bools
    """Whether a tile is joined from several pieces."""


def exchange_cost(
    exchange: Exchange,
    holder: Grids | None,
    grids: Grids,
    topology: Topology,
    prefetch_bytes: int,
    exact: bool,
    with_memory: bool,
) -> CostTable:
    """Return tables over the pairs of mappings of the holder and the step; without a holder, over the step's alone.

    Unless `exact`, traffic may be counted on a sample of the devices, which can only understate it.
    """
    rates = topology.rates
    access = exchange.access
    itemsize = exchange.itemsize
    passes = _passes(exchange, grids)
    rounds_per_pass = grids.rounds[sorted(set(access.indices))].prod(axis=0)
    # Many mappings differ only in their rounds and their reuse, on which neither layouts nor traffic depend.
    rows: Any = 0
    if holder is not None:
        holder, rows = holder.base_grids
    base_grids, columns = grids.base_grids
    tile_counts = _tile_counts(exchange, holder, grids)

    probes = _probes(exchange, holder, base_grids, topology, exact)
    devices = device_traffic(exchange, holder, base_grids, topology, probes)
    if probes.is_sample and holder is not None and not (holder.packed or grids.packed):
        devices = _add_empty_devices(devices, access, holder, base_grids)
    devices = devices.take(slice(None), columns)
    moves = (devices.busiest > 0) & (passes > 0)
    pieces = _count_pieces(exchange, tile_counts, grids, may_move=bool(moves.any()))
    is_joined = pieces.is_joined

    # Links carry a round's pieces together, so they take longer if only some of the holders have those.
    device_skew, node_skew = round_skew(exchange, holder, grids, topology)
    device_link_bytes = devices.busiest * (passes * itemsize * device_skew)
    node_link_bytes: Any = 0.0
    inter_node_elements: Any = 0.0
    if len(topology.node_sizes) > 1:
        nodes = node_traffic(exchange, holder, base_grids, topology, probes).take(slice(None), columns)
        node_link_bytes = nodes.busiest * (passes * itemsize * node_skew)
        inter_node_elements = nodes.total
    link_seconds = device_link_bytes / rates.intra_node_bandwidth + node_link_bytes / rates.inter_node_bandwidth
    # A piece is read and written where it is cut out, and again where it is joined or added to others.
    copied_elements = devices.busiest + is_joined * (rounds_per_pass * grids.read_size(access))
    copy_seconds = copied_elements * (2 * passes * itemsize / rates.memory_bandwidth)
    batches = passes * rounds_per_pass
    needs_credit = devices.busiest * (SMALL_PIECE_DIVISOR * itemsize / rounds_per_pass) > prefetch_bytes
    latency_seconds = moves * (_tree_depth(access, grids) + needs_credit) * (batches * rates.latency)
    transfer_seconds = link_seconds + copy_seconds + latency_seconds

    messages = _count_messages(pieces, devices.all_hold_some)
    overhead_seconds = moves * messages * (passes * rates.message_seconds)
    seconds = (transfer_seconds + overhead_seconds)[rows]

    totals = {}
    if len(grids) == 1 and len(transfer_seconds) == 1:
        elements = devices.total
        if not access.is_additive and rounds_per_pass[0] > 1:
            elements = elements_in_rounds(exchange, holder, grids, topology, by_node=False)
            inter_node_elements = elements_in_rounds(exchange, holder, grids, topology, by_node=True)
        totals = {
            "inter_node_bytes": inter_node_elements * passes * itemsize,
            "intra_node_bytes": (elements - inter_node_elements) * passes * itemsize,
            "transfer_seconds": transfer_seconds,
            "overhead_seconds": overhead_seconds,
        }
    if not with_memory:
        return CostTable(seconds, np.broadcast_to(0.0, seconds.shape), totals)

    if access.has_halo:
        buffer_bytes, in_flight_bytes = _halo_memory(exchange, grids, tile_counts, devices.busiest)
    else:
        buffer_bytes, in_flight_bytes = _memory(exchange, grids, tile_counts, devices.busiest, moves, is_joined)
    host_bytes = in_flight_bytes[rows] if topology.host and topology.host.relays_pieces else 0.0
    background = None
    if not exchange.is_merge and exchange.feeds is None:
        device_idle_seconds = device_link_bytes * rates.idle_seconds_per_byte(rates.intra_node_bandwidth)
        node_idle_seconds = node_link_bytes * rates.idle_seconds_per_byte(rates.inter_node_bandwidth)
        idle_seconds = device_idle_seconds + node_idle_seconds
        background = Background(idle_seconds[rows], batches, in_flight_bytes[rows])
    return CostTable(seconds, buffer_bytes[rows], totals, host_bytes, background)


def _passes(exchange: Exchange, grids: Grids) -> Ints:
    """Return how many times the exchange moves each element."""
    return grids.time_rounds - 1 if exchange.feeds is TimeRounds.LATER else grids.passes(exchange.access)


def _tile_counts(exchange: Exchange, holder: Grids | None, grids: Grids) -> Ints:
    """Return the number of the tensor's tiles, by (axis, mapping of the holder, mapping of the step)."""
    if not isinstance(exchange.held, Sharding):
        return np.array([len(cuts) - 1 for cuts in exchange.held.cuts], np.int64)[:, None, None]
    if holder is None:
        return grids.tile_counts(exchange.held)[:, None, :]
    return holder.tile_counts(exchange.held)[:, :, None]


def _probes(exchange: Exchange, holder: Grids | None, grids: Grids, topology: Topology, exact: bool) -> Probes:
    """Return probes in the part of the machine that these mappings can use."""
    sides = [grids] if holder is None else [holder, grids]
    has_mixed_sizes = any(side.device_count.min() < side.device_count.max() for side in sides)
    if not isinstance(exchange.held, Sharding) or any(side.packed for side in sides):
        nodes = len(topology.node_sizes)
        devices_per_node = max(topology.node_sizes)
    else:
        nodes = max(int(side.groups.max()) for side in sides)
        devices_per_node = max(int(side.group_size.max()) for side in sides)
    return choose_probes(topology, nodes, devices_per_node, exact, has_mixed_sizes)


def _add_empty_devices(traffic: Traffic, access: Access, holder: Grids, grids: Grids) -> Traffic:
    """Account for the devices that the step uses and the holder does not, which a sample may miss.

    They hold nothing, so they receive all that they use.
    """
    smallest_box = (grids.extents // grids.parts)[list(access.indices)].prod(axis=0, dtype=float)
    is_box_known = grids.op.items is None and not access.is_partial
    has_empty = (grids.groups > holder.groups[:, None]) | (grids.group_size > holder.group_size[:, None])
    has_empty &= (smallest_box > 0) & is_box_known
    busiest = np.maximum(traffic.busiest, has_empty * smallest_box)
    return Traffic(traffic.total, busiest, traffic.all_hold_some & ~has_empty)


def _memory(
    exchange: Exchange, grids: Grids, tile_counts: Ints, busiest: Floats, moves: Bools, is_joined: Bools
) -> tuple[Floats, Floats]:
    """Return the bytes of all of a device's buffers, and the bytes of its pieces in flight.

    The buffers are the pieces that arrive, the tile that they are joined into, and copies of the pieces that leave.
    """
    tile_elements = grids.read_size(exchange.access)
    if not _is_aligned(exchange, grids):
        is_joined = is_joined | (tile_counts.prod(axis=0) > 1)
    if _is_one_piece_if_held(exchange):
        is_joined = is_joined & moves
    leaving_elements = busiest
    has_rounds = (grids.rounds[list(exchange.access.indices)] > 1).any(axis=0)
    if has_rounds.any():
        in_a_round = np.minimum(busiest, _most_sent_in_a_round(exchange, grids, tile_counts))
        leaving_elements = np.where(has_rounds, in_a_round, busiest)
    tile_buffers = 1.0 * moves + is_joined
    arriving_elements = np.minimum(tile_elements, busiest) * moves
    buffer_bytes = np.ceil(tile_elements * tile_buffers + leaving_elements) * exchange.itemsize
    in_flight_bytes = np.ceil(arriving_elements + leaving_elements) * exchange.itemsize
    return buffer_bytes, in_flight_bytes


def _is_one_piece_if_held(exchange: Exchange) -> bool:
    """Return whether a read of whole blocks is one box, which a device that holds it has within one tile."""
    if exchange.access.is_additive or not exchange.access.is_contiguous:
        return False
    if isinstance(exchange.held, Sharding):
        return True
    holders = [device for each in exchange.held.holders for device in each]
    return len(holders) == len(set(holders))


def _halo_memory(exchange: Exchange, grids: Grids, tile_counts: Ints, busiest: Floats) -> tuple[Floats, Floats]:
    """Return the same as `_memory`, for an access with halos.

    A later round's own tile and its pieces take the place of the pieces that arrived for the first round.
    """
    has_later_rounds = grids.time_rounds > 1
    if exchange.feeds is TimeRounds.LATER:
        buffer_elements = busiest * has_later_rounds
    else:
        tile_elements = grids.read_size(exchange.access)
        is_replaced = has_later_rounds & (exchange.feeds is TimeRounds.FIRST)
        arriving_elements = np.where(is_replaced, tile_elements, np.minimum(busiest, tile_elements))
        is_joined = (tile_counts.prod(axis=0) > 1) | (grids.device_count > 1)
        buffer_elements = arriving_elements + tile_elements * is_joined + busiest
    return np.ceil(buffer_elements) * exchange.itemsize, 2 * busiest * exchange.itemsize


def _is_aligned(exchange: Exchange, grids: Grids) -> bool:
    """Return whether the tensor's tiles and the step's boxes are cut at the same points when cut into as many parts."""
    access = exchange.access
    held = exchange.held
    if access.items is None and access.plain_axes(grids.op.extents, exchange.shape) is None:
        return False
    if (grids.grains[list(access.indices)] > 1).any():
        return False
    first_items = grids.op.items if access.items is None else access.items
    items_by_axis = [first_items if span.indices == (0,) else None for span in access.spans]
    if isinstance(held, Sharding):
        return all(held.items_of(axis) == items for axis, items in enumerate(items_by_axis))
    return all(_is_cut_evenly(cuts, items) for cuts, items in zip(held.cuts, items_by_axis, strict=True))


def _is_cut_evenly(cuts: tuple[int, ...], items: Items | None) -> bool:
    even_cuts = Index("", cuts[-1], items=items).cut(np.arange(len(cuts)), len(cuts) - 1)
    return np.array_equal(cuts, even_cuts)


def _most_sent_in_a_round(exchange: Exchange, grids: Grids, tile_counts: Ints) -> Floats:
    """Return the most elements that one device sends or merges in a round.

    All who want a panel may want it from one tile, at one time.
    """
    access = exchange.access
    is_aligned = _is_aligned(exchange, grids)
    sharers = _count_sharers(access, grids)
    # A device sends a piece to at most FAN_OUT other nodes, and to as many devices of its own.
    elements: Any = np.minimum(sharers, 2 * FAN_OUT)
    for span, axes in zip(access.spans, access.axes, strict=True):
        boxes = grids.parts[list(span.indices)].prod(axis=0)
        box_length = grids.read_size(Access((span,)))
        length = box_length * boxes
        if isinstance(exchange.held, Sharding):
            # A device has one tile, which meets only some of the boxes.
            tiles = tile_counts[axes.start : axes.stop].prod(axis=0)
            if is_aligned:
                is_straddled = (boxes % tiles > 0) & (tiles % boxes > 0)
                boxes_per_tile = np.ceil(boxes / tiles) + is_straddled
                length = np.minimum(length, box_length * boxes_per_tile)
            if len(axes) == 1 and not exchange.held.items_of(axes.start):
                tile_length = np.ceil(exchange.shape[axes.start] / tiles)
                length = np.minimum(length, tile_length)
        elements = elements * length
    return elements


def depends_on_nodes_alone(exchange: Exchange, holder: Grids, grids: Grids) -> bool:
    """Return whether the node factors settle the traffic between nodes, whatever the device factors are."""
    return exchange.access.is_additive and not (holder.packed or grids.packed or exchange.boxes)


def node_extra_seconds(exchange: Exchange, holder: Grids, grids: Grids, topology: Topology, has_copies: bool) -> Floats:
    """Return the least that the links between nodes add to `least_seconds`, for mappings of these node factors."""
    probes = _probes(exchange, holder, grids, topology, exact=False)
    elements = node_traffic(exchange, holder, grids, topology, probes).busiest
    if not has_copies:
        indices = exchange.access.indices
        read_elements = math.prod(grids.op.indices[index].extent for index in indices)
        sharing_nodes = grids.nodes[grids.other_indices(indices)].prod(axis=0)
        unavoidable_elements = read_elements * (sharing_nodes - 1.0) / grids.groups
        elements = np.maximum(elements - unavoidable_elements, 0)
    seconds_per_element = np.float64(exchange.itemsize / topology.rates.inter_node_bandwidth)
    return elements * seconds_per_element


def guess_extra_seconds(
    exchange: Exchange, holder: Grids, grids: Grids, topology: Topology, has_copies: bool
) -> Floats:
    """Return a quick guess at what each of the step's mappings adds to `least_seconds`. The holder has one mapping."""
    assert isinstance(exchange.held, Sharding)
    tile_counts = holder.tile_counts(exchange.held)
    pieces = _count_pieces(exchange, tile_counts, grids)
    messages = _count_messages(pieces, all_hold_some=True)
    overhead_seconds = (messages - 1) * topology.rates.message_seconds
    if not depends_on_nodes_alone(exchange, holder, grids):
        return overhead_seconds
    node_grids, which = grids.node_grids
    node_link_seconds = node_extra_seconds(exchange, holder, node_grids, topology, has_copies)[0, which]
    return overhead_seconds + node_link_seconds


def least_seconds(
    exchange: Exchange, grids: Grids, topology: Topology, prefetch_bytes: int, is_laid_out_here: bool
) -> tuple[Floats, Bools]:
    """Return, for each candidate, a lower bound on `exchange_cost`, and whether some bytes move in any case.

    Both hold for every layout of the tensor that has no copies.
    The bound is tighter if the step is known to lay the tensor out itself.
    """
    rates = topology.rates
    access = exchange.access
    if exchange.boxes:
        return np.zeros(len(grids)), np.zeros(len(grids), bool)
    if access.has_halo:
        halo_seconds = _least_halo_seconds(exchange, grids, topology, is_laid_out_here)
        return halo_seconds, np.zeros(len(grids), bool)
    extents = [grids.op.indices[index].extent for index in access.indices]
    read_bytes = math.prod(exchange.shape if access.is_partial else extents) * exchange.itemsize
    if not access.is_additive or not read_bytes:
        return np.zeros(len(grids)), np.zeros(len(grids), bool)

    shared_along = grids.other_indices(access.indices)
    sharers = grids.parts[shared_along].prod(axis=0)
    sharing_nodes = grids.nodes[shared_along].prod(axis=0)
    # These are the fractions of `read_bytes` that cross the busiest links. Of the owners that use an element, one at
    # most holds it; and the busiest has no less than the mean.
    device_fraction = (sharers - 1) / grids.device_count
    node_fraction = (sharing_nodes - 1) / grids.groups
    batches_per_pass = grids.rounds[sorted(set(access.indices))].prod(axis=0)
    messages: Any = np.maximum(batches_per_pass - 1, 1) if _reads_all(exchange, grids) else 1.0
    if is_laid_out_here and isinstance(exchange.held, Sharding):
        factors = grids.axis_factors(exchange.held)
        tile_counts = grids.tile_counts(exchange.held)
        holding_devices = tile_counts.prod(axis=0)
        holding_nodes = (factors.nodes * factors.node_scatter).prod(axis=0)
        device_fraction = np.maximum(device_fraction, (serial_sends(sharers) - 1) / holding_devices)
        node_fraction = np.maximum(node_fraction, (serial_sends(sharing_nodes) - 1) / holding_nodes)
        pieces = _count_pieces(exchange, tile_counts, grids)
        # Unless each device has a tile, some hold nothing of what they use.
        may_all_hold_some = holding_devices >= grids.device_count
        messages = _count_messages(pieces, may_all_hold_some)

    device_bytes = device_fraction * read_bytes
    device_link_seconds = device_bytes * (1 / rates.intra_node_bandwidth + 2 / rates.memory_bandwidth)
    overhead_seconds = messages * rates.message_seconds
    needs_credit = device_bytes * SMALL_PIECE_DIVISOR > (1 + 1e-6) * prefetch_bytes * batches_per_pass
    latency_seconds = (_tree_depth(access, grids) + needs_credit) * batches_per_pass * rates.latency
    node_link_seconds = 0.0 if grids.packed else node_fraction * (read_bytes / rates.inter_node_bandwidth)
    seconds_per_pass = device_link_seconds + overhead_seconds + latency_seconds + node_link_seconds
    moves = sharers > 1
    return moves * grids.passes(access) * seconds_per_pass, moves


def least_buffer_bytes(exchange: Exchange, grids: Grids) -> Floats:
    """Return a lower bound on the memory of an exchange in which several devices use each box.

    A device needs its box. If that is in several pieces, it needs those too; if not, the holder's copy is a whole box.
    """
    box_elements = grids.read_size(exchange.access)
    if _reads_all(exchange, grids) and grids.op.items is None:
        box_elements = box_elements + (grids.units // grids.cuts)[list(exchange.access.indices)].prod(
            axis=0, dtype=float
        )
    return box_elements * exchange.itemsize


def _reads_all(exchange: Exchange, grids: Grids) -> bool:
    """Return whether the step reads the whole tensor, just as it lies."""
    return exchange.access.plain_axes(grids.op.extents, exchange.shape) is not None


def _least_halo_seconds(exchange: Exchange, grids: Grids, topology: Topology, is_laid_out_here: bool) -> Floats:
    rates = topology.rates
    access = exchange.access
    tensor_bytes = math.prod(exchange.shape) * float(exchange.itemsize)
    overlap = grids.overlap(access, grids.parts)
    device_halo_bytes = (overlap - 1) * tensor_bytes
    device_link_seconds = device_halo_bytes / (grids.device_count * rates.intra_node_bandwidth)
    seconds_per_pass = device_link_seconds + rates.latency
    if not grids.packed:
        node_halo_bytes = (grids.overlap(access, grids.nodes) - 1) * tensor_bytes
        node_link_seconds = node_halo_bytes / (grids.groups * rates.inter_node_bandwidth)
        seconds_per_pass += node_link_seconds
    if is_laid_out_here and isinstance(exchange.held, Sharding):
        tile_counts = grids.tile_counts(exchange.held)
        pieces = _count_pieces(exchange, tile_counts, grids)
        messages = _count_messages(pieces, all_hold_some=True)
        overhead_seconds = messages * rates.message_seconds
        copied_elements = pieces.is_joined * grids.read_size(access)
        copy_seconds = copied_elements * (2 * exchange.itemsize / rates.memory_bandwidth)
        seconds_per_pass = seconds_per_pass + overhead_seconds + copy_seconds
    return (overlap > 1) * _passes(exchange, grids) * seconds_per_pass


def _count_pieces(exchange: Exchange, tile_counts: Ints, grids: Grids, may_move: bool = True) -> _Pieces:
    """Count the pieces of one pass, span by span. Where nothing moves, the counts are not worth a sample."""
    access = exchange.access
    sharers = _count_sharers(access, grids)
    # These count the (piece, device) pairs that there would be if each device, or each tile, were like the busiest.
    by_devices: Any = sharers * 1.0
    by_tiles: Any = by_devices
    is_joined: Any = False
    for span, axes in zip(access.spans, access.axes, strict=True):
        shape = exchange.shape[axes.start : axes.stop]
        tiles_by_axis = tile_counts[axes.start : axes.stop]
        tiles = tiles_by_axis.prod(axis=0)
        indices = list(span.indices)
        pieces: Any = 1
        if indices:
            boxes = grids.cuts[indices].prod(axis=0)
            # Even cuts into p and into q parts have gcd(p, q) - 1 inner points in common.
            cuts_inside_boxes = tiles - _gcd(tiles, boxes)
            extra_pieces = span.extra_pieces(cuts_inside_boxes, tiles, boxes, grids.round_lengths)
            pieces = boxes + extra_pieces
            is_joined = is_joined | (extra_pieces > 0)
        if may_move and is_irregular(span, shape, grids.op):
            sampled = sample_pieces(span, shape, tiles_by_axis, grids)
            by_devices = by_devices * (sampled.of_busiest_device * grids.parts[indices].prod(axis=0))
            by_tiles = by_tiles * (sampled.of_busiest_tile * tiles)
        else:
            by_devices = by_devices * pieces
            by_tiles = by_tiles * pieces
    received = by_devices / grids.device_count
    sent = by_tiles * (np.minimum(sharers, FAN_OUT) / sharers) / tile_counts.prod(axis=0)
    return _Pieces(received, sent, is_joined)


def _gcd(tiles: Ints, boxes: Ints) -> Ints:
    has_holder = tiles.ndim == 2 and tiles.shape[0] > 1
    if not has_holder or tiles.shape[0] * boxes.size < _LARGE_GCD_TABLE:
        return np.gcd(tiles, boxes)
    distinct, which = np.unique(tiles, return_inverse=True)
    return np.gcd(distinct[:, None], boxes)[which.ravel()]


def _count_messages(pieces: _Pieces, all_hold_some: Any) -> Floats:
    """Return about how many pieces the busiest device receives in one pass, or sends if those are more.

    A piece that its device holds already takes no message.
    """
    return np.maximum(np.maximum(pieces.received, pieces.sent) - all_hold_some, 1)


def _tree_depth(access: Access, grids: Grids) -> Floats:
    """Return about how many messages in a row take a piece to all the devices that share it."""
    return np.maximum(serial_sends(_count_sharers(access, grids)) / FAN_OUT, 1)


def _count_sharers(access: Access, grids: Grids) -> Ints:
    """Return how many devices use the same box of the tensor."""
    return grids.parts[grids.other_indices(access.indices)].prod(axis=0)
