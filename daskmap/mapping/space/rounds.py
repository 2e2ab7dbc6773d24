"""Candidates in which each device works through its box in rounds: to save memory, to overlap, or to exchange halos.

There are too many ways to cut a box into rounds to list them all. So each grid gets a few ladders, in which each rung
gives more rounds to the index that frees most memory.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, product

import numpy as np

from daskmap.errors import LIMITS
from daskmap.mapping.space.grids import Bools, Floats, Grids, distinct_columns
from daskmap.program.items import Ints
from daskmap.program.op import Primitive, Role
from daskmap.program.program import Program, Step
from daskmap.program.values import Origin

_MAX_DOUBLINGS = 12
"""A step whose tensors are all held takes at most 2**12 rounds."""
_SUM_BIASES = (1, 4, 32)
"""Rounds of a summed index read nothing twice, so a step that streams also tries ladders that favour them."""
_OVERLAP_FACTORS = (1, 1.5, 2, 3, 4, 8, 16, 32)
"""For overlap, the rounds of an index may be multiplied by any of these, and a step's by the last at most."""
_OVERLAP_COUNTS = (3, 8)
_MAX_OVERLAP_KERNELS = 4096
"""Rounds are not added past this many kernels in a step, or twice what it had. The client has to lower each of them."""
_COMBINED_INDICES = 3
"""The factors of so many of the longest indices are tried in every combination. The others are tried alone."""


def has_streams(program: Program, step: Step) -> bool:
    """Return whether the step reads or writes a tensor that stays in storage."""
    return any(program.tensors[tensor].origin is Origin.STORED for tensor in step.tensors)


def loopable_indices(program: Program, step: Step) -> list[int]:
    """Return the indices that may be cut into rounds."""
    op = step.op
    if op.primitive is Primitive.STATE or step.boxes:
        return []  # A carry brings each of its tiles in one piece, and a list of boxes is complete as it is.
    if op.time is not None and not has_streams(program, step):
        return [op.time]
    fixed: set[int] = set()
    for tensor, access in zip(step.inputs, op.reads, strict=True):
        if not access.allows_rounds and program.tensors[tensor].origin is not Origin.STORED:
            fixed.update(access.indices)
    roles = (Role.PARALLEL, Role.REDUCED) if op.writes else ()
    return [n for n, index in enumerate(op.indices) if index.role in roles and n not in fixed]


def with_time_rounds(grids: Grids) -> Grids:
    """Return each grid, and those of several devices again with about 1, 2, 3, 4, 6, 8, ... time steps to a round."""
    time_steps = grids.op.extents[-1]
    depths = [factor << power for factor in (1, 3) for power in range(time_steps.bit_length())]
    round_counts = {-(-time_steps // depth) for depth in depths} - {1}

    def in_rounds(count: int) -> Grids:
        is_within_limit = grids.device_count * count <= LIMITS["kernels in one run"]
        some = grids.take((grids.device_count > 1) & is_within_limit)
        return replace(some, rounds=np.vstack([some.rounds[:-1], np.full(len(some), count)]))

    return grids.concatenate(*map(in_rounds, sorted(round_counts)))


def with_rounds(grids: Grids, program: Program, step: Step) -> Grids:
    """Return each grid and two ladders above it, in which each rung doubles the rounds of one index.

    One ladder takes any index. The other takes only summed ones, which gathers nothing twice: SUMMA's panels.
    """

    def rungs(indices: list[int]) -> Iterator[Grids]:
        ladder = _Ladder(program, step, indices)
        climb = ladder.climb(grids, sum_bias=1, grow=lambda rounds: 2 * rounds, goes_on=ladder.frees_much)
        return islice(climb, _MAX_DOUBLINGS)

    loopable = loopable_indices(program, step)
    summed = [index for index in loopable if step.op.indices[index].role is Role.REDUCED]
    found = list(rungs(summed))
    for rung in rungs(loopable):
        # Until it cuts another index, this ladder repeats the one of summed indices.
        other_rounds = np.delete(rung.rounds, summed, axis=0)
        found.append(rung.take((other_rounds > 1).any(axis=0)))
    return grids.concatenate(*found)


def with_streaming_rounds(grids: Grids, program: Program, step: Step, free_bytes: float) -> Grids:
    """Return each grid, and the rungs of several finer ladders whose tiles fill from a tenth to all of `free_bytes`."""
    ladder = _Ladder(program, step, loopable_indices(program, step))
    free_bytes = max(free_bytes, 1)

    def grow_by_an_eighth(rounds: Ints) -> Ints:
        return rounds + 1 + rounds // 8

    def fills_a_tenth(rung: Grids, _: Floats) -> Bools:
        return 10 * ladder.round_bytes(rung) > free_bytes

    has_sum = any(index.role is Role.REDUCED for index in step.op.indices)
    found = []
    for sum_bias in _SUM_BIASES if has_sum else (1,):
        rung = grids
        for rung in ladder.climb(grids, sum_bias, grow_by_an_eighth, fills_a_tenth):
            found.append(rung.take(ladder.round_bytes(rung) <= free_bytes))
        found.append(rung)  # If nothing fits, the top rung says how much would.
    every = grids.concatenate(*found)
    factors = np.vstack([every.nodes, every.devices, every.rounds, every.even])
    _, distinct = np.unique(factors, axis=1, return_index=True)
    return every.take(np.sort(distinct))


def with_other_rounds(chosen: Grids, loopable: list[int]) -> Grids:
    """Return one mapping, and then the same with more rounds along the `loopable` indices, or with others instead."""
    if not loopable:
        return chosen
    lengths = chosen.round_lengths[:, 0]
    longest_first = sorted(loopable, key=lambda index: -lengths[index])
    groups = [longest_first[:_COMBINED_INDICES], *([index] for index in longest_first[_COMBINED_INDICES:])]
    columns = []
    for indices in groups:
        for factors in product(_OVERLAP_FACTORS, repeat=len(indices)):
            if math.prod(factors) <= _OVERLAP_FACTORS[-1]:
                column = np.ones(len(lengths))
                column[indices] = factors
                columns.append(column)
    without_rounds = chosen.rounds.copy()
    without_rounds[loopable] = 1
    multipliers = np.transpose(columns)
    multiplied = np.ceil(np.hstack([chosen.rounds * multipliers, without_rounds * multipliers])).astype(np.int64)
    most_rounds = np.maximum(chosen.units // chosen.parts, chosen.rounds)
    rounds = np.minimum(multiplied, most_rounds)
    distinct, _ = distinct_columns(rounds)
    return replace(chosen.take(np.zeros(len(distinct), int)), rounds=rounds[:, distinct])


def in_rounds_along_one_index(grids: Grids, loopable: list[int]) -> Grids:
    """Return each grid with a few counts of rounds along each of the `loopable` indices alone, as overlap needs."""
    found = [grids.take([])]
    for index, count in product(loopable, _OVERLAP_COUNTS):
        some = grids.take(grids.units[index] >= count * grids.parts[index])
        is_this_index = (np.arange(len(some.rounds)) == index)[:, None]
        found.append(replace(some, rounds=np.where(is_this_index, count, some.rounds)))
    return found[0].concatenate(*found[1:])


def can_add_rounds(grids: Grids, chosen: Grids) -> Bools:
    """Return which mappings have few enough kernels to take the chosen one's place, just for the sake of overlap."""
    return grids.kernel_count <= max(_MAX_OVERLAP_KERNELS, 2 * int(chosen.kernel_count[0]))


class _Ladder:
    """Gives a step's grids more and more rounds along the `loopable` indices."""

    def __init__(self, program: Program, step: Step, loopable: list[int]) -> None:
        op = step.op
        self._loopable = loopable
        self._accesses = op.accesses
        self._tile_indices = [access.indices for access in self._accesses]
        self._itemsizes = [program.tensors[tensor].dtype.itemsize for tensor in step.tensors]
        self._total_bytes = sum(
            math.prod(op.extents[index] for index in indices) * itemsize
            for indices, itemsize in zip(self._tile_indices, self._itemsizes, strict=True)
        )

    def _tile_bytes(self, grids: Grids) -> list[Floats]:
        tensors = zip(self._accesses, self._itemsizes, strict=True)
        return [grids.read_size(access) * itemsize for access, itemsize in tensors]

    def round_bytes(self, grids: Grids) -> Floats:
        """Return the bytes of all the tiles of one round."""
        return np.sum(self._tile_bytes(grids), axis=0)

    def frees_much(self, grids: Grids, gain: Floats) -> Bools:
        """Return whether more rounds are worth trying: their `gain` is over 1/64 of a device's share."""
        return gain * 64 > self._total_bytes / grids.device_count

    def climb(
        self, rung: Grids, sum_bias: int, grow: Callable[[Ints], Ints], goes_on: Callable[[Grids, Floats], Bools]
    ) -> Iterator[Grids]:
        """Yield candidates with more and more rounds, starting from those of `rung`.

        Each time, `grow` raises the rounds of one index of each grid: the index of largest gain.
        An index's gain is the bytes of the tiles that it cuts, times `sum_bias` if it is summed. A grid drops out when
        no index can grow, or when `goes_on(rung, largest_gain)` is false for it.
        """
        while self._loopable:
            tiles = list(zip(self._tile_bytes(rung), self._tile_indices, strict=True))
            grown = np.minimum(grow(rung.rounds), rung.units // rung.parts)
            gains = np.zeros(rung.rounds.shape)
            for index in self._loopable:
                cut_bytes = sum(nbytes for nbytes, indices in tiles if index in indices)
                bias = sum_bias if rung.op.indices[index].role is Role.REDUCED else 1
                gains[index] = (grown[index] > rung.rounds[index]) * cut_bytes * bias
            climbing = np.flatnonzero(gains.any(axis=0) & goes_on(rung, gains.max(axis=0)))
            if not len(climbing):
                return
            is_chosen = np.arange(len(gains))[:, None] == gains.argmax(axis=0)
            rung = replace(rung, rounds=np.where(is_chosen, grown, rung.rounds)).take(climbing)
            yield rung
