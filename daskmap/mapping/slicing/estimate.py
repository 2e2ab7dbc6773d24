"""Estimates what a chain would cost on a machine, and chooses which indices it is sliced along."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from daskmap.mapping.slicing.halving import Cost, Room, cut_by_halving
from daskmap.program.slicing import Amount, Amounts
from daskmap.transforms.slicing.amounts import describe_slicing
from daskmap.transforms.slicing.buffers import Buffers
from daskmap.transforms.slicing.dataflow import Dataflow
from daskmap.transforms.slicing.halves import can_halve
from daskmap.transforms.slicing.step import reduced_indices

_OFFERED_INDICES = 8
"""A chain is sliced along the indices that the estimate halves, and along others for the mapper, up to this many."""
_LEAST_MIRROR_GAIN = 1.4
"""Mirroring must gain this much. The steps after the product read its image across the rows, which is slower."""
_CELLS_PER_SIDE = 4
_LEAST_CELL_ROWS = 256
"""A halved product has enough cells for each device's share to be even, if they are not then too small for GEMM."""
_HALVES_HELD = 4
"""While a half is added to its transpose, a device holds about this many shares of the result."""


class Estimate(NamedTuple):
    """About what a chain costs, in the best blocks that were found."""

    cost: Cost
    block: dict[int, int]
    """The length of a block along each of the chain's indices that is sliced."""
    mirrored: int | None = None


def estimate_step(flow: Dataflow, room: Room) -> Estimate:
    """Return the cost of the one step in `flow` as it is, which has no blocks and knows no symmetry."""
    return _estimate(flow, list(flow.shares), None, room, has_blocks=False)


def estimate_chain(flow: Dataflow, room: Room) -> Estimate:
    """Return the cost of a chain, with a symmetric product halved if that pays."""
    best = _estimate(flow, list(flow.shares), None, room)
    others = [_estimate(flow, indices, mirrored, room) for indices, mirrored in _symmetric_choices(flow)]
    if len(flow.steps) == 1 and can_halve(flow):
        others.append(_estimate_halves(flow, room))
    for other in others:
        handicap = 1 if other.mirrored is None else _LEAST_MIRROR_GAIN
        if (other.cost.excess_bytes, handicap * other.cost.seconds) < (best.cost.excess_bytes, best.cost.seconds):
            best = other
    return best


def _estimate_halves(flow: Dataflow, room: Room) -> Estimate:
    """Return the cost of a symmetric product as one half, which is then added to its transpose."""
    topology = room.topology
    rates = topology.rates
    op = flow.steps[0].op
    pairs = flow.mirror_pairs(0)
    pair = max(pairs, key=lambda each: op.extents[each[0]])
    extent = op.extents[pair[0]]
    rows_per_position = math.prod(op.extents[one] for one, _ in pairs) / extent
    side = max(extent / (_CELLS_PER_SIDE * math.sqrt(topology.devices)), _LEAST_CELL_ROWS / rows_per_position)
    if 2 * max(side, 1) > extent:
        return Estimate(Cost(math.inf, math.inf, math.inf), {})

    whole = estimate_step(flow, room).cost
    result = flow.tensors[flow.results[0]]
    result_bytes = result.size * result.dtype.itemsize
    saved_seconds = op.total_flops / 2 / rates.flop_rate - 3 * result_bytes / rates.memory_bandwidth
    cost = Cost(
        excess_bytes=whole.excess_bytes + max(_HALVES_HELD * result_bytes / topology.devices - room.memory, 0),
        kernel_seconds=whole.kernel_seconds - saved_seconds / topology.devices,
        transfer_seconds=whole.transfer_seconds + room.seconds_to_move(result_bytes),
    )
    block = dict.fromkeys((flow.indices[0][index] for index in pair), math.ceil(side))
    return Estimate(cost, block, mirrored=0)


def _symmetric_choices(flow: Dataflow) -> Iterator[tuple[list[int], int | None]]:
    """Yield indices to slice, and the step to mirror if any, with which the largest symmetric product is halved."""
    symmetric = [position for position in range(len(flow.steps)) if flow.mirror_pairs(position)]
    if not symmetric:
        return
    position = max(symmetric, key=lambda each: flow.steps[each].op.total_flops)
    own = flow.indices[position]
    pairs = [(own[one], own[other]) for one, other in flow.mirror_pairs(position)]
    others = [index for index in flow.shares if not any(index in pair for pair in pairs)]
    yield others, None
    op = flow.steps[position].op
    if len(flow.steps) > 1 and op.partial_dtypes[0] == op.writes[0].dtype:
        for pair in pairs:
            if flow.shares.keys() >= set(pair) and flow.mirrored_pair(position, [*pair, *others]):
                yield [*pair, *others], position


def _estimate(
    flow: Dataflow, indices: list[int], mirrored: int | None, room: Room, has_blocks: bool = True
) -> Estimate:
    whole = {index: flow.extents[index] for index in indices}
    slicing = describe_slicing(flow, Buffers(flow, mirrored), whole, mirrored)
    tiles = _tile_amounts(flow, indices, reduced_indices(flow, whole, mirrored))
    cost, lengths = cut_by_halving(slicing, tiles, room, has_blocks)

    block = dict(zip(indices, lengths, strict=True))
    needed = {index for index in indices if block[index] < whole[index]}
    needed.update(indices[number] for number in slicing.mirrored or ())

    def rank(index: int) -> tuple[bool, float, int]:
        flops = (step.op.total_flops for step, own in zip(flow.steps, flow.indices, strict=True) if index in own)
        return index in needed, sum(flops), whole[index]

    kept = sorted(indices, key=rank, reverse=True)[: max(len(needed), _OFFERED_INDICES)]
    return Estimate(cost, {index: block[index] for index in sorted(kept)}, mirrored)


def _tile_amounts(flow: Dataflow, indices: list[int], reduced: set[int]) -> Amounts:
    """Return the bytes of each distinct operand and of each result, by the indices that cut their tiles."""
    tiles = {}
    for number, each in enumerate(flow.tensors):
        if each.maker is None or number in flow.results:
            cutting = [index for index in indices if each.maker is None or index not in reduced]
            along = tuple(indices.index(index) for index in each.indices if index in cutting)
            tiles[each.tensor, along] = Amount(along, each.size * each.dtype.itemsize)
    return tuple(tiles.values())
